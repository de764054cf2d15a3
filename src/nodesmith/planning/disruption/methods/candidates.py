"""Sets of nodes whose removal looks like a saving, in the order in which to try them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nodesmith.api import keys
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import disruption_cost, hourly_cost, idle_share
from nodesmith.planning.disruption.objective import LEAST_SAVING
from nodesmith.planning.moves.move import Move


def most_wasteful_first(cluster: Cluster, nodes: Sequence[NodeState]) -> list[NodeState]:
    return sorted(nodes, key=lambda n: (-hourly_cost(cluster, n) * idle_share(n) / disruption_cost(n), n.name))


def families(ranked: Sequence[NodeState]) -> list[tuple[NodeState, ...]]:
    """Nodes whose pods are likely to be able to share a node: all of them, a pool's, a zone's, and both."""
    found: dict[tuple[str, ...], list[NodeState]] = defaultdict(list)
    for node in ranked:
        pool, zone = node.pool_name, node.shape.labels.get(keys.ZONE, "")
        for family in ((), (pool,), ("", zone), (pool, zone)):
            found[family].append(node)
    return [family for family in dict.fromkeys(map(tuple, found.values())) if len(family) > 1]


def best_first(leads: Sequence[Move]) -> Iterator[Move]:
    """By saving for each eviction. A larger saving that would move the same pods again takes a lead's turn."""
    offered: set[tuple[NodeState, ...]] = set()
    by_saving = sorted(leads, key=lambda lead: (-round(lead.saving, 9), lead.evictions))
    for lead in sorted(leads, key=lambda lead: -lead.saving / max(lead.evictions, 1)):
        touched = {*lead.sources, *lead.hosts}
        greater = itertools.takewhile(lambda other: other.saving > lead.saving + LEAST_SAVING, by_saving)  # noqa: B023
        for choice in (*(other for other in greater if not touched.isdisjoint(other.sources)), lead):
            if choice.sources not in offered:
                offered.add(choice.sources)
                yield choice
