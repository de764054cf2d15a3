"""The new nodes of a plan: drafts while it is being made, and then launches, each with its fallback offerings."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU, Resources, add_resources
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.karpenter import NodePool
from nodesmith.cluster.catalogue import InstanceSurcharges, OfferingKey, canonical
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeShape, NodeState, PodClass, PodState
from nodesmith.planning.launch.limits import amounts
from nodesmith.planning.launch.offering_groups import ALWAYS_MEASURED, NodeTemplate, OfferingGroup, zone_loads
from nodesmith.planning.launch.options import LaunchOptions, pinned_keys

MOST_REQUIREMENTS = 100  # the CRD's limit
Listed = tuple[Ints, list[Requirement]]
"""The rows that a claim offers, the best first, and the requirements that say them."""


@dataclass(eq=False)
class NodeDraft:
    """A node that the plan may launch. It can still grow or shrink within its offering group."""

    offerings: OfferingGroup
    position: int
    """Which of the `offerings` it would be."""
    node: NodeState
    asked_for: dict[PodClass, Constraints] = field(default_factory=dict)
    """What each class asked for when it got its first place here. A fallback type must keep all of it."""
    reserved: Floats | float = 0
    """What it sets aside of the limits, for the types that minValues makes it keep."""
    least_load: Floats | None = None
    """It keeps room for this much, whichever pods it has."""
    goes_first: bool = False

    @property
    def price(self) -> float:
        return float(self.offerings.price[self.position])

    @property
    def load(self) -> Floats:
        node, offerings = self.node, self.offerings
        requested = [node.requested.get(r, 0) - offerings.overhead.get(r, 0) for r in offerings.requestable]
        volumes = [sum(attachment.driver == driver for attachment in node.attachments) for driver in offerings.drivers]
        load = np.array(requested + volumes, dtype=np.float64)
        return load if self.least_load is None else np.maximum(load, self.least_load)

    def note(self, asked: Mapping[PodClass, Constraints]) -> None:
        """Records what the classes on this node asked for, unless that is already known."""
        for cls in self.node.classes:
            if cls in asked:
                self.asked_for.setdefault(cls, asked[cls])


class NodeDrafts:
    """The drafts of one plan, with which it keeps the model and the pools' limits in step."""

    def __init__(self, options: LaunchOptions, strict_min_values: bool = False) -> None:
        self._options, self.strict_min_values = options, strict_min_values
        self._drafts: dict[NodeState, NodeDraft] = {}
        self._opened = 0

    def __iter__(self) -> Iterator[NodeDraft]:
        return iter(list(self._drafts.values()))

    @cached_property
    def zone_loads(self) -> defaultdict[str, Counter[str]]:
        """The CPU of each pool in each zone. Each draft is added as it becomes a launch."""
        return zone_loads(self._options.cluster)

    def open(self, offerings: OfferingGroup, position: int) -> NodeDraft:
        self._opened += 1
        cluster = self._options.cluster
        node = offerings.stand_in(f"(new node {len(cluster.nodes)}.{self._opened})")
        draft = self._drafts[node] = NodeDraft(offerings, position, node)
        node.shape = self._shape(draft)
        cluster.add_node(node)
        offerings.add_daemons(cluster, node)
        self._options.limits.left -= self.draw(draft)
        return draft

    def discard(self, draft: NodeDraft) -> None:
        del self._drafts[draft.node]
        self._options.cluster.remove_node(draft.node)
        self._options.limits.left += self.draw(draft)

    def resize(self, draft: NodeDraft, position: int) -> None:
        self._options.limits.left += self.draw(draft)
        draft.position = position
        self._options.limits.left -= self.draw(draft)
        draft.node.shape = self._shape(draft)

    def shrink(self, draft: NodeDraft) -> None:
        """Resizes the draft to the cheapest offering that holds its load."""
        self.resize(draft, int(self._options.fitting(draft.offerings, draft.load, self.draw(draft)).argmax()))

    def saved(self) -> Callable[[], None]:
        """Returns what takes the drafts and the limits back to how they are now. A trial does that for the model."""
        left = self._options.limits.left.copy()
        copies = [(replace(draft, asked_for=dict(draft.asked_for)), draft.node.shape) for draft in self]

        def restore() -> None:
            self._options.limits.left, self._drafts = left, {draft.node: draft for draft, _ in copies}
            for draft, shape in copies:
                draft.node.shape = shape

        return restore

    def draw(self, draft: NodeDraft) -> Floats:
        return np.asarray(np.maximum(self._options.limits.draw(draft.offerings)[draft.position], draft.reserved))

    def must_keep_variety(self, offerings: OfferingGroup) -> bool:
        """Whether a node of these offerings may be launched only if its claim meets minValues."""
        return self.strict_min_values and bool(offerings.template.min_values)

    def reserve_for_min_values(self, draft: NodeDraft) -> None:
        """Sets aside enough of the limits for the draft's claim to list as many types as minValues asks for."""
        if self.must_keep_variety(draft.offerings) and self._options.limits.apply_to(draft.offerings):
            options, before = self._options, self.draw(draft)
            draft.reserved = options.reserve(options.alternatives(draft.offerings, draft.asked_for), draft.load, before)
            options.limits.left -= self.draw(draft) - before

    def _shape(self, draft: NodeDraft) -> NodeShape:
        offerings = draft.offerings
        room = map(int, offerings.room[draft.position].tolist())
        size = {resource: next(room) + offerings.overhead.get(resource, 0) for resource in offerings.requestable}
        limits = dict(zip(offerings.drivers, room, strict=True))
        return replace(draft.node.shape, allocatable=size, attach_limits=limits, starting=True)


