"""What a node costs to keep, how much of it is in use, and how much each of its pods minds an eviction."""

import sys

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.grouping import grouped
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, until_pods_change


def hourly_cost(cluster: Cluster, node: NodeState) -> float:
    """Returns the node's price with its pool's node fee."""
    return (cluster.price_of(node) or 0.0) + pool_settings(cluster.pools.get(node.pool_name)).node_fee


def staying_nodes(cluster: Cluster) -> dict[str, list[NodeState]]:
    """Returns by pool the nodes of claims that are not on their way out."""
    nodes = (node for node in cluster.nodes.values() if node.claim and not node.shape.leaving)
    return grouped(nodes, lambda node: node.pool_name)


def pod_cost(pod: Pod) -> float:
    """Returns the weight of the pod's eviction: 1, which its priority and its stated cost move between 0 and 10."""
    annotations = pod.metadata.annotations
    stated = annotations.get(keys.DISRUPTION_COST, annotations.get(keys.POD_DELETION_COST))
    if not pod.spec.priority and stated is None:
        return 1
    return min(max(1 + (label_integer(stated) or 0) / 2**27 + pod.spec.priority / 2**25, 0), 10)


@until_pods_change
def disruption_cost(node: NodeState) -> float:
    """Returns the weights of the node's pods, and 1 for the node itself."""
    return 1 + sum([pod_cost(state.pod) for state in node.workloads if not state.cls.identity.terminating])


def idle_share(node: NodeState) -> float:
    """Returns how much of its CPU and memory no workload has asked for."""
    return unused_share(workload_requests(node), node.shape.allocatable)


def unused_share(requests: Resources, allocatable: Resources) -> float:
    return max(0.0, 1 - sum([requests.get(r, 0) / max(allocatable.get(r, 0), 1) for r in (CPU, MEMORY)]) / 2)


def dominant_share(requests: Resources, allocatable: Resources) -> float:
    """Returns the largest share that the requests take of any resource, such as a node's GPUs or its pod slots."""
    return min(1.0, max([amount / size for r, amount in requests.items() if (size := allocatable.get(r))], default=0))


@until_pods_change
def workload_requests(node: NodeState) -> Resources:
    total: Resources = {}
    for state in node.workloads:
        for resource, amount in state.cls.needs.requests if not state.cls.identity.terminating else ():
            total[resource] = total.get(resource, 0) + amount
    return total


@until_pods_change
def workload_keys(node: NodeState) -> list[str]:
    """Returns `workload_of` for each of `node.workloads`. Replicas share one string."""
    return [sys.intern(workload_of(state.pod)) for state in node.workloads]
