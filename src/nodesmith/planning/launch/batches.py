"""Decides in which domains, and from pools of which weight, each group's pods are to be packed.

Rules about zones and other wide domains are settled here, pod by pod, so that packing need only mind single hosts.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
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
    """Without them, one full zone would have nodes bought in every zone."""

    def __init__(self, cluster: Cluster, nodes: Sequence[NodeState], groups: Sequence[PendingGroup]) -> None:
        self._cluster = cluster
        self._taken: dict[PendingGroup, Counter[NodeState]] = defaultdict(Counter)
        self._by_domain: dict[PendingGroup, dict[tuple[str | None, ...], deque[NodeState]]] = {}
        groups = [group for group in groups if group.minds_domains]
        free_capacity = FreeCapacityIndex(nodes if groups else (), (r for group in groups for r in group.cls.requests))
        for group in groups:
            wide = [query.key for query in group.constraints.queries() if not query.per_host]
            domains = self._by_domain[group] = defaultdict(deque)
            for node in free_capacity.suiting(group.cls, group.constraints):
                domains[tuple(map(node.shape.labels.get, wide))].append(node)

    def take_one(self, group: PendingGroup, reach: ReachableDomains | None) -> bool:
        """Call it within a trial. Counts one of the pods in a hole, if the rules allow it now."""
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
"""For each backlog that wants the company of these pods, the domains in which it could get a node."""


@dataclass(eq=False)
class DomainBatch:
    """Pods of one backlog that may go to any of these sites, whose pools all have the same weight."""

    group: PendingGroup
    offering_groups: list[OfferingGroup]
    count: int = 0


def assign_domains(
    options: LaunchOptions, groups: Sequence[PendingGroup], holes: SpreadBlockedCapacity | None = None
) -> list[DomainBatch]:
    """Pods that `holes` can take are in no lot."""
    holes = holes or SpreadBlockedCapacity(options.cluster, (), ())
    asked = {query for group in groups for query in group.constraints.queries() if not query.per_host}
    lots: list[DomainBatch] = []
    choices: dict[PendingGroup, list[DomainBatch]] = {}
    for group in groups:
        if domain_keys := _keys_at_stake(group, asked):
            choices[group] = list(_lots_by_domain(options, group, domain_keys))
            lots += choices[group]
        else:
            lots += (
                DomainBatch(group, lot.offering_groups, len(group.pods)) for lot in _lots_by_domain(options, group, ())
            )
    with options.cluster.trial():
        probes = {
            offerings: offerings.stand_in()
            for offerings in dict.fromkeys(lot.offering_groups[0] for c in choices.values() for lot in c)
        }
        for probe in probes.values():
            options.cluster.add_probe(probe)
        # One class may be waiting for the company of another that comes later.
        followers = _followers(choices)
        while sum(_deal_out(options, group, own, probes, followers, holes) for group, own in choices.items()):
            pass
    return [lot for lot in lots if lot.count]


def _keys_at_stake(group: PendingGroup, asked: set[PodQuery]) -> list[str]:
    own = (query for query in group.constraints.queries() if not query.per_host)
    watching = (q for q, tally in group.cls.counted_by.items() if q in asked or (tally.repellers and not q.per_host))
    return list(dict.fromkeys(query.key for query in (*own, *watching)))


def _lots_by_domain(options: LaunchOptions, group: PendingGroup, domain_keys: Sequence[str]) -> Iterator[DomainBatch]:
    """An empty lot for each domain in which a node can be had, by weight and then by price."""
    offers: list[tuple[int, bool, float, int, OfferingGroup]] = []
    for offerings in options.advisable(group):
        rows = options.launchable(offerings, group.cls, group.volumes)
        if rows.any():
            offers.append(
                (-offerings.weight, offerings.last_resort, offerings.price[rows.argmax()], len(offers), offerings)
            )
    lots: dict[tuple[str | None, ...], DomainBatch] = {}
    for *_, offerings in sorted(offers):
        lot = lots.setdefault(tuple(offerings.labels.get(key) for key in domain_keys), DomainBatch(group, []))
        if not lot.offering_groups or (lot.offering_groups[0].weight, lot.offering_groups[0].last_resort) == (
            offerings.weight,
            offerings.last_resort,
        ):
            lot.offering_groups.append(offerings)
    return iter(lots.values())


def _followers(choices: dict[PendingGroup, list[DomainBatch]]) -> Followers:
    followers: Followers = {}
    for group, lots in choices.items():
        for query in (query for terms in group.constraints.affinity for query in terms if not query.per_host):
            domains = {
                offerings.labels[query.key]
                for lot in lots
                for offerings in lot.offering_groups[:1]
                if query.key in offerings.labels
            }
            followers.setdefault(query, []).append(domains)
    return followers


def _deal_out(
    options: LaunchOptions,
    group: PendingGroup,
    lots: list[DomainBatch],
    probes: dict[OfferingGroup, NodeState],
    followers: Followers,
    holes: SpreadBlockedCapacity,
) -> int:
    """Returns how many more pods were dealt."""
    left = before = len(group.pods) - sum(lot.count for lot in lots) - holes.taken(group)
    if not left:
        return 0
    cls, constraints, topology, reach = group.cls, group.constraints, options.cluster.topology, options.reach(group)
    spreads = [(s.query.key, topology.tallies[s.query].counts) for s in constraints.spreads if not s.query.per_host]
    one_by_one = bool(spreads) or any(not query.per_host for query in constraints.anti_affinity)

    awaited = [
        (q.key, tally.counts, domains) for q, tally in cls.counted_by.items() for domains in followers.get(q, ())
    ]

    def crowd(lot: DomainBatch) -> tuple[int, int, bool, int]:
        offerings = lot.offering_groups[0]
        joined = sum([offerings.labels.get(key) in domains for key, _, domains in awaited])
        counted = sum([counts.get(offerings.labels.get(key, ""), 0) for key, counts in spreads])
        return -joined, -offerings.weight, offerings.last_resort, counted

    while left:
        if holes.take_one(group, reach):
            left -= 1
            continue
        # Pods that others wait for go first to where those others can follow.
        awaited = [(key, counts, domains) for key, counts, domains in awaited if domains and domains.isdisjoint(counts)]
        for lot in sorted(lots, key=crowd):
            probe = probes[lot.offering_groups[0]]
            if not neighbour_refusal(topology, cls, constraints, probe.shape.labels, reach, per_host=False):
                count = 1 if one_by_one or awaited else left
                options.cluster.place(cls, probe, count)
                lot.count += count
                left -= count
                break
        else:
            break
    return before - left
