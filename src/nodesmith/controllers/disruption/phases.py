"""The phases of a move: one function for each, and at the end the table of transitions and deadlines."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto
from functools import partial
from itertools import islice, product
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.annotations import BACKOFF, MOVE
from nodesmith.api.core.pods import Pod, owner_of
from nodesmith.api.core.storage import SELECTED_NODE
from nodesmith.api.karpenter import NodeClaim
from nodesmith.controllers.disruption import marks
from nodesmith.controllers.disruption.evictions import deletable_sources, sources_to_force
from nodesmith.controllers.disruption.marks import with_retries
from nodesmith.controllers.disruption.registry import Rollback
from nodesmith.controllers.disruption.successors import ExpectedSuccessor
from nodesmith.controllers.nodeclaim.writes import remove_claim
from nodesmith.controllers.runtime.requests import all_of
from nodesmith.kube.port import ApiError
from nodesmith.planning.controller_status import REFUSED_FOR
from nodesmith.planning.disruption.next_wave import (
    NOT_YET,
    AddRoom,
    DrainProgress,
    Evict,
    GiveUp,
    Step,
    Wait,
    next_drain_step,
    room_for_successors,
    stranded_successor,
)
from nodesmith.planning.rules.departures import Departure
from nodesmith.planning.rules.records import next_backoff

if TYPE_CHECKING:
    from nodesmith.controllers.disruption.runner import MoveRunner

PLAN_LASTS = timedelta(seconds=45)  # prices and free room change, so nothing is bought on an older plan
_FOR_WANT_OF_ROOM = ("Needed", "NoRoom", "Stranded")
STALE_BINDS_SECONDS = 2.0  # a scheduler that has not yet seen the taint may still bind a pod
FENCES_SEEN_SECONDS = 1.0  # for the scheduler's watch to show them
FORCED_WAVE_SECONDS = 5.0  # for the termination to evict what it may, and the successors to be bound
LOOK_AGAIN_SECONDS = 5.0  # back-offs and deadlines pass without an event
DEBOUNCE_SECONDS = 0.2  # a wave's successors are bound in a burst


class Phase(Enum):
    """Where a running move is."""

    MARKING = auto()
    LAUNCHING = auto()
    AWAITING_TAINT = auto()
    AWAITING_REPLACEMENTS = auto()
    EVICTING = auto()
    AWAITING_SUCCESSORS = auto()
    AWAITING_DETACHED = auto()
    DELETING = auto()
    DELETING_UNDRAINED = auto()
    FINISHING = auto()
    ROLLING_BACK = auto()
    DONE = auto()


@dataclass(frozen=True)
class Requeue:
    """A phase's answer that the move must wait: for a change, or `seconds` at most. It then goes on in `phase`."""

    phase: Phase
    why: str
    seconds: float
    debounce: float = 0.0


Outcome = Phase | Requeue | Rollback


@dataclass(frozen=True)
class PhaseRule:
    """One row of the transition table."""

    run: Callable[[MoveRunner], Awaitable[Outcome]]
    leads_to: Set[Phase]
    deadline: Callable[[MoveRunner, str], Rollback | None] | None = None
    """Asked before each wait, with its reason. A phase that has none may not wait."""
    holds_turn: bool = False
    """Whether it runs before any other plan is made."""
    needs_watches: bool = False
    """Whether it first waits until every watch is current."""
    checks_first: bool = True
    """Whether the move is first checked for a reason to cancel it."""


def next_phase(phase: Phase, outcome: Outcome) -> Phase:
    """Returns the phase that an outcome leads to, or raises ValueError if the table does not allow that."""
    rule = PHASES[phase]
    if isinstance(outcome, Requeue):
        if rule.deadline is None:
            raise ValueError(f"{phase.name} has no deadline, so it may not wait")
        outcome = outcome.phase
    following = Phase.ROLLING_BACK if isinstance(outcome, Rollback) else outcome
    if following not in rule.leads_to:
        raise ValueError(f"{phase.name} does not lead to {following.name}")
    return following


