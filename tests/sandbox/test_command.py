"""`nodesmith sandbox` from end to end: the real control plane, the stand-ins and the controller."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from nodesmith.api import keys
from nodesmith.files.manifests import read_manifests
from tests.support.manifests import PRICES, deployment, node_class, pod, pod_template, pool
from tests.support.processes.sandbox import eventually, live_processes, running_sandbox, write_manifests

SHOP = Path(__file__).parents[2] / "examples" / "shop"
real = pytest.mark.usefixtures("kubernetes_programs")


def write_catalogue(path):
    place = [
        {"key": keys.ZONE, "operator": "In", "values": ["za"]},
        {"key": keys.CAPACITY_TYPE, "operator": "In", "values": [keys.ON_DEMAND]},
    ]
    types = [
        {
            "name": name,
            "architecture": "amd64",
            "operatingSystems": ["linux"],
            "resources": {"cpu": name[1:], "memory": "16Gi"},
            "offerings": [{"Price": price, "Requirements": place}],
        }
        for name, price in PRICES.items()
    ]
    path.write_text(json.dumps(types))
    return path


@real
def test_every_pod_of_the_shop_runs(tmp_path):
    manifests = read_manifests([SHOP])
    replicas = sum(m.body["spec"]["replicas"] for m in manifests if m.kind in ("Deployment", "StatefulSet"))
    agents = sum(m.kind == "DaemonSet" for m in manifests)
    with running_sandbox(tmp_path, "-f", SHOP, "--until-running") as sandbox:
        assert sandbox.status() == 0
    nodes, running = map(int, re.findall(r"(\d+) nodes, (\d+) pods running, 0 waiting", sandbox.output)[-1])
    assert running == replicas + agents * nodes


@real
def test_scaling_up_buys_the_cheapest_node_and_scaling_to_zero_removes_it(tmp_path):
    startup = {"startupTaints": [{"key": "agent.example/not-ready", "effect": "NoSchedule"}]}
    objects = [deployment("web", 0, "1"), pool(after="0s", template=startup), node_class()]
    files, catalogue = write_manifests(tmp_path / "in.yaml", *objects), write_catalogue(tmp_path / "types.json")
    with running_sandbox(tmp_path, "-f", files, "--instance-types-file-path", catalogue) as sandbox:
        sandbox.kubectl("scale", "deployment/web", "--replicas=3")
        sandbox.await_output(r"1 node, 3 pods running, 0 waiting, \$0.1900 an hour")
        [node] = sandbox.items("nodes")
        assert node["metadata"]["labels"][keys.INSTANCE_TYPE] == "s4"
        sandbox.kubectl("scale", "deployment/web", "--replicas=0")
        sandbox.await_output(f"node/{node['metadata']['name']} gone")
        eventually(lambda: not sandbox.items("nodeclaims"))


@real
def test_the_option_chooses_the_version(tmp_path, monkeypatch, kubernetes_programs):
    """By a cache in which the programs at hand go by another version."""
    cached = tmp_path / "cache" / "nodesmith" / "kubernetes-1.99"
    (cached / "bin").mkdir(parents=True)
    (cached / ".finished").touch()
    for name, path in kubernetes_programs.items():
        (cached / "bin" / name).symlink_to(path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with running_sandbox(tmp_path, "--kubernetes-version", "1.99") as sandbox:
        sandbox.await_output(re.escape(f"Try: {cached}/bin/kubectl"))


@real
def test_startup_taints_can_be_kept_and_the_controller_gets_the_gates(tmp_path, monkeypatch):
    def taints():
        return [[taint["key"] for taint in node["spec"].get("taints", ())] for node in sandbox.items("nodes")]

    monkeypatch.setenv("FEATURE_GATES", "StaticCapacity=true")
    startup = {"startupTaints": [{"key": "agent", "effect": "PreferNoSchedule"}]}
    # The Job takes longer than the taint would stay.
    spec = {"template": pod_template("once", restartPolicy="Never")}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "once"}, "spec": spec}
    files = write_manifests(tmp_path / "in.yaml", pool(replicas=1, template=startup), node_class(), job)
    with running_sandbox(tmp_path, "-f", files, "--keep-startup-taints") as sandbox:
        sandbox.kubectl("wait", "--for=condition=Complete", "job/once", "--timeout=120s")
        assert taints() == [["agent"]]


@real
def test_pods_that_cannot_run_end_it_with_their_reasons(tmp_path):
    objects = [pool(), node_class(), pod("huge", "1000"), deployment("vip", 2, priorityClassName="absent")]
    files = write_manifests(tmp_path / "in.yaml", *objects)
    with running_sandbox(tmp_path, "-f", files, "--until-running", "--timeout", "10s") as sandbox:
        assert sandbox.status() == 1
    reasons = sandbox.output.partition("not every pod runs after 10 s")[2]
    assert re.search(r"pod/default/huge: \w+", reasons)
    assert re.search(r"deployment/default/vip: .*no PriorityClass with name absent", reasons)


@real
def test_a_rejected_object_fails_a_run_that_waits_for_every_pod(tmp_path):
    files = write_manifests(tmp_path / "in.yaml", deployment("web", -1), node_class())
    with running_sandbox(tmp_path, "-f", files, "--until-running") as sandbox:
        assert sandbox.status() == 2
    assert f"{files}:1: Deployment web: " in sandbox.output
    assert "rejected 1 of 2 objects" in sandbox.output


@real
@pytest.mark.parametrize(
    ("number", "status", "moment"),
    [
        (signal.SIGINT, 130, "0 nodes"),
        (signal.SIGTERM, 143, "Starting etcd"),
        (signal.SIGHUP, 129, "0 nodes"),
        (signal.SIGKILL, -9, "0 nodes"),
    ],
)
def test_a_signal_leaves_no_process_and_no_credentials(tmp_path, number, status, moment):
    def children():
        found = {pid for pid, parent in live_processes().items() if parent == sandbox.process.pid}
        return found if len(found) >= 3 else None

    with running_sandbox(tmp_path) as sandbox:
        sandbox.await_output(moment)
        started = eventually(children)
        os.killpg(sandbox.process.pid, number)  # as a terminal does
        assert sandbox.status() == status
    eventually(lambda: not started & live_processes().keys(), 20)
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == []
    assert "Traceback" not in sandbox.output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-f", "broken.yaml"], "broken.yaml:2: not valid YAML"),
        (["-f", "absent.yaml"], "absent.yaml: No such file"),
        (["--instance-types-file-path", "broken.yaml"], "broken.yaml: not valid JSON"),
        (["--until-running", "--timeout", "soon"], "--timeout: "),
        (["--kubernetes-version", "latest"], "'latest' is not a version of Kubernetes, such as 1.34"),
        (["--kubernetes-version", "1.32/.."], "is not a version"),
        (["--timeout", "1m"], "--timeout needs --until-running"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.yaml").write_text("kind: Pod\nname: a: b\n")
    with running_sandbox(tmp_path, *args) as sandbox:
        assert sandbox.status() == 2
    [line] = sandbox.output.splitlines()
    assert message in line
