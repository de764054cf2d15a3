"""`pause` and `resume` on a real control plane, in the middle of a roll."""

import asyncio
import json
import sys
import threading
import time

import pytest

from nodesmith.api import keys, kinds
from nodesmith.cli.main import main
from nodesmith.kube.client import connect
from nodesmith.sandbox.running import run_stand_ins
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.processes.controller_process import eventually
from tests.support.sim.simulating import write_small_catalogue

HALF = 10
SMALL = m.among(keys.INSTANCE_TYPE, "s2", "s4"), m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND)
# No operator ever comes, so the roll stands still with these nodes tainted, however slow the machine is.
HOLDS_THE_ROLL = model.with_metadata(m.pdb("db", maxUnavailable=0), annotations={keys.MOVED_BY_OPERATOR: "true"})


@pytest.fixture
def plane(fresh_control_plane, tmp_path):
    """With stand-in kubelets."""
    done = threading.Event()
    kubelets = run_stand_ins(fresh_control_plane, tmp_path / "kubelets.log", lambda survey: done.is_set())
    (thread := threading.Thread(target=asyncio.run, args=[kubelets])).start()
    yield fresh_control_plane
    done.set()
    thread.join()


@pytest.fixture
def nodesmith(plane, monkeypatch, capfd):
    def call(*args):
        monkeypatch.setattr(sys, "argv", ["nodesmith", *args, f"--kubeconfig={plane.kubeconfig}"])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, capfd.readouterr().out

    return call


def items(plane, kind):
    async def fetch():
        async with connect(plane.kubeconfig) as api:
            return (await api.list(kind)).items

    time.sleep(0.3)  # polling must not starve what it waits for
    return [item for item in asyncio.run(fetch()) if not item.deleting]


def ready(plane, *apps):
    return sum(pod.ready and pod.metadata.labels["app"] in apps for pod in items(plane, kinds.POD))


def evictions(controller):
    return sum(line.get("record") == "eviction" and line["outcome"] == "evicted" for line in controller.lines())


def marked(plane):
    return sum(any(t.key in (keys.DISRUPTED, keys.FENCE) for t in n.spec.taints) for n in items(plane, kinds.NODE))


def old_nodes(plane):
    return sum("image" not in node.metadata.labels for node in items(plane, kinds.NODE))


def pool(**options):
    return m.pool("default", *SMALL, after="Never", budgets=[{"nodes": "100%"}], **options)


def test_a_pause_stops_a_roll_outlives_a_restart_and_is_resumed(plane, start, nodesmith, tmp_path):
    catalogue = f"--instance-types-file-path={write_small_catalogue(tmp_path)}"
    first = start(plane.kubeconfig, catalogue, "--disable-leader-election")
    plane.apply(m.node_class(), pool(), m.deployment("web", HALF, "3"), m.deployment("db", HALF, "3"), HOLDS_THE_ROLL)
    for wrong in ("--pool=defualt", "--for=2", "--for=0s"):
        assert nodesmith("pause", wrong) == (2, "")
    assert items(plane, kinds.PAUSE_CONFIG_MAP) == []
    eventually(lambda: ready(plane, "web", "db") == 2 * HALF)

    plane.apply(pool(labels={"image": "v2"}))
    eventually(lambda: old_nodes(plane) == HALF and marked(plane) == HALF)
    assert "Paused the cluster" in nodesmith("pause", "--for=1h", "--note=drill")[1]
    shown = eventually(lambda: items(plane, kinds.NODE_POOL)[0].status.condition("Paused"))
    assert ": drill (until " in shown.message
    assert items(plane, kinds.NODE_POOL)[0].status.is_true("Ready")
    eventually(lambda: not marked(plane))
    plane.kubectl("delete", "pdb/db")
    plane.apply(m.deployment("new", 1, "1", nodeSelector={keys.INSTANCE_TYPE: "s2"}))
    eventually(lambda: ready(plane, "new"))
    first.process.kill()

    second = start(plane.kubeconfig, catalogue, "--disable-leader-election")
    eventually(lambda: 'nodesmith_nodes_staying{code="Paused"' in second.get("/metrics")[1])
    explained = json.loads(nodesmith("explain", "--output=json", catalogue)[1])
    assert any(blocker["reason"]["message"].endswith(": drill") for blocker in explained["blockers"])
    assert (evictions(first), evictions(second), marked(plane), old_nodes(plane)) == (HALF, 0, 0, HALF)

    assert nodesmith("resume") == (0, "Ended the pause of the cluster.\n")
    eventually(lambda: old_nodes(plane) == 0 and ready(plane, "web", "db") == 2 * HALF)

    assert nodesmith("pause", "--pool=default")[0] == 0
    second.process.kill()
    plane.kubectl("delete", "nodepool/default")
    assert nodesmith("resume", "--pool=default") == (0, "Ended the pause of nodepool default.\n")
    assert nodesmith("resume", "--pool=default") == (2, "")
