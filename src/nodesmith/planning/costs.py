"""What a node costs to keep, and what it costs its pods to remove it."""

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, until_pods_change


def hourly_cost(cluster: Cluster, node: NodeState) -> float:
    """Its price and its pool's node fee."""
    return (cluster.price_of(node) or 0.0) + pool_settings(cluster.pools.get(node.pool_name)).node_fee


def pod_cost(pod: Pod) -> float:
    """Returns what evicting the pod costs: 1, which priority and pod-deletion-cost move between 0 and 10."""
    if not pod.spec.priority and keys.POD_DELETION_COST not in pod.metadata.annotations:
        return 1
    stated = label_integer(pod.metadata.annotations.get(keys.POD_DELETION_COST)) or 0
    return min(max(1 + stated / 2**27 + pod.spec.priority / 2**25, 0), 10)


@until_pods_change
def disruption_cost(node: NodeState) -> float:
    """1 for the node itself, so 1 in all for a node that counts as empty."""
    return 1 + sum([pod_cost(state.pod) for state in node.workloads if not state.cls.identity.terminating])


def idle_share(node: NodeState) -> float:
    """Returns how much of its CPU and memory no workload has asked for."""
    used = (workload_requests(node).get(r, 0) / max(node.shape.allocatable.get(r, 0), 1) for r in (CPU, MEMORY))
    return max(0.0, 1 - sum(used) / 2)


@until_pods_change
def workload_requests(node: NodeState) -> Resources:

    total: Resources = {}
    for state in node.workloads:
        for resource, amount in state.cls.needs.requests:
            total[resource] = total.get(resource, 0) + amount
    return total
