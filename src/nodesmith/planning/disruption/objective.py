"""How consolidations are scored, and in which order they are tried."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from nodesmith.api import keys
from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import disruption_cost, hourly_cost, idle_share
from nodesmith.planning.moves.move import Move

BALANCED_SCORE = 0.5  # as in Karpenter
LEAST_SAVING = 1e-6  # less is a rounding error


class BalancedScorer:
    """Weighs savings against disruption, for the length of one plan."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._totals: dict[str, tuple[float, float]] = {}

    def score(self, pool: str, sources: Sequence[NodeState], saving: float) -> float:
        """Returns the share of its bill that the pool would save, over the share of its pods that would be moved."""
        disturbed = sum(disruption_cost(node) for node in sources if node.pool_name == pool)
        return self.share_saved(pool, sources, saving) / (disturbed / self._totals_of(pool)[1])

    def share_saved(self, pool: str, sources: Sequence[NodeState], saving: float) -> float:
        """Returns the share of its bill that the pool would save. Pools share a saving by their sources' price."""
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


def most_wasteful_first(cluster: Cluster, nodes: Sequence[NodeState]) -> list[NodeState]:
    return sorted(nodes, key=lambda n: (-hourly_cost(cluster, n) * idle_share(n) / disruption_cost(n), n.name))


def families(ranked: Sequence[NodeState]) -> list[tuple[NodeState, ...]]:
    """Returns the sets of nodes whose pods could likely share a node: all of them, a pool's, a zone's, and both."""
    found: dict[tuple[str, ...], list[NodeState]] = defaultdict(list)
    for node in ranked:
        pool, zone = node.pool_name, node.shape.labels.get(keys.ZONE, "")
        for family in ((), (pool,), ("", zone), (pool, zone)):
            found[family].append(node)
    return [family for family in dict.fromkeys(map(tuple, found.values())) if len(family) > 1]


def best_first(estimates: Sequence[Move]) -> Iterator[Move]:
    """Yields the moves by saving for each eviction, each after any larger saving that would move its pods again."""
    offered: set[tuple[NodeState, ...]] = set()
    by_saving = sorted(estimates, key=lambda estimate: (-round(estimate.saving, 9), estimate.evictions))
    for estimate in sorted(estimates, key=lambda estimate: -estimate.saving / max(estimate.evictions, 1)):
        touched = {*estimate.sources, *estimate.hosts}
        greater = itertools.takewhile(lambda other: other.saving > estimate.saving + LEAST_SAVING, by_saving)  # noqa: B023
        for choice in (*(other for other in greater if not touched.isdisjoint(other.sources)), estimate):
            if choice.sources not in offered:
                offered.add(choice.sources)
                yield choice
