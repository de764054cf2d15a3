"""An index that finds the nodes with room for a pod, without asking each node in turn."""

import copy
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from nodesmith.api.core.quantity import CPU, MEMORY, PODS
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeState, PodClass
from nodesmith.scheduling.filter_index import NodeFilterIndex
from nodesmith.scheduling.rules import fixed_refusal


class FreeCapacityIndex:
    """The room that some nodes had free when it was made. Later placements make it optimistic, so the rules decide."""

    def __init__(self, nodes: Sequence[NodeState], resources: Iterable[str] | None = None) -> None:
        """Nodes are offered in the order given. `resources` are all that will be asked for, if they are known."""
        self._nodes, self._shapes = nodes, [node.shape for node in nodes]
        self._position = {node.name: i for i, node in enumerate(nodes)}
        if resources is None:
            resources = (resource for shape in self._shapes for resource in shape.allocatable)
        self._row = {resource: i for i, resource in enumerate(dict.fromkeys(resources))}
        self._free = free_room(nodes, self._row)
        self._open = np.ones(len(nodes), dtype=np.bool_)
        self._filter_index = NodeFilterIndex(self._shapes)
        self._hosts: dict[PodClass, list[int]] = {}

    @classmethod
    def fullest_first(cls, nodes: Iterable[NodeState], last: Container[NodeState] = ()) -> Self:
        """An index that offers the fullest nodes first, then those that are still starting, and then the `last`."""
        return cls(sorted(nodes, key=lambda node: (node in last, node.shape.starting, node.free(CPU))))

    def __contains__(self, node: NodeState) -> bool:
        return node.name in self._position and bool(self._open[self._position[node.name]])

    def without(self, names: Iterable[str]) -> Self:
        rest = copy.copy(self)
        rest._open, rest._hosts = self._open.copy(), {}
        rest._open[[self._position[name] for name in names if name in self._position]] = False
        return rest

    def measure_again(self, nodes: Iterable[NodeState]) -> None:
        """Updates the nodes' room here and in every index made from this one, so the change must outlast them all."""
        for node in nodes:
            self._free[:, self._position[node.name]] = [node.free(resource) for resource in self._row]

    def suiting(self, cls: PodClass, constraints: Constraints) -> Iterator[NodeState]:
        """The nodes with room for one such pod, and with labels and taints that it accepts."""
        for i in self._suiting(cls, constraints).tolist():
            node = self._nodes[i]
            if node.shape is self._shapes[i] or not fixed_refusal(cls.needs, constraints, node.shape):
                yield node

    def with_room_for(self, requests: Mapping[str, float]) -> Iterator[NodeState]:
        return (self._nodes[i] for i in self._with_room(requests).nonzero()[0].tolist())

    def without_room(self, pods: Mapping[PodClass, int], source: NodeState) -> dict[PodClass, int]:
        """The pods that fit none of the other nodes, even one at a time."""
        itself = [self._position.get(source.name)]
        for cls in pods:
            if cls not in self._hosts:
                self._hosts[cls] = self._suiting(cls, cls.needs.required)[:2].tolist()
        return {cls: count for cls, count in pods.items() if self._hosts[cls] in ([], itself)}

    def for_any_of(self, classes: Collection[PodClass]) -> list[NodeState]:
        """The nodes that could take the smallest of the pods."""
        return list(self.with_room_for(_least(classes)))

    def could_hold(self, pods: Sequence[PodClass]) -> bool:
        """Whether each pod fits some node by itself, and all of them fit the sum of the room."""
        if not all(self._with_room(cls.requests).any() for cls in dict.fromkeys(pods)):
            return False
        room = self._free[:, self._with_room(_least(pods))].clip(0).sum(axis=1)
        return all(sum(cls.requests.get(resource, 0) for cls in pods) <= room[i] for resource, i in self._row.items())

    def _suiting(self, cls: PodClass, constraints: Constraints) -> Ints:
        return (self._with_room(cls.requests) & self._filter_index.admitting(cls.needs, constraints)).nonzero()[0]

    def _with_room(self, requests: Mapping[str, float]) -> Mask:
        roomy = self._open
        for resource, amount in requests.items():
            if amount:
                roomy = roomy & (resource in self._row and self._free[self._row[resource]] >= amount)
        return roomy


def free_room(nodes: Sequence[NodeState], resources: Collection[str]) -> Floats:
    """The nodes' free room, as [resources, nodes]."""
    amounts = [(node.shape.allocatable, node.requested) for node in nodes]
    rows = [[size.get(resource, 0) - taken.get(resource, 0) for size, taken in amounts] for resource in resources]
    return np.array(rows, dtype=np.float64).reshape(len(resources), len(nodes))


def _least(classes: Collection[PodClass]) -> dict[str, float]:
    return {r: min((cls.requests.get(r, 0) for cls in classes), default=math.inf) for r in (CPU, MEMORY, PODS)}
