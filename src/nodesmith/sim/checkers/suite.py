"""The observer that feeds a simulated cluster's changes to the record, and then to every checker."""

from collections.abc import Hashable
from datetime import datetime, timedelta
from typing import Any, cast

from nodesmith.api import keys, kinds
from nodesmith.api.buffer import CapacityBuffer, PodTemplateObject
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import DaemonSet, Deployment, Job, PodDisruptionBudget, ReplicaSet, StatefulSet
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.api.meta import Json, Object
from nodesmith.api.pause import PauseConfigMap
from nodesmith.sim.checkers.promises import (
    books_once,
    crash_only,
    drop_in,
    explains,
    never_stuck,
    no_downtime,
    no_harm,
    safe,
    settles,
)
from nodesmith.sim.checkers.record.cluster import ClusterHistory, ControllerGates, TrackedClaim
from nodesmith.sim.checkers.record.demand import DemandTracker
from nodesmith.sim.checkers.record.events import ExplanationEvent
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.observer import AGENT, CONTROLLER, USER, ApiChange, EvictionCause, SimObserver, VirtualMachine
from nodesmith.sim.outcome import Violation

LOOK_EVERY = timedelta(minutes=2)  # well within SLACK
_AT_ONCE = timedelta(seconds=5)  # a nomination this soon after a launch says what the launch was for
_CHECKERS = (  # violations of the same instant are listed in this order
    *(settles.ChurnChecker, books_once.DoubleLaunchChecker, never_stuck.DeadlineChecker, safe.PoolBudgetChecker),
    *(safe.PoolLimitChecker, safe.ProtectionChecker, safe.ForeignNodeChecker, explains.ExplanationChecker),
    *(crash_only.LeakChecker, drop_in.TakeoverChecker, no_harm.LostWorkChecker, no_harm.BusyNodeChecker),
    *(no_harm.DrainOrderChecker, no_harm.TaintChecker, no_harm.ReplicaSpreadChecker, no_harm.PodAffinityChecker),
    *(no_harm.RolloutChecker, safe.PoolWeightChecker, never_stuck.FullPoolChecker, never_stuck.NotReadyNodeChecker),
    *(books_once.StaticLaunchChecker, safe.StaticLimitChecker, never_stuck.StaticSizeChecker),
    *(never_stuck.RepairChecker, never_stuck.BufferRoomChecker, explains.BufferStatusChecker, safe.ReservationChecker),
    *(crash_only.ResumptionChecker, crash_only.StoredRecordChecker, never_stuck.WaitingMoveChecker),
    *(settles.UnannouncedMoveChecker, no_downtime.DowntimeChecker, crash_only.DetachedPodChecker),
)
_FOR_BUFFERS = (kinds.CAPACITY_BUFFER, kinds.POD_TEMPLATE, DEPLOYMENT, STATEFUL_SET, REPLICA_SET)
_OWNERS = (REPLICA_SET, STATEFUL_SET, kinds.JOB)
_STORAGE = (kinds.VOLUME, kinds.VOLUME_CLAIM)
_KINDS = (kinds.PAUSE_CONFIG_MAP, kinds.NODE_POOL, kinds.PDB, kinds.NODE, kinds.NODE_CLAIM, kinds.POD, DEPLOYMENT)
_SURROUNDINGS = (kinds.SERVICE, kinds.NETWORK_POLICY, kinds.QUOTA)
_EXPLANATIONS = ("Nominated", "FailedScheduling", "DisruptionBlocked", "Unconsolidatable")
# Why a static pool cannot launch, where the checkers cannot tell for themselves.
_LAUNCH_BLOCKERS = (
    *("NoCompatibleInstanceTypes", "InsufficientCapacity", "MinValues", "ReservationFull"),
    *("LaunchBackoff", "NodePoolInvalid", "NodeClassNotReady", "UnsupportedField"),
)


