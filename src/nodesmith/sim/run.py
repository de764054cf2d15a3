"""A whole simulation, from files to its outcome."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from random import Random

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.controllers.runtime.context import Settings
from nodesmith.files.errors import InputError
from nodesmith.inputs.items import InputObject, of_kind
from nodesmith.planning.controller_status import policy_posted_on
from nodesmith.sim.checkers.record.cluster import ControllerGates
from nodesmith.sim.checkers.suite import CheckerSuite
from nodesmith.sim.harm import HarmRecorder, node_lifetimes
from nodesmith.sim.loop import run_virtual
from nodesmith.sim.outcome import EvictionPrice, Outcome
from nodesmith.sim.scenario.reading import Scenario
from nodesmith.sim.scenario.recorded import summarize_recorded
from nodesmith.sim.scenario.steps import ScenarioStepRunner, validate_steps
from nodesmith.sim.scheduler.scheduler import SchedulerMode
from nodesmith.sim.setup import SimulationInput, build_cluster, gate_warnings, read_setup
from nodesmith.sim.simulation import Simulation
from nodesmith.sim.timeline import TimelineRecorder, summarize_run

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
    eviction_price: EvictionPrice | None = None,
    variant: Collection[str] = (),
    on_progress: Callable[[float], None] = lambda share: None,
    on_warning: Callable[[str], None] = lambda warning: None,
) -> Outcome:
    """Does what `nodesmith simulate` does. It runs an event loop of its own, and raises InputError.

    `variant` names those of the files that are tried on the cluster that the others describe.
    """
    warnings: list[str] = []

    def warn(warning: str) -> None:
        if warning not in warnings:
            warnings.append(warning)
            on_warning(warning)

    async def validate(scenario: Scenario) -> None:
        await validate_steps(build_cluster(setup, seed, scheduler, warn), scenario, seconds, setup.applied, warn)

    async def run() -> Outcome:
        cluster = build_cluster(setup, seed, scheduler, warn)
        simulation = Simulation(cluster, seed, settings=Settings(policy=policy))
        gates = ControllerGates(policy.static_capacity, policy.capacity_buffer, policy.node_repair)
        checkers, timeline = CheckerSuite(cluster, gates), TimelineRecorder(cluster)
        harm = HarmRecorder(cluster)
        simulation.on_log = timeline.note_log
        steps = ScenarioStepRunner(simulation, checkers, setup.applied, Random(f"steps {seed}"), timeline, warn)
        async with simulation, asyncio.TaskGroup() as tasks:
            stepping = tasks.create_task(steps.run(setup.scenario.occurrences(seconds) if setup.scenario else []))
            await _pass_time(seconds, on_progress)
            stepping.cancel()
            checkers.finish()
            for line in simulation.errors:
                if "exception" in line:
                    warn(f"a fault in nodesmith itself: {line['event']}: {line['exception'].splitlines()[-1]}")
            outcome = summarize_run(setup, seconds, simulation, timeline, checkers)
            spec = setup.scenario.spec if setup.scenario else None
            return msgspec.structs.replace(
                outcome,
                warnings=list(warnings),
                harm=harm.summary(),
                node_lifetimes=node_lifetimes(cluster),
                recorded=summarize_recorded(spec.recorded, seconds, spec.duration) if spec and spec.recorded else None,
            )

    setup = read_setup(paths, catalogue, warn, variant)
    setup = setup if eviction_price is None else _with_eviction_price(setup, eviction_price)
    seconds = _seconds(setup, duration)
    pools = (pool for _, pool in of_kind(setup.items, kinds.NODE_POOL) if setup.class_kind.is_named_by(pool.class_ref))
    _check_flag("--preference-policy", preference_policy, "Respect", "Ignore")
    _check_flag("--min-values-policy", min_values_policy, "Strict", "BestEffort")
    policy = policy_posted_on(pools).with_gates(feature_gates or {})
    policy = policy.with_flags(preference_policy, min_values_policy, ignore_dra_requests)
    policy = replace(policy, canary=False)  # no Karpenter runs beside it here
    for warning in gate_warnings(setup.all_items, policy):
        warn(warning)
    if setup.scenario and setup.scenario.entries:
        run_virtual(validate(setup.scenario))
    return run_virtual(run())


def _with_eviction_price(setup: SimulationInput, price: EvictionPrice) -> SimulationInput:
    """Sets the price on every pool, also on those that the scenario applies later."""
    annotations = {f"{keys.OWN_PREFIX}eviction-price": None if price == "default" else str(price)}

    def priced(items: Sequence[InputObject]) -> list[InputObject]:
        return [i.edited({"metadata": {"annotations": annotations}}) if i.kind is kinds.NODE_POOL else i for i in items]

    applied = {step: priced(items) for step, items in setup.applied.items()}
    return replace(setup, items=priced(setup.items), applied=applied, all_items=priced(setup.all_items))


def _check_flag(flag: str, value: str | None, first: str, second: str) -> None:
    if value not in (None, first, second):
        raise InputError(f"{flag}: {value!r} is neither {first} nor {second}")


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
