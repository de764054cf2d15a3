"""The loop that takes one move through the table of phases."""

import asyncio
from functools import partial

from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.annotations import MoveRecord
from nodesmith.controllers.disruption.evictions import MoveEvictor
from nodesmith.controllers.disruption.fences import FenceController
from nodesmith.controllers.disruption.marks import live_claim
from nodesmith.controllers.disruption.phases import PHASES, Outcome, Phase, Requeue, next_phase
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback, source_node
from nodesmith.controllers.disruption.replacements import ReplacementLauncher, real_cost
from nodesmith.controllers.disruption.reporting import MoveReporter
from nodesmith.controllers.runtime.batch import wait_for
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import until_current
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.port import ApiError
from nodesmith.planning.disruption.cancellation import cancellation
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.recorded import record_of
from nodesmith.planning.rules.drain import tolerates_disruption

AFTER_CRASH_SECONDS = 60  # or a fault that repeats would mark and unmark the same nodes without rest


class MoveRunner:
    """Runs one move, phase by phase, and holds what its phases work with."""

    def __init__(
        self,
        ctx: Context,
        model: SharedModel,
        registry: MoveRegistry,
        fences: FenceController,
        move: Move,
        record: MoveRecord | None = None,
    ) -> None:
        """Give the `record` of a move that is resumed. It goes through the same phases, which skip what is done."""
        self.ctx, self.model, self.registry, self.fences = ctx, model, registry, fences
        self.phase, self.resumed = Phase.MARKING, record is not None
        self.state = registry.add(move)
        self.launcher = ReplacementLauncher(ctx, self.state)
        price = round(sum(real_cost(ctx, claim) or 0 for claim in self.state.sources.values()), 6)
        self.record = record or replace(record_of(self.state.snapshot()), price=price)
        """What its sources' claims say of it."""
        self.reporter = MoveReporter(ctx, self.state, max(self.record.price - price, 0))
        self.evictor = MoveEvictor(ctx, self.state, registry, self.record.idle_since)
        if self.resumed:
            self.reporter.resumed()

    async def start(self) -> None:
        """Runs the first phases, which need the caller to hold the turn that planned the move."""
        while PHASES[self.phase].holds_turn:
            await self._step()

    async def run(self) -> None:
        """Runs the other phases, and takes the move out of the registry."""
        try:
            while self.phase is not Phase.DONE:
                await self._step()
        except Exception:  # whatever it has marked is swept up once it is out of the registry
            self.ctx.log.exception("a move crashed", move=self.state.plan.id)
            await asyncio.sleep(AFTER_CRASH_SECONDS)
        self.registry.remove(self.state)
        await self.fences.review(sorted(self.state.fences))

    async def _step(self) -> None:
        rule = PHASES[self.phase]
        if rule.needs_watches:
            await until_current(self.ctx)
        try:
            outcome: Outcome = (self.check() if rule.checks_first else None) or await rule.run(self)
        except ApiError as error:
            what = "its nodes could not be marked" if rule.holds_turn else "the API server kept failing"
            outcome = Rollback("ApiError", f"{what}: {error}", backs_off=False)
        if isinstance(outcome, Requeue) and rule.deadline:
            outcome = rule.deadline(self, outcome.why) or outcome
        self.phase = next_phase(self.phase, outcome)
        if isinstance(outcome, Rollback):
            self.state.rollback = outcome
        elif isinstance(outcome, Requeue):
            await wait_for(self.state.changed, outcome.seconds)
            if outcome.debounce:
                await asyncio.sleep(outcome.debounce)

    def check(self) -> Rollback | None:
        """Returns why the move must be cancelled, if it must. Forgets the sources that others have deleted."""
        ctx, state = self.ctx, self.state
        if state.rollback:
            return state.rollback
        sources = []
        for name, planned in list(state.sources.items()):
            claim, node = live_claim(ctx, planned), ctx.store.get(kinds.NODE, name)
            if claim is None or node is None:
                del state.sources[name]
                self.reporter.lost(planned)
            else:
                sources.append(source_node(ctx, claim, node))
        if why := cancellation(state.snapshot(), sources, partial(ctx.store.get, kinds.JOB)):
            return Rollback(*why)
        for pod in state.returned.values():
            if not tolerates_disruption(pod):
                return Rollback("CameBack", f"pod {pod.key} was bound to it again", node=pod.spec.node_name)
        return None
