"""Playing a trace. Each row is a ReplicaSet of one, so that a pod that is evicted comes back until its row ends."""

import asyncio
import math
import re
from collections.abc import Sequence
from contextlib import suppress

from nodesmith.api.core.quantity import format_resources
from nodesmith.api.meta import Json
from nodesmith.kube.port import NotFound
from nodesmith.sim.apiserver.documents import merged
from nodesmith.sim.apiserver.kinds import REPLICA_SET
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.scenario.schema import Replay
from nodesmith.sim.scenario.trace import GPU, TracedPod


def replica_set(replay: Replay, pod: TracedPod, name: str) -> Json:
    requests = format_resources(pod.requests)
    resources = {"requests": requests, "limits": {GPU: requests[GPU]} if GPU in requests else None}
    labels = {"nodesmith.dev/replayed": "true"}
    own = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "resources": resources}]}}
    return {
        "apiVersion": REPLICA_SET.api_version,
        "kind": REPLICA_SET.name,
        "metadata": {"name": name, "namespace": replay.namespace},
        "spec": {"replicas": 1, "template": merged(replay.template, own)},
    }


async def play_trace(cluster: SimCluster, replay: Replay, trace: Sequence[TracedPod]) -> None:
    loop = asyncio.get_running_loop()
    began = loop.time()
    for pod in trace:
        if (wait := began + pod.start - loop.time()) > 0:
            await asyncio.sleep(wait)
        name = _free_name(cluster, replay.namespace, pod.name)
        cluster.apply(replica_set(replay, pod, name))
        if pod.end < math.inf:
            loop.call_at(began + pod.end, _end, cluster, f"{replay.namespace}/{name}")


def _free_name(cluster: SimCluster, namespace: str, wish: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", wish.lower())[:40].strip("-")
    if stem and cluster.get(REPLICA_SET, f"{namespace}/{stem}") is None:
        return stem
    return f"{stem or 'traced'}-{cluster.server.version}"


def _end(cluster: SimCluster, key: str) -> None:
    with suppress(NotFound):  # its namespace may have been deleted
        cluster.delete(REPLICA_SET, key)
