"""Decides in which domains, and from pools of which weight, each backlog's pods are to be packed.

Rules about zones and other wide domains are settled here, pod by pod, so that packing need only mind single hosts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nodesmith.cluster.needs import Query
from nodesmith.cluster.state import NodeState
from nodesmith.planning.backlog import Backlog
from nodesmith.planning.buying.holes import Holes
from nodesmith.planning.buying.sites import Site
from nodesmith.planning.buying.storefront import Storefront
from nodesmith.scheduling.neighbour_rules import neighbour_refusal

Followers = dict[Query, list[set[str]]]
"""For each backlog that wants the company of these pods, the domains in which it could get a node."""


@dataclass(eq=False)
class Lot:
    """Pods of one backlog that may go to any of these sites, whose pools all have the same weight."""

    backlog: Backlog
    sites: list[Site]
    count: int = 0


def deal(store: Storefront, backlogs: Sequence[Backlog], holes: Holes | None = None) -> list[Lot]:
    """Pods that `holes` can take are in no lot."""
    holes = holes or Holes(store.cluster, (), ())
    asked = {query for backlog in backlogs for query in backlog.constraints.queries() if not query.per_host}
    lots: list[Lot] = []
    choices: dict[Backlog, list[Lot]] = {}
    for backlog in backlogs:
        if domain_keys := _keys_at_stake(backlog, asked):
            choices[backlog] = list(_lots_by_domain(store, backlog, domain_keys))
            lots += choices[backlog]
        else:
            lots += (Lot(backlog, lot.sites, len(backlog.pods)) for lot in _lots_by_domain(store, backlog, ()))
    with store.cluster.trial():
        probes = {site: site.stand_in() for site in dict.fromkeys(lot.sites[0] for c in choices.values() for lot in c)}
        for probe in probes.values():
            store.cluster.add_probe(probe)
        # One class may be waiting for the company of another that comes later.
        followers = _followers(choices)
        while sum(_deal_out(store, backlog, own, probes, followers, holes) for backlog, own in choices.items()):
            pass
    return [lot for lot in lots if lot.count]


def _keys_at_stake(backlog: Backlog, asked: set[Query]) -> list[str]:
    own = (query for query in backlog.constraints.queries() if not query.per_host)
    watching = (q for q, tally in backlog.cls.counted_by.items() if q in asked or (tally.repellers and not q.per_host))
    return list(dict.fromkeys(query.key for query in (*own, *watching)))


def _lots_by_domain(store: Storefront, backlog: Backlog, domain_keys: Sequence[str]) -> Iterator[Lot]:
    """An empty lot for each domain in which a node can be had, by weight and then by price."""
    offers: list[tuple[int, bool, float, int, Site]] = []
    for site in store.advisable(backlog):
        rows = store.within_reach(site, backlog.cls, backlog.volumes)
        if rows.any():
            offers.append((-site.weight, site.last_resort, site.price[rows.argmax()], len(offers), site))
    lots: dict[tuple[str | None, ...], Lot] = {}
    for *_, site in sorted(offers):
        lot = lots.setdefault(tuple(site.labels.get(key) for key in domain_keys), Lot(backlog, []))
        if not lot.sites or (lot.sites[0].weight, lot.sites[0].last_resort) == (site.weight, site.last_resort):
            lot.sites.append(site)
    return iter(lots.values())


def _followers(choices: dict[Backlog, list[Lot]]) -> Followers:
    followers: Followers = {}
    for backlog, lots in choices.items():
        for query in (query for group in backlog.constraints.affinity for query in group if not query.per_host):
            domains = {site.labels[query.key] for lot in lots for site in lot.sites[:1] if query.key in site.labels}
            followers.setdefault(query, []).append(domains)
    return followers


def _deal_out(
    store: Storefront,
    backlog: Backlog,
    lots: list[Lot],
    probes: dict[Site, NodeState],
    followers: Followers,
    holes: Holes,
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

    def crowd(lot: Lot) -> tuple[int, int, bool, int]:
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
