"""Finds the cheapest new nodes for pending pods. The scheduling rules check what the packer proposes."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nodesmith.cluster.needs import Constraints, DomainCountQuery
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.batches import SpreadBlockedCapacity, assign_domains, pack_batches
from nodesmith.planning.launch.host_groups import HostGroupPlanner, SchedulerReplay
from nodesmith.planning.launch.launches import ANY_PRICE, FallbackLimits, Launch, NodeDraft, NodeDrafts, launch_of
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.launch.spare_room import SpareRoomBuyer
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer
from nodesmith.planning.placement.pending import PendingGroup, give_back, waiting
from nodesmith.planning.placement.placer import Members, Placer, PodsDueOnNode, hosts_sought, may_start_anywhere
from nodesmith.planning.policy import Policy
from nodesmith.scheduling.rules import ReachableDomains, inter_pod_refusal

PACKING_ROUNDS = 6  # each packs what the rules refused in the last; the rest is placed pod by pod
MOST_PODS_TO_REPLAY = 2_000  # a replay goes pod by pod, and is repeated
LONGEST_AFFINITY_CHAIN = 3  # bounds the recursion where pods have an affinity to each other


class LaunchPlanner:
    """Plans the cheapest new nodes for some pending groups. Use it within a trial."""

    def __init__(
        self,
        placer: Placer,
        options: LaunchOptions,
        groups: Sequence[PendingGroup],
        policy: Policy,
        packer: Packer = pack,
        *,
        replays_scheduler: bool = False,
        spare_room: bool = False,
    ) -> None:
        self._spare_room = SpareRoomBuyer(options) if spare_room else None
        self._replays_scheduler = replays_scheduler  # for pods that share a host; a move has its own proof instead
        self._placer, self._groups, self._packer = placer, groups, packer
        self.options, self.drafts = options, NodeDrafts(options, policy.strict_min_values)
        self._incremental = IncrementalPlacer(placer, options, self.drafts)
        self._host_groups = HostGroupPlanner(placer, options, self.drafts, self._rules_for)
        self._starting: Sequence[NodeState] = ()
        self._reach: dict[PendingGroup, ReachableDomains | None] = {}

    def buy(self, starting: Sequence[NodeState], fallbacks: FallbackLimits = ANY_PRICE) -> dict[NodeState, Launch]:
        """Returns the launches, and leaves in their groups the pods that can have no node.

        `starting` are the nodes whose free room is used first, such as those on their way.
        """
        self._starting = starting
        self._place_by_priority(waiting(self._groups))
        if self._spare_room:
            self._spare_room.enlarge(self.drafts)
        return self._launches(fallbacks)

    def _place_by_priority(self, groups: Sequence[PendingGroup]) -> None:
        """Places all at once, which is cheapest, unless lower priorities then use a limit that higher ones need."""
        priorities = _priorities(groups) if self.options.limits.left.size else {}
        if len(set(priorities.values())) < 2:
            self._place(groups)
            return
        restore = self.drafts.saved()
        with self._placer.attempt(groups) as attempt:
            self._place(groups)
            least = _passed_over(self.options, self._placer, self.drafts, priorities)
            attempt.kept = least is None
        if least is not None:
            restore()
            self._place_by_priority([group for group in groups if priorities[group] >= least])
            self._place_by_priority([group for group in groups if priorities[group] < least])

    def _place(self, groups: Sequence[PendingGroup]) -> None:
        while groups := waiting(groups):
            self._use_free_room(groups, whole_groups=True)
            if (host_groups := self._host_groups.find(groups)) and self._replays_scheduler:
                self._place_with_groups(host_groups, groups)
            else:
                self._host_groups.place_each(host_groups)
                self._place_the_rest(groups)
            if not [group for group in waiting(groups) if group.relax()]:
                break

    def _place_with_groups(self, host_groups: Sequence[Members], groups: Sequence[PendingGroup]) -> None:
        """Gives host groups nodes of their own, unless the other pods would take their room and sharing cures that."""
        others = Counter({group: len(group.pods) for group in groups})
        for members in host_groups:
            others.subtract(members)
        if 0 < (others := +others).total() <= MOST_PODS_TO_REPLAY:
            replay, most_left = SchedulerReplay(self.options, host_groups, others), math.inf
            for joining in (Counter[PendingGroup](), others):
                restore, reach = self.drafts.saved(), self._reach
                with self._placer.attempt(groups) as attempt:
                    self._host_groups.place(host_groups, joining)
                    self._place_the_rest(groups)
                    fleet = [(draft.offerings, draft.position) for draft in self.drafts]
                    most_left = min(most_left, left := sum(len(group.pods) for group in groups))
                    attempt.kept = left == most_left and bool(fleet and replay.outcome(fleet))
                if attempt.kept:
                    return
                restore()
                self._reach = reach
        self._host_groups.place(host_groups, {})
        self._place_the_rest(groups)

    def _place_the_rest(self, groups: Sequence[PendingGroup]) -> None:
        self._incremental.place_with_hosts(groups)
        for number in range(PACKING_ROUNDS):
            self._use_free_room(groups)
            if not self._pack(groups, specialised_first=not number):
                break
        self._incremental.place_all(groups)

    def _launches(self, fallbacks: FallbackLimits) -> dict[NodeState, Launch]:
        launches, limits, assumed_pods = {}, self.options.limits, self._placer.assumed_pods
        for_fallbacks = np.zeros_like(limits.left)
        drafts = list(self.drafts)
        total = sum(draft.price for draft in drafts)
        for draft in drafts:
            before = limits.left.copy()
            own = fallbacks.share(draft.price, total, len(drafts))
            launch = launch_of(self.options, self.drafts, draft, assumed_pods[draft.node], own)
            if launch.min_values_relaxed and self.drafts.strict_min_values:
                limits.left = before
                self.drafts.discard(draft)
                give_back(assumed_pods.pop(draft.node), self._groups)
            else:
                launches[draft.node] = launch
                for_fallbacks += before - limits.left
        limits.left += for_fallbacks  # that share kept no pod waiting, so no reason may blame it
        return launches

    def _rules_for(self, group: PendingGroup) -> tuple[Constraints, ReachableDomains | None]:
        return group.constraints, self._reach[group]

    def _use_free_room(self, groups: Sequence[PendingGroup], *, whole_groups: bool = False) -> None:
        groups = waiting(groups)
        self._reach = {group: self.options.reach(group) for group in groups}
        self._placer.place_on(groups, self._open_nodes(), self._rules_for, whole_groups=whole_groups)
        self._note_constraints(groups)

    def _open_nodes(self) -> list[NodeState]:
        # Filling a draft to the brim could leave it too few types for minValues. IncrementalPlacer checks that.
        drafts = (d for d in self.drafts if not self.drafts.must_keep_variety(d.offerings))
        return [*self._starting, *(draft.node for draft in drafts)]

    def _pack(self, groups: Sequence[PendingGroup], specialised_first: bool) -> bool:
        """Packs one round, and returns whether another may give more pods a place."""
        options = self.options
        groups = [g for g in waiting(groups) if not hosts_sought(options.cluster, g.constraints)]
        if not groups:
            return False
        blocked = SpreadBlockedCapacity(options.cluster, self._open_nodes(), groups)
        batches = sorted(assign_domains(options, groups, blocked), key=lambda batch: -batch.best.weight)
        # Specialised nodes are bought first, so that in the next round the other pods use their free room.
        first = {batch.best.weight for batch in batches if specialised_first and batch.best.last_resort}
        batches = [batch for batch in batches if batch.best.last_resort or batch.best.weight not in first]
        quotas = {group: blocked.quotas(group) for group in groups}
        opened, strict = [], self.drafts.strict_min_values
        for _, tier in itertools.groupby(batches, key=lambda batch: batch.best.weight):
            own, packer = list(tier), self._packer
            if self._spare_room:
                packer = self._spare_room.preferring_fewer_nodes(packer, (batch.best.template.pool for batch in own))
            for offerings, position, load, goes_first in pack_batches(options, own, strict, packer):
                opened.append(self.drafts.open(offerings, position))
                opened[-1].goes_first = goes_first
                for group, count in load.items():
                    quotas[group].append(PodsDueOnNode(opened[-1].node, count))
        self._placer.fill_quotas(quotas, self._rules_for)
        for draft in opened:
            if draft.node in self._placer.assumed_pods:
                self.drafts.shrink(draft)
            else:
                self.drafts.discard(draft)
        self._note_constraints(groups)
        kept = [draft for draft in opened if draft.node in self._placer.assumed_pods]
        for draft in kept:
            self.drafts.reserve_for_min_values(draft)
        return bool(kept or first)

    def _note_constraints(self, groups: Sequence[PendingGroup]) -> None:
        asked = {group.cls: group.constraints for group in groups}
        for draft in self.drafts:
            draft.note(asked)


def _priorities(groups: Sequence[PendingGroup]) -> dict[PendingGroup, int]:
    """Each group's priority, raised to that of any group that has a required affinity to it."""
    priorities = {group: group.priority for group in groups}
    while True:
        needed: dict[DomainCountQuery, int] = {}
        for group, priority in priorities.items():
            for query in (query for terms in group.cls.needs.required.affinity for query in terms):
                needed[query] = max(priority, needed.get(query, priority))
        raised = {g: max([own, *(needed.get(q, own) for q in g.cls.counted_by)]) for g, own in priorities.items()}
        if raised == priorities:
            return priorities
        priorities = raised


def _passed_over(
    options: LaunchOptions, placer: Placer, drafts: NodeDrafts, priorities: Mapping[PendingGroup, int]
) -> int | None:
    """The highest priority of the pods that still wait, where less important ones use a limit that they need."""
    counted_as = {(group.cls, group.priority): priority for group, priority in priorities.items()}
    lowest = np.full(len(options.limits.left), np.inf)
    for draft in drafts if waiting(priorities) else ():
        own = (counted_as.get((s.cls, s.pod.spec.priority), np.inf) for s in placer.assumed_pods[draft.node])
        np.minimum(lowest, min(own), out=lowest, where=drafts.draw(draft) > 0)

    def is_passed_over(group: PendingGroup) -> bool:
        taken, cls = lowest < priorities[group], group.cls
        suitable = options.suitable(cls, cls.needs.required) if taken.any() else ()
        return any(options.limits.draw(o)[options.holding(o, cls, group.volumes)][:, taken].any() for o in suitable)

    return max((priorities[group] for group in waiting(priorities) if is_passed_over(group)), default=None)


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