class FallbackLimits(NamedTuple):
    """Bounds on the offerings that a NodeClaim may list beside its cheapest one."""

    below: float = math.inf
    """Dollars an hour that the launches must stay under, whichever of their types they get."""
    types: int = 60
    """The most instance types that one claim lists."""

    def share(self, price: float, total: float, launches: int) -> "FallbackLimits":
        """The part for one of several launches. If they cost too much already, their prices will say so."""
        margin = (self.below - total) * 0.999
        if not 0 < margin < math.inf:
            return self._replace(below=math.inf)
        return self._replace(below=price + margin * (price / total if total else 1 / launches))  # they may all be free


ANY_PRICE = FallbackLimits()


@dataclass(frozen=True)
class Launch:
    """A node that a plan has decided to launch: what its NodeClaim will say, and the pods that it is for."""

    pool: NodePool
    offering: OfferingKey
    price: float
    """Dollars an hour for that offering and its extras, without the pool's node fee."""
    pods: tuple[PodState, ...]
    requirements: tuple[Requirement, ...]
    labels: dict[str, str]
    requests: Resources
    min_values_relaxed: bool
    fee: float
    type_count: int
    shape: NodeShape
    """The node of that offering. For limits, it has the largest capacity of any of the types."""
    daemons: tuple[PodClass, ...]
    overlaid: tuple[str, ...] = ()
    """The annotations which say that overlays have changed one of its types."""
    extras: InstanceSurcharges = InstanceSurcharges()  # noqa: RUF009
    zone_order: tuple[str, ...] = ()
    """The zones that it allows, to be tried in this order where they cost the same."""
    goes_first: bool = False
    """Whether its pods would take the room of the pool's larger launches, were those to join as soon."""