async def _mark(runner: MoveRunner) -> Outcome:
    """Records the move on its sources' claims, and taints their nodes."""
    ctx, state = runner.ctx, runner.state

    async def mark(claim: NodeClaim) -> None:
        pods = (pod for pod in ctx.store.pods_on(claim.status.node_name) if pod.is_workload and not pod.deleting)
        owners = {} if state.plan.forced or runner.resumed else runner.registry.owners.record(pods)
        await marks.mark(ctx, claim, runner.record, owners)

    if not runner.resumed:
        runner.reporter.started()
    await all_of(with_retries(partial(mark, claim), 4) for claim in state.sources.values())
    return Phase.LAUNCHING


async def _launch(runner: MoveRunner) -> Outcome:
    """Creates the replacements' claims."""
    if runner.state.plan.launches and runner.ctx.clock.now() - runner.record.began > PLAN_LASTS:
        return Rollback("Outdated", "marking its nodes took so long that its plan is stale", backs_off=False)
    return runner.state.rollback or await runner.launcher.launch() or Phase.AWAITING_TAINT


async def _await_taint(runner: MoveRunner) -> Outcome:
    """Gives the scheduler time to see that the sources are tainted."""
    await asyncio.sleep(STALE_BINDS_SECONDS)
    runner.launcher.restart_deadline(runner.record.idle_since)
    return Phase.AWAITING_REPLACEMENTS


async def _await_replacements(runner: MoveRunner) -> Outcome:
    """Waits until the move's pods could use every replacement."""
    if isinstance(wait := runner.launcher.poll(), Rollback):
        return wait
    if wait:
        return Requeue(Phase.AWAITING_REPLACEMENTS, *wait)
    runner.evictor.extend_deadline(runner.launcher.time_waited())
    return runner.reporter.check_saving() or (_go_on(runner) if runner.launcher.top_ups else Phase.EVICTING)


async def _evict(runner: MoveRunner) -> Outcome:
    """Has the next wave proved, and evicts it."""
    state, evictor = runner.state, runner.evictor
    if state.expected:
        return Phase.AWAITING_SUCCESSORS
    # A replacement is paid for by all its sources together, so those go together.
    together = state.plan.consolidates and state.launched
    if (drained := evictor.drained()) and (len(drained) == len(state.sources) or not together):
        return Phase.DELETING
    if evictor.detached() and not state.plan.forced:
        return Phase.AWAITING_DETACHED
    if overdue := _overdue_sibling(runner):
        return await _wait(runner, f"the owner of pod {overdue.key}, which another move evicted, has made no successor")
    evictable, left = evictor.evictable(), evictor.remaining(state.sources)
    if not (evictable or state.plan.forced) and any(pod.metadata.uid not in state.returned for pod in left):
        return await _wait(runner, evictor.blocker())
    return await _carry_out(runner, await _ask(runner, next_drain_step, evictable))


async def _await_successors(runner: MoveRunner) -> Outcome:
    """Waits until each evicted pod has a bound successor. Room is bought for a stranded one, where that is allowed."""
    state, registry = runner.state, runner.registry
    if not state.expected:
        return Phase.EVICTING
    await registry.successors.drop_unwanted(state.expected)
    if refused := [entry for entry in state.expected if entry.pod and _is_refused(runner, entry.pod)]:
        async with runner.model.turn:
            pod = await runner.model.plan(partial(stranded_successor, move_id=state.plan.id))
        if pod is not None and isinstance(step := await _ask(runner, room_for_successors), AddRoom | Wait | Rollback):
            return await _carry_out(runner, step)
        pod = pod or next((entry.pod for entry in refused if _is_refused_for_good(runner, entry)), None)
        if pod is not None and any(entry.pod and entry.pod.key == pod.key for entry in state.expected):
            return Rollback("Stranded", f"pod {pod.key} found no other node")
    if first := next(iter(state.expected), None):
        return await _wait(runner, f"pod {first.predecessor.key} has no bound successor yet")
    runner.evictor.made_progress()
    return _go_on(runner)


