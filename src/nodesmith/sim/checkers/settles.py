"""Settles: no rebuy, each consolidation lowers the bill, and nothing goes round in circles."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

from nodesmith.sim.checkers.base import EVENTS_ARRIVE, Checker
from nodesmith.sim.checkers.demand import Replica
from nodesmith.sim.checkers.history import LONG_AGO, STALE, Unit
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.rules import node_fee

BUFFERS_ARE_JUDGED = timedelta(seconds=25)
"""By then their status knows of a change."""
ROUNDS_OF_CHURN = 4


class _Suspicion(NamedTuple):
    unit: Unit
    what: str
    move: Move
    others: list[Replica]
    """Whoever else the launch could be for."""
    maybe_for_a_buffer: bool = False
    displaced: Replica | None = None


class Settles(Checker):
    promise = "Settles"

    def start(self) -> None:
        self._suspicions: deque[_Suspicion] = deque()
        self._replacements: dict[str, list[Unit]] = defaultdict(list)
        self._rounds: dict[Unit, int] = {}
        self._rounds_done, self._steady_since = 0, LONG_AGO
        self._beside_full_buffers: Move | None = None  # the latest consolidation that began so
        self._drifted_at = LONG_AGO

    def marked(self, unit: Unit, move: Move) -> None:
        history = self.history
        news = max(history.stirred_at, history.newcomer_at, self._drifted_at)
        if not move.consolidates:
            self._drifted_at, self._beside_full_buffers = history.now, None
        elif history.buffers and history.buffers_are_full and news < history.now - BUFFERS_ARE_JUDGED:
            drifting = any(other.move and not other.move.consolidates for other in history.units.values())
            self._beside_full_buffers = None if drifting else move

    def bought(self, unit: Unit) -> None:
        if unit.replaces:
            self._replacements[unit.replaces].append(unit)
            return
        history = self.history
        self._count_round(unit)
        if not history.moves or history.is_static(unit):
            return
        move = self._beside_full_buffers
        if move and history.timing and max(history.disturbed_at, history.newcomer_at) < move.began:
            others = [other for other in self.demand.since(history.now - STALE) if other.move is None]
            self._suspicions.append(_Suspicion(unit, "a buffer's room or a pod", move, others))
            return
        for replica in self.demand.wanting.values():
            if replica.move and replica.pod.unschedulable and self._answers_for(replica.move):
                recent = self.demand.since(self.history.now - STALE)
                others = [other for other in recent if not (other.move and self._answers_for(other.move))]
                unsure = history.places_since(history.now - STALE) > 0
                what = f"pod {replica.pod.key}"
                self._suspicions.append(_Suspicion(unit, what, replica.move, others, unsure, replica))
                return

    def review(self) -> None:
        while self._suspicions and self.history.now - self._suspicions[0].unit.seen_at >= EVENTS_ARRIVE:
            unit, what, move, others, unsure, displaced = self._suspicions.popleft()
            refused = all(other.word and not other.word.place for other in others)
            elsewhere = all(other.word and unit not in other.nominations for other in others)
            alone = displaced is not None and unit in displaced.nominations
            if elsewhere and (alone or refused) and (unit.nominated or not unsure):
                self.history.outcomes["rebuys"] += 1
                self.broken(f"{unit} is a rebuy for {what}, which move {move.id} displaced", unit.seen_at)

    def deleted(self, unit: Unit) -> None:
        move = unit.move
        if move and not move.consolidates:
            self._drifted_at = self.history.now
        if not (move and move.consolidates and unit.chosen):
            return
        self._rounds_done = max(self._rounds_done, self._rounds.get(unit, 0))
        if move.undecided or move.rolled_back or move.inherited or move.id not in self._replacements:
            return
        if self.history.overlays_changed_at >= move.began - STALE:
            return
        before = self._price(self.history.by_uid[uid] for uid in move.sources)
        after = self._price(self._replacements[move.id])
        if after >= before - 1e-9:
            self.broken(f"move {move.id} replaced nodes of ${before:.4f} an hour, {unit} among them, with ${after:.4f}")

    def _answers_for(self, move: Move) -> bool:
        """Whether the move is to blame for a stranded pod: it can still roll back, or nothing else has happened."""
        history = self.history
        if not move.consolidates or move.inherited:
            return False
        if self._nothing_since(move):
            return True
        sources = (history.by_uid[uid] for uid in move.sources)
        return not move.rolled_back and all(unit.deleted_at is None and history.runs(unit) for unit in sources)

    def _nothing_since(self, move: Move) -> bool:
        return max(self.history.upset_at, self.history.newcomer_at) < move.began

    def _count_round(self, unit: Unit) -> None:
        """A round is a purchase that follows the removal of a node from the round before."""
        if self._steady_since != self.history.disturbed_at:
            self._rounds, self._rounds_done, self._steady_since = {}, 0, self.history.disturbed_at
        self._rounds[unit] = self._rounds_done + 1
        if self._rounds_done >= ROUNDS_OF_CHURN:
            self._steady_since = LONG_AGO
            self.broken(f"{unit} follows {ROUNDS_OF_CHURN} rounds of buying and removing nodes for a steady workload")

    def _price(self, units: Iterable[Unit]) -> float:
        """Not a number if an instance has no known price."""
        total = 0.0
        for unit in units:
            machine = self.history.machines.get(unit.uid)
            total += machine.price if machine and machine.list_price else math.nan
            total += node_fee(self.history.pool_of(unit))
        return total
