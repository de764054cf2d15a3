"""Pods that need a feature which a node's kubelet must declare."""

from datetime import timedelta

import pytest

from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from nodesmith.scheduling.rules import refusal
from tests.support.cluster import model

RESTART_ALL, USER_NAMESPACES = "RestartAllContainersOnContainerExits", "UserNamespacesHostNetworkSupport"


def restarting(action="RestartAllContainers"):
    (pod,) = model.replicas("web", 1)
    pod["spec"]["containers"][0]["restartPolicyRules"] = [{"action": action}]
    return pod


@pytest.mark.parametrize(
    ("pod", "declared", "missing"),
    [
        (restarting(), [], RESTART_ALL),
        (restarting(), [USER_NAMESPACES], RESTART_ALL),
        (restarting(), [RESTART_ALL], None),
        (restarting("Restart"), [], None),
        (model.replicas("web", 1, hostNetwork=True, hostUsers=False), [RESTART_ALL], USER_NAMESPACES),
        (model.replicas("web", 1, hostUsers=False), [], None),
    ],
)
def test_a_node_is_launched_for_a_pod_whose_feature_no_node_declares(pod, declared, missing):
    claim, node = model.ready_node("a")
    node["status"]["declaredFeatures"] = declared
    cluster = model.build(claim, node)
    model.apply(cluster, pod)
    for seen in (cluster, cluster.copy()):
        why = refusal(seen, seen.pods.all["default/web-0"], seen.nodes["a"])
        assert (why.code, missing in why.message) == ("NodeFeature", True) if missing else why is None
        assert len(plan_provisioning(seen, Policy(), ObservedState()).launches) == bool(missing)


def test_a_new_node_that_lacks_the_feature_is_not_followed_by_another_at_once():
    cluster = model.build(model.ready_node("a", age=120), restarting())
    assert plan_provisioning(cluster, Policy(), ObservedState()).launches == []
    model.apply(cluster, now=model.NOW + timedelta(minutes=15))
    assert len(plan_provisioning(cluster, Policy(), ObservedState()).launches) == 1
