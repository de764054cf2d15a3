"""Measures for how long each move or expiry leaves workloads without a Ready replica."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from nodesmith.api import kinds
from nodesmith.api.annotations import MOVE
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.history import DOWNTIME, DownInterval
from nodesmith.api.karpenter import NodeClaim
from nodesmith.controllers.disruption.marks import managed_claim
from nodesmith.controllers.disruption.replicas import ReplicaTracker
from nodesmith.controllers.metrics.registry import elapsed
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.kube.store import ObjectIndex
from nodesmith.planning.nodes.drift import has_time_for_successors
from nodesmith.planning.rules.budgets import DISRUPTION_REASONS
from nodesmith.planning.rules.lost_work import runs_to_completion
from nodesmith.planning.rules.records import move_id_of

FOLLOWED_FOR = timedelta(hours=1)  # a workload that is still down by then is broken, whatever moved it
GONE_AFTER = timedelta(seconds=30)  # with no pod at all. An owner that wants one makes it sooner
LOOK_AGAIN_AFTER = timedelta(seconds=5)
MOST_LISTED = 50
BUCKETS = (0, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600)
_EXPIRED = "Expired"


@dataclass
class _Drain:
    """A move or an expiry that has evicted, and is yet to be reported."""

    cause: str
    move: str
    nodes: dict[str, None] = field(default_factory=dict)
    still_down: dict[str, None] = field(default_factory=dict)
    ended: list[DownInterval] = field(default_factory=list)


@dataclass
class _Outage:
    """A workload that has had no Ready replica since the eviction of `pod`."""

    drain: _Drain
    pod: Pod
    since: datetime
    wanted_at: datetime
    """When it was last seen to want a replica."""
    stopping_at: datetime
    """When the evicted pod was last seen."""


class DowntimeMeter:
    """Watches pods, since a move ends before its successors are Ready, and a forced one before it evicts."""

    def __init__(self, ctx: Context, replicas: ReplicaTracker) -> None:
        self._ctx, self._replicas = ctx, replicas
        self._claims = ObjectIndex[NodeClaim](_drain_key)
        self._drains: dict[str, _Drain] = {}
        self._outages: dict[str, _Outage] = {}  # by workload
        self._queue = WorkQueue(ctx, "disruption.downtime", self._reconcile, workers=1)
        meaning = "For each move or expiry, the seconds for which its workloads had no Ready replica."
        self._seconds = ctx.metrics.histogram("nodesmith_move_downtime_seconds", meaning, ["reason"], BUCKETS)
        for reason in (*DISRUPTION_REASONS, _EXPIRED):  # or `increase()` would miss each one's first outage
            self._seconds.labels(reason.lower())

    async def run(self) -> None:
        self._ctx.store.subscribe(kinds.NODE_CLAIM, self._on_claim)
        self._ctx.store.subscribe(kinds.POD, self._on_pod)
        await self._queue.run()

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        self._claims.update(old, new)
        if old and (key := _drain_key(old)) in self._drains:
            self._queue.add(key)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and not old.deleting and old.is_workload:
            replaced = new is None or new.metadata.uid != old.metadata.uid  # a list can show a namesake
            if replaced or (new and (new.deleting or (new.detached_from and not old.detached_from))):
                self._note_departure(old, old if replaced or new is None else new)
        if self._outages and (pod := new or old) and (outage := self._outages.get(workload := workload_of(pod))):
            if any(seen and not seen.deleting for seen in (old, new)):
                outage.wanted_at = self._ctx.clock.now()
            if new and new.ready and not new.deleting:
                self._end(workload, self._ctx.clock.now(), "ready")

    def _note_departure(self, old: Pod, last: Pod) -> None:
        claim = managed_claim(self._ctx, old.spec.node_name)
        if claim is None or not (key := _drain_key(claim)):
            return
        # A deleted claim's drain may also delete pods, which leaves no condition on them.
        if not (
            claim.deleting or last.status.is_true("DisruptionTarget") or (last.detached_from and not last.deleting)
        ):
            return
        if key not in self._drains:
            move = MOVE.read(claim)
            self._drains[key] = _Drain(move.reason, move.id) if move else _Drain(_EXPIRED, "")
        drain, workload, now = self._drains[key], workload_of(old), self._ctx.clock.now()
        drain.nodes[old.spec.node_name] = None
        served = old.ready and (old.controller or old.detached_from) and not runs_to_completion(old)
        if served and not any(pod.ready for pod in self._replicas.active(workload)):
            self._outages[workload], drain.still_down[workload] = _Outage(drain, last, now, now, now), None
            self._queue.add(key)

    async def _reconcile(self, key: str) -> timedelta | None:
        if (drain := self._drains.get(key)) is None:
            return None
        for workload in list(drain.still_down):
            self._check(workload)
        if drain.still_down:
            return LOOK_AGAIN_AFTER
        if not self._claims[key]:
            self._report(self._drains.pop(key))
        return None

    def _check(self, workload: str) -> None:
        outage, now = self._outages[workload], self._ctx.clock.now()
        deployment = self._replicas.detacher.rules().deployment_of(outage.pod)
        if self._replicas.active(workload) or (deployment and deployment.spec.replicas and not deployment.deleting):
            outage.wanted_at = now
        if self._ctx.store.get(kinds.POD, outage.pod.key):  # a StatefulSet waits until the old pod has gone
            outage.stopping_at = now
        if now >= max(outage.wanted_at, outage.stopping_at) + GONE_AFTER:
            self._end(workload, outage.wanted_at, "gone")
        elif now >= outage.since + FOLLOWED_FOR:
            self._end(workload, outage.since + FOLLOWED_FOR, "limit")

    def _end(self, workload: str, at: datetime, how: str) -> None:
        outage = self._outages.pop(workload)
        del outage.drain.still_down[workload]
        outage.drain.ended.append(DownInterval(workload, outage.pod.key, round(elapsed(outage.since, at), 3), how))

    def _report(self, drain: _Drain) -> None:
        seconds = round(sum(interval.seconds for interval in drain.ended), 3)
        longest = tuple(sorted(drain.ended, key=lambda interval: -interval.seconds)[:MOST_LISTED])
        self._seconds.labels(drain.cause.lower()).observe(seconds)
        facts = {"move": drain.move, "nodes": tuple(drain.nodes), "seconds": seconds, "down": longest}
        self._ctx.record(DOWNTIME, drain.cause, "measured", **facts)


def _drain_key(claim: NodeClaim) -> str:
    """Returns the ID of the claim's move, or its UID if it was deleted for its age."""
    return move_id_of(claim) or (claim.metadata.uid if has_time_for_successors(claim) else "")
