"""Picking the objects that bear on a simulation, checking them, and applying them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import msgspec

from nodesmith.api import kinds
from nodesmith.api.aws.ec2 import CANARY_EC2_NODE_CLASS, EC2_NODE_CLASS
from nodesmith.api.karpenter import READY, NodeClaim, NodeClass, NodeClassRef, NodePool
from nodesmith.api.kinds import KNOWN, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.overlay import NodeOverlay, overlay_problems
from nodesmith.api.unstructured import merged, without_nulls
from nodesmith.api.validation import pool_problems
from nodesmith.files.faults import ManifestError, fault, fault_from
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.validation import check_amounts
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver.applying import in_order
from nodesmith.sim.apiserver.storage import view_of
from nodesmith.sim.cluster.cluster import SimCluster

Warn = Callable[[str], None]

CLASS_KINDS: tuple[Kind[NodeClass], ...] = (
    EC2_NODE_CLASS,
    kinds.KWOK_NODE_CLASS,
    CANARY_EC2_NODE_CLASS,
    kinds.CANARY_KWOK_NODE_CLASS,
)
_SIMULATED = {kind.name: kind for kind in KNOWN if kind not in (kinds.EVENT, kinds.KWOK_NODE_CLASS)}
# Other objects of these groups would make pods or nodes in a real cluster, so leaving them out is worth a word.
_CONSEQUENTIAL = (
    "apps",
    "batch",
    "autoscaling",
    "autoscaling.k8s.io",
    "autoscaling.x-k8s.io",
    "keda.sh",
    "karpenter.sh",
)
_WITH_OWN_PODS = ("ReplicationController", "Rollout")
_READY_CLASS = {"conditions": [{"type": READY, "status": "True", "reason": READY}]}


@dataclass(frozen=True)
class InputObject:
    manifest: Manifest
    kind: Kind[Object]
    view: Object
    class_assumed: bool = False
    """For a pool: that the class it now refers to is not expected in the input."""

    @property
    def key(self) -> str:
        meta = self.view.metadata
        return f"{meta.namespace or 'default'}/{meta.name}" if self.kind.namespaced else meta.name

    def edited(self, patch: Json) -> "InputObject":
        return self.derived(self.kind, merged(self.manifest.body, patch))

    def derived(self, kind: Kind[Object], body: Json) -> "InputObject":
        """An object that the input implies. Its faults are blamed on this one's place in the files."""
        if not isinstance(body, dict):
            raise fault(self.manifest, (), f"its {kind.name}: expected a mapping")
        body = without_nulls(body) | {"apiVersion": kind.api_version, "kind": kind.name}
        try:
            return InputObject(replace(self.manifest, body=body), kind, view_of(kind, body))
        except Refused as error:
            raise fault(self.manifest, (), f"its {kind.name}: {complaint(error)}") from None


def of_kind(items: Iterable[InputObject], kind: Kind[T]) -> Iterator[tuple[InputObject, T]]:
    return ((item, cast(T, item.view)) for item in items if item.kind is kind)


def some(names: Iterable[str]) -> str:
    """A few of the names, for a warning."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:3]) + (f" and {len(distinct) - 3} more" if len(distinct) > 3 else "")


def class_kind_of(manifests: Sequence[Manifest]) -> Kind[NodeClass]:
    """The controller serves one kind of node class: the one that most claims, or else most pools, refer to."""
    for kind in (kinds.NODE_CLAIM, kinds.NODE_POOL):
        refs = Counter((ref.group, ref.kind) for ref in _class_refs(manifests, kind) if ref.group and ref.kind)
        for (group, name), _ in refs.most_common(1):
            known = (known for known in CLASS_KINDS if known.is_named_by(NodeClassRef(group, name)))
            return next(known, Kind(f"{group}/v1", name, f"{name.lower()}es", NodeClass))
    present = {(_group(manifest), manifest.kind) for manifest in manifests}
    return next((kind for kind in CLASS_KINDS if (kind.group, kind.name) in present), kinds.KWOK_NODE_CLASS)


def select(
    manifests: Sequence[Manifest],
    class_kind: Kind[NodeClass],
    warn: Warn,
    reject: Callable[[ManifestError], None] | None = None,
) -> list[InputObject]:
    """Raises InputError for a malformed object, unless there is a `reject` to tell."""
    items, skipped = [], []
    for manifest in manifests:
        group = _group(manifest)
        try:
            is_class = (group, manifest.kind) == (class_kind.group, class_kind.name)
            if kind := (class_kind if is_class else _kind_of(manifest)):
                item = _item(manifest, kind)
                check_amounts(item.manifest, item.view)
                _check_pool(item, warn, strict=reject is None)
                _check_overlay(item)
                items.append(_served(item, class_kind, warn))
            elif (group in _CONSEQUENTIAL and manifest.kind != "ControllerRevision") or manifest.kind in _WITH_OWN_PODS:
                skipped.append(manifest.kind)
        except ManifestError as error:
            if reject is None:
                raise
            reject(error)
    if skipped:
        warn(f"not modelled, so left out: {', '.join(f'{n} {kind}' for kind, n in Counter(skipped).items())}")
    return items


def apply_items(cluster: SimCluster, items: Sequence[InputObject]) -> None:
    """Raises InputError for an object that the API server refuses."""
    manifests = {id(item.manifest.body): item.manifest for item in items}
    for body in in_order(tuple(item.manifest.body for item in items)):
        try:
            cluster.apply(body)
        except Refused as error:
            raise fault_from(manifests[id(body)], complaint(error)) from None


def complaint(error: Refused) -> str:
    """Without the server's naming of the object."""
    return str(error).partition('" is invalid: ')[2] or str(error)


