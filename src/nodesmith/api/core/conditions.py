"""Editing status conditions by Karpenter's conventions."""

from collections.abc import Sequence
from datetime import datetime

import msgspec

from nodesmith.api.karpenter import READY
from nodesmith.api.meta import Condition, Json, Object

TRUE, FALSE, UNKNOWN = "True", "False", "Unknown"


class Conditions:
    """A working copy of an object's conditions. `Ready` follows the conditions that it depends on, if any."""

    def __init__(self, obj: Object, current: Sequence[Condition], ready_needs: Sequence[str], now: datetime) -> None:
        self._generation = obj.metadata.generation
        self._now = now.replace(microsecond=0)
        self._ready_needs = ready_needs
        self._before = {condition.type: condition for condition in current}
        self._conditions = dict(self._before)
        created = obj.metadata.creation_timestamp or self._now
        for type_ in ready_needs:
            waiting = Condition(
                type_, UNKNOWN, "AwaitingReconciliation", "not yet looked at", created, self._generation
            )
            self._conditions.setdefault(type_, waiting)
        self._derive_ready()

    @property
    def changed(self) -> bool:
        return self._conditions != self._before

    @property
    def transitions(self) -> list[Condition]:
        """The conditions whose status is new."""
        return [c for c in self._conditions.values() if c.status != self._before.get(c.type, Condition()).status]

    def set(self, type_: str, status: str = TRUE, reason: str = "", message: str = "") -> None:
        self._put(type_, status, reason or type_, message)
        self._derive_ready()

    def remove(self, type_: str) -> None:
        self._conditions.pop(type_, None)

    def to_json(self) -> list[Json]:
        # The CRDs require `message` even when it is empty.
        return [{"message": ""} | msgspec.to_builtins(condition) for condition in self._conditions.values()]

    def _put(self, type_: str, status: str, reason: str, message: str) -> None:
        # A status that only flipped within this working copy has not moved.
        earlier = (self._before.get(type_), self._conditions.get(type_))
        since = next((old.last_transition_time for old in earlier if old and old.status == status), self._now)
        self._conditions[type_] = Condition(type_, status, reason, message, since, self._generation)

    def _derive_ready(self) -> None:
        if not self._ready_needs:
            return
        lacking = [self._conditions[type_] for type_ in self._ready_needs if self._conditions[type_].status != TRUE]
        message = ", ".join(f"{condition.type}={condition.status}" for condition in lacking)
        if any(condition.status == FALSE for condition in lacking):
            self._put(READY, FALSE, "UnhealthyDependents", message)
        elif lacking:
            self._put(READY, UNKNOWN, "ReconcilingDependents", message)
        else:
            self._put(READY, TRUE, READY, "")
