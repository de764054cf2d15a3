import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.subjects import ExplainSubject
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.analysis.plan.selectors import selector_notices
from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from nodesmith.cli.commands import analysis
from nodesmith.cli.main import main
from nodesmith.cli.options import policy_of
from nodesmith.inputs import load
from nodesmith.planning.controller_status import ControllerStatus
from nodesmith.planning.policy import Policy
from nodesmith.report.explain import in_depth, overview
from nodesmith.report.html.pages import plan_page
from nodesmith.report.plan import as_text
from tests.analysis.plan.test_plan import PROTECTED, with_claim
from tests.analysis.test_controller_status import with_record
from tests.support import manifests as m
from tests.support.cluster.model import build, ready_node, replicas
from tests.support.inputs.sources import as_written, only, saved, small_dump
from tests.support.processes.sandbox import write_manifests
from tests.support.sim.simulating import write_small_catalogue

ROOT = Path(__file__).parents[2]
DUMP = ROOT / "examples" / "dump.yaml"
HOSTILE = "[red]x[/red]\x1b]0;title\x07\x9b2J\r\nforged\u202e"
BOLD = re.compile(r"\x1b\[[01]m")


@pytest.fixture
def nodesmith(monkeypatch, capfd):
    def call(*args):
        monkeypatch.setattr(sys, "argv", ["nodesmith", *map(str, args)])
        with pytest.raises(SystemExit) as caught:
            main()
        return (caught.value.code, *capfd.readouterr())

    return call


def test_the_plan_has_the_promised_keys(nodesmith):
    status, out, err = nodesmith("plan", "-f", DUMP, "-o", "json")
    found = json.loads(out)
    assert (status, err) == (0, "")
    assert found["cost"]["before"] > found["cost"]["after"] > found["cost"]["settled"] > found["cost"]["lowerBound"] > 0
    assert set(found["launches"][0]) >= {"name", "nodePool", "instanceType", "zone", "capacityType", "price", "pods"}
    billed = [node for node in found["nodes"] if node["price"] and node["before"]]
    assert found["cost"]["before"] == pytest.approx(sum(node["price"] for node in billed))
    assert found["cost"]["extras"]["before"]["disks"] == pytest.approx(sum(n["extras"]["disks"] for n in billed))
    assert found["launches"][0]["extras"]["disks"] > 0
    assert all(set(move) >= {"reason", "remove", "launches", "waves"} for move in found["moves"])
    assert [item["pod"] for item in found["unschedulable"]] == ["ml/trainer-0"]


def test_an_edit_shows_what_it_would_drift_and_lose(nodesmith):
    _, out, _ = nodesmith("plan", "-f", DUMP, "-f", DUMP.with_name("dump-amd-pool.yaml"))
    assert "general-v7r4j: it has the label karpenter.k8s.aws/instance-family=c6i" in out
    assert "Still there at the end of this plan: general-d8m2x\n" in out
    assert "lose shop/debug" in out


def test_notices_go_to_stderr(nodesmith, tmp_path):
    gated = write_manifests(tmp_path / "gated.yaml", m.pod("gated", schedulingGates=[{"name": "quota"}]))
    for command in ("plan", "explain"):
        status, out, err = nodesmith(command, "-f", DUMP, "-f", gated, "-o", "json")
        assert (status, err) == (0, f"warning: {json.loads(out)['notices'][0]}\n")


def test_a_field_that_is_ignored_is_named(nodesmith, tmp_path):
    pool = merged(m.pool(disruption={"consolidationPolcy": "WhenEmpty"}), {"spec": {"startupTaints": []}})
    edit = write_manifests(tmp_path / "edit.yaml", pool, merged(m.deployment("web", 1), {"spec": {"tolerations": []}}))
    stored = write_manifests(tmp_path / "dump.yaml", merged(m.pool(), {"metadata": {"uid": "1"}}), m.node_class())
    catalogue = "--instance-types-file-path", write_small_catalogue(tmp_path)
    notices = json.loads(nodesmith("plan", "-f", stored, "-f", edit, "-o", "json", *catalogue)[1])["notices"]
    places = [re.fullmatch(r".*edit.yaml:(\d+): .* \(it is ignored\)", notice)[1] for notice in notices]
    fields = {Path(edit).read_text().splitlines()[int(line) - 1].split(":")[0].strip() for line in places}
    assert fields == {"consolidationPolcy", "startupTaints", "tolerations"}