def ready_class(item: InputObject) -> InputObject:
    assert isinstance(item.view, NodeClass)
    return item if item.view.status.condition(READY) else item.edited({"status": _READY_CLASS})


def _group(manifest: Manifest) -> str:
    return str(manifest.body["apiVersion"]).rpartition("/")[0]


def _kind_of(manifest: Manifest) -> Kind[Object] | None:
    kind, version = _SIMULATED.get(manifest.kind), manifest.body["apiVersion"]
    if kind and kind.only and kind.only != f"{manifest.namespace}/{manifest.name}":
        return None
    if kind is None or version == kind.api_version:
        return kind
    if _group(manifest) == kind.group or "." not in _group(manifest):  # any other is a namesake from some CRD
        raise fault(manifest, ["apiVersion"], f"{version} is not served; use {kind.api_version}")
    return None


def _item(manifest: Manifest, kind: Kind[Object]) -> InputObject:
    body = without_nulls(manifest.body)
    try:
        view = view_of(kind, body)
        if kind is kinds.NODE_POOL and not view.metadata.uid:  # no API server would take a value of the wrong type
            msgspec.convert(body, kind.type)
    except Refused as error:
        raise fault_from(manifest, complaint(error)) from None
    except msgspec.ValidationError as error:
        raise fault_from(manifest, str(error)) from None
    return InputObject(replace(manifest, body=body), kind, view)


def _class_refs(manifests: Sequence[Manifest], kind: Kind[NodePool | NodeClaim]) -> Iterator[NodeClassRef]:
    for manifest in manifests:
        if manifest.kind == kind.name and _group(manifest) == kind.group:
            with suppress(Refused):  # `select` says what is wrong with it
                yield view_of(kind, {"spec": without_nulls(manifest.body.get("spec") or {})}).class_ref


def _check_pool(item: InputObject, warn: Warn, *, strict: bool) -> None:
    if isinstance(item.view, NodePool) and (problems := pool_problems(item.view)):
        if strict and not item.view.metadata.uid:  # with a UID, a cluster did hold it
            raise fault_from(item.manifest, problems[0])
        warn(f"{fault_from(item.manifest, problems[0])}; it launches nothing")


def _check_overlay(item: InputObject) -> None:
    """One that a cluster did hold is kept, and the model says why it is not applied."""
    overlay = item.view
    if isinstance(overlay, NodeOverlay) and not overlay.metadata.uid and (problems := overlay_problems(overlay)):
        raise fault_from(item.manifest, problems[0])


def _served(item: InputObject, class_kind: Kind[NodeClass], warn: Warn) -> InputObject:
    if item.kind is class_kind:
        if class_kind not in CLASS_KINDS:
            warn(f"the spec of each {class_kind.name} is not read: it counts as Ready, with default disks and kubelets")
        return ready_class(item)
    if not isinstance(item.view, NodePool) or class_kind.is_named_by(ref := item.view.class_ref):
        return item
    if pool_problems(item.view):
        return item
    if item.view.metadata.uid:
        warn(f"NodePool {item.key} refers to a {ref.kind}, so it is another controller's: its nodes stay, unbilled")
        return item
    warn(f"NodePool {item.key} refers to a {ref.kind}, and is run as if it referred to a {class_kind.name}")
    served = {"group": class_kind.group, "kind": class_kind.name}
    switched = item.edited({"spec": {"template": {"spec": {"nodeClassRef": served}}}})
    return replace(switched, class_assumed=True)