async def _await_detached(runner: MoveRunner) -> Outcome:
    """Waits until each detached pod is evicted or put back. Until then it would count in the next wave's rules."""
    if not runner.evictor.detached():
        return _go_on(runner)
    await _set_fences(runner)
    runner.state.waiting_for = why = runner.evictor.blocker()
    return Requeue(Phase.AWAITING_DETACHED, why, LOOK_AGAIN_SECONDS)


async def _delete(runner: MoveRunner) -> Outcome:
    """Deletes the sources that are drained."""
    drained = runner.evictor.drained()
    await _set_fences(runner)
    return await _carry_out(runner, await _delete_sources(runner, drained))


async def _delete_undrained(runner: MoveRunner) -> Outcome:
    """Deletes all the sources, and leaves the pods that are not to be evicted to the termination."""
    state = runner.state
    if not isinstance(result := await _delete_sources(runner, list(state.sources)), Rollback):
        await asyncio.sleep(FORCED_WAVE_SECONDS if state.fences and state.plan.forced else 0)
    return await _carry_out(runner, result)


async def _finish(runner: MoveRunner) -> Outcome:
    """Reports the move as finished."""
    runner.reporter.finished(runner.evictor.count)
    return Phase.DONE


async def _roll_back(runner: MoveRunner) -> Outcome:
    """Returns the sources to service, with a back-off where they are to blame."""
    ctx, state, why = runner.ctx, runner.state, runner.state.rollback
    assert why is not None
    runner.reporter.rolled_back(why)
    if why.code == "ApiError":  # the claim may be just what cannot be written
        runner.registry.back_off(state.sources, why.message)
    wasted = state.plan.consolidates and state.evicting and why.code in _FOR_WANT_OF_ROOM

    async def back_off(planned: NodeClaim, cause: str) -> None:
        if claim := marks.live_claim(ctx, planned):
            record = next_backoff(claim, cause, ctx.clock.now(), wasted_evictions=wasted)
            await with_retries(partial(marks.annotate, ctx, claim, BACKOFF.entry(record)))

    async def restore(name: str, planned: NodeClaim) -> None:
        if wasted or (why.backs_off and why.node in ("", name)):
            await back_off(planned, why.message)
        await with_retries(partial(marks.unmark, ctx, planned))

    try:
        for pod, claim in product(why.slow if state.plan.consolidates else (), islice(state.sources.values(), 1)):
            await with_retries(partial(marks.remember_slow_start, ctx, claim, pod))
        await all_of(map(restore, state.sources, state.sources.values()))
        await all_of(back_off(c, f"{why.message}, and the node has a pod of the same owner") for c in why.likewise)
    except ApiError as error:
        ctx.log.error("could not finish a rollback, which the sweep will retry", move=state.plan.id, error=str(error))
    return Phase.DONE


def _go_on(runner: MoveRunner, waiting_for: str = "") -> Phase:
    """Ends one step of the drain, and returns the phase of the next."""
    if not runner.state.sources:
        return Phase.FINISHING
    runner.state.waiting_for = waiting_for
    return Phase.AWAITING_SUCCESSORS if runner.state.expected else Phase.EVICTING


async def _wait(runner: MoveRunner, why: str) -> Outcome:
    """Ends one step of the drain with a wait. The fences stay only while some successor is about to be bound."""
    if (phase := _go_on(runner, why)) is Phase.FINISHING:
        return phase
    if all(map(runner.registry.successors.is_overdue, runner.state.expected)):
        await _set_fences(runner)
    return Requeue(phase, why, LOOK_AGAIN_SECONDS, DEBOUNCE_SECONDS)