@pytest.mark.parametrize("snapshot", [False, True])
def test_an_edit_to_a_classs_selectors_is_owned_up_to(tmp_path, snapshot):
    dump, catalogue = saved(tmp_path, *small_dump()), write_small_catalogue(tmp_path)
    if snapshot:
        dump.write_bytes(b"".join(snapshot_lines(load([dump], catalogue=catalogue))))
    [written] = map(as_written, only("EC2NodeClass", small_dump()))

    def notices(**spec):
        return list(
            selector_notices(load([dump, saved(tmp_path, merged(written, {"spec": spec}))], catalogue=catalogue))
        )

    assert notices() == notices(userData="drifts them anyway", subnetSelectorTerms=[{"id": "subnet-1"}]) == []
    [notice] = notices(subnetSelectorTerms=[{"id": "subnet-1"}], amiSelectorTerms=[{"alias": "al2023@v20990101"}])
    assert "changes spec.amiSelectorTerms and spec.subnetSelectorTerms, which may drift 3 of its nodes" in notice


def test_the_warning_about_selectors_reaches_the_user(nodesmith, tmp_path):
    [written] = map(as_written, only("EC2NodeClass", small_dump()))
    edit = merged(written, {"spec": {"securityGroupSelectorTerms": [{"id": "sg-1"}]}})
    files = "-f", saved(tmp_path, *small_dump(), edit), "--instance-types-file-path", write_small_catalogue(tmp_path)
    assert "securityGroupSelectorTerms, which may drift 3" in nodesmith("explain", "nodepool/general", *files)[2]


def test_waiting_pods_do_not_hide_the_saving():
    analysis = make_plan(build(ready_node("a", "s2"), replicas("web", 1, "8")), Policy())
    assert "add $263 a month, and the rest saves $73." in as_text(analysis)
    assert "add $263 a month, and the rest saves $73." in plan_page(analysis)


def test_an_unknown_name_exits_2_with_near_ones(nodesmith):
    status, out, err = nodesmith("explain", "node/general-d8m2z", "-f", DUMP)
    assert (status, out) == (2, "")
    assert "did you mean node/general-d8m2x" in err