@dataclass(frozen=True)
class RequirementsBuilder:
    """Writes a set of offerings as a NodeClaim's requirements, which list values by key and allow every mix of them."""

    template: NodeTemplate
    narrowed: Sequence[str]
    """The keys to list values for."""
    zone_loads: Mapping[str, int]
    most_types: int

    def most_varied(self, open_: Mask, wanted: Sequence[Mask]) -> Listed:
        """Of the ways to list the `wanted` rows, best first, the first that meets minValues or else comes nearest."""
        template, ways = self.template, []
        for fitting in wanted:
            best = self._best(open_ & fitting)
            for narrow in (False, True):
                offered = open_ & fitting & (self._sharing(template.table.offering_keys, best) if narrow else True)
                ways.append(self._deepest(offered, fitting, best))
                if not template.shortfall(ways[-1][0]):
                    return ways[-1]
        return max(ways, key=lambda way: sum(template.variety(way[0]).values()))

    def _best(self, offered: Mask) -> int:
        """Of the cheapest rows of the newest type, the one in the zone where the pool has least."""
        table, first = self.template.table, int(offered.argmax())
        tied = np.flatnonzero(offered & (table.price == table.price[first])).tolist()
        return min(tied, key=lambda r: (-table.rows[r][0].generation, self.zone_loads[table.rows[r][1].zone]))

    def _deepest(self, offered: Mask, fitting: Mask, best: int) -> Listed:
        """Lists other capacity types too, unless that would leave fewer offerings of the one to be launched."""
        own, candidates = self._sharing([keys.CAPACITY_TYPE], best), self._cheapest_types(offered, best)
        mixed = self._as_lists(candidates, fitting)
        if len(mixed[0]) == len(candidates) or own[candidates].all():
            return mixed
        alone = self._as_lists(self._cheapest_types(offered & own, best), fitting)
        return alone if len(alone[0]) > own[mixed[0]].sum() else mixed

    def _cheapest_types(self, offered: Mask, best: int) -> Ints:
        """The rows of the cheapest types, and of as many more as minValues calls for."""
        table, count, rows = self.template.table, self.most_types, np.flatnonzero(offered)
        rows = np.concatenate([[best], rows[rows != best]])
        types = table.type_of[rows]
        first_seen = np.full(len(table.types), len(rows))
        np.minimum.at(first_seen, types, np.arange(len(rows)))
        rank = first_seen.argsort().argsort()[types]
        while count <= rank.max() and self.template.shortfall(rows[rank < count]):
            count += 10
        return rows[rank < count]

    def _as_lists(self, rows: Ints, fitting: Mask) -> Listed:
        """Drops rows until every combination of their values fits: types first, and for the best type's sake more."""
        template = self.template
        names = template.table.column(keys.INSTANCE_TYPE).codes  # an overlay may have split a type in two
        while True:
            lists = [requirement for key in self.narrowed if (requirement := self._listing(key, rows))]
            unsafe = template.rows & template.satisfying(tuple(lists)) & ~fitting
            if not unsafe.any() or len(rows) == 1:
                return rows, lists
            if (own := np.flatnonzero(unsafe & (names == names[rows[0]]))).size:
                safe = self._unlike(int(own[0]), int(rows[0]))[rows]
            else:
                safe = ~np.isin(names[rows], names[unsafe])
            rows = rows[safe] if not safe.all() else rows[:1]

    def _unlike(self, row: int, best: int) -> Mask:
        """All rows but those with this one's capacity type, or else its zone, or whatever tells it from the best."""
        table = self.template.table
        for key in (keys.CAPACITY_TYPE, keys.ZONE, *sorted(table.offering_keys)):
            if (codes := table.column(key).codes)[row] != codes[best]:
                return np.asarray(codes != codes[row])
        return np.ones(len(table), dtype=np.bool_)

    def _sharing(self, label_keys: Sequence[str] | frozenset[str], row: int) -> Mask:
        columns = (self.template.table.column(key).codes for key in label_keys)
        return np.asarray(np.logical_and.reduce([codes == codes[row] for codes in columns]))

    def _listing(self, key: str, rows: Ints) -> Requirement | None:
        codes, values = self.template.table.column(key)
        listed = [values[code] for code in np.flatnonzero(np.bincount(codes[rows])).tolist()]
        if None in listed:
            return Requirement(key, "DoesNotExist") if len(listed) == 1 else None
        return Requirement(key, "In", tuple(sorted(map(str, listed))))