class CheckerSuite(SimObserver):
    """All the checkers on one cluster, made before it runs. It only reads, so it cannot change a run."""

    def __init__(self, cluster: SimCluster, gates: ControllerGates | None = None) -> None:
        self.violations: list[Violation] = []
        self._cluster = cluster
        self.record = record = ClusterHistory(cluster.clock.now(), gates or ControllerGates(), cluster.provider)
        self._demand = DemandTracker(record)
        self._checkers = [checker(record, self._demand, self.violations.append) for checker in _CHECKERS]
        self._waiting_since: dict[Hashable, datetime | None] = {}  # None once it is reported
        self._began, self._looked_at, self._evicting = record.now, record.now, ""
        self._adopted: list[str] = []  # instances from a dump, which the cloud takes in just after their claims
        self._failed_indexes: dict[str, str] = {}  # by the Job's UID
        for kind in dict.fromkeys((*_KINDS, *_FOR_BUFFERS, *_OWNERS, *_STORAGE, *_SURROUNDINGS)):
            for obj in cluster.all(kind):
                self.changed(ApiChange(kind, None, obj, USER))
        cluster.observe(self)

    def suspend_deadlines(self) -> None:
        """Stops timing waits while the controller is down or cut off. Everything else is still checked."""
        self._advance()
        self.record.deadlines_apply, self._waiting_since = False, {}

    def resume_deadlines(self, *, restarted: bool = False) -> None:
        """Times every wait from now. So it does a NotReady node's hour, if the controller has `restarted`."""
        self._advance()
        record = self.record
        record.deadlines_apply, record.resumed_at = True, record.now
        record.note_input(affects_room=False)
        if restarted:
            record.started_at = record.now

    def finish(self) -> list[Violation]:
        """Returns the violations, at the end of the run. A wait that is still within its limit is none."""
        self._advance()
        self._look()
        self.violations.sort(key=lambda violation: violation.time)
        return self.violations

    def changed(self, change: ApiChange) -> None:
        self._advance()
        if change.author == USER:
            self.record.note_input(beyond_pools=change.kind is not kinds.NODE_POOL)
        if change.kind is kinds.NODE_OVERLAY:
            self.record.overlays_changed_at = self.record.now
        if change.kind in _FOR_BUFFERS and self.record.gates.capacity_buffer:
            self._note_for_buffers(change)
        if isinstance(change.new, DaemonSet) and not _needs_the_same(change.old, change.new):
            self.record.needs_changed_at = self.record.now
        if change.author == USER and change.kind in (kinds.PDB, *_SURROUNDINGS) and self.record.now > self._began:
            self.record.rules_changed_at = self.record.now
        if change.kind in _SURROUNDINGS:
            self._on_surroundings(change)
        elif change.kind in _OWNERS:
            self._on_owner(change)
        elif change.kind in _STORAGE:
            _mirror(self.record.volumes if change.kind is kinds.VOLUME else self.record.volume_claims, change)
        elif change.kind in _KINDS:
            self._on_object(change)
            for checker in self._checkers:
                checker.changed(change)
        elif change.kind is kinds.EVENT and change.new and change.author == CONTROLLER:
            self._on_event(self._cluster.server.body(kinds.EVENT, change.new.key))

    def evicted(self, pod: Pod, cause: EvictionCause, author: str, preemptor: Pod | None) -> None:
        self._advance()
        self._evicting = pod.metadata.uid
        if preemptor:
            self._demand.note_preemption(pod, preemptor)

    def denied(self, pod_key: str) -> None:
        self._advance()
        self.record.denied_at[pod_key] = self.record.now
        for checker in self._checkers:
            checker.denied()

    def launched(self, machine: VirtualMachine) -> None:
        self._advance()
        self.record.note_machine(machine)
        for checker in self._checkers:
            checker.launched(machine)

    def terminating(self, machine: VirtualMachine, author: str) -> None:
        self._advance()
        self.record.stopped[machine] = author
        if author != CONTROLLER:
            self.record.note_input()
            return
        for checker in self._checkers:
            checker.terminating(machine)

    def _note_for_buffers(self, change: ApiChange) -> None:
        record = self.record
        if old := change.old:
            record.templates.pop((change.kind.name, old.key), None)
        match new := change.new:
            case CapacityBuffer() if not new.deleting:
                record.buffers[new.key] = new
            case PodTemplateObject():
                record.templates[change.kind.name, new.key] = new.template
            case Deployment() | StatefulSet() | ReplicaSet():
                record.templates[change.kind.name, new.key] = new.spec.template
                record.replicas[change.kind.name, new.key] = new.spec.replicas
            case _ if isinstance(old, CapacityBuffer):
                record.buffers.pop(old.key, None)
        record.count_places()

    def _on_surroundings(self, change: ApiChange) -> None:
        if change.new:
            self.record.surroundings[change.new.metadata.uid] = change.new
        elif change.old:
            del self.record.surroundings[change.old.metadata.uid]

    def _on_owner(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        self.record.owners.note_owner(old, new, self.record.now)
        if not isinstance(new, Job):
            return
        indexes = self._cluster.server.body(kinds.JOB, new.key).get("status", {}).get("failedIndexes", "")
        reason = "a failed index" if indexes != self._failed_indexes.get(new.metadata.uid, "") else ""
        self._failed_indexes[new.metadata.uid] = indexes
        if (failed := new.status.condition("Failed")) and isinstance(old, Job) and not old.status.is_true("Failed"):
            reason = failed.reason if failed.reason != "FailedIndexes" else reason
        for checker in self._checkers if reason else ():
            checker.job_failed(new, reason)

    def _on_object(self, change: ApiChange) -> None:
        record, old, new = self.record, change.old, change.new
        if old and new and len({obj.metadata.annotations.get(keys.DO_NOT_DISRUPT) for obj in (old, new)}) > 1:
            record.annotated_at[new.metadata.uid] = record.now
        match new or old:
            case Pod():
                self._on_pod(cast("Pod | None", old), cast("Pod | None", new), change.author)
            case Node() as node:
                if change.author == AGENT and isinstance(old, Node) and _has_worsened(old, node):
                    record.note_input()
                if claim := record.note_node(node, gone=new is None):
                    self._on_deletion(claim, change.author)
            case NodeClaim() as latest if self._cluster.provider.class_kind.is_named_by(latest.class_ref):
                self._on_claim(latest, change)
            case NodePool() as pool:
                record.note_pool(pool, gone=new is None)
            case PauseConfigMap():
                record.note_pauses(new.data if isinstance(new, PauseConfigMap) else {})
            case PodDisruptionBudget():
                _mirror(record.pdbs, change)
            case Deployment() as deployment:
                record.workloads.note_deployment(deployment, gone=new is None)

    def _on_pod(self, old: Pod | None, new: Pod | None, author: str) -> None:
        replica = self._demand.wanting.get(old.metadata.uid) if old else None
        self.record.note_pod(old, new)
        self._demand.note_pod(old, new, author)
        if old and new and new.spec.node_name != old.spec.node_name and author != USER:
            for checker in self._checkers:
                checker.bound(new, replica)
        if author == CONTROLLER and old and not old.deleting and (new is None or new.deleting):
            for checker in self._checkers:
                checker.removed_pod(old, evicted=self._evicting == old.metadata.uid)
        elif author == CONTROLLER and old and new and new.detached_from and not old.detached_from:
            for checker in self._checkers:
                checker.detached(old)

    def _on_claim(self, latest: NodeClaim, change: ApiChange) -> None:
        record = self.record
        known = record.by_uid.get(latest.metadata.uid)
        move, deleted_at = (known.move, known.deleted_at) if known else (None, None)
        claim = record.note_claim(latest, change.author, gone=change.new is None)
        if known is None and latest.status.provider_id:
            self._adopted.append(latest.status.provider_id)
        if claim.move is not move:
            self._demand.note_leaving(claim)
        if change.author == CONTROLLER:
            for checker in self._checkers:
                if known is None:
                    checker.bought(claim)
                if claim.move and claim.move is not move:
                    checker.marked(claim, claim.move)
        if claim.deleted_at and not deleted_at:
            self._on_deletion(claim, change.author)

    def _on_deletion(self, claim: TrackedClaim, author: str) -> None:
        self._demand.note_leaving(claim)
        if author == CONTROLLER:
            claim.removed = True
            for checker in self._checkers:
                checker.deleted(claim)

    def _on_event(self, body: Json) -> None:
        uid = body["involvedObject"].get("uid", "")
        event = ExplanationEvent(body["reason"], body["message"], datetime.fromisoformat(body["lastTimestamp"]))
        for checker in self._checkers:
            checker.said(uid, event)
        about_a_pool = body["involvedObject"].get("kind") == kinds.NODE_POOL.name
        if event.reason not in (_LAUNCH_BLOCKERS if about_a_pool else _EXPLANATIONS):
            return
        if (place := self.record.place_named_by(event)) and event.said_at - place.seen_at < _AT_ONCE:
            place.nominated = True
        if (last := self.record.events.get(uid)) and last.said_at > event.said_at:
            return
        self.record.events[uid] = event
        self._demand.note_event(uid, event)

    def _advance(self) -> None:
        """Brings the record's clock up to now. Nothing has changed since the last call."""
        record, now = self.record, self._cluster.clock.now()
        while self._adopted and (machine := self._cluster.provider.machines.get(self._adopted[-1])):
            record.note_machine(machine)
            self._adopted.pop()
        while now - self._looked_at > LOOK_EVERY:
            record.now = max(record.now, self._looked_at + LOOK_EVERY)
            self._look()
        record.now = now

    def _look(self) -> None:
        now, before = self.record.now, self._waiting_since
        self._looked_at, self._waiting_since = now, {}
        self._demand.forget_unwanted()
        for checker in self._checkers:
            checker.review()
            for wait in checker.waits() if self.record.deadlines_apply else ():
                key = checker, wait.key
                since = self._waiting_since[key] = before.get(key, now)
                if since and now - since > wait.limit:
                    checker.report(f"{wait.message}, after {format_duration(wait.limit)}", since + wait.limit)
                    self._waiting_since[key] = None


def _mirror(objects: dict[str, Any], change: ApiChange) -> None:
    if change.new:
        objects[change.new.key] = change.new
    elif change.old:
        del objects[change.old.key]


def _needs_the_same(old: Object | None, new: DaemonSet) -> bool:
    """Whether the DaemonSet's pods need what they did, as after a new image or a restart."""
    return isinstance(old, DaemonSet) and old.spec.template.spec == new.spec.template.spec


def _has_worsened(old: Node, new: Node) -> bool:
    return len(new.spec.taints) > len(old.spec.taints) or new.status.conditions != old.status.conditions
