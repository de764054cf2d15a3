"""Books once: a pod causes one launch at a time, and keeps the place that it was given."""

import json
from collections import Counter

from nodesmith.api import keys
from nodesmith.api.core.quantity import parse_resources
from nodesmith.api.core.taints import PREFER_NO_SCHEDULE, among
from nodesmith.sim.checkers.base import EVENTS_ARRIVE, Checker
from nodesmith.sim.checkers.history import STALE, Unit
from nodesmith.sim.checkers.rules import timeout


class BooksOnce(Checker):
    promise = "Books once"

    def start(self) -> None:
        self._recent: list[Unit] = []
        self._suspicions: list[tuple[Unit, str]] = []  # launches that may have been for a buffer

    def bought(self, unit: Unit) -> None:
        if not (unit.replaces or self.history.is_static(unit)):
            self._check_count(unit)
            self._check_places(unit)

    def review(self) -> None:
        while self._suspicions and self.history.now - self._suspicions[0][0].seen_at >= EVENTS_ARRIVE:
            unit, message = self._suspicions.pop(0)
            if unit.nominated:
                self.broken(message, unit.seen_at)

    def _check_count(self, unit: Unit) -> None:
        self._recent.append(unit)
        if len(self._recent) <= len(self.demand.wanting):
            return
        self._recent = [other for other in self._recent if self._on_its_way(other)] or [unit]
        pods = len(self.demand.since(self._recent[0].seen_at - STALE))
        pods += self.history.places_since(self._recent[0].seen_at - STALE)
        if len(self._recent) > pods:
            self.broken(f"with {unit}, the nodes on their way ({len(self._recent)}) outnumber their pods ({pods})")
            self._recent = []

    def _check_places(self, unit: Unit) -> None:
        """If every pod had its place, and nothing has happened since, a launch can only be a second one."""
        news = max(self.history.disturbed_at, self.demand.changed_at)
        problem, causers = "", Counter(replica.caused for replica in self.demand.wanting.values())
        for replica in self.demand.wanting.values():
            if (first := replica.caused) is None or first.seen_at < news or self.history.is_static(first):
                return
            if 0 < _places_held(first) < causers[first]:  # pods that are alike have taken turns at one place
                return
            if self._on_its_way(first):
                problem = f"{first} was still on its way for pod {replica.pod.key}"
            elif first.chosen and not first.used:
                problem = f"{first}, which was held for pod {replica.pod.key}, had been removed"
            else:
                return
        if problem and self.history.places_since(self.history.now - STALE):
            self._suspicions.append((unit, f"{unit} was bought when {problem}"))
        elif problem:
            self.broken(f"{unit} was bought when {problem}")

    def _on_its_way(self, unit: Unit) -> bool:
        history, node = self.history, unit.node
        if unit.leaving or unit.used or (unit.uid in history.machines and not history.runs(unit)):
            return False
        if unit.seen_at < history.daemons_changed_at:
            return False  # it may now be too small for its pods
        if history.now - unit.seen_at > timeout(history.pool_of(unit), "initialize-timeout") - STALE:
            return False
        if node is None:
            return True
        ready = node.status.condition("Ready")
        if not node.ready and (unit.was_ready or (ready and ready.status == "Unknown")):
            return False  # it has fallen ill, and is not just starting
        room, asked = parse_resources(node.status.allocatable), parse_resources(unit.claim.spec.resources.requests)
        if node.spec.unschedulable or any(amount > room.get(name, amount) for name, amount in asked.items()):
            return False
        lasting = unit.claim.spec.taints or ()
        return any(taint.effect != PREFER_NO_SCHEDULE and not among(taint, lasting) for taint in node.spec.taints)


def _places_held(unit: Unit) -> int:
    record = unit.claim.metadata.annotations.get(keys.PLANNED_FOR)
    return sum(json.loads(record)["pods"].values()) if record else 0
