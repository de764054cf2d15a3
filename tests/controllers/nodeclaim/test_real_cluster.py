"""The lifecycle's patches, evictions and finalizers, against the real Kubernetes programs."""

import pytest

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.controllers.world import claim
from tests.support.processes.sandbox import eventually, running_sandbox, write_manifests


@pytest.mark.usefixtures("kubernetes_programs")
def test_a_hand_made_claim_runs_pods_and_is_drained_within_its_pdb(tmp_path):
    startup = [{"key": "agent.example/not-ready", "effect": "NoSchedule"}]
    any_taint = [{"operator": "Exists"}]
    objects = [
        m.node_class(),
        claim("a", "c-4x-amd64-linux", startupTaints=startup, terminationGracePeriod="1h"),
        m.deployment("web", 1),
        m.pdb("web", maxUnavailable=0),
        m.deployment("operator", 1, tolerations=any_taint),
        m.daemon_set("cni", tolerations=any_taint),
    ]
    with running_sandbox(tmp_path, "-f", write_manifests(tmp_path / "in.yaml", *objects)) as sandbox:

        def condition(type_):
            conditions = sandbox.items("nodeclaims")[0]["status"]["conditions"]
            return next((found for found in conditions if found["type"] == type_), {})

        sandbox.await_output("1 node, 3 pods running")
        eventually(lambda: condition("Ready")["status"] == "True")
        sandbox.kubectl("delete", "node", sandbox.items("nodes")[0]["metadata"]["name"], "--wait=false")
        eventually(lambda: "PodDisruptionBudget default/web" in condition("Drained").get("message", ""))
        assert [taint["key"] for taint in sandbox.items("nodes")[0]["spec"]["taints"]] == [keys.DISRUPTED]
        sandbox.kubectl("delete", "pdb", "web")
        eventually(lambda: not sandbox.items("nodeclaims"))
        assert sandbox.items("nodes") == []
        eventually(lambda: not any(pod["spec"].get("nodeName") for pod in sandbox.items("pods")), seconds=25)
        eventually(lambda: sum(event["reason"] == "Evicted" for event in sandbox.items("events")) == 2)
