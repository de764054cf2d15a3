"""Does no harm, to the pods that a move displaces: no work is lost, and none goes before its turn."""

from collections import defaultdict, deque
from datetime import datetime, timedelta
from typing import NamedTuple

from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import DISRUPTED_TAINT, tolerated
from nodesmith.api.core.workloads import Job, ReplicaSet, StatefulSet
from nodesmith.api.karpenter import DRIFTED
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.demand import Replica
from nodesmith.sim.checkers.history import LONG_AGO, STALE, Unit
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.owners import comes_back
from nodesmith.sim.checkers.rules import asks_not_to_be_disrupted, forced_end, grace, setting
from nodesmith.sim.cluster.kubelets import RUN_TIME, seconds_of
from nodesmith.sim.observer import CONTROLLER, WORKLOADS, ApiChange

DOES_NO_HARM = "Does no harm"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DRIFT_WAITS = timedelta(hours=24)
ONE_WAVE = timedelta(seconds=30)
"""Evictions that are this close together may belong to one wave."""
_CRITICAL = ("system-cluster-critical", "system-node-critical")
_ROUNDING = timedelta(seconds=2)
_EVENTS_ARE_NOTED = timedelta(seconds=15)


class _Loss(NamedTuple):
    pod: Pod
    at: datetime
    culprit: str
    """The move, if it had no right to lose the pod's work."""


class LostWork(Checker):
    promise = DOES_NO_HARM

    def start(self) -> None:
        self._last_loss: dict[str, _Loss] = {}  # by Job, the controller's
        self._struck_at: dict[str, datetime] = {}  # by Job, when it last lost a pod to anyone else

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, Pod) and not (old.deleting or old.finished) and (new is None or new.deleting):
            job = self.history.owners.of(old)
            if isinstance(job, Job) and change.author not in (CONTROLLER, WORKLOADS):
                self._struck_at[job.metadata.uid] = self.history.now

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        if not pod.is_workload:
            return
        culprit = self._culprit(pod)
        if isinstance(job := self.history.owners.of(pod), Job):
            self._last_loss[job.metadata.uid] = _Loss(pod, self.history.now, culprit)
        elif culprit and not comes_back(pod):
            why = "has no controller" if pod.controller is None else "is not made again by its owner"
            self.broken(f"pod {pod.key} {why}, and was lost to {culprit}")

    def job_failed(self, job: Job, reason: str) -> None:
        loss = self._last_loss.pop(job.metadata.uid, None)
        if loss is None or not loss.culprit or self._struck_at.get(job.metadata.uid, LONG_AGO) >= loss.at - STALE:
            return
        if reason != "DeadlineExceeded" or self._would_have_finished(job, loss):
            self.broken(f"Job {job.key} failed with {reason}, after it lost pod {loss.pod.key} to {loss.culprit}")

    def deleted(self, unit: Unit) -> None:
        history, now = self.history, self.history.now
        forced = unit.claim.status.is_true(DRIFTED) and unit.claim.spec.termination_grace_period is not None
        if not (unit.move and unit.move.consolidates and unit.chosen) or forced:
            return
        for pod in history.pods_on(unit.node):
            stopping = pod.metadata.deletion_timestamp is not None and now < pod.metadata.deletion_timestamp
            if stopping and asks_not_to_be_disrupted(pod, now) and history.knows(pod) and self._was_there(pod, now):
                self.broken(f"{unit} was consolidated under pod {pod.key}, which has do-not-disrupt and is stopping")

    def _culprit(self, pod: Pod) -> str:
        """Words for the move that takes the pod, unless it may lose the pod's work."""
        history = self.history
        unit = history.unit_on(pod.spec.node_name)
        if unit is None or (move := unit.move) is None or move.inherited or not history.runs(unit):
            return ""
        if unit.removed_unready:
            return ""
        if unit.deleted_at and not (unit.chosen and unit.removed and self._was_there(pod, unit.deleted_at)):
            return ""
        pools = history.pool_versions(unit.claim.pool_name, move.began - STALE)
        lifted = any(setting(pool, "consolidate-bare-pods") == "true" for pool in pools)
        if lifted or pod.metadata.annotations.get(SAFE_TO_EVICT) == "true":
            return ""
        if move.consolidates:
            return f"the consolidation {move.id}"
        drifted = unit.claim.status.condition(DRIFTED)
        if pod.spec.restart_policy == "Always" or not (drifted and drifted.last_transition_time):
            return ""
        period = parse_time_limit(unit.claim.spec.termination_grace_period)
        due = drifted.last_transition_time + (DRIFT_WAITS if period is None else min(period, DRIFT_WAITS))
        early = history.now + _ROUNDING + grace(pod) < due
        return f"the drift move {move.id}, which should have waited until {due:%Y-%m-%dT%H:%M:%SZ}" if early else ""

    def _was_there(self, pod: Pod, moment: datetime) -> bool:
        return self.history.bound_at(pod) < moment - STALE

    def _would_have_finished(self, job: Job, loss: _Loss) -> bool:
        """Whether the Job had only the lost pod's successors left to run, and that pod would be done by now."""
        started, seconds = loss.pod.status.start_time, seconds_of(loss.pod, RUN_TIME, None)
        if started is None or seconds is None or (job.spec.completions or 0) > job.spec.parallelism:
            return False
        history = self.history
        left = (pod for pod in history.pods.values() if history.owners.of(pod) is job and not pod.finished)
        successors = all((pod.metadata.creation_timestamp or LONG_AGO) > loss.at for pod in left)
        return successors and (history.now - started).total_seconds() > seconds


