"""Puts batches of pods to the packer as arrays, and reads its answer back as nodes to draft."""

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
from nodesmith.planning.packing.problem import Packer, PackingProblem
from nodesmith.planning.placement.pending import PendingGroup
from nodesmith.scheduling.host_limits import most_per_host

AMPLE = 2  # times the nodes that the pods would fill if they could be divided freely

Crowding = dict[PendingGroup, dict[PendingGroup, float]]


class _Offer(NamedTuple):
    """The positions in an offering group that the packer may choose, and what each uses of the limits."""

    offerings: OfferingGroup
    positions: Ints
    draws: Floats


def pack_batches(
    options: LaunchOptions, batches: Sequence[DomainBatch], strict_min_values: bool, packer: Packer
) -> list[tuple[OfferingGroup, int, dict[PendingGroup, int]]]:
    """Packs the batches, using them up. Returns each node's offering group, its position there, and its pods."""
    crowding = _crowding(list(dict.fromkeys(batch.group for batch in batches)))
    classes = _alike(batches, crowding)
    offering_groups = dict.fromkeys(offerings for batch in batches for offerings in batch.offering_groups)
    offers = [_offer(options, offerings, batches, strict_min_values) for offerings in offering_groups]
    rows = [(offer.offerings, position) for offer in offers for position in offer.positions.tolist()]
    nodes = packer(_problem(options, classes, offers, crowding)) if rows else []
    return [(*rows[node.offering], _take(classes, node.pods.astype(np.int64))) for node in nodes]


def _problem(
    options: LaunchOptions, classes: list[list[DomainBatch]], offers: list[_Offer], crowding: Crowding
) -> PackingProblem:
    leaders = [alike[0] for alike in classes]
    need = np.array([options.need(batch.group.cls, batch.group.own_volumes()) for batch in leaders])
    count = np.array([sum(batch.count for batch in alike) for alike in classes], dtype=np.float64)
    room = np.concatenate([offerings.room[positions] for offerings, positions, _ in offers])
    draw = np.concatenate([offer.draws for offer in offers])
    number = {offer.offerings: i for i, offer in enumerate(offers)}
    welcome = np.zeros((len(offers), len(leaders)), dtype=np.bool_)
    columns: dict[PendingGroup, list[int]] = defaultdict(list)
    for column, batch in enumerate(leaders):
        welcome[[number[offerings] for offerings in batch.offering_groups], column] = True
        columns[batch.group].append(column)
    allowed = np.repeat(welcome, [len(offer.positions) for offer in offers], axis=0)
    for resource in range(need.shape[1]):
        allowed &= room[:, resource, None] >= need[:, resource]
    return PackingProblem(
        need=need,
        count=count,
        most=np.array([most_per_host(batch.group.cls, batch.group.constraints) for batch in leaders]),
        room=room,
        price=np.concatenate([offerings.price[positions] for offerings, positions, _ in offers]),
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
    """The classes that a pool of less weight would take, with limits that stretch to all the demand."""

    def ample(offerings: OfferingGroup) -> Mask:
        nodes = np.ceil((demand / np.maximum(offerings.room, 1)).max(axis=1))
        return np.asarray((AMPLE * nodes[:, None] * options.limits.draw(offerings) <= options.limits.left).all(axis=1))

    rows_of = {own: ample(own) for own in options.offering_groups if own.weight < classes[0][0].best.weight}

    def is_welcome(batch: DomainBatch) -> bool:
        cls, constraints = batch.group.cls, batch.group.constraints
        domains = {key: batch.best.labels.get(key) for key in wide_keys(cls, [constraints])}
        return any(
            all(offerings.labels.get(key) == domain for key, domain in domains.items())
            and (options.holding(offerings, cls) & rows_of[offerings]).any()
            for offerings in filter(rows_of.__contains__, options.suitable(cls, constraints))
        )

    return frozenset(i for i, alike in enumerate(classes) if rows_of and all(map(is_welcome, alike)))


def _offer(options: LaunchOptions, offerings: OfferingGroup, batches: Sequence[DomainBatch], strict: bool) -> _Offer:
    limits, limited = options.limits, options.limits.apply_to(offerings)
    if not offerings.template.min_values:
        positions = limits.frontier(offerings, limits.usable(offerings)) if limited else offerings.frontier
        return _Offer(offerings, positions, limits.draw(offerings)[positions])
    # A node must not be filled further than enough other types could match, whichever of the batches it gets.
    groups = (batch.group for batch in batches if offerings in batch.offering_groups)
    alternatives = options.alternatives(offerings, {group.cls: group.constraints for group in groups})
    usable = limits.usable(offerings)
    sizes, size_of = np.unique(offerings.room[usable], axis=0, return_inverse=True)
    varied = np.array([not options.shortfall(alternatives, size) for size in sizes])
    if len(usable) and (strict or varied.any()):
        usable = usable[varied[size_of]]
    positions = limits.frontier(offerings, usable)
    draws = limits.draw(offerings)[positions]
    for draw, room in zip(draws, offerings.room[positions], strict=True) if strict and limited else ():
        np.maximum(draw, options.reserve(alternatives, room), out=draw)
    return _Offer(offerings, positions, draws)


def _alike(batches: Sequence[DomainBatch], crowding: Crowding) -> list[list[DomainBatch]]:
    """Sorts the batches into the classes that the packer cannot tell apart."""
    classes: dict[Hashable, list[DomainBatch]] = defaultdict(list)
    for batch in batches:
        group = batch.group
        particular = group in crowding or most_per_host(group.cls, group.constraints) < math.inf
        size = group.cls.needs.requests, group.own_volumes()
        classes[batch if particular else (size, frozenset(batch.offering_groups))].append(batch)
    return list(classes.values())


def _take(classes: list[list[DomainBatch]], pods: Ints) -> dict[PendingGroup, int]:
    """Shares out each class's pods among its batches, so that no workload ends up on one node alone."""
    load: dict[PendingGroup, int] = defaultdict(int)
    for column in np.flatnonzero(pods):
        wanted, batches = int(pods[column]), classes[column]
        total = sum(batch.count for batch in batches)
        for batch in batches:
            share = -(-wanted * batch.count // total) if total else 0
            total, wanted, batch.count = total - batch.count, wanted - share, batch.count - share
            if share:
                load[batch.group] += share
    return load


def _crowding(groups: Sequence[PendingGroup]) -> Crowding:
    crowding: Crowding = defaultdict(dict)
    for one, other, amount in _host_conflicts(groups):
        if one is not other:
            crowding[one][other] = crowding[other][one] = max(amount, crowding[one].get(other, 0))
    return dict(crowding)


def _host_conflicts(groups: Sequence[PendingGroup]) -> Iterator[tuple[PendingGroup, PendingGroup, float]]:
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
