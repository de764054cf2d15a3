"""Setting a scenario's timings on a cluster."""

import math
from collections.abc import Iterable

from nodesmith.api.core.quantity import parse_resources
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.cluster.world import Boot
from nodesmith.sim.scenario.reading import Scenario
from nodesmith.sim.scenario.references import require


def finite(seconds: float) -> float | None:
    return None if seconds == math.inf else seconds


def shape_world(cluster: SimCluster, scenario: Scenario, startup_keys: Iterable[str]) -> None:
    """`startup_keys` are those of every startup taint that a pool or claim will have. Raises InputError."""
    world, place, timings = scenario.spec.world, scenario.place.at("world"), cluster.timings
    timings.pod_start, timings.pod_stop, timings.termination = world.pod_start, world.pod_stop, world.node_termination
    waits = dict.fromkeys(startup_keys, world.startup_taints)
    for key in world.startup_taints_by_key:
        require(key, waits, "startup taint", place.at("startupTaintsByKey", key))
    sizes = {}
    for name, amounts in world.allocatable.items():
        require(name, [type_.name for type_ in cluster.provider.types], "instance type", place.at("allocatable", name))
        try:
            sizes[name] = parse_resources(amounts)
        except ValueError as error:
            raise place.at("allocatable", name).fault(str(error)) from None
    by_key = {key: finite(wait) for key, wait in (waits | world.startup_taints_by_key).items()}
    agents = by_key if world.startup_taints_by_key else finite(world.startup_taints)
    cluster.provider.boot = Boot(world.node_boot, startup_taint_seconds=agents, allocatable=sizes)
