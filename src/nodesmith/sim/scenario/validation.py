"""Validating a scenario's steps before the run, so that a bad one costs no waiting."""

import asyncio
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from nodesmith.api import kinds
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.names import key_problem, value_problem
from nodesmith.api.core.quantity import parse_resources
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.inputs.items import Warn
from nodesmith.kube.port import Refused
from nodesmith.sim.apply import complaint
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.cluster.garbage_collector import COLLECT_SECONDS
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.edits import Applied, Targeted, edit, find_target, require
from nodesmith.sim.scenario.reading import LoadedStep, Scenario, ScenarioLocation, StepOccurrence
from nodesmith.sim.scenario.steps import replica_set


async def validate_steps(cluster: SimCluster, scenario: Scenario, seconds: float, applied: Applied, warn: Warn) -> None:
    """Tries the steps on a spare cluster that holds the run's start and is not running. Raises InputError."""
    occurrences = scenario.occurrences(seconds)
    late = sorted((entry for entry in scenario.entries if entry.step.at >= seconds), key=lambda entry: entry.step.at)
    if late:
        warn(f"the run ends before {len(late)} of the scenario's {len(scenario.entries)} steps; lengthen it with --for")
    images, pools = set(_images(cluster)), set(cluster.server.all(kinds.NODE_POOL))
    for occurrence in [*occurrences, *(StepOccurrence(entry.step.at, entry, 0) for entry in late)]:
        if isinstance(action := occurrence.entry.action, Targeted | schema.Apply):
            edit(cluster, occurrence, applied)
            if isinstance(action, schema.Delete):
                await asyncio.sleep(4 * COLLECT_SECONDS)  # what it owned goes too
            elif occurrence.number == 0 and not isinstance(action, schema.Scale):
                images.update(_images(cluster))
                pools.update(cluster.server.all(kinds.NODE_POOL))
        elif isinstance(action, schema.RefusePods | schema.EnlargePods) and occurrence.number == 0:
            _check_admission(cluster, action, occurrence.entry.location)
    for entry in scenario.entries:
        if isinstance(entry.action, schema.Replay):
            _check_replay(cluster, entry, entry.action, seconds, warn)
        else:
            _check_names(cluster, entry, pools, images)


def _check_names(cluster: SimCluster, entry: LoadedStep, pools: set[str], images: set[str]) -> None:
    match entry.action:
        case schema.Interrupt() | schema.Shortage() | schema.Unhealthy():
            _check_scope(cluster, entry.action, pools, entry.location)
        case schema.Pause(node_pool=pool) | schema.Resume(node_pool=pool):
            require(pool, pools, "NodePool", entry.location.at("nodePool"))
        case schema.BreakImage(image=image):
            require(image, images, "workload with the image", entry.location.at("image"))
        case schema.LateTaint(key=key, value=value) if problem := key_problem(key) or value_problem(value):
            raise entry.location.fault(problem)


def _images(cluster: SimCluster) -> Iterator[str]:
    for kind in cluster.server.kinds:
        if kind is kinds.POD or kind.group in ("apps", "batch"):
            for body in cluster.server.table(kind).bodies.values():
                spec: Any = body["spec"].get("template", body)["spec"]
                yield from (str(c.get("image")) for c in (*spec["containers"], *spec.get("initContainers", ())))


def _check_scope(
    cluster: SimCluster,
    action: schema.Interrupt | schema.Shortage | schema.Unhealthy,
    pools: set[str],
    location: ScenarioLocation,
) -> None:
    types = cluster.provider.types
    offerings = [offering for type_ in types for offering in type_.offerings]
    require(action.node_pool, pools, "NodePool", location.at("nodePool"))
    require(action.instance_type, [type_.name for type_ in types], "instance type", location.at("instanceType"))
    require(action.zone, {offering.zone for offering in offerings}, "zone", location.at("zone"))
    if isinstance(action, schema.Unhealthy) and (action.condition, str(action.status)) == ("Ready", "True"):
        raise location.at("status").fault("a node whose Ready is True is healthy; use False or Unknown")
    if isinstance(action, schema.Shortage):
        offered = {offering.capacity_type for offering in offerings}
        require(action.capacity_type, offered, "capacity type", location.at("capacityType"))
    else:
        names = [machine.node_name for machine in cluster.provider.machines.values()]
        require(action.node, names, "node at the start named", location.at("node"))


def _check_admission(
    cluster: SimCluster, action: schema.RefusePods | schema.EnlargePods, location: ScenarioLocation
) -> None:
    if action.target:
        allowed = (DEPLOYMENT, STATEFUL_SET, REPLICA_SET, kinds.DAEMON_SET, kinds.JOB, kinds.NAMESPACE)
        find_target(cluster, action.target, location.at("target"), allowed)
    if isinstance(action, schema.EnlargePods):
        try:
            parse_resources(action.requests)
        except ValueError as error:
            raise location.at("requests").fault(str(error)) from None


def _check_replay(cluster: SimCluster, entry: LoadedStep, action: schema.Replay, seconds: float, warn: Warn) -> None:
    if not entry.trace:
        raise entry.location.at("skip").fault(f"no pod in {action.file} is left to replay")
    try:
        cluster.apply(replica_set(action, entry.trace[0], "rehearsal"))
    except Refused as error:
        raise entry.location.fault(complaint(error).removeprefix("spec.")) from None
    if entry.step.at < seconds <= entry.step.at + (first := entry.trace[0].start):
        wait = format_duration(timedelta(seconds=min(first + action.skip, 10**10)))
        warn(f"the first pod of {action.file} starts after the run's end; `skip: {wait}` begins with it")
