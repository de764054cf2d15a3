"""Finds the cheapest new nodes for pending pods. The scheduling rules check what the packer proposes."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from nodesmith.cluster.needs import Constraints, PodQuery
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.batches import SpreadBlockedCapacity, assign_domains
from nodesmith.planning.launch.drafts import NodeDrafts
from nodesmith.planning.launch.host_groups import HostGroupPlanner, SchedulerReplay
from nodesmith.planning.launch.incremental import IncrementalPlacer
from nodesmith.planning.launch.launches import ANY_PRICE, FallbackLimits, Launch, launch_of
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.launch.packing import pack_batches
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer
from nodesmith.planning.placement.host_groups import Members
from nodesmith.planning.placement.pending import PendingGroup, give_back, waiting
from nodesmith.planning.placement.placer import NodeQuota, Placer
from nodesmith.planning.policy import Policy
from nodesmith.scheduling.rules import ReachableDomains

PACKING_ROUNDS = 6
MOST_REHEARSED = 2_000


class LaunchPlanner:
    """Use it within a trial. Afterwards the pods that are still in their backlogs can have no node."""

    def __init__(
        self,
        placer: Placer,
        options: LaunchOptions,
        groups: Sequence[PendingGroup],
        policy: Policy,
        packer: Packer = pack,
        *,
        replays_scheduler: bool = False,
    ) -> None:
        """`replays_scheduler` replays the scheduler for groups that share a host. A move has its own proof instead."""
        self._rehearses = replays_scheduler
        self._placer, self._groups, self._policy, self._packer = placer, groups, policy, packer
        self.options = options
        self.drafts = NodeDrafts(self.options)
        self._singly = IncrementalPlacer(placer, self.options, self.drafts, policy.strict_min_values)
        self._together = HostGroupPlanner(placer, self.options, self.drafts, self._rules_for, policy.strict_min_values)
        self._reach: dict[PendingGroup, ReachableDomains | None] = {}

    def buy(self, starting: Sequence[NodeState], fallbacks: FallbackLimits = ANY_PRICE) -> dict[NodeState, Launch]:
        """`starting` are the nodes whose spare room is used first, such as those on their way."""
        self._place_by_priority(waiting(self._groups), starting)
        return self._launches(fallbacks)

    def _place_by_priority(self, groups: Sequence[PendingGroup], starting: Sequence[NodeState]) -> None:
        """All together, which is cheapest, unless the more important then wait for a limit that the others use."""
        priorities = priorities_of(groups) if self.options.limits.left.size else {}
        if len(set(priorities.values())) < 2:
            self._place(groups, starting)
            return
        restore = self.drafts.saved()
        with self._placer.attempt(groups) as attempt:
            self._place(groups, starting)
            least = passed_over(self.options, self._placer, self.drafts, priorities)
            attempt.kept = least is None
        if least is not None:
            restore()
            self._place_by_priority([group for group in groups if priorities[group] >= least], starting)
            self._place_by_priority([group for group in groups if priorities[group] < least], starting)

    def _place(self, groups: Sequence[PendingGroup], starting: Sequence[NodeState]) -> None:
        while groups := waiting(groups):
            self._use_spare_room(groups, starting, whole_groups=True)
            if (host_groups := self._together.groups(groups)) and self._rehearses:
                self._place_with_groups(host_groups, groups, starting)
            else:
                self._together.place_each(host_groups)
                self._place_the_rest(groups, starting)
            if not [group for group in waiting(groups) if group.relax()]:
                break

    def _place_with_groups(
        self, host_groups: Sequence[Members], groups: Sequence[PendingGroup], starting: Sequence[NodeState]
    ) -> None:
        """The groups get nodes of their own, unless the other pods would then take their room and sharing cures it."""
        others = Counter({group: len(group.pods) for group in groups})
        for members in host_groups:
            others.subtract(members)
        if 0 < (others := +others).total() <= MOST_REHEARSED:
            rehearsal, most_left = SchedulerReplay(self.options, host_groups, others), math.inf
            for guests in (Counter[PendingGroup](), others):
                restore, reach = self.drafts.saved(), self._reach
                with self._placer.attempt(groups) as attempt:
                    self._together.place(host_groups, guests)
                    self._place_the_rest(groups, starting)
                    fleet = [(draft.offerings, draft.position) for draft in self.drafts]
                    most_left = min(most_left, left := sum(len(group.pods) for group in groups))
                    attempt.kept = left == most_left and bool(fleet and rehearsal.outcome(fleet))
                if attempt.kept:
                    return
                restore()
                self._reach = reach
        self._together.place(host_groups, {})
        self._place_the_rest(groups, starting)

    def _place_the_rest(self, groups: Sequence[PendingGroup], starting: Sequence[NodeState]) -> None:
        self._singly.place_with_hosts(groups)
        for number in range(PACKING_ROUNDS):
            self._use_spare_room(groups, starting)
            if not self._pack(groups, starting, specialised_first=not number):
                break
        self._singly.place_all(groups)

    def _launches(self, fallbacks: FallbackLimits) -> dict[NodeState, Launch]:
        launches, limits, guests = {}, self.options.limits, self._placer.assumed_pods
        for_fallbacks = np.zeros_like(limits.left)
        drafts = list(self.drafts)
        total = sum(draft.price for draft in drafts)
        for draft in drafts:
            before = limits.left.copy()
            own = fallbacks.share(draft.price, total, len(drafts))
            launch = launch_of(self.options, self.drafts, draft, guests[draft.node], own)
            if launch.min_values_relaxed and self._policy.strict_min_values:
                limits.left = before
                self.drafts.discard(draft)
                give_back(guests.pop(draft.node), self._groups)
            else:
                launches[draft.node] = launch
                for_fallbacks += before - limits.left
        limits.left += for_fallbacks  # that share kept no pod waiting, so no reason may blame it
        return launches

    def _rules_for(self, group: PendingGroup) -> tuple[Constraints, ReachableDomains | None]:
        return group.constraints, self._reach[group]

    def _use_spare_room(
        self, groups: Sequence[PendingGroup], starting: Sequence[NodeState], *, whole_groups: bool = False
    ) -> None:
        groups = waiting(groups)
        self._reach = {group: self.options.reach(group) for group in groups}
        self._placer.place_on(groups, self._spare(starting), self._rules_for, whole_groups=whole_groups)
        self._note_promises(groups)

    def _spare(self, starting: Sequence[NodeState]) -> list[NodeState]:
        # Filling a draft to the brim could leave it too few types for minValues. Singly minds that.
        drafts = (d for d in self.drafts if not (self._policy.strict_min_values and d.offerings.template.min_values))
        return [*starting, *(draft.node for draft in drafts)]

    def _pack(self, groups: Sequence[PendingGroup], starting: Sequence[NodeState], specialised_first: bool) -> bool:
        """Returns whether another round may give more pods a place."""
        options = self.options
        groups = [b for b in waiting(groups) if not options.hosts_sought(b.constraints)]
        if not groups:
            return False
        holes = SpreadBlockedCapacity(options.cluster, self._spare(starting), groups)
        lots = sorted(assign_domains(options, groups, holes), key=lambda lot: -lot.offering_groups[0].weight)
        # Specialised nodes are bought first, so that in the next round the other pods use their spare room.
        first = (
            {lot.offering_groups[0].weight for lot in lots if lot.offering_groups[0].last_resort}
            if specialised_first
            else set()
        )
        lots = [lot for lot in lots if lot.offering_groups[0].last_resort or lot.offering_groups[0].weight not in first]
        quotas = {group: holes.quotas(group) for group in groups}
        opened = []
        for _, tier in itertools.groupby(lots, key=lambda lot: lot.offering_groups[0].weight):
            for offerings, position, load in pack_batches(
                options, list(tier), self._policy.strict_min_values, self._packer
            ):
                opened.append(self.drafts.open(offerings, position))
                for group, count in load.items():
                    quotas[group].append(NodeQuota(opened[-1].node, count))
        self._placer.fill_quotas(dict(quotas), self._rules_for)
        for draft in opened:
            if draft.node in self._placer.assumed_pods:
                self.drafts.shrink(draft)
            else:
                self.drafts.discard(draft)
        self._note_promises(groups)
        kept = [draft for draft in opened if draft.node in self._placer.assumed_pods]
        for draft in kept if self._policy.strict_min_values else ():
            self.drafts.reserve_for_min_values(draft)
        return bool(kept or first)

    def _note_promises(self, groups: Sequence[PendingGroup]) -> None:
        asked = {group.cls: group.constraints for group in groups}
        for draft in self.drafts:
            draft.note(asked)


def priorities_of(groups: Sequence[PendingGroup]) -> dict[PendingGroup, int]:
    """Pods that others require beside them are as important as those others."""
    priorities = {group: group.priority for group in groups}
    while True:
        needed: dict[PodQuery, int] = {}
        for group, priority in priorities.items():
            for query in (query for terms in group.cls.needs.required.affinity for query in terms):
                needed[query] = max(priority, needed.get(query, priority))
        raised = {b: max([own, *(needed.get(q, own) for q in b.cls.counted_by)]) for b, own in priorities.items()}
        if raised == priorities:
            return priorities
        priorities = raised


def passed_over(
    options: LaunchOptions, placer: Placer, drafts: NodeDrafts, priorities: Mapping[PendingGroup, int]
) -> int | None:
    """The highest priority of the pods that still wait, where less important ones use a limit that they need."""
    counted_as = {(group.cls, group.priority): priority for group, priority in priorities.items()}
    lowest = np.full(len(options.limits.left), np.inf)
    for draft in drafts if waiting(priorities) else ():
        guests = (counted_as.get((s.cls, s.pod.spec.priority), np.inf) for s in placer.assumed_pods[draft.node])
        np.minimum(lowest, min(guests), out=lowest, where=drafts.draw(draft) > 0)

    def is_passed_over(group: PendingGroup) -> bool:
        taken, cls = lowest < priorities[group], group.cls
        offering_groups = options.suitable(cls, cls.needs.required) if taken.any() else ()
        return any(
            options.limits.draw(s)[options.holding(s, cls, group.volumes)][:, taken].any() for s in offering_groups
        )

    return max((priorities[group] for group in waiting(priorities) if is_passed_over(group)), default=None)
