"""Objects as a cluster would hold them, with what its API server, kubelets and controllers add to them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol, cast

import msgspec
from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodStatus
from nodesmith.api.core.storage import DEFAULT_CLASS, NO_PROVISIONER, PersistentVolumeClaim, StorageClass
from nodesmith.api.core.workloads import PdbCondition, PdbSpec, PdbStatus, PriorityClass
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import INITIALIZED, LAUNCHED, READY, REGISTERED, NodeClaim, NodeClass, NodePool
from nodesmith.api.kinds import PRIORITY_CLASS, Kind, T
from nodesmith.api.meta import Condition, Json, Object, ObjectMeta, OwnerReference
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import merged, owner_reference, share_of, without_nulls
from nodesmith.api.validation import pool_problems
from nodesmith.inputs.items import Warn

_UNSCHEDULABLE = PodStatus((Condition("PodScheduled", "False", "Unschedulable"),))


class ObjectsByKind:
    """Typed objects by kind and key, which are given the API server's defaults as they are admitted."""

    def __init__(self, now: datetime) -> None:
        self.now = now
        self.tables: dict[Kind[Object], dict[str, Any]] = {}

    def all(self, kind: Kind[T]) -> list[T]:
        """Returns the objects in the order of their keys, so that the order of the files does not matter."""
        table = self.tables.get(kind, {})
        return [table[key] for key in sorted(table)]

    def each(self, kind: Kind[T]) -> Iterator[T]:
        return iter(self.tables.get(kind, {}).values())

    def get(self, kind: Kind[T], key: str) -> T | None:
        return cast(T | None, self.tables.get(kind, {}).get(key))

    def put(self, kind: Kind[Object], obj: Object) -> None:
        self.tables.setdefault(kind, {})[obj.key] = obj

    def admit(self, kind: Kind[Object], obj: Object) -> None:
        """Puts it, with what the cluster would add if it is hand-written. Classes must be admitted first."""
        meta = obj.metadata
        namespace = (meta.namespace or "default") if kind.namespaced else ""
        if namespace != meta.namespace or not meta.uid:
            uid = meta.uid or f"{kind.name}/{namespace}/{meta.name}"
            obj = replace(obj, metadata=replace(meta, namespace=namespace, uid=uid))
        if isinstance(obj, Pod) and not meta.uid:
            obj = self._pod(obj)
        elif isinstance(obj, Node):
            status = obj.status
            if not (keys.HOSTNAME in meta.labels and status.conditions and status.capacity and status.allocatable):
                obj = msgspec.convert(running_node(msgspec.to_builtins(obj), self.now.isoformat()), Node)
        elif isinstance(obj, PersistentVolumeClaim) and obj.spec.storage_class_name is None:
            default = default_storage_class(self.each(kinds.STORAGE_CLASS))
            obj = replace(obj, spec=replace(obj.spec, storage_class_name=default))
        self.put(kind, obj)

    def add_claim(self, node: Node, pool: NodePool) -> None:
        """Leaves things as if the pool had launched the node."""
        claim = msgspec.convert(without_nulls(claim_of(node, pool, self.now)), NodeClaim)
        self.admit(kinds.NODE_CLAIM, claim)
        self.put(kinds.NODE, msgspec.convert(merged(msgspec.to_builtins(node), marks_of_launch(node, claim)), Node))

    def name_namespaces(self) -> None:
        """Makes each namespace exist, with its name as a label."""
        with_pods = kinds.POD, kinds.DAEMON_SET, kinds.CAPACITY_BUFFER
        used = {obj.metadata.namespace for kind in with_pods for obj in self.each(kind)}
        for name in sorted(used | set(self.tables.get(kinds.NAMESPACE, ()))):
            meta = (self.get(kinds.NAMESPACE, name) or Object(ObjectMeta(name))).metadata
            self.put(kinds.NAMESPACE, Object(replace(meta, labels=meta.labels | {NAMESPACE_LABEL: name})))

    def provide_new_volumes(self) -> None:
        """Lets hand-written claims of a class that binds at once have volumes, as they would within seconds.

        The provisioner's choice of zone cannot be known, so it is left to the claims' first pods.
        """
        unbound = [claim for claim in self.each(kinds.VOLUME_CLAIM) if not claim.spec.volume_name]
        stuck = {claim.class_name for claim in unbound if claim.metadata.creation_timestamp}
        for name in {claim.class_name for claim in unbound} - stuck:
            if (found := self.get(kinds.STORAGE_CLASS, name or "")) and found.provisioner != NO_PROVISIONER:
                self.put(kinds.STORAGE_CLASS, replace(found, volume_binding_mode="WaitForFirstConsumer"))

    def _pod(self, pod: Pod) -> Pod:
        status = pod.status
        if not pod.spec.node_name:
            status = status if status.conditions or pod.finished else _UNSCHEDULABLE
        elif status == PodStatus() or (status.phase == "Running" and not status.conditions):
            status = replace(status, phase="Running", conditions=(Condition(READY, "True"),))
        spec = pod.spec
        if not spec.priority and (found := priority_class_for(spec.priority_class_name, self.each(PRIORITY_CLASS))):
            spec = replace(spec, priority=found.value, preemption_policy=found.preemption_policy)
        return replace(pod, spec=spec, status=status)