async def _ask(
    runner: MoveRunner, planner: Callable[..., Step | None], evictable: Sequence[Departure] = ()
) -> Step | Rollback | None:
    """Asks a planner for the next step, and does within the same turn what the next plan must see of it."""
    ctx, state = runner.ctx, runner.state
    uids, detaching = ({d.pod.metadata.uid for d in own} for own in (evictable, (d for d in evictable if d.detaches)))
    progress = DrainProgress(state.plan.id, uids, set(state.returned), runner.evictor.patient, detaching)
    async with runner.model.turn:
        step = await runner.model.plan(partial(planner, progress=progress))
        if why := runner.check():
            return why
        if isinstance(step, AddRoom):
            if (why := await runner.launcher.top_up(step.launches)) is None and state.plan.consolidates:
                runner.reporter.extended(step.launches)
            return why or step
        if isinstance(step, Evict):
            state.evicting, now = True, ctx.clock.now()
            for pod in step.pods:  # before the eviction, so that no successor can be missed
                state.expected.add(pod, now)
    return step


async def _carry_out(runner: MoveRunner, step: Step | Rollback | None) -> Outcome:
    """Takes one step of the drain. None stands for a step that is already over."""
    state, evictor = runner.state, runner.evictor
    match step:
        case None:
            return _go_on(runner)
        case Rollback():
            return step
        case GiveUp(why, node):
            return Rollback("NoRoom", why, node=node, backs_off=bool(evictor.count or state.launched or node))
        case Wait(why):
            return await _wait(runner, evictor.blocker() if step is NOT_YET else why)
        case AddRoom():
            await _set_fences(runner)
            runner.launcher.restart_deadline()
            return Phase.AWAITING_REPLACEMENTS
    before = evictor.count
    try:
        await _set_fences(runner, step.fences)
        if not step.pods:
            return Phase.DELETING_UNDRAINED
        await _record_evicting(runner)
        if rollback := runner.check() or await evictor.evict(step.pods, runner.check):
            return rollback
    finally:
        runner.registry.successors.drop_unevicted(state.expected)
    return runner.check() or (_go_on(runner) if evictor.count > before else await _wait(runner, evictor.blocker()))


async def _delete_sources(runner: MoveRunner, names: list[str]) -> Wait | Rollback | None:
    """Deletes those of the sources that can go now, unless a pod has come to one of them."""
    ctx, state, evictor = runner.ctx, runner.state, runner.evictor

    async def remove(planned: NodeClaim) -> None:
        if claim := marks.live_claim(ctx, planned):
            await remove_claim(ctx, claim, state.plan.reason.lower(), f"move {state.plan.id}")

    # The Pod watch may be behind, and a pod that it has not shown yet was in no proof.
    known = {pod.metadata.uid for pod in evictor.remaining(names)}
    await all_of(with_retries(partial(ctx.api.pods_on, name)) for name in names)
    if (why := runner.check()) or any(pod.metadata.uid not in known for pod in evictor.remaining(names)):
        return why
    free = deletable_sources(ctx, runner.registry, state, [name for name in names if name in state.sources])
    if isinstance(free, Rollback):
        return free
    if state.plan.forced and evictor.patient:
        free = sources_to_force(ctx, runner.registry, free)
    state.deleting, claims = free, {name: state.sources[name] for name in free}
    if state.sources and not free:
        who = "a replica" if state.plan.forced else "a pod that came back"
        return Wait(f"{who} must not go down while another replica is down")
    await all_of(with_retries(partial(remove, claim)) for claim in claims.values())
    for name, claim in claims.items():
        state.sources.pop(name, None)
        runner.reporter.removed(claim)
    evictor.made_progress()
    return None


async def _record_evicting(runner: MoveRunner) -> None:
    if not runner.record.evicting:
        runner.record, sources = replace(runner.record, evicting=True), runner.state.sources.values()
        await all_of(with_retries(partial(marks.annotate, runner.ctx, c, MOVE.entry(runner.record))) for c in sources)


async def _set_fences(runner: MoveRunner, names: Iterable[str] = ()) -> None:
    """Replaces the move's fences, and gives the scheduler time to see the change."""
    state = runner.state
    old, state.fences = state.fences, frozenset(names)
    claims = (runner.ctx.store.get(kinds.NODE_CLAIM, name) for name in state.replacements)
    await runner.fences.review([*sorted(old), *(claim.status.node_name for claim in claims if claim)])
    if await runner.fences.put_up(sorted(state.fences)) or (state.fences and old - state.fences):
        await asyncio.sleep(FENCES_SEEN_SECONDS)


