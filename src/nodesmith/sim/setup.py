"""The input of a simulation, checked for size and fitted to the simulated controllers, and the cluster at its start."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import accumulate
from pathlib import Path
from random import Random

import msgspec

from nodesmith.api import kinds
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.quantity import NODES, parse_resources
from nodesmith.api.core.workloads import Deployment, Job, ReplicaSet, StatefulSet
from nodesmith.api.karpenter import NodeClass, NodePool
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET, Kind
from nodesmith.api.meta import Json, Object
from nodesmith.api.reasons import Reason, some
from nodesmith.api.unstructured import merged
from nodesmith.api.unsupported import as_warning, refusals
from nodesmith.cluster.buffers import BufferRequest, buffer_request, source_of
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.files.errors import InputError
from nodesmith.inputs.admission import admitted_items
from nodesmith.inputs.assumptions import dump_time, read_time
from nodesmith.inputs.catalogue import InputCatalogue, with_open_pools
from nodesmith.inputs.drift import class_drift
from nodesmith.inputs.ignored_fields import ignored_fields
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.inputs.loader import Loader
from nodesmith.inputs.objects import DEFAULT_START, claim_bare_nodes
from nodesmith.inputs.reading import read_files
from nodesmith.inputs.workloads import MOST_PODS, as_scalable, count_field, is_shape_only, pods_reported
from nodesmith.kube.port import Refused
from nodesmith.planning.policy import Policy
from nodesmith.providers.bundled import CLASS_KINDS
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.cluster import SimCluster, apply_items, give_claim
from nodesmith.sim.loop import VirtualClock
from nodesmith.sim.overrides import classes_assumed_without, versions_of
from nodesmith.sim.run_times import with_run_times
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.edits import Applied
from nodesmith.sim.scenario.initial_state import add_initial_nodes, apply_world, named_nodes
from nodesmith.sim.scenario.reading import Scenario, TracedPod, is_scenario, read_scenario
from nodesmith.sim.scenario.recorded import without_replayed
from nodesmith.sim.scheduler.others import serve_other_schedulers
from nodesmith.sim.scheduler.scheduler import SchedulerMode
from nodesmith.sim.usable import usable_items


@dataclass(frozen=True)
class SimulationInput:
    """All that a simulation is given."""

    items: Sequence[InputObject]
    """The objects that there are at the start."""
    scenario: Scenario | None
    applied: Applied
    """The objects that each `apply` step brings."""
    class_kind: Kind[NodeClass]
    catalogue: InputCatalogue
    start: datetime
    all_items: Sequence[InputObject]  # with those that steps bring
    variant: Collection[str]
    """The names of the files that only this run has."""
    first_types: Mapping[str, Sequence[InstanceType]]
    """By name, what each overridden node class launched before."""
    drifted_classes: Mapping[str, Reason]


def read_setup(
    paths: Sequence[str | Path], catalogue: str | Path | None, warn: Warn, variant: Collection[str] = ()
) -> SimulationInput:
    """Loads the files, and the scenario among them. `variant` names those that are a variant's. Raises InputError."""
    raw = read_files(paths, share_pods=False)
    class_names = {kind.name for kind in CLASS_KINDS}  # a canary's classes are in the scenario's group
    scripts = [found for found in raw.manifests if is_scenario(found) and found.kind not in class_names]
    if scenario := read_scenario(scripts):
        check_scenario_size(scenario)
    if any(script.file in variant for script in scripts):  # its nodes are laid out for the variant's own objects
        variant = ()
    entries = [entry for entry in scenario.entries if isinstance(entry.action, schema.Apply)] if scenario else []
    nodes = list(named_nodes(scenario)) if scenario else []
    raw.manifests = [manifest for manifest in raw.manifests if manifest not in scripts]
    if scenario and scenario.spec.recorded:
        raw.manifests, raw.taken_at = without_replayed(raw.manifests, scenario.spec.recorded), None
    loader = Loader(raw, warn, [manifest for entry in entries for manifest in entry.manifests])
    items = list(usable_items(loader, loader.manifests, warn))
    items = [*classes_assumed_without(variant, items, loader.class_kind), *items]
    items = list(with_jobs_frozen(list(with_shapes_as_templates(items)), warn))
    items = list(with_daemons_admitted(list(with_run_times(items, warn))))
    start = _start(scenario, raw.taken_at or dump_time(items))
    applied = {entry: list(usable_items(loader, loader.converted(entry.manifests), warn)) for entry in entries}
    applied = {entry: list(with_run_times(more, warn)) for entry, more in applied.items()}
    later = [item for more in applied.values() for item in more]
    if not (items or later):
        raise InputError("nothing to simulate: the input has no NodePool, node or workload")
    for warning in ignored_fields((*items, *later)):
        warn(warning)
    for why in refusals((item.view for item in (*items, *later)), loader.class_kind):
        warn(as_warning(why))
    names, zones = [name for name, _, _ in nodes], [node.zone for _, node, _ in nodes if node.zone]
    items, _, chosen = loader.complete(items, catalogue, later=later, other_nodes=names, zones=zones)
    items = list(with_open_pools(_without_repeated_pods(items), chosen.missing_labels))
    applied = {entry: list(with_open_pools(more, chosen.missing_labels)) for entry, more in applied.items()}
    versions = versions_of(items, variant)
    class_edits = list(versions.class_edits())
    before = loader.catalogue_for(versions.first, catalogue, zones) if class_edits else chosen
    return SimulationInput(
        items=items,
        scenario=scenario,
        applied=applied,
        class_kind=loader.class_kind,
        catalogue=chosen,
        start=start,
        all_items=[*items, *later],
        variant=variant,
        first_types={name: before.of_class(name) for name, _, _ in class_edits},
        drifted_classes=dict(class_drift(class_edits, loader.class_kind.name, loader.provider)),
    )


