"""What becomes of the kinds that are not modelled: each gets stand-ins, makes no pods, or is named in a warning."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import mapping_at
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.items import Warn
from nodesmith.inputs.podless import makes_no_pods
from nodesmith.inputs.stand_ins import (
    StandIn,
    is_like_a_deployment,
    place_of,
    referred_workload,
    scaled_down,
    stand_ins,
)

_MODELLED = {kind.name: kind.group for kind in kinds.KNOWN}
_LIMITING_KINDS = ("VerticalPodAutoscaler",)
_LIMITING_GROUPS = ("karpenter.sh", "autoscaling.x-k8s.io")
_STORES_TEMPLATES = re.compile(r"(Template|Definition|Composition|Runtime|RuntimeConfig|Policy|Revision)$")
_NOT_UNDERSTOOD = "these may make pods, but are not understood and so left out"
_RENDERED_BY = {
    ("kustomize.config.k8s.io", "Kustomization"): "kubectl kustomize",
    ("kustomize.config.k8s.io", "Component"): "kubectl kustomize",
    ("kustomize.toolkit.fluxcd.io", "Kustomization"): "flux build kustomization",
    ("helm.toolkit.fluxcd.io", "HelmRelease"): "helm template",
    ("helm.cattle.io", "HelmChart"): "helm template",
    ("argoproj.io", "Application"): "argocd app manifests",
    ("argoproj.io", "ApplicationSet"): "argocd app manifests",
}


def group_of(manifest: Manifest) -> str:
    return str(manifest.body["apiVersion"]).rpartition("/")[0]


def is_modelled(manifest: Manifest) -> bool:
    """Whether it is of a modelled kind, if perhaps in an old version, and no namesake from some CRD."""
    group = group_of(manifest)
    return manifest.kind in _MODELLED and (group == _MODELLED[manifest.kind] or "." not in group)


class OtherKinds:
    """The reader of the objects whose kinds are not modelled."""

    def __init__(
        self, manifests: Sequence[Manifest], pods: Iterable[Pod], class_kind: Kind[NodeClass], warn: Warn
    ) -> None:
        """`manifests` are all that the input has, and `pods` those of its pods that have none."""
        self._manifests, self._pods, self._class_kind, self._warn = manifests, pods, class_kind, warn
        self.not_understood: list[Manifest] = []
        """The objects that may make pods, and were left out for want of a template."""

    def replaced(self, manifests: Sequence[Manifest]) -> list[Manifest]:
        """Returns the modelled objects and node classes, with stand-ins in the place of the others that have any."""
        kept: list[Manifest] = []
        left_out: dict[str, list[Manifest]] = {}
        emptied = set()
        for manifest in manifests:
            if is_modelled(manifest) or manifest.kind.endswith(("NodeClass", self._class_kind.name)):
                kept.append(manifest)
            elif isinstance(outcome := self._outcome(manifest), str):
                left_out.setdefault(outcome, []).append(manifest)
            else:
                kept += outcome
                scale_down = mapping_at(manifest.body, ("spec", "workloadRef")).get("scaleDown", "never")
                if outcome and scale_down != "never" and (referred := referred_workload(manifest, self._modelled)):
                    emptied.add(place_of(referred))
        self.not_understood += left_out.get(_NOT_UNDERSTOOD, ())
        for why, objects in left_out.items():
            self._warn(f"{why}: {'; '.join(_by_kind(objects))}")
        guessed = (
            found for found in kept if isinstance(found, StandIn) and not is_like_a_deployment(found.written.body)
        )
        if counts := _each(map(_counted, guessed)):
            self._warn(f"these are read by their pod templates alone, without what their operators add: {counts}")
        return [scaled_down(found) if place_of(found) in emptied else found for found in kept] if emptied else kept

    def _outcome(self, manifest: Manifest) -> Sequence[StandIn] | str:
        """Returns the object's stand-ins, or why it is left out if that is worth a warning."""
        group, kind = group_of(manifest), manifest.kind
        if kind in _LIMITING_KINDS or group in _LIMITING_GROUPS:
            return "not modelled, so left out"
        if makes_no_pods(group, kind):
            return ()
        is_dumped = bool(mapping_at(manifest.body, ("metadata",)).get("uid"))
        if tool := _RENDERED_BY.get((group, kind)):
            return f"these are not rendered, so pipe the output of `{tool}` to -f - if it is not in the input"
        if self._has_dependents(manifest):
            return () if is_dumped else "these keep the pods that they have, and their manifests are not applied"
        if is_dumped and self._has_dumped_pods:
            return "these are not understood, so of any pods that they make only the dump's count"
        is_custom = ("." in group or is_like_a_deployment(manifest.body)) and not _STORES_TEMPLATES.search(kind)
        if is_custom and manifest.name and (found := stand_ins(manifest, self._modelled)):
            return found
        if mapping_at(manifest.body, ("spec", "workloadRef")):
            return "these are left out, as what their workloadRef names is not in the input"
        return _NOT_UNDERSTOOD

    def _has_dependents(self, manifest: Manifest) -> bool:
        kind, namespace, name = place_of(manifest)
        return f"{kind.lower()}/{namespace}/{name}" in self._owners

    @cached_property
    def _modelled(self) -> dict[tuple[str, str, str], Manifest]:
        return {place_of(manifest): manifest for manifest in self._manifests if is_modelled(manifest)}

    @cached_property
    def _owners(self) -> set[str]:
        """The owners of the input's objects, each as `kind/namespace/name` in lower case."""
        owners = set(map(workload_of, self._pods))
        for manifest in self._manifests:
            meta, namespace = mapping_at(manifest.body, ("metadata",)), manifest.namespace or "default"
            references = meta.get("ownerReferences")
            for owner in filter(lambda o: isinstance(o, dict), references if isinstance(references, list) else ()):
                owners.add(f"{str(owner.get('kind')).lower()}/{namespace}/{owner.get('name')}")
                if "rollouts-pod-template-hash" in mapping_at(meta, ("labels",)):  # its ReplicaSet may be missing
                    owners.add(f"rollout/{namespace}/{str(owner.get('name')).rpartition('-')[0]}")
        return owners

    @cached_property
    def _has_dumped_pods(self) -> bool:
        written = (manifest for manifest in self._manifests if manifest.kind == kinds.POD.name)
        return any(self._pods) or any("uid" in mapping_at(manifest.body, ("metadata",)) for manifest in written)


