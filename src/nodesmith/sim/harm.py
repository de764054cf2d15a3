"""Measuring what a run does to each workload, and how long its nodes live."""

import asyncio
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import Deployment, Job, ReplicaSet, StatefulSet
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.inputs.stand_ins import workload_name, written_name
from nodesmith.planning.rules.lost_work import job_key, runs_to_completion
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.cluster.workloads.base import controller_of, is_active
from nodesmith.sim.observer import CONTROLLER, OPERATOR, ApiChange, EvictionCause, SimObserver
from nodesmith.sim.outcome import LONG_WAIT_SECONDS, FailedJob, Harm, NodeLifetime, NodeLifetimes, WorkloadHarm

_Replicated = Deployment | StatefulSet | ReplicaSet


@dataclass(eq=False)
class _Workload:
    """The running totals of one workload."""

    name: str
    is_daemon: bool = False
    serves: bool = True  # false if its pods run to completion or come with their nodes
    replicas: int | None = None  # None while there is no object to say how many it wants
    active: int = 0
    ready: int = 0
    awaits_successor: bool = False
    has_started: bool = False  # whether it has had a Ready replica since it last wanted none
    unready_since: float | None = None
    seconds_down: float = 0.0
    seconds_starting: float = 0.0
    moves: int = 0
    lost_pods: int = 0
    completed_jobs: int = 0
    long_waits: int = 0
    unbound_since: dict[str, float] = field(default_factory=dict)  # by the UID of each pod without a node
    failures: list[FailedJob] = field(default_factory=list)

    def update(self, now: float) -> None:
        """Begins or ends a time without a Ready replica. Call it after any change of the counts."""
        wanted = bool(self.active or self.awaits_successor) if self.replicas is None else self.replicas > 0
        if self.serves and wanted and not self.ready:
            self.unready_since = now if self.unready_since is None else self.unready_since
            return
        if self.unready_since is not None:
            if self.ready and not self.has_started:
                self.seconds_starting += now - self.unready_since
            else:
                self.seconds_down += now - self.unready_since
        self.unready_since, self.has_started = None, wanted

    def note_wait(self, uid: str, now: float, *, waiting: bool) -> None:
        if waiting:
            self.unbound_since.setdefault(uid, now)
        else:
            self.long_waits += now - self.unbound_since.pop(uid, now) > LONG_WAIT_SECONDS

    def summary(self, now: float) -> WorkloadHarm:
        still_waiting = sum(now - since > LONG_WAIT_SECONDS for since in self.unbound_since.values())
        down = self.seconds_down + (0 if self.unready_since is None else now - self.unready_since)
        return WorkloadHarm(
            workload=self.name,
            moves=self.moves,
            lost_pods=self.lost_pods,
            seconds_down=round(down, 1) if self.serves else None,
            seconds_starting=round(self.seconds_starting, 1) if self.serves else None,
            long_waits=self.long_waits + still_waiting,
            failed_jobs=len(self.failures),
            completed_jobs=self.completed_jobs,
            failures=list(self.failures),
        )


@dataclass(slots=True)
class _TrackedPod:
    """What a pod has added to its workload's totals."""

    workload: _Workload
    active: bool = False
    ready: bool = False
    disrupted: bool = False
    detached: bool = False


