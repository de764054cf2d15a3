"""Which manifest answers for which pods."""

from collections.abc import Iterable
from dataclasses import replace

from msgspec.structs import replace as edited

from nodesmith.analysis.lint.objects import is_dumped
from nodesmith.analysis.lint.unknown_fields import mapping_at, pod_spec_path
from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.cluster.model import Change, Cluster
from nodesmith.files.manifests import Manifest


def with_one_pod(manifest: Manifest) -> Manifest:
    """Gives an idle workload one pod, so that the planners can be asked about it."""
    body, spec = manifest.body, mapping_at(manifest.body, ("spec",))
    if not is_idle(manifest):
        return manifest
    if manifest.kind == "CronJob":
        job = {"template": mapping_at(spec, ("jobTemplate", "spec", "template"))}
        return replace(manifest, body=body | {"kind": "Job", "spec": job})
    return replace(manifest, body=body | {"spec": spec | {"replicas": 1}})


def is_idle(manifest: Manifest) -> bool:
    """Returns whether it is a workload, written by hand, that wants no pod until it is scaled up or its time comes."""
    if pod_spec_path(manifest.body) is None or is_dumped(manifest):
        return False
    return manifest.kind == "CronJob" or mapping_at(manifest.body, ("spec",)).get("replicas") == 0


def open_static_pools(cluster: Cluster) -> None:
    """Makes them launch for pods, so that the planners say which pods their nodes could host."""
    static = (pool for pool in cluster.pools.values() if pool.spec.replicas is not None)
    opened = (edited(pool, spec=edited(pool.spec, replicas=None, limits={})) for pool in static)
    cluster.catch_up([Change(kinds.NODE_POOL, pool.name, pool) for pool in opened], cluster.now)


class ManifestIndex:
    """The manifests in force, by kind, namespace and name."""

    def __init__(self, manifests: Iterable[Manifest]) -> None:
        self._manifests = {(m.kind, m.namespace or "default", m.name): m for m in manifests}
        self._least_replicas: dict[tuple[str, str, str], int] = {}
        for (kind, namespace, _), manifest in self._manifests.items():
            if kind == "HorizontalPodAutoscaler":
                spec = mapping_at(manifest.body, ("spec",))
                target, least = mapping_at(spec, ("scaleTargetRef",)), spec.get("minReplicas")
                named = str(target.get("kind")), namespace, str(target.get("name"))
                self._least_replicas[named] = least if isinstance(least, int) else 1

    def get(self, kind: str, name: str, namespace: str = "") -> Manifest | None:
        return self._manifests.get((kind, namespace or "default", name))

    def owner_of(self, pod: Pod) -> Manifest | None:
        """Returns the Deployment of its ReplicaSet, or else whichever of its controller and itself the input has."""
        namespace, owner = pod.metadata.namespace, pod.controller
        candidates = [(owner.kind, owner.name)] if owner else []
        if owner and owner.kind == "Job":
            candidates.append(("CronJob", owner.name))
        if owner and owner.kind == "ReplicaSet":
            suffix = f"-{pod.metadata.labels.get('pod-template-hash')}"
            candidates.insert(0, ("Deployment", owner.name.removesuffix(suffix)))
        found = (self.get(kind, name, namespace) for kind, name in (*candidates, ("Pod", pod.name)))
        return next(filter(None, found), None)

    def least_replicas(self, workload: Manifest) -> int:
        """Returns what a HorizontalPodAutoscaler keeps it at, or 0."""
        return self._least_replicas.get((workload.kind, workload.namespace or "default", workload.name), 0)
