"""The objects in force: usable, and each as its last file has it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nodesmith.api import keys, kinds
from nodesmith.api.aws import ec2
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import SERVICE, Kind
from nodesmith.api.meta import Object
from nodesmith.api.unstructured import merged
from nodesmith.files.faults import ManifestError, fault
from nodesmith.files.manifests import Manifest, manifest_of_pod
from nodesmith.inputs.assumptions import storage_class_names
from nodesmith.inputs.items import InputObject, Warn, class_kind_of, select
from nodesmith.inputs.reading import RawInput
from nodesmith.inputs.v1beta1 import upgraded

_IDENTITY = ("uid", "creationTimestamp", "deletionTimestamp", "generation", "ownerReferences", "finalizers")


@dataclass
class GivenObjects:
    class_kind: Kind[NodeClass]
    items: dict[tuple[Kind[Object], str], InputObject] = field(default_factory=dict)
    pods: dict[str, Pod] = field(default_factory=dict)
    """Those that are not among the items."""
    originals: dict[tuple[Kind[Object], str], InputObject] = field(default_factory=dict)
    """The first version of each object that a later one overrides."""
    rejected: list[ManifestError] = field(default_factory=list)

    def add(self, item: InputObject) -> None:
        place = item.kind, item.key
        if item.kind is kinds.POD and (pod := self.pods.pop(item.key, None)):
            self.items[place] = InputObject(manifest_of_pod(pod, item.manifest.file), kinds.POD, pod)
        if earlier := self.items.get(place):
            self.originals.setdefault(place, earlier)
            item = item if item.view.metadata.uid else _applied_over(earlier, item)
        self.items[place] = item


def contents_of(reading: RawInput, amend: Callable[[Manifest], Manifest], warn: Warn) -> GivenObjects:
    manifests = [amend(_named(manifest)) for manifest in upgraded(reading.manifests, warn)]
    contents = GivenObjects(class_kind_of(manifests), pods=dict(reading.pods))
    for item in select(manifests, contents.class_kind, warn, contents.rejected.append):
        try:
            if item.kind is not SERVICE:
                _check(item)
                contents.add(item)
        except ManifestError as error:
            contents.rejected.append(error)
    for item in select(list(_running_remains(contents.rejected)), contents.class_kind, warn):
        if (item.kind, item.key) not in contents.items:
            warn(f"pod {item.key} cannot be read but is on a node, so it counts as having {keys.DO_NOT_DISRUPT}")
            contents.add(item)
    return contents


def _named(manifest: Manifest) -> Manifest:
    if manifest.name or not isinstance(prefix := (manifest.body.get("metadata") or {}).get("generateName"), str):
        return manifest
    return replace(manifest, body=merged(manifest.body, {"metadata": {"name": prefix.rstrip("-")}}))


def _check(item: InputObject) -> None:
    if not item.view.name:
        raise fault(item.manifest, ("metadata", "name"), "it is required")
    list(storage_class_names(item))


def _applied_over(earlier: InputObject, later: InputObject) -> InputObject:
    """As after `kubectl apply`: the object keeps its identity, its status, and what controllers wrote on it."""
    old = earlier.manifest.body
    if not earlier.view.metadata.uid:
        return later
    meta = {name: old["metadata"].get(name) for name in _IDENTITY}
    marks = earlier.view.metadata.annotations
    meta["annotations"] = {key: marks[key] for key in marks if _is_a_controllers(key)}
    kept = {"metadata": meta, "status": None if earlier.kind is kinds.PDB else old.get("status")}
    if isinstance(earlier.view, Pod):
        kept["spec"] = {"nodeName": earlier.view.spec.node_name}
    if earlier.kind in (kinds.NODE, kinds.VOLUME_CLAIM):  # most of these is not the user's to write
        kept = old
    applied = later.derived(later.kind, merged(kept, later.manifest.body))
    # `select` gave the later one a status for want of one. It stands if the earlier was not ready for its fields' sake.
    if isinstance(earlier.view, NodeClass) and not earlier.view.unsupported:
        applied = applied.edited({"status": old.get("status")})
    return replace(applied, class_assumed=later.class_assumed)


def _is_a_controllers(annotation: str) -> bool:
    hashes = keys.POOL_HASH, keys.POOL_HASH_VERSION, ec2.CLASS_HASH, ec2.CLASS_HASH_VERSION
    return annotation in (*hashes, keys.TAKEOVER, keys.ROLL, keys.CONTROLLER_STATUS)


def _running_remains(rejected: Sequence[ManifestError]) -> Iterator[Manifest]:
    """Without its unreadable pod, a node might pass for empty."""
    for manifest in (error.manifest for error in rejected if error.manifest.kind == kinds.POD.name):
        with suppress(KeyError, TypeError):
            if isinstance(node := manifest.body["spec"]["nodeName"], str) and node and manifest.name:
                meta = {"name": manifest.name, "namespace": manifest.namespace}
                body = {"metadata": meta | {"annotations": {keys.DO_NOT_DISRUPT: "true"}}, "spec": {"nodeName": node}}
                yield replace(manifest, body=body | {"apiVersion": "v1", "kind": kinds.POD.name})
