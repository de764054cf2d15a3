"""ReplicaSets."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.core.workloads import ReplicaSet
from nodesmith.api.kinds import REPLICA_SET
from nodesmith.sim.cluster.context import SimContext
from nodesmith.sim.cluster.workloads.base import WorkloadController, is_active

_PHASES = {"Unknown": 1, "Running": 2}


class ReplicaSetController(WorkloadController[ReplicaSet]):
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
            pods.sort(key=lambda pod: self._worth(pod, crowding), reverse=True)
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

    def _worth(self, pod: Pod, crowding: Mapping[str, int]) -> tuple[int | str, ...]:
        """The pod with the least goes first. Ages count by their order of magnitude, so ties fall to the UID."""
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
