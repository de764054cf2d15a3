"""Objects of old API versions in their current form. What is malformed is passed on, for later checks to name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nodesmith.api import kinds
from nodesmith.api.meta import Json
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import merged
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.items import Warn
from nodesmith.providers import bundled

_CLASS = bundled.FACTORIES[bundled.DEFAULT].class_kind
_SAME_FIELDS = {
    (version, kind.name): kind.api_version
    for kind, versions in (
        (kinds.HPA, ("autoscaling/v2beta1", "autoscaling/v2beta2")),
        (kinds.CRON_JOB, ("batch/v1beta1", "batch/v2alpha1")),
        (kinds.RUNTIME_CLASS, ("node.k8s.io/v1beta1",)),
        (kinds.NETWORK_POLICY, ("extensions/v1beta1",)),
    )
    for version in versions
}
"""The current version of each old one that differs from it in no field that is read."""


def is_v1beta1(manifest: Manifest) -> bool:
    old = ((f"{kind.group}/v1beta1", kind.name) for kind in (kinds.NODE_POOL, kinds.NODE_CLAIM, _CLASS))
    return manifest.body["apiVersion"].endswith("/v1beta1") and (manifest.body["apiVersion"], manifest.kind) in old


def converted(manifest: Manifest) -> Manifest:
    """Returns a manifest of an old version in its current form, with the original's lines, and any other as it is."""
    if current := _SAME_FIELDS.get((manifest.body["apiVersion"], manifest.kind)):
        return replace(manifest, body=manifest.body | {"apiVersion": current})
    if not is_v1beta1(manifest):
        return manifest
    spec = _part(manifest.body, "spec")
    patches = {"NodePool": _pool, "NodeClaim": _claim, _CLASS.name: bundled.OFFLINE[bundled.DEFAULT].v1beta1_patch}
    patch = patches[manifest.kind](spec)
    version = manifest.body["apiVersion"].removesuffix("beta1")
    return replace(manifest, body=merged(manifest.body, {"apiVersion": version} | ({"spec": patch} if spec else {})))


def upgraded(manifests: Sequence[Manifest], warn: Warn) -> list[Manifest]:
    """Returns all the manifests in current versions, with the kubelet settings of pools moved to their classes."""
    old = [m for m in manifests if is_v1beta1(m) or (m.body["apiVersion"], m.kind) in _SAME_FIELDS]
    if not old:
        return list(manifests)
    versions = " and ".join(sorted({m.body["apiVersion"].rpartition("/")[2] for m in old}))
    warn(f"converted from {versions}, which a cluster no longer serves: {some(f'{m.kind} {m.name}' for m in old)}")
    classes = {manifest.name for manifest in manifests if manifest.kind == _CLASS.name}
    kubelets: dict[str, Json] = {}
    for pool in filter(is_v1beta1, old):
        template = _part(pool.body, "spec", "template", "spec")
        name, kubelet = str(_part(template, "nodeClassRef").get("name")), _part(template, "kubelet")
        if kubelet and (name not in classes or kubelets.setdefault(name, kubelet) != kubelet):
            warn(f"the kubelet settings of NodePool {pool.name} are not used: in v1 they need a class of their own")
    return [_with_kubelet(converted(manifest), kubelets) for manifest in manifests]


def _with_kubelet(manifest: Manifest, kubelets: dict[str, Json]) -> Manifest:
    if manifest.kind != _CLASS.name or manifest.name not in kubelets or _part(manifest.body, "spec", "kubelet"):
        return manifest
    return replace(manifest, body=merged(manifest.body, {"spec": {"kubelet": kubelets[manifest.name]}}))


def _pool(spec: Json) -> Json:
    disruption, template = _part(spec, "disruption"), _part(spec, "template", "spec")
    patch: Json = {}
    if template:
        expiry = {"expireAfter": disruption["expireAfter"]} if "expireAfter" in disruption else {}
        patch["template"] = {"spec": _claim(template) | {"resources": None} | expiry}
    if disruption:
        policy, after = disruption.get("consolidationPolicy"), disruption.get("consolidateAfter")
        patch["disruption"] = {
            "expireAfter": None,
            "consolidationPolicy": "WhenEmptyOrUnderutilized" if policy == "WhenUnderutilized" else policy,
            "consolidateAfter": "0s" if after is None else after,
        }
    return patch


def _claim(spec: Json) -> Json:
    if not (ref := _part(spec, "nodeClassRef")):
        return {"kubelet": None}
    group = ref.get("group") or str(ref.get("apiVersion") or _CLASS.group).partition("/")[0]
    kind = ref.get("kind") or _CLASS.name
    return {"kubelet": None, "nodeClassRef": {"apiVersion": None, "group": group, "kind": kind}}


def _part(value: Any, *path: str) -> Json:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
