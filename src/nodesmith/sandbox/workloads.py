"""Workloads that have fewer running pods than they ask for."""

from dataclasses import dataclass

from nodesmith.api.kinds import Kind
from nodesmith.api.meta import ConditionedStatus, Object, Record
from nodesmith.kube.port import KubeApi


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
class Shortfall:
    name: str
    uid: str
    running: int
    wanted: int
    failure: str
    """Why its pods cannot be created, if its status says."""


async def list_shortfalls(api: KubeApi) -> list[Shortfall]:
    shortfalls = []
    for kind in _KINDS:
        for workload in (await api.list(kind)).items:
            if workload.deleting or (kind.name == "ReplicaSet" and workload.controller):
                continue
            running, wanted = _progress(kind.name, workload)
            unseen = kind.name != "Job" and workload.status.observed_generation < workload.metadata.generation
            if running < wanted or unseen:
                failure = workload.status.condition("ReplicaFailure")
                name = f"{kind.name.lower()}/{workload.key}"
                shortfalls.append(
                    Shortfall(name, workload.metadata.uid, running, wanted, failure.message if failure else "")
                )
    return shortfalls


def _progress(kind: str, workload: _Workload) -> tuple[int, int]:
    spec, status = workload.spec, workload.status
    if kind == "DaemonSet":
        return status.number_ready, status.desired_number_scheduled
    if kind == "Job":  # near its end a Job runs fewer pods than its parallelism, so one is enough
        return status.ready, 0 if spec.suspend or status.is_true("Complete") else min(1, spec.parallelism)
    return status.ready_replicas, spec.replicas
