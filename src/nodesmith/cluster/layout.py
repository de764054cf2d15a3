"""Which pods are on which nodes, with try-and-undo."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from nodesmith.cluster.state import NodeShape, NodeState, PodClass, PodState, bump
from nodesmith.cluster.topology import Topology
from nodesmith.cluster.volumes import Attachment


class Trial(NamedTuple):
    """Changes to the layout that will be undone."""

    undo: list[Callable[[], None]]
    outer: list[Callable[[], None]] | None

    def keep(self) -> None:
        """Leaves the changes so far for the enclosing trial to undo."""
        assert self.outer is not None, "a planner leaves the model as it was"
        self.outer.extend(self.undo)
        self.undo.clear()


class Layout:
    """Which pods are on which nodes, and the topology counts that follow. Changes can be tried and undone."""

    def __init__(self) -> None:
        self.topology = Topology()
        self.nodes: dict[str, NodeState] = {}
        self.revision = 0
        """Rises whenever a pod or node really comes, goes or changes shape. Trials leave it alone."""
        self._undo: list[Callable[[], None]] | None = None

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        """Starts a trial: every change made inside is undone on the way out. Trials nest."""
        revision = self.revision
        outer, undo = self._undo, list[Callable[[], None]]()
        self._undo = undo
        try:
            yield Trial(undo, outer)
        finally:
            self._undo = None
            for step in reversed(undo):
                step()
            self._undo, self.revision = outer, revision

    def add_node(self, node: NodeState) -> None:
        self.nodes[node.name] = node
        self.topology.add_node(node)
        self._on_undo(partial(self.remove_node, node))

    def remove_node(self, node: NodeState) -> None:
        """Removes the node, and its pods with it."""
        self.topology.remove_node(node)
        del self.nodes[node.name]
        self._on_undo(partial(self.add_node, node))

    def add_probe(self, node: NodeState) -> None:
        """Adds a node to try pods on within a trial. Its pods are counted, but it is no topology domain."""
        self.topology.add_node(node, is_domain=False)
        self._on_undo(partial(self.topology.remove_node, node))

    def reshape(self, node: NodeState, shape: NodeShape) -> None:
        old = node.shape
        if old == shape:
            return
        if old.labels == shape.labels and (old.taints == shape.taints or not self.topology.minds_taints):
            node.shape = shape
        else:
            self.topology.remove_node(node)
            node.shape = shape
            self.topology.add_node(node)
        self._on_undo(partial(self.reshape, node, old))

    def place(self, cls: PodClass, node: NodeState, count: int = 1, attachments: Sequence[Attachment] = ()) -> None:
        """Puts pods of the class on the node, unchecked. A negative count takes them off."""
        bump(node.classes, cls, count)
        requested = node.requested
        for resource, amount in cls.needs.requests:
            requested[resource] = requested.get(resource, 0) + amount * count
        for port in cls.needs.ports:
            bump(node.ports, port, count)
        for attachment in attachments:
            bump(node.attachments, attachment, count)
        self.topology.count(cls, node, count)
        if self._undo is not None:
            self._undo.append(partial(self.place, cls, node, -count, attachments))
        else:
            self.revision += 1

    def put(self, pod: PodState, node: NodeState) -> None:
        self.place(pod.cls, node, 1, pod.volumes.attachments)

    def lift(self, pod: PodState, node: NodeState) -> None:
        self.place(pod.cls, node, -1, pod.volumes.attachments)

    def _on_undo(self, step: Callable[[], None]) -> None:
        if self._undo is not None:
            self._undo.append(step)
        else:
            self.revision += 1
