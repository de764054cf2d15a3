import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from nodesmith.api import keys
from nodesmith.cli.commands import analysis as command
from nodesmith.cli.main import main
from nodesmith.controllers.provisioning.pending_pods import Provisioner
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.sim.scheduler.scheduler import SchedulerMode
from tests.support import manifests as m
from tests.support.sim.simulating import keeping_pool, scenario, write_small_catalogue

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def simulate(monkeypatch, capfd):
    def call(*args):
        monkeypatch.setattr(sys, "argv", ["nodesmith", "simulate", *map(str, args)])
        with pytest.raises(SystemExit) as caught:
            main()
        return (caught.value.code, *capfd.readouterr())

    return call


@pytest.fixture
def small(tmp_path):
    def arguments(*more):
        (tmp_path / "in.yaml").write_text(dump_documents([keeping_pool(), m.deployment("web", 1, "1"), *more]))
        return "-f", tmp_path / "in.yaml", "--instance-types-file-path", write_small_catalogue(tmp_path)

    return arguments


def test_json_goes_to_stdout_and_warnings_to_stderr(simulate, small):
    status, out, err = simulate(*small(m.pod("huge", "99")), "--for", "10m", "-o", "json")
    result = json.loads(out)
    assert (status, err) == (0, "warning: not in the input, so assumed: KWOKNodeClass default (Ready)\n")
    counts = {key: result[key] for key in ("launches", "deletions", "evictions", "rebuys", "rollbacks")}
    assert counts == {"launches": 1, "deletions": 0, "evictions": 0, "rebuys": 0, "rollbacks": 0}
    assert (result["cost"]["before"], result["cost"]["after"]) == (0, 0.1)
    assert result["nodes"][0].items() >= {"name": "node-1", "nodePool": "default", "instanceType": "s2"}.items()
    assert (result["pendingPods"], result["violations"], result["timePending"]["longest"]) == (
        ["default/huge"],
        [],
        600,
    )
    assert [moment["event"] for moment in result["timeline"]] == ["launch"]


def test_text_tells_the_story_and_names_stay_text(simulate, small):
    hostile = "[red]x\x1b[2J"
    steps = scenario({"at": "5m", "rollout": {"target": "deployment/web", "image": hostile}})
    status, out, _ = simulate(*small(steps, m.deployment("huge", 3, "99")))
    assert status == 0
    assert "0:00:01  0.1000  launched 1 node: 1 s2\n" in out
    assert "> roll out deployment/web with image [red]x\\x1b[2J\n" in out
    assert " and 2 like it: " in out
    assert "Promises          all kept" in out


def test_a_long_timeline_is_cut_in_the_middle(simulate, small):
    out = simulate(*small(scenario({"every": "30s", "scale": {"target": "deployment/web", "replicas": 1}})))[1]
    assert "61 more lines" in out
    assert "0:59:30" in out


def test_a_broken_promise_exits_1(simulate, small, monkeypatch):
    async def do_nothing(self):
        pass

    monkeypatch.setattr(Provisioner, "_provision", do_nothing)
    status, out, _ = simulate(*small())
    assert status == 1
    assert "Broken promises\n" in out


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--for", "0s"], "--for: a run must last more than 0s"),
        (["--for", "9000h"], "at most 366 days"),
        (["--for", "1d"], "not a duration"),
        (["-o", "xml"], "not one of text, json"),
        (["--scheduler", "best"], "not one of default"),
        (["-f", "missing.yaml"], "missing.yaml: No such file"),
    ],
)
def test_unusable_input_exits_2(simulate, small, args, words):
    status, out, err = simulate(*small(), *args)
    assert (status, out) == (2, "")
    assert words in err


def test_every_scheduler_mode_is_offered():
    assert get_args(SchedulerMode) == command.SCHEDULER_MODES


@pytest.mark.parametrize("name", ["shop-bad-day.yaml", "shop-reports.yaml"])
def test_the_long_examples_pass_their_rehearsal(simulate, name):
    assert simulate("-f", EXAMPLES / "shop", "-f", EXAMPLES / "scenarios" / name, "--for", "1s")[0] == 0


