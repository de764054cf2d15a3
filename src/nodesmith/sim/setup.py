"""The input of a simulation, the controller's policy in it, and the cluster that it starts from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from random import Random

from nodesmith.api import kinds
from nodesmith.api.core.duration import format_time
from nodesmith.api.karpenter import NodeClass, NodePool
from nodesmith.api.kinds import Kind
from nodesmith.api.reasons import some
from nodesmith.api.unsupported import as_warning, refusals
from nodesmith.files.errors import InputError
from nodesmith.inputs.catalogue import InputCatalogue
from nodesmith.inputs.claims import claim_bare_nodes
from nodesmith.inputs.defaults import DEFAULT_START
from nodesmith.inputs.dumps import dump_time, read_time
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.inputs.loader import Loader
from nodesmith.inputs.reading import read_files
from nodesmith.inputs.v1beta1 import upgraded
from nodesmith.planning.controller_status import policy_posted_on
from nodesmith.planning.policy import Policy
from nodesmith.providers.bundled import CLASS_KINDS
from nodesmith.sim.apply import apply_items, give_claim
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.dumped_workloads import with_jobs_frozen, with_shapes_as_templates
from nodesmith.sim.loop import VirtualClock
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.edits import Applied
from nodesmith.sim.scenario.initial_state import add_initial_nodes, apply_world, named_nodes
from nodesmith.sim.scenario.reading import Scenario, is_scenario, read_scenario
from nodesmith.sim.scheduler.scheduler import SchedulerMode
from nodesmith.sim.size_limits import check_scenario_size, limit_counts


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


def read_setup(paths: Sequence[str | Path], catalogue: str | Path | None, warn: Warn) -> SimulationInput:
    """Loads the files, and the scenario among them. Raises InputError."""
    raw = read_files(paths, share_pods=False)
    class_names = {kind.name for kind in CLASS_KINDS}  # a canary's classes are in the scenario's group
    scripts = [found for found in raw.manifests if is_scenario(found) and found.kind not in class_names]
    if scenario := read_scenario(scripts):
        check_scenario_size(scenario)
    entries = [entry for entry in scenario.entries if isinstance(entry.action, schema.Apply)] if scenario else []
    nodes = list(named_nodes(scenario)) if scenario else []
    raw.manifests = [manifest for manifest in raw.manifests if manifest not in scripts]
    loader = Loader(raw, warn, [manifest for entry in entries for manifest in entry.manifests])
    items = list(with_jobs_frozen(list(with_shapes_as_templates(loader.select(loader.manifests))), warn))
    start = _start(scenario, raw.taken_at or dump_time(items))
    applied = {entry: loader.select(upgraded(entry.manifests, warn)) for entry in entries}
    later = [item for more in applied.values() for item in more]
    if not (items or later):
        raise InputError("nothing to simulate: the input has no NodePool, node or workload")
    for why in refusals((item.view for item in (*items, *later)), loader.class_kind):
        warn(as_warning(why))
    names, zones = [name for name, _, _ in nodes], [node.zone for _, node, _ in nodes if node.zone]
    items, _, chosen = loader.complete(items, catalogue, later=later, other_nodes=names, zones=zones)
    return SimulationInput(items, scenario, applied, loader.class_kind, chosen, start)


def build_cluster(setup: SimulationInput, seed: int, scheduler: SchedulerMode, warn: Warn) -> SimCluster:
    """Returns the cluster at the start. Call it within `run_virtual`, at time 0. Raises InputError."""
    clock, catalogue = VirtualClock(setup.start), setup.catalogue
    cluster = SimCluster(
        clock, Random(f"cluster {seed}"), catalogue.types, class_kind=setup.class_kind, scheduler=scheduler
    )
    cluster.provider.types_by_class = catalogue.by_class
    if setup.scenario:
        apply_world(cluster, setup.scenario, _startup_keys(setup))
    limit_counts(cluster.server)
    apply_items(cluster, setup.items)
    first_versions = {pool.name: pool for _, pool in of_kind(reversed(setup.items), kinds.NODE_POOL)}
    claim_bare_nodes(cluster, partial(give_claim, cluster), setup.class_kind, first_versions, warn)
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


def simulated_policy(
    pools: Iterable[NodePool],
    gates: Mapping[str, bool],
    preferences: str | None,
    min_values: str | None,
    ignore_dra: bool | None,
) -> Policy:
    """Returns the policy that the flags give, over the one that the pools' controller posted. Raises InputError."""
    _check("--preference-policy", preferences, "Respect", "Ignore")
    _check("--min-values-policy", min_values, "Strict", "BestEffort")
    policy = policy_posted_on(pools).with_gates(gates).with_flags(preferences, min_values, ignore_dra)
    return replace(policy, canary=False)  # no Karpenter runs beside it here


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


def _check(flag: str, value: str | None, first: str, second: str) -> None:
    if value not in (None, first, second):
        raise InputError(f"{flag}: {value!r} is neither {first} nor {second}")
