"""A Karpenter that comes back, on a real control plane and under the permissions in the manual."""

import asyncio
import json
import re
import subprocess
import sys
import threading

import pytest

from nodesmith.kube.client import connect
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.lease import KARPENTER_LEASE
from nodesmith.providers import bundled
from tests.cli.test_run import MANUAL
from tests.support import manifests as m
from tests.support.kube.elections import ClientGo
from tests.support.processes.controller_process import acting_as, eventually

pytestmark = pytest.mark.control_plane(crds=bundled.manifests(), controllers=[])
PAUSE = '-o=jsonpath={.status.conditions[?(@.type=="Paused")].message}'


@pytest.fixture
def plane(control_plane):
    control_plane.kubectl("apply", "-f", "-", stdin=re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    control_plane.apply(m.node_class(), m.pool())
    yield control_plane
    control_plane.kubectl("delete", "leases", "-A", f"--field-selector=metadata.name={KARPENTER_LEASE}")


@pytest.fixture
def karpenters(plane):
    """Starts one in each of the given namespaces."""
    started, threads, done = [], [], threading.Event()

    async def campaign(namespace):
        async with connect(plane.kubeconfig) as api:
            started.append(candidate := ClientGo(api, SystemClock(), f"{namespace}/{KARPENTER_LEASE}"))
            task = asyncio.create_task(candidate.run())
            await asyncio.to_thread(done.wait)
            task.cancel()

    def start_in(*namespaces):
        threads.extend(threading.Thread(target=asyncio.run, args=[campaign(one)]) for one in namespaces)
        for thread in threads:
            thread.start()
        eventually(lambda: len(started) == len(namespaces))
        return started

    yield start_in
    done.set()
    for thread in threads:
        thread.join()


def nodesmith(plane, *args):
    command = [sys.executable, "-m", "nodesmith", *args, f"--kubeconfig={plane.kubeconfig}"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_it_waits_in_any_namespace_until_the_hand_back(plane, start, karpenters, tmp_path):
    metadata = {"namespace": "default", "name": KARPENTER_LEASE}
    plane.apply({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata})
    leader = start(acting_as("nodesmith", plane, tmp_path))
    leader.logs("became the leader")
    both = karpenters("kube-system", "default")
    assert nodesmith(plane, "pause", "--note=drill").returncode == 0
    assert eventually(lambda: plane.kubectl("get", "nodepool/default", PAUSE)).endswith(": drill")
    columns = re.search(r"'(custom-columns=.*)'", (MANUAL.parents[1] / "guides/on-call.md").read_text())[1]
    assert "drill" in plane.kubectl("get", "nodepools", "-o", columns)

    assert leader.stop() == (0, "stopped")
    tries = [one.tries for one in both]
    unheeded = nodesmith(plane, "pause")
    assert (unheeded.returncode, "no nodesmith leads, so nothing will heed" in unheeded.stderr) == (1, True)
    eventually(lambda: all(one.tries > before + 1 for one, before in zip(both, tries, strict=True)))
    assert [one.began for one in both] == [None, None]

    assert nodesmith(plane, "handback").stdout.count(": released it") == 2
    eventually(lambda: all(one.began for one in both))
    assert plane.kubectl("get", "nodepool/default", PAUSE) == ""
    assert nodesmith(plane, "resume").returncode == 0


def test_the_leader_gives_way_to_one_without_leader_election_and_takes_its_marks_away(plane, start, tmp_path):
    leader = start(acting_as("nodesmith", plane, tmp_path))
    eventually(lambda: leader.get("/readyz")[0] == 200)
    variables = [{"name": "KARPENTER_SERVICE", "value": "k"}, {"name": "DISABLE_LEADER_ELECTION", "value": "true"}]
    pod = m.pod("karpenter", nodeName="a", containers=[{"name": "controller", "image": "k", "env": variables}])
    pod["metadata"]["labels"] = {"app.kubernetes.io/name": "karpenter"}
    plane.apply(pod)
    assert nodesmith(plane, "pause").returncode == 0
    eventually(lambda: plane.kubectl("get", "nodepool/default", PAUSE))
    status = {"status": {"containerStatuses": [{"name": "controller", "state": {"running": {}}}]}}
    plane.kubectl("patch", "pod/karpenter", "--subresource=status", "--type=merge", f"--patch={json.dumps(status)}")

    assert leader.process.wait(60) == 1
    assert leader.lines()[-1]["error"] == "pod default/karpenter is live too, without leader election"
    assert plane.kubectl("get", "nodepool/default", PAUSE) == ""
    standby = start(acting_as("nodesmith", plane, tmp_path))
    standby.logs("another autoscaler is live")
    assert {"nodesmith_karpenter_leads 1.0", "nodesmith_karpenter_pods 1.0"} <= {
        *standby.get("/metrics")[1].split("\n")
    }
    plane.kubectl("delete", "pod/karpenter", "--force")
    standby.logs("became the leader")
