"""The simulated Deployment and ReplicaSet controllers."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.core.workloads import Deployment, ReplicaSet
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import merged, owner_reference, share_of
from nodesmith.sim.cluster.context import SimContext
from nodesmith.sim.cluster.workloads.base import WorkloadController, is_active
from nodesmith.sim.observer import WORKLOADS

TEMPLATE_HASH = "pod-template-hash"
HISTORY = 10  # the default revisionHistoryLimit


class DeploymentController(WorkloadController[Deployment]):
    """The controller that scales a Deployment's ReplicaSets, by rolling update or by recreating."""

    def __init__(self, context: SimContext) -> None:
        super().__init__(context, DEPLOYMENT)
        self._recreating: dict[str, None] = {}
        context.server.subscribe(REPLICA_SET, self._replica_set_changed)
        context.server.subscribe(kinds.POD, self._resume_recreating)

    def _resume_recreating(self, old: Pod | None, new: Pod | None) -> None:
        # A ReplicaSet's status says nothing of terminating pods.
        while self._recreating and (new is None or new.finished):
            self.queue.add(self._recreating.popitem()[0])

    def _replica_set_changed(self, old: ReplicaSet | None, new: ReplicaSet | None) -> None:
        if (changed := new or old) and (owner := changed.controller):
            self.queue.add(f"{changed.metadata.namespace}/{owner.name}")

    def reconcile(self, owner: Deployment) -> None:
        sets = self.server.ownership.owned(owner.metadata.uid, REPLICA_SET) or self._restore_missing(owner)
        sets.sort(key=lambda found: -self.context.seconds_since(found.metadata.creation_timestamp))
        template = _unhashed(self.template_of(owner))
        matching = (s for s in sets if _unhashed(self.server.body(REPLICA_SET, s.key)["spec"]["template"]) == template)
        new = next(matching, None)
        if owner.spec.paused:
            if len(active := [s for s in sets if s.spec.replicas] or sets[-1:]) == 1:
                self._scale(active[0], owner.spec.replicas)
            return
        new = new or self.server.create(REPLICA_SET, self._replica_set(owner, _hash(template)), WORKLOADS)
        old = [found for found in sets if found is not new]
        if owner.spec.strategy.type == "Recreate":
            self._recreate(owner, new, old)
        else:
            self._roll(owner, new, old)
        for idle in [found for found in old if not found.spec.replicas and not self.pods_of(found)][:-HISTORY]:
            self.server.delete(REPLICA_SET, idle.key, WORKLOADS)
        replicas, available = sum(s.status.replicas for s in sets), sum(s.status.available_replicas for s in sets)
        self.report(owner, replicas=replicas, updatedReplicas=new.status.replicas, availableReplicas=available)

    def _recreate(self, owner: Deployment, new: ReplicaSet, old: Sequence[ReplicaSet]) -> None:
        for found in old:
            self._scale(found, 0)
        if all(pod.finished for found in old for pod in self.pods_of(found)):
            self._scale(new, owner.spec.replicas)
        else:
            self._recreating[owner.key] = None

    def _roll(self, owner: Deployment, new: ReplicaSet, old: Sequence[ReplicaSet]) -> None:
        wanted, limits = owner.spec.replicas, owner.spec.strategy.rolling_update
        surge = share_of(limits.max_surge, wanted, round_up=True)
        unavailable = share_of(limits.max_unavailable, wanted, round_up=False) or int(not surge)
        old_total = sum(found.spec.replicas for found in old)
        lingering = sum(max(found.spec.replicas, found.status.replicas) for found in old)
        size = min(wanted, max(new.spec.replicas, wanted + surge - lingering))
        if size != new.spec.replicas:
            self._scale(new, size)
            return
        # Old pods that are not available go first, as they cost no availability.
        spare = old_total + _available(new) - max(0, wanted - unavailable)
        sizes = [found.spec.replicas for found in old]
        for floors in ([_available(found) for found in old], [0] * len(old)):
            for index, floor in enumerate(floors):
                cut = max(0, min(spare, sizes[index] - floor))
                sizes[index] -= cut
                spare -= cut
        for found, size in zip(old, sizes, strict=True):
            self._scale(found, size)

    def _scale(self, replica_set: ReplicaSet, replicas: int) -> None:
        if replica_set.spec.replicas != replicas:
            self.server.patch(REPLICA_SET, replica_set.key, {"spec": {"replicas": replicas}}, WORKLOADS)

    def _replica_set(self, owner: Deployment, suffix: str) -> Json:
        spec, label = self.server.body(DEPLOYMENT, owner.key)["spec"], {TEMPLATE_HASH: suffix}
        return {
            "metadata": {
                "name": f"{owner.name}-{suffix}",
                "namespace": owner.metadata.namespace,
                "ownerReferences": [owner_reference(DEPLOYMENT, owner)],
            },
            "spec": {
                "replicas": 0,
                "minReadySeconds": owner.spec.min_ready_seconds,
                "selector": merged(spec.get("selector"), {"matchLabels": label}),
                "template": merged(spec["template"], {"metadata": {"labels": label}}),
            },
        }

    def _restore_missing(self, owner: Deployment) -> list[ReplicaSet]:
        """Rebuilds the ReplicaSets of a dump that holds only a Deployment and its pods."""
        sizes = Counter(
            (suffix, parent.uid)
            for pod in self.server.all(kinds.POD).values()
            if (suffix := pod.metadata.labels.get(TEMPLATE_HASH)) and pod.metadata.namespace == owner.metadata.namespace
            if (parent := pod.controller) and parent.name == f"{owner.name}-{suffix}" and is_active(pod)
            if self.server.ownership.exists(parent)
        )
        return [
            self.server.restore(
                REPLICA_SET,
                merged(self._replica_set(owner, suffix), {"metadata": {"uid": uid}, "spec": {"replicas": size}}),
                WORKLOADS,
            )
            for (suffix, uid), size in sizes.most_common()
        ]


