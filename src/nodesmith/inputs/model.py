"""Fills the planners' model from the loader's objects, for `plan`, `explain`, `lint` and `snapshot`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from nodesmith.api import kinds
from nodesmith.api.core.workloads import Deployment
from nodesmith.api.karpenter import READY, NodeClass, NodeClassRef, NodePool
from nodesmith.api.kinds import PRIORITY_CLASS, Kind, T
from nodesmith.api.reasons import some
from nodesmith.api.unsupported import as_warning
from nodesmith.cluster.model import Change, Cluster
from nodesmith.files.errors import InputError
from nodesmith.files.faults import ManifestError
from nodesmith.files.manifests import Manifest, manifest_of_pod, manifest_without_file
from nodesmith.inputs.admission import PodsRefusedError, admitted_items
from nodesmith.inputs.assumptions import dump_time
from nodesmith.inputs.autoscaling import autoscaled_items
from nodesmith.inputs.catalogue import CatalogueChoice, InputCatalogue, open_to
from nodesmith.inputs.detaching import has_strategy, settle_quotas, warn_of_missing_deployments
from nodesmith.inputs.drift import mark_drift
from nodesmith.inputs.gates import GATED
from nodesmith.inputs.given import Amend, GivenObjects, given_objects, warn_of_gaps
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.inputs.loader import Loader
from nodesmith.inputs.objects import DEFAULT_START, ObjectsByKind, claim_bare_nodes
from nodesmith.inputs.reading import RawInput
from nodesmith.inputs.stand_ins import StandIn
from nodesmith.inputs.workloads import WORKLOAD_KINDS, add_ephemeral_claims, add_pdb_statuses, add_pending_pods
from nodesmith.planning.observed import read_observed

_ADMITTED_FIRST = (PRIORITY_CLASS, kinds.STORAGE_CLASS)
_SUBJECTS = (kinds.NODE_POOL, kinds.NODE, kinds.NODE_CLAIM, kinds.POD, kinds.CRON_JOB, *WORKLOAD_KINDS, *GATED)


@dataclass(frozen=True)
class LoadedCluster:
    """A cluster's model, with the objects and the catalogue that it was built from."""

    cluster: Cluster
    """The model at `now`. It has no overlay or buffer until `add_gated_objects` is called."""
    now: datetime
    catalogue: InputCatalogue
    notices: list[str]
    manifests: list[Manifest]
    """Every object as it was written, but for the pods of a live cluster or of a large dump."""
    given: GivenObjects
    """The objects that were given. `objects` has those, and all that they imply."""
    objects: ObjectsByKind
    listed: Sequence[str]
    """The kinds that are known to be here in full."""
    assumed: list[str]
    """The kinds of which objects were missing, and were made up."""
    has_restart_policies: bool
    stand_ins: Sequence[StandIn]
    omissions: Sequence[str]
    """Those of the notices that tell of objects that are left out, or read only in part."""
    not_of_a_replay: Sequence[str]
    """Those that do not apply where a history says which pods there are."""
    not_understood: Sequence[Manifest]
    """The objects that may make pods, and were left out for want of a template."""

    @property
    def class_kind(self) -> Kind[NodeClass]:
        return self.given.class_kind

    @property
    def rejected(self) -> list[ManifestError]:
        """Of each object that could not be used, and is not in the model."""
        return self.given.rejected

    @property
    def warnings(self) -> list[str]:
        left_out = (str(e) if isinstance(e, PodsRefusedError) else f"{e}; it is left out" for e in self.rejected)
        return [*map(as_warning, self.cluster.refusals()), *left_out, *self.notices]

    def all(self, kind: Kind[T]) -> list[T]:
        return self.objects.all(kind)

    def get(self, kind: Kind[T], key: str) -> T | None:
        return self.objects.get(kind, key)

    def require_objects(self) -> None:
        """Raises InputError if there is nothing to ask about."""
        if not any(self.objects.tables.get(kind) for kind in _SUBJECTS):
            raise self.rejected[0] if self.rejected else InputError("the input has no NodePool, node or workload")


