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
from nodesmith.cluster.offerings import Floats, Mask
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.templates import NodeTemplate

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
    """For each row of the shelf's table, what one node counts towards the limit on the resource."""
    if resource == NODES:
        return np.ones(len(template.table))
    return (
        np.round((template.table.price + template.fee) * 1e6)
        if resource == DOLLARS
        else template.table.capacity(resource)
    )


def _dearest(cluster: Cluster, node: NodeState) -> Resources:
    """A claim that is not launched yet may get any of its offerings. A planned node has this in its capacity."""
    claim, table = node.claim, cluster.catalogues.table(node.claim.class_ref, node.pool_name) if node.claim else None
    settings = pool_settings(cluster.pools.get(node.pool_name))
    if claim is None or table is None or settings.hourly_limit is None:
        return {}
    price = cluster.price_of(node) or 0.0
    if not claim.status.provider_id:
        with suppress(ValueError):  # its launch will fail and say so
            price = max((offering.cost for _, offering in offerings_for(claim, table.types)), default=0.0)
    return {DOLLARS: round((price + settings.node_fee) * 1e6)}


def _share(cluster: Cluster, node: NodeState) -> Resources:
    return node.shape.capacity | {NODES: 1} | _dearest(cluster, node)


def _committed(cluster: Cluster, pool_name: str, left_out: Callable[[NodeState], bool]) -> Resources:
    """Deleted nodes never count, or their pods could not leave."""
    usage: Resources = {}
    for node in cluster.nodes.values():
        ours = node.pool_name == pool_name and (node.claim or not node.node)
        if ours and not (any(obj.deleting for obj in (node.claim, node.node) if obj) or left_out(node)):
            add_resources(usage, _share(cluster, node))
    return usage


def room_under_limits(cluster: Cluster, pool: NodePool, but_not: Container[NodeState] = ()) -> Resources:
    """What is left of each limit while the sources of moves are still there. It is negative above the limit."""
    limits = limits_of(pool)
    usage = _committed(cluster, pool.name, but_not.__contains__) if limits else {}
    return {resource: limit - usage.get(resource, 0) for resource, limit in limits.items()}


def reservations_of(cluster: Cluster, pools: Iterable[NodePool]) -> dict[OfferingKey, int]:
    tables = filter(None, (cluster.catalogues.table(pool.class_ref) for pool in pools))
    return dict(
        sorted(entry for table in tables for entry in table.reservations.items())
    )  # where classes differ, the largest


def places_left(cluster: Cluster, reservations: Mapping[OfferingKey, int]) -> list[int]:
    """A deleted node keeps its place until it is gone."""
    ours = (node for node in (cluster.nodes.values() if reservations else ()) if node.claim or not node.node)
    taken = Counter(OfferingKey.of(node.shape.labels) for node in ours)
    return [max(0, size - taken[key]) for key, size in reservations.items()]


class RemainingLimits:
    """One account for each resource that a pool limits, and then one for each capacity reservation."""

    def __init__(self, cluster: Cluster, pools: Sequence[NodePool]) -> None:
        self._cluster = cluster
        self._limits = {pool.name: limits for pool in pools if (limits := limits_of(pool))}
        self.accounts = [(name, resource) for name, limits in self._limits.items() for resource in limits]
        self.reservations = reservations_of(cluster, pools)
        self._draws: dict[OfferingGroup, Floats] = {}
        self.recount()

    def recount(self, *, for_a_move: bool = False) -> None:
        """A move counts only the nodes that stay. Any other launch counts the sources too, which may be kept."""
        usage = {
            name: _committed(self._cluster, name, lambda n: for_a_move and n.shape.leaving) for name in self._limits
        }
        left = [max(0, self._limits[name][resource] - usage[name].get(resource, 0)) for name, resource in self.accounts]
        self.left: Floats = np.array(left + places_left(self._cluster, self.reservations), dtype=np.float64)

    def apply_to(self, offerings: OfferingGroup) -> bool:
        return offerings.template.pool.name in self._limits or bool(self.reservations and self.draw(offerings).any())

    def draw(self, offerings: OfferingGroup) -> Floats:
        """[rows, accounts] What launching each of the site's rows would use up."""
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
