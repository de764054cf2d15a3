"""The modes that share a cluster with another controller, against the real Kubernetes programs."""

import json
import re
import subprocess
import sys

import pytest

from nodesmith.api import keys
from nodesmith.providers import bundled
from tests.support import manifests
from tests.support.processes.controller_process import acting_as, eventually


def hand_back(control_plane, *flags):
    command = [sys.executable, "-m", "nodesmith", "handback", f"--kubeconfig={control_plane.kubeconfig}", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def items(control_plane, kind):
    return json.loads(control_plane.kubectl("get", kind, "-o=json"))["items"]


@pytest.mark.control_plane(crds=[*bundled.manifests(), *bundled.manifests(canary=True)], controllers=[], audit=True)
def test_a_dry_run_and_a_canary_beside_another_controller_and_then_a_hand_back(start, fresh_control_plane, tmp_path):
    plane = fresh_control_plane
    # It may do anything, so that only its own restraint keeps writes out of the audit log.
    plane.kubectl(
        "create", "clusterrolebinding", "a", "--clusterrole=cluster-admin", "--serviceaccount=kube-system:dry"
    )
    canary_class = manifests.node_class() | {"apiVersion": "nodesmith.dev/v1alpha1"}
    canary_pool = manifests.pool("canary", template={"nodeClassRef": manifests.CLASS_REF | {"group": "nodesmith.dev"}})
    plane.apply(manifests.node_class(), canary_class, manifests.pool(), canary_pool, manifests.pod("anywhere", "1"))
    dry = start(acting_as("dry", plane, tmp_path), "--dry-run")
    assert dry.logs("would launch a node")["firstPods"] == ["default/anywhere"]

    main = start(plane.kubeconfig, "--leader-election-namespace=default")
    main.logs("registered nodeclaim")
    canary = start(plane.kubeconfig, "--canary")
    canary.logs("became the leader")
    plane.apply(manifests.pod("chosen", "3", nodeSelector={keys.NODE_POOL: "canary"}), manifests.pod("either", "20"))
    eventually(lambda: sum(keys.REGISTERED in node["metadata"]["labels"] for node in items(plane, "nodes")) == 3)
    assert sorted(claim["metadata"]["labels"][keys.NODE_POOL] for claim in items(plane, "nodeclaims")) == [
        "canary",
        "default",
        "default",
    ]
    eventually(lambda: re.search(r'spent_dollars_total{nodepool="default"} (?!0.0\n)', dry.get("/metrics")[1]))
    assert (dry.get("/readyz")[0], dry.stop()) == (200, (0, "stopped"))
    # A busy API server answers so while it builds the watch cache of a new CRD.
    lines = (line for line in dry.lines() if line.get("error") != "storage is (re)initializing")
    assert [line for line in lines if line["level"] != "INFO"] == []

    def requests_of(who):
        return [event for event in plane.audit_log() if who in str(event.get("impersonatedUser", ""))]

    assert {event["verb"] for event in requests_of("kube-system:dry")} == {"list", "watch"}
    assert "leases" not in {event["objectRef"]["resource"] for event in requests_of("kube-system:dry")}
    for controller, others in ((main, "canary-"), (canary, "default-")):
        assert [line for line in controller.lines() if others in str(line.get("NodeClaim"))] == []

    refused = hand_back(plane)
    assert (refused.returncode, refused.stdout, "stop it first" in refused.stderr) == (1, "", True)
    assert main.stop() == canary.stop() == (0, "stopped")
    done = hand_back(plane)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Cleaned 8 objects.")
    assert "is a canary's" in done.stderr
    annotated = (obj["metadata"]["annotations"] for obj in items(plane, "nodes,nodeclaims,nodepools"))
    assert [key for annotations in annotated for key in annotations if "nodesmith" in key] == []
