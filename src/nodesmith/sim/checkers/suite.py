"""Feeds what a simulated cluster shows to the history, and then to a checker for each promise."""

from collections.abc import Hashable
from datetime import datetime, timedelta

from nodesmith.api import keys, kinds
from nodesmith.api.buffer import CapacityBuffer, StoredTemplate
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import PersistentVolume, PersistentVolumeClaim
from nodesmith.api.core.workloads import DaemonSet, Deployment, Job, PodDisruptionBudget, ReplicaSet, StatefulSet
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.api.meta import Json, Object
from nodesmith.api.pause import PauseConfigMap
from nodesmith.sim.checkers.base import Violation
from nodesmith.sim.checkers.books_once import BooksOnce
from nodesmith.sim.checkers.budgets import Budgets
from nodesmith.sim.checkers.buffers import BufferRoom, BufferStatus
from nodesmith.sim.checkers.bystanders import Partners, Piles, Taints
from nodesmith.sim.checkers.crash_only import CrashOnly
from nodesmith.sim.checkers.demand import Demand
from nodesmith.sim.checkers.drop_in import DropIn
from nodesmith.sim.checkers.explains import Explains
from nodesmith.sim.checkers.history import Gates, History, NoGates, Unit, Word
from nodesmith.sim.checkers.limits import FullPools, Limits, Weights
from nodesmith.sim.checkers.lost_work import BusyNodes, DrainOrder, LostWork
from nodesmith.sim.checkers.never_stuck import NeverStuck
from nodesmith.sim.checkers.protections import Protections, Strangers
from nodesmith.sim.checkers.repairs import Repairs
from nodesmith.sim.checkers.reservations import Reservations
from nodesmith.sim.checkers.settles import Settles
from nodesmith.sim.checkers.static_pools import StaticLaunches, StaticLimits, StaticSizes
from nodesmith.sim.checkers.unready import UnreadyNodes
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.observer import AGENT, CONTROLLER, USER, ApiChange, EvictionCause, SimObserver, VirtualMachine

LOOK_EVERY = timedelta(minutes=2)
_AT_ONCE = timedelta(seconds=5)
_CHECKERS = (
    *(Settles, BooksOnce, NeverStuck, Budgets, Limits, Protections, Strangers, Explains, CrashOnly, DropIn),
    *(LostWork, BusyNodes, DrainOrder, Taints, Piles, Partners, Weights, FullPools, UnreadyNodes),
    *(StaticLaunches, StaticLimits, StaticSizes, Repairs, BufferRoom, BufferStatus, Reservations),
)
_FOR_BUFFERS = (kinds.CAPACITY_BUFFER, kinds.POD_TEMPLATE, DEPLOYMENT, STATEFUL_SET, REPLICA_SET)
_OWNERS = (REPLICA_SET, STATEFUL_SET, kinds.JOB)
_STORAGE = (kinds.VOLUME, kinds.VOLUME_CLAIM)
_KINDS = (kinds.PAUSE_CONFIG_MAP, kinds.NODE_POOL, kinds.PDB, kinds.NODE, kinds.NODE_CLAIM, kinds.POD)
_EXPLANATIONS = ("Nominated", "FailedScheduling", "DisruptionBlocked", "Unconsolidatable")
# Why a static pool cannot launch, where the checkers cannot tell for themselves.
_HINDRANCES = (
    *("NoCompatibleInstanceTypes", "InsufficientCapacity", "MinValues", "ReservationFull"),
    *("LaunchBackoff", "NodePoolInvalid", "NodeClassNotReady", "UnsupportedField"),
)


