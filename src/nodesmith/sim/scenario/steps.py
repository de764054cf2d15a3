"""Doing a scenario's steps at their times, and trying them before the run, so that a bad one costs no waiting."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from random import Random

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.quantity import format_resources, parse_resources
from nodesmith.api.core.selectors import key_problem, value_problem
from nodesmith.api.core.taints import Taint
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.api.meta import Json
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import mapping_at, merged
from nodesmith.files.errors import InputError
from nodesmith.inputs.items import Warn, pod_spec_path
from nodesmith.kube.port import NotFound, Refused
from nodesmith.sim.checkers.suite import CheckerSuite
from nodesmith.sim.cluster.cloud import SPOT_NOTICE_SECONDS, Shortage
from nodesmith.sim.cluster.cluster import SimCluster, complaint
from nodesmith.sim.cluster.context import UndeclaredTaint
from nodesmith.sim.cluster.garbage_collector import COLLECT_SECONDS
from nodesmith.sim.observer import VirtualMachine
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.edits import Applied, Targeted, edit, find_target, parse_target, require, try_job
from nodesmith.sim.scenario.initial_state import finite
from nodesmith.sim.scenario.reading import GPU, LoadedStep, Scenario, ScenarioLocation, StepOccurrence, TracedPod
from nodesmith.sim.simulation import Simulation
from nodesmith.sim.timeline import TimelineRecorder

_Webhook = schema.RefusePods | schema.EnlargePods


class ScenarioStepRunner:
    """Does each of a scenario's steps to a running simulation, and notes it in the timeline."""

    def __init__(
        self,
        simulation: Simulation,
        checkers: CheckerSuite,
        applied: Applied,
        random: Random,
        timeline: TimelineRecorder,
        warn: Warn,
    ) -> None:
        self._simulation, self._cluster, self._cloud = simulation, simulation.cluster, simulation.cluster.provider
        self._applied, self._random, self._timeline, self._warn = applied, random, timeline, warn
        self._checkers = checkers
        self._tasks = asyncio.TaskGroup()
        self._broken: Counter[str] = Counter()
        self._outages = 0

    async def run(self, occurrences: Sequence[StepOccurrence]) -> None:
        loop = asyncio.get_running_loop()
        async with self._tasks:
            for occurrence in occurrences:
                if (wait := occurrence.second - loop.time()) > 0:
                    await asyncio.sleep(wait)
                try:
                    self._timeline.note_step(partial(self._do, occurrence))
                except InputError as error:  # validation cannot know what the controllers will remove
                    self._warn(f"a step was skipped: {error}")

    def _do(self, occurrence: StepOccurrence) -> str:
        match action := occurrence.entry.action:
            case schema.Interrupt():
                return self._interrupt(action)
            case schema.MakeUnhealthyStep():
                return self._set_unhealthy(action)
            case schema.ShortageStep():
                return self._start_shortage(action)
            case schema.BreakImage():
                return self._break_image(action)
            case schema.LateTaint():
                return self._taint_late(action)
            case schema.RefusePods() | schema.EnlargePods():
                return self._add_webhook(action, occurrence.entry.location)
            case schema.RestartControllerStep():
                return self._restart(action)
            case schema.ReplayTraceStep():
                self._tasks.create_task(_play_trace(self._cluster, action, occurrence.entry.trace))
                return f"replay {action.file}"
            case schema.Pause() | schema.Resume():
                return self._pause_or_resume(action)
            case schema.PublishImageStep():
                self._cloud.image, self._cloud.image_is_broken = action.name, action.broken
                return f"new nodes get the image {action.name}" + ", on which no pod starts" * action.broken
        return edit(self._cluster, occurrence, self._applied)

    def _pause_or_resume(self, action: schema.Pause | schema.Resume) -> str:
        scope = f"nodepool {action.node_pool}" if action.node_pool else "the cluster"
        if isinstance(action, schema.Resume):
            self._cluster.resume(action.node_pool)
            return f"resume {scope}"
        self._cluster.pause(action.node_pool, finite(action.lasts))
        return f"pause {scope}{self._undo_after(action.lasts)}"

    def _undo_after(self, seconds: float, undo: Callable[[], None] = lambda: None) -> str:
        """Sets a timer to undo a step, and returns the words for how long it lasts."""
        if seconds == math.inf:
            return ""
        asyncio.get_running_loop().call_later(seconds, undo)
        return f" for {format_duration(timedelta(seconds=seconds))}"

    def _interrupt(self, action: schema.Interrupt) -> str:
        def matches(machine: VirtualMachine) -> bool:
            spot = machine.offering.capacity_type == keys.SPOT
            return (spot or bool(action.node)) and self._is_within(machine, action)

        def take_away(machine: VirtualMachine) -> None:
            if matches(machine):
                usual = SPOT_NOTICE_SECONDS if machine.offering.capacity_type == keys.SPOT else 0
                self._cloud.interrupt(machine.instance.provider_id, usual if action.notice is None else action.notice)

        if (delay := action.after_each_launch) is not None:
            self._cloud.on_launch.append(lambda new: asyncio.get_running_loop().call_later(delay, take_away, new))
            scope = ", ".join(filter(None, (action.node_pool, action.instance_type, action.zone))) or "of any kind"
            return f"spot nodes ({scope}) are interrupted {format_duration(timedelta(seconds=delay))} after launch"
        running = [m for m in self._cloud.machines.values() if not self._cloud.is_going(m) and matches(m)]
        victims = self._random.sample(running, min(action.count, len(running)))
        for machine in victims:
            take_away(machine)
        return f"interrupt {some(machine.node_name for machine in victims) or 'nothing: no spot node matches'}"

    def _set_unhealthy(self, action: schema.MakeUnhealthyStep) -> str:
        nodes, status = self._cluster.nodes, str(action.status)
        narrowed = action.node or action.node_pool or action.instance_type
        if action.zone and not narrowed and (action.count, action.condition, status) == ("All", "Ready", "Unknown"):
            there = some(nodes.cut_off(action.zone, finite(action.lasts))) or "no node"
            return f"zone {action.zone} is cut off, with {there}{self._undo_after(action.lasts)}"
        machines = (m for m in self._cloud.machines.values() if not m.stopping and self._is_within(m, action))
        healthy = [m.node_name for m in machines if nodes.can_set_unhealthy(m.node_name, action.condition)]
        names = healthy if action.count == "All" else self._random.sample(healthy, min(action.count, len(healthy)))
        for name in names:
            nodes.set_unhealthy(name, action.condition, status, finite(action.lasts))
        what = f"{action.condition} is {status} on {some(names) or 'nothing: no healthy node matches'}"
        return what + (self._undo_after(action.lasts) if names else "")

    def _is_within(self, machine: VirtualMachine, scope: schema.Interrupt | schema.MakeUnhealthyStep) -> bool:
        node = self._cluster.get(kinds.NODE, machine.node_name)
        pool = node.metadata.labels.get(keys.NODE_POOL, "") if node else ""
        facts = machine.node_name, pool, machine.offering.instance_type, machine.offering.zone
        wanted = scope.node, scope.node_pool, scope.instance_type, scope.zone
        return all(want in ("", fact) for want, fact in zip(wanted, facts, strict=True))

    def _start_shortage(self, action: schema.ShortageStep) -> str:
        scope = action.instance_type, action.zone, action.capacity_type, action.node_pool
        shortage = Shortage(*scope)
        self._cloud.shortages.append(shortage)
        span = self._undo_after(action.lasts, lambda: self._cloud.shortages.remove(shortage))
        return f"no capacity ({', '.join(filter(None, scope)) or 'of any kind'}){span}"

    def _break_image(self, action: schema.BreakImage) -> str:
        def fix() -> None:
            self._broken[action.image] -= 1
            if not self._broken[action.image]:
                self._cluster.kubelets.fix_image(action.image)

        self._broken[action.image] += 1
        self._cluster.kubelets.break_image(action.image)
        return f"image {action.image} cannot be pulled{self._undo_after(action.lasts, fix)}"

    def _taint_late(self, action: schema.LateTaint) -> str:
        cloud = self._cloud
        late = UndeclaredTaint(Taint(action.key, action.value, action.effect), finite(action.stays), action.appears)

        def stop() -> None:
            cloud.boot = replace(cloud.boot, taints=tuple(other for other in cloud.boot.taints if other is not late))

        cloud.boot = replace(cloud.boot, taints=(*cloud.boot.taints, late))
        return f"new nodes get the taint {late.taint}{self._undo_after(action.lasts, stop)}"

    def _add_webhook(self, action: _Webhook, location: ScenarioLocation) -> str:
        target = parse_target(self._cluster, action.target, location.at("target")) if action.target else None
        pods = f"new pods of {action.target}" if target else "new pods"
        if isinstance(action, schema.RefusePods):
            return f"{pods} are refused{self._undo_after(action.lasts, self._cluster.webhooks.refuse(target))}"
        undo = self._cluster.webhooks.enlarge(action.requests, target)
        amounts = ", ".join(f"{amount} {name}" for name, amount in action.requests.items())
        return f"{pods} request {amounts}{self._undo_after(action.lasts, undo)}"

    def _restart(self, action: schema.RestartControllerStep) -> str:
        def start() -> None:
            self._outages -= 1
            if not self._outages:
                self._simulation.start()
                self._checkers.resume_deadlines(restarted=True)

        self._outages += 1
        self._simulation.kill()
        self._checkers.suspend_deadlines()
        return f"the controller is down{self._undo_after(max(action.down, 1), start)}"


