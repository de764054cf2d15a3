"""What a node costs to keep, and what it costs its pods to remove it."""

from collections.abc import Iterable, Sequence

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, until_pods_change

BALANCED_SCORE = 0.5
LEAST_SAVING = 1e-6


def hourly_cost(cluster: Cluster, node: NodeState) -> float:
    """Its price and its pool's node fee."""
    return (cluster.price_of(node) or 0.0) + pool_settings(cluster.pools.get(node.pool_name)).node_fee


def pod_cost(pod: Pod) -> float:
    """1 for an ordinary pod. Priority and the pod-deletion-cost annotation move it between 0 and 10."""
    if not pod.spec.priority and keys.POD_DELETION_COST not in pod.metadata.annotations:
        return 1
    stated = label_integer(pod.metadata.annotations.get(keys.POD_DELETION_COST)) or 0
    return min(max(1 + stated / 2**27 + pod.spec.priority / 2**25, 0), 10)


@until_pods_change
def disruption_cost(node: NodeState) -> float:
    """1 for the node itself, so 1 in all for a node that counts as empty."""
    return 1 + sum([pod_cost(state.pod) for state in node.workloads if not state.cls.identity.terminating])


def idle_share(node: NodeState) -> float:
    """How much of its CPU and memory no workload has asked for."""
    used = (asked_for(node).get(r, 0) / max(node.shape.allocatable.get(r, 0), 1) for r in (CPU, MEMORY))
    return max(0.0, 1 - sum(used) / 2)


@until_pods_change
def asked_for(node: NodeState) -> Resources:
    """By its workloads."""
    total: Resources = {}
    for state in node.workloads:
        for resource, amount in state.cls.needs.requests:
            total[resource] = total.get(resource, 0) + amount
    return total


class BalancedScorer:
    """Weighs savings against disruption, for the length of one plan."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._totals: dict[str, tuple[float, float]] = {}

    def score(self, pool: str, sources: Sequence[NodeState], saving: float) -> float:
        """The share of its bill that the pool would save, over the share of its pods that would be disturbed."""
        disturbed = sum(disruption_cost(node) for node in sources if node.pool_name == pool)
        return self.share_saved(pool, sources, saving) / (disturbed / self._totals_of(pool)[1])

    def share_saved(self, pool: str, sources: Sequence[NodeState], saving: float) -> float:
        """A move across pools shares its saving among them by the price of their nodes."""
        own = self._bill(node for node in sources if node.pool_name == pool)
        return saving * own / self._bill(sources) / self._totals_of(pool)[0]

    def _totals_of(self, pool: str) -> tuple[float, float]:
        if pool not in self._totals:
            nodes = self._cluster.nodes.values()
            members = [node for node in nodes if node.claim and not node.claim.deleting and node.pool_name == pool]
            self._totals[pool] = self._bill(members), sum(map(disruption_cost, members))
        return self._totals[pool]

    def _bill(self, nodes: Iterable[NodeState]) -> float:
        return max(sum(hourly_cost(self._cluster, node) for node in nodes), 1e-12)
