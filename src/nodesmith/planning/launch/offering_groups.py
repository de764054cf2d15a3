"""What each pool could launch, as templates and as groups of offerings that the scheduling rules cannot tell apart."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU, LARGEST, MEMORY, PODS, Resources, add_resources
from nodesmith.api.core.selectors import COMPARISONS, Requirement, equalities, label_integer
from nodesmith.api.core.taints import Taint, Toleration
from nodesmith.api.karpenter import NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.catalogue import OfferingKey, canonical
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import NodeFilter, SpreadScope, Term, tolerates_all
from nodesmith.cluster.offerings import Floats, Ints, Mask, OfferingTable
from nodesmith.cluster.shapes import future_labels
from nodesmith.cluster.state import NodeShape, NodeState, PodClass
from nodesmith.cluster.volumes import VOLUME
from nodesmith.planning.packing.problem import undominated

UNNAMED = "(new node)"
EVERY_COMBINATION_UP_TO = 64  # each combination is a template, with offering groups of its own to check
ALWAYS_MEASURED = (CPU, MEMORY, PODS)
NO_ATTACH_LIMIT = 100_000  # stands for infinity, since the packer needs finite room
_SpreadingPods = tuple[str, SpreadScope, tuple[Toleration, ...], tuple[NodeFilter, ...]]


@dataclass(eq=False)
class NodeTemplate:
    """A pool's offerings, with one choice of values for the labels that the pool leaves open."""

    pool: NodePool
    table: OfferingTable
    requirements: tuple[Requirement, ...]
    labels: dict[str, str]
    """The labels that the catalogue does not decide."""
    _passing: dict[NodeFilter, Mask] = field(default_factory=dict)

    @cached_property
    def rows(self) -> Mask:
        return self.satisfying(tuple(r for r in self.requirements if r.key in self.table.keys))

    @cached_property
    def fee(self) -> float:
        return pool_settings(self.pool).node_fee

    @cached_property
    def min_values(self) -> dict[str, int]:
        asked = sorted((r.min_values, r.key) for r in self.requirements if r.min_values and r.key in self.table.keys)
        return {key: least for least, key in asked}

    @property
    def taints(self) -> tuple[Taint, ...]:
        return self.pool.spec.template.spec.taints or ()

    @cached_property
    def _settled_labels(self) -> dict[str, str]:
        return future_labels(UNNAMED, self.labels)

    def node_labels(self, row: int) -> dict[str, str]:
        type_, offering = self.table.rows[row]
        return future_labels(UNNAMED, self.labels | type_.node_labels(offering))

    def satisfying(self, term: Term) -> Mask:
        mask = np.ones(len(self.table), dtype=np.bool_)
        for requirement in canonical(term):
            if requirement.key in self.table.keys:
                mask &= self.table.mask(requirement)
            elif not requirement.admits(self._settled_labels.get(requirement.key)):
                return np.zeros_like(mask)
        return mask

    def passing(self, node_filter: NodeFilter) -> Mask:
        if node_filter not in self._passing:
            masks = [np.zeros(len(self.table), dtype=np.bool_), *map(self.satisfying, node_filter.terms)]
            self._passing[node_filter] = np.logical_or.reduce(masks)
        return self._passing[node_filter]

    def variety(self, rows: Ints) -> dict[str, int]:
        """For each key with minValues, how many values the types of these rows offer."""
        table = self.table
        of_types = np.zeros(len(table.types), dtype=np.bool_)
        of_types[table.type_of[rows]] = True
        offered = of_types[table.type_of] & self.rows
        columns = ((key, *table.column(key)) for key in self.min_values)
        return {key: sum(values[c] is not None for c in np.unique(codes[offered])) for key, codes, values in columns}

    def shortfall(self, rows: Ints) -> dict[str, int]:
        """The keys whose minValues these rows do not meet, with how many values they do offer."""
        if not self.min_values:
            return {}
        return {key: count for key, count in self.variety(rows).items() if count < self.min_values[key]}


def node_templates(
    pool: NodePool, table: OfferingTable, terms: Sequence[Term], spread_keys: Collection[str]
) -> list[NodeTemplate]:
    """One template for each way to label a node that these selector terms and topology keys can tell apart."""
    template, ref = pool.spec.template, pool.class_ref
    own_labels = template.metadata.labels or {}
    requirements = canonical((*template.spec.requirements, *equalities(own_labels)))
    given = {keys.NODE_POOL: pool.name, keys.class_label(ref.group, ref.kind): ref.name}
    given |= {key: value for key, value in own_labels.items() if key not in table.keys}
    terms = [canonical(term) for term in terms]
    choices = {}
    for key in dict.fromkeys(r.key for r in requirements if r.key not in table.keys):
        asked = list(dict.fromkeys(r for term in terms for r in term if r.key == key))
        choices[key] = _values([r for r in requirements if r.key == key], asked, given.get(key), key in spread_keys)
    return [NodeTemplate(pool, table, requirements, given | own) for own in _combinations(choices, terms, spread_keys)]


def _values(own: list[Requirement], asked: list[Requirement], given: str | None, spread: bool) -> list[str | None]:
    """The values for one open label that the pool allows. Outside a spread, only those that pods tell apart."""
    named = [value for r in (*own, *asked) if r.operator == "In" for value in r.values]
    bounds = [label_integer(r.values[0]) or 0 for r in (*own, *asked) if r.operator in COMPARISONS and r.values]
    excluded = sum(len(r.values) for r in (*own, *asked) if r.operator == "NotIn")
    numbers = [str(n) for bound in (0, *bounds) for n in range(max(bound - 1, 0), bound + excluded + 2)]
    listed = any(r.operator == "In" for r in own)
    candidates = [given] if given is not None else [None, *named] if listed else [None, *numbers, *named]
    allowed = [value for value in dict.fromkeys(candidates) if all(r.admits(value) for r in own)]
    if spread and listed:
        return allowed
    distinct: dict[tuple[bool, ...], str | None] = {}
    for value in allowed:
        distinct.setdefault((spread and value is None, *(r.admits(value) for r in asked)), value)
    return list(distinct.values())


def _combinations(
    choices: Mapping[str, list[str | None]], terms: Sequence[Term], spread_keys: Collection[str]
) -> Iterator[dict[str, str]]:
    if math.prod(map(len, choices.values())) <= EVERY_COMBINATION_UP_TO:
        combinations = list(itertools.product(*choices.values()))
    else:  # one for each term, and for each domain that a spread needs
        combinations = []
        for term in ((), *terms):
            suiting = {
                key: [value for value in values if all(r.admits(value) for r in term if r.key == key)]
                for key, values in choices.items()
            }
            combinations += itertools.product(*(v if key in spread_keys else v[:1] for key, v in suiting.items()))
    for values in dict.fromkeys(combinations):
        yield {key: value for key, value in zip(choices, values, strict=True) if value is not None}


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
        return usable.take(undominated(self.price[usable], self.room[usable]))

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