def _replica_set(replay: schema.ReplayTraceStep, pod: TracedPod, name: str) -> Json:
    requests = format_resources(pod.requests)
    resources = {"requests": requests, "limits": {GPU: requests[GPU]} if GPU in requests else None}
    labels = {"nodesmith.dev/replayed": "true"}
    own = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "resources": resources}]}}
    return {
        "apiVersion": REPLICA_SET.api_version,
        "kind": REPLICA_SET.name,
        "metadata": {"name": name, "namespace": replay.namespace},
        "spec": {"replicas": 1, "template": merged(replay.template, own)},
    }


async def _play_trace(cluster: SimCluster, replay: schema.ReplayTraceStep, trace: Sequence[TracedPod]) -> None:
    """Replays a trace. Each row is a ReplicaSet of one, so an evicted pod comes back until its row ends."""
    loop = asyncio.get_running_loop()
    began = loop.time()
    for pod in trace:
        if (wait := began + pod.start - loop.time()) > 0:
            await asyncio.sleep(wait)
        name = _free_name(cluster, replay.namespace, pod.name)
        cluster.apply(_replica_set(replay, pod, name))
        if pod.end < math.inf:
            loop.call_at(began + pod.end, _end, cluster, f"{replay.namespace}/{name}")


def _free_name(cluster: SimCluster, namespace: str, wanted: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", wanted.lower())[:40].strip("-")
    if stem and cluster.get(REPLICA_SET, f"{namespace}/{stem}") is None:
        return stem
    return f"{stem or 'traced'}-{cluster.server.version}"


def _end(cluster: SimCluster, key: str) -> None:
    with suppress(NotFound):  # its namespace may have been deleted
        cluster.delete(REPLICA_SET, key)


async def validate_steps(cluster: SimCluster, scenario: Scenario, seconds: float, applied: Applied, warn: Warn) -> None:
    """Tries the steps on a spare cluster that holds the run's start and is not running. Raises InputError."""
    occurrences = scenario.occurrences(seconds)
    late = sorted((entry for entry in scenario.entries if entry.step.at >= seconds), key=lambda entry: entry.step.at)
    if late:
        warn(f"the run ends before {len(late)} of the scenario's {len(scenario.entries)} steps; lengthen it with --for")
    images, pools = set(_images(cluster)), set(cluster.server.all(kinds.NODE_POOL))
    for occurrence in [*occurrences, *(StepOccurrence(entry.step.at, entry, 0) for entry in late)]:
        if isinstance(action := occurrence.entry.action, schema.RunJob):
            try_job(cluster, action, occurrence.entry.location)
        elif isinstance(action, Targeted | schema.Apply):
            edit(cluster, occurrence, applied)
            if isinstance(action, schema.Delete):
                await asyncio.sleep(4 * COLLECT_SECONDS)  # what it owned goes too
            elif occurrence.number == 0 and not isinstance(action, schema.Scale) and getattr(action, "image", True):
                images.update(_images(cluster))
                pools.update(cluster.server.all(kinds.NODE_POOL))
        elif isinstance(action, _Webhook) and occurrence.number == 0:
            _check_admission(cluster, action, occurrence.entry.location)
    for entry in scenario.entries:
        if isinstance(entry.action, schema.ReplayTraceStep):
            _check_replay(cluster, entry, entry.action, seconds, warn)
        else:
            _check_names(cluster, entry, pools, images)


def _check_names(cluster: SimCluster, entry: LoadedStep, pools: set[str], images: set[str]) -> None:
    require(getattr(entry.action, "node_pool", ""), pools, "NodePool", entry.location.at("nodePool"))
    match entry.action:
        case schema.Interrupt() | schema.ShortageStep() | schema.MakeUnhealthyStep():
            _check_scope(cluster, entry.action, entry.location)
        case schema.BreakImage(image=image):
            require(image, images, "workload with the image", entry.location.at("image"))
        case schema.LateTaint(key=key, value=value) if problem := key_problem(key) or value_problem(value):
            raise entry.location.fault(problem)


def _images(cluster: SimCluster) -> Iterator[str]:
    for kind in cluster.server.kinds:
        for body in cluster.server.table(kind).bodies.values():
            spec = mapping_at(body, path) if (path := pod_spec_path(body)) else {}
            yield from (str(c.get("image")) for c in (*spec.get("containers", ()), *spec.get("initContainers", ())))


def _check_scope(
    cluster: SimCluster,
    action: schema.Interrupt | schema.ShortageStep | schema.MakeUnhealthyStep,
    location: ScenarioLocation,
) -> None:
    types = cluster.provider.types
    offerings = [offering for type_ in types for offering in type_.offerings]
    require(action.instance_type, [type_.name for type_ in types], "instance type", location.at("instanceType"))
    require(action.zone, {offering.zone for offering in offerings}, "zone", location.at("zone"))
    if isinstance(action, schema.MakeUnhealthyStep) and (action.condition, str(action.status)) == ("Ready", "True"):
        raise location.at("status").fault("a node whose Ready is True is healthy; use False or Unknown")
    if isinstance(action, schema.ShortageStep):
        offered = {offering.capacity_type for offering in offerings}
        require(action.capacity_type, offered, "capacity type", location.at("capacityType"))
    else:
        names = [machine.node_name for machine in cluster.provider.machines.values()]
        require(action.node, names, "node at the start named", location.at("node"))


def _check_admission(cluster: SimCluster, action: _Webhook, location: ScenarioLocation) -> None:
    if action.target:
        allowed = (DEPLOYMENT, STATEFUL_SET, REPLICA_SET, kinds.DAEMON_SET, kinds.JOB, kinds.NAMESPACE)
        find_target(cluster, action.target, location.at("target"), allowed)
    if isinstance(action, schema.EnlargePods):
        with location.at("requests").blamed_for(ValueError):
            parse_resources(action.requests)


def _check_replay(
    cluster: SimCluster, entry: LoadedStep, action: schema.ReplayTraceStep, seconds: float, warn: Warn
) -> None:
    if not entry.trace:
        raise entry.location.at("skip").fault(f"no pod in {action.file} is left to replay")
    try:
        cluster.apply(_replica_set(action, entry.trace[0], "rehearsal"))
    except Refused as error:
        raise entry.location.fault(complaint(error).removeprefix("spec.")) from None
    if entry.step.at < seconds <= entry.step.at + (first := entry.trace[0].start):
        wait = format_duration(timedelta(seconds=min(first + action.skip, 10**10)))
        warn(f"the first pod of {action.file} starts after the run's end; `skip: {wait}` begins with it")
