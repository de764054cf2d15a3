"""The objects in force, each as its last file has it, and the kinds that a dump leaves out."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.api.unstructured import merged
from nodesmith.files.faults import ManifestError, fault
from nodesmith.files.manifests import Manifest, manifest_of_pod
from nodesmith.inputs.assumptions import storage_class_names
from nodesmith.inputs.gates import GATED
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.inputs.loader import Loader
from nodesmith.inputs.reading import RawInput
from nodesmith.planning.controller_status import status_of
from nodesmith.planning.rules.lost_work import job_key
from nodesmith.providers.offline import OfflineProvider

Amend = Callable[[Manifest], Sequence[Manifest]]
_IDENTITY = ("uid", "creationTimestamp", "deletionTimestamp", "generation", "ownerReferences", "finalizers")
_CONTROLLERS_ANNOTATIONS = (keys.POOL_HASH, keys.POOL_HASH_VERSION, keys.TAKEOVER, keys.ROLL, keys.CONTROLLER_STATUS)


@dataclass
class GivenObjects:
    """The usable objects of an input, each as its last file has it."""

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
            old, new = original.view, self.items[kind, name].view
            if isinstance(old, NodeClass) and isinstance(new, NodeClass):
                yield name, old, new


def given_objects(loader: Loader, pods: Mapping[str, Pod], amend: Amend, warn: Warn) -> GivenObjects:
    """Returns the objects in force. `pods` are those without manifests, and `amend` may replace each manifest first."""
    given = GivenObjects(loader.class_kind, loader.provider, pods=dict(pods))
    for item in loader.select([new for old in loader.manifests for new in amend(_named(old))], given.rejected.append):
        try:
            if not item.view.name:
                raise fault(item.manifest, ("metadata", "name"), "it is required")
            list(storage_class_names(item))  # raises for a malformed volume claim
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


def _applied_over(earlier: InputObject, later: InputObject, provider: OfflineProvider) -> InputObject:
    """Merges as `kubectl apply` does: the object keeps its identity, its status, and what controllers wrote on it."""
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
    """Yields a protected stand-in for each unreadable pod on a node, which might otherwise pass for empty."""
    for manifest in (error.manifest for error in rejected if error.manifest.kind == kinds.POD.name):
        with suppress(KeyError, TypeError):
            if isinstance(node := manifest.body["spec"]["nodeName"], str) and node and manifest.name:
                meta = {"name": manifest.name, "namespace": manifest.namespace}
                body = {"metadata": meta | {"annotations": {keys.DO_NOT_DISRUPT: "true"}}, "spec": {"nodeName": node}}
                yield replace(manifest, body=body | {"apiVersion": "v1", "kind": kinds.POD.name})


_PLURALS = (
    *("nodeclaims", "nodes", "csinodes", "namespaces", "priorityclasses", "storageclasses", "pv", "pvc", "pdb"),
    *(kind.plural for kind in kinds.FOR_DETACHING),
    *("daemonsets", "jobs", "pods"),
)
_WITHOUT: dict[Kind[Object], str] = {
    kinds.POD: "no Pods, so every node counts as empty",
    kinds.PDB: "no PodDisruptionBudgets, so it is assumed that none holds a pod",
    kinds.JOB: "no Jobs, so every pod of a Job holds its node against consolidation",
    **{kind: f"no {kind.name}s, although the controller has their feature gate on" for kind in GATED},
}


def warn_of_gaps(given: GivenObjects, raw: RawInput, assumed: Collection[str], warn: Warn) -> None:
    """Warns of the kinds that a dump lacks. `assumed` are those of which objects had to be made up."""
    listed = raw.listed
    if raw.assumed:
        warn(f"the snapshot was made from input that lacked some objects, so it assumes: {', '.join(raw.assumed)}")
    if not raw.has_restart_policies and any(p.has_custom_controller and p.is_workload for p in _pods(given)):
        warn(
            "the snapshot is from a release that left out restartPolicy, so a pod that runs once, such as a "
            "workflow's step, may be shown as evicted although it would hold its node; take a new snapshot"
        )
    present = {kind for kind, _ in given.items} | ({kinds.POD} if given.pods else set())
    from_a_cluster = any(kind is kinds.POD and item.view.metadata.uid for (kind, _), item in given.items.items())
    has_nodes = bool(present & {kinds.NODE, kinds.NODE_CLAIM})
    if not (has_nodes or from_a_cluster or given.pods):
        return
    served = _served(given)
    expected: list[Kind[Object]] = [kinds.POD, kinds.PDB, kinds.NODE, kinds.NODE_CLAIM, kinds.NODE_POOL]
    expected += (kind for kind in GATED if kind in served)
    if kinds.DAEMON_SET not in present and any(pod.is_daemon for pod in _pods(given)):
        expected.append(kinds.DAEMON_SET)
    if kinds.JOB not in present and any(job_key(pod) and not pod.finished for pod in _pods(given)):
        expected.append(kinds.JOB)
    lacking = [kind for kind in expected if kind not in present and kind.name not in listed]
    for kind in lacking:
        if kind in _WITHOUT and has_nodes:
            warn(f"the input has {_WITHOUT[kind]}")
    if lacking or any(name not in listed for name in assumed):
        plurals = ",".join(dict.fromkeys((given.class_kind.plural, *_PLURALS, *(kind.plural for kind in served))))
        warn(f"for a full dump: kubectl get -A -o json nodepools,{plurals} > dump.json")


def _served(given: GivenObjects) -> list[Kind[Object]]:
    """Returns the gated kinds that the cluster is known to have. kubectl fails on one whose CRD is missing."""
    pools = (pool for _, pool in of_kind(given.items.values(), kinds.NODE_POOL))
    known = {kind for pool in pools for kind in status_of(pool).policy.gated_kinds}
    known |= {kind for (kind, _), item in given.items.items() if kind in GATED and item.view.metadata.uid}
    overlays = [kinds.NODE_OVERLAY] if kinds.NODE_OVERLAY in known else []
    return [*overlays, *(kinds.FOR_BUFFERS if kinds.CAPACITY_BUFFER in known else ())]


def _pods(given: GivenObjects) -> Iterator[Pod]:
    yield from given.pods.values()
    yield from (pod for _, pod in of_kind(given.items.values(), kinds.POD))
