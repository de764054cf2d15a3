"""What the API server, the kubelet and the disruption controller add to objects, for the loader and the simulator."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import UTC, datetime

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import DEFAULT_CLASS, StorageClass
from nodesmith.api.core.workloads import PdbCondition, PdbSpec, PdbStatus, PriorityClass
from nodesmith.api.meta import Json, Object, ObjectMeta, OwnerReference
from nodesmith.api.unstructured import share_of

DEFAULT_START = datetime(2026, 1, 6, 12, tzinfo=UTC)
"""The time in a cluster whose input tells of none."""
NAMESPACE_LABEL = "kubernetes.io/metadata.name"
KUBELET_READY = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
SYSTEM_PRIORITY_CLASSES = (
    PriorityClass(ObjectMeta("system-cluster-critical"), 2_000_000_000),
    PriorityClass(ObjectMeta("system-node-critical"), 2_000_001_000),
)
SYNC_FAILED = PdbCondition("DisruptionAllowed", "SyncFailed")

ScaleOf = Callable[[OwnerReference, Pod], tuple[Hashable, int] | None]
"""Gives the identity and the replicas of the workload that owns a pod, or None if that has no scale subresource."""


def priority_class_for(name: str, classes: Iterable[PriorityClass]) -> PriorityClass | None:
    """Returns the class that a pod names, or the global default if it names none."""
    known = (*classes, *SYSTEM_PRIORITY_CLASSES)
    return next((found for found in known if (found.name == name if name else found.global_default)), None)


def default_storage_class(classes: Iterable[StorageClass]) -> str | None:
    """Returns the name of the newest class that is marked as the default."""
    defaults = (found for found in classes if found.metadata.annotations.get(DEFAULT_CLASS) == "true")
    return max(defaults, key=lambda found: found.age_order, default=Object()).name or None


def running_node(body: Json, now: str) -> Json:
    """Returns a hand-written Node with what its kubelet would have added."""
    meta, status = body["metadata"], body.get("status", {})
    sizes = {"capacity": status.get("allocatable", {}), "allocatable": status.get("capacity", {})}
    return body | {
        "metadata": meta | {"labels": {keys.HOSTNAME: meta.get("name", "")[:63]} | meta.get("labels", {})},
        "status": sizes | {"conditions": [KUBELET_READY | {"lastTransitionTime": now}]} | status,
    }


def pdb_status(spec: PdbSpec, generation: int, pods: Sequence[Pod], healthy: int, scale_of: ScaleOf) -> PdbStatus:
    """Returns the status of a budget that selects these pods.

    Only a whole `minAvailable` counts the pods themselves. Any other limit is taken from their owners' replicas, so a
    pod without an owner adds nothing, and an owner without a scale, such as a Job, makes the budget allow nothing.
    """
    if isinstance(spec.min_available, int):
        expected, desired = len(pods), spec.min_available
    elif spec.min_available is None and spec.max_unavailable is None:
        expected = desired = 0
    else:
        owned = {owner: pod for pod in pods if (owner := pod.controller)}
        scales = [scale_of(owner, pod) for owner, pod in owned.items()]
        if None in scales:
            return PdbStatus(conditions=(SYNC_FAILED,))
        expected = sum(dict(filter(None, scales)).values())
        if spec.max_unavailable is not None:
            desired = max(0, expected - share_of(spec.max_unavailable, expected, round_up=True))
        else:
            desired = share_of(spec.min_available or 0, expected, round_up=True)
    return PdbStatus(generation, max(0, healthy - desired) if expected else 0, healthy, desired, expected)