class HarmRecorder(SimObserver):
    """An observer that counts each workload's moves, lost pods, failed Jobs and seconds with no Ready replica.

    A pod belongs to the workload that it had when it was first seen, even if it later loses its owner or labels.
    Detaching a pod is its move, however that ends, and it counts as a replica for as long as it is Ready.
    """

    def __init__(self, cluster: SimCluster) -> None:
        self._cluster, self._now = cluster, asyncio.get_running_loop().time
        self._workloads: dict[str, _Workload] = {}
        self._pods: dict[str, _TrackedPod] = {}  # by UID
        owners: list[_Replicated] = [*cluster.all(DEPLOYMENT), *cluster.all(STATEFUL_SET), *cluster.all(REPLICA_SET)]
        for owner in owners:
            self._owner_changed(owner, exists=True)
        for pod in cluster.all(kinds.POD):
            self._pod_changed(pod, exists=True)
        cluster.observe(self)

    def changed(self, change: ApiChange) -> None:
        obj, exists = change.new or change.old, change.new is not None
        if isinstance(obj, Pod):
            if isinstance(change.old, Pod) and is_active(change.old) and not (exists and is_active(obj)):
                self._pod_ended(obj, change.author)
            self._pod_changed(obj, exists=exists)
        elif isinstance(obj, _Replicated):
            self._owner_changed(obj, exists=exists)
        elif isinstance(change.old, Job) and isinstance(change.new, Job):
            self._job_changed(change.old, change.new)

    def evicted(self, pod: Pod, cause: EvictionCause, author: str, preemptor: Pod | None) -> None:
        self._note_disruption(pod, moved=cause == "eviction")

    def summary(self) -> Harm:
        found = [(workload.is_daemon, workload.summary(self._now())) for workload in self._workloads.values()]
        found.sort(key=lambda pair: (*(-amount for amount in pair[1].severity), pair[1].workload))
        workloads, daemons = ([harm for is_daemon, harm in found if is_daemon == which] for which in (False, True))
        return Harm(
            moves=sum(harm.moves for harm in workloads),
            lost_pods=sum(harm.lost_pods for harm in workloads),
            seconds_down=round(sum(harm.seconds_down or 0 for harm in workloads), 1),
            long_waits=sum(harm.long_waits for harm in workloads),
            failed_jobs=sum(harm.failed_jobs for harm in workloads),
            completed_jobs=sum(harm.completed_jobs for harm in workloads),
            daemon_set_evictions=sum(harm.moves for harm in daemons),
            workloads=workloads,
            daemon_sets=daemons,
        )

    def _named(self, name: str) -> _Workload:
        return self._workloads.get(name) or self._workloads.setdefault(name, _Workload(name))

    def _owner_changed(self, owner: _Replicated, *, exists: bool) -> None:
        if not (isinstance(owner, ReplicaSet) and owner.controller):
            workload = self._named(_name(owner))
            workload.replicas = owner.spec.replicas if exists and not owner.deleting else 0
            workload.update(self._now())

    def _job_changed(self, old: Job, new: Job) -> None:
        if _has_ended(new) and not _has_ended(old):
            workload = self._named(_name(new))
            workload.serves = False
            if (failure := new.status.condition("Failed")) and failure.status == "True":
                workload.failures.append(FailedJob(new.key, round(self._now(), 3), failure.reason))
            else:
                workload.completed_jobs += 1

    def _pod_changed(self, pod: Pod, *, exists: bool) -> None:
        active, detached = exists and is_active(pod), pod.detached_from is not None
        if (tracked := self._pods.get(pod.metadata.uid)) is None:
            if not active or pod.is_static:
                return
            tracked = self._pods[pod.metadata.uid] = _TrackedPod(self._workload_of(pod), detached=detached)
            tracked.workload.awaits_successor = False
        workload, ready = tracked.workload, active and pod.ready
        workload.active += active - tracked.active
        workload.ready += ready - tracked.ready
        workload.moves += detached and not tracked.detached
        tracked.active, tracked.ready, tracked.detached = active, ready, detached
        workload.note_wait(pod.metadata.uid, self._now(), waiting=active and not pod.spec.node_name)
        workload.update(self._now())
        if not active:
            del self._pods[pod.metadata.uid]

    def _workload_of(self, pod: Pod) -> _Workload:
        server = self._cluster.server
        owner = controller_of(server, pod, REPLICA_SET) or controller_of(server, pod, kinds.JOB)
        workload = self._named(_name(owner) if owner else workload_name(pod))
        workload.is_daemon = pod.is_daemon
        workload.serves = not (pod.is_daemon or runs_to_completion(pod))
        return workload

    def _pod_ended(self, pod: Pod, author: str) -> None:
        """Counts the disruptions that need no Eviction API: a deletion by force or by an operator, or a dead node."""
        if pod.is_daemon:  # it only ends with its node
            return
        if author in (CONTROLLER, OPERATOR) or pod.status.is_true("DisruptionTarget"):
            self._note_disruption(pod, moved=author in (CONTROLLER, OPERATOR))

    def _note_disruption(self, pod: Pod, *, moved: bool) -> None:
        tracked = self._pods.get(pod.metadata.uid)
        if tracked is None or tracked.disrupted or tracked.detached:
            return
        workload, tracked.disrupted = tracked.workload, True
        workload.awaits_successor = workload.active == 1
        if moved and not self._has_lost_its_instance(pod):
            workload.moves += 1
        elif pod.status.phase != "Pending":  # one that had not started loses nothing but its place
            workload.lost_pods += 1
        never_restarted = pod.controller is None or pod.spec.restart_policy == "Never"
        if runs_to_completion(pod) and never_restarted and not (job_key(pod) or pod.is_daemon):
            workload.failures.append(FailedJob(pod.key, round(self._now(), 3), "PodLost"))

    def _has_lost_its_instance(self, pod: Pod) -> bool:
        node = self._cluster.get(kinds.NODE, pod.spec.node_name)
        machine = self._cluster.provider.machines.get(node.spec.provider_id) if node else None
        return machine is not None and machine.stopping


def _has_ended(job: Job) -> bool:
    return job.status.is_true("Failed") or job.status.is_true("Complete")


def _name(obj: _Replicated | Job) -> str:
    """Such as `deployment/shop/web`. A Job goes by its CronJob's name, and a ReplicaSet by its Deployment's."""
    if written := written_name(obj.spec.template.metadata, obj.metadata.namespace):
        return written
    if isinstance(obj, Job | ReplicaSet) and (owner := obj.controller):
        return f"{owner.kind.lower()}/{obj.metadata.namespace}/{owner.name}"
    return f"{type(obj).__name__.lower()}/{obj.key}"


def node_lifetimes(cluster: SimCluster) -> NodeLifetimes:
    """How long each instance has lived. One from a dump counts from its own launch, before the run."""
    nodes = sorted(_lifetimes(cluster), key=lambda node: (not node.removed, node.seconds, node.node))
    ended = [node.seconds for node in nodes if node.removed]
    return (
        NodeLifetimes(ended[0], statistics.median_low(ended), ended[-1], nodes) if ended else NodeLifetimes(nodes=nodes)
    )


def _lifetimes(cluster: SimCluster) -> Iterator[NodeLifetime]:
    for machine in cluster.provider.machines.values():
        lived = (machine.gone_at or cluster.clock.now()) - machine.instance.launched_at
        seconds, removed = round(max(lived.total_seconds(), 0), 1), machine.gone_at is not None
        yield NodeLifetime(machine.node_name, machine.offering.instance_type, seconds, removed)
