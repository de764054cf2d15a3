"""What runs on top of the control plane: the controller, and stand-ins for every kubelet and storage driver.

No container runs. Nodes get no address, and pods get one that leads nowhere.
"""

import asyncio
import math
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Network
from pathlib import Path
from typing import cast
from uuid import UUID

import msgspec
import structlog
from msgspec import field
from structlog.typing import FilteringBoundLogger, Processor

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import format_time, parse_optional_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Container, Pod
from nodesmith.api.core.storage import PersistentVolumeClaim
from nodesmith.api.core.taints import Taint, among
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Condition, Json, Object
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.kube.client import connect
from nodesmith.kube.informer import keep_current
from nodesmith.kube.port import AlreadyExists, ApiError, KubeApi, if_unchanged
from nodesmith.kube.store import Store
from nodesmith.sandbox.control_plane import ControlPlane
from nodesmith.sandbox.programs import free_ports
from nodesmith.sandbox.status import EVENTS, SandboxStatus, list_shortfalls, read_status

NODESMITH = (sys.executable, "-m", "nodesmith", "run", "--provider", "kwok")
SECONDS_BETWEEN_REPORTS = 0.5
STARTUP_TAINT_SECONDS = 2.0
JOB_SECONDS = 5.0
# A pod without an address is in no EndpointSlice. This range is reserved, and the API server can dial none of it.
POD_ADDRESSES = IPv4Network("240.0.0.0/5")
# Pods that were written for kwok's stages behave as they do there.
STOP_DELAY = "pod-delete.stage.kwok.x-k8s.io/delay"
STAGE, UNHEALTHY = "kwok.x-k8s.io/stage", "unhealthy"
# kube-controller-manager and kube-scheduler set these when a claim is ready for its driver.
_DRIVER = "volume.kubernetes.io/storage-provisioner"
_SELECTED_NODE = "volume.kubernetes.io/selected-node"


def start_controller(
    plane: ControlPlane, log_file: Path, catalogue: Path | None = None, command: Sequence[str] = NODESMITH
) -> None:
    """Starts a controller on this control plane, by Karpenter's variables. Others in our environment tune it."""
    metrics_port, health_port = free_ports(2)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")}
    env = inherited | {
        "KUBECONFIG": str(plane.kubeconfig),
        "DISABLE_LEADER_ELECTION": "true",
        "BIND_ADDRESS": "127.0.0.1",
        "METRICS_PORT": str(metrics_port),
        "HEALTH_PROBE_PORT": str(health_port),
    }
    if catalogue:
        env["INSTANCE_TYPES_FILE_PATH"] = str(catalogue)
    plane.processes.start("the controller", command, env, log_file)


async def run_stand_ins(
    plane: ControlPlane, log_file: Path, finished: Callable[[SandboxStatus], bool], *, keep_startup_taints: bool = False
) -> None:
    """Plays the kubelets and storage drivers, and reports the status until `finished` returns true.

    Raises SandboxError if one of the control plane's processes ends.
    """

    async def report(api: KubeApi, store: Store, log: FilteringBoundLogger) -> None:
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_REPORTS)
            try:
                shortfalls = await list_shortfalls(api)
            except ApiError as error:
                log.warning("could not list the workloads", error=str(error))
            else:
                if finished(read_status(store, shortfalls)):
                    return

    await run_with_stand_ins(plane, log_file, report, keep_startup_taints=keep_startup_taints)


async def run_with_stand_ins(
    plane: ControlPlane,
    log_file: Path,
    work: Callable[[KubeApi, Store, FilteringBoundLogger], Coroutine[None, None, None]],
    *,
    keep_startup_taints: bool = False,
) -> None:
    """Plays the kubelets and storage drivers until `work` returns. It is given their client, watches and log.

    Raises SandboxError if one of the control plane's processes ends.
    """

    async def check_processes() -> None:
        while True:
            plane.processes.check()
            await asyncio.sleep(SECONDS_BETWEEN_REPORTS)

    with log_file.open("a", encoding="utf-8") as stream:
        steps: list[Processor] = [structlog.processors.add_log_level, structlog.processors.JSONRenderer()]
        log = structlog.wrap_logger(structlog.WriteLogger(stream), steps).bind(logger="sandbox")
        async with connect(plane.kubeconfig, log=log) as api:
            store = Store(EVENTS)  # in the place of a node class, which the sandbox has no need of
            watched = (*StandInKubelets.WATCHED, *StandInVolumeProvisioner.WATCHED, EVENTS)
            jobs = [
                *(keep_current(api, store, kind, log) for kind in watched),
                StandInKubelets(api, store, log, keep_startup_taints=keep_startup_taints).run(),
                StandInVolumeProvisioner(api, store, log).run(),
                check_processes(),
                work(api, store, log),
            ]
            tasks = [asyncio.create_task(job) for job in jobs]
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)


