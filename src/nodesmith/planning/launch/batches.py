"""Divides pending pods into batches by domain and pool weight, and puts those to the packer as arrays.

Rules about zones and other wide domains are settled here, pod by pod, so that packing need only mind single hosts.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import DomainCountQuery
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions, wide_keys
from nodesmith.planning.packing.problem import Packer, PackingProblem
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.pending import PendingGroup
from nodesmith.planning.placement.placer import PodsDueOnNode
from nodesmith.scheduling.host_limits import most_per_host
from nodesmith.scheduling.rules import ReachableDomains, copies_with_room, inter_pod_refusal, neighbour_refusal

Followers = dict[DomainCountQuery, list[set[str]]]
"""For each group that has an affinity to these pods, the domains in which it could get a node."""
AMPLE = 2  # times the nodes that the pods would fill if they could be divided freely
Crowding = dict[PendingGroup, dict[PendingGroup, float]]


class SpreadBlockedCapacity:
    """Free room on existing nodes that a spread or affinity closes to some pods until others are placed.

    It is counted while pods are assigned to domains, or one full zone would have nodes bought in every zone.
    """

    def __init__(self, cluster: Cluster, nodes: Sequence[NodeState], groups: Sequence[PendingGroup]) -> None:
        self._cluster = cluster
        self._taken: dict[PendingGroup, Counter[NodeState]] = defaultdict(Counter)
        self._by_domain: dict[PendingGroup, dict[tuple[str | None, ...], deque[NodeState]]] = {}
        groups = [group for group in groups if group.minds_domains]
        free_capacity = FreeCapacityIndex(nodes if groups else (), (r for group in groups for r in group.cls.requests))
        for group in groups:
            wide = group.constraints.wide_keys()
            domains = self._by_domain[group] = defaultdict(deque)
            for node in free_capacity.suiting(group.cls, group.constraints):
                domains[tuple(map(node.shape.labels.get, wide))].append(node)

    def take_one(self, group: PendingGroup, reach: ReachableDomains | None) -> bool:
        """Places one of the group's pods in this room, if the rules allow it now. Call it within a trial."""
        cluster, cls, constraints = self._cluster, group.cls, group.constraints
        for nodes in filter(None, self._by_domain.get(group, {}).values()):
            if neighbour_refusal(cluster.topology, cls, constraints, nodes[0].shape.labels, reach, per_host=False):
                continue
            while nodes:
                node = nodes[0]
                has_room = copies_with_room(cls.needs, node)
                if has_room and not inter_pod_refusal(cluster, group.pods[0], constraints, node, reach):
                    cluster.place(cls, node)
                    self._taken[group][node] += 1
                    return True
                nodes.popleft()
        return False

    def taken(self, group: PendingGroup) -> int:
        return self._taken[group].total()

    def quotas(self, group: PendingGroup) -> list[PodsDueOnNode]:
        return [PodsDueOnNode(node, count) for node, count in self._taken[group].items()]


@dataclass(eq=False)
class DomainBatch:
    """Pods of one pending group that may go to any of these offering groups, whose pools have the same weight."""

    group: PendingGroup
    offering_groups: list[OfferingGroup]
    count: int = 0

    @property
    def best(self) -> OfferingGroup:
        """The cheapest of its offering groups, which has the same domains and weight as the rest."""
        return self.offering_groups[0]


def assign_domains(
    options: LaunchOptions, groups: Sequence[PendingGroup], blocked: SpreadBlockedCapacity
) -> list[DomainBatch]:
    """Divides each group's pods among the domains. Those that the `blocked` capacity can take are in no batch."""
    asked = {query for group in groups for query in group.constraints.queries() if not query.per_host}
    batches: list[DomainBatch] = []
    choices: dict[PendingGroup, list[DomainBatch]] = {}
    for group in groups:
        domain_keys = _relevant_keys(group, asked)
        batches += (own := _batches_by_domain(options, group, domain_keys))
        if domain_keys:
            choices[group] = own
        elif own:
            own[0].count = len(group.pods)
    with options.cluster.trial():
        probes = {best: best.stand_in() for best in dict.fromkeys(b.best for own in choices.values() for b in own)}
        for probe in probes.values():
            options.cluster.add_probe(probe)
        # One class may have an affinity to another that comes later.
        followers = _followers(choices)
        while sum(_assign_pods(options, group, own, probes, followers, blocked) for group, own in choices.items()):
            pass
    return [batch for batch in batches if batch.count]


