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
from nodesmith.planning.packing.problem import Packer, PackingProblem, undominated
from nodesmith.planning.placement.pending import PendingGroup

AMPLE = 2  # times the nodes that the pods would fill if they could be poured

Crowding = dict[PendingGroup, dict[PendingGroup, float]]


class NodeToDraft(NamedTuple):
    offerings: OfferingGroup
    position: int
    """In the site's rows."""
    load: dict[PendingGroup, int]


def pack_batches(
    options: LaunchOptions, lots: Sequence[DomainBatch], strict_min_values: bool, packer: Packer
) -> list[NodeToDraft]:
    """The lots are used up as they are packed."""
    crowding = _crowding(list(dict.fromkeys(lot.group for lot in lots)))
    classes = _alike(lots, crowding)
    offering_groups = list(dict.fromkeys(offerings for lot in lots for offerings in lot.offering_groups))
    offers = [_worth_considering(options, offerings, lots, strict_min_values) for offerings in offering_groups]
    kinds = [
        (offerings, int(position)) for offerings, own in zip(offering_groups, offers, strict=True) for position in own
    ]
    if not kinds:
        return []
    draws = [
        _draws(options, offerings, own, lots, strict_min_values)
        for offerings, own in zip(offering_groups, offers, strict=True)
    ]
    problem = _problem(options, classes, offering_groups, offers, np.concatenate(draws), crowding)
    return [NodeToDraft(*kinds[box.offering], _take(classes, box.items.astype(np.int64))) for box in packer(problem)]


def _problem(
    options: LaunchOptions,
    classes: list[list[DomainBatch]],
    offering_groups: list[OfferingGroup],
    offers: list[Ints],
    draw: Floats,
    crowding: Crowding,
) -> PackingProblem:
    leaders = [alike[0] for alike in classes]
    need = np.array([options.need(lot.group.cls, lot.group.own_volumes()) for lot in leaders])
    count = np.array([sum(lot.count for lot in alike) for alike in classes], dtype=np.float64)
    room = np.concatenate([offerings.room[own] for offerings, own in zip(offering_groups, offers, strict=True)])
    number = {offerings: i for i, offerings in enumerate(offering_groups)}
    welcome = np.zeros((len(offering_groups), len(leaders)), dtype=np.bool_)
    columns: dict[PendingGroup, list[int]] = defaultdict(list)
    for column, lot in enumerate(leaders):
        welcome[[number[offerings] for offerings in lot.offering_groups], column] = True
        columns[lot.group].append(column)
    allowed = np.repeat(welcome, [len(own) for own in offers], axis=0)
    for resource in range(need.shape[1]):
        allowed &= room[:, resource, None] >= need[:, resource]
    return PackingProblem(
        need=need,
        count=count,
        most=np.array([_most_per_host(lot.group) for lot in leaders]),
        room=room,
        price=np.concatenate([offerings.price[own] for offerings, own in zip(offering_groups, offers, strict=True)]),
        allowed=allowed,
        draw=draw,
        budget=options.limits.left.copy(),
        crowding={
            column: {other: amount for group, amount in effects.items() for other in columns[group]}
            for crowder, effects in crowding.items()
            for column in columns[crowder]
        },
        welcome_elsewhere=_welcome_elsewhere(options, classes, count @ need) if draw.any() else frozenset(),
    )


def _welcome_elsewhere(options: LaunchOptions, classes: list[list[DomainBatch]], demand: Floats) -> frozenset[int]:
    """The groups that a pool of less weight would take, with limits that stretch to all the demand."""

    def ample(offerings: OfferingGroup) -> Mask:
        nodes = np.ceil((demand / np.maximum(offerings.room, 1)).max(axis=1))
        return np.asarray((AMPLE * nodes[:, None] * options.limits.draw(offerings) <= options.limits.left).all(axis=1))

    rows_of = {
        offerings: ample(offerings)
        for offerings in options.offering_groups
        if offerings.weight < classes[0][0].offering_groups[0].weight
    }

    def is_welcome(lot: DomainBatch) -> bool:
        cls, constraints = lot.group.cls, lot.group.constraints
        domains = {key: lot.offering_groups[0].labels.get(key) for key in wide_keys(cls, [constraints])}
        return any(
            all(offerings.labels.get(key) == domain for key, domain in domains.items())
            and (options.holding(offerings, cls) & rows_of[offerings]).any()
            for offerings in filter(rows_of.__contains__, options.suitable(cls, constraints))
        )

    return frozenset(i for i, alike in enumerate(classes) if rows_of and all(map(is_welcome, alike)))


