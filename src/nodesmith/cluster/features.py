"""Kubelet features that a pod may need, and that kube-scheduler looks for in a Node's `status.declaredFeatures`."""

from collections.abc import Callable

from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import PodSpec
from nodesmith.api.core.selectors import Requirement
from nodesmith.cluster.needs import NodeFilter

FEATURE = "kubelet feature"


def _restarts_all_containers(spec: PodSpec) -> bool:
    rules = (rule for container in (*spec.init_containers, *spec.containers) for rule in container.restart_policy_rules)
    return any(rule.action == "RestartAllContainers" for rule in rules)


FEATURES: dict[str, Callable[[PodSpec], bool]] = {
    "RestartAllContainersOnContainerExits": _restarts_all_containers,
    "UserNamespacesHostNetworkSupport": lambda spec: spec.host_network and not spec.host_users,
}
"""By name, whether a pod needs it."""

# A node is marked for what it lacks, so that one which has yet to join passes. No real label can have such a key.
_MARKS = {name: f"(lacks {name})" for name in FEATURES}
FEATURE_OF = {NodeFilter(FEATURE, ((Requirement(mark, "DoesNotExist"),),)): name for name, mark in _MARKS.items()}


def feature_filters(spec: PodSpec) -> list[NodeFilter]:
    return [node_filter for node_filter, name in FEATURE_OF.items() if FEATURES[name](spec)]


def lacking(node: Node) -> dict[str, str]:
    """The labels by which those filters refuse the node."""
    return {mark: "" for name, mark in _MARKS.items() if name not in node.status.declared_features}
