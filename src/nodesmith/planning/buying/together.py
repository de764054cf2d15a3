"""Buys nodes for groups of pods that must share a host.

kube-scheduler sends a group's first pod to the emptiest node, and takes no account of those that must follow. So
groups get one node between them if they can, or else nodes of one size, each of which holds any of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nodesmith.api.quantity import EPHEMERAL_STORAGE
from nodesmith.cluster.market import Floats
from nodesmith.planning.backlog import Backlog, waiting
from nodesmith.planning.buying.drafts import Draft, Drafts
from nodesmith.planning.buying.sites import ALWAYS_MEASURED, Site
from nodesmith.planning.buying.storefront import Storefront
from nodesmith.planning.host_groups import Members, host_groups, requests_of
from nodesmith.planning.seating import Seating, Standard


class _Offer(NamedTuple):
    site: Site
    position: int
    nodes: int
    load: Floats
    """What each of the nodes has room for."""

    def demerits(self) -> tuple[float, ...]:
        price = round(self.nodes * self.site.price[self.position], 9)
        return -self.site.weight, self.site.blocks_a_spread, self.nodes > 1, price, self.nodes


class Together:
    def __init__(
        self, seating: Seating, store: Storefront, drafts: Drafts, standard: Standard, strict_min_values: bool
    ) -> None:
        self._seating, self._store, self._drafts = seating, store, drafts
        self._standard, self._strict = standard, strict_min_values

    def place(self, backlogs: Sequence[Backlog]) -> None:
        """A group that no one node can hold is left as it is."""
        alike: dict[tuple[tuple[Site, ...], frozenset[str]], list[Members]] = defaultdict(list)
        for members in (group.whole() for group in host_groups(self._store.cluster, backlogs)):
            if sites := self._sites_for(members):
                alike[tuple(site for site in sites if site.weight == sites[0].weight), _devices(members)].append(
                    members
                )
        for (shared, devices), groups in alike.items():
            if len(alike) == 1 and self._place_with_the_rest(backlogs, devices):
                return
            for members in self._place_evenly(groups, shared):
                self._place_alone(members, self._sites_for(members))

    def _place_with_the_rest(self, backlogs: Sequence[Backlog], devices: frozenset[str]) -> bool:
        """Other pods take the groups' room on whichever node is emptiest, unless there is only one."""
        everything = {backlog: len(backlog.pods) for backlog in waiting(backlogs)}
        if _devices(everything) != devices or not (sites := self._sites_for(everything)):
            return False
        weight = max(site.weight for backlog in everything for site in self._sites_for({backlog: 1}) or sites)
        return self._place_alone(everything, [site for site in sites if site.weight == weight])

    def _place_evenly(self, groups: list[Members], sites: Sequence[Site]) -> list[Members]:
        """Returns the groups that are left."""
        if (offer := next(self._offers(groups, sites), None)) is None:
            return groups
        drafts = [self._drafts.open(offer.site, offer.position) for _ in range(offer.nodes)]
        by_size = sorted(groups, key=lambda members: (-self._load(members)).tolist())
        left = [members for i, members in enumerate(by_size) if not self._seat(members, drafts[i % offer.nodes])]
        for draft in drafts:
            self._finish(draft, offer.load if offer.nodes > 1 else None)
        return [members for members in groups if members in left]

    def _place_alone(self, members: Members, sites: Sequence[Site]) -> bool:
        for offer in self._offers([members], sites):
            draft = self._drafts.open(offer.site, offer.position)
            seated = self._seat(members, draft)
            self._finish(draft, None)
            if seated:
                return True
        return False

    def _seat(self, members: Members, draft: Draft) -> bool:
        if seated := self._seating.together(members, draft.node, self._standard):
            draft.note({backlog.cls: backlog.constraints for backlog in members})
        return seated

    def _finish(self, draft: Draft, least_load: Floats | None) -> None:
        if draft.node not in self._seating.guests:
            self._drafts.discard(draft)
            return
        draft.least_load = least_load
        self._drafts.shrink(draft)
        if self._strict:
            self._drafts.reserve_for_min_values(draft)

    def _offers(self, groups: Sequence[Members], sites: Sequence[Site]) -> Iterator[_Offer]:
        """The best first."""
        store, offers = self._store, []
        largest = np.sort([self._load(members) for members in groups], axis=0)[::-1].cumsum(axis=0)
        promises = {backlog.cls: backlog.constraints for members in groups for backlog in members}
        for site in sites:
            alternatives = store.alternatives(site, promises) if self._strict and site.shelf.min_values else None
            for each in sorted({-(-len(groups) // nodes) for nodes in range(1, len(groups) + 1)}):
                nodes, load = -(-len(groups) // each), largest[each - 1]
                rows = site.holding(load) & site.available
                rows &= (nodes * store.limits.draw(site) <= store.limits.left).all(axis=1)
                if rows.any() and not (alternatives and store.shortfall(alternatives, load)):
                    offers.append(_Offer(site, int(rows.argmax()), nodes, load))
        return iter(sorted(offers, key=_Offer.demerits))

    def _sites_for(self, members: Members) -> list[Site]:
        """Where one node could be had for them all, from the weightiest pool down."""
        store, load = self._store, self._load(members)
        suited = Counter(site for backlog in members for site in store.suitable(backlog.cls, backlog.constraints))
        sites = (site for site in store.sites if suited[site] == len(members))
        return [site for site in sites if (site.holding(load) & site.available & store.limits.affordable(site)).any()]

    def _load(self, members: Members) -> Floats:
        needs = [count * self._store.need(backlog.cls, backlog.own_volumes()) for backlog, count in members.items()]
        return np.asarray(np.sum(needs, axis=0))


def _devices(members: Members) -> frozenset[str]:
    """Nodes that have these are too dear to enlarge for pods that want none."""
    return frozenset(requests_of(members).keys() - {*ALWAYS_MEASURED, EPHEMERAL_STORAGE})
