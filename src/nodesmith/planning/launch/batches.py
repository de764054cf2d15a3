"""Decides in which domains, and from pools of which weight, each group's pods are to be packed.

Rules about zones and other wide domains are settled here, pod by pod, so that packing need only mind single hosts.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import PodQuery
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.pending import PendingGroup
from nodesmith.planning.placement.placer import NodeQuota
from nodesmith.scheduling.rules import ReachableDomains, copies_with_room, inter_pod_refusal, neighbour_refusal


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

    def quotas(self, group: PendingGroup) -> list[NodeQuota]:
        return [NodeQuota(node, count) for node, count in self._taken[group].items()]


Followers = dict[PodQuery, list[set[str]]]
"""For each group that has an affinity to these pods, the domains in which it could get a node."""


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


def _relevant_keys(group: PendingGroup, asked: set[PodQuery]) -> list[str]:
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

    awaited = [
        (q.key, tally.counts, domains) for q, tally in cls.counted_by.items() for domains in followers.get(q, ())
    ]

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