_OF_THE_NODE_ALONE = (keys.HOSTNAME, keys.REGISTERED, keys.INITIALIZED)


class _Cluster(Protocol):
    def all(self, kind: Kind[T]) -> Sequence[T]: ...


def claim_bare_nodes(
    cluster: _Cluster,
    add_claim: Callable[[Node, NodePool], None],
    class_kind: Kind[NodeClass],
    originals: Mapping[str, NodePool],
    warn: Warn,
) -> None:
    """Gives each node of a pool a claim, if the input has none at all. `originals` are edited pools as they were."""
    if not cluster.all(kinds.NODE_CLAIM):
        before = (replace(pool, spec=originals.get(pool.name, pool).spec) for pool in cluster.all(kinds.NODE_POOL))
        pools = {
            pool.name: pool for pool in before if class_kind.is_named_by(pool.class_ref) and not pool_problems(pool)
        }
        for node in cluster.all(kinds.NODE):
            if (pool := pools.get(node.metadata.labels.get(keys.NODE_POOL, ""))) and not node.deleting:
                add_claim(node, pool)
        if made := some(claim.status.node_name for claim in cluster.all(kinds.NODE_CLAIM)):
            warn(f"the input has no NodeClaims, so they are rebuilt for these nodes: {made}")
    claimed = {claim.status.provider_id for claim in cluster.all(kinds.NODE_CLAIM)} - {""}
    if others := some(node.name for node in cluster.all(kinds.NODE) if node.spec.provider_id not in claimed):
        warn(f"these nodes have no NodeClaim, so they take pods but stay, and are not in the bill: {others}")


def claim_of(node: Node, pool: NodePool, now: datetime) -> Json:
    """Returns the claim that the node would have, had the pool launched it."""
    meta, ref = node.metadata, pool.class_ref
    born = format_time(meta.creation_timestamp or now)
    name = next((owner.name for owner in meta.owner_references if owner.kind == kinds.NODE_CLAIM.name), node.name)
    labels = meta.labels | {keys.class_label(ref.group, ref.kind): ref.name}
    stamp = {keys.POOL_HASH: pool_hash(pool), keys.POOL_HASH_VERSION: HASH_VERSION}
    types = (LAUNCHED, REGISTERED, INITIALIZED, READY)
    return {
        "apiVersion": kinds.NODE_CLAIM.api_version,
        "kind": kinds.NODE_CLAIM.name,
        "metadata": {
            "name": name,
            "creationTimestamp": born,
            "labels": {key: value for key, value in labels.items() if key not in _OF_THE_NODE_ALONE},
            "annotations": stamp | {key: meta.annotations[key] for key in stamp if key in meta.annotations},
            "ownerReferences": [owner_reference(kinds.NODE_POOL, pool) | {"controller": None}],
            "finalizers": [keys.TERMINATION],
        },
        "spec": msgspec.to_builtins(pool.spec.template.spec),
        "status": {
            "nodeName": node.name,
            "providerID": node.spec.provider_id or f"sim://{node.name}",
            "capacity": node.status.capacity,
            "allocatable": node.status.allocatable,
            "conditions": [{"type": t, "status": "True", "reason": t, "lastTransitionTime": born} for t in types],
        },
    }


def marks_of_launch(node: Node, claim: NodeClaim) -> Json:
    """Returns the patch that makes the node that claim's."""
    marks = {
        "labels": claim.metadata.labels | {keys.REGISTERED: "true", keys.INITIALIZED: "true"},
        "ownerReferences": [owner_reference(kinds.NODE_CLAIM, claim) | {"controller": False}],
        "finalizers": list(dict.fromkeys((*node.metadata.finalizers, keys.TERMINATION))),
    }
    return {"metadata": marks, "spec": {"providerID": claim.status.provider_id}}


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
