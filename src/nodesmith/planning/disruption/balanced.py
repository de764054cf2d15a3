"""Karpenter's `Balanced` policy, which weighs a move's share of the bill against its share of the pods."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import disruption_cost, hourly_cost
from nodesmith.planning.moves.move import Move

BALANCED_SCORE = 0.5  # as in Karpenter


class BalancedScorer:
    """Scores moves in `Balanced` pools, for the length of one plan."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._totals: dict[str, tuple[float, float]] = {}

    def scores(self, sources: Sequence[NodeState], saving: float) -> dict[str, float]:
        """Returns, for each such pool, the share of its bill that is saved over the share of its pods that move."""
        pools = (self._cluster.pools[name] for name in dict.fromkeys(node.pool_name for node in sources))
        balanced = (pool.name for pool in pools if pool.spec.disruption.consolidation_policy == "Balanced")
        return {name: self._score(name, sources, saving) for name in balanced}

    def refusal(self, sources: Sequence[NodeState], saving: float) -> Reason | None:
        for name, score in self.scores(sources, saving).items():
            if score < BALANCED_SCORE:
                message = f"nodepool {name} is Balanced, and the saving is too small for the disruption"
                scores = f"it scores {score:.2f} and needs {BALANCED_SCORE}"
                return Reason("NotBalanced", f"{message}: {scores}", f"nodepool/{name}")
        return None

    def _score(self, pool: str, sources: Sequence[NodeState], saving: float) -> float:
        if pool not in self._totals:
            nodes = self._cluster.nodes.values()
            members = [node for node in nodes if node.claim and not node.claim.deleting and node.pool_name == pool]
            self._totals[pool] = self._bill(members), sum(map(disruption_cost, members))
        (bill, disruption), own = self._totals[pool], [node for node in sources if node.pool_name == pool]
        saved = saving * self._bill(own) / self._bill(sources)  # pools share a saving by their sources' price
        return saved / bill / (sum(map(disruption_cost, own)) / disruption)

    def _bill(self, nodes: Iterable[NodeState]) -> float:
        return max(sum(hourly_cost(self._cluster, node) for node in nodes), 1e-12)


def with_scores(cluster: Cluster, moves: Sequence[Move]) -> list[Move]:
    """Returns the moves, each consolidation with its scores."""
    scores = BalancedScorer(cluster).scores
    return [replace(m, scores=scores(m.sources, m.saving)) if m.reason == UNDERUTILIZED else m for m in moves]
