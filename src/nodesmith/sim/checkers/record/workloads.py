"""Each workload's replicas and Deployment, as the checkers have seen them."""

from collections import defaultdict
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.workloads import Deployment


def is_replica(pod: Pod) -> bool:
    """Whether the pod is one of a workload that serves, and has not been told to stop. It may be detached."""
    owned = pod.controller or pod.detached_from
    is_job = pod.controller is not None and pod.controller.kind == "Job"
    return bool(owned) and pod.is_workload and not (pod.deleting or is_job) and pod.spec.restart_policy == "Always"


class WorkloadTracker:
    """The replicas and the Deployments, by `workload_of`."""

    def __init__(self) -> None:
        self._replicas: dict[str, dict[str, Pod]] = defaultdict(dict)  # then by UID
        self._deployments: dict[str, Deployment] = {}

    def note_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and is_replica(old):
            del self._replicas[workload_of(old)][old.metadata.uid]
        if new and is_replica(new):
            self._replicas[workload_of(new)][new.metadata.uid] = new

    def note_deployment(self, deployment: Deployment, *, gone: bool) -> None:
        self._deployments[workload_key(deployment)] = deployment
        if gone:
            del self._deployments[workload_key(deployment)]

    def deployment_of(self, pod: Pod) -> Deployment | None:
        return None if keys.STANDS_FOR in pod.metadata.annotations else self._deployments.get(workload_of(pod))

    def siblings_of(self, pod: Pod) -> list[Pod]:
        """The workload's other replicas, detached ones included."""
        return [other for uid, other in self._replicas[workload_of(pod)].items() if uid != pod.metadata.uid]

    def available_since(self, detached: Pod, replicas: int = 1) -> datetime | None:
        """When the Deployment has so many available replicas beside its detached pod. That may lie ahead."""
        deployment = self.deployment_of(detached)
        conditions = (pod.status.condition("Ready") for pod in self.siblings_of(detached) if pod.controller)
        ready = sorted(
            c.last_transition_time for c in conditions if c and c.status == "True" and c.last_transition_time
        )
        if deployment is None or not 0 < (wanted := min(replicas, deployment.spec.replicas)) <= len(ready):
            return None
        return ready[wanted - 1] + timedelta(seconds=deployment.spec.min_ready_seconds)


def workload_key(deployment: Deployment) -> str:
    return f"deployment/{deployment.key}"


def rolls_out(deployment: Deployment) -> bool:
    return deployment.status.replicas > deployment.status.updated_replicas
