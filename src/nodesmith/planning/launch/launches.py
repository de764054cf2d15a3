"""Turns a draft into a launch: its cheapest offering, and the others that would do if that one is refused."""

import math
from collections.abc import Iterator, Sequence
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
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.launch.requirements import RequirementsBuilder
from nodesmith.planning.launch.templates import NodeTemplate

MOST_REQUIREMENTS = 100  # the CRD's limit


class Fallbacks(NamedTuple):
    below: float = math.inf
    """Dollars an hour that the launches must stay under, whichever of their types they get."""
    types: int = 60

    def share(self, price: float, total: float, launches: int) -> "Fallbacks":
        """The part for one of several launches. If they are too dear already, their prices will say so."""
        spare = (self.below - total) * 0.999
        if not 0 < spare < math.inf:
            return self._replace(below=math.inf)
        return self._replace(below=price + spare * (price / total if total else 1 / launches))  # they may all be free


ANY_PRICE = Fallbacks()


@dataclass(frozen=True)
class Launch:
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


def launch_of(
    store: LaunchOptions, drafts: NodeDrafts, draft: NodeDraft, pods: Sequence[PodState], fallbacks: Fallbacks
) -> Launch:
    """Charges the limits for the largest of the fallback types, so that they hold whichever is launched."""
    shelf, table, limits, load = draft.site.shelf, draft.site.shelf.table, store.limits, draft.load
    sites = store.alternatives(draft.site, draft.promises)
    fitting, open_ = np.zeros((2, len(table)), dtype=np.bool_)
    draws: Floats = np.zeros((len(table), len(limits.left)))
    for site in sites:
        fitting[site.rows], open_[site.rows] = site.holding(load), drafts.could_become(draft, site, load)
        draws[site.rows] = limits.draw(site)
    fitting &= (table.price + shelf.fee <= fallbacks.below) | ~table.listed  # what is not for sale costs nothing
    own = slice(len(limits.accounts))  # a reservation that is full refuses by itself
    fitting &= (draws <= limits.left + drafts.draw(draft))[:, own].all(axis=1)
    wanted = [fitting]
    if table is not store.cluster.market.table(shelf.pool.class_ref):
        fitting &= ~table.unpriced  # the provider cannot tell which of them an overlay has priced
        wanted.insert(0, fitting & ~_undercutting(shelf, open_ & fitting))
    selected = {r.key for c in draft.promises.values() for f in c.filters for term in f.terms for r in canonical(term)}
    narrowed = sorted({keys.INSTANCE_TYPE, keys.ARCH, keys.OS, *table.offering_keys, *selected, *draft.pinned_keys})
    loads = drafts.zone_loads[shelf.pool.name]
    lister = RequirementsBuilder(shelf, [key for key in narrowed if key in table.keys], loads, fallbacks.types)
    rows, lists = lister.most_varied(open_, wanted)
    most = draws[rows].max(axis=0)
    if limits.accounts:  # what is sold out now may launch too
        most[own] = draws[shelf.rows & shelf.satisfying(tuple(lists)), own].max(axis=0)
    limits.left -= most - drafts.draw(draft)

    requests = {resource: min(site.overhead.get(resource, 0) for site in sites) for resource in ALWAYS_MEASURED}
    add_resources(requests, dict(zip(draft.site.requestable, map(int, load), strict=False)))
    type_, offering = table.rows[rows[0]]
    labels, volumes = shelf.node_labels(rows[0]), table.attach_limits(type_.name)
    shortfall = shelf.shortfall(rows)
    capacity = {r: int(amounts(shelf, r)[rows].max()) for name, r in limits.accounts if name == shelf.pool.name}
    zones = sorted(next(r.values for r in lists if r.key == keys.ZONE), key=lambda z: (z != offering.zone, loads[z]))
    loads[offering.zone] += table.size(type_).get(CPU, 0)
    return Launch(
        pool=shelf.pool,
        offering=type_.key(offering),
        price=offering.cost,
        pods=tuple(pods),
        requirements=_requirements(shelf, lists, shortfall),
        labels=shelf.labels,
        requests={resource: amount for resource, amount in requests.items() if amount},
        min_values_relaxed=bool(shortfall),
        fee=shelf.fee,
        type_count=int(np.count_nonzero(np.bincount(table.column(keys.INSTANCE_TYPE).codes[rows]))),
        shape=NodeShape(labels, shelf.taints, table.size(type_), capacity, starting=True, attach_limits=volumes),
        daemons=next(site.daemons for site in sites if rows[0] in site.rows),
        overlaid=tuple(_overlay_marks(store, shelf, rows)),
        extras=offering.extras,
        zone_order=tuple(zones),
    )


def _undercutting(shelf: NodeTemplate, open_: Mask) -> Mask:
    """The rows that only an overlay makes dearer than the best. The provider would take them first."""
    table, best = shelf.table, open_.argmax()
    return np.asarray((table.list_price <= table.list_price[best]) & (table.price > table.price[best]))


def _overlay_marks(store: LaunchOptions, shelf: NodeTemplate, rows: Ints) -> Iterator[str]:
    if store.cluster.market.overlaid:
        offered = [shelf.table.rows[row] for row in rows.tolist()]
        if any(offering.list_price is not None for _, offering in offered):
            yield keys.PRICE_OVERLAID
        if any(type_.overlaid for type_, _ in offered):
            yield keys.CAPACITY_OVERLAID


def _requirements(shelf: NodeTemplate, lists: list[Requirement], shortfall: dict[str, int]) -> tuple[Requirement, ...]:
    """One entry for each key that was narrowed, and the pool's own entries for the rest."""
    labelled = [Requirement(key, "In", (value,)) for key, value in shelf.labels.items()]
    narrowed = {requirement.key for requirement in (*lists, *labelled)}
    min_values = shelf.min_values | shortfall

    def stated(r: Requirement) -> Requirement:
        least = min(min_values.get(r.key, 0), len(r.values)) if r.operator == "In" else min_values.get(r.key, 0)
        return Requirement(r.key, r.operator, r.values, least or None)

    needed = [*(requirement for requirement in shelf.requirements if requirement.key not in narrowed), *lists]
    # The rest only repeat the claim's labels.
    return tuple(map(stated, (*needed, *labelled[: max(0, MOST_REQUIREMENTS - len(needed))])))