@dataclass(frozen=True)
class _QueueContext:
    log: FilteringBoundLogger
    metrics: Metrics
    current: bool = True  # a stand-in acts on one object at a time, so it need not wait for every watch


def _queue_of(
    store: Store, kind: Kind[T], work: Callable[[T], Awaitable[None]], log: FilteringBoundLogger
) -> WorkQueue:
    """A queue that calls `work` with the latest state of each object of the kind, whenever that changes."""

    async def reconcile(key: str) -> None:
        if obj := store.get(kind, key):
            await work(obj)

    queue = WorkQueue(_QueueContext(log, Metrics()), f"stand-in.{kind.plural}", reconcile)
    store.subscribe(kind, lambda _, new: queue.add(new.key) if new else None)
    return queue


class StandInKubelets:
    """Plays every kubelet: it makes nodes Ready, lifts startup taints, and starts and stops pods."""

    WATCHED = (kinds.NODE, kinds.NODE_CLAIM, kinds.POD)

    def __init__(
        self, api: KubeApi, store: Store, log: FilteringBoundLogger, *, keep_startup_taints: bool = False
    ) -> None:
        self._api, self._store, self._log = api, store, log
        self._keep_startup_taints = keep_startup_taints
        self._nodes = _queue_of(store, kinds.NODE, self._reconcile_node, log)
        self._pods = _queue_of(store, kinds.POD, self._reconcile_pod, log)
        store.subscribe(kinds.NODE, self._node_changed)
        store.subscribe(kinds.NODE_CLAIM, self._claim_changed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._nodes.run())
            loops.create_task(self._pods.run())

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new and new.ready and not (old and old.ready):
            for pod in self._store.pods_on(new.name):
                self._pods.add(pod.key)

    def _claim_changed(self, _: NodeClaim | None, new: NodeClaim | None) -> None:
        for node in self._store.nodes_of(new) if new else ():
            self._nodes.add(node.key)

    async def _reconcile_node(self, node: Node) -> None:
        ready = node.status.condition("Ready")
        if ready is None:  # a condition that the user has set stays
            conditions = _conditions(node.status.conditions, "KubeletReady", Ready=True)
            status = {"phase": "Running", "conditions": conditions}
            await self._api.patch(kinds.NODE, node.key, if_unchanged(node, status=status), status=True)
        elif node.ready:
            lifted = self._startup_taints_due(node, ready)
            kept = [taint for taint in node.spec.taints if taint.key != keys.NOT_READY and not among(taint, lifted)]
            if len(kept) < len(node.spec.taints):
                spec = {"taints": msgspec.to_builtins(kept)}
                await self._api.patch(kinds.NODE, node.key, if_unchanged(node, spec=spec))

    def _startup_taints_due(self, node: Node, ready: Condition) -> Sequence[Taint]:
        claim = self._store.claim_of(node)
        if self._keep_startup_taints or claim is None or not claim.spec.startup_taints or node.initialized:
            return ()
        if (left := _seconds_left(ready.last_transition_time, STARTUP_TAINT_SECONDS)) > 0:
            self._nodes.add_after(node.key, timedelta(seconds=left))
            return ()
        return claim.spec.startup_taints

    async def _reconcile_pod(self, pod: Pod) -> None:
        node = self._store.get(kinds.NODE, pod.spec.node_name)
        if node is None or not node.ready:
            return
        if pod.deleting:
            await self._stop(pod)
        elif pod.status.phase == "Pending":
            bound = pod.status.condition("PodScheduled")
            since = bound.last_transition_time if bound else pod.metadata.creation_timestamp
            if self._is_due(pod, since, self._seconds_in(pod, keys.START_TIME, 0)):
                await self._report(pod, "Unknown" if pod.metadata.labels.get(STAGE) == UNHEALTHY else "Running")
        elif pod.status.phase == "Running":
            usual = JOB_SECONDS if pod.controller and pod.controller.kind == "Job" else math.inf
            if self._is_due(pod, pod.status.start_time, self._seconds_in(pod, keys.RUN_TIME, usual)):
                await self._report(pod, "Succeeded")

    async def _stop(self, pod: Pod) -> None:
        # The deletion's timestamp is the end of the grace period, which cuts the delay short.
        early = min(0, self._seconds_in(pod, STOP_DELAY, 0) - (pod.metadata.deletion_grace_period_seconds or 0))
        if not self._is_due(pod, pod.metadata.deletion_timestamp, early):
            return
        if pod.metadata.finalizers and not pod.finished:  # a Job may wait for its pod's last phase
            await self._report(pod, "Failed")
        elif pod.metadata.deletion_grace_period_seconds:
            await self._api.delete(kinds.POD, pod.key, uid=pod.metadata.uid, grace_seconds=0)

    def _is_due(self, pod: Pod, since: datetime | None, seconds: float) -> bool:
        """Whether those seconds have passed. If not, the pod is queued for when they have."""
        if seconds == math.inf:
            return False
        if (left := _seconds_left(since, seconds)) > 0:
            self._pods.add_after(pod.key, timedelta(seconds=left))
        return left <= 0

    def _seconds_in(self, pod: Pod, annotation: str, default: float) -> float:
        """The duration in one of the pod's annotations, where `Never` is infinite."""
        if annotation not in pod.metadata.annotations:
            return default
        try:
            duration = parse_optional_duration(pod.metadata.annotations[annotation])
        except ValueError as error:
            self._log.warning("ignoring an annotation", pod=pod.key, annotation=annotation, error=str(error))
            return default
        return math.inf if duration is None else duration.total_seconds()

    async def _report(self, pod: Pod, phase: str) -> None:
        runs = phase == "Running"
        exit_code = {"Succeeded": 0, "Failed": 143}.get(phase)
        address = str(POD_ADDRESSES[UUID(pod.metadata.uid).int % POD_ADDRESSES.num_addresses])
        status = {
            "phase": phase,
            "podIP": address,
            "podIPs": [{"ip": address}],
            "startTime": format_time(pod.status.start_time or datetime.now(UTC)),
            "conditions": _conditions(pod.status.conditions, "", Initialized=True, ContainersReady=runs, Ready=runs),
            "containerStatuses": [_container_status(container, exit_code) for container in pod.spec.containers],
            "initContainerStatuses": [
                _container_status(container, exit_code if container.restart_policy == "Always" else 0)
                for container in pod.spec.init_containers
            ],
        }
        await self._api.patch(kinds.POD, pod.key, if_unchanged(pod, status=status), status=True)


