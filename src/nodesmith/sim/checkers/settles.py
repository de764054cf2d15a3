"""Settles: no rebuy, each consolidation lowers the bill, and nothing goes round in circles."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.demand import Replica
from nodesmith.sim.checkers.history import LONG_AGO, STALE, Unit
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.rules import node_fee

EVENTS_ARRIVE = timedelta(seconds=30)
ROUNDS_OF_CHURN = 4


class _Suspicion(NamedTuple):
    unit: Unit
    successor: str
    move: Move
    others: list[Replica]
    """Whoever else the launch could be for."""


class Settles(Checker):
    promise = "Settles"

    def start(self) -> None:
        self._suspicions: deque[_Suspicion] = deque()
        self._replacements: dict[str, list[Unit]] = defaultdict(list)
        self._rounds: dict[Unit, int] = {}
        self._rounds_done, self._steady_since = 0, LONG_AGO

    def bought(self, unit: Unit) -> None:
        if unit.replaces:
            self._replacements[unit.replaces].append(unit)
            return
        self._count_round(unit)
        if not self.history.moves:
            return
        for replica in self.demand.wanting.values():
            if replica.move and replica.pod.unschedulable and self._answers_for(replica.move):
                recent = self.demand.since(self.history.now - STALE)
                others = [other for other in recent if not (other.move and self._answers_for(other.move))]
                self._suspicions.append(_Suspicion(unit, replica.pod.key, replica.move, others))
                return

    def review(self) -> None:
        while self._suspicions and self.history.now - self._suspicions[0].unit.seen_at >= EVENTS_ARRIVE:
            unit, successor, move, others = self._suspicions.popleft()
            if all(other.word and not other.word.place for other in others):
                self.history.outcomes["rebuys"] += 1
                self.broken(f"{unit} is a rebuy for pod {successor}, which move {move.id} displaced", unit.seen_at)

    def deleted(self, unit: Unit) -> None:
        move = unit.move
        if not (move and move.consolidates and unit.chosen):
            return
        self._rounds_done = max(self._rounds_done, self._rounds.get(unit, 0))
        if move.undecided or move.rolled_back or move.inherited or move.id not in self._replacements:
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
        if max(history.disturbed_at, history.newcomer_at) < move.began:
            return True
        sources = (history.by_uid[uid] for uid in move.sources)
        return not move.rolled_back and all(unit.deleted_at is None and history.runs(unit) for unit in sources)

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
            total += (machine.price if machine and machine.price else math.nan) + node_fee(self.history.pool_of(unit))
        return total
