"""Bytes that each watched pod keeps in memory, with its parts shared and not: `python benchmarks/pod_memory.py`."""

import time
import tracemalloc
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import msgspec

from nodesmith.api.core.duration import format_time
from nodesmith.api.core.pods import Pod
from nodesmith.kube.sharing import PodInterner

PODS = 30_000
CONDITIONS = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")


def pod_json(number: int, replicas: int) -> bytes:
    """A running pod of a Deployment, with a sidecar, a zone spread and times of its own."""
    owner = number // replicas
    app, started = f"service-{owner}", datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=number)
    sizes = {"requests": {"cpu": f"{100 + owner % 900}m", "memory": "256Mi"}, "limits": {"memory": "512Mi"}}
    names = (app, "proxy")
    metadata = {
        "name": f"{app}-7d9c6b5f4-{number:05}",
        "namespace": f"team-{owner % 40}",
        "uid": f"{number:036}",
        "resourceVersion": str(10**8 + number),
        "creationTimestamp": format_time(started),
        "labels": {"app": app, "pod-template-hash": f"{owner:09x}", "tier": "web", "version": "1.2.3"},
        "annotations": {"prometheus.io/scrape": "true", "checksum/config": f"{owner:064x}"},
        "ownerReferences": [{"kind": "ReplicaSet", "name": app, "uid": f"{owner:036}", "controller": True}],
    }
    spec = {
        "nodeName": f"ip-10-0-{number % 1000}.eu-west-1.compute.internal",
        "containers": [{"name": name, "resources": sizes, "ports": [{"containerPort": 8080}]} for name in names],
        "tolerations": [
            {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
            for key in ("not-ready", "unreachable")
        ],
        "topologySpreadConstraints": [
            {"topologyKey": "topology.kubernetes.io/zone", "labelSelector": {"matchLabels": {"app": app}}}
        ],
        "volumes": [{"name": f"kube-api-access-{number:05}", "projected": {}}],
    }
    status = {
        "phase": "Running",
        "startTime": format_time(started),
        "conditions": [{"type": t, "status": "True", "lastTransitionTime": format_time(started)} for t in CONDITIONS],
        "containerStatuses": [
            {"name": name, "resources": sizes, "allocatedResources": sizes["requests"]} for name in names
        ],
    }
    return msgspec.json.encode({"metadata": metadata, "spec": spec, "status": status})


def read(documents: list[bytes], shared: bool) -> tuple[list[Pod], object]:
    decode = msgspec.json.Decoder(Pod).decode
    keep: Callable[[Pod], Pod] = PodInterner().share if shared else lambda pod: pod
    return [keep(decode(document)) for document in documents], keep


def main() -> None:
    print("replicas  shared  bytes/pod  pods/CPU second")
    for replicas, shared in ((50, False), (50, True), (3, True), (1, True)):
        documents = [pod_json(number, replicas) for number in range(PODS)]
        began = time.process_time()
        read(documents, shared)
        seconds = time.process_time() - began
        tracemalloc.start()
        pods, _pool = read(documents, shared)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        print(f"{replicas:8}  {shared!s:6}  {size / len(pods):9,.0f}  {PODS / seconds:15,.0f}")


if __name__ == "__main__":
    main()
