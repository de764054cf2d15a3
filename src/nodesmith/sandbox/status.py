"""The status of the sandbox's cluster at one moment: its nodes, and the pods and workloads that wait."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.quantity import CPU, MEMORY, Resources, add_resources, parse_quantity
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import ConditionedStatus, Object, OwnerReference, Record
from nodesmith.cluster.pod_needs import pod_requests
from nodesmith.controllers.runtime.events import COMPONENT
from nodesmith.kube.port import KubeApi
from nodesmith.kube.store import Store
from nodesmith.providers.kwok.nodes import PRICE_LABEL


class _Spec(Record, frozen=True):
    replicas: int = 1
    parallelism: int = 1
    suspend: bool = False


class _Status(ConditionedStatus, frozen=True):
    observed_generation: int = 0
    ready_replicas: int = 0
    desired_number_scheduled: int = 0
    number_ready: int = 0
    ready: int = 0


class _Workload(Object, frozen=True):
    spec: _Spec = _Spec()
    status: _Status = _Status()


_KINDS = (
    Kind("apps/v1", "Deployment", "deployments", _Workload, namespaced=True),
    Kind("apps/v1", "StatefulSet", "statefulsets", _Workload, namespaced=True),
    Kind("apps/v1", "DaemonSet", "daemonsets", _Workload, namespaced=True),
    Kind("apps/v1", "ReplicaSet", "replicasets", _Workload, namespaced=True),
    Kind("v1", "ReplicationController", "replicationcontrollers", _Workload, namespaced=True),
    Kind("batch/v1", "Job", "jobs", _Workload, namespaced=True),
)


@dataclass(frozen=True)
class ReplicaShortfall:
    """A workload that has fewer running pods than it asks for."""

    name: str
    uid: str
    running: int
    wanted: int
    failure: str
    """Why its pods cannot be created, if its status says."""


async def list_shortfalls(api: KubeApi) -> list[ReplicaShortfall]:
    shortfalls = []
    for kind in _KINDS:
        for workload in (await api.list(kind)).items:
            if workload.deleting or (kind.name == "ReplicaSet" and workload.controller):
                continue
            running, wanted = _progress(kind.name, workload)
            unseen = kind.name != "Job" and workload.status.observed_generation < workload.metadata.generation
            if running < wanted or unseen:
                failure = condition.message if (condition := workload.status.condition("ReplicaFailure")) else ""
                name = f"{kind.name.lower()}/{workload.key}"
                shortfalls.append(ReplicaShortfall(name, workload.metadata.uid, running, wanted, failure))
    return shortfalls


def _progress(kind: str, workload: _Workload) -> tuple[int, int]:
    spec, status = workload.spec, workload.status
    if kind == "DaemonSet":
        return status.number_ready, status.desired_number_scheduled
    if kind == "Job":  # near its end a Job runs fewer pods than its parallelism, so one is enough
        return status.ready, 0 if spec.suspend or status.is_true("Complete") else min(1, spec.parallelism)
    return status.ready_replicas, spec.replicas


class _Source(Record, frozen=True):
    component: str = ""


class _Event(Object, frozen=True):
    involved_object: OwnerReference = OwnerReference()
    source: _Source = _Source()
    reason: str = ""
    message: str = ""


EVENTS = replace(cast(kinds.Kind[_Event], kinds.EVENT), type=_Event)


@dataclass(frozen=True)
class SandboxNode:
    """One node of the sandbox, as its live view shows it."""

    name: str
    pool: str
    instance_type: str
    zone: str
    capacity_type: str
    price: float | None
    state: str
    pods: int
    cpu_fill: float
    memory_fill: float


@dataclass(frozen=True)
class WaitingWorkload:
    """Pods of one owner that wait for one reason, or a workload that lacks pods."""

    name: str
    count: int
    reason: str


@dataclass(frozen=True)
class SandboxStatus:
    """The sandbox's nodes, and how many of its pods run or wait."""

    nodes: Sequence[SandboxNode]
    launching: int
    running: int
    waiting: Sequence[WaitingWorkload]

    @property
    def bill(self) -> float:
        """Dollars an hour, for the nodes that have a price."""
        return sum(node.price or 0 for node in self.nodes)