class CheckerSuite(SimObserver):
    """Make it before the cluster runs. It sets no timer and writes nothing, so it cannot change a run."""

    def __init__(self, cluster: SimCluster, gates: Gates | None = None) -> None:
        self.violations: list[Violation] = []
        self._cluster = cluster
        cloud = cluster.provider
        self._history = history = History(cluster.clock.now(), gates or NoGates(), cloud.class_kind, cloud.reservations)
        self._demand = Demand(history)
        self._checkers = [checker(history, self._demand, self.violations.append) for checker in _CHECKERS]
        self._waiting_since: dict[Hashable, datetime | None] = {}  # None once it is reported
        self._looked_at, self._evicting = history.now, ""
        self._adopted: list[str] = []  # instances from a dump, which the cloud takes in just after their claims
        self._failed_indexes: dict[str, str] = {}  # by the Job's UID
        for kind in dict.fromkeys((*_KINDS, *_FOR_BUFFERS, *_OWNERS, *_STORAGE)):
            for obj in cluster.all(kind):
                self.changed(ApiChange(kind, None, obj, USER))
        cluster.observe(self)

    @property
    def rebuys(self) -> int:
        return self._history.outcomes["rebuys"]

    @property
    def rollbacks(self) -> int:
        return self._history.outcomes["rollbacks"]

    def suspend_deadlines(self) -> None:
        """For as long as the controller is down or cut off. All that needs no deadline is still checked."""
        self._advance()
        self._history.timing, self._waiting_since = False, {}

    def resume_deadlines(self, *, restarted: bool = False) -> None:
        """Every wait counts from now. So does the hour of a NotReady node, if the controller has just `restarted`."""
        self._advance()
        history = self._history
        history.timing, history.resumed_at = True, history.now
        history.disturb(upsets=False)
        if restarted:
            history.started_at = history.now

    def finish(self) -> list[Violation]:
        """Call it at the end of the run, on its loop. What is under way and within its deadline is no violation."""
        self._advance()
        self._look()
        self.violations.sort(key=lambda violation: violation.time)
        return self.violations

    def changed(self, change: ApiChange) -> None:
        self._advance()
        if change.author == USER:
            self._history.disturb(stirs=change.kind is not kinds.NODE_POOL)
        if change.kind is kinds.NODE_OVERLAY:
            self._history.overlays_changed_at = self._history.now
        if change.kind in _FOR_BUFFERS and self._history.gates.capacity_buffer:
            self._note_for_buffers(change)
        if isinstance(change.new, DaemonSet) and not _needs_the_same(change.old, change.new):
            self._history.daemons_changed_at = self._history.now
        if change.kind in _OWNERS:
            self._on_owner(change)
        elif change.kind in _STORAGE:
            self._on_storage(change)
        elif change.kind in _KINDS:
            self._take_in(change)
            for checker in self._checkers:
                checker.changed(change)
        elif change.kind is kinds.EVENT and change.new and change.author == CONTROLLER:
            self._hear(self._cluster.server.body(kinds.EVENT, change.new.key))

    def evicted(self, pod: Pod, cause: EvictionCause, author: str, preemptor: Pod | None) -> None:
        self._advance()
        self._evicting = pod.metadata.uid
        if preemptor:
            self._demand.note_preemption(pod, preemptor)

    def launched(self, machine: VirtualMachine) -> None:
        self._advance()
        self._history.note_machine(machine)
        for checker in self._checkers:
            checker.launched(machine)

    def terminating(self, machine: VirtualMachine, author: str) -> None:
        self._advance()
        self._history.stopped[machine] = author
        if author != CONTROLLER:
            self._history.disturb()
            return
        for checker in self._checkers:
            checker.terminating(machine)

    def _note_for_buffers(self, change: ApiChange) -> None:
        history = self._history
        if old := change.old:
            history.templates.pop((change.kind.name, old.key), None)
        match new := change.new:
            case CapacityBuffer() if not new.deleting:
                history.buffers[new.key] = new
            case StoredTemplate():
                history.templates[change.kind.name, new.key] = new.template
            case Deployment() | StatefulSet() | ReplicaSet():
                history.templates[change.kind.name, new.key] = new.spec.template
                history.replicas[change.kind.name, new.key] = new.spec.replicas
            case _ if isinstance(old, CapacityBuffer):
                history.buffers.pop(old.key, None)
        history.count_places()

    def _on_owner(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        self._history.owners.note_owner(old, new, self._history.now)
        if not isinstance(new, Job):
            return
        indexes = self._cluster.server.body(kinds.JOB, new.key).get("status", {}).get("failedIndexes", "")
        reason = "a failed index" if indexes != self._failed_indexes.get(new.metadata.uid, "") else ""
        self._failed_indexes[new.metadata.uid] = indexes
        if (failed := new.status.condition("Failed")) and isinstance(old, Job) and not old.status.is_true("Failed"):
            reason = failed.reason if failed.reason != "FailedIndexes" else reason
        for checker in self._checkers if reason else ():
            checker.job_failed(new, reason)

    def _on_storage(self, change: ApiChange) -> None:
        history = self._history
        match change.new or change.old:
            case PersistentVolume() as volume:
                history.volumes[volume.name] = volume
                if change.new is None:
                    del history.volumes[volume.name]
            case PersistentVolumeClaim() as claim:
                history.volume_claims[claim.key] = claim
                if change.new is None:
                    del history.volume_claims[claim.key]

    def _take_in(self, change: ApiChange) -> None:
        history, old, new = self._history, change.old, change.new
        if old and new and len({obj.metadata.annotations.get(keys.DO_NOT_DISRUPT) for obj in (old, new)}) > 1:
            history.annotated_at[new.metadata.uid] = history.now
        match new or old:
            case Pod():
                self._on_pod(
                    old if isinstance(old, Pod) else None, new if isinstance(new, Pod) else None, change.author
                )
            case Node() as node:
                if change.author == AGENT and isinstance(old, Node) and _has_worsened(old, node):
                    history.disturb()
                if unit := history.note_node(node, gone=new is None):
                    self._on_deletion(unit, change.author)
            case NodeClaim() as claim if self._cluster.provider.class_kind.is_named_by(claim.class_ref):
                self._on_claim(claim, change)
            case NodePool() as pool:
                history.note_pool(history.pools.get(pool.name), pool if new else None)
            case PauseConfigMap():
                history.note_switch(new.data if isinstance(new, PauseConfigMap) else {})
            case PodDisruptionBudget() as pdb:
                history.pdbs[pdb.key] = pdb
                if new is None:
                    del history.pdbs[pdb.key]

    def _on_pod(self, old: Pod | None, new: Pod | None, author: str) -> None:
        replica = self._demand.wanting.get(old.metadata.uid) if old else None
        self._history.note_pod(old, new)
        self._demand.note_pod(old, new, author)
        if old and new and new.spec.node_name != old.spec.node_name and author != USER:
            for checker in self._checkers:
                checker.landed(new, replica)
        if author == CONTROLLER and old and not old.deleting and (new is None or new.deleting):
            for checker in self._checkers:
                checker.removed_pod(old, evicted=self._evicting == old.metadata.uid)

    def _on_claim(self, claim: NodeClaim, change: ApiChange) -> None:
        history = self._history
        known = history.by_uid.get(claim.metadata.uid)
        move, deleted_at = (known.move, known.deleted_at) if known else (None, None)
        unit = history.note_claim(claim, change.author, gone=change.new is None)
        if known is None and claim.status.provider_id:
            self._adopted.append(claim.status.provider_id)
        if unit.move is not move:
            self._demand.note_unit(unit)
        if change.author == CONTROLLER:
            for checker in self._checkers:
                if known is None:
                    checker.bought(unit)
                if unit.move and unit.move is not move:
                    checker.marked(unit, unit.move)
        if unit.deleted_at and not deleted_at:
            self._on_deletion(unit, change.author)

    def _on_deletion(self, unit: Unit, author: str) -> None:
        self._demand.note_unit(unit)
        if author == CONTROLLER:
            unit.removed = True
            for checker in self._checkers:
                checker.deleted(unit)

    def _hear(self, event: Json) -> None:
        about_a_pool = event["involvedObject"].get("kind") == kinds.NODE_POOL.name
        if event.get("reason") not in (_HINDRANCES if about_a_pool else _EXPLANATIONS):
            return
        uid = event["involvedObject"].get("uid", "")
        word = Word(event["reason"], event["message"], datetime.fromisoformat(event["lastTimestamp"]))
        if (place := self._history.place_named_by(word)) and word.said_at - place.seen_at < _AT_ONCE:
            place.nominated = True
        if (last := self._history.words.get(uid)) and last.said_at > word.said_at:
            return
        self._history.words[uid] = word
        self._demand.note_word(uid, word)

    def _advance(self) -> None:
        """Nothing has changed since the last call, so what holds now has held since then."""
        history, now = self._history, self._cluster.clock.now()
        while self._adopted and (machine := self._cluster.provider.machines.get(self._adopted[-1])):
            history.note_machine(machine)
            self._adopted.pop()
        while now - self._looked_at > LOOK_EVERY:
            history.now = max(history.now, self._looked_at + LOOK_EVERY)
            self._look()
        history.now = now

    def _look(self) -> None:
        now, before = self._history.now, self._waiting_since
        self._looked_at, self._waiting_since = now, {}
        self._demand.lapse()
        for checker in self._checkers:
            checker.review()
            for wait in checker.waits() if self._history.timing else ():
                key = checker, wait.key
                since = self._waiting_since[key] = before.get(key, now)
                if since and now - since > wait.patience:
                    checker.broken(f"{wait.message}, after {format_duration(wait.patience)}", since + wait.patience)
                    self._waiting_since[key] = None


def _needs_the_same(old: Object | None, new: DaemonSet) -> bool:
    """As after a new image or a restart."""
    return isinstance(old, DaemonSet) and old.spec.template.spec == new.spec.template.spec


def _has_worsened(old: Node, new: Node) -> bool:
    return len(new.spec.taints) > len(old.spec.taints) or new.status.conditions != old.status.conditions
