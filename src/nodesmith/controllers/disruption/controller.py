"""Surveys the nodes whenever the answer may have changed, and starts the moves that the survey finds."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial

from nodesmith.api import kinds
from nodesmith.api.karpenter import DRIFTED, UNDERUTILIZED, NodeClaim
from nodesmith.cluster.model import Cluster
from nodesmith.controllers.disruption import marks
from nodesmith.controllers.disruption.absentees import Absentees
from nodesmith.controllers.disruption.debts import Debts
from nodesmith.controllers.disruption.dirty_nodes import DirtyNodes
from nodesmith.controllers.disruption.fences import Fences
from nodesmith.controllers.disruption.outcomes import method_of
from nodesmith.controllers.disruption.reasons import ReasonPublisher
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback, RunningMove
from nodesmith.controllers.disruption.roll_health import RollHealthTracker
from nodesmith.controllers.disruption.runner import MoveRunner
from nodesmith.controllers.metrics.queues import ReconcileMetrics
from nodesmith.controllers.runtime.batch import BatchWindow
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue, until_current
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.planning.disruption.effort import SearchCache
from nodesmith.planning.disruption.objective import with_scores
from nodesmith.planning.disruption.plan import DisruptionPlan, plan_disruption
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.records import is_marked

SETTLE = timedelta(seconds=1)
SETTLE_AT_MOST = timedelta(seconds=8)
REST_SECONDS = 8.0
OUTAGE_SECONDS = 15.0
UNSAID_SECONDS = 125.0
UNCHANGED_SECONDS = 600.0  # prices, shortages and pools' back-offs change without an event


class DisruptionController:
    def __init__(self, ctx: Context, planner: SharedModel, book: MoveRegistry) -> None:
        self._ctx, self._planner, self._book = ctx, planner, book
        self.fences = Fences(ctx, book)
        self._changes = BatchWindow(SETTLE, SETTLE_AT_MOST)
        self._memory, self.reasons = SearchCache(watching_since=ctx.clock.now()), ReasonPublisher(ctx)
        self._news = DirtyNodes(ctx, self._changes.trigger)
        self._absentees = Absentees(ctx, book.owners, self._news.for_all)
        self._trials = RollHealthTracker(ctx, self._news.for_all)
        self._fruitless = 0
        self._sweep = WorkQueue(ctx, "disruption.sweep", self._return_to_service)
        self._rounds = ReconcileMetrics(ctx.metrics, "disruption")
        self._timeouts = ctx.metrics.counter(
            "karpenter_voluntary_disruption_consolidation_timeouts_total",
            "Searches that used up their steps, and go on in the next survey.",
            ["consolidation_type"],
        )
        for kind in ("single", "multi"):
            self._timeouts.labels(kind)

    async def run(self) -> None:
        store = self._ctx.store
        self._news.subscribe()
        self._planner.refused_pods.subscribe(self._news.for_all)
        store.subscribe(kinds.NODE_CLAIM, lambda old, new: self._suspect(new))
        store.subscribe(kinds.NODE, lambda old, new: self._suspect(store.claim_of(new) if new else None))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._sweep.run())
            tasks.create_task(self.fences.run())
            tasks.create_task(self._trials.run())
            tasks.create_task(self._absentees.run())
            tasks.create_task(self._book.owners.run())
            tasks.create_task(self._note_outages())
            await self._absentees.recall()
            patience = UNCHANGED_SECONDS
            while True:
                await self._changes.closed(patience)
                try:
                    patience = await self._survey(tasks)
                except Exception:
                    self._ctx.log.exception("the survey crashed", controller="disruption")
                    self._rounds.failed(crashed=True)
                    self._news.for_all()
                    await asyncio.sleep(REST_SECONDS)
                else:
                    self._rounds.succeeded(again=True)

    async def _note_outages(self) -> None:
        """While the API server is out of reach, so may it be for the kubelets. That says nothing of their nodes."""
        ctx, was_current = self._ctx, False
        while True:
            if not (was_current or ctx.store.current):
                await until_current(ctx)
                self._memory.watching_since = ctx.clock.now()
            was_current = ctx.store.current
            await asyncio.sleep(OUTAGE_SECONDS)

    async def _survey(self, tasks: asyncio.TaskGroup) -> float:
        """Returns how many seconds its answer holds if nothing changes."""
        ctx, loop = self._ctx, asyncio.get_running_loop()
        async with self._planner.turn:
            began, moves, paused = (
                loop.time(),
                self._absentees.beside(self._book.snapshot()),
                ctx.launch_failures.launch_backoffs(),
            )
            self._memory.successor_sizes = dict(self._book.successor_sizes)
            ask = partial(plan_disruption, policy=ctx.settings.policy, moves=moves, memory=self._memory, paused=paused)
            ask = partial(ask, cooling=self._book.cooling(), trials=self._trials.by_pool())
            with self._rounds.working_on():
                result = await self._look(ask)
            self._measure(result, loop.time() - began)
            unsaid = self.reasons.publish(result)
            await self._start(result.moves if self._still_holds(result) else (), tasks)
        self._fruitless = self._fruitless + 1 if result.cut_short and not result.moves else 0
        if result.cut_short:  # a long search goes on in ever rarer calls, so that it never holds a core
            await asyncio.sleep(min(self._fruitless / 2, REST_SECONDS))
            return SETTLE.total_seconds()
        if not result.moves:
            await asyncio.sleep(REST_SECONDS)
        due = (result.look_again - ctx.clock.now()).total_seconds() + 0.01 if result.look_again else UNCHANGED_SECONDS
        if result.only is not None:  # the room that these nodes have gained may be of use to others
            due = min(due, (self._news.due_in_full - ctx.clock.now()).total_seconds() + 0.01)
        return max(0.0, min(due, UNSAID_SECONDS if unsaid else UNCHANGED_SECONDS))

    def _measure(self, result: DisruptionPlan, seconds: float) -> None:
        """One survey does the work of all Karpenter's methods. With no move found, it counts as their last."""
        reason, kind = method_of(result.moves[0]) if result.moves else (UNDERUTILIZED.lower(), "single")
        self._ctx.metrics.histogram(
            "karpenter_voluntary_disruption_decision_evaluation_duration_seconds",
            "Time taken to judge all nodes.",
            ["reason", "consolidation_type"],
        ).labels(reason, kind).observe(seconds)
        if result.cut_short and (candidates := result.eligible[UNDERUTILIZED]):
            self._timeouts.labels("multi" if candidates > 1 else "single").inc()

    async def _look(self, ask: Callable[..., DisruptionPlan]) -> DisruptionPlan:
        """At the nodes that have changed, and at all of them if there is anything to be done about those."""
        if (changed := self._news.take(self.reasons.latest)) is not None and not self._book.moves:
            result = await self._planner.ask(partial(ask, only=changed))
            if not (result.moves or result.cut_short):
                moments = (why.until for reasons in self.reasons.latest.values() for why in reasons)
                later = (when for when in (result.look_again, *moments) if when and when > self._ctx.clock.now())
                return replace(result, look_again=min(later, default=None))

        def in_full(cluster: Cluster) -> DisruptionPlan:
            found = ask(cluster)
            return replace(found, moves=with_scores(cluster, found.moves))

        result = await self._planner.ask(in_full)
        self._news.surveyed_all(result)
        return result

    def _still_holds(self, result: DisruptionPlan) -> bool:
        """The budgets were read from the pools, which may have been edited while the planner ran."""
        store = self._ctx.store
        now = ((store.get(kinds.NODE_POOL, pool.name), pool) for pool in result.pools)
        return store.current and all(pool and pool.spec == planned.spec for pool, planned in now)

    async def _start(self, plans: Sequence[Move], tasks: asyncio.TaskGroup) -> None:
        ctx, runners = self._ctx, {}
        for plan in plans:
            sources = {node.name: node.claim for node in plan.sources if node.claim}
            move = RunningMove(f"{ctx.random.getrandbits(40):010x}", plan, Debts(ctx, self._book.owners), sources, [])
            self._book.add(move)
            runners[move] = MoveRunner(ctx, self._planner, self._book, self.fences, move)

        async def see_through(move: RunningMove, runner: MoveRunner) -> None:
            await runner.run()
            if move.plan.reason == DRIFTED and move.cancelled and move.cancelled.unusable:
                self._trials.note_unusable(move.cancelled.unusable, str(move.cancelled))
            self._news.for_all()
            for claim in move.sources.values():
                self._sweep.add(claim.name)
                self._book.owners.review(claim.name)

        try:
            await asyncio.gather(*(runner.prepare() for runner in runners.values()))
        except Exception:
            ctx.log.exception("a move crashed", controller="disruption")
            for move in runners:
                self._book.cancel(move.id, Rollback("Crash", "the controller met an error"))
        for move, runner in runners.items():
            tasks.create_task(see_through(move, runner))

    def _suspect(self, claim: NodeClaim | None) -> None:
        if claim is not None and self._is_abandoned(claim):
            self._sweep.add(claim.name)

    def _is_abandoned(self, claim: NodeClaim) -> bool:
        """Marked for a move that is not running: ours before a restart, or Karpenter's before a takeover."""
        ctx = self._ctx
        if claim.deleting or not ctx.manages(claim) or self._book.is_source(claim.status.node_name):
            return False
        return is_marked(claim, ctx.store.nodes_of(claim))

    async def _return_to_service(self, name: str) -> None:
        claim = self._ctx.store.get(kinds.NODE_CLAIM, name)
        if claim is not None and self._is_abandoned(claim) and marks.live_claim(self._ctx, claim):
            await marks.unmark(self._ctx, claim)  # first, or each conflict would log it again
            self._ctx.log.info("returning a node to service", NodeClaim={"name": name})
