"""What the controllers of workloads share."""

from abc import ABC, abstractmethod
from typing import Generic

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.unstructured import merged, owner_reference
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.context import ReconcileQueue, SimContext
from nodesmith.sim.observer import WORKLOADS


def controller_of(server: ApiServer, obj: Object, kind: Kind[T]) -> T | None:
    owner = obj.controller
    if owner is None or owner.kind != kind.name:
        return None
    found = server.get(kind, f"{obj.metadata.namespace}/{owner.name}")
    return found if found and found.metadata.uid == owner.uid else None


def is_active(pod: Pod) -> bool:
    return not (pod.deleting or pod.finished)


class WorkloadController(ABC, Generic[T]):
    """The base of the controllers that make pods. It reconciles when a spec or a pod's health changes."""

    def __init__(self, context: SimContext, kind: Kind[T]) -> None:
        self.context, self.server, self.kind = context, context.server, kind
        self.queue = ReconcileQueue(context.timers, kind.name.lower(), self._reconcile_key)
        self.outdated: set[str] = set()  # by the pod's UID
        self._templates: dict[str, Json] = {}
        context.server.subscribe(kind, self._owner_changed)
        context.server.subscribe(kinds.POD, self._pod_changed)

    @abstractmethod
    def reconcile(self, owner: T) -> None: ...

    def pods_of(self, owner: Object) -> list[Pod]:
        return self.server.ownership.owned(owner.metadata.uid, kinds.POD)

    def template_of(self, owner: T) -> Json:
        template: Json = self.server.body(self.kind, owner.key).get("spec", {}).get("template", {})
        return template

    def is_outdated(self, pod: Pod) -> bool:
        """Whether its owner's template has changed since the pod was made."""
        return pod.metadata.uid in self.outdated

    def create_pod(self, owner: T, changes: Json | None = None) -> Pod:
        template = self.template_of(owner)
        meta = template.get("metadata", {}) | {
            "name": "",
            "generateName": f"{owner.name}-",
            "namespace": owner.metadata.namespace,
            "ownerReferences": [owner_reference(self.kind, owner)],
        }
        return self.server.create(kinds.POD, merged(template | {"metadata": meta}, changes or {}), WORKLOADS)

    def delete_pod(self, pod: Pod) -> None:
        self.server.delete(kinds.POD, pod.key, WORKLOADS)

    def report(self, owner: T, **status: object) -> None:
        self.server.patch(self.kind, owner.key, {"status": status}, WORKLOADS, status=True)

    def _reconcile_key(self, key: str) -> None:
        if (owner := self.server.get(self.kind, key)) and not owner.deleting:
            self.reconcile(owner)

    def _owner_changed(self, old: T | None, new: T | None) -> None:
        if new and (old is None or old.metadata.generation != new.metadata.generation):
            template = self.template_of(new)
            if self._templates.setdefault(new.metadata.uid, template) != template:
                self._templates[new.metadata.uid] = template
                self.outdated.update(pod.metadata.uid for pod in self.pods_of(new))
            self.queue.add(new.key)
        elif old and new is None:
            del self._templates[old.metadata.uid]

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and new is None:
            self.outdated.discard(old.metadata.uid)
        if old and new and _health(old) == _health(new) and old.controller == new.controller:
            return
        for pod in (old, new):  # a pod that changes hands concerns both owners
            if pod and (owner := pod.controller) and owner.kind == self.kind.name:
                self.queue.add(f"{pod.metadata.namespace}/{owner.name}")


def _health(pod: Pod) -> tuple[bool, bool, bool]:
    return pod.deleting, pod.finished, pod.ready
