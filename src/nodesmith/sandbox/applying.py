"""Applying a user's manifests in an order that works, with what they take for granted."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from nodesmith.api.meta import Json
from nodesmith.files.manifests import Manifest
from nodesmith.sandbox.control_plane import ControlPlane
from nodesmith.sandbox.programs import KubectlError

_CRD = "CustomResourceDefinition"
_WORKLOADS = ("Pod", "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", "Job", "CronJob")
_OTHER_RANK = 2
_APPLY_ORDER = {_CRD: 0, "Namespace": 1, "PersistentVolumeClaim": 3, "DaemonSet": 3} | dict.fromkeys(_WORKLOADS, 4)
_BUILT_IN_NAMESPACES = {"", "default", "kube-system", "kube-public", "kube-node-lease"}
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
# Objects that were read from another cluster carry these, and they mean nothing here.
_SET_BY_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields")


def create_assumed(plane: ControlPlane, manifests: Sequence[Manifest]) -> list[str]:
    """Creates the namespaces and storage classes that the manifests use but do not define, and names them."""
    created = []
    for obj in _assumed(manifests):
        # A name that the server refuses is reported later, against the object that uses it.
        if _refusal(plane, [obj]) is None:
            created.append(f"{obj['kind']} {obj['metadata']['name']}")
    return created


def apply_manifests(plane: ControlPlane, manifests: Sequence[Manifest]) -> list[str]:
    """Applies all that the server accepts, and returns a line about each object that it rejects."""
    rejections = []
    for rank, group in groupby(sorted(manifests, key=_rank), _rank):
        rejections += _apply(plane, list(group))
        if rank == _APPLY_ORDER[_CRD]:
            plane.await_crds()
    return rejections


def _rank(manifest: Manifest) -> int:
    return _APPLY_ORDER.get(manifest.kind, _OTHER_RANK)


def _apply(plane: ControlPlane, manifests: Sequence[Manifest]) -> list[str]:
    refusal = _refusal(plane, [manifest.body for manifest in manifests])
    if refusal is None:
        return []
    plane.processes.check()
    if len(manifests) == 1:
        return [f"{manifests[0].describe()}: {refusal}"]
    # Applying twice is harmless, so halving finds whom kubectl's complaints are about.
    half = len(manifests) // 2
    return _apply(plane, manifests[:half]) + _apply(plane, manifests[half:])


def _refusal(plane: ControlPlane, objects: Sequence[Json]) -> str | None:
    # Large CRDs overflow the annotation that a client-side apply leaves.
    flags = ["--server-side", "--force-conflicts"] if objects[0]["kind"] == _CRD else []
    try:
        plane.kubectl("apply", *flags, "-f", "-", stdin="\n".join(json.dumps(_portable(obj)) for obj in objects))
    except KubectlError as error:
        return " ".join(str(error).split()).rpartition('"STDIN": ')[2]
    return None


def _portable(obj: Json) -> Json:
    return obj | {"metadata": {k: v for k, v in (obj.get("metadata") or {}).items() if k not in _SET_BY_SERVER}}


def _assumed(manifests: Sequence[Manifest]) -> Iterator[Json]:
    def defined(kind: str) -> set[str]:
        return {manifest.name for manifest in manifests if manifest.kind == kind}

    for name in sorted({manifest.namespace for manifest in manifests} - defined("Namespace") - _BUILT_IN_NAMESPACES):
        yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
    users = [manifest.body for manifest in manifests if _rank(manifest) > _OTHER_RANK]
    used = {name for name in _values_of("storageClassName", users) if name}
    # A class that only hand-made volumes name needs no provisioner.
    static = set(_values_of("storageClassName", [m.body for m in manifests if m.kind == "PersistentVolume"]))
    for name in sorted(used - static - defined("StorageClass")):
        yield _storage_class(name, {})
    if "true" not in _values_of(_DEFAULT_CLASS, [m.body for m in manifests if m.kind == "StorageClass"]):
        yield _storage_class("sandbox", {_DEFAULT_CLASS: "true"})


def _values_of(key: str, value: Any) -> Iterator[str]:
    """Each text that is under that key, at any depth."""
    if isinstance(value, dict) and isinstance(value.get(key), str):
        yield value[key]
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _values_of(key, part)


def _storage_class(name: str, annotations: dict[str, str]) -> Json:
    return {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": name, "annotations": annotations},
        "provisioner": "sandbox.nodesmith.dev",
        "volumeBindingMode": "WaitForFirstConsumer",
    }
