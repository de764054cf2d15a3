"""Puts lots to the packer as arrays, and reads its answer back as nodes to draft."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nodesmith.cluster.needs import PodQuery
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.planning.launch.batches import DomainBatch
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions, wide_keys
from nodesmith.planning.packing.problem import Packer, Problem, undominated
from nodesmith.planning.placement.pending import PendingGroup

AMPLE = 2  # times the nodes that the pods would fill if they could be poured

Crowding = dict[PendingGroup, dict[PendingGroup, float]]


class PackedNode(NamedTuple):
    site: OfferingGroup
    position: int
    """In the site's rows."""
    load: dict[PendingGroup, int]


def pack_batches(
    store: LaunchOptions, lots: Sequence[DomainBatch], strict_min_values: bool, packer: Packer
) -> list[PackedNode]:
    """The lots are used up as they are packed."""
    crowding = _crowding(list(dict.fromkeys(lot.backlog for lot in lots)))
    groups = _alike(lots, crowding)
    sites = list(dict.fromkeys(site for lot in lots for site in lot.sites))
    offers = [_worth_considering(store, site, lots, strict_min_values) for site in sites]
    kinds = [(site, int(position)) for site, own in zip(sites, offers, strict=True) for position in own]
    if not kinds:
        return []
    draws = [_draws(store, site, own, lots, strict_min_values) for site, own in zip(sites, offers, strict=True)]
    problem = _problem(store, groups, sites, offers, np.concatenate(draws), crowding)
    return [PackedNode(*kinds[box.kind], _take(groups, box.items.astype(np.int64))) for box in packer(problem)]


def _problem(
    store: LaunchOptions,
    groups: list[list[DomainBatch]],
    sites: list[OfferingGroup],
    offers: list[Ints],
    draw: Floats,
    crowding: Crowding,
) -> Problem:
    leaders = [group[0] for group in groups]
    need = np.array([store.need(lot.backlog.cls, lot.backlog.own_volumes()) for lot in leaders])
    count = np.array([sum(lot.count for lot in group) for group in groups], dtype=np.float64)
    room = np.concatenate([site.room[own] for site, own in zip(sites, offers, strict=True)])
    number = {site: i for i, site in enumerate(sites)}
    welcome = np.zeros((len(sites), len(leaders)), dtype=np.bool_)
    columns: dict[PendingGroup, list[int]] = defaultdict(list)
    for column, lot in enumerate(leaders):
        welcome[[number[site] for site in lot.sites], column] = True
        columns[lot.backlog].append(column)
    allowed = np.repeat(welcome, [len(own) for own in offers], axis=0)
    for resource in range(need.shape[1]):
        allowed &= room[:, resource, None] >= need[:, resource]
    return Problem(
        need=need,
        count=count,
        most=np.array([_most_per_host(lot.backlog) for lot in leaders]),
        room=room,
        price=np.concatenate([site.price[own] for site, own in zip(sites, offers, strict=True)]),
        allowed=allowed,
        draw=draw,
        budget=store.limits.left.copy(),
        crowding={
            column: {other: amount for backlog, amount in effects.items() for other in columns[backlog]}
            for crowder, effects in crowding.items()
            for column in columns[crowder]
        },
        welcome_elsewhere=_welcome_elsewhere(store, groups, count @ need) if draw.any() else frozenset(),
    )


def _welcome_elsewhere(store: LaunchOptions, groups: list[list[DomainBatch]], demand: Floats) -> frozenset[int]:
    """The groups that a pool of less weight would take, with limits that stretch to all the demand."""

    def ample(site: OfferingGroup) -> Mask:
        nodes = np.ceil((demand / np.maximum(site.room, 1)).max(axis=1))
        return np.asarray((AMPLE * nodes[:, None] * store.limits.draw(site) <= store.limits.left).all(axis=1))

    rows_of = {site: ample(site) for site in store.sites if site.weight < groups[0][0].sites[0].weight}

    def is_welcome(lot: DomainBatch) -> bool:
        cls, constraints = lot.backlog.cls, lot.backlog.constraints
        domains = {key: lot.sites[0].labels.get(key) for key in wide_keys(cls, [constraints])}
        return any(
            all(site.labels.get(key) == domain for key, domain in domains.items())
            and (store.holding(site, cls) & rows_of[site]).any()
            for site in filter(rows_of.__contains__, store.suitable(cls, constraints))
        )

    return frozenset(i for i, group in enumerate(groups) if rows_of and all(map(is_welcome, group)))


