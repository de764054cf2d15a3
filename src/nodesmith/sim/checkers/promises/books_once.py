"""Books once: a pod causes one launch at a time, and keeps the place that it was given."""

import json
from collections import Counter

from nodesmith.api import keys
from nodesmith.api.core.quantity import parse_resources
from nodesmith.api.core.taints import PREFER_NO_SCHEDULE, among
from nodesmith.sim.checkers.base import EVENTS_ARRIVE, Checker
from nodesmith.sim.checkers.record.cluster import STALE, TrackedClaim
from nodesmith.sim.checkers.record.rules import timeout
from nodesmith.sim.checkers.record.verdicts import recent_replicas, static_members


class DoubleLaunchChecker(Checker, promise="Books once"):
    """Reports a launch for pods that already have a node on its way."""

    def start(self) -> None:
        self._recent: list[TrackedClaim] = []
        self._suspicions: list[tuple[TrackedClaim, str]] = []  # launches that may have been for a buffer

    def bought(self, claim: TrackedClaim) -> None:
        if not (claim.replaces or self.record.is_static(claim)):
            self._check_count(claim)
            self._check_places(claim)

    def review(self) -> None:
        while self._suspicions and self.record.now - self._suspicions[0][0].seen_at >= EVENTS_ARRIVE:
            claim, message = self._suspicions.pop(0)
            if claim.nominated:
                self.report(message, claim.seen_at)

    def _check_count(self, claim: TrackedClaim) -> None:
        self._recent.append(claim)
        if len(self._recent) <= len(self.demand.wanting):
            return
        self._recent = [other for other in self._recent if self._on_its_way(other)] or [claim]
        pods = len(self.demand.since(self._recent[0].seen_at - STALE))
        pods += self.record.places_since(self._recent[0].seen_at - STALE)
        if len(self._recent) > pods:
            self.report(f"with {claim}, the nodes on their way ({len(self._recent)}) outnumber their pods ({pods})")
            self._recent = []

    def _check_places(self, claim: TrackedClaim) -> None:
        """Reports a launch when every pod had its place and nothing has happened since."""
        last_change = max(self.record.input_at, self.demand.changed_at)
        problem, causers = "", Counter(replica.caused for replica in self.demand.wanting.values())
        for replica in self.demand.wanting.values():
            if (first := replica.caused) is None or first.seen_at < last_change or self.record.is_static(first):
                return
            planned = first.latest.metadata.annotations.get(keys.PLANNED_FOR)
            places = sum(json.loads(planned)["pods"].values()) if planned else 0
            if 0 < places < causers[first]:  # pods that are alike have taken turns at one place
                return
            if self._on_its_way(first):
                problem = f"{first} was still on its way for pod {replica.pod.key}"
            elif first.chosen and not first.used:
                problem = f"{first}, which was held for pod {replica.pod.key}, had been removed"
            else:
                return
        if problem and self.record.places_since(self.record.known_until):
            self._suspicions.append((claim, f"{claim} was bought when {problem}"))
        elif problem:
            self.report(f"{claim} was bought when {problem}")

    def _on_its_way(self, claim: TrackedClaim) -> bool:
        record, node = self.record, claim.node
        if claim.leaving or claim.used or (claim.uid in record.machines and not record.runs(claim)):
            return False
        if claim.seen_at < record.needs_changed_at:
            return False  # it may now be too small for its pods
        if record.now - claim.seen_at > timeout(record.pool_of(claim), "initialize-timeout") - STALE:
            return False
        if node is None:
            return True
        ready = node.status.condition("Ready")
        if not node.ready and (claim.was_ready or (ready and ready.status == "Unknown")):
            return False  # it has fallen ill, and is not just starting
        room, asked = parse_resources(node.status.allocatable), parse_resources(claim.latest.spec.resources.requests)
        if node.spec.unschedulable or any(amount > room.get(name, amount) for name, amount in asked.items()):
            return False
        lasting = claim.latest.spec.taints or ()
        return any(taint.effect != PREFER_NO_SCHEDULE and not among(taint, lasting) for taint in node.spec.taints)


class StaticLaunchChecker(Checker, promise="Books once"):
    """Reports a launch that takes a static pool beyond its replicas."""

    def bought(self, claim: TrackedClaim) -> None:
        record, name = self.record, claim.pool_name
        if not (wanted := recent_replicas(record, claim)):
            return
        if not record.gates.static_capacity:
            self.report(f"{claim} was bought for a static pool, though the gate StaticCapacity is off")
        elif (count := len(static_members(record, name))) > max(wanted) and not claim.replaces:
            self.report(f"with {claim}, nodepool {name} has {count} nodes for {max(wanted)} replicas")
