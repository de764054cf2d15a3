"""Places pods one at a time, by growing a draft or opening one. For what the packer cannot express or left over."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.drafts import NodeDraft, NodeDrafts
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.placement.host_groups import may_start_anywhere
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.planning.placement.placer import Placer
from nodesmith.scheduling.neighbour_rules import Reach
from nodesmith.scheduling.rules import company_refusal

DEEPEST_CHAIN = 3


class _Step(NamedTuple):
    site: OfferingGroup
    position: int
    extra_cost: float
    draft: NodeDraft | None

    def order(self) -> tuple[int, bool, bool, float]:
        site = self.site
        return -site.weight, site.blocks_a_spread, site.last_resort and self.extra_cost > 0, self.extra_cost


class IncrementalPlacer:
    def __init__(self, seating: Placer, store: LaunchOptions, drafts: NodeDrafts, strict_min_values: bool) -> None:
        self._seating, self._store, self._drafts, self._strict = seating, store, drafts, strict_min_values

    def place_all(self, backlogs: Sequence[PendingGroup]) -> None:
        progress = True
        while progress:
            progress = False
            for backlog in backlogs:
                while backlog.pods and self._place(backlog):
                    progress = True

    def place_with_hosts(self, backlogs: Sequence[PendingGroup]) -> None:
        """Pods that must share a node with others go first, and bring those others along one by one.

        Packed by themselves, the others would leave no room beside them.
        """
        for backlog in waiting(backlogs):
            if self._store.hosts_sought(backlog.constraints):
                while backlog.pods and self._place_beside(backlog, backlogs, self._store.sites, DEEPEST_CHAIN):
                    pass

    def _place_beside(
        self, backlog: PendingGroup, backlogs: Sequence[PendingGroup], sites: Collection[OfferingGroup], depth: int
    ) -> bool:
        store = self._store
        is_first = may_start_anywhere(backlog) or (
            depth < DEEPEST_CHAIN and not store.hosts_sought(backlog.constraints)
        )
        if self._place(backlog, sites, fresh=is_first):
            return True
        shared = [site for site in store.suitable(backlog.cls, backlog.constraints) if site in sites]
        for query in store.hosts_sought(backlog.constraints) if depth else ():
            for host in (
                other for other in waiting(backlogs) if other is not backlog and query in other.cls.counted_by
            ):
                if self._place_beside(host, backlogs, shared, depth - 1) and self._place(backlog, sites):
                    return True
        return False

    def _place(
        self, backlog: PendingGroup, sites: Collection[OfferingGroup] | None = None, fresh: bool = False
    ) -> bool:
        """Takes the cheapest step that the rules allow, in the weightiest pool. `fresh` insists on a new node."""
        store, drafts = self._store, self._drafts
        suitable = [s for s in store.suitable(backlog.cls, backlog.constraints) if sites is None or s in sites]
        steps = [*(() if fresh else self._growths(backlog, set(suitable))), *self._openings(backlog, suitable)]
        for step in sorted(steps, key=_Step.order):
            draft = step.draft or drafts.open(step.site, step.position)
            if step.draft or self._accepts(backlog, draft.node, store.reach(backlog)):
                drafts.resize(draft, step.position)
                draft.promises.setdefault(backlog.cls, backlog.constraints)
                self._seating.seat(backlog, draft.node)
                if self._strict:
                    drafts.reserve_for_min_values(draft)
                return True
            drafts.discard(draft)
        return False

    def _growths(self, backlog: PendingGroup, sites: Collection[OfferingGroup]) -> Iterator[_Step]:
        need, reach = self._store.need(backlog.cls, backlog.volumes), self._store.reach(backlog)
        for draft in self._drafts:
            if draft.site in sites and self._accepts(backlog, draft.node, reach):
                rows = self._drafts.could_become(draft, draft.site, draft.load + need)
                if rows.any() and self._varied(backlog, draft.site, draft):
                    position = int(rows.argmax())
                    yield _Step(draft.site, position, draft.site.price[position] - draft.price, draft)

    def _openings(self, backlog: PendingGroup, sites: Sequence[OfferingGroup]) -> Iterator[_Step]:
        for site in sites:
            rows = self._store.within_reach(site, backlog.cls, backlog.volumes)
            if rows.any() and self._varied(backlog, site):
                yield _Step(site, int(rows.argmax()), site.price[rows.argmax()], None)

    def _varied(self, backlog: PendingGroup, site: OfferingGroup, draft: NodeDraft | None = None) -> bool:
        """Whether a claim with one more such pod would still meet minValues."""
        if not (self._strict and site.shelf.min_values):
            return True
        store, need = self._store, self._store.need(backlog.cls, backlog.volumes)
        sites = store.alternatives(site, {backlog.cls: backlog.constraints} | (draft.promises if draft else {}))
        if draft is None:
            return not store.shortfall(sites, need)
        return not store.shortfall(sites, draft.load + need, self._drafts.draw(draft))

    def _accepts(self, backlog: PendingGroup, node: NodeState, reach: Reach | None) -> bool:
        return not company_refusal(self._store.cluster, backlog.pods[0], backlog.constraints, node, reach)