def build_model(
    raw: RawInput,
    catalogue: CatalogueChoice = None,
    amend: Amend = lambda manifest: (manifest,),
    *,
    account: str | None = None,
) -> LoadedCluster:
    """Loads the input into a model. `account` names the provider whose account has the catalogue. Raises InputError."""
    notices = list(raw.notices)
    warn = notices.append
    loader = Loader(raw, warn)
    given = given_objects(loader, raw.pods, amend, warn)
    written, samples = list(given.items.values()), list(_samples(given))
    objects = ObjectsByKind(raw.taken_at or dump_time(written, given.pods.values()) or DEFAULT_START)
    scaled = list(autoscaled_items(written, given.originals, objects.now))
    edited = {
        *given.originals,
        *((new.kind, new.key) for old, new in zip(written, scaled, strict=True) if new is not old),
    }
    written = list(admitted_items(scaled, given.rejected.append))
    _warn_of_cron_jobs(written, loader.warn_unless_replayed)
    unreadable = [error.manifest.name for error in given.rejected if error.manifest.kind == kinds.NODE.name]
    items, assumed, chosen = loader.complete([*written, *samples], catalogue, account=account, other_nodes=unreadable)

    pods = objects.tables[kinds.POD] = dict(given.pods)
    for sample in samples:  # the loader has the last word on these
        del pods[sample.key]
    _admit(objects, items, given, edited, loader.warn_unless_replayed)
    originals = {pool.name: pool for _, pool in of_kind(given.originals.values(), kinds.NODE_POOL)}
    claim_bare_nodes(objects, objects.add_claim, given.class_kind, originals, warn)
    mark_drift(objects, given, originals, warn)
    present = {kind for kind, _ in given.items}
    made_up = [item.kind.name for item in assumed]
    made_up += (kind.name for kind in (kinds.NODE, kinds.NODE_CLAIM) if kind not in present and objects.all(kind))
    warn_of_gaps(given, raw, made_up, warn)
    if kinds.DEPLOYMENT.name not in raw.listed:
        warn_of_missing_deployments(objects, loader.warn_unless_replayed)
    return LoadedCluster(
        cluster=model_of(objects, given.class_kind, chosen),
        now=objects.now,
        catalogue=chosen,
        notices=list(dict.fromkeys(notices)),
        manifests=raw.manifests,
        given=given,
        objects=objects,
        listed=raw.listed,
        assumed=sorted({*made_up, *raw.assumed}),
        has_restart_policies=raw.has_restart_policies,
        stand_ins=[manifest for manifest in loader.manifests if isinstance(manifest, StandIn)],
        omissions=loader.omissions,
        not_of_a_replay=loader.not_of_a_replay,
        not_understood=loader.not_understood,
    )


def _warn_of_cron_jobs(items: Sequence[InputObject], warn: Warn) -> None:
    due = (item.key for item, job in of_kind(items, kinds.CRON_JOB) if not (job.metadata.uid or job.spec.suspend))
    if names := some(due):
        warn(f"a plan has no pods of CronJobs, which `simulate` runs on their schedules: {names}")


def _samples(given: GivenObjects) -> Iterator[InputObject]:
    """Yields enough of the pods that have no manifest to show all that they take for granted."""
    nodes = {key for kind, key in given.items if kind is kinds.NODE} | {""}
    blank, seen = manifest_without_file({"apiVersion": "v1", "kind": kinds.POD.name}, "the cluster"), set()
    for pod in given.pods.values():
        spec = pod.spec  # equal parts are one object
        sort = id(pod.metadata.owner_references), id(spec.node_selector), spec.priority_class_name
        if spec.node_name not in nodes:
            yield InputObject(manifest_of_pod(pod, blank.file), kinds.POD, pod)
        elif spec.volumes or sort not in seen or not pod.metadata.owner_references:
            seen.add(sort)
            yield InputObject(blank, kinds.POD, pod)


def _admit(
    objects: ObjectsByKind, items: Sequence[InputObject], given: GivenObjects, edited: Collection[object], warn: Warn
) -> None:
    for item in sorted(items, key=lambda item: item.kind not in _ADMITTED_FIRST):
        objects.admit(item.kind, item.view)
    for item, written in of_kind(items, kinds.POD):
        if not written.metadata.uid and (pod := objects.get(kinds.POD, item.key)):
            add_ephemeral_claims(objects, pod, item.manifest.body.get("spec", {}))
    pods, had = objects.tables[kinds.POD], len(objects.tables[kinds.POD])
    given.rejected += add_pending_pods(objects, items, edited, warn)
    objects.name_namespaces()
    settle_quotas(objects, {key.partition("/")[0] for key in islice(pods, had, None)}, warn)
    objects.provide_new_volumes()
    unsettled = (item.key for item, _ in of_kind(items, kinds.PDB) if _needs_status(item, given))
    add_pdb_statuses(objects, [pdb for key in unsettled if (pdb := objects.get(kinds.PDB, key))])


def _needs_status(pdb: InputObject, given: GivenObjects) -> bool:
    """Whether the PDB has none, or one from before its edit, or the zeros that `kubectl create` prints."""
    status = pdb.manifest.body.get("status")
    is_seen = status and (status.get("conditions") or status.get("observedGeneration"))
    blank = not status or (status.get("expectedPods") == 0 and not is_seen)
    original = given.originals.get((kinds.PDB, pdb.key))
    return blank or (original is not None and original.manifest.body.get("spec") != pdb.manifest.body.get("spec"))


def model_of(objects: ObjectsByKind, class_kind: Kind[NodeClass], catalogue: InputCatalogue) -> Cluster:
    cluster = Cluster(class_kind)
    usable = (found for found in objects.all(class_kind) if found.status.is_true(READY) and not found.deleting)
    cluster.catalogues.update(
        {NodeClassRef(class_kind.group, class_kind.name, c.name): catalogue.of_class(c.name) for c in usable}
    )
    # Ties go to the first node. A running controller has them as they joined, and then those that have yet to.
    nodes = sorted(objects.all(kinds.NODE), key=lambda node: node.age_order[0])
    changes = (
        Change(kind, obj.key, open_to(obj, catalogue.missing_labels) if isinstance(obj, NodePool) else obj)
        for kind in dict.fromkeys((kinds.NODE, *kinds.WATCHED, class_kind))
        for obj in (nodes if kind is kinds.NODE else objects.all(kind))
        if not isinstance(obj, Deployment) or has_strategy(obj)
    )
    cluster.catch_up(changes, objects.now)
    read_observed(cluster).mark_offerings(cluster)
    return cluster