def build_cluster(setup: SimulationInput, seed: int, scheduler: SchedulerMode, warn: Warn) -> SimCluster:
    """Returns the cluster at the start. Call it within `run_virtual`, at time 0. Raises InputError."""
    clock, random, catalogue = VirtualClock(setup.start), Random(f"cluster {seed}"), setup.catalogue
    cluster = SimCluster(clock, random, catalogue.types, class_kind=setup.class_kind, scheduler=scheduler)
    cluster.provider.types_by_class = {**catalogue.by_class, **setup.first_types}
    if setup.scenario:
        specs = [pool.spec.template.spec for _, pool in of_kind(setup.all_items, kinds.NODE_POOL)]
        specs += [claim.spec for _, claim in of_kind(setup.all_items, kinds.NODE_CLAIM)]
        apply_world(cluster, setup.scenario, [taint.key for spec in specs for taint in spec.startup_taints or ()])
    limit_counts(cluster.server)
    serve_other_schedulers(cluster.scheduler.queue, setup.all_items, warn)
    first, later = versions_of(setup.items, setup.variant)
    apply_items(cluster, first)
    claim_bare_nodes(cluster, partial(give_claim, cluster), setup.class_kind, {}, warn)
    if setup.scenario:
        add_initial_nodes(cluster, setup.scenario)
    cluster.provider.types_by_class = catalogue.by_class
    apply_items(cluster, later)
    for claim in cluster.all(kinds.NODE_CLAIM):
        if claim.status.provider_id and (why := setup.drifted_classes.get(claim.class_ref.name)):
            cluster.provider.drifted[claim.status.provider_id] = why
    return cluster


def _start(scenario: Scenario | None, dumped: datetime | None) -> datetime:
    if scenario is None or scenario.spec.start is None:
        return dumped or DEFAULT_START
    with scenario.location.at("start").blamed_for(ValueError):
        start = read_time(scenario.spec.start)
    if dumped and start < dumped:
        hint = "; a replay has its own cluster, so leave the dump out" * (scenario.spec.recorded is not None)
        raise scenario.location.at("start").fault(f"it is before the dump's own time, {format_time(dumped)}{hint}")
    return start