def _worth_considering(
    store: LaunchOptions, site: OfferingGroup, lots: Sequence[DomainBatch], strict_min_values: bool
) -> Ints:
    if not site.shelf.min_values and not store.limits.apply_to(site):
        return site.frontier
    usable = np.flatnonzero(site.available & store.limits.affordable(site) & (site.room >= 0).all(axis=1))
    room = site.room[usable]
    if site.shelf.min_values:
        # A node must not be filled further than enough other types could match.
        sizes, size_of = np.unique(room, axis=0, return_inverse=True)
        sites = _alternatives(store, site, lots)
        varied = np.array([not store.shortfall(sites, size) for size in sizes])
        if len(usable) and (strict_min_values or varied.any()):
            usable, room = usable[varied[size_of]], room[varied[size_of]]
    merits = np.column_stack([room, -store.limits.draw(site)[usable]])
    return usable[undominated(site.price[usable], merits)]


def _draws(
    store: LaunchOptions, site: OfferingGroup, positions: Ints, lots: Sequence[DomainBatch], strict_min_values: bool
) -> Floats:
    draws = store.limits.draw(site)[positions]
    if strict_min_values and site.shelf.min_values and store.limits.apply_to(site):
        sites = _alternatives(store, site, lots)
        for draw, room in zip(draws, site.room[positions], strict=True):
            np.maximum(draw, store.reserve(sites, room), out=draw)
    return draws


def _alternatives(store: LaunchOptions, site: OfferingGroup, lots: Sequence[DomainBatch]) -> list[OfferingGroup]:
    """Those that are left whichever of the lots a node of this site gets."""
    return store.alternatives(site, {lot.backlog.cls: lot.backlog.constraints for lot in lots if site in lot.sites})


def _alike(lots: Sequence[DomainBatch], crowding: Crowding) -> list[list[DomainBatch]]:
    """Lots that the packer cannot tell apart become one class."""
    groups: dict[Hashable, list[DomainBatch]] = defaultdict(list)
    for lot in lots:
        backlog = lot.backlog
        particular = backlog in crowding or _most_per_host(backlog) < math.inf
        size = backlog.cls.needs.requests, backlog.own_volumes()
        groups[lot if particular else (size, frozenset(lot.sites))].append(lot)
    return list(groups.values())


def _take(groups: list[list[DomainBatch]], items: Ints) -> dict[PendingGroup, int]:
    """Hands out each class's items among its lots in turn, so that no service ends up on one node alone."""
    load: dict[PendingGroup, int] = defaultdict(int)
    for column in np.flatnonzero(items):
        wanted, lots = int(items[column]), groups[column]
        total = sum(lot.count for lot in lots)
        for lot in lots:
            share = -(-wanted * lot.count // total) if total else 0
            total, wanted, lot.count = total - lot.count, wanted - share, lot.count - share
            if share:
                load[lot.backlog] += share
    return load


def _most_per_host(backlog: PendingGroup) -> float:
    cls, constraints = backlog.cls, backlog.constraints
    if cls.needs.ports or any(query.per_host and query in cls.counted_by for query in constraints.anti_affinity):
        return 1.0
    own = (s.max_skew for s in constraints.spreads if s.query.per_host and s.query in cls.counted_by)
    return float(min(own, default=math.inf))


def _crowding(backlogs: Sequence[PendingGroup]) -> Crowding:
    crowding: Crowding = defaultdict(dict)
    for one, other, amount in _frictions(backlogs):
        if one is not other:
            crowding[one][other] = crowding[other][one] = max(amount, crowding[one].get(other, 0))
    return dict(crowding)


def _frictions(backlogs: Sequence[PendingGroup]) -> Iterator[tuple[PendingGroup, PendingGroup, float]]:
    members: dict[PodQuery, list[PendingGroup]] = defaultdict(list)
    for backlog in backlogs:
        for query in backlog.cls.counted_by:
            if query.per_host:
                members[query].append(backlog)
    with_ports = [backlog for backlog in backlogs if backlog.cls.needs.ports]
    for backlog in backlogs:
        for query in backlog.constraints.anti_affinity:
            yield from ((backlog, other, math.inf) for other in members.get(query, ()))
        for spread in backlog.constraints.spreads:
            for other in members.get(spread.query, ()):
                # Only pods that obey the same spread can share its allowance in any order of arrival.
                mutual = spread in other.constraints.spreads and spread.query in backlog.cls.counted_by
                yield backlog, other, 1 if mutual else math.inf
        for port in backlog.cls.needs.ports:
            rivals = (other for other in with_ports if any(map(port.clashes_with, other.cls.needs.ports)))
            yield from ((backlog, other, math.inf) for other in rivals)
