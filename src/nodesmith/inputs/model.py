"""From the objects that were read to the planners' model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.karpenter import READY, NodeClass, NodeClassRef, NodePool
from nodesmith.api.kinds import PRIORITY_CLASS, Kind, T
from nodesmith.api.meta import Object
from nodesmith.api.unsupported import as_warning
from nodesmith.cluster.model import Change, Cluster
from nodesmith.files.errors import InputError
from nodesmith.files.faults import ManifestError
from nodesmith.files.manifests import Manifest, manifest_of_pod, unfiled
from nodesmith.inputs.account import account_stock
from nodesmith.inputs.assumptions import assumed_items
from nodesmith.inputs.catalogue import InputCatalogue, choose_stock
from nodesmith.inputs.claims import claim_bare_nodes, class_edits, judge_daemons, judge_drift, warn_of_disputes
from nodesmith.inputs.dumps import completed, dump_time, last_moment
from nodesmith.inputs.gaps import warn_of_gaps
from nodesmith.inputs.gates import GATED
from nodesmith.inputs.given import GivenObjects, contents_of
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.inputs.objects import ObjectsByKind
from nodesmith.inputs.reading import RawInput
from nodesmith.inputs.workloads import WORKLOAD_KINDS, add_ephemeral_claims, add_pending_pods, settle_budgets
from nodesmith.planning.controller_status import shunned, status_of, taken_back, unavailable
from nodesmith.planning.nodes.outages import ZoneOutages
from nodesmith.sim.loop import DEFAULT_START

_ADMITTED_FIRST = (PRIORITY_CLASS, kinds.STORAGE_CLASS)
_SUBJECTS = (kinds.NODE_POOL, kinds.NODE, kinds.NODE_CLAIM, kinds.POD, *WORKLOAD_KINDS, *GATED)


@dataclass(frozen=True)
class LoadedCluster:
    cluster: Cluster
    """Stocked, and caught up to `now`. It has no overlay or buffer until `open_gates` is called."""
    now: datetime
    catalogue: InputCatalogue
    notices: list[str]
    manifests: list[Manifest]
    """Every object as it was written, but for the pods of a live cluster or of a large dump."""
    contents: GivenObjects
    """The objects that were given. `objects` has those, and all that they imply."""
    objects: ObjectsByKind
    listed: Sequence[str]
    """The kinds that are known to be here in full."""
    assumed: list[str]
    """The kinds of which objects were missing, and were made up."""
    has_restart_policies: bool

    @property
    def class_kind(self) -> Kind[NodeClass]:
        return self.contents.class_kind

    @property
    def rejected(self) -> list[ManifestError]:
        """Of each object that could not be used, and is not in the model."""
        return self.contents.rejected

    @property
    def warnings(self) -> list[str]:
        left_out = (f"{error}; it is left out" for error in self.rejected)
        return [*map(as_warning, self.cluster.refusals()), *left_out, *self.notices]

    def all(self, kind: Kind[T]) -> list[T]:
        return self.objects.all(kind)

    def get(self, kind: Kind[T], key: str) -> T | None:
        return self.objects.get(kind, key)

    def manifest_of(self, kind: Kind[Object], key: str) -> Manifest | None:
        """The version in force. An object that was assumed has none."""
        item = self.contents.items.get((kind, key))
        return item.manifest if item else None

    def require_objects(self) -> None:
        """Raises InputError if there is nothing to ask about."""
        if not any(self.objects.tables.get(kind) for kind in _SUBJECTS):
            raise self.rejected[0] if self.rejected else InputError("the input has no NodePool, node or workload")


def build_model(
    reading: RawInput,
    catalogue: InputCatalogue | str | Path | None = None,
    amend: Callable[[Manifest], Manifest] = lambda manifest: manifest,
    *,
    account: bool = False,
) -> LoadedCluster:
    """With `account`, the catalogue is asked of AWS. Raises InputError for an unusable catalogue."""
    notices = list(reading.notices)
    warn = notices.append
    contents = contents_of(reading, amend, warn)
    given = list(contents.items.values())
    objects = ObjectsByKind(reading.taken_at or _time_of(given, contents.pods))
    unreadable = [error.manifest.name for error in contents.rejected if error.manifest.kind == kinds.NODE.name]
    samples = list(_samples(contents))
    items = completed([*given, *samples], unreadable, warn)
    assumed = assumed_items(items, contents.class_kind, warn)
    catalogue = account_stock([*assumed, *items], warn) if account else catalogue or reading.stock
    stock = choose_stock(items, (), catalogue, warn)
    pods = objects.tables[kinds.POD] = dict(contents.pods)
    for sample in samples:  # `completed` has the last word on these
        del pods[sample.key]
    _admit(objects, [*assumed, *items], contents, warn)
    _settle_claims(objects, contents, warn)
    made_up = [item.kind.name for item in assumed] + _rebuilt(objects, contents)
    warn_of_gaps(contents, reading, made_up, warn)
    return LoadedCluster(
        cluster=model_of(objects, contents.class_kind, stock),
        now=objects.now,
        catalogue=stock,
        notices=list(dict.fromkeys(notices)),
        manifests=reading.manifests,
        contents=contents,
        objects=objects,
        listed=reading.listed,
        assumed=sorted({*made_up, *reading.assumed}),
        has_restart_policies=reading.has_restart_policies,
    )


def _rebuilt(objects: ObjectsByKind, contents: GivenObjects) -> list[str]:
    given = {kind for kind, _ in contents.items}
    return [kind.name for kind in (kinds.NODE, kinds.NODE_CLAIM) if kind not in given and objects.tables.get(kind)]


def _time_of(items: Sequence[InputObject], pods: Mapping[str, Pod]) -> datetime:
    moments = (dump_time(items), *(last_moment(pod) for pod in pods.values() if pod.metadata.creation_timestamp))
    return max(filter(None, moments), default=DEFAULT_START)


def _samples(contents: GivenObjects) -> Iterator[InputObject]:
    """Of the pods that have no manifest, enough to show all that they take for granted."""
    nodes = {key for kind, key in contents.items if kind is kinds.NODE} | {""}
    blank, seen = unfiled({"apiVersion": "v1", "kind": kinds.POD.name}, "the cluster"), set()
    for pod in contents.pods.values():
        spec = pod.spec  # equal parts are one object
        sort = id(pod.metadata.owner_references), id(spec.node_selector), spec.priority_class_name
        if spec.node_name not in nodes:
            yield InputObject(manifest_of_pod(pod, blank.file), kinds.POD, pod)
        elif spec.volumes or sort not in seen or not pod.metadata.owner_references:
            seen.add(sort)
            yield InputObject(blank, kinds.POD, pod)


def _admit(objects: ObjectsByKind, items: Sequence[InputObject], contents: GivenObjects, warn: Warn) -> None:
    for item in sorted(items, key=lambda item: item.kind not in _ADMITTED_FIRST):
        objects.admit(item.kind, item.view)
    for item, written in of_kind(items, kinds.POD):
        if not written.metadata.uid and (pod := objects.get(kinds.POD, item.key)):
            add_ephemeral_claims(objects, pod, item.manifest.body.get("spec", {}))
    contents.rejected += add_pending_pods(objects, items, contents.originals, warn)
    objects.name_namespaces()
    unsettled = (item.key for item, _ in of_kind(items, kinds.PDB) if not item.manifest.body.get("status"))
    settle_budgets(objects, [pdb for key in unsettled if (pdb := objects.get(kinds.PDB, key))])


def _settle_claims(objects: ObjectsByKind, contents: GivenObjects, warn: Warn) -> None:
    originals = {pool.name: pool for _, pool in of_kind(contents.originals.values(), kinds.NODE_POOL)}
    claim_bare_nodes(objects, contents.class_kind, originals, warn)
    judge_drift(objects, contents.class_kind, originals, dict(class_edits(contents)))
    judge_daemons(objects, contents.class_kind)
    warn_of_disputes(objects, contents.class_kind, warn)


def model_of(objects: ObjectsByKind, class_kind: Kind[NodeClass], stock: InputCatalogue) -> Cluster:
    cluster = Cluster(class_kind)
    usable = (found for found in objects.all(class_kind) if found.status.is_true(READY) and not found.deleting)
    cluster.catalogues.update(
        {NodeClassRef(class_kind.group, class_kind.name, c.name): stock.of_class(c.name) for c in usable}
    )
    changes = (
        Change(kind, obj.key, _open_to(obj, stock.unsold) if isinstance(obj, NodePool) else obj)
        for kind in (*kinds.WATCHED, class_kind)
        for obj in objects.all(kind)
    )
    cluster.catch_up(changes, objects.now)
    _heed_bulletins(cluster, stock)
    return cluster


def _heed_bulletins(cluster: Cluster, stock: InputCatalogue) -> None:
    bulletins, now = {name: status_of(pool) for name, pool in cluster.pools.items()}, cluster.now
    setbacks = [setback for bulletin in bulletins.values() for setback in bulletin.setbacks]
    cluster.catalogues.unavailable = unavailable(setbacks, now)
    setbacks += ZoneOutages(state.node for state in cluster.nodes.values() if state.node).failures()
    cluster.catalogues.recently_failed = shunned(setbacks, now, stock.types, cluster.claims.values())
    cluster.catalogues.interrupted = taken_back(setbacks, now, stock.types)
    pauses = ((name, bulletin.launches_paused) for name, bulletin in bulletins.items())
    cluster.launch_pauses = {name: why for name, why in pauses if why and why.until and now < why.until}


def _open_to(pool: NodePool, unsold: Sequence[str]) -> NodePool:
    """The real provider would set these labels, so a pod that asks for one must not be refused for its absence."""
    template = pool.spec.template
    named = {requirement.key for requirement in template.spec.requirements}
    if not (added := [Requirement(key, "NotIn", ("unknown",)) for key in unsold if key not in named]):
        return pool
    spec = replace(template.spec, requirements=(*template.spec.requirements, *added))
    return replace(pool, spec=replace(pool.spec, template=replace(template, spec=spec)))