def _seconds_left(since: datetime | None, seconds: float) -> float:
    return seconds - (datetime.now(UTC) - since).total_seconds() if since else 0


def _conditions(current: Sequence[Condition], reason: str, **truths: bool) -> list[Json]:
    now = format_time(datetime.now(UTC))
    return [msgspec.to_builtins(condition) for condition in current if condition.type not in truths] + [
        {"type": type_, "status": str(truth), "reason": reason, "lastTransitionTime": now}
        for type_, truth in truths.items()
    ]


def _container_status(container: Container, exit_code: int | None) -> Json:
    now, runs = format_time(datetime.now(UTC)), exit_code is None
    ended = {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed", "finishedAt": now}
    state = {"running": {"startedAt": now}} if runs else {"terminated": ended}
    return {"name": container.name, "ready": runs, "started": runs, "restartCount": 0, "state": state}


class _WholeClaim(Object, frozen=True):
    spec: Json = field(default_factory=dict)


_WHOLE_CLAIM = replace(cast(kinds.Kind[_WholeClaim], kinds.VOLUME_CLAIM), type=_WholeClaim)


class StandInVolumeProvisioner:
    """Plays every storage driver. Like a cloud disk, each volume is tied to the zone of its first node."""

    WATCHED = (kinds.VOLUME_CLAIM,)

    def __init__(self, api: KubeApi, store: Store, log: FilteringBoundLogger) -> None:
        self._api = api
        self.run = _queue_of(store, kinds.VOLUME_CLAIM, self._provision, log).run

    async def _provision(self, claim: PersistentVolumeClaim) -> None:
        meta = claim.metadata
        if claim.spec.volume_name or claim.deleting or _DRIVER not in meta.annotations:
            return
        name, wanted = f"pvc-{meta.uid}", (await self._api.get(_WHOLE_CLAIM, claim.key)).spec
        spec = {key: wanted[key] for key in ("accessModes", "storageClassName", "volumeMode") if key in wanted} | {
            "capacity": wanted["resources"]["requests"],
            "claimRef": {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid},
            "csi": {"driver": meta.annotations[_DRIVER].replace("/", "."), "volumeHandle": name},
        }
        if zone := await self._zone_of(claim):
            term = {"matchExpressions": [{"key": keys.ZONE, "operator": "In", "values": [zone]}]}
            spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
        with suppress(AlreadyExists):
            await self._api.create(kinds.VOLUME, {"metadata": {"name": name}, "spec": spec})

    async def _zone_of(self, claim: PersistentVolumeClaim) -> str | None:
        node_name = claim.metadata.annotations.get(_SELECTED_NODE)
        if node_name is None or "ReadWriteMany" in claim.spec.access_modes:  # shared file systems span zones
            return None
        return (await self._api.get(kinds.NODE, node_name)).metadata.labels.get(keys.ZONE)
