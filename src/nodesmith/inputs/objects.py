"""Typed objects by kind and key, as a cluster would hold them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodStatus
from nodesmith.api.core.storage import PersistentVolumeClaim
from nodesmith.api.karpenter import READY, NodeClaim, NodePool
from nodesmith.api.kinds import PRIORITY_CLASS, Kind, T
from nodesmith.api.meta import Condition, Object, ObjectMeta
from nodesmith.api.unstructured import merged, without_nulls
from nodesmith.inputs.claims import claim_of, marks_of_launch
from nodesmith.inputs.defaults import NAMESPACE_LABEL, default_storage_class, priority_class_for, running_node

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
        elif isinstance(obj, Node) and not _has_kubelets_fields(obj):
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


def _has_kubelets_fields(node: Node) -> bool:
    status = node.status
    return bool(keys.HOSTNAME in node.metadata.labels and status.conditions and status.capacity and status.allocatable)
