"""`nodesmith run` as a process."""

import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from nodesmith.kube.lease import RESERVED
from tests.support import manifests
from tests.support.kube.mock_api import write_kubeconfig
from tests.support.processes.controller_process import acting_as, eventually

LEASE = ("-n", "kube-system", "lease/karpenter-leader-election")
MANUAL = Path(__file__).parents[2] / "docs/reference/permissions.md"
CLAIM = {
    "apiVersion": "karpenter.sh/v1",
    "kind": "NodeClaim",
    "metadata": {"name": "by-hand"},
    "spec": {"nodeClassRef": manifests.CLASS_REF, "requirements": []},
}


@pytest.mark.parametrize(
    ("flag", "number"), [("--disable-leader-election", signal.SIGINT), ("--log-level=info", signal.SIGTERM)]
)
def test_an_unreachable_server_is_retried_while_healthy_but_not_ready(start, tmp_path, flag, number):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = {"server": f"https://127.0.0.1:{deaf.getsockname()[1]}"}
        config = write_kubeconfig(tmp_path / "config", server, namespace="team")
        controller = start(config, flag, "--cpu-requests=2000", "--ignore-dra-requests=false")
        retry = controller.logs("retrying")
        assert retry.get("lease") == (None if "disable" in flag else "team/karpenter-leader-election")
        assert (controller.get("/healthz")[0], controller.get("/readyz")[0]) == (200, 503)
        assert controller.logs("no effect")["setting"] == "--cpu-requests"
        assert controller.logs("DRA claims")["level"] == "WARN"
        assert controller.logs("starting")["address"] == "127.0.0.1"
        assert controller.stop(number) == (0, "stopped")


def warm_lists(controller):
    pattern = r'client_go_request_duration_seconds_count\{.*kind="daemonsets".*verb="LIST".*\} (\S+)'
    return sum(map(float, re.findall(pattern, controller.get("/metrics")[1])))


def test_one_leads_and_the_standby_takes_over(start, control_plane):
    first = start(control_plane.kubeconfig)
    first.logs("became the leader")
    second = start(control_plane.kubeconfig, "--disable-controller-warmup=false")
    assert second.logs("standing by")["leader"] == first.logs("became the leader")["identity"]
    eventually(lambda: first.get("/readyz")[0] == second.get("/readyz")[0] == 200)
    metrics = first.get("/metrics")[1]
    assert re.search(r'karpenter_build_info\{commit=".*goarch=".*goversion=".*,version="', metrics)
    leads = 'leader_election_master_status{name="karpenter-leader-election"} 1.0'
    eventually(lambda: warm_lists(second) == 1)
    assert (leads in metrics, leads in second.get("/metrics")[1]) == (True, False)
    assert sys.platform != "linux" or "process_resident_memory_bytes" in metrics

    assert first.stop() == (0, "stopped")
    holder = control_plane.kubectl("get", *LEASE, "-o=jsonpath={.spec.holderIdentity}")
    assert holder in (RESERVED, second.logs("became the leader")["identity"])
    eventually(lambda: "karpenter_cluster_state_synced 1.0" in second.get("/metrics")[1])
    assert (leads in second.get("/metrics")[1], warm_lists(second)) == (True, 1)

    control_plane.kubectl("patch", *LEASE, "--type=merge", '--patch={"spec": {"holderIdentity": "another"}}')
    assert second.process.wait(60) == 1
    assert "no longer the leader" in second.lines()[-1]["message"]
    control_plane.kubectl("delete", *LEASE)


def test_the_permissions_in_the_manual_are_enough(start, control_plane, tmp_path):
    controller = start(acting_as("nodesmith", control_plane, tmp_path), "--leader-election-name=permissions")
    assert "forbidden" in controller.logs("could not take or renew")["error"]
    control_plane.kubectl("apply", "-f", "-", stdin=re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    eventually(lambda: controller.get("/readyz")[0] == 200)
    leases = ("leases", "-A", "--field-selector=metadata.name=karpenter-leader-election")
    control_plane.kubectl("get", *leases, "--as=system:serviceaccount:kube-system:nodesmith")
    granted = len(controller.lines())

    control_plane.apply(manifests.node_class(), manifests.pool(), CLAIM)
    nodes = ("get", "nodes", "-l", "karpenter.sh/registered=true", "-o=jsonpath={.items[*].metadata.name}")
    node = eventually(lambda: control_plane.kubectl(*nodes))
    control_plane.apply(manifests.pod("web", nodeName=node, terminationGracePeriodSeconds=0))
    control_plane.kubectl("delete", "nodeclaims", "--all", "--timeout=60s")
    assert [line for line in controller.lines()[granted:] if "forbidden" in str(line)] == []