def _available(replica_set: ReplicaSet) -> int:
    return min(replica_set.spec.replicas, replica_set.status.available_replicas)


def _unhashed(template: Json) -> Json:
    return merged(template, {"metadata": {"labels": {TEMPLATE_HASH: None}}})


def _hash(template: Json) -> str:
    return hashlib.sha256(msgspec.json.encode(template, order="sorted")).hexdigest()[:10]


_PHASES = {"Unknown": 1, "Running": 2}


class ReplicaSetController(WorkloadController[ReplicaSet]):
    """The controller that keeps a ReplicaSet at its replicas."""

    def __init__(self, context: SimContext) -> None:
        super().__init__(context, REPLICA_SET)

    def reconcile(self, owner: ReplicaSet) -> None:
        pods = [pod for pod in self.pods_of(owner) if is_active(pod)]
        try:
            self._resize(owner, pods)
        finally:  # a refused pod does not keep the status from being written
            self._report(owner, pods)

    def _resize(self, owner: ReplicaSet, pods: list[Pod]) -> None:
        wanted = owner.spec.replicas
        while len(pods) < wanted:
            pods.append(self.create_pod(owner))
        if len(pods) > wanted:
            crowding = self._crowding(owner)
            pods.sort(key=lambda pod: self._deletion_rank(pod, crowding), reverse=True)
            while len(pods) > wanted:
                self.delete_pod(pods.pop())

    def _report(self, owner: ReplicaSet, pods: list[Pod]) -> None:
        ready = [pod for pod in pods if pod.ready]
        warming = []
        if needed := owner.spec.min_ready_seconds:
            warming = [left for pod in ready if (left := needed - self.context.seconds_since(_ready_since(pod))) > 0]
        if warming:
            self.queue.add_after(min(warming), owner.key)
        self.report(owner, replicas=len(pods), readyReplicas=len(ready), availableReplicas=len(ready) - len(warming))

    def _crowding(self, owner: ReplicaSet) -> Counter[str]:
        """By node, the pods of every ReplicaSet of the same Deployment."""
        parent = owner.controller
        siblings = self.server.ownership.owned(parent.uid, REPLICA_SET) if parent else []
        return Counter(pod.spec.node_name for sibling in siblings for pod in self.pods_of(sibling) if is_active(pod))

    def _deletion_rank(self, pod: Pod, crowding: Mapping[str, int]) -> tuple[int | str, ...]:
        """Ranks a pod for scale-down, lowest first. Ages count by order of magnitude, so ties fall to the UID."""
        return (
            bool(pod.spec.node_name),
            _PHASES.get(pod.status.phase, 0),
            pod.ready,
            label_integer(pod.metadata.annotations.get(keys.POD_DELETION_COST)) or 0,
            -crowding[pod.spec.node_name],
            self._magnitude(_ready_since(pod) if pod.ready else pod.metadata.creation_timestamp),
            pod.metadata.uid,
        )

    def _magnitude(self, since: datetime | None) -> int:
        return int(self.context.seconds_since(since) * 1e9).bit_length()


def _ready_since(pod: Pod) -> datetime | None:
    condition = pod.status.condition("Ready")
    return condition.last_transition_time if condition else None