def gate_warnings(items: Sequence[InputObject], policy: Policy) -> Iterator[str]:
    static = [item for item, pool in of_kind(items, kinds.NODE_POOL) if pool.spec.replicas is not None]
    overlays, buffers = ([i for i in items if i.kind is kind] for kind in (kinds.NODE_OVERLAY, kinds.CAPACITY_BUFFER))
    for gate, on, found, effect in (
        ("StaticCapacity", policy.static_capacity, static, "nothing is launched or removed for"),
        ("NodeOverlay", policy.node_overlay, overlays, "nothing is changed by"),
        ("CapacityBuffer", policy.capacity_buffer, buffers, "no room is kept for"),
    ):
        if found and not on:
            names = some(f"{item.kind.name.lower()}/{item.key}" for item in found)
            yield f"{effect} {names} without --feature-gates {gate}=true"


def _without_repeated_pods(items: Sequence[InputObject]) -> Iterator[InputObject]:
    """Keeps the last version of each hand-written pod, since a pod cannot be edited."""
    last = {item.key: item for item, pod in of_kind(items, kinds.POD) if not pod.metadata.uid}
    return (item for item in items if item.kind is not kinds.POD or item.view.metadata.uid or last[item.key] is item)


def with_daemons_admitted(items: Sequence[InputObject]) -> Iterator[InputObject]:
    """Gives DaemonSets the sizes that admission gives their pods, which a real cluster's controller has seen run."""
    rules = [item for item in items if item.kind in (kinds.LIMIT_RANGE, kinds.RUNTIME_CLASS)]
    for item in items:
        # One whose pods are refused stays as it is, and the run reports the refusal.
        admitted = admitted_items([item, *rules], lambda refusal: None) if item.kind is kinds.DAEMON_SET else ()
        yield next((found for found in admitted if found.kind is item.kind), item)


def with_jobs_frozen(items: Sequence[InputObject], warn: Warn) -> Iterator[InputObject]:
    """Keeps each dumped Job to the pods that it has. A snapshot's Job takes one as its template, or is left out."""
    active: defaultdict[str, list[InputObject]] = defaultdict(list)
    for item, pod in of_kind(items, kinds.POD):
        if pod.controller and not (pod.finished or pod.deleting):
            active[pod.controller.uid].append(item)
    settled: dict[int, InputObject | None] = {}
    short = []
    for item, job in of_kind(items, kinds.JOB):
        pods, shape, patch = active[job.metadata.uid], is_shape_only(job), Json()
        if (reported := 0 if shape else pods_reported(item)) is None:
            continue
        if (has := max(len(pods), reported)) < job.pods_wanted:
            short.append(item.key)
            patch["parallelism"] = has
        elif job.status.is_true("FailureTarget") or job.status.is_true("SuccessCriteriaMet"):
            patch["parallelism"] = 0  # it only waits for its pods to stop
        if shape and pods:
            body, marks = pods[0].manifest.body, pods[0].view.metadata
            meta = {"labels": marks.labels, "annotations": marks.annotations}
            patch["template"] = {"metadata": meta, "spec": merged(body.get("spec"), {"nodeName": None})}
        settled[id(item)] = None if shape and not pods else item.edited({"spec": patch}) if patch else item
    if short:
        warn(f"these Jobs have fewer pods than they want, as in a back-off, and get no more: {some(short)}")
    return filter(None, (settled.get(id(item), item) for item in items))


