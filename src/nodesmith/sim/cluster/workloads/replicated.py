"""The simulated controllers of workloads with replicas: Deployments, ReplicaSets and StatefulSets."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import DETACHED
from nodesmith.api.core.pods import TEMPLATE_HASH, Pod
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.core.workloads import Deployment, ReplicaSet, StatefulSet
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import merged, owner_reference, share_of
from nodesmith.inputs.workloads import is_shape_only
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.context import SimContext
from nodesmith.sim.cluster.workloads.adoption import PodAdoption
from nodesmith.sim.cluster.workloads.base import WorkloadController, is_active
from nodesmith.sim.observer import WORKLOADS

LONGEST_NAME = 253
HISTORY = 10  # the default revisionHistoryLimit


class DeploymentController(WorkloadController[Deployment]):
    """The controller that scales a Deployment's ReplicaSets, by rolling update or by recreating."""

    def __init__(self, context: SimContext) -> None:
        super().__init__(context, DEPLOYMENT)
        self._recreating: dict[str, None] = {}
        self._first_templates: dict[str, Json] = {}  # by UID, until the first reconcile
        context.server.subscribe(DEPLOYMENT, self._note_first_template)
        context.server.subscribe(REPLICA_SET, self._replica_set_changed)
        context.server.subscribe(kinds.POD, self._resume_recreating)

    def _note_first_template(self, old: Deployment | None, new: Deployment | None) -> None:
        if new and old is None and not is_shape_only(new):
            self._first_templates[new.metadata.uid] = self.template_of(new)

    def _resume_recreating(self, old: Pod | None, new: Pod | None) -> None:
        # A ReplicaSet's status says nothing of terminating pods.
        while self._recreating and (new is None or new.finished):
            self.queue.add(self._recreating.popitem()[0])

    def _replica_set_changed(self, old: ReplicaSet | None, new: ReplicaSet | None) -> None:
        if (changed := new or old) and (owner := changed.controller):
            self.queue.add(f"{changed.metadata.namespace}/{owner.name}")

    def reconcile(self, owner: Deployment) -> None:
        if is_shape_only(owner):  # a snapshot's, whose pods are replaced by copies
            return
        first = self._first_templates.pop(owner.metadata.uid, None)
        sets = self.server.ownership.owned(owner.metadata.uid, REPLICA_SET) or self._restore_missing(owner, first)
        sets.sort(key=lambda found: -self.context.seconds_since(found.metadata.creation_timestamp))
        template = _unhashed(self.template_of(owner))
        matching = (s for s in sets if _unhashed(self.server.body(REPLICA_SET, s.key)["spec"]["template"]) == template)
        new = next(matching, None)
        if owner.spec.paused:
            if len(active := [s for s in sets if s.spec.replicas] or sets[-1:]) == 1:
                self._scale(active[0], owner.spec.replicas)
            self._report(owner, new, sets)
            return
        if new is None:
            suffix = hashlib.sha256(msgspec.json.encode(template, order="sorted")).hexdigest()[:10]
            new = self.server.create(REPLICA_SET, self._replica_set(owner, suffix), WORKLOADS)
        old = [found for found in sets if found is not new]
        if owner.spec.strategy.type == "Recreate":
            self._recreate(owner, new, old)
        else:
            self._roll(owner, new, old)
        for idle in [found for found in old if not found.spec.replicas and not self.pods_of(found)][:-HISTORY]:
            self.server.delete(REPLICA_SET, idle.key, WORKLOADS)
        self._report(owner, new, sets)

    def _report(self, owner: Deployment, new: ReplicaSet | None, sets: Sequence[ReplicaSet]) -> None:
        self.report(
            owner,
            observedGeneration=owner.metadata.generation,
            replicas=sum(found.status.replicas for found in sets),
            updatedReplicas=new.status.replicas if new else 0,
            availableReplicas=sum(found.status.available_replicas for found in sets),
        )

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

    def _replica_set(self, owner: Deployment, suffix: str, template: Json | None = None) -> Json:
        spec, label = self.server.body(DEPLOYMENT, owner.key)["spec"], {TEMPLATE_HASH: suffix}
        return {
            "metadata": {
                "name": replica_set_name(owner.name, suffix),
                "namespace": owner.metadata.namespace,
                "ownerReferences": [owner_reference(DEPLOYMENT, owner)],
            },
            "spec": {
                "replicas": 0,
                "minReadySeconds": owner.spec.min_ready_seconds,
                "selector": merged(spec.get("selector"), {"matchLabels": label}),
                "template": merged(template or spec["template"], {"metadata": {"labels": label}}),
            },
        }

    def _restore_missing(self, owner: Deployment, template: Json | None) -> list[ReplicaSet]:
        """Rebuilds the ReplicaSets of a dump that holds only a Deployment and its pods, made from that template."""
        sizes: Counter[tuple[str, str]] = Counter()
        for pod in self.server.all(kinds.POD).values():
            if pod.metadata.namespace != owner.metadata.namespace or not is_active(pod):
                continue
            if (parent := pod.controller) and (suffix := pod.metadata.labels.get(TEMPLATE_HASH)):
                if parent.name == replica_set_name(owner.name, suffix) and self.server.ownership.exists(parent):
                    sizes[suffix, parent.uid] += 1
            elif (record := DETACHED.read(pod)) and record.replica_set == replica_set_name(owner.name, record.hash):
                sizes[record.hash, record.replica_set_uid] += 0  # it may be put back
        bodies = (
            merged(self._replica_set(owner, suffix, template), {"metadata": {"uid": uid}, "spec": {"replicas": size}})
            for (suffix, uid), size in sizes.most_common()
        )
        return [self.server.restore(REPLICA_SET, body, WORKLOADS) for body in bodies]


