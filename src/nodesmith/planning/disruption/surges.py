"""Replacements that take a pool above its limits until their move's sources are gone."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from nodesmith.api import keys
from nodesmith.api.karpenter import NodePool
from nodesmith.api.meta import Record
from nodesmith.api.quantity import Resources
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.buying.limits import limits_of


class _Surge(Record, frozen=True):
    version: Literal[1]
    sources: tuple[str, ...]
    """Node names."""
    limits: Resources


def surge_record(pool: NodePool, sources: Iterable[str]) -> dict[str, str]:
    """The annotation for a replacement, if its pool has limits."""
    limits = limits_of(pool)
    return {keys.SURGE: msgspec.json.encode(_Surge(1, tuple(sources), limits)).decode()} if limits else {}


def unfinished(cluster: Cluster, pool: NodePool) -> dict[NodeState, list[NodeState]]:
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


def _surge_of(node: NodeState) -> _Surge | None:
    text = node.claim.metadata.annotations.get(keys.SURGE) if node.claim and not node.claim.deleting else None
    try:
        return msgspec.json.decode(text, type=_Surge) if text else None
    except msgspec.DecodeError:
        return None