def _overdue_sibling(runner: MoveRunner) -> Pod | None:
    """An evicted pod with no successor, whose owner would not replace this move's pods either."""
    entries = (entry for other in runner.registry.running.values() for entry in other.expected)
    overdue = {owner_of(e.predecessor): e.predecessor for e in entries if runner.registry.successors.is_overdue(e)}
    pods = runner.evictor.remaining(runner.state.sources) if overdue else ()
    return next(filter(None, (overdue.get(owner_of(pod)) for pod in pods)), None)


def _is_refused(runner: MoveRunner, pod: Pod) -> bool:
    # The scheduler leaves its last refusal on a pod whose volume it is having provisioned on a node.
    claims = filter(None, (runner.ctx.store.get(kinds.VOLUME_CLAIM, key) for key in pod.claim_keys))
    provisioning = (SELECTED_NODE in claim.metadata.annotations and not claim.spec.volume_name for claim in claims)
    return pod.unschedulable and not any(provisioning)


def _is_refused_for_good(runner: MoveRunner, entry: ExpectedSuccessor) -> bool:
    """Whether the scheduler has had long enough to use the room that our rules see."""
    created = entry.pod.metadata.creation_timestamp if entry.pod else None
    since = max(filter(None, (runner.launcher.usable_at, entry.gone_at, created)))
    return entry.gone_at is not None and since < runner.ctx.clock.now() - REFUSED_FOR


def _ready_timeout(runner: MoveRunner, why: str) -> Rollback | None:
    return runner.launcher.enforce_deadline(why)


def _drain_timeout(runner: MoveRunner, why: str) -> Rollback | None:
    return runner.evictor.enforce_deadline(why)


_DRAIN_GOES_ON = {Phase.EVICTING, Phase.AWAITING_SUCCESSORS, Phase.FINISHING, Phase.ROLLING_BACK}

PHASES = {
    Phase.MARKING: PhaseRule(_mark, {Phase.LAUNCHING, Phase.ROLLING_BACK}, holds_turn=True),
    Phase.LAUNCHING: PhaseRule(
        _launch, {Phase.AWAITING_TAINT, Phase.ROLLING_BACK}, holds_turn=True, checks_first=False
    ),
    Phase.AWAITING_TAINT: PhaseRule(_await_taint, {Phase.AWAITING_REPLACEMENTS, Phase.ROLLING_BACK}),
    Phase.AWAITING_REPLACEMENTS: PhaseRule(
        _await_replacements, {Phase.AWAITING_REPLACEMENTS, *_DRAIN_GOES_ON}, _ready_timeout
    ),
    Phase.EVICTING: PhaseRule(
        _evict,
        {
            Phase.AWAITING_REPLACEMENTS,
            Phase.AWAITING_DETACHED,
            Phase.DELETING,
            Phase.DELETING_UNDRAINED,
            *_DRAIN_GOES_ON,
        },
        _drain_timeout,
        needs_watches=True,
    ),
    Phase.AWAITING_SUCCESSORS: PhaseRule(
        _await_successors, {Phase.AWAITING_REPLACEMENTS, *_DRAIN_GOES_ON}, _drain_timeout, needs_watches=True
    ),
    Phase.AWAITING_DETACHED: PhaseRule(_await_detached, {Phase.AWAITING_DETACHED, *_DRAIN_GOES_ON}, _drain_timeout),
    Phase.DELETING: PhaseRule(_delete, _DRAIN_GOES_ON, _drain_timeout, checks_first=False),
    Phase.DELETING_UNDRAINED: PhaseRule(_delete_undrained, _DRAIN_GOES_ON, _drain_timeout),
    Phase.FINISHING: PhaseRule(_finish, {Phase.DONE}, checks_first=False),
    Phase.ROLLING_BACK: PhaseRule(_roll_back, {Phase.DONE}, checks_first=False),
}
