"""Settles: no move causes a rebuy, each consolidation lowers the bill, and a steady cluster goes quiet."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU, MEMORY, PODS, readable_resources
from nodesmith.api.karpenter import EMPTY, UNDERUTILIZED
from nodesmith.sim.checkers.base import EVENTS_ARRIVE, Checker
from nodesmith.sim.checkers.record.cluster import LONG_AGO, STALE, TrackedClaim, TrackedMove
from nodesmith.sim.checkers.record.demand import TrackedReplica
from nodesmith.sim.checkers.record.rules import node_fee, requests_of
from nodesmith.sim.checkers.record.verdicts import is_over_limit

BUFFERS_ARE_JUDGED = timedelta(seconds=25)  # by then a buffer's status reflects a change
ROUNDS_OF_CHURN = 4  # a cluster may take a few rounds to settle
SETTLES_WITHIN = timedelta(minutes=40)  # by then every move that is left has been worked out and announced


class _SuspectedRebuy(NamedTuple):
    claim: TrackedClaim
    what: str
    move: TrackedMove
    others: list[TrackedReplica]  # whoever else the launch could be for
    maybe_for_a_buffer: bool = False
    displaced: TrackedReplica | None = None


class ChurnChecker(Checker, promise="Settles"):
    """Reports rebuys, consolidations that save nothing, and rounds of buying and removing nodes."""

    def start(self) -> None:
        self._suspicions: deque[_SuspectedRebuy] = deque()
        self._replacements: dict[str, list[TrackedClaim]] = defaultdict(list)
        self._bound: dict[TrackedMove, Counter[str]] = {}  # the requests of other pods that were bound meanwhile
        self._extended: dict[TrackedMove, Counter[str]] = defaultdict(Counter)
        self._removing_excess: set[TrackedMove] = set()  # the limit forbids these to launch before they delete
        self._rounds: dict[TrackedClaim, int] = {}
        self._rounds_done, self._steady_since = 0, LONG_AGO
        self._beside_full_buffers: TrackedMove | None = None  # the latest consolidation that began so
        self._drifted_at = LONG_AGO

    def marked(self, claim: TrackedClaim, move: TrackedMove) -> None:
        record = self.record
        self._bound.setdefault(move, Counter())
        earlier, pool = record.moves.get(claim.replaces), record.pool_of(claim)
        if earlier and earlier.rolled_back and move.reason == EMPTY and pool and is_over_limit(record, pool):
            self._removing_excess.add(move)
        last_change = max(record.non_pool_input_at, record.newcomer_at, self._drifted_at)
        if not move.consolidates:
            self._drifted_at, self._beside_full_buffers = record.now, None
        elif record.buffers and record.buffers_are_full and last_change < record.now - BUFFERS_ARE_JUDGED:
            drifting = any(other.move and not other.move.consolidates for other in record.claims.values())
            self._beside_full_buffers = None if drifting else move

    def bought(self, claim: TrackedClaim) -> None:
        record = self.record
        if (move := record.moves.get(claim.replaces)) and move.is_extended_by(claim):
            self._check_extension(claim, move)
        elif claim.replaces:
            self._replacements[claim.replaces].append(claim)
        if claim.replaces:
            return
        self._count_round(claim)
        if not record.moves or record.is_static(claim):
            return
        move = self._beside_full_buffers
        if move and record.deadlines_apply and max(record.input_at, record.newcomer_at) < move.began:
            others = [other for other in self.demand.since(record.known_until) if other.move is None]
            self._suspicions.append(_SuspectedRebuy(claim, "a buffer's room or a pod", move, others))
            return
        for replica in self.demand.wanting.values():
            if replica.move and replica.pod.unschedulable and self._answers_for(replica.move):
                recent = self.demand.since(self.record.known_until)
                others = [other for other in recent if not (other.move and self._answers_for(other.move))]
                unsure = record.places_since(record.known_until) > 0
                what = f"pod {replica.pod.key}"
                self._suspicions.append(_SuspectedRebuy(claim, what, replica.move, others, unsure, replica))
                return

    def bound(self, pod: Pod, replica: TrackedReplica | None) -> None:
        self._bound = {move: taken for move, taken in self._bound.items() if move.undecided}
        for move, taken in self._bound.items() if pod.is_workload else ():
            if not (replica and replica.move is move):
                taken.update(requests_of(pod.spec))

    def _check_extension(self, claim: TrackedClaim, move: TrackedMove) -> None:
        """Reports a consolidation that has bought for a whole pod more than newcomers request, in every resource."""
        if move.inherited:  # pods came before the run began
            return
        daemons = {pod.controller.uid: pod for pod in self.record.pods.values() if pod.is_daemon and pod.controller}
        asked = Counter(readable_resources(claim.latest.spec.resources.requests))
        asked -= sum((requests_of(pod.spec) for pod in daemons.values()), Counter[str]())
        bought, taken = self._extended[move], self._bound[move].copy()
        bought.update(asked)
        largest = Counter[str]()
        for other in self.demand.since(self.record.known_until):
            if other.move is move:
                largest |= requests_of(other.pod.spec)
            elif not other.pod.spec.node_name:
                taken.update(requests_of(other.pod.spec))
        resources = (CPU, MEMORY, *bought.keys() - {PODS})
        if not taken or all(bought[name] - largest[name] >= taken[name] for name in resources):
            self.record.rebuys += 1
            self.report(f"{claim} is a rebuy: with it, move {move.id} has bought more than newcomers request")

    def review(self) -> None:
        while self._suspicions and self.record.now - self._suspicions[0].claim.seen_at >= EVENTS_ARRIVE:
            claim, what, move, others, unsure, displaced = self._suspicions.popleft()
            refused = all(other.event and not other.event.place for other in others)
            elsewhere = all(other.event and claim not in other.nominations for other in others)
            alone = displaced is not None and claim in displaced.nominations
            if elsewhere and (alone or refused) and (claim.nominated or not unsure):
                self.record.rebuys += 1
                self.report(f"{claim} is a rebuy for {what}, which move {move.id} displaced", claim.seen_at)

    def deleted(self, claim: TrackedClaim) -> None:
        move = claim.move
        if move and not move.consolidates:
            self._drifted_at = self.record.now
        if not (move and move.consolidates and claim.chosen):
            return
        self._rounds_done = max(self._rounds_done, self._rounds.get(claim, 0))
        if move.undecided or move.rolled_back or move.inherited or move.id not in self._replacements:
            return
        if self.record.overlays_changed_at >= move.began - STALE:
            return
        before = self._price(self.record.by_uid[uid] for uid in move.sources)
        after = self._price(self._replacements[move.id])
        if after >= before - 1e-9:
            sources = f"nodes of ${before:.4f} an hour, {claim} among them"
            self.report(f"move {move.id} replaced {sources}, with ${after:.4f}")

    def _answers_for(self, move: TrackedMove) -> bool:
        """Whether the move is to blame for a stranded pod: it can still roll back, or nothing else has happened."""
        record = self.record
        if not move.consolidates or move.inherited or move in self._removing_excess:
            return False
        if max(record.room_input_at, record.newcomer_at) < move.began:
            return True
        sources = (record.by_uid[uid] for uid in move.sources)
        return not move.rolled_back and all(claim.deleted_at is None and record.runs(claim) for claim in sources)

    def _count_round(self, claim: TrackedClaim) -> None:
        """Counts rounds of churn. A round is a launch that follows the removal of a node of the round before."""
        if self._steady_since != self.record.input_at:
            self._rounds, self._rounds_done, self._steady_since = {}, 0, self.record.input_at
        self._rounds[claim] = self._rounds_done + 1
        if self._rounds_done >= ROUNDS_OF_CHURN:
            self._steady_since = LONG_AGO
            self.report(f"{claim} follows {ROUNDS_OF_CHURN} rounds of buying and removing nodes for a steady workload")

    def _price(self, claims: Iterable[TrackedClaim]) -> float:
        """The claims' hourly price, which is NaN if an instance has no known price."""
        total = 0.0
        for claim in claims:
            machine = self.record.machines.get(claim.uid)
            total += machine.price if machine and machine.list_price else math.nan
            total += node_fee(self.record.pool_of(claim))
        return total


class UnannouncedMoveChecker(Checker, promise="Settles"):
    """Reports a consolidation in a steady cluster, of nodes that were all said to have nothing to wait for."""

    def start(self) -> None:
        self._announced: dict[TrackedMove, bool] = {}

    def marked(self, claim: TrackedClaim, move: TrackedMove) -> None:
        record, event = self.record, self.record.events.get(claim.uid)
        steady = record.deadlines_apply and record.now - record.still_since > SETTLES_WITHIN
        if steady and move.reason == UNDERUTILIZED:
            settled = event is not None and event.reason == "Unconsolidatable" and "(until " not in event.message
            self._announced[move] = self._announced.get(move, False) or not settled

    def review(self) -> None:
        began = [move for move in self._announced if self.record.now - move.began >= EVENTS_ARRIVE]
        # Moves of one plan make room for each other, so one that was announced accounts for the rest.
        if began and not any(self._announced.values()):
            self.report(f"move {began[0].id} began in a steady cluster, and no wait had announced it", began[0].began)
        if began:
            self._announced.clear()
