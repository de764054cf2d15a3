"""A whole simulation, from files to its outcome."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from random import Random

from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.buffer import PROVISIONING, READY_FOR_PROVISIONING
from nodesmith.cluster.totals import ExtraCost
from nodesmith.controllers.runtime.context import Settings
from nodesmith.files.errors import InputError
from nodesmith.inputs.items import of_kind
from nodesmith.sim.checkers.suite import CheckerSuite
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.flags import gate_warnings, simulated_policy
from nodesmith.sim.loop import run_virtual
from nodesmith.sim.outcome import Outcome, SimulationCost, StayingNode, WaitingObject
from nodesmith.sim.scenario.steps import ScenarioStepRunner
from nodesmith.sim.scenario.validation import validate_steps
from nodesmith.sim.scheduler.scheduler import SchedulerMode
from nodesmith.sim.setup import SimulationInput, build_cluster, read_setup
from nodesmith.sim.simulation import Simulation
from nodesmith.sim.summary import summarize_nodes
from nodesmith.sim.timeline import TimelineRecorder, dollars

DEFAULT_SECONDS = 3600.0
LONGEST = timedelta(days=366)
_PROGRESS_REPORTS = 500


def simulate(
    paths: Sequence[str | Path],
    *,
    duration: timedelta | None = None,
    seed: int = 0,
    scheduler: SchedulerMode = "default",
    catalogue: str | Path | None = None,
    feature_gates: Mapping[str, bool] | None = None,
    preference_policy: str | None = None,
    min_values_policy: str | None = None,
    ignore_dra_requests: bool | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
    on_warning: Callable[[str], None] = lambda warning: None,
) -> Outcome:
    """Does what `nodesmith simulate` does. It runs an event loop of its own, and raises InputError."""
    warnings: list[str] = []

    def warn(warning: str) -> None:
        if warning not in warnings:
            warnings.append(warning)
            on_warning(warning)

    async def rehearsal() -> None:
        if setup.scenario and setup.scenario.entries:
            await validate_steps(
                build_cluster(setup, seed, scheduler, warn), setup.scenario, seconds, setup.applied, warn
            )

    async def run() -> Outcome:
        cluster = build_cluster(setup, seed, scheduler, warn)
        simulation = Simulation(cluster, seed, settings=Settings(policy=policy))
        before, checkers, timeline = summarize_nodes(cluster), CheckerSuite(cluster, policy), TimelineRecorder(cluster)
        simulation.on_log = timeline.heard
        player = ScenarioStepRunner(simulation, checkers, setup.applied, Random(f"steps {seed}"), timeline, warn)
        async with simulation, asyncio.TaskGroup() as tasks:
            playing = tasks.create_task(player.play(setup.scenario.occurrences(seconds) if setup.scenario else []))
            await _pass_time(seconds, on_progress)
            playing.cancel()
            checkers.finish()
            _warn_of_errors(simulation, warn)
            outcome = _outcome(setup, seconds, seed, cluster, timeline, checkers, warnings)
            return replace(outcome, nodes_before=before, staying=list(_staying(simulation, outcome)))

    setup = read_setup(paths, catalogue, warn)
    seconds = _seconds(setup, duration)
    pools = (pool for _, pool in of_kind(setup.items, kinds.NODE_POOL) if setup.class_kind.is_named_by(pool.class_ref))
    policy = simulated_policy(pools, feature_gates or {}, preference_policy, min_values_policy, ignore_dra_requests)
    for warning in gate_warnings([*setup.items, *(item for more in setup.applied.values() for item in more)], policy):
        warn(warning)
    run_virtual(rehearsal())
    return run_virtual(run())


def _seconds(setup: SimulationInput, duration: timedelta | None) -> float:
    scenario, problem = setup.scenario, f"a run must last more than 0s, and at most {LONGEST.days} days"
    if duration is not None:
        if not timedelta(0) < duration <= LONGEST:
            raise InputError(f"--for: {problem}")
        return duration.total_seconds()
    if scenario is None or scenario.spec.duration is None:
        return DEFAULT_SECONDS
    if not 0 < scenario.spec.duration <= LONGEST.total_seconds():
        raise scenario.location.at("duration").fault(problem)
    return float(scenario.spec.duration)


async def _pass_time(seconds: float, on_progress: Callable[[float], None]) -> None:
    loop = asyncio.get_running_loop()
    for report in range(1, _PROGRESS_REPORTS + 1):
        await asyncio.sleep(seconds * report / _PROGRESS_REPORTS - loop.time())
        on_progress(report / _PROGRESS_REPORTS)


def _warn_of_errors(simulation: Simulation, warn: Callable[[str], None]) -> None:
    for line in simulation.errors:
        if "exception" in line:
            warn(f"a fault in nodesmith itself: {line['event']}: {line['exception'].splitlines()[-1]}")


def _outcome(
    setup: SimulationInput,
    seconds: float,
    seed: int,
    cluster: SimCluster,
    timeline: TimelineRecorder,
    checkers: CheckerSuite,
    warnings: list[str],
) -> Outcome:
    cloud, counts = cluster.provider, timeline.counts
    extras = ExtraCost.of([cloud.extras_billed()])
    unbound = (pod for pod in cluster.all(kinds.POD) if not (pod.spec.node_name or pod.finished or pod.deleting))
    return Outcome(
        start=setup.start,
        seconds=seconds,
        seed=seed,
        prices=setup.catalogue.source,
        launches=counts["launch"],
        deletions=counts["terminate"],
        evictions=counts["evict"],
        preemptions=counts["preempt"],
        rebuys=checkers.rebuys,
        rollbacks=checkers.rollbacks,
        cost=SimulationCost(
            timeline.first_cost, dollars(cloud.hourly_cost), timeline.peak_cost, dollars(cloud.bill()), extras
        ),
        time_pending=timeline.time_pending(),
        nodes=summarize_nodes(cluster),
        pending_pods=sorted(pod.key for pod in unbound),
        waiting=sorted(_waiting(cluster, timeline), key=lambda waiting: waiting.object),
        violations=list(checkers.violations),
        warnings=warnings,
        timeline=list(timeline.moments),
    )


def _staying(simulation: Simulation, outcome: Outcome) -> Iterator[StayingNode]:
    reasons = simulation.operator.disruption.reasons.latest if simulation.operator else {}
    return (StayingNode(node.name, reasons[node.name]) for node in outcome.nodes if node.name in reasons)


def _waiting(cluster: SimCluster, timeline: TimelineRecorder) -> Iterator[WaitingObject]:
    for pod in cluster.all(kinds.POD):
        if pod.status.phase == "Pending" and not pod.deleting:
            verdict = pod.status.condition("PodScheduled")
            why = timeline.refusals.get(pod.key) or (verdict and (verdict.message or verdict.reason))
            if pod.spec.node_name:
                why = "it has a node, but has not started"
            yield WaitingObject(f"pod/{pod.key}", why or f"{pod.spec.scheduler_name} has not looked at it")
    for buffer in cluster.all(kinds.CAPACITY_BUFFER):
        conditions = filter(None, map(buffer.status.condition, (READY_FOR_PROVISIONING, PROVISIONING)))
        if lack := next((c for c in conditions if c.status == "False" and c.reason != "BufferEmpty"), None):
            yield WaitingObject(f"capacitybuffer/{buffer.key}", lack.message)
    yield from (WaitingObject(name, message) for name, message in cluster.refusals.items())
