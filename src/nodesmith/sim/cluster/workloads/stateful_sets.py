"""The simulated StatefulSet controller."""

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import StatefulSet
from nodesmith.api.kinds import STATEFUL_SET
from nodesmith.api.meta import Json
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.context import SimContext
from nodesmith.sim.cluster.workloads.base import WorkloadController
from nodesmith.sim.observer import WORKLOADS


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
