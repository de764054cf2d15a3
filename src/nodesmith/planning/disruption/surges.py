"""Replacements that take a pool above its limits until their move's sources are gone."""

from collections.abc import Iterable

from nodesmith.api.annotations import SURGE, Surge
from nodesmith.api.core.quantity import Resources
from nodesmith.api.karpenter import NodePool
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.limits import limits_of


def surge_record(pool: NodePool, sources: Iterable[str]) -> dict[str, str]:
    """The annotation for a replacement, if its pool has limits."""
    limits = limits_of(pool)
    return SURGE.entry(Surge(1, tuple(sources), limits)) if limits else {}


def unfinished_surges(cluster: Cluster, pool: NodePool) -> dict[NodeState, list[NodeState]]:
    """The pool's replacements, each with its sources that are not deleted. A limit lowered since leaves one out."""
    found, limits = {}, limits_of(pool)
    for node in cluster.nodes.values():
        if node.pool_name == pool.name and (surge := _surge_of(node)) and _are_no_lower(limits, surge.limits):
            sources = filter(None, map(cluster.nodes.get, surge.sources))
            if kept := [n for n in sources if n.pool_name == pool.name and n.claim and not n.claim.deleting]:
                found[node] = kept
    return found


def _are_no_lower(limits: Resources, before: Resources) -> bool:
    return all(resource in before and limit >= before[resource] for resource, limit in limits.items())


def _surge_of(node: NodeState) -> Surge | None:
    return SURGE.read(node.claim) if node.claim and not node.claim.deleting else None
