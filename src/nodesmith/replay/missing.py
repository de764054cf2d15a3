"""What a replay loses with each metric that it can do without."""

from collections.abc import Iterable

from nodesmith.api.kinds import DAEMON_SET, DEPLOYMENT, STATEFUL_SET
from nodesmith.replay import jobs, nodes, pod_ends, replicas
from nodesmith.replay.notes import Notes
from nodesmith.replay.series import SeriesReader
from nodesmith.replay.templates import Owner

_BY_PODS = "that appears later counts from its first pod, or else from the start"
_WITH_WAITS = "a Job's time includes its pods' waits for nodes"
_WITHOUT = {
    replicas.REPLICAS[DEPLOYMENT.name]: "no Deployment's replicas are replayed",
    replicas.REPLICAS[STATEFUL_SET.name]: "no StatefulSet's replicas are replayed",
    "kube_deployment_created": f"a Deployment {_BY_PODS}",
    "kube_statefulset_created": f"a StatefulSet {_BY_PODS}",
    replicas.SET_REPLICAS: "no rollout of a Deployment is replayed",
    replicas.SET_OWNER: "the replicas of Argo Rollouts and bare ReplicaSets are not replayed",
    replicas.SET_CREATED: "a Deployment's rollouts are timed to within 10 minutes",
    replicas.REVISION: "no rollout of a StatefulSet is replayed",
    replicas.GENERATION: "no rollout of a DaemonSet is replayed",
    jobs.JOB_START: "no past Job is replayed",
    jobs.JOB_END: "a Job ends when it was last seen active",
    jobs.JOB_ACTIVE: "a Job that did not complete ends with its last finished pod, or else at once",
    jobs.JOB_WIDTH: "a Job runs as many pods at once as were seen active",
    jobs.JOB_TOTAL: "a Job's pods all run at once, for the whole of its time",
    jobs.JOB_OWNER: "a CronJob's runs are known by their names alone",
    jobs.POD_START: _WITH_WAITS,
    pod_ends.POD_END: f"{_WITH_WAITS}, and other pods may end up to 10 minutes early, or only when they were deleted",
    pod_ends.POD_PHASE: "a pod is taken to have ended once any of its containers has exited for good",
    replicas.POD_INFO: (
        "the pods start pending, no workload of the input is taken to have been deleted, "
        "and pods that are no Deployment's, StatefulSet's or Job's are not replayed"
    ),
    nodes.NODE_INFO: "the real nodes and their cost are not recorded",
    nodes.NODE_CREATED: "a node is billed from its first reading, and nodes of one name count as one",
    nodes.NODE_SIZE: "a node of a type that the catalogue lacks has no price",
}
_ONLY_WITH = {
    replicas.REPLICAS[DEPLOYMENT.name]: DEPLOYMENT.name,
    replicas.REPLICAS[STATEFUL_SET.name]: STATEFUL_SET.name,
    replicas.REVISION: STATEFUL_SET.name,
    replicas.GENERATION: DAEMON_SET.name,
}
"""A cluster without workloads of the kind has no such series."""


async def note_missing(reader: SeriesReader, owners: Iterable[Owner], notes: Notes) -> None:
    """Names each metric that was asked for in vain. `owners` are the workloads that the cluster is known to have."""
    present = {None, *(owner.kind for owner in owners)}
    for metric, consequence in _WITHOUT.items():
        if metric in reader.found and _ONLY_WITH.get(metric) in present and not await reader.has(metric):
            notes.add(f"there is no {metric}, so {consequence}")
