"""Turns a draft into a launch: its cheapest offering, and the others that would do if that one is refused."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU, Resources, add_resources
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.karpenter import NodePool
from nodesmith.cluster.catalogue import Extras, OfferingKey, canonical
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeShape, PodClass, PodState
from nodesmith.planning.launch.drafts import NodeDraft, NodeDrafts
from nodesmith.planning.launch.limits import amounts
from nodesmith.planning.launch.offering_groups import ALWAYS_MEASURED
from nodesmith.planning.launch.options import LaunchOptions, pinned_keys
from nodesmith.planning.launch.templates import NodeTemplate

MOST_REQUIREMENTS = 100  # the CRD's limit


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
    extras: Extras = Extras()  # noqa: RUF009
    zone_order: tuple[str, ...] = ()
    """The zones that it allows, to be tried in this order where they cost the same."""


Listed = tuple[Ints, list[Requirement]]
"""The rows that a claim offers, the best first, and the requirements that say them."""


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
