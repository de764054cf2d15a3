"""Whether a node has no room for a DaemonSet that has come or grown since it was bought."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from nodesmith.api.karpenter import DISRUPTION_REASON, INITIALIZED, NodeClaim, NodePool
from nodesmith.api.nodes import Node
from nodesmith.api.pods import Pod
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.quantity import Resources, add_resources, readable_resources
from nodesmith.api.reason import Reason
from nodesmith.cluster.pod_index import daemon_set_key
from nodesmith.cluster.requests import pod_requests
from nodesmith.planning.drift import recorded_drift

DAEMON_SET_DRIFTED = "DaemonSetDrifted"
# A pod made sooner came with the node, and lost a race for room that its replacement could lose too.
NEW_AFTER = timedelta(minutes=2)
PATIENCE = timedelta(minutes=1)


def waits_for_its_node(pod: Pod) -> str:
    """The name of the node that has refused this DaemonSet pod, if it is one."""
    waits = pod.unschedulable and daemon_set_key(pod) and not (pod.deleting or pod.status.nominated_node_name)
    return pod.pinned_node if waits else ""


def outgrown(
    claim: NodeClaim, pool: NodePool, node: Node, residents: Sequence[Pod], waiting: Iterable[Pod], now: datetime
) -> Reason | None:
    """`waiting` are the DaemonSet pods that the node has refused."""
    initialized, recorded = claim.status.condition(INITIALIZED), recorded_drift(claim)
    if not (pool_settings(pool).drift_on_daemonsets and initialized and claim.status.is_true(INITIALIZED)):
        return None
    if recorded and recorded.code == DAEMON_SET_DRIFTED and claim.status.condition(DISRUPTION_REASON):
        return recorded  # its own drain makes room, which is no reason to stop halfway
    since, allocatable = initialized.last_transition_time or now, readable_resources(node.status.allocatable)
    for pod in sorted(waiting, key=lambda pod: pod.key):
        if since + NEW_AFTER <= (pod.metadata.creation_timestamp or now) <= now - PATIENCE:
            wanted, used = pod_requests(pod.spec, pod.status), _requested(residents)
            # A device that the node lacks altogether would be no reason to buy another type.
            short = [r for r, amount in wanted.items() if 0 < allocatable.get(r, 0) < used.get(r, 0) + amount]
            if short and (owner := pod.controller):
                name = f"{pod.metadata.namespace}/{owner.name}"
                return Reason(
                    DAEMON_SET_DRIFTED, f"it has too little {short[0]} for DaemonSet {name}", f"daemonset/{name}"
                )
    return None


def _requested(pods: Iterable[Pod]) -> Resources:
    total: Resources = {}
    for pod in pods:
        if not (pod.finished or pod.deleting):
            add_resources(total, pod_requests(pod.spec, pod.status))
    return total
