"""All that a run is given, and the cluster that it starts from."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from random import Random

from nodesmith.api import kinds
from nodesmith.api.core.duration import format_time
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.unsupported import as_warning, refusals
from nodesmith.files.errors import InputError
from nodesmith.files.manifests import read_manifests
from nodesmith.inputs.assumptions import assumed_items
from nodesmith.inputs.catalogue import InputCatalogue, choose_stock
from nodesmith.inputs.dumps import claim_bare_nodes, completed, dump_time, read_time
from nodesmith.inputs.items import CLASS_KINDS, InputObject, Warn, apply_items, class_kind_of, of_kind, select
from nodesmith.inputs.jobs import with_jobs_as_they_stand
from nodesmith.inputs.shapes import with_shapes_as_templates
from nodesmith.inputs.snapshots import without_header
from nodesmith.inputs.v1beta1 import upgraded
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import DEFAULT_START, VirtualClock
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.edits import Applied
from nodesmith.sim.scenario.initial_state import add_initial_nodes, apply_world, named_nodes
from nodesmith.sim.scenario.reading import Scenario, is_scenario, read_scenario
from nodesmith.sim.scheduler.scheduler import SchedulerMode
from nodesmith.sim.size_limits import check_scenario_size, limit_counts


@dataclass(frozen=True)
class SimulationInput:
    items: Sequence[InputObject]
    """The objects that there are at the start."""
    scenario: Scenario | None
    applied: Applied
    """The objects that each `apply` step brings."""
    class_kind: Kind[NodeClass]
    catalogue: InputCatalogue
    start: datetime


def read_setup(paths: Sequence[str | Path], catalogue: str | Path | None, warn: Warn) -> SimulationInput:
    """Raises InputError."""
    header, manifests = without_header(read_manifests(paths))
    class_names = {kind.name for kind in CLASS_KINDS}  # a canary's classes are in the scenario's group
    scripts = [manifest for manifest in manifests if is_scenario(manifest) and manifest.kind not in class_names]
    if scenario := read_scenario(scripts):
        check_scenario_size(scenario)
    manifests = upgraded([manifest for manifest in manifests if manifest not in scripts], warn)
    entries = [entry for entry in scenario.entries if isinstance(entry.action, schema.Apply)] if scenario else []
    class_kind = class_kind_of([*manifests, *(manifest for entry in entries for manifest in entry.manifests)])
    laid_out = list(named_nodes(scenario)) if scenario else []
    items = list(with_shapes_as_templates(select(manifests, class_kind, warn)))
    items = list(with_jobs_as_they_stand(items, warn))
    start = _start(scenario, header.taken_at if header else dump_time(items))
    items = completed(items, [name for name, _, _ in laid_out], warn)
    applied = {entry: select(upgraded(entry.manifests, warn), class_kind, warn) for entry in entries}
    everything = [*items, *(item for more in applied.values() for item in more)]
    if not everything:
        raise InputError("nothing to simulate: the input has no NodePool, node or workload")
    for why in refusals((item.view for item in everything), class_kind):
        warn(as_warning(why))
    zones = [laid.zone for _, laid, _ in laid_out if laid.zone]
    stock = choose_stock(everything, zones, catalogue or (header.stock if header else None), warn)
    return SimulationInput(
        [*assumed_items(everything, class_kind, warn), *items], scenario, applied, class_kind, stock, start
    )


def build_cluster(setup: SimulationInput, seed: int, scheduler: SchedulerMode, warn: Warn) -> SimCluster:
    """Call it within `run_virtual`, at time 0. Raises InputError."""
    clock, stock = VirtualClock(setup.start), setup.catalogue
    cluster = SimCluster(
        clock, Random(f"cluster {seed}"), stock.types, class_kind=setup.class_kind, scheduler=scheduler
    )
    cluster.provider.types_by_class = stock.by_class
    if setup.scenario:
        apply_world(cluster, setup.scenario, _startup_keys(setup))
    limit_counts(cluster.server)
    apply_items(cluster, setup.items)
    claim_bare_nodes(cluster, warn)
    if setup.scenario:
        add_initial_nodes(cluster, setup.scenario)
    return cluster


def _start(scenario: Scenario | None, dumped: datetime | None) -> datetime:
    if scenario is None or scenario.spec.start is None:
        return dumped or DEFAULT_START
    try:
        start = read_time(scenario.spec.start)
    except ValueError as error:
        raise scenario.location.at("start").fault(str(error)) from None
    if dumped and start < dumped:
        raise scenario.location.at("start").fault(f"it is before the dump's own time, {format_time(dumped)}")
    return start


def _startup_keys(setup: SimulationInput) -> list[str]:
    items = [*setup.items, *(item for more in setup.applied.values() for item in more)]
    specs = [pool.spec.template.spec for _, pool in of_kind(items, kinds.NODE_POOL)]
    specs += [claim.spec for _, claim in of_kind(items, kinds.NODE_CLAIM)]
    return [taint.key for spec in specs for taint in spec.startup_taints or ()]
