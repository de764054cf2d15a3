"""The objects in force: usable, and each as its last file has it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import SERVICE, Kind
from nodesmith.api.meta import Object
from nodesmith.api.unstructured import merged
from nodesmith.files.faults import ManifestError, fault
from nodesmith.files.manifests import Manifest, manifest_of_pod
from nodesmith.inputs.assumptions import storage_class_names
from nodesmith.inputs.items import InputObject, Warn
from nodesmith.inputs.loader import Loader
from nodesmith.providers.offline import OfflineProvider

_IDENTITY = ("uid", "creationTimestamp", "deletionTimestamp", "generation", "ownerReferences", "finalizers")
_CONTROLLERS_ANNOTATIONS = (keys.POOL_HASH, keys.POOL_HASH_VERSION, keys.TAKEOVER, keys.ROLL, keys.CONTROLLER_STATUS)


@dataclass
class GivenObjects:
    class_kind: Kind[NodeClass]
    provider: OfflineProvider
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
            item = item if item.view.metadata.uid else _applied_over(earlier, item, self.provider)
        self.items[place] = item

    def class_edits(self) -> Iterator[tuple[str, NodeClass, NodeClass]]:
        """Yields the name, first version and last version of each node class that a later file overrides."""
        for (kind, name), original in self.originals.items():
            if isinstance(old := original.view, NodeClass) and isinstance(
                new := self.items[kind, name].view, NodeClass
            ):
                yield name, old, new


def given_objects(
    loader: Loader, pods: Mapping[str, Pod], amend: Callable[[Manifest], Manifest], warn: Warn
) -> GivenObjects:
    """Returns the objects in force. `pods` are those without manifests, and `amend` may edit each manifest first."""
    given = GivenObjects(loader.class_kind, loader.provider, pods=dict(pods))
    for item in loader.select([amend(_named(manifest)) for manifest in loader.manifests], given.rejected.append):
        try:
            if item.kind is not SERVICE:
                _check(item)
                given.add(item)
        except ManifestError as error:
            given.rejected.append(error)
    for item in loader.select(list(_unreadable_running_pods(given.rejected))):
        if (item.kind, item.key) not in given.items:
            warn(f"pod {item.key} cannot be read but is on a node, so it counts as having {keys.DO_NOT_DISRUPT}")
            given.add(item)
    return given


def _named(manifest: Manifest) -> Manifest:
    if manifest.name or not isinstance(prefix := (manifest.body.get("metadata") or {}).get("generateName"), str):
        return manifest
    return replace(manifest, body=merged(manifest.body, {"metadata": {"name": prefix.rstrip("-")}}))


def _check(item: InputObject) -> None:
    if not item.view.name:
        raise fault(item.manifest, ("metadata", "name"), "it is required")
    list(storage_class_names(item))


def _applied_over(earlier: InputObject, later: InputObject, provider: OfflineProvider) -> InputObject:
    """As after `kubectl apply`: the object keeps its identity, its status, and what controllers wrote on it."""
    old = earlier.manifest.body
    if not earlier.view.metadata.uid:
        return later
    meta = {name: old["metadata"].get(name) for name in _IDENTITY}
    marks = earlier.view.metadata.annotations
    meta["annotations"] = {
        key: marks[key] for key in marks if key in _CONTROLLERS_ANNOTATIONS or key in provider.hash_annotations
    }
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


def _unreadable_running_pods(rejected: Sequence[ManifestError]) -> Iterator[Manifest]:
    """Without its unreadable pod, a node might pass for empty."""
    for manifest in (error.manifest for error in rejected if error.manifest.kind == kinds.POD.name):
        with suppress(KeyError, TypeError):
            if isinstance(node := manifest.body["spec"]["nodeName"], str) and node and manifest.name:
                meta = {"name": manifest.name, "namespace": manifest.namespace}
                body = {"metadata": meta | {"annotations": {keys.DO_NOT_DISRUPT: "true"}}, "spec": {"nodeName": node}}
                yield replace(manifest, body=body | {"apiVersion": "v1", "kind": kinds.POD.name})