def test_the_readmes_day_and_its_variant_pass_their_rehearsal(simulate, monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    (command,) = (line for line in Path("README.md").read_text().splitlines() if "--variant" in line)
    assert simulate(*command.replace("--variant", "-f").split()[3:], "--for", "1s")[0] == 0


def test_the_demo_scales_up_and_down(simulate):
    status, out, _ = simulate("-f", EXAMPLES / "shop", "-f", EXAMPLES / "scenarios" / "shop-rush.yaml", "-o", "json")
    result = json.loads(out)
    assert (status, result["waiting"]) == (0, [])
    calm, rush = (moment["cost"] for moment in result["timeline"] if moment["event"] == "step")
    assert max(calm, result["cost"]["after"]) < rush


def test_a_wasteful_layout_is_consolidated_and_the_timeline_says_why(simulate):
    status, out, _ = simulate("-f", EXAMPLES / "scenarios" / "half-empty.yaml")
    assert status == 0
    assert "empty: remove spare, to save $0.1942 an hour" in out
    assert "underutilized: remove default-" in out


def test_the_features_are_at_work_in_their_example(simulate):
    gates = "StaticCapacity=true,CapacityBuffer=true,NodeOverlay=true,NodeRepair=true"
    status, out, err = simulate("-f", EXAMPLES / "scenarios" / "features.yaml", "--feature-gates", gates)
    assert (status, err) == (0, "")
    assert "the condition KernelReady of its node has been False for too long" in out
    pools = [line.split()[:5] for line in out.splitlines() if " on-demand " in line]
    assert pools == [["default", "m6i.xlarge", "on-demand", "3", "6"], ["system", "m6a.large", "on-demand", "3", "0"]]


def test_a_rollback_says_which_move_it_undoes(simulate):
    out = simulate("-f", EXAMPLES / "failures" / "4-endless-drain.yaml", "--for", "7m")[1]
    assert "rolled back the removal of source: its drain made no progress" in out
    assert (out.count("rolled back"), out.count(" other)")) == (1, 0)


def test_a_move_that_a_restart_resumes_is_in_the_timeline(simulate, tmp_path):
    text = (EXAMPLES / "failures" / "4-endless-drain.yaml").read_text()
    (tmp_path / "in.yaml").write_text(text.replace("  steps:\n", "  steps:\n    - {at: 2m, restartController: {}}\n"))
    result = json.loads(simulate("-f", tmp_path / "in.yaml", "--for", "4m", "-o", "json")[1])
    assert "resume the removal of source" in [moment.get("message") for moment in result["timeline"]]
    assert result["rollbacks"] == 0


def test_one_seed_gives_the_same_bytes_under_any_hash_seed(tmp_path):
    zonal = m.deployment("web", 6, "700m", topologySpreadConstraints=[m.spread("web", keys.ZONE)])
    steps = scenario(
        {"at": "2m", "every": "5m", "scale": {"target": "deployment/batch", "replicas": [14, 2]}},
        {"at": "4m", "interrupt": {}},
        {"at": "4m", "shortage": {"capacityType": "spot", "for": "3m"}},
        {"at": "7m10s", "restartController": {}},
        {"at": "9m", "rollout": {"target": "deployment/web"}},
    )
    objects = m.node_class(), m.pool(), zonal, m.pdb("web", maxUnavailable=1), m.deployment("batch", 3, "1"), steps
    (tmp_path / "in.yaml").write_text(dump_documents([*objects, m.daemon_set("agent")]))
    files = ["-f", tmp_path / "in.yaml", "--instance-types-file-path", write_small_catalogue(tmp_path)]

    def start(seed, hash_seed):
        argv = [sys.executable, "-m", "nodesmith", "simulate", *files, "--for", "20m", "--seed", seed, "-o", "json"]
        return subprocess.Popen(argv, env=os.environ | {"PYTHONHASHSEED": hash_seed}, stdout=subprocess.PIPE)

    runs = [start("7", "1"), start("7", "2"), start("8", "1")]
    first, again, other = (process.communicate()[0] for process in runs)
    assert first == again
    assert json.loads(first)["evictions"] > 0
    assert json.loads(first)["timeline"] != json.loads(other)["timeline"]


def test_ctrl_c_ends_a_run_without_a_traceback(small):
    argv = [sys.executable, "-m", "nodesmith", "simulate", *small(), "--for", "8000h"]
    with subprocess.Popen(
        argv, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        assert process.stderr.readline().startswith(b"warning")
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", -signal.SIGINT)


def test_a_page_is_all_that_stdout_gets(simulate, small):
    status, out, _ = simulate(*small(), "--for", "1m", "-o", "html")
    assert status == 0
    assert out.startswith("<!doctype html>")
    assert out.endswith("</html>\n")
