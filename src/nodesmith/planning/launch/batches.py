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
from nodesmith.scheduling.neighbour_rules import Reach, neighbour_refusal
from nodesmith.scheduling.node_rules import copies_with_room
from nodesmith.scheduling.rules import company_refusal


class BlockedCapacity:
    """Without them, one full zone would have nodes bought in every zone."""

    def __init__(self, cluster: Cluster, nodes: Sequence[NodeState], backlogs: Sequence[PendingGroup]) -> None:
        self._cluster = cluster
        self._taken: dict[PendingGroup, Counter[NodeState]] = defaultdict(Counter)
        self._by_domain: dict[PendingGroup, dict[tuple[str | None, ...], deque[NodeState]]] = {}
        backlogs = [backlog for backlog in backlogs if backlog.minds_domains]
        vacancies = FreeCapacityIndex(
            nodes if backlogs else (), (r for backlog in backlogs for r in backlog.cls.requests)
        )
        for backlog in backlogs:
            wide = [query.key for query in backlog.constraints.queries() if not query.per_host]
            domains = self._by_domain[backlog] = defaultdict(deque)
            for node in vacancies.suiting(backlog.cls, backlog.constraints):
                domains[tuple(map(node.shape.labels.get, wide))].append(node)

    def take_one(self, backlog: PendingGroup, reach: Reach | None) -> bool:
        """Call it within a trial. Counts one of the pods in a hole, if the rules allow it now."""
        cluster, cls, constraints = self._cluster, backlog.cls, backlog.constraints
        for nodes in filter(None, self._by_domain.get(backlog, {}).values()):
            if neighbour_refusal(cluster.topology, cls, constraints, nodes[0].shape.labels, reach, per_host=False):
                continue
            while nodes:
                node = nodes[0]
                has_room = copies_with_room(cls.needs, node)
                if has_room and not company_refusal(cluster, backlog.pods[0], constraints, node, reach):
                    cluster.place(cls, node)
                    self._taken[backlog][node] += 1
                    return True
                nodes.popleft()
        return False

    def taken(self, backlog: PendingGroup) -> int:
        return self._taken[backlog].total()

    def quotas(self, backlog: PendingGroup) -> list[NodeQuota]:
        return [NodeQuota(node, count) for node, count in self._taken[backlog].items()]


Followers = dict[PodQuery, list[set[str]]]
"""For each backlog that wants the company of these pods, the domains in which it could get a node."""


@dataclass(eq=False)
class DomainBatch:
    """Pods of one backlog that may go to any of these sites, whose pools all have the same weight."""

    backlog: PendingGroup
    sites: list[OfferingGroup]
    count: int = 0


def assign_domains(
    store: LaunchOptions, backlogs: Sequence[PendingGroup], holes: BlockedCapacity | None = None
) -> list[DomainBatch]:
    """Pods that `holes` can take are in no lot."""
    holes = holes or BlockedCapacity(store.cluster, (), ())
    asked = {query for backlog in backlogs for query in backlog.constraints.queries() if not query.per_host}
    lots: list[DomainBatch] = []
    choices: dict[PendingGroup, list[DomainBatch]] = {}
    for backlog in backlogs:
        if domain_keys := _keys_at_stake(backlog, asked):
            choices[backlog] = list(_lots_by_domain(store, backlog, domain_keys))
            lots += choices[backlog]
        else:
            lots += (DomainBatch(backlog, lot.sites, len(backlog.pods)) for lot in _lots_by_domain(store, backlog, ()))
    with store.cluster.trial():
        probes = {site: site.stand_in() for site in dict.fromkeys(lot.sites[0] for c in choices.values() for lot in c)}
        for probe in probes.values():
            store.cluster.add_probe(probe)
        # One class may be waiting for the company of another that comes later.
        followers = _followers(choices)
        while sum(_deal_out(store, backlog, own, probes, followers, holes) for backlog, own in choices.items()):
            pass
    return [lot for lot in lots if lot.count]


def _keys_at_stake(backlog: PendingGroup, asked: set[PodQuery]) -> list[str]:
    own = (query for query in backlog.constraints.queries() if not query.per_host)
    watching = (q for q, tally in backlog.cls.counted_by.items() if q in asked or (tally.repellers and not q.per_host))
    return list(dict.fromkeys(query.key for query in (*own, *watching)))


def _lots_by_domain(store: LaunchOptions, backlog: PendingGroup, domain_keys: Sequence[str]) -> Iterator[DomainBatch]:
    """An empty lot for each domain in which a node can be had, by weight and then by price."""
    offers: list[tuple[int, bool, float, int, OfferingGroup]] = []
    for site in store.advisable(backlog):
        rows = store.within_reach(site, backlog.cls, backlog.volumes)
        if rows.any():
            offers.append((-site.weight, site.last_resort, site.price[rows.argmax()], len(offers), site))
    lots: dict[tuple[str | None, ...], DomainBatch] = {}
    for *_, site in sorted(offers):
        lot = lots.setdefault(tuple(site.labels.get(key) for key in domain_keys), DomainBatch(backlog, []))
        if not lot.sites or (lot.sites[0].weight, lot.sites[0].last_resort) == (site.weight, site.last_resort):
            lot.sites.append(site)
    return iter(lots.values())


def _followers(choices: dict[PendingGroup, list[DomainBatch]]) -> Followers:
    followers: Followers = {}
    for backlog, lots in choices.items():
        for query in (query for group in backlog.constraints.affinity for query in group if not query.per_host):
            domains = {site.labels[query.key] for lot in lots for site in lot.sites[:1] if query.key in site.labels}
            followers.setdefault(query, []).append(domains)
    return followers


def _deal_out(
    store: LaunchOptions,
    backlog: PendingGroup,
    lots: list[DomainBatch],
    probes: dict[OfferingGroup, NodeState],
    followers: Followers,
    holes: BlockedCapacity,
) -> int:
    """Returns how many more pods were dealt."""
    left = before = len(backlog.pods) - sum(lot.count for lot in lots) - holes.taken(backlog)
    if not left:
        return 0
    cls, constraints, topology, reach = backlog.cls, backlog.constraints, store.cluster.topology, store.reach(backlog)
    spreads = [(s.query.key, topology.tallies[s.query].counts) for s in constraints.spreads if not s.query.per_host]
    one_by_one = bool(spreads) or any(not query.per_host for query in constraints.anti_affinity)

    awaited = [
        (q.key, tally.counts, domains) for q, tally in cls.counted_by.items() for domains in followers.get(q, ())
    ]

    def crowd(lot: DomainBatch) -> tuple[int, int, bool, int]:
        site = lot.sites[0]
        joined = sum([site.labels.get(key) in domains for key, _, domains in awaited])
        counted = sum([counts.get(site.labels.get(key, ""), 0) for key, counts in spreads])
        return -joined, -site.weight, site.last_resort, counted

    while left:
        if holes.take_one(backlog, reach):
            left -= 1
            continue
        # Pods that others wait for go first to where those others can follow.
        awaited = [(key, counts, domains) for key, counts, domains in awaited if domains and domains.isdisjoint(counts)]
        for lot in sorted(lots, key=crowd):
            probe = probes[lot.sites[0]]
            if not neighbour_refusal(topology, cls, constraints, probe.shape.labels, reach, per_host=False):
                count = 1 if one_by_one or awaited else left
                store.cluster.place(cls, probe, count)
                lot.count += count
                left -= count
                break
        else:
            break
    return before - left