@pytest.mark.parametrize(
    "typed",
    [
        "pod/ml/trainer-0 -f=dump.yaml -o=json",
        "pod trainer-0 -n ml -f dump.yaml,dump.yaml -ojson",
        "pods/trainer-0 -n=ml --filename=dump.yaml --output=json",
        "po ml/trainer-0 -Rf deep -o json",
    ],
)
def test_kubectls_habits_work(nodesmith, monkeypatch, tmp_path, typed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep" / "down").mkdir(parents=True)
    pods = (merged(m.pod("trainer-0"), {"metadata": {"namespace": namespace}}) for namespace in ("ml", "web"))
    shutil.copy(write_manifests(tmp_path / "dump.yaml", *pods), tmp_path / "deep" / "down")
    status, out, _ = nodesmith("explain", *typed.split(), "--instance-types-file-path", write_small_catalogue(tmp_path))
    assert (status, [item["name"] for item in json.loads(out)["items"]]) == (0, ["ml/trainer-0"])


def test_flags_that_cannot_apply_are_not_passed_over(nodesmith):
    assert "with -f no cluster is read" in nodesmith("snapshot", "--context", "prod", "-f", DUMP)[2]
    assert nodesmith("explain", "-n", "shop", "-f", DUMP)[0] == 2


def test_a_flag_outranks_what_the_controller_posted_and_a_switch_needs_no_value(nodesmith):
    posted = Policy(respect_preferences=False, strict_min_values=False, ignore_dra_requests=False)
    cluster = build(with_record(m.pool(), keys.CONTROLLER_STATUS, ControllerStatus(1, posted)))
    assert policy_of(None, None, None, {}, cluster) == posted
    assert policy_of("Respect", "Strict", True, {}, cluster) == Policy()
    assert nodesmith("explain", "--ignore-dra-requests", "nodepool/search", "-f", DUMP)[0] == 0


def test_the_flags_of_run_change_the_answer(nodesmith):
    def codes(*flags):
        out = nodesmith("explain", "node/batch-x4g6d", "-f", DUMP, "-o", "json", *flags)[1]
        return [why["code"] for why in json.loads(out)["items"][0]["reasons"]]

    assert "SpotToSpotOff" in codes()
    assert "SpotToSpotOff" not in codes("--feature-gates", "SpotToSpotConsolidation=true")


@pytest.mark.parametrize(
    "example", re.findall(r"nodesmith (.*examples/.*)", f"{analysis.plan.__doc__}\n{analysis.explain.__doc__}")
)
def test_the_examples_in_the_help_work(nodesmith, monkeypatch, example):
    monkeypatch.chdir(ROOT)
    status, out, _ = nodesmith(*shlex.split(example))
    assert status == 0
    assert out.strip()
    assert "\x1b" not in out


def test_the_manual_shows_real_output(nodesmith, monkeypatch):
    monkeypatch.chdir(ROOT)
    sessions = re.findall(r"```\n\$ nodesmith (.*?)\n(.*?)```", (ROOT / "docs/guides/ask.md").read_text(), re.DOTALL)
    assert sessions
    for command, shown in sessions:
        out = nodesmith(*shlex.split(command))[1]
        assert [line for line in shown.splitlines() if line.strip() != "..." and line not in out.splitlines()] == []


def test_the_text_of_users_stays_text():
    pool = m.pool(HOSTILE, budgets=[{"nodes": HOSTILE}]), m.pool()
    drifted = with_claim(ready_node(f"a{HOSTILE}", pods=replicas(f"a{HOSTILE}", 1)), conditions=["Drifted"])
    drifted[0]["status"]["conditions"][-1]["message"] = HOSTILE
    held = ready_node(f"b{HOSTILE}", "s2", pods=replicas(f"b{HOSTILE}", 1, "2", **PROTECTED))
    waiting = replicas(f"c{HOSTILE}", 1, nodeSelector={keys.ZONE: HOSTILE}), replicas(f"d{HOSTILE}", 1, "8")
    cluster = build(pool, drifted, held, waiting)
    texts = [
        as_text(make_plan(cluster, Policy(), prices=HOSTILE)),
        overview(make_explanation(cluster.copy(), Policy())),
    ]
    for subject in (("node", f"a{HOSTILE}"), ("pod", f"default/c{HOSTILE}-0"), ("nodepool", HOSTILE)):
        texts.append(in_depth(make_explanation(cluster.copy(), Policy(), ExplainSubject(*subject))))
    for text in texts:
        assert "[red]x[/red]\\x1b]0;title\\x07\\x9b2J forged\\u202e" in text
        assert all(line.isprintable() for line in BOLD.sub("", text).split("\n"))
        assert not re.search(r"^\s*forged", text, re.MULTILINE)


@pytest.mark.parametrize(("environment", "styled"), [({"NO_COLOR": ""}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_styles_unless_no_color_is_set(environment, styled):
    ours, theirs = pty.openpty()
    argv = [sys.executable, "-m", "nodesmith", "explain", "nodepool/search", "-f", DUMP]
    with os.fdopen(ours, "rb", buffering=0) as terminal, os.fdopen(theirs, "wb") as screen:
        subprocess.run(argv, stdout=screen, env=os.environ | environment, check=True)
        assert (b"\x1b" in terminal.read(4096)) == styled


def test_a_hand_written_rollout_and_cronjob_go_by_their_own_names(nodesmith, tmp_path):
    rollout = m.deployment("web", 2) | {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}
    runs = {"schedule": "*/5 * * * *", "jobTemplate": {"spec": m.job("tick", run_time="1m")["spec"]}}
    manifests = write_manifests(
        tmp_path / "in.yaml", m.pool(), rollout, m.job("tick") | {"kind": "CronJob", "spec": runs}
    )
    given = "-f", manifests, "--instance-types-file-path", write_small_catalogue(tmp_path)
    assert nodesmith("explain", "ro/web", *given)[1].startswith("rollout/default/web has 2 pods")
    assert nodesmith("explain", "cj/tick", *given)[1].startswith("cronjob/default/tick has no pod")
    assert "rollout/default/web  node " in nodesmith("plan", *given)[1]
    harm = json.loads(nodesmith("simulate", *given, "--for", "9m", "-o", "json")[1])["harm"]
    ended = {one["workload"]: one["completedJobs"] > 0 for one in harm["workloads"]}
    assert ended == {"rollout/default/web": False, "cronjob/default/tick": True}