def _worth_considering(
    options: LaunchOptions, offerings: OfferingGroup, lots: Sequence[DomainBatch], strict_min_values: bool
) -> Ints:
    if not offerings.template.min_values and not options.limits.apply_to(offerings):
        return offerings.frontier
    usable = np.flatnonzero(
        offerings.available & options.limits.affordable(offerings) & (offerings.room >= 0).all(axis=1)
    )
    room = offerings.room[usable]
    if offerings.template.min_values:
        # A node must not be filled further than enough other types could match.
        sizes, size_of = np.unique(room, axis=0, return_inverse=True)
        offering_groups = _alternatives(options, offerings, lots)
        varied = np.array([not options.shortfall(offering_groups, size) for size in sizes])
        if len(usable) and (strict_min_values or varied.any()):
            usable, room = usable[varied[size_of]], room[varied[size_of]]
    merits = np.column_stack([room, -options.limits.draw(offerings)[usable]])
    return usable[undominated(offerings.price[usable], merits)]


def _draws(
    options: LaunchOptions,
    offerings: OfferingGroup,
    positions: Ints,
    lots: Sequence[DomainBatch],
    strict_min_values: bool,
) -> Floats:
    draws = options.limits.draw(offerings)[positions]
    if strict_min_values and offerings.template.min_values and options.limits.apply_to(offerings):
        offering_groups = _alternatives(options, offerings, lots)
        for draw, room in zip(draws, offerings.room[positions], strict=True):
            np.maximum(draw, options.reserve(offering_groups, room), out=draw)
    return draws


def _alternatives(options: LaunchOptions, offerings: OfferingGroup, lots: Sequence[DomainBatch]) -> list[OfferingGroup]:
    """Those that are left whichever of the lots a node of this site gets."""
    return options.alternatives(
        offerings, {lot.group.cls: lot.group.constraints for lot in lots if offerings in lot.offering_groups}
    )


def _alike(lots: Sequence[DomainBatch], crowding: Crowding) -> list[list[DomainBatch]]:
    """Lots that the packer cannot tell apart become one class."""
    classes: dict[Hashable, list[DomainBatch]] = defaultdict(list)
    for lot in lots:
        group = lot.group
        particular = group in crowding or _most_per_host(group) < math.inf
        size = group.cls.needs.requests, group.own_volumes()
        classes[lot if particular else (size, frozenset(lot.offering_groups))].append(lot)
    return list(classes.values())


def _take(classes: list[list[DomainBatch]], items: Ints) -> dict[PendingGroup, int]:
    """Hands out each class's items among its lots in turn, so that no service ends up on one node alone."""
    load: dict[PendingGroup, int] = defaultdict(int)
    for column in np.flatnonzero(items):
        wanted, lots = int(items[column]), classes[column]
        total = sum(lot.count for lot in lots)
        for lot in lots:
            share = -(-wanted * lot.count // total) if total else 0
            total, wanted, lot.count = total - lot.count, wanted - share, lot.count - share
            if share:
                load[lot.group] += share
    return load


def _most_per_host(group: PendingGroup) -> float:
    cls, constraints = group.cls, group.constraints
    if cls.needs.ports or any(query.per_host and query in cls.counted_by for query in constraints.anti_affinity):
        return 1.0
    own = (s.max_skew for s in constraints.spreads if s.query.per_host and s.query in cls.counted_by)
    return float(min(own, default=math.inf))


def _crowding(groups: Sequence[PendingGroup]) -> Crowding:
    crowding: Crowding = defaultdict(dict)
    for one, other, amount in _frictions(groups):
        if one is not other:
            crowding[one][other] = crowding[other][one] = max(amount, crowding[one].get(other, 0))
    return dict(crowding)


def _frictions(groups: Sequence[PendingGroup]) -> Iterator[tuple[PendingGroup, PendingGroup, float]]:
    members: dict[PodQuery, list[PendingGroup]] = defaultdict(list)
    for group in groups:
        for query in group.cls.counted_by:
            if query.per_host:
                members[query].append(group)
    with_ports = [group for group in groups if group.cls.needs.ports]
    for group in groups:
        for query in group.constraints.anti_affinity:
            yield from ((group, other, math.inf) for other in members.get(query, ()))
        for spread in group.constraints.spreads:
            for other in members.get(spread.query, ()):
                # Only pods that obey the same spread can share its allowance in any order of arrival.
                mutual = spread in other.constraints.spreads and spread.query in group.cls.counted_by
                yield group, other, 1 if mutual else math.inf
        for port in group.cls.needs.ports:
            rivals = (other for other in with_ports if any(map(port.clashes_with, other.cls.needs.ports)))
            yield from ((group, other, math.inf) for other in rivals)