def _by_kind(manifests: Iterable[Manifest]) -> Iterator[str]:
    grouped: dict[str, list[Manifest]] = {}
    for manifest in manifests:
        grouped.setdefault(".".join(filter(None, (manifest.kind, group_of(manifest)))), []).append(manifest)
    for kind, found in grouped.items():
        # Nearly every folder has a kustomization.yaml, and the files that it lists there are read anyway.
        listed = some if kind.endswith(".kustomize.config.k8s.io") else _each
        yield f"{kind} {listed(map(_named, found))}"


def _each(names: Iterable[str]) -> str:
    """Lists them all, since any one may be the cluster's largest workload."""
    return ", ".join(dict.fromkeys(names))


def _key(manifest: Manifest) -> str:
    return "/".join(filter(None, (manifest.namespace, manifest.name))) or manifest.file


def _named(manifest: Manifest) -> str:
    """Names the object, with the size that its fields suggest, so that the reader can tell what is missing."""
    spec = mapping_at(manifest.body, ("spec",))
    count = next((spec[name] for name in ("replicas", "instances") if isinstance(spec.get(name), int)), None)
    requests = mapping_at(spec, ("resources", "requests"))
    size = " and ".join(f"{requests[name]} {name}" for name in ("cpu", "memory") if name in requests)
    facts = " of ".join(filter(None, (count and f"{count} replica{'s' * (count > 1)}", size)))
    return f"{_key(manifest)} ({facts})" if facts else _key(manifest)


def _counted(stand_in: StandIn) -> str:
    pods = (
        "a pod on each node"
        if stand_in.kind == kinds.DAEMON_SET.name
        else f"{stand_in.pods} pod{'s' * (stand_in.pods != 1)}"
    )
    return f"{stand_in.written.kind} {_key(stand_in)} ({pods})"
