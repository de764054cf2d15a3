"""Sorts a template's offerings into groups that the scheduling rules cannot tell apart, and judges their domains."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU, LARGEST, MEMORY, PODS, Resources, add_resources
from nodesmith.api.core.taints import Toleration
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import NodeFilter, SpreadScope, tolerates_all
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeShape, NodeState, PodClass
from nodesmith.cluster.volumes import VOLUME
from nodesmith.planning.launch.templates import UNNAMED, NodeTemplate
from nodesmith.planning.packing.problem import undominated

ALWAYS_MEASURED = (CPU, MEMORY, PODS)
NO_ATTACH_LIMIT = 100_000  # stands for infinity, since the packer needs finite room


@dataclass(eq=False)
class OfferingGroup:
    """Offerings of one pool that differ only in size and price, as far as the pending pods can tell.

    The scheduling rules are put once to a stand-in node for the group, and the answer holds for all its offerings.
    """

    template: NodeTemplate
    rows: Ints
    """Rows of the template's table, cheapest first. The other arrays run beside this one."""
    available: Mask
    daemons: tuple[PodClass, ...]
    resources: Sequence[str]
    headroom: float = 0.0
    """The share of each node to leave unused."""
    drivers: Sequence[str] = ()
    """The CSI drivers whose volumes are measured. They stand for the last of `resources`."""
    blocks_a_spread: bool = False
    """Its node would add a domain that a spread counts and that the spread's pods cannot use."""
    last_resort: bool = False
    """Its types are specialised ones, which are bought only for pods that no other type will serve."""

    @property
    def weight(self) -> int:
        return self.template.pool.spec.weight

    @property
    def drawbacks(self) -> tuple[bool, bool]:
        return self.blocks_a_spread, self.last_resort

    @cached_property
    def requestable(self) -> Sequence[str]:
        return self.resources[: len(self.resources) - len(self.drivers)]

    @cached_property
    def labels(self) -> dict[str, str]:
        return self.template.node_labels(int(self.rows[0]))

    @cached_property
    def overhead(self) -> Resources:
        total: Resources = {}
        for daemon in self.daemons:
            add_resources(total, daemon.requests)
        return total

    @cached_property
    def widely_counted_daemons(self) -> list[PodClass]:
        """The DaemonSet pods that some rule counts across a zone or another wide domain."""
        return [daemon for daemon in self.daemons if not all(query.per_host for query in daemon.counted_by)]

    @cached_property
    def price(self) -> Floats:
        return self.template.table.price[self.rows] + self.template.fee

    @cached_property
    def room(self) -> Floats:
        """What is left for other pods beside the DaemonSets', as [rows, resources]."""
        table = self.template.table
        sizes = [table.allocatable(r)[self.rows] - self.overhead.get(r, 0) for r in self.requestable]
        volumes = [np.minimum(table.attachable(driver)[self.rows], NO_ATTACH_LIMIT) for driver in self.drivers]
        room = np.column_stack(sizes + volumes)
        # A DaemonSet that wants a device which the type lacks stays pending. That is no reason to pass the type over.
        extras = room[:, len(ALWAYS_MEASURED) :]
        np.maximum(extras, 0, out=extras)
        if self.headroom:
            room[:, : len(ALWAYS_MEASURED)] = np.floor(room[:, : len(ALWAYS_MEASURED)] * (1 - self.headroom))
        return room

    @cached_property
    def frontier(self) -> Ints:
        """The rows that can be had, and that no other row as cheap matches in room."""
        usable = np.flatnonzero(self.available & (self.room >= 0).all(axis=1))
        return usable[undominated(self.price[usable], self.room[usable])]

    def holding(self, need: Floats) -> Mask:
        return np.asarray((self._room_by_resource >= need[:, None]).all(axis=0))

    @cached_property
    def _room_by_resource(self) -> Floats:
        return np.ascontiguousarray(self.room.T)  # many times faster to compare

    def stand_in(self, name: str = UNNAMED) -> NodeState:
        """An empty node of this offering group, without bounds to its size."""
        labels = self.labels | {keys.HOSTNAME: name}
        return NodeState(name, NodeShape(labels, self.template.taints, dict.fromkeys(self.resources, LARGEST)))

    def add_daemons(self, cluster: Cluster, node: NodeState) -> None:
        for daemon in self.daemons:
            cluster.place(daemon, node)