def read_status(store: Store, shortfalls: Sequence[ReplicaShortfall]) -> SandboxStatus:
    pods = [pod for pod in store.all(kinds.POD) if not pod.finished and not pod.deleting]
    said = _latest_messages(store.all(EVENTS))
    waiting = _waiting_pods(store, pods, said)
    pods_explain_it = bool(waiting)
    for short in shortfalls:
        failure = short.failure or said.get(short.uid)
        if failure or not pods_explain_it:
            reason = failure or f"{short.running} of {short.wanted} pods run"
            waiting.append(WaitingWorkload(short.name, max(0, short.wanted - short.running), reason))
    nodes = [_node(node, store.pods_on(node.name)) for node in store.all(kinds.NODE)]
    return SandboxStatus(
        nodes=sorted(nodes, key=lambda row: (row.pool, row.zone, row.name)),
        launching=sum(not (claim.deleting or store.nodes_of(claim)) for claim in store.all(kinds.NODE_CLAIM)),
        running=sum(pod.ready for pod in pods),
        waiting=waiting,
    )


def _latest_messages(events: Iterable[_Event]) -> dict[str, str]:
    """By an object's UID, the last thing that our controller said of it, or the last failure to create its pods."""
    telling = [event for event in events if event.source.component == COMPONENT or event.reason == "FailedCreate"]
    telling.sort(key=lambda event: int(event.metadata.resource_version))
    return {event.involved_object.uid: event.message for event in telling}


def _waiting_pods(store: Store, pods: Sequence[Pod], said: dict[str, str]) -> list[WaitingWorkload]:
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    serving = {workload_of(pod): pod for pod in pods if pod.ready and pod.detached_from}
    for pod in sorted((pod for pod in pods if not pod.ready), key=lambda pod: pod.key):
        reason = _why_waiting(store, pod, said)
        if old := serving.get(workload_of(pod)):
            reason += f" (the detached pod {old.name} serves meanwhile)"
        groups[(pod.controller or pod.metadata).uid, reason].append(pod.key)
    return [WaitingWorkload(f"pod/{names[0]}", len(names), reason) for (_, reason), names in groups.items()]


def _why_waiting(store: Store, pod: Pod, said: dict[str, str]) -> str:
    if pod.spec.node_name:
        node = store.get(kinds.NODE, pod.spec.node_name)
        return "starting" if node and node.ready else f"bound to {pod.spec.node_name}, which is not a Ready node"
    scheduled = pod.status.condition("PodScheduled")
    unseen = f"not yet placed by {pod.spec.scheduler_name}"
    return said.get(pod.metadata.uid) or (scheduled.message if scheduled else "") or unseen


def _node(node: Node, pods: Iterable[Pod]) -> SandboxNode:
    labels, live = node.metadata.labels, [pod for pod in pods if not pod.finished]
    requested: Resources = {}
    for pod in live:
        add_resources(requested, pod_requests(pod.spec))

    def fill(resource: str) -> float:
        room = parse_quantity(node.status.allocatable.get(resource, 0), resource)
        return requested.get(resource, 0) / room if room else 0

    return SandboxNode(
        name=node.name,
        pool=labels.get(keys.NODE_POOL, ""),
        instance_type=labels.get(keys.INSTANCE_TYPE, ""),
        zone=labels.get(keys.ZONE, ""),
        capacity_type=labels.get(keys.CAPACITY_TYPE, ""),
        price=_price(node),
        state=_state(node),
        pods=len(live),
        cpu_fill=fill(CPU),
        memory_fill=fill(MEMORY),
    )


def _price(node: Node) -> float | None:
    try:
        return float(node.metadata.labels[PRICE_LABEL])
    except (KeyError, ValueError):
        return None


def _state(node: Node) -> str:
    if node.deleting or among(DISRUPTED_TAINT, node.spec.taints):
        return "leaving"
    if keys.NODE_POOL in node.metadata.labels and not node.initialized:
        return "starting"
    if node.spec.unschedulable:
        return "cordoned"
    return "ready" if node.ready else "not ready"