def with_shapes_as_templates(items: Sequence[InputObject]) -> Iterator[InputObject]:
    """Gives the buffers of each shape-only workload a PodTemplate and a size, and leaves the workload out.

    A Deployment stays, since it says whether its pods can be detached. It makes no pods.
    """
    latest = {(kind, item.key): item.view for item in items if (kind := kinds.SCALABLE.get(item.kind.name))}
    shapes = {place: as_scalable(workload) for place, workload in latest.items() if is_shape_only(workload)}
    rewritten = {}
    for item, buffer in of_kind(items, kinds.CAPACITY_BUFFER):
        in_namespace = msgspec.structs.replace(buffer.metadata, namespace=item.key.partition("/")[0])
        placed = msgspec.structs.replace(buffer, metadata=in_namespace)
        source = source_of(placed)
        request = buffer_request(placed, lambda *place: shapes.get(place)) if source in shapes else None
        if source in shapes and isinstance(request, BufferRequest):
            meta = {"name": f"{buffer.name}-shape", "namespace": placed.metadata.namespace}
            template = msgspec.to_builtins(shapes[source].spec.template)
            yield item.derived(kinds.POD_TEMPLATE, {"metadata": meta, "template": template})
            spec = {"scalableRef": None, "percentage": None, "podTemplateRef": {"name": meta["name"]}}
            rewritten[id(item)] = item.edited({"spec": spec | {"replicas": request.places}})
    for item in items:
        stays = item.kind is DEPLOYMENT and (kinds.SCALABLE[DEPLOYMENT.name], item.key) in shapes
        if stays or not (item.kind.name in kinds.SCALABLE and is_shape_only(item.view)):
            yield rewritten.get(id(item), item)


MOST_NODES = 10_000  # twice what Kubernetes supports


def check_scenario_size(scenario: Scenario) -> None:
    """Raises InputError for a scenario with too many nodes or traced pods."""
    for index, total in enumerate(accumulate(given.count for given in scenario.spec.nodes)):
        if total > MOST_NODES:
            raise scenario.location.at("nodes", index, "count").fault(_too_many(total, MOST_NODES, "nodes"))
    for entry in scenario.entries:
        if (peak := _most_at_once(entry.trace)) > MOST_PODS:
            raise entry.location.at("file").fault(_too_many(peak, MOST_PODS, "pods"))


def limit_counts(server: ApiServer) -> None:
    """Makes a write that passes a limit raise Refused, after which the server is of no further use.

    That covers manifests and every kind of step, since the steps are tried out before anything runs.
    """
    pods, nodes = _Tally(MOST_PODS, "pods"), _Tally(MOST_NODES, "nodes")
    workloads: tuple[Kind[Object], ...] = (DEPLOYMENT, STATEFUL_SET, REPLICA_SET, kinds.JOB)
    for kind in workloads:
        server.subscribe(kind, pods.update)
    server.subscribe(kinds.NODE_POOL, nodes.update)


class _Tally:
    def __init__(self, most: int, unit: str) -> None:
        self._most, self._unit, self._total = most, unit, 0

    def update(self, old: Object | None, new: Object | None) -> None:
        self._total += _own_count(new) - _own_count(old)
        if new and _count(new) > _count(old) and (total := max(self._total, _count(new))) > self._most:
            raise Refused(f"spec.{count_field(new)}: {_too_many(total, self._most, self._unit)}", 422)


def _own_count(obj: Object | None) -> int:
    """Counts an object's pods or nodes, but not those of a ReplicaSet that its Deployment has counted."""
    return 0 if isinstance(obj, ReplicaSet) and obj.controller else _count(obj)


def _count(obj: Object | None) -> int:
    if isinstance(obj, NodePool):
        with suppress(ValueError, KeyError):
            return min(obj.spec.replicas or 0, parse_resources(obj.spec.limits)[NODES])
        return obj.spec.replicas or 0
    if isinstance(obj, Job):
        return max(obj.pods_wanted, 0)
    return obj.spec.replicas if isinstance(obj, Deployment | StatefulSet | ReplicaSet) else 0


def _most_at_once(trace: Sequence[TracedPod]) -> int:
    changes = sorted(change for pod in trace for change in ((pod.start, 1), (pod.end, -1)))
    return max(accumulate(step for _, step in changes), default=0)


def _too_many(total: int, most: int, unit: str) -> str:
    return f"that makes {total:,} {unit} in all, and a simulation takes at most {most:,}"
