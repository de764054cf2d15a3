"""The names by which people know a pod's workload, such as `deployment/shop/web`."""

import re
from collections.abc import Iterable, Iterator

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod, deployment_of
from nodesmith.api.meta import OwnerReference
from nodesmith.cluster.model import Cluster
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.stand_ins import written_name
from nodesmith.planning.rules.lost_work import job_key

# These kinds are named after their own controllers, with a hash of the template or the minute of the run.
_NAMED_AFTER = {
    "ReplicaSet": (re.compile(r"(.+)-[0-9a-f]{5,10}"), ("deployment", "rollout")),
    "Job": (re.compile(r"(.+)-[0-9]{8,}"), ("cronjob",)),
}


def workload_names(cluster: Cluster, pod: Pod) -> list[str]:
    """Returns the names of the pod's controller and of that one's own, such as a Deployment or a CronJob."""
    if (owner := pod.controller or pod.detached_from) is None or pod.is_static:
        return []
    namespace, job = pod.metadata.namespace, cluster.jobs.get(job_key(pod))
    if written := written_name(pod.metadata, namespace):  # it may be one part of an object with several templates
        return list(dict.fromkeys((written, "/".join(written.split("/")[:3]))))
    own, *presumed = presumed_names(owner.kind, namespace, owner.name)
    if job:
        return [own, *([f"{job.controller.kind.lower()}/{namespace}/{job.controller.name}"] if job.controller else [])]
    return [own, deployment] if (deployment := deployment_of(pod)) else [own, *presumed]


def presumed_names(kind: str, namespace: str, name: str) -> list[str]:
    """Returns a controller's name, and then those that its own controller may have, judged by that name alone."""
    pattern, parents = _NAMED_AFTER.get(kind, (None, ()))
    match = pattern.fullmatch(name) if pattern else None
    return [f"{kind.lower()}/{namespace}/{name}", *(f"{parent}/{namespace}/{match[1]}" for parent in parents if match)]


def pods_by_workload(cluster: Cluster) -> dict[str, list[Pod]]:
    """Returns the pods that run or wait, under each of their workloads' names."""
    by_owner: dict[tuple[str, OwnerReference | None], list[Pod]] = {}
    for pod in (state.pod for state in cluster.pods.all.values()):
        by_owner.setdefault((pod.metadata.namespace, pod.controller or pod.detached_from), []).append(pod)
    found: dict[str, list[Pod]] = {}
    for pods in by_owner.values():
        for name in workload_names(cluster, pods[0]):
            found.setdefault(name, []).extend(pods)
    return found


def written_workloads(manifests: Iterable[Manifest]) -> Iterator[str]:
    """Yields the names of the input's objects that have a template of pods, or of Jobs."""
    for manifest in manifests:
        spec = manifest.body.get("spec")
        if (
            isinstance(spec, dict)
            and manifest.kind != kinds.NODE_POOL.name
            and spec.keys() & {"template", "jobTemplate"}
        ):
            yield f"{manifest.kind.lower()}/{manifest.namespace or 'default'}/{manifest.name}"
