"""Typed objects by kind and key, as a cluster would hold them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, cast

from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodSpec, PodStatus
from nodesmith.api.core.storage import DEFAULT_CLASS, PersistentVolumeClaim
from nodesmith.api.karpenter import READY
from nodesmith.api.kinds import PRIORITY_CLASS, Kind, T
from nodesmith.api.meta import Condition, Object, ObjectMeta

_NAMESPACE_NAME = "kubernetes.io/metadata.name"
_SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_UNSCHEDULABLE = PodStatus((Condition("PodScheduled", "False", "Unschedulable"),))


class ObjectsByKind:
    def __init__(self, now: datetime) -> None:
        self.now = now
        self.tables: dict[Kind[Object], dict[str, Any]] = {}

    def all(self, kind: Kind[T]) -> list[T]:
        """In the order of their keys, so that the order of the files does not matter."""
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
            obj = self._node(obj)
        elif isinstance(obj, PersistentVolumeClaim) and obj.spec.storage_class_name is None:
            obj = replace(obj, spec=replace(obj.spec, storage_class_name=self._default_storage_class()))
        self.put(kind, obj)

    def name_namespaces(self) -> None:
        """Each namespace exists, and has its name as a label."""
        with_pods = kinds.POD, kinds.DAEMON_SET, kinds.CAPACITY_BUFFER
        used = {obj.metadata.namespace for kind in with_pods for obj in self.each(kind)}
        for name in sorted(used | set(self.tables.get(kinds.NAMESPACE, ()))):
            meta = (self.get(kinds.NAMESPACE, name) or Object(ObjectMeta(name))).metadata
            self.put(kinds.NAMESPACE, Object(replace(meta, labels=meta.labels | {_NAMESPACE_NAME: name})))

    def _pod(self, pod: Pod) -> Pod:
        status = pod.status
        if not pod.spec.node_name:
            status = status if status.conditions or pod.finished else _UNSCHEDULABLE
        elif status == PodStatus() or (status.phase == "Running" and not status.conditions):
            status = replace(status, phase="Running", conditions=(Condition(READY, "True"),))
        return replace(pod, spec=self._with_priority(pod.spec), status=status)

    def _with_priority(self, spec: PodSpec) -> PodSpec:
        name = spec.priority_class_name
        for found in () if spec.priority else self.each(PRIORITY_CLASS):
            if found.name == name if name else found.global_default:
                return replace(spec, priority=found.value, preemption_policy=found.preemption_policy)
        return replace(spec, priority=_SYSTEM_PRIORITIES[name]) if name in _SYSTEM_PRIORITIES else spec

    def _node(self, node: Node) -> Node:
        meta, status = node.metadata, node.status
        return replace(
            node,
            metadata=replace(meta, labels={keys.HOSTNAME: meta.name} | meta.labels),
            status=replace(
                status,
                conditions=status.conditions or (Condition(READY, "True", last_transition_time=self.now),),
                capacity=status.capacity or status.allocatable,
                allocatable=status.allocatable or status.capacity,
            ),
        )

    def _default_storage_class(self) -> str | None:
        defaults = (c for c in self.each(kinds.STORAGE_CLASS) if c.metadata.annotations.get(DEFAULT_CLASS) == "true")
        return max(defaults, key=lambda found: found.age_order, default=Object()).name or None
