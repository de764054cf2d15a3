"""Placing pods on new nodes one at a time, where the packer cannot express their rules or has left them over."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.drafts import NodeDraft, NodeDrafts
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.placement.host_groups import hosts_sought, may_start_anywhere
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.planning.placement.placer import Placer
from nodesmith.scheduling.rules import ReachableDomains, inter_pod_refusal

LONGEST_AFFINITY_CHAIN = 3  # bounds the recursion where pods have an affinity to each other


class _Step(NamedTuple):
    """One way to place a pod: by growing a draft or, without one, by opening a new one."""

    offerings: OfferingGroup
    position: int
    extra_cost: float
    draft: NodeDraft | None

    def order(self) -> tuple[int, bool, bool, float]:
        blocks_a_spread, last_resort = self.offerings.drawbacks
        return -self.offerings.weight, blocks_a_spread, last_resort and self.extra_cost > 0, self.extra_cost


class IncrementalPlacer:
    """Places pods one at a time, each by the cheapest step that grows a draft or opens one."""

    def __init__(self, placer: Placer, options: LaunchOptions, drafts: NodeDrafts) -> None:
        self._placer, self._options, self._drafts = placer, options, drafts

    def place_all(self, groups: Sequence[PendingGroup]) -> None:
        progress = True
        while progress:
            progress = False
            for group in groups:
                while group.pods and self._place(group):
                    progress = True

    def place_with_hosts(self, groups: Sequence[PendingGroup]) -> None:
        """Places the pods that must share a node with others, and brings those others along one by one.

        Packed by themselves, the others would leave no room beside them.
        """
        everywhere = self._options.offering_groups
        for group in waiting(groups):
            if hosts_sought(self._options.cluster, group.constraints):
                while group.pods and self._place_beside(group, groups, everywhere, LONGEST_AFFINITY_CHAIN):
                    pass

    def _place_beside(
        self, group: PendingGroup, groups: Sequence[PendingGroup], among: Collection[OfferingGroup], depth: int
    ) -> bool:
        options = self._options
        is_first = may_start_anywhere(group) or (
            depth < LONGEST_AFFINITY_CHAIN and not hosts_sought(options.cluster, group.constraints)
        )
        if self._place(group, among, fresh=is_first):
            return True
        shared = [offerings for offerings in options.suitable(group.cls, group.constraints) if offerings in among]
        for query in hosts_sought(options.cluster, group.constraints) if depth else ():
            for host in (other for other in waiting(groups) if other is not group and query in other.cls.counted_by):
                if self._place_beside(host, groups, shared, depth - 1) and self._place(group, among):
                    return True
        return False

    def _place(self, group: PendingGroup, among: Collection[OfferingGroup] | None = None, fresh: bool = False) -> bool:
        """Takes the cheapest step that the rules allow, in the weightiest pool. `fresh` insists on a new node."""
        options, drafts = self._options, self._drafts
        suitable = [s for s in options.suitable(group.cls, group.constraints) if among is None or s in among]
        steps = [*(() if fresh else self._growths(group, set(suitable))), *self._openings(group, suitable)]
        for step in sorted(steps, key=_Step.order):
            draft = step.draft or drafts.open(step.offerings, step.position)
            if step.draft or self._accepts(group, draft.node, options.reach(group)):
                drafts.resize(draft, step.position)
                draft.asked_for.setdefault(group.cls, group.constraints)
                self._placer.assume(group, draft.node)
                drafts.reserve_for_min_values(draft)
                return True
            drafts.discard(draft)
        return False

    def _growths(self, group: PendingGroup, among: Collection[OfferingGroup]) -> Iterator[_Step]:
        need, reach = self._options.need(group.cls, group.volumes), self._options.reach(group)
        for draft in self._drafts:
            if draft.offerings in among and self._accepts(group, draft.node, reach):
                rows = self._options.fitting(draft.offerings, draft.load + need, self._drafts.draw(draft))
                if rows.any() and self._varied(group, draft.offerings, draft):
                    position = int(rows.argmax())
                    yield _Step(draft.offerings, position, draft.offerings.price[position] - draft.price, draft)

    def _openings(self, group: PendingGroup, among: Sequence[OfferingGroup]) -> Iterator[_Step]:
        for offerings in among:
            rows = self._options.launchable(offerings, group.cls, group.volumes)
            if rows.any() and self._varied(group, offerings):
                yield _Step(offerings, int(rows.argmax()), offerings.price[rows.argmax()], None)

    def _varied(self, group: PendingGroup, offerings: OfferingGroup, draft: NodeDraft | None = None) -> bool:
        """Whether a claim with one more such pod would still meet minValues."""
        if not self._drafts.must_keep_variety(offerings):
            return True
        options, need = self._options, self._options.need(group.cls, group.volumes)
        asked_for = {group.cls: group.constraints} | (draft.asked_for if draft else {})
        load, refund = (draft.load + need, self._drafts.draw(draft)) if draft else (need, 0)
        return not options.shortfall(options.alternatives(offerings, asked_for), load, refund)

    def _accepts(self, group: PendingGroup, node: NodeState, reach: ReachableDomains | None) -> bool:
        return not inter_pod_refusal(self._options.cluster, group.pods[0], group.constraints, node, reach)
