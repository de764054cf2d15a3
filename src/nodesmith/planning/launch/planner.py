"""Finds the cheapest new nodes for pending pods. The scheduling rules check what the packer proposes."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from nodesmith.cluster.needs import Constraints, PodQuery
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.batches import BlockedCapacity, assign_domains
from nodesmith.planning.launch.drafts import NodeDrafts
from nodesmith.planning.launch.host_groups import HostGroupPlanner, SchedulerReplay
from nodesmith.planning.launch.incremental import IncrementalPlacer
from nodesmith.planning.launch.launches import ANY_PRICE, Fallbacks, Launch, launch_of
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.launch.packing import pack_batches
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer
from nodesmith.planning.placement.host_groups import Members
from nodesmith.planning.placement.pending import PendingGroup, give_back, waiting
from nodesmith.planning.placement.placer import NodeQuota, Placer
from nodesmith.planning.policy import Policy
from nodesmith.scheduling.neighbour_rules import Reach

PACKING_ROUNDS = 6
MOST_REHEARSED = 2_000


class LaunchPlanner:
    """Use it within a trial. Afterwards the pods that are still in their backlogs can have no node."""

    def __init__(
        self,
        seating: Placer,
        store: LaunchOptions,
        backlogs: Sequence[PendingGroup],
        policy: Policy,
        packer: Packer = pack,
        *,
        rehearses: bool = False,
    ) -> None:
        """`rehearses` replays the scheduler for groups that share a host. A move has its own proof instead."""
        self._rehearses = rehearses
        self._seating, self._backlogs, self._policy, self._packer = seating, backlogs, policy, packer
        self.store = store
        self.drafts = NodeDrafts(self.store)
        self._singly = IncrementalPlacer(seating, self.store, self.drafts, policy.strict_min_values)
        self._together = HostGroupPlanner(seating, self.store, self.drafts, self._standard, policy.strict_min_values)
        self._reach: dict[PendingGroup, Reach | None] = {}

    def buy(self, starting: Sequence[NodeState], fallbacks: Fallbacks = ANY_PRICE) -> dict[NodeState, Launch]:
        """`starting` are the nodes whose spare room is used first, such as those on their way."""
        self._place_by_priority(waiting(self._backlogs), starting)
        return self._launches(fallbacks)

    def _place_by_priority(self, backlogs: Sequence[PendingGroup], starting: Sequence[NodeState]) -> None:
        """All together, which is cheapest, unless the more important then wait for a limit that the others use."""
        priorities = priorities_of(backlogs) if self.store.limits.left.size else {}
        if len(set(priorities.values())) < 2:
            self._place(backlogs, starting)
            return
        restore = self.drafts.saved()
        with self._seating.attempt(backlogs) as attempt:
            self._place(backlogs, starting)
            least = passed_over(self.store, self._seating, self.drafts, priorities)
            attempt.kept = least is None
        if least is not None:
            restore()
            self._place_by_priority([backlog for backlog in backlogs if priorities[backlog] >= least], starting)
            self._place_by_priority([backlog for backlog in backlogs if priorities[backlog] < least], starting)

    def _place(self, backlogs: Sequence[PendingGroup], starting: Sequence[NodeState]) -> None:
        while backlogs := waiting(backlogs):
            self._use_spare_room(backlogs, starting, whole_groups=True)
            if (groups := self._together.groups(backlogs)) and self._rehearses:
                self._place_with_groups(groups, backlogs, starting)
            else:
                self._together.place_each(groups)
                self._place_the_rest(backlogs, starting)
            if not [backlog for backlog in waiting(backlogs) if backlog.relax()]:
                break

    def _place_with_groups(
        self, groups: Sequence[Members], backlogs: Sequence[PendingGroup], starting: Sequence[NodeState]
    ) -> None:
        """The groups get nodes of their own, unless the other pods would then take their room and sharing cures it."""
        others = Counter({backlog: len(backlog.pods) for backlog in backlogs})
        for members in groups:
            others.subtract(members)
        if 0 < (others := +others).total() <= MOST_REHEARSED:
            rehearsal, most_left = SchedulerReplay(self.store, groups, others), math.inf
            for guests in (Counter[PendingGroup](), others):
                restore, reach = self.drafts.saved(), self._reach
                with self._seating.attempt(backlogs) as attempt:
                    self._together.place(groups, guests)
                    self._place_the_rest(backlogs, starting)
                    fleet = [(draft.site, draft.position) for draft in self.drafts]
                    most_left = min(most_left, left := sum(len(backlog.pods) for backlog in backlogs))
                    attempt.kept = left == most_left and bool(fleet and rehearsal.outcome(fleet))
                if attempt.kept:
                    return
                restore()
                self._reach = reach
        self._together.place(groups, {})
        self._place_the_rest(backlogs, starting)

    def _place_the_rest(self, backlogs: Sequence[PendingGroup], starting: Sequence[NodeState]) -> None:
        self._singly.place_with_hosts(backlogs)
        for number in range(PACKING_ROUNDS):
            self._use_spare_room(backlogs, starting)
            if not self._pack(backlogs, starting, specialised_first=not number):
                break
        self._singly.place_all(backlogs)

    def _launches(self, fallbacks: Fallbacks) -> dict[NodeState, Launch]:
        launches, limits, guests = {}, self.store.limits, self._seating.guests
        for_fallbacks = np.zeros_like(limits.left)
        drafts = list(self.drafts)
        total = sum(draft.price for draft in drafts)
        for draft in drafts:
            before = limits.left.copy()
            own = fallbacks.share(draft.price, total, len(drafts))
            launch = launch_of(self.store, self.drafts, draft, guests[draft.node], own)
            if launch.min_values_relaxed and self._policy.strict_min_values:
                limits.left = before
                self.drafts.discard(draft)
                give_back(guests.pop(draft.node), self._backlogs)
            else:
                launches[draft.node] = launch
                for_fallbacks += before - limits.left
        limits.left += for_fallbacks  # that share kept no pod waiting, so no reason may blame it
        return launches

    def _standard(self, backlog: PendingGroup) -> tuple[Constraints, Reach | None]:
        return backlog.constraints, self._reach[backlog]

    def _use_spare_room(
        self, backlogs: Sequence[PendingGroup], starting: Sequence[NodeState], *, whole_groups: bool = False
    ) -> None:
        backlogs = waiting(backlogs)
        self._reach = {backlog: self.store.reach(backlog) for backlog in backlogs}
        self._seating.anywhere(backlogs, self._spare(starting), self._standard, whole_groups=whole_groups)
        self._note_promises(backlogs)

    def _spare(self, starting: Sequence[NodeState]) -> list[NodeState]:
        # Filling a draft to the brim could leave it too few types for minValues. Singly minds that.
        drafts = (d for d in self.drafts if not (self._policy.strict_min_values and d.site.shelf.min_values))
        return [*starting, *(draft.node for draft in drafts)]

    def _pack(self, backlogs: Sequence[PendingGroup], starting: Sequence[NodeState], specialised_first: bool) -> bool:
        """Returns whether another round may give more pods a place."""
        store = self.store
        backlogs = [b for b in waiting(backlogs) if not store.hosts_sought(b.constraints)]
        if not backlogs:
            return False
        holes = BlockedCapacity(store.cluster, self._spare(starting), backlogs)
        lots = sorted(assign_domains(store, backlogs, holes), key=lambda lot: -lot.sites[0].weight)
        # Specialised nodes are bought first, so that in the next round the other pods use their spare room.
        first = {lot.sites[0].weight for lot in lots if lot.sites[0].last_resort} if specialised_first else set()
        lots = [lot for lot in lots if lot.sites[0].last_resort or lot.sites[0].weight not in first]
        quotas = {backlog: holes.quotas(backlog) for backlog in backlogs}
        opened = []
        for _, tier in itertools.groupby(lots, key=lambda lot: lot.sites[0].weight):
            for site, position, load in pack_batches(store, list(tier), self._policy.strict_min_values, self._packer):
                opened.append(self.drafts.open(site, position))
                for backlog, count in load.items():
                    quotas[backlog].append(NodeQuota(opened[-1].node, count))
        self._seating.as_planned(dict(quotas), self._standard)
        for draft in opened:
            if draft.node in self._seating.guests:
                self.drafts.shrink(draft)
            else:
                self.drafts.discard(draft)
        self._note_promises(backlogs)
        kept = [draft for draft in opened if draft.node in self._seating.guests]
        for draft in kept if self._policy.strict_min_values else ():
            self.drafts.reserve_for_min_values(draft)
        return bool(kept or first)

    def _note_promises(self, backlogs: Sequence[PendingGroup]) -> None:
        asked = {backlog.cls: backlog.constraints for backlog in backlogs}
        for draft in self.drafts:
            draft.note(asked)


def priorities_of(backlogs: Sequence[PendingGroup]) -> dict[PendingGroup, int]:
    """Pods that others require beside them are as important as those others."""
    priorities = {backlog: backlog.priority for backlog in backlogs}
    while True:
        needed: dict[PodQuery, int] = {}
        for backlog, priority in priorities.items():
            for query in (query for group in backlog.cls.needs.required.affinity for query in group):
                needed[query] = max(priority, needed.get(query, priority))
        raised = {b: max([own, *(needed.get(q, own) for q in b.cls.counted_by)]) for b, own in priorities.items()}
        if raised == priorities:
            return priorities
        priorities = raised


def passed_over(
    store: LaunchOptions, seating: Placer, drafts: NodeDrafts, priorities: Mapping[PendingGroup, int]
) -> int | None:
    """The highest priority of the pods that still wait, where less important ones use a limit that they need."""
    counted_as = {(backlog.cls, backlog.priority): priority for backlog, priority in priorities.items()}
    lowest = np.full(len(store.limits.left), np.inf)
    for draft in drafts if waiting(priorities) else ():
        guests = (counted_as.get((s.cls, s.pod.spec.priority), np.inf) for s in seating.guests[draft.node])
        np.minimum(lowest, min(guests), out=lowest, where=drafts.draw(draft) > 0)

    def is_passed_over(backlog: PendingGroup) -> bool:
        taken, cls = lowest < priorities[backlog], backlog.cls
        sites = store.suitable(cls, cls.needs.required) if taken.any() else ()
        return any(store.limits.draw(s)[store.holding(s, cls, backlog.volumes)][:, taken].any() for s in sites)

    return max((priorities[backlog] for backlog in waiting(priorities) if is_passed_over(backlog)), default=None)