def _relevant_keys(group: PendingGroup, asked: set[DomainCountQuery]) -> list[str]:
    own = (query for query in group.constraints.queries() if not query.per_host)
    watching = (q for q, tally in group.cls.counted_by.items() if q in asked or (tally.repellers and not q.per_host))
    return list(dict.fromkeys(query.key for query in (*own, *watching)))


def _batches_by_domain(options: LaunchOptions, group: PendingGroup, domain_keys: Sequence[str]) -> list[DomainBatch]:
    """An empty batch for each domain in which a node can be had, by weight and then by price."""
    ranks: dict[OfferingGroup, tuple[int, bool, float]] = {}
    for offerings in options.advisable(group):
        if (rows := options.launchable(offerings, group.cls, group.volumes)).any():
            ranks[offerings] = -offerings.weight, offerings.last_resort, offerings.price[rows.argmax()]
    batches: dict[tuple[str | None, ...], DomainBatch] = {}
    for offerings in sorted(ranks, key=ranks.__getitem__):
        batch = batches.setdefault(tuple(map(offerings.labels.get, domain_keys)), DomainBatch(group, []))
        if not batch.offering_groups or ranks[batch.best][:2] == ranks[offerings][:2]:
            batch.offering_groups.append(offerings)
    return list(batches.values())


def _followers(choices: dict[PendingGroup, list[DomainBatch]]) -> Followers:
    followers: Followers = {}
    for group, batches in choices.items():
        for query in (query for terms in group.constraints.affinity for query in terms if not query.per_host):
            domains = {batch.best.labels[query.key] for batch in batches if query.key in batch.best.labels}
            followers.setdefault(query, []).append(domains)
    return followers


def _assign_pods(
    options: LaunchOptions,
    group: PendingGroup,
    batches: list[DomainBatch],
    probes: dict[OfferingGroup, NodeState],
    followers: Followers,
    blocked: SpreadBlockedCapacity,
) -> int:
    """Adds the group's pods to its batches for as long as the rules allow, and returns how many it added."""
    left = before = len(group.pods) - sum(batch.count for batch in batches) - blocked.taken(group)
    if not left:
        return 0
    cls, constraints, topology, reach = group.cls, group.constraints, options.cluster.topology, options.reach(group)
    spreads = [(s.query.key, topology.tallies[s.query].counts) for s in constraints.spreads if not s.query.per_host]
    one_by_one = bool(spreads) or any(not query.per_host for query in constraints.anti_affinity)
    awaited = [(q.key, t.counts, domains) for q, t in cls.counted_by.items() for domains in followers.get(q, ())]

    def preference(batch: DomainBatch) -> tuple[int, int, bool, int]:
        offerings = batch.best
        joined = sum([offerings.labels.get(key) in domains for key, _, domains in awaited])
        counted = sum([counts.get(offerings.labels.get(key, ""), 0) for key, counts in spreads])
        return -joined, -offerings.weight, offerings.last_resort, counted

    while left:
        if blocked.take_one(group, reach):
            left -= 1
            continue
        # Pods that others wait for go first to where those others can follow.
        awaited = [(key, counts, domains) for key, counts, domains in awaited if domains and domains.isdisjoint(counts)]
        for batch in sorted(batches, key=preference):
            probe = probes[batch.best]
            if not neighbour_refusal(topology, cls, constraints, probe.shape.labels, reach, per_host=False):
                count = 1 if one_by_one or awaited else left
                options.cluster.place(cls, probe, count)
                batch.count += count
                left -= count
                break
        else:
            break
    return before - left


class _Offer(NamedTuple):
    """The positions in an offering group that the packer may choose, and what each uses of the limits."""

    offerings: OfferingGroup
    positions: Ints
    draws: Floats


def pack_batches(
    options: LaunchOptions, batches: Sequence[DomainBatch], strict_min_values: bool, packer: Packer
) -> list[tuple[OfferingGroup, int, dict[PendingGroup, int], bool]]:
    """Packs the batches, using them up. Returns each node's offering group, position there, pods and `goes_first`."""
    crowding = _crowding(list(dict.fromkeys(batch.group for batch in batches)))
    classes = _alike(batches, crowding)
    offering_groups = dict.fromkeys(offerings for batch in batches for offerings in batch.offering_groups)
    offers = [_offer(options, offerings, batches, strict_min_values) for offerings in offering_groups]
    rows = [(offer.offerings, position) for offer in offers for position in offer.positions.tolist()]
    nodes = packer(_problem(options, classes, offers, crowding)) if rows else []
    return [(*rows[node.offering], _take(classes, node.pods.astype(np.int64)), node.goes_first) for node in nodes]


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
    members: dict[DomainCountQuery, list[PendingGroup]] = defaultdict(list)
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
