"""What the metrics show of single pods: their requests, and where they ran at the start."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nodesmith.api.core.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, Resources, parse_quantity
from nodesmith.replay.replicas import NO_OWNER, POD_INFO, ReplicaHistory
from nodesmith.replay.series import SPARSE, SeriesReader
from nodesmith.replay.templates import Owner

REQUESTS = "kube_pod_container_resource_requests"
_PODS_PER_READ = 200
# kube-state-metrics writes every sign in a resource's name as an underscore.
_RESOURCES = {
    name.translate(str.maketrans("./-", "___")): name
    for name in (CPU, MEMORY, EPHEMERAL_STORAGE, "nvidia.com/gpu", "amd.com/gpu", "aws.amazon.com/neuron")
}


class PastPod(NamedTuple):
    """A pod at the period's start."""

    name: str
    owner: Owner
    node: str


async def read_first_pods(reader: SeriesReader, history: ReplicaHistory, time: int) -> list[PastPod]:
    labels = "namespace", "pod", "node", "created_by_kind", "created_by_name"
    return [
        PastPod(
            pod, Owner("Pod", namespace, pod) if kind in NO_OWNER else history.owner_of(namespace, kind, name), node
        )
        for namespace, pod, node, kind, name in sorted(await reader.read(POD_INFO, *labels, span=(time, time)))
    ]


async def find_pods(
    reader: SeriesReader, history: ReplicaHistory, owners: Collection[Owner]
) -> dict[Owner, tuple[str, int]]:
    """Returns the latest pod of each of these workloads with replicas, and a time by which the metrics have it."""
    names = [name for (_, name), owner in history.set_owners.items() if owner in owners]
    named = ("created_by_name", (*names, *(owner.name for owner in owners))) if history.set_owners else None
    labels = "namespace", "pod", "created_by_kind", "created_by_name"
    series = await reader.read(POD_INFO, *labels, every=SPARSE, named=named) if owners else {}
    latest_last = sorted((runs[0].first, key) for key, runs in series.items())
    found = {history.owner_of(namespace, kind, name): (pod, time) for time, (namespace, pod, kind, name) in latest_last}
    return {owner: pod for owner, pod in found.items() if owner in owners}


async def read_requests(reader: SeriesReader, pods: Mapping[Owner, tuple[str, int]]) -> dict[Owner, Resources]:
    """Sums the requests of each pod's containers. It returns nothing if the metric is missing."""
    by_time = sorted(pods.values(), key=lambda pod: pod[1])
    sums = defaultdict[tuple[str, str], dict[tuple[str, str], float]](dict)
    for at in range(0, len(by_time), _PODS_PER_READ):
        batch = by_time[at : at + _PODS_PER_READ]
        span, named = (batch[0][1], batch[-1][1]), ("pod", (name for name, _ in batch))
        labels = "namespace", "pod", "container", "resource"
        series = await reader.read(REQUESTS, *labels, every=SPARSE, named=named, span=span)
        for (namespace, pod, container, resource), runs in series.items():
            if resource in _RESOURCES:
                sums[namespace, pod][container, _RESOURCES[resource]] = runs[-1].value
    requests: dict[Owner, Resources] = {}
    for owner, (pod, _) in pods.items() if sums else ():
        own = requests[owner] = {}  # a pod that requests nothing has no series
        for (_, resource), amount in sums.get((owner.namespace, pod), {}).items():
            own[resource] = own.get(resource, 0) + parse_quantity(f"{amount:.3f}", resource)
    return requests
