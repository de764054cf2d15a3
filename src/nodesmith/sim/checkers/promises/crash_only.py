"""Crash-only: nothing is left behind that no object accounts for."""

import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.annotations import DETACHED, IDLE, RECENT_MOVES, DetachRecord
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.workloads import Deployment
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.meta import Object
from nodesmith.api.pause import PauseConfigMap
from nodesmith.sim.checkers.base import SLACK, BoundedWait, Checker
from nodesmith.sim.checkers.record import rules
from nodesmith.sim.checkers.record.cluster import TrackedClaim, TrackedMove
from nodesmith.sim.checkers.record.detaching import was_denied
from nodesmith.sim.checkers.record.rules import undisruptable
from nodesmith.sim.checkers.record.workloads import rolls_out, workload_key
from nodesmith.sim.observer import CONTROLLER, ApiChange, VirtualMachine

WAIT_FOR_A_NODE = timedelta(hours=1)
DETACHED_FOR = timedelta(seconds=30)  # the longest that a detached pod may stay once it is not wanted
_SURELY_FIT = 200  # so many workloads leave a pool's record of recent moves short of its limit
_FENCE = f"the taint {keys.FENCE}"


class LeakChecker(Checker, promise="Crash-only"):
    """Reports an instance, node, claim, taint or label that outlives what it was for."""

    def start(self) -> None:
        self._applied: dict[tuple[str, str], None] = {}  # the controller's, by node
        self._unclaimed: dict[VirtualMachine, None] = {}

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, NodeClaim) and new is None and (machine := self.record.machines.get(old.metadata.uid)):
            self._unclaimed[machine] = None
            if change.author == CONTROLLER and old.status.provider_id and machine.gone_at is None:
                self.report(f"nodeclaim {old.name} was released before its instance was gone")
        elif isinstance(old, Node):
            before, after = _markers_on(old), _markers_on(new) if isinstance(new, Node) else []
            for marker in before:
                if marker not in after:
                    self._applied.pop((old.name, marker), None)
            if change.author == CONTROLLER:
                self._applied.update({(old.name, marker): None for marker in after if marker not in before})

    def launched(self, machine: VirtualMachine) -> None:
        claim = self.record.by_uid.get(machine.instance.claim_uid)
        if claim is None or not self.record.exists(claim):
            self._unclaimed[machine] = None

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        self._unclaimed = dict.fromkeys(filter(self._lingers, self._unclaimed))
        for machine in self._unclaimed:
            stopped = machine in record.stopped
            what = f"node {machine.node_name}" if stopped else f"instance {machine.instance.provider_id}"
            yield BoundedWait((machine, what), 2 * SLACK, f"{what} has outlived its claim")
        moving = any(claim.move for claim in record.claims.values())
        for name, marker in self._applied:
            claim = record.claim_on(name)
            if not (moving if marker == _FENCE else claim and claim.leaving):
                # A move can begin and end between two looks, so each new one restarts a fence's clock.
                since = claim and claim.rolled_back_at, marker == _FENCE and len(record.moves)
                yield BoundedWait((name, marker, since), SLACK, f"node {name} keeps {marker} for no move")
        for claim in record.claims.values():
            if not claim.deleted_at and claim.uid in record.machines and not record.runs(claim):
                yield BoundedWait(claim, 2 * SLACK, f"{claim} has outlived its instance")

    def _lingers(self, machine: VirtualMachine) -> bool:
        """Whether the instance or its Node is still ours to remove. Nothing shows whose an unregistered Node is."""
        author, node = self.record.stopped.get(machine), self.record.node_of(machine)
        return author is None or (node is not None and (author == CONTROLLER or bool(node.metadata.finalizers)))


