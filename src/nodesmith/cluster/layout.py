"""Which pods are on which nodes, with try-and-undo, and the counts by domain that follow. Nothing is ever recounted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from nodesmith.cluster.needs import DomainCountQuery, PodIdentity, PodNeeds, SpreadScope, tolerates_all
from nodesmith.cluster.state import DomainCounts, Key, NodeShape, NodeState, PodClass, PodState, bump
from nodesmith.cluster.volumes import Attachment

Label = tuple[str, str]
_ANY: Label = ("", "")


class SpreadDomains:
    """The nodes that a topology spread takes into account, and how many of them each domain has."""

    def __init__(self, scope: SpreadScope) -> None:
        self.scope = scope
        self.askers = 0
        self.nodes: set[NodeState] = set()
        self.sizes: dict[str, dict[str, int]] = {key: {} for key in scope.keys}

    def enter(self, node: NodeState, is_domain: bool) -> None:
        scope, labels = self.scope, node.shape.labels
        selected = all(key in labels for key in scope.keys) and all(f.passes(labels) for f in scope.filters)
        if selected and (scope.tolerations is None or tolerates_all(scope.tolerations, node.shape.taints)):
            self.nodes.add(node)
            self._resize(node, is_domain)

    def leave(self, node: NodeState, is_domain: bool) -> None:
        if node in self.nodes:
            self.nodes.remove(node)
            self._resize(node, -is_domain)

    def _resize(self, node: NodeState, by: int) -> None:
        for key, sizes in self.sizes.items():
            bump(sizes, node.shape.labels[key], by)


class Topology:
    """The pod classes, and the counts by domain that their affinities and spreads ask for."""

    def __init__(self) -> None:
        self.tallies: dict[DomainCountQuery, DomainCounts] = {}
        self.domains: dict[SpreadScope, SpreadDomains] = {}
        self._classes: dict[tuple[PodNeeds, PodIdentity], PodClass] = {}
        self._nodes: dict[NodeState, bool] = {}
        # These two avoid a match of every class against every query.
        self._classes_by_label: defaultdict[Label, dict[PodClass, None]] = defaultdict(dict)
        self._tallies_by_label: defaultdict[Label, dict[DomainCounts, None]] = defaultdict(dict)

    @property
    def minds_taints(self) -> bool:
        return any(scope.tolerations is not None for scope in self.domains)

    def add_node(self, node: NodeState, is_domain: bool = True) -> None:
        """Counts the node's pods. Unless `is_domain`, the node does not by itself make a domain exist."""
        self._nodes[node] = is_domain
        for domains in self.domains.values():
            domains.enter(node, is_domain)
        for cls, count in node.classes.items():
            self.count(cls, node, count)

    def remove_node(self, node: NodeState) -> None:
        for cls, count in node.classes.items():
            self.count(cls, node, -count)
        is_domain = self._nodes.pop(node)
        for domains in self.domains.values():
            domains.leave(node, is_domain)

    def count(self, cls: PodClass, node: NodeState, by: int) -> None:
        bump(cls.nodes, node, by)
        for tally in cls.counted_by.values():
            self._count_in(tally, node, by)
        for query in cls.needs.required.anti_affinity:
            if (domain := node.shape.labels.get(query.key)) is not None:
                bump(self.tallies[query].repellers, domain, by)

    def acquire(self, needs: PodNeeds, identity: PodIdentity) -> PodClass:
        """The class of such pods. It lasts until it has been released as often as acquired."""
        cls = self._classes.get((needs, identity))
        if cls is None:
            for query in needs.queries():
                (self.tallies.get(query) or self._open(query)).askers += 1
            cls = self._classes[needs, identity] = PodClass(needs, identity, dict(needs.requests))
            for label in (_ANY, *identity.labels):
                self._classes_by_label[label][cls] = None
                for tally in self._tallies_by_label.get(label, ()):
                    _link(tally, cls)
        cls.users += 1
        return cls

    def release(self, cls: PodClass) -> None:
        cls.users -= 1
        if cls.users:
            return
        del self._classes[cls.needs, cls.identity]
        _unindex(self._classes_by_label, (_ANY, *cls.identity.labels), cls)
        for tally in cls.counted_by.values():
            del tally.members[cls]
        for query in cls.needs.queries():
            self.tallies[query].askers -= 1
            if not self.tallies[query].askers:
                self._close(self.tallies[query])

    def _count_in(self, tally: DomainCounts, node: NodeState, by: int) -> None:
        query = tally.query
        domain = node.shape.labels.get(query.key)
        if domain is not None and (query.scope is None or node in self.domains[query.scope].nodes):
            bump(tally.counts, domain, by)

    def _open(self, query: DomainCountQuery) -> DomainCounts:
        if query.scope is not None:
            if query.scope not in self.domains:
                domains = self.domains[query.scope] = SpreadDomains(query.scope)
                for node, is_domain in self._nodes.items():
                    domains.enter(node, is_domain)
            self.domains[query.scope].askers += 1
        tally = self.tallies[query] = DomainCounts(query)
        for label in _anchors(query):
            self._tallies_by_label[label][tally] = None
            for cls in self._classes_by_label.get(label, ()):
                _link(tally, cls)
        for cls in tally.members:
            for node, count in cls.nodes.items():
                self._count_in(tally, node, count)
        return tally

    def _close(self, tally: DomainCounts) -> None:
        query = tally.query
        del self.tallies[query]
        _unindex(self._tallies_by_label, _anchors(query), tally)
        for cls in tally.members:
            del cls.counted_by[query]
        if query.scope is not None:
            self.domains[query.scope].askers -= 1
            if not self.domains[query.scope].askers:
                del self.domains[query.scope]


def _link(tally: DomainCounts, cls: PodClass) -> None:
    if tally.query.counts(cls.identity):
        tally.members[cls] = None
        cls.counted_by[tally.query] = tally


def _anchors(query: DomainCountQuery) -> Iterator[Label]:
    """Labels of which every matching pod has exactly one."""
    equality = next((r for r in query.matches[0].labels or () if r.operator == "In"), None)
    return iter([_ANY] if equality is None else dict.fromkeys((equality.key, value) for value in equality.values))


def _unindex(index: dict[Label, dict[Key, None]], labels: Iterable[Label], entry: Key) -> None:
    for label in labels:
        del index[label][entry]
        if not index[label]:
            del index[label]


class LayoutTrial(NamedTuple):
    """Changes to the layout that will be undone."""

    undo: list[Callable[[], None]]
    outer: list[Callable[[], None]] | None

    def keep(self) -> None:
        """Leaves the changes so far for the enclosing trial to undo."""
        assert self.outer is not None, "a planner leaves the model as it was"
        self.outer.extend(self.undo)
        self.undo.clear()


class PodLayout:
    """Which pods are on which nodes, and the topology counts that follow. Changes can be tried and undone."""

    def __init__(self) -> None:
        self.topology = Topology()
        self.nodes: dict[str, NodeState] = {}
        self.revision = 0
        """Rises whenever a pod or node really comes, goes or changes shape. Trials leave it alone."""
        self._undo: list[Callable[[], None]] | None = None

    @contextmanager
    def trial(self) -> Iterator[LayoutTrial]:
        """Starts a trial: every change made inside is undone on the way out. Trials nest."""
        revision = self.revision
        outer, undo = self._undo, list[Callable[[], None]]()
        self._undo = undo
        try:
            yield LayoutTrial(undo, outer)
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