def replica_set_name(deployment: str, suffix: str) -> str:
    return f"{deployment[: LONGEST_NAME - len(suffix) - 1]}-{suffix}"


def _available(replica_set: ReplicaSet) -> int:
    return min(replica_set.spec.replicas, replica_set.status.available_replicas)


def _unhashed(template: Json) -> Json:
    return merged(template, {"metadata": {"labels": {TEMPLATE_HASH: None}}})


_PHASES = {"Unknown": 1, "Running": 2}


class ReplicaSetController(WorkloadController[ReplicaSet]):
    """The controller that keeps a ReplicaSet at its replicas."""

    def __init__(self, context: SimContext) -> None:
        super().__init__(context, REPLICA_SET)
        self._adoption = PodAdoption(context.server, self.queue.add)

    def reconcile(self, owner: ReplicaSet) -> None:
        self._adoption.release_and_adopt(owner)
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
            pods.sort(key=partial(deletion_rank, self.context, self._crowding(owner)), reverse=True)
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


def deletion_rank(context: SimContext, crowding: Mapping[str, int], pod: Pod) -> tuple[int | str, ...]:
    """Ranks a pod for scale-down, lowest first. Ages count by order of magnitude, so ties fall to the UID."""
    age = context.seconds_since(_ready_since(pod) if pod.ready else pod.metadata.creation_timestamp)
    return (
        bool(pod.spec.node_name),
        _PHASES.get(pod.status.phase, 0),
        pod.ready,
        label_integer(pod.metadata.annotations.get(keys.POD_DELETION_COST)) or 0,
        -crowding[pod.spec.node_name],
        int(age * 1e9).bit_length(),
        pod.metadata.uid,
    )


def _ready_since(pod: Pod) -> datetime | None:
    condition = pod.status.condition("Ready")
    return condition.last_transition_time if condition else None


class StatefulSetController(WorkloadController[StatefulSet]):
    """The controller that creates, scales and updates a StatefulSet's pods by their ordinals."""

    def __init__(self, context: SimContext) -> None:
        super().__init__(context, STATEFUL_SET)

    def reconcile(self, owner: StatefulSet) -> None:
        pods = {int(n): pod for pod in self.pods_of(owner) if (n := pod.name.rpartition("-")[2]).isdecimal()}
        self.report(owner, replicas=len(pods), readyReplicas=sum(pod.ready for pod in pods.values()))
        ordered = owner.spec.pod_management_policy != "Parallel"
        for ordinal in range(owner.spec.replicas):
            pod = pods.get(ordinal)
            if pod is None:
                self._create(owner, ordinal)
            elif pod.finished:
                self.delete_pod(pod)
            if ordered and not _serving(pod):
                return
        for ordinal in sorted((n for n in pods if n >= owner.spec.replicas), reverse=True):
            self.delete_pod(pods[ordinal])
            if ordered:
                return
        if owner.spec.update_strategy.type != "OnDelete":
            self._update_one(owner, pods)

    def _update_one(self, owner: StatefulSet, pods: dict[int, Pod]) -> None:
        for ordinal in reversed(range(owner.spec.update_strategy.rolling_update.partition, owner.spec.replicas)):
            pod = pods.get(ordinal)
            if pod and not pod.finished and self.is_outdated(pod):
                self.delete_pod(pod)
                return
            if not _serving(pod):
                return

    def _create(self, owner: StatefulSet, ordinal: int) -> None:
        name = f"{owner.name}-{ordinal}"
        labels = {"statefulset.kubernetes.io/pod-name": name, "apps.kubernetes.io/pod-index": str(ordinal)}
        spec = claim_volumes(self.server, owner, name, WORKLOADS)
        self.create_pod(owner, {"metadata": {"name": name, "labels": labels}, "spec": spec})


def claim_volumes(server: ApiServer, owner: StatefulSet, pod_name: str, author: str) -> Json:
    """Creates the claims that the pod lacks, and returns the part of its spec that mounts them."""
    namespace, pod = owner.metadata.namespace, server.body(STATEFUL_SET, owner.key)["spec"]["template"]["spec"]
    volumes = {volume.get("name"): volume for volume in pod.get("volumes", ())}
    for template in owner.spec.volume_claim_templates:
        volume = template.get("metadata", {}).get("name", "")
        claim = f"{volume}-{pod_name}"
        volumes[volume] = {"name": volume, "persistentVolumeClaim": {"claimName": claim}}
        if server.get(kinds.VOLUME_CLAIM, f"{namespace}/{claim}") is None:
            body = {"metadata": {"name": claim, "namespace": namespace}, "spec": template.get("spec", {})}
            server.create(kinds.VOLUME_CLAIM, body, author)
    return {"volumes": list(volumes.values()) or None}


def _serving(pod: Pod | None) -> bool:
    return pod is not None and pod.ready and not pod.deleting