def launch_of(
    options: LaunchOptions, drafts: NodeDrafts, draft: NodeDraft, pods: Sequence[PodState], fallbacks: FallbackLimits
) -> Launch:
    """Makes the draft's launch, and charges the limits for the largest type that it may turn out to be."""
    template, table, limits, load = draft.offerings.template, draft.offerings.template.table, options.limits, draft.load
    alternatives = options.alternatives(draft.offerings, draft.asked_for)
    fitting, open_ = np.zeros((2, len(table)), dtype=np.bool_)
    draws: Floats = np.zeros((len(table), len(limits.left)))
    for offerings in alternatives:
        fitting[offerings.rows] = offerings.holding(load)
        open_[offerings.rows] = options.fitting(offerings, load, drafts.draw(draft))
        draws[offerings.rows] = limits.draw(offerings)
    fitting &= (table.price + template.fee <= fallbacks.below) | ~table.listed  # an unlisted row cannot be launched
    own = slice(len(limits.accounts))  # a reservation that is full refuses by itself
    fitting &= (draws <= limits.left + drafts.draw(draft))[:, own].all(axis=1)
    wanted = [fitting]
    if table is not options.cluster.catalogues.table(template.pool.class_ref):
        fitting &= ~table.unpriced  # the provider cannot tell which of them an overlay has priced
        wanted.insert(0, fitting & ~_undercutting(template, open_ & fitting))
    selected = {r.key for c in draft.asked_for.values() for f in c.filters for term in f.terms for r in canonical(term)}
    pinned = pinned_keys(draft.asked_for)
    narrowed = sorted({keys.INSTANCE_TYPE, keys.ARCH, keys.OS, *table.offering_keys, *selected, *pinned})
    loads = drafts.zone_loads[template.pool.name]
    builder = RequirementsBuilder(template, [key for key in narrowed if key in table.keys], loads, fallbacks.types)
    rows, lists = builder.most_varied(open_, wanted)
    most = draws[rows].max(axis=0)
    if limits.accounts:  # what is unavailable now may launch too
        most[own] = draws[template.rows & template.satisfying(tuple(lists)), own].max(axis=0)
    limits.left -= most - drafts.draw(draft)

    requests = {r: min(offerings.overhead.get(r, 0) for offerings in alternatives) for r in ALWAYS_MEASURED}
    add_resources(requests, dict(zip(draft.offerings.requestable, map(int, load), strict=False)))
    type_, offering = table.rows[rows[0]]
    labels, volumes = template.node_labels(rows[0]), table.attach_limits(type_.name)
    shortfall = template.shortfall(rows)
    capacity = {r: int(amounts(template, r)[rows].max()) for name, r in limits.accounts if name == template.pool.name}
    zones = sorted(next(r.values for r in lists if r.key == keys.ZONE), key=lambda z: (z != offering.zone, loads[z]))
    loads[offering.zone] += table.size(type_).get(CPU, 0)
    return Launch(
        pool=template.pool,
        offering=type_.key(offering),
        price=offering.cost,
        pods=tuple(pods),
        requirements=_requirements(template, lists, shortfall),
        labels=template.labels,
        requests={resource: amount for resource, amount in requests.items() if amount},
        min_values_relaxed=bool(shortfall),
        fee=template.fee,
        type_count=int(np.count_nonzero(np.bincount(table.column(keys.INSTANCE_TYPE).codes[rows]))),
        shape=NodeShape(labels, template.taints, table.size(type_), capacity, starting=True, attach_limits=volumes),
        daemons=next(offerings.daemons for offerings in alternatives if rows[0] in offerings.rows),
        overlaid=tuple(_overlay_marks(options, template, rows)),
        extras=offering.extras,
        zone_order=tuple(zones),
        goes_first=draft.goes_first,
    )


def _undercutting(template: NodeTemplate, open_: Mask) -> Mask:
    """The rows that only an overlay makes costlier than the best. The provider would take them first."""
    table, best = template.table, open_.argmax()
    return np.asarray((table.list_price <= table.list_price[best]) & (table.price > table.price[best]))


def _overlay_marks(options: LaunchOptions, template: NodeTemplate, rows: Ints) -> Iterator[str]:
    if options.cluster.catalogues.overlaid:
        offered = [template.table.rows[row] for row in rows.tolist()]
        if any(offering.list_price is not None for _, offering in offered):
            yield keys.PRICE_OVERLAID
        if any(type_.overlaid for type_, _ in offered):
            yield keys.CAPACITY_OVERLAID


def _requirements(
    template: NodeTemplate, lists: list[Requirement], shortfall: dict[str, int]
) -> tuple[Requirement, ...]:
    """One entry for each key that was narrowed, and the pool's own entries for the rest."""
    labelled = [Requirement(key, "In", (value,)) for key, value in template.labels.items()]
    narrowed = {requirement.key for requirement in (*lists, *labelled)}
    min_values = template.min_values | shortfall

    def stated(r: Requirement) -> Requirement:
        least = min(min_values.get(r.key, 0), len(r.values)) if r.operator == "In" else min_values.get(r.key, 0)
        return Requirement(r.key, r.operator, r.values, least or None)

    needed = [*(requirement for requirement in template.requirements if requirement.key not in narrowed), *lists]
    # The rest only repeat the claim's labels.
    return tuple(map(stated, (*needed, *labelled[: max(0, MOST_REQUIREMENTS - len(needed))])))