class DetachedPodChecker(Checker, promise="Crash-only"):
    """Reports a detached pod that is neither put back nor ended, once nothing is left for it to wait for."""

    def start(self) -> None:
        self._due: dict[str, tuple[datetime, str] | None] = {}  # by key: from when it is not wanted, and why
        self._watchers: dict[str, dict[str, None]] = defaultdict(dict)  # their keys, by workload and by node
        self._reported: set[str] = set()

    def changed(self, change: ApiChange) -> None:
        obj = change.new or change.old
        if isinstance(obj, Pod) and change.new and _is_detached(obj) and obj.key not in self._due:
            self._due[obj.key] = None
            for name in (workload_of(obj), obj.spec.node_name):
                self._watchers[name][obj.key] = None
        for key in self._concerned_by(obj) if self._due else ():
            self._judge(key)

    def denied(self) -> None:
        self.review()

    def review(self) -> None:
        for key in list(self._due):
            self._judge(key)

    def _concerned_by(self, obj: Object | None) -> list[str]:
        match obj:
            case Pod():
                name = workload_of(obj)
            case Deployment():
                name = workload_key(obj)
            case Node() | NodeClaim():
                name = obj.status.node_name if isinstance(obj, NodeClaim) else obj.name
            case _:
                return list(self._due) if isinstance(obj, PauseConfigMap) else []
        return [key for key in self._watchers.get(name, ()) if key in self._due]

    def _judge(self, key: str) -> None:
        """Judges the time up to now, and notes what holds from now on."""
        record, pod, before = self.record, self.record.pods.get(key), self._due[key]
        late = before and max(before[0], record.resumed_at) + DETACHED_FOR
        if before and late and record.now > late and record.deadlines_apply and key not in self._reported:
            self._reported.add(key)
            self.report(f"pod {key} stays detached for over {format_duration(DETACHED_FOR)} after {before[1]}", late)
        if pod is None or not _is_detached(pod):
            del self._due[key]
            self._reported.discard(key)
        elif due := min(self._ends(pod), default=None):
            goes_on = before and before[0] <= record.now and due[0] <= record.now
            self._due[key] = before if goes_on else (max(due[0], record.now), due[1])
        else:
            self._due[key] = None

    def _ends(self, pod: Pod) -> Iterator[tuple[datetime, str]]:
        """Yields each time from which the pod is not wanted, if nothing else changes."""
        record, now, written = self.record, self.record.now, DETACHED.read(pod)
        claim, deployment = record.claim_on(pod.spec.node_name), record.workloads.deployment_of(pod)
        if claim is None or written is None:  # it is not ours, or nothing says where it belongs
            return
        denied, available = was_denied(record, pod), record.workloads.available_since(pod, written.ready)
        refused = any(pdb.status.disruptions_allowed <= 0 for pdb in record.pdbs_over(pod))
        if available and not (refused or (denied and undisruptable(pod, now))) and pod.detached_from:
            yield available, "its successor became available"
        if denied:  # it cannot be put back
            return
        yield max([written.deadline, *self._later_deadlines(pod, written, claim)]), "its deadline"
        if not claim.leaving:
            yield now, "its node went back into service"
        if not claim.deleted_at and record.paused_since(claim.pool_name, now + DETACHED_FOR):
            yield now, "a pause"
        if pod.controller:
            yield now, "a ReplicaSet adopted it"
        if deployment is None or not deployment.spec.replicas:
            yield now, "its Deployment ceased to want pods"
        elif rolls_out(deployment) and not (deployment.spec.paused or available):
            yield now, "its Deployment began a rollout"

    def _later_deadlines(self, pod: Pod, written: DetachRecord, claim: TrackedClaim) -> Iterator[datetime]:
        """On a deleted node, a successor's time counts from when it has a node."""
        for other in self.record.workloads.siblings_of(pod) if claim.deleted_at else ():
            if not other.spec.node_name:
                yield rules.forced_end(claim.latest) or written.since + WAIT_FOR_A_NODE
            elif (scheduled := other.status.condition("PodScheduled")) and scheduled.last_transition_time:
                yield scheduled.last_transition_time + (written.deadline - written.since)


def _is_detached(pod: Pod) -> bool:
    """Whether the pod has the marks of detaching, as it does even if a ReplicaSet has adopted it since."""
    if keys.DETACHED not in pod.metadata.annotations or pod.deleting:
        return False
    return any(owner.kind == "Deployment" for owner in pod.metadata.owner_references)


class ResumptionChecker(Checker, promise="Crash-only"):
    """Reports a move that had begun to evict, and that a restart drops for no other reason."""

    def start(self) -> None:
        self._evicting: set[TrackedMove] = set()
        self._sources: dict[str, TrackedMove] = {}  # by the claim's UID

    def marked(self, claim: TrackedClaim, move: TrackedMove) -> None:
        self._sources[claim.uid] = move

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        if (claim := self.record.claim_on(pod.spec.node_name)) and claim.move:
            self._evicting.add(claim.move)

    def changed(self, change: ApiChange) -> None:
        record = self.record
        move = self._sources.get(change.new.metadata.uid) if change.new else None
        if move is None or not move.rolled_back or move not in self._evicting:
            return
        self._evicting.remove(move)
        just_restarted = record.deadlines_apply and max(move.began, record.known_until) < record.started_at
        # A failure leaves a back-off on a source, and a halt its record on the pool.
        sources = [record.by_uid[uid] for uid in move.sources]
        pools = filter(None, map(record.pool_of, sources))
        failed = any(keys.BACKOFF in claim.latest.metadata.annotations for claim in sources)
        halted = not move.consolidates and any(_has_failures(pool) for pool in pools)
        if just_restarted and record.room_input_at < move.began and not (failed or halted):
            self.report(f"move {move.id} had begun to evict, and a restart has dropped it")


class StoredRecordChecker(Checker, promise="Crash-only"):
    """Reports a controller that overwrites the time that a node has waited, or forgets a recent move too soon."""

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if change.author != CONTROLLER or not (old and new) or old.metadata.annotations == new.metadata.annotations:
            return
        if isinstance(old, NodeClaim) and (was := IDLE.read(old)):
            if (idle := IDLE.read(new)) is None or (idle.share <= was.share and idle.since > was.since):
                self.report(f"nodeclaim {old.name} has lost the time for which its room was unused")
        elif isinstance(old, NodePool) and (before := RECENT_MOVES.read(old)):
            kept = after.workloads if (after := RECENT_MOVES.read(new)) else {}
            lost = (name for name, until in before.workloads.items() if name not in kept and until > self.record.now)
            if len(kept) < _SURELY_FIT and (workload := next(lost, "")):
                self.report(f"nodepool {old.name} has lost the recent moves of {workload}")


def _has_failures(pool: NodePool) -> bool:
    return bool(json.loads(pool.metadata.annotations.get(keys.ROLL, "{}")).get("failures"))


def _markers_on(node: Node) -> list[str]:
    markers = [f"the taint {taint.key}" for taint in node.spec.taints if taint.key in (keys.DISRUPTED, keys.FENCE)]
    if node.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS, "false") != "false":
        markers.append(f"the label {keys.EXCLUDE_FROM_LOAD_BALANCERS}")
    return markers
