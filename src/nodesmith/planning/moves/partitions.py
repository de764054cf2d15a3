"""Groups of pods that can have nothing to do with each other, and so are searched and proved apart."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from nodesmith.cluster.needs import DomainCountQuery
from nodesmith.cluster.offerings import Mask
from nodesmith.cluster.state import NodeState, PodClass
from nodesmith.scheduling.filter_index import NodeFilterIndex

Group = TypeVar("Group")


@dataclass(frozen=True)
class Partition(Generic[Group]):
    """Groups of pods that may bear on each other, and on no others."""

    groups: list[Group]
    nodes: list[NodeState]
    """Those whose labels and taints some of its pods accept."""


@dataclass
class _Reach(Generic[Group]):
    groups: list[Group]
    nodes: Mask
    asks: set[DomainCountQuery]
    counted_by: set[DomainCountQuery]

    def meets(self, other: "_Reach[Group]") -> bool:
        apart = self.asks.isdisjoint(other.counted_by) and other.asks.isdisjoint(self.counted_by)
        return not apart or bool((self.nodes & other.nodes).any())

    def join(self, other: "_Reach[Group]") -> None:
        self.groups = [*other.groups, *self.groups]
        self.nodes |= other.nodes
        self.asks |= other.asks
        self.counted_by |= other.counted_by


def partitions(
    groups: Mapping[Group, Collection[PodClass]], nodes: Sequence[NodeState], filter_index: NodeFilterIndex
) -> list[Partition[Group]]:
    """Joins any two groups if some node accepts pods of both, or a rule of one counts pods of the other."""
    found: list[_Reach[Group]] = []
    for group, classes in groups.items():
        asks = {query for cls in classes for query in cls.needs.required.queries()}
        own = _Reach([group], filter_index.admitting_any(classes), asks, {q for cls in classes for q in cls.counted_by})
        met = [own.meets(other) for other in found]
        for other in (other for other, meets in zip(found, met, strict=True) if meets):
            own.join(other)
        found = [*(other for other, meets in zip(found, met, strict=True) if not meets), own]
    return [Partition(reach.groups, [nodes[n] for n in np.flatnonzero(reach.nodes).tolist()]) for reach in found]
