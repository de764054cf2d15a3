"""How ReplicaSets release the pods that their selectors no longer match, and adopt those that have no controller."""

from collections import defaultdict
from collections.abc import Callable

from nodesmith.api import kinds
from nodesmith.api.core.pods import TEMPLATE_HASH, Pod
from nodesmith.api.core.selectors import LabelSelector
from nodesmith.api.core.workloads import ReplicaSet
from nodesmith.api.kinds import REPLICA_SET
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import owner_reference
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.workloads.base import is_active
from nodesmith.sim.observer import WORKLOADS

_Group = tuple[str, str]
"""A namespace, and a template hash or nothing. A selector that names a hash need not look at any other pod."""


class PodAdoption:
    """The part of the ReplicaSet controller that settles which pods are whose. `wake` is given a ReplicaSet's key."""

    def __init__(self, server: ApiServer, wake: Callable[[str], None]) -> None:
        self._server, self._wake = server, wake
        self._sets: defaultdict[_Group, dict[str, None]] = defaultdict(dict)
        self._orphans: defaultdict[_Group, dict[str, Pod]] = defaultdict(dict)
        self._relabelled: defaultdict[str, list[str]] = defaultdict(list)  # by the UID of their ReplicaSet
        server.subscribe(REPLICA_SET, self._replica_set_changed)
        server.subscribe(kinds.POD, self._pod_changed)

    def release_and_adopt(self, owner: ReplicaSet) -> None:
        uid, selector = owner.metadata.uid, owner.spec.selector
        relabelled = self._relabelled.pop(uid, ())
        if selector == LabelSelector() or not selector.matches(owner.spec.template.metadata.labels):
            return  # a manifest written for a simulation may have a selector that no API server would take
        for key in relabelled:
            if (pod := self._server.get(kinds.POD, key)) and not selector.matches(pod.metadata.labels):
                self._set_controller(pod, uid)
        for pod in [pod for pod in self._orphans[_group_of(owner)].values() if selector.matches(pod.metadata.labels)]:
            self._set_controller(pod, uid, owner_reference(REPLICA_SET, owner))

    def _set_controller(self, pod: Pod, uid: str, *reference: Json) -> None:
        before = self._server.body(kinds.POD, pod.key)["metadata"].get("ownerReferences", ())
        owners = [*reference, *(other for other in before if other.get("uid") != uid)]
        self._server.patch(kinds.POD, pod.key, {"metadata": {"ownerReferences": owners}}, WORKLOADS)

    def _replica_set_changed(self, old: ReplicaSet | None, new: ReplicaSet | None) -> None:
        if old:
            del self._sets[_group_of(old)][old.key]
        if new:
            self._sets[_group_of(new)][new.key] = None

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and not old.controller:
            for group in _groups_of(old):
                self._orphans[group].pop(old.key, None)
        if new is None or not is_active(new):
            return
        relabelled = old is not None and old.metadata.labels != new.metadata.labels
        if (owner := new.controller) is None:
            for group in _groups_of(new):
                self._orphans[group][new.key] = new
                for key in self._sets[group] if old is None or old.controller or relabelled else ():
                    self._wake(key)
        elif relabelled and owner.kind == REPLICA_SET.name:
            self._relabelled[owner.uid].append(new.key)
            self._wake(f"{new.metadata.namespace}/{owner.name}")


def _group_of(owner: ReplicaSet) -> _Group:
    return owner.metadata.namespace, owner.spec.selector.match_labels.get(TEMPLATE_HASH, "")


def _groups_of(pod: Pod) -> tuple[_Group, _Group]:
    return (pod.metadata.namespace, ""), (pod.metadata.namespace, pod.metadata.labels.get(TEMPLATE_HASH, ""))
