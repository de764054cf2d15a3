import io
import re
from dataclasses import replace

import pytest
from rich.console import Console

from nodesmith.report.live_view import live_view
from nodesmith.sandbox.status import SandboxNode, SandboxStatus, WaitingWorkload

NODE = SandboxNode("one", "general", "c-4x-arm64-linux", "test-zone-a", "on-demand", 0.19, "ready", 3, 0.75, 0.1)


def shown(*surveys, **options):
    output = io.StringIO()
    with live_view(Console(file=output, _environ={}, **options)) as show:
        for survey in surveys:
            show(survey)
    return output.getvalue()


def screen(survey, width, height=40):
    return re.sub(r"\x1b\[[?\d;]*\w", "", shown(survey, force_terminal=True, width=width, height=height))


def test_off_a_terminal_only_changes_are_printed():
    waiting = SandboxStatus([], 1, 0, [WaitingWorkload("pod/shop/web-0", 3, "no room")])
    running = SandboxStatus([NODE], 0, 3, [])
    assert shown(waiting, waiting, running, running, SandboxStatus([], 0, 0, [])).splitlines() == [
        "pod/shop/web-0 and 2 like it: no room",
        "0 nodes and 1 launching, 0 pods running, 3 waiting, $0.0000 an hour",
        "node/one ready: c-4x-arm64-linux, test-zone-a, on-demand, $0.1900 an hour",
        "1 node, 3 pods running, 0 waiting, $0.1900 an hour",
        "node/one gone",
        "0 nodes, 0 pods running, 0 waiting, $0.0000 an hour",
    ]


@pytest.mark.parametrize("width", [80, 140])
def test_a_terminal_shows_each_node_s_facts_in_full(width):
    row = r"general +c-4x-arm64-linux +test-zone-a +on-demand +0\.1900 +3 \D+75% \D+10% +ready"
    assert re.search(row, screen(SandboxStatus([NODE], 0, 3, []), width))


def test_a_long_list_of_nodes_leaves_room_for_waiting_pods():
    text = screen(SandboxStatus(100 * [NODE], 0, 300, [WaitingWorkload("pod/a/b", 1, "no room")]), 80, height=24)
    assert "and 88 more" in text
    assert "pod/a/b: no room" in text


def test_a_node_with_no_price_is_not_taken_to_be_free():
    assert "$0.1900 an hour plus 1 node of unknown price" in shown(
        SandboxStatus([NODE, replace(NODE, price=None)], 0, 0, [])
    )


def test_markup_and_control_characters_stay_text():
    survey = SandboxStatus([], 0, 0, [WaitingWorkload("pod/a/b", 1, "[/red] :smile: \x1b[2J")])
    assert r"[/red] :smile: \x1b[2J" in shown(survey)
    assert r"[/red] :smile: \x1b[2J" in screen(survey, 80)
