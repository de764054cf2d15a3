"""What a node costs to keep, and what it costs its pods to remove it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import disruption_cost, hourly_cost
from nodesmith.planning.moves.move import Move

BALANCED_SCORE = 0.5
LEAST_SAVING = 1e-6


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


def with_scores(cluster: Cluster, moves: Sequence[Move]) -> list[Move]:
    """Returns the moves, each consolidation with its scores."""
    scorer = BalancedScorer(cluster)

    def scores(move: Move) -> dict[str, float]:
        pools = dict.fromkeys(node.pool_name for node in move.sources)
        balanced = (name for name in pools if cluster.pools[name].spec.disruption.consolidation_policy == "Balanced")
        return {name: scorer.score(name, move.sources, move.saving) for name in balanced}

    return [replace(move, scores=scores(move)) if move.reason == UNDERUTILIZED else move for move in moves]