def group_offerings(
    cluster: Cluster,
    template: NodeTemplate,
    filters: Sequence[NodeFilter],
    wide_keys: Collection[str],
    resources: Sequence[str],
    headroom: float,
    avoid: frozenset[OfferingKey],
    drivers: Sequence[str],
    blocking: Mask,
) -> Iterator[OfferingGroup]:
    table, rows = template.table, np.flatnonzero(template.rows)
    daemons = [daemon for daemon in cluster.pods.daemons.values() if daemon.tolerates(template.taints)]
    presence = [_admitting(template, None, daemon.cls.needs.required.filters) for daemon in daemons]
    stable_keys = (keys.LABEL_ALIASES.get(key, key) for key in wide_keys)
    columns = [table.column(key).codes for key in stable_keys if key in table.keys]
    group = np.zeros(len(rows), dtype=np.int64)
    last_resort = np.zeros_like(blocking) if template.min_values else table.last_resort  # minValues may need them all
    for distinction in (*presence, *map(template.passing, filters), *columns, blocking, last_resort):
        codes = distinction[rows].astype(np.int64)
        if codes.any() and (codes != codes[0]).any():
            group = np.unique(group * (codes.max() + 1) + codes, return_inverse=True)[1]
    available = table.available(cluster.catalogues.unavailable | avoid)
    for number in range(group.max(initial=-1) + 1):
        own = rows[group == number]
        present = tuple(daemon.cls for daemon, mask in zip(daemons, presence, strict=True) if mask[own[0]])
        drawbacks = bool(blocking[own[0]]), bool(last_resort[own[0]])
        yield OfferingGroup(template, own, available[own], present, resources, headroom, drivers, *drawbacks)


_SpreadingPods = tuple[str, SpreadScope, tuple[Toleration, ...], tuple[NodeFilter, ...]]


def zone_loads(cluster: Cluster) -> defaultdict[str, Counter[str]]:
    """By pool and zone, the CPU of the nodes that stay."""
    loads = defaultdict[str, Counter[str]](Counter)
    for node in cluster.nodes.values():
        if node.claim and not (shape := node.shape).leaving:
            loads[node.pool_name][shape.labels.get(keys.ZONE, "")] += shape.allocatable.get(CPU, 0)
    return loads


def opening_unusable_domains(cluster: Cluster, templates: Sequence[NodeTemplate]) -> dict[NodeTemplate, Mask]:
    """The rows whose node would add a domain that some pods' spread counts, and where no node would take those pods.

    Such a domain stays empty, so the spread then admits only `maxSkew` pods to each of the others.
    """
    opening = {template: np.zeros_like(template.rows) for template in templates}
    for key, scope, tolerations, filters in dict.fromkeys(_spreading_pods(cluster)):
        counted = {template: _admitting(template, scope.tolerations, scope.filters) for template in templates}
        usable = {template: _admitting(template, tolerations, filters) for template in templates}
        if all(np.array_equal(counted[template], usable[template]) for template in templates):
            continue
        harmless = set(cluster.topology.domains[scope].sizes[key])
        harmless.update(d for t in templates for d, rows in _domains(t, key) if (rows & usable[t]).any())
        for template in templates:
            for domain, rows in _domains(template, key):
                if domain not in harmless:
                    opening[template] |= rows & counted[template]
    return opening


def _spreading_pods(cluster: Cluster) -> Iterator[_SpreadingPods]:
    for query, tally in cluster.topology.tallies.items():
        if query.scope is not None and not query.per_host:
            for needs in (cls.needs for cls in tally.members):
                if any(spread.query == query for spread in needs.required.spreads):
                    # A volume ties only its own pod, and the next replica may go elsewhere.
                    filters = tuple(f for f in needs.required.filters if f.source != VOLUME)
                    yield query.key, query.scope, needs.tolerations, filters


def _admitting(template: NodeTemplate, tolerations: Sequence[Toleration] | None, filters: Iterable[NodeFilter]) -> Mask:
    """The rows whose node such a pod accepts. Without `tolerations`, taints do not matter."""
    if tolerations is not None and not tolerates_all(tolerations, template.taints):
        return np.zeros_like(template.rows)
    return np.asarray(np.logical_and.reduce([template.rows, *map(template.passing, filters)]))


def _domains(template: NodeTemplate, key: str) -> Iterator[tuple[str, Mask]]:
    if (stable := keys.LABEL_ALIASES.get(key, key)) in template.table.keys:
        codes, values = template.table.column(stable)
        yield from ((value, codes == code) for code, value in enumerate(values) if value is not None)
    elif key in template.labels:
        yield template.labels[key], template.rows
