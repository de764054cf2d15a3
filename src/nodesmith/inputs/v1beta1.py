"""Karpenter's v1beta1 objects in their v1 form. What is malformed is passed on as it is, for later checks to name."""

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


def is_v1beta1(manifest: Manifest) -> bool:
    old = ((f"{kind.group}/v1beta1", kind.name) for kind in (kinds.NODE_POOL, kinds.NODE_CLAIM, _CLASS))
    return manifest.body["apiVersion"].endswith("/v1beta1") and (manifest.body["apiVersion"], manifest.kind) in old


def converted(manifest: Manifest) -> Manifest:
    """Returns a v1beta1 manifest in its v1 form, with the original's lines, and any other as it is."""
    if not is_v1beta1(manifest):
        return manifest
    spec = _part(manifest.body, "spec")
    patches = {"NodePool": _pool, "NodeClaim": _claim, _CLASS.name: bundled.OFFLINE[bundled.DEFAULT].v1beta1_patch}
    patch = patches[manifest.kind](spec)
    version = manifest.body["apiVersion"].removesuffix("beta1")
    return replace(manifest, body=merged(manifest.body, {"apiVersion": version} | ({"spec": patch} if spec else {})))


def upgraded(manifests: Sequence[Manifest], warn: Warn) -> list[Manifest]:
    """Returns all the manifests in v1, with the kubelet settings of pools moved to their classes."""
    old = list(filter(is_v1beta1, manifests))
    if not old:
        return list(manifests)
    warn(f"converted from v1beta1, which a cluster no longer serves: {some(f'{m.kind} {m.name}' for m in old)}")
    classes = {manifest.name for manifest in manifests if manifest.kind == _CLASS.name}
    kubelets: dict[str, Json] = {}
    for pool in old:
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
