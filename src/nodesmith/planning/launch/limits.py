"""What is left of the pools' limits."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.quantity import NODES, Resources, add_resources, parse_resources
from nodesmith.api.karpenter import NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.catalogue import OfferingKey, offerings_for
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.offering_groups import NodeTemplate, OfferingGroup
from nodesmith.planning.packing.problem import undominated

DOLLARS = "(millionths of a dollar an hour)"
"""A pool's `hourly-limit` is kept like the limit on a resource of this name."""


def limits_of(pool: NodePool) -> Resources:
    most = pool_settings(pool).hourly_limit
    return parse_resources(pool.spec.limits) | ({} if most is None else {DOLLARS: round(most * 1e6)})


def limit_in_words(pool: NodePool, resource: str) -> tuple[str, str]:
    """The limit, and how to raise it."""
    if resource == DOLLARS:
        return f"${pool_settings(pool).hourly_limit:g} an hour", f"raise the annotation {keys.OWN_PREFIX}hourly-limit"
    return f"{pool.spec.limits[resource]} {resource}", f"raise spec.limits.{resource}"


def amounts(template: NodeTemplate, resource: str) -> Floats:
    """What one node counts towards the limit on the resource, for each row of the template's table."""
    if resource == NODES:
        return np.ones(len(template.table))
    if resource == DOLLARS:
        return np.round((template.table.price + template.fee) * 1e6)
    return template.table.capacity(resource)


def _highest_cost(cluster: Cluster, node: NodeState) -> Resources:
    """What a claim counts towards its pool's `hourly-limit`. A planned node has this in its capacity.

    Until it is launched, that is the price of the costliest offering that it may get.
    """
    claim, table = node.claim, cluster.catalogues.table(node.claim.class_ref, node.pool_name) if node.claim else None
    settings = pool_settings(cluster.pools.get(node.pool_name))
    if claim is None or table is None or settings.hourly_limit is None:
        return {}
    price = cluster.price_of(node) or 0.0
    if not claim.status.provider_id:
        with suppress(ValueError):  # its launch will fail and say so
            price = max((offering.cost for _, offering in offerings_for(claim, table.types)), default=0.0)
    return {DOLLARS: round((price + settings.node_fee) * 1e6)}


def _committed(cluster: Cluster, pool_name: str, left_out: Callable[[NodeState], bool]) -> Resources:
    """What the pool's nodes count towards its limits. Deleted nodes never count, or their pods could not leave."""
    usage: Resources = {}
    for node in cluster.nodes.values():
        ours = node.pool_name == pool_name and (node.claim or not node.node)
        if ours and not (any(obj.deleting for obj in (node.claim, node.node) if obj) or left_out(node)):
            add_resources(usage, node.shape.capacity | {NODES: 1} | _highest_cost(cluster, node))
    return usage


def room_under_limits(cluster: Cluster, pool: NodePool, but_not: Container[NodeState] = ()) -> Resources:
    """What is left of each limit while the sources of moves are still there. It is negative above the limit."""
    limits = limits_of(pool)
    usage = _committed(cluster, pool.name, but_not.__contains__) if limits else {}
    return {resource: limit - usage.get(resource, 0) for resource, limit in limits.items()}


def reservations_of(cluster: Cluster, pools: Iterable[NodePool]) -> dict[OfferingKey, int]:
    """The sizes of the capacity reservations that the pools can use. Where classes differ, the largest."""
    tables = filter(None, (cluster.catalogues.table(pool.class_ref) for pool in pools))
    return dict(sorted(entry for table in tables for entry in table.reservations.items()))


def places_left(cluster: Cluster, reservations: Mapping[OfferingKey, int]) -> list[int]:
    """How many more nodes each reservation can take. A deleted node keeps its place until it is gone."""
    ours = (node for node in (cluster.nodes.values() if reservations else ()) if node.claim or not node.node)
    taken = Counter(OfferingKey.of(node.shape.labels) for node in ours)
    return [max(0, size - taken[key]) for key, size in reservations.items()]


class RemainingLimits:
    """What is left to launch under the pools' limits and in the capacity reservations.

    It has one account for each resource that a pool limits, and then one for each reservation.
    """

    def __init__(self, cluster: Cluster, pools: Sequence[NodePool]) -> None:
        self._cluster = cluster
        self._limits = {pool.name: limits for pool in pools if (limits := limits_of(pool))}
        self.accounts = [(name, resource) for name, limits in self._limits.items() for resource in limits]
        self.reservations = reservations_of(cluster, pools)
        self._draws: dict[OfferingGroup, Floats] = {}
        self.recount()

    def recount(self, *, for_a_move: bool = False) -> None:
        """Counts what is left. A move counts only the nodes that stay; any other launch counts moves' sources too."""
        usage = {p: _committed(self._cluster, p, lambda n: for_a_move and n.shape.leaving) for p in self._limits}
        left = [max(0, self._limits[name][resource] - usage[name].get(resource, 0)) for name, resource in self.accounts]
        self.left: Floats = np.array(left + places_left(self._cluster, self.reservations), dtype=np.float64)

    def apply_to(self, offerings: OfferingGroup) -> bool:
        return offerings.template.pool.name in self._limits or bool(self.reservations and self.draw(offerings).any())

    def draw(self, offerings: OfferingGroup) -> Floats:
        """What launching each of the offerings would use up, as [rows, accounts]."""
        if offerings not in self._draws:
            draw = self._draws[offerings] = np.zeros((len(offerings.rows), len(self.left)))
            for i, (pool_name, resource) in enumerate(self.accounts):
                if pool_name == offerings.template.pool.name:
                    draw[:, i] = amounts(offerings.template, resource)[offerings.rows]
            for i, key in enumerate(self.reservations, len(self.accounts)):
                draw[:, i] = offerings.template.table.rows_of([key])[offerings.rows]
        return self._draws[offerings]

    def affordable(self, offerings: OfferingGroup, refund: Floats | float = 0) -> Mask:
        return np.asarray((self.draw(offerings) <= self.left + refund).all(axis=1))

    def usable(self, offerings: OfferingGroup) -> Ints:
        """The positions that are available, are within the limits and hold their DaemonSet pods."""
        return np.flatnonzero(offerings.available & self.affordable(offerings) & (offerings.room >= 0).all(axis=1))

    def frontier(self, offerings: OfferingGroup, positions: Ints) -> Ints:
        """Those of the positions that no other as cheap matches both in room and in its use of the limits."""
        merits = np.column_stack([offerings.room[positions], -self.draw(offerings)[positions]])
        return positions.take(undominated(offerings.price[positions], merits))
