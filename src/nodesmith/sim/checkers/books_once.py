"""Books once: a pod causes one launch at a time, and keeps the place that it was given."""

from datetime import datetime

from nodesmith.api.quantity import parse_resources
from nodesmith.api.taints import PREFER_NO_SCHEDULE, among
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.demand import Replica
from nodesmith.sim.checkers.history import STALE, Unit, Word
from nodesmith.sim.checkers.rules import timeout


class BooksOnce(Checker):
    promise = "Books once"

    def start(self) -> None:
        self._recent: list[Unit] = []
        self._places: dict[Replica, tuple[Unit, datetime]] = {}

    def bought(self, unit: Unit) -> None:
        pool = self.history.pool_of(unit)
        if unit.replaces or (pool and pool.spec.replicas is not None):
            return
        self._recent.append(unit)
        if len(self._recent) <= len(self.demand.wanting):
            return
        self._recent = [other for other in self._recent if self._on_its_way(other)] or [unit]
        pods = len(self.demand.since(self._recent[0].seen_at - STALE))
        if len(self._recent) > pods:
            self.broken(f"with {unit}, the nodes on their way ({len(self._recent)}) outnumber their pods ({pods})")
            self._recent = []

    def told(self, replica: Replica, word: Word) -> None:
        history = self.history
        before = self._places.pop(replica, None)
        if (unit := history.units.get(word.place.removeprefix("nodeclaim/"))) is None:
            return
        self._places[replica] = unit, word.at
        if before is None or unit.replaces or not unit.bought:
            return
        first, promised_at = before
        if unit.seen_at <= promised_at or max(history.disturbed_at, self.demand.grew_at) > first.seen_at:
            return
        if self._on_its_way(first) and not any(other.used for other in self._recent):
            self.broken(f"pod {replica.pod.key} caused {unit} while {first} was still on its way for it")
        elif first.chosen and not first.used:
            self.broken(f"{first} was removed while it was held for pod {replica.pod.key}, which then caused {unit}")

    def review(self) -> None:
        wanting = self.demand.wanting
        self._places = {r: place for r, place in self._places.items() if r.pod.metadata.uid in wanting}

    def _on_its_way(self, unit: Unit) -> bool:
        history, node = self.history, unit.node
        if unit.leaving or unit.used or (unit.uid in history.machines and not history.runs(unit)):
            return False
        if history.now - unit.seen_at > timeout(history.pool_of(unit), "initialize-timeout") - STALE:
            return False
        if node is None:
            return True
        room, asked = parse_resources(node.status.allocatable), parse_resources(unit.claim.spec.resources.requests)
        if node.spec.unschedulable or any(amount > room.get(name, amount) for name, amount in asked.items()):
            return False
        lasting = unit.claim.spec.taints or ()
        return any(taint.effect != PREFER_NO_SCHEDULE and not among(taint, lasting) for taint in node.spec.taints)
