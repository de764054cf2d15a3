"""`plan`'s warning that one node or zone would hold most of a workload or of the bill."""

import pytest

from nodesmith.analysis.plan.planner import make_plan
from nodesmith.planning.policy import Policy
from nodesmith.report.html.pages import plan_page
from nodesmith.report.plan import as_text
from tests.support import manifests as m
from tests.support.cluster.model import build, ready_node, replicas


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("za:1 zb:1", []),
        ("za:1 zb:0 zc:0", []),
        ("za:2 zb:1 zc:0", [("web", "node", "n0", 2)]),
        ("za:1 za:1 zb:1 zc:0", [("web", "zone", "za", 2)]),
        ("za:3 za:1 zb:1 zc:0", [("web", "zone", "za", 4), ("web", "node", "n0", 3)]),
        ("za:1 za:1", [("bill", "zone", "za", 0.38)]),
        ("za:1 zb:1:s16", [("bill", "node", "n1", 0.7)]),
    ],
)
def test_more_than_half_in_one_place(layout, expected):
    nodes = []
    for number, (zone, count, *size) in enumerate(word.split(":") for word in layout.split()):
        pods = replicas("web", int(count), first=10 * number), replicas("agent", 1, first=number, owner="DaemonSet")
        batch = replicas("batch", 0 if number else 2 * (int(count) > 1), restartPolicy="Never")
        nodes.append(ready_node(f"n{number}", *size, zone=zone, pods=[pods, batch]))
    found = make_plan(build([m.pool(after="Never"), *nodes]), Policy()).concentrations
    assert [(one.of.rpartition("/")[2], one.domain, one.name, one.held) for one in found] == expected


def test_it_warns_of_what_the_plan_itself_brings_together():
    nodes = (ready_node(zone, "s8", zone=zone, pods=replicas("web", 1, first=n)) for n, zone in enumerate(m.ZONES))
    plan = make_plan(build([m.pool(), *nodes]), Policy())
    _, web = plan.concentrations
    assert (web.domain, web.held, web.total, web.share_before) == ("node", 3, 3, pytest.approx(1 / 3, abs=1e-5))
    assert "100%: 3 of 3 replicas" in as_text(plan)
    assert "100%: 3 of 3 replicas" in plan_page(plan)