class BusyNodes(Checker):
    """A node that is consolidated within `consolidateAfter` of a pod's coming or going has gone as busy."""

    promise = DOES_NO_HARM

    def start(self) -> None:
        self._events: dict[Unit, deque[datetime]] = defaultdict(deque)
        self._busy: dict[Unit, Move] = {}

    def landed(self, pod: Pod, replica: Replica | None) -> None:
        self._note(pod)

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        # A controller that is down sees no pod go.
        if isinstance(old, Pod) and self.history.timing and not (isinstance(new, Pod) and not new.finished):
            self._note(old)

    def marked(self, unit: Unit, move: Move) -> None:
        history, seen_by = self.history, self.history.now - STALE
        pools = history.pool_versions(unit.claim.pool_name, seen_by)
        calm = min(
            (parse_time_limit(pool.spec.disruption.consolidate_after) or timedelta() for pool in pools),
            default=timedelta(),
        )
        lately = (at for at in self._events.get(unit, ()) if at < seen_by)
        if move.consolidates and any(history.now - at < calm - _EVENTS_ARE_NOTED for at in lately):
            self._busy[unit] = move

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        unit = self.history.unit_on(pod.spec.node_name)
        if unit is None or unit.move is None or self._busy.get(unit) is not unit.move or unit.deleted_at:
            return
        if pod.is_workload and pod.spec.restart_policy != "Always":
            self.broken(f"pod {pod.key} runs to completion, and was evicted from {unit} although that was busy")

    def _note(self, pod: Pod) -> None:
        if pod.is_workload and not pod.deleting and (unit := self.history.unit_on(pod.spec.node_name)):
            events = self._events[unit]
            events.append(self.history.now)
            while len(events) > 1 and events[1] < self.history.now - STALE:
                events.popleft()


class DrainOrder(Checker):
    """Critical pods leave last, and no wave follows one whose replicas have no successors."""

    promise = DOES_NO_HARM

    def start(self) -> None:
        self._evicted: dict[Move, deque[tuple[datetime, Pod]]] = defaultdict(deque)

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        history = self.history
        unit = history.unit_on(pod.spec.node_name)
        if unit is None or not pod.is_workload or not history.runs(unit):
            return
        end = forced_end(unit.claim)
        if pod.spec.priority_class_name in _CRITICAL and not (end and history.now >= end - grace(pod) - _ROUNDING):
            self._check_tier(pod, unit)
        if unit.move and unit.deleted_at is None:
            self._check_wave(pod, unit, unit.move)

    def _check_tier(self, critical: Pod, unit: Unit) -> None:
        history, now = self.history, self.history.now
        began = min(unit.move.began if unit.move else unit.deleted_at or now, now - STALE)
        for pod in history.pods_on(unit.node):
            ordinary = pod.is_workload and pod.spec.priority_class_name not in _CRITICAL
            stays = pod.pinned_node or tolerated(DISRUPTED_TAINT, pod.spec.tolerations)
            goes_with_the_node = pod.controller is None and unit.deleted_at is None
            overdue = pod.metadata.deletion_timestamp is not None and pod.metadata.deletion_timestamp <= now
            if ordinary and not (stays or goes_with_the_node or overdue) and history.bound_at(pod) < began:
                self.broken(f"the critical pod {critical.key} was evicted before pod {pod.key} had stopped")
                return

    def _check_wave(self, pod: Pod, unit: Unit, move: Move) -> None:
        history, earlier = self.history, self._evicted[move]
        forced = not move.consolidates and unit.claim.spec.termination_grace_period is not None
        if forced or setting(history.pool_of(unit), "on-drain-timeout") == "Force":
            return
        earlier.append((history.now, pod))
        while earlier and earlier[0][0] < history.now - ONE_WAVE:
            lost = earlier.popleft()[1]
            if lost.metadata.uid in self.demand.wanting and self._is_missed(lost, [later for _, later in earlier]):
                self.broken(f"move {move.id} evicted pod {pod.key} while pod {lost.key} had no successor")
                earlier.clear()

    def _is_missed(self, lost: Pod, later: list[Pod]) -> bool:
        owners = self.history.owners
        if not isinstance(owner := owners.of(lost), ReplicaSet | StatefulSet):
            return False
        unchanged = owners.edited_at.get(owner.metadata.uid, LONG_AGO) < self.history.now - STALE
        return unchanged and owners.want_back(lost, sum(owners.of(pod) is owner for pod in later))
