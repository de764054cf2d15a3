"""Remembers the pending pods whose places the scheduler has disproved. A restart gives each of them one more try."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.kinds import NODE, POD
from nodesmith.api.reasons import Reason
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.controller_status import REFUSED_FOR, RefusedPod
from nodesmith.planning.provisioning.pending_pods import OpenPlace

FIRST_BACKOFF, LONGEST_BACKOFF, GROWTH = timedelta(minutes=5), timedelta(hours=6), 4
MOST_EARLY_ENDS = 3  # or a scheduler whose message keeps changing would end every back-off
MOST_MESSAGES, LONGEST_MESSAGE = 20, 500  # in the controller's status, which must stay small


@dataclass
class _Record:
    place: OpenPlace
    """With the pod as it was when last refused there."""
    seen_at: datetime | None = None
    """When the last plan found the place open, if it did."""
    refused_for: timedelta = timedelta(0)
    backoff: timedelta = timedelta(0)
    early_ends: int = 0


class UnschedulableBackoff:
    """Stops launching for a pod that the scheduler keeps refusing where it seems to fit, for longer each time."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._records: dict[str, _Record] = {}  # by pod UID
        self._refused: dict[str, RefusedPod] = {}
        self.on_change: Callable[[], None] = lambda: None
        """Called when `listed` changes other than with time."""
        self._listeners: list[Callable[[], None]] = []
        ctx.store.subscribe(POD, self._on_pod)

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Calls the listener whenever a place is disproved, which no watch tells of."""
        self._listeners.append(listener)

    def current(self) -> dict[str, Reason]:
        """Returns by UID the pods that are no demand for now."""
        now = self._ctx.clock.now()
        for uid, refused in list(self._refused.items()):
            record = self._records[uid]
            if refused.until <= now:
                del self._refused[uid]
            elif record.early_ends < MOST_EARLY_ENDS and self._has_another_cause(record.place):
                record.early_ends += 1
                self._end_early(uid)
        return {uid: refused.reason(self._records[uid].place.pod) for uid, refused in self._refused.items()}

    def listed(self) -> list[RefusedPod]:
        """Returns the same pods as the controller's status lists them."""
        pods = enumerate(self._refused.values())
        return [replace(pod, said=pod.said[:LONGEST_MESSAGE] if n < MOST_MESSAGES else "") for n, pod in pods]

    def _end_early(self, uid: str) -> None:
        if self._refused.pop(uid, None):
            self.on_change()

    def observe(self, places: Iterable[OpenPlace]) -> None:
        """Takes in all the open places of one plan."""
        now, known = self._ctx.clock.now(), len(self._refused)
        open_now = {place.pod.metadata.uid: place for place in places if self._still_waits(place.pod)}
        for uid, record in self._records.items():
            if uid not in open_now:
                record.seen_at = None
        for uid, place in open_now.items():
            record = self._records.setdefault(uid, _Record(place))
            # In a busy cluster room keeps opening here and there, and other pods take it.
            if record.seen_at and record.place.node_name == place.node_name:
                record.refused_for += now - record.seen_at
            record.place, record.seen_at = place, now
            if record.refused_for >= REFUSED_FOR:
                record.backoff = min(GROWTH * record.backoff or FIRST_BACKOFF, LONGEST_BACKOFF)
                record.refused_for, record.seen_at = timedelta(0), None
                said = _scheduler_message(place.pod)
                self._refused[uid] = RefusedPod(uid, place.node_name, now + record.backoff, said)
        if len(self._refused) > known:
            for listener in (*self._listeners, self.on_change):
                listener()

    def _on_pod(self, old: Pod | None, _: Pod | None) -> None:
        if old and old.metadata.uid in self._records and not self._still_waits(old):
            del self._records[old.metadata.uid]
            self._end_early(old.metadata.uid)

    def _still_waits(self, pod: Pod) -> bool:
        current = self._ctx.store.get(POD, pod.key)
        return current is not None and current.metadata.uid == pod.metadata.uid and not current.spec.node_name

    def _has_another_cause(self, place: OpenPlace) -> bool:
        """Whether the scheduler has dropped a complaint, and not because we took away the node that it was about."""
        pod, node = self._ctx.store.get(POD, place.pod.key), self._ctx.store.get(NODE, place.node_name)
        if pod is None or node is None or node.deleting or among(DISRUPTED_TAINT, node.spec.taints):
            return False
        before, now = _scheduler_message(place.pod), _scheduler_message(pod)
        return pod is not place.pod and not complaints(before) <= complaints(now)


def complaints(message: str) -> set[str]:
    """Returns the kinds of refusal in a scheduler's message, without their counts or the outcome of preemption."""
    causes = message.partition("preemption:")[0].rpartition("nodes are available:")[2]
    return {re.sub(r"\d+", "", cause).strip(" .") for cause in re.split(r"[,.] ", causes)} - {""}


def _scheduler_message(pod: Pod) -> str:
    return scheduled.message if (scheduled := pod.status.condition("PodScheduled")) else ""
