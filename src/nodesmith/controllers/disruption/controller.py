"""Plans disruption whenever the answer may have changed, and starts the moves of each plan."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

from nodesmith.api import kinds
from nodesmith.api.annotations import MoveRecord
from nodesmith.api.buffer import PodTemplateObject, Scalable
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, deployment_of
from nodesmith.api.core.workloads import Deployment, PodDisruptionBudget
from nodesmith.api.karpenter import UNDERUTILIZED, NodeClaim
from nodesmith.api.meta import Object, differs
from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import source_of
from nodesmith.cluster.model import Cluster
from nodesmith.controllers.disruption import marks
from nodesmith.controllers.disruption.detached_pods import DetachedPodController
from nodesmith.controllers.disruption.fences import FenceController
from nodesmith.controllers.disruption.reasons import ReasonPublisher
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback
from nodesmith.controllers.disruption.reporting import method_of
from nodesmith.controllers.disruption.resuming import recall_pods, resumable_moves
from nodesmith.controllers.disruption.roll_health import RollHealthTracker
from nodesmith.controllers.disruption.runner import MoveRunner
from nodesmith.controllers.metrics.queues import ReconcileMetrics
from nodesmith.controllers.runtime.batch import BatchWindow
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue, until_current
from nodesmith.controllers.runtime.requests import all_of
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.planning.disruption.balanced import with_scores
from nodesmith.planning.disruption.effort import SearchCache
from nodesmith.planning.disruption.objective import NOT_YET_WORTH_MOVING
from nodesmith.planning.disruption.plan import DisruptionPlan, plan_disruption
from nodesmith.planning.moves.move import Move
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules.records import is_marked

SETTLE = timedelta(seconds=1)
SETTLE_AT_MOST = timedelta(seconds=8)
REST_SECONDS = 8.0
OUTAGE_SECONDS = 15.0
RETRY_EVENTS_SECONDS = 125.0
UNCHANGED_SECONDS = 600.0  # prices, shortages and pools' back-offs change without an event
FEW_NODES = 100  # so few are quickly planned in full
MOST_CHANGED = 0.1  # with a larger share of them changed, a full plan costs little more
IN_FULL_EVERY = timedelta(minutes=5)  # the room that changed nodes have gained may be of use to others
_HELD_FOR_OTHERS = ("HeldForPod", "HeldForBuffer")


class DisruptionController:
    """Starts moves, publishes why the other nodes stay, and unmarks nodes that no move has any more."""

    def __init__(self, ctx: Context, model: SharedModel, registry: MoveRegistry) -> None:
        self._ctx, self._model, self._registry = ctx, model, registry
        self.fences = FenceController(ctx, registry)
        self._changes = BatchWindow(SETTLE, SETTLE_AT_MOST)
        self._cache, self.reasons = SearchCache(), ReasonPublisher(ctx)
        self._dirty = DirtyNodes(ctx, self._changes.trigger)
        registry.successors.on_timeout = self._dirty.for_all
        registry.replicas.detacher.listeners.append(self._dirty.for_all)
        self._rolls = RollHealthTracker(ctx, registry.successors, self._dirty.for_all)
        model.observe_disruption(registry, self._rolls)
        self._unfinished_searches = 0
        self._sweep = WorkQueue(ctx, "disruption.sweep", self._return_to_service)
        self._metrics = ReconcileMetrics(ctx.metrics, "disruption")
        self._timeouts = ctx.metrics.counter(
            "karpenter_voluntary_disruption_consolidation_timeouts_total",
            "Searches that used up their steps, and go on in the next survey.",
            ["consolidation_type"],
        )
        for kind in ("single", "multi"):
            self._timeouts.labels(kind)

    async def run(self) -> None:
        store = self._ctx.store
        self._dirty.subscribe()
        self._model.refused_pods.subscribe(self._dirty.for_all)
        async with asyncio.TaskGroup() as tasks:
            await self._resume(tasks)
            store.subscribe(kinds.NODE_CLAIM, lambda old, new: self._sweep_if_abandoned(new))
            store.subscribe(kinds.NODE, lambda old, new: self._sweep_if_abandoned(store.claim_of(new) if new else None))
            tasks.create_task(DetachedPodController(self._ctx, self._registry).run())
            tasks.create_task(self._registry.replicas.detacher.run())
            tasks.create_task(self._sweep.run())
            tasks.create_task(self.fences.run())
            tasks.create_task(self._rolls.run())
            tasks.create_task(self._registry.successors.run())
            tasks.create_task(self._registry.owners.run())
            tasks.create_task(self._note_outages())
            await self._registry.successors.recall_absent_pods()
            patience = UNCHANGED_SECONDS
            while True:
                await self._changes.closed(patience)
                try:
                    patience = await self._reconcile(tasks)
                except Exception:
                    self._ctx.log.exception("the survey crashed", controller="disruption")
                    self._metrics.failed(crashed=True)
                    self._dirty.for_all()
                    await asyncio.sleep(REST_SECONDS)
                else:
                    self._metrics.succeeded(again=True)

    async def _resume(self, tasks: asyncio.TaskGroup) -> None:
        """Takes up an earlier controller's moves, before any plan is made without them."""
        runners = []
        async with self._model.turn:
            try:
                for found in await self._model.ask(lambda cluster: list(resumable_moves(cluster))):
                    runners.append(runner := self._runner(found.move, found.record))
                    await recall_pods(runner, found)
            except Exception:
                self._crashed(runners)
        for runner in runners:
            tasks.create_task(self._run_move(runner))

    async def _note_outages(self) -> None:
        """Notes when each outage of the API server ends. It may have cut off the kubelets too."""
        ctx, was_current = self._ctx, False
        while True:
            if not (was_current or ctx.store.current):
                await until_current(ctx)
                self._model.watching_since = ctx.clock.now()
            was_current = ctx.store.current
            await asyncio.sleep(OUTAGE_SECONDS)

    async def _reconcile(self, tasks: asyncio.TaskGroup) -> float:
        """Makes one plan and starts its moves. Returns how many seconds the plan holds if nothing changes."""
        ctx, loop = self._ctx, asyncio.get_running_loop()
        async with self._model.turn:
            began = loop.time()
            with self._metrics.working_on():
                result = await self._plan()
            self._measure(result, loop.time() - began)
            events_held_back = self.reasons.publish(result)
            await self._start(result.moves if self._still_holds(result) else (), tasks)
        self._unfinished_searches = self._unfinished_searches + 1 if result.cut_short and not result.moves else 0
        if result.cut_short:  # a long search goes on in ever rarer calls, so that it never holds a core
            await asyncio.sleep(min(self._unfinished_searches / 2, REST_SECONDS))
            return SETTLE.total_seconds()
        if not result.moves:
            await asyncio.sleep(REST_SECONDS)
        due = (result.look_again - ctx.clock.now()).total_seconds() + 0.01 if result.look_again else UNCHANGED_SECONDS
        if result.only is not None:  # the room that these nodes have gained may be of use to others
            due = min(due, (self._dirty.due_in_full - ctx.clock.now()).total_seconds() + 0.01)
        return max(0.0, min(due, RETRY_EVENTS_SECONDS if events_held_back else UNCHANGED_SECONDS))

    def _measure(self, result: DisruptionPlan, seconds: float) -> None:
        """Records a plan under the method of its first move, or else under Karpenter's last method."""
        reason, kind = method_of(result.moves[0]) if result.moves else (UNDERUTILIZED.lower(), "single")
        self._ctx.metrics.histogram(
            "karpenter_voluntary_disruption_decision_evaluation_duration_seconds",
            "Time taken to judge all nodes.",
            ["reason", "consolidation_type"],
        ).labels(reason, kind).observe(seconds)
        if result.cut_short and (candidates := result.eligible[UNDERUTILIZED]):
            self._timeouts.labels("multi" if candidates > 1 else "single").inc()

    async def _plan(self) -> DisruptionPlan:
        """Plans for the nodes that have changed, and for all of them if there is anything to be done about those."""
        if (changed := self._dirty.take(self.reasons.latest)) is not None and not self._registry.running:
            result = await self._model.plan(partial(plan_disruption, cache=self._cache, only=changed))
            if not (result.moves or result.cut_short):
                moments = (why.until for reasons in self.reasons.latest.values() for why in reasons)
                later = (when for when in (result.look_again, *moments) if when and when > self._ctx.clock.now())
                return replace(result, look_again=min(later, default=None))

        def in_full(cluster: Cluster, policy: Policy, observed: ObservedState) -> DisruptionPlan:
            found = plan_disruption(cluster, policy, observed, self._cache)
            return replace(found, moves=with_scores(cluster, found.moves))

        result = await self._model.plan(in_full)
        self._dirty.planned_in_full(result)
        return result

    def _still_holds(self, result: DisruptionPlan) -> bool:
        """Whether the pools, from which the budgets were read, are as they were when the planner began."""
        store = self._ctx.store
        now = ((store.get(kinds.NODE_POOL, pool.name), pool) for pool in result.pools)
        return store.current and all(pool and pool.spec == planned.spec for pool, planned in now)

    async def _start(self, plans: Sequence[Move], tasks: asyncio.TaskGroup) -> None:
        ctx = self._ctx
        began = ctx.clock.now().replace(microsecond=0)
        runners = [self._runner(replace(plan, id=f"{ctx.random.getrandbits(40):010x}", began=began)) for plan in plans]
        try:
            await all_of(runner.start() for runner in runners)
        except Exception:
            self._crashed(runners)
        for runner in runners:
            tasks.create_task(self._run_move(runner))

    def _runner(self, move: Move, record: MoveRecord | None = None) -> MoveRunner:
        return MoveRunner(self._ctx, self._model, self._registry, self.fences, move, record)

    def _crashed(self, runners: Sequence[MoveRunner]) -> None:
        self._ctx.log.exception("a move crashed", controller="disruption")
        for runner in runners:
            self._registry.cancel(runner.state.plan.id, Rollback("Crash", "the controller met an error"))

    async def _run_move(self, runner: MoveRunner) -> None:
        await runner.run()
        state = runner.state
        if not state.plan.consolidates and state.rollback and state.rollback.unusable:
            self._rolls.note_unusable(state.rollback.unusable, state.rollback.message)
        self._dirty.for_all()
        for claim in state.sources.values():
            self._sweep.add(claim.name)
            self._registry.owners.review(claim.name)

    def _sweep_if_abandoned(self, claim: NodeClaim | None) -> None:
        if claim is not None and self._is_abandoned(claim):
            self._sweep.add(claim.name)

    def _is_abandoned(self, claim: NodeClaim) -> bool:
        """Whether the claim is marked for a move that is not running, as after a takeover, or a kill in its start."""
        ctx = self._ctx
        if claim.deleting or not ctx.manages(claim) or self._registry.is_source(claim.status.node_name):
            return False
        return is_marked(claim, ctx.store.nodes_of(claim))

    async def _return_to_service(self, name: str) -> None:
        claim = self._ctx.store.get(kinds.NODE_CLAIM, name)
        if claim is not None and self._is_abandoned(claim) and marks.live_claim(self._ctx, claim):
            await marks.unmark(self._ctx, claim)  # first, or each conflict would log it again
            self._ctx.log.info("returning a node to service", NodeClaim={"name": name})


class DirtyNodes:
    """The nodes that have changed since the last disruption plan."""

    def __init__(self, ctx: Context, trigger: Callable[[], None]) -> None:
        self._ctx, self._trigger = ctx, trigger
        self._nodes: set[str] = set()
        self._objects: set[str] = set()  # as reasons name them
        self._for_all = True
        self.due_in_full = ctx.clock.now()

    def subscribe(self) -> None:
        for kind in self._ctx.store.kinds:
            if kind not in kinds.FOR_DETACHING:  # these change all the time, and seldom to any effect
                self._ctx.store.subscribe(kind, self._note)
        self._ctx.store.subscribe(kinds.DEPLOYMENT, self._note_deployment)

    def for_all(self) -> None:
        self._for_all = True
        self._trigger()

    def take(self, reasons: Mapping[str, Sequence[Reason]]) -> set[str] | None:
        """Returns the names of the nodes to look at, given why each stays. None means all of them."""
        now, nodes, objects, for_all = self._ctx.clock.now(), self._nodes, self._objects, self._for_all
        self._nodes, self._objects, self._for_all = set(), set(), False
        size = len(self._ctx.store.all(kinds.NODE))
        if for_all or size <= FEW_NODES or now >= self.due_in_full:
            return None
        if any(_has_ended(why, now) for own in reasons.values() for why in own if why.code == NOT_YET_WORTH_MOVING):
            return None  # its move may be of several nodes
        nodes.update(name for name, own in reasons.items() for why in own if _may_have_changed(why, objects, now))
        return nodes - {""} if len(nodes) <= MOST_CHANGED * size else None

    def planned_in_full(self, result: DisruptionPlan) -> None:
        """Notes a full plan. While nodes are going or waiting their turn, the next must be full too."""
        self.due_in_full = self._ctx.clock.now() + IN_FULL_EVERY
        going = bool(result.moves) or any(going for _, going in result.budgets.values())
        self._for_all |= going or result.cut_short or result.postponed

    def _note_deployment(self, old: Deployment | None, new: Deployment | None) -> None:
        if old and new and (old.spec.strategy, old.spec.paused) != (new.spec.strategy, new.spec.paused):
            self.for_all()

    def _note(self, old: Object | None, new: Object | None) -> None:
        if not differs(old, new):
            return
        match old, new:
            case (Pod() as pod, None) | (_, Pod() as pod):
                self._nodes.update(own.spec.node_name for own in (old, new) if isinstance(own, Pod))
                self._objects.add(f"pod/{pod.key}")
                self._objects.update(deployment_of(own) for own in (old, new) if isinstance(own, Pod))
            case Node() as before, Node() as node if (before.ready, before.deleting) == (node.ready, node.deleting):
                self._nodes.add(node.name)
            case NodeClaim(), NodeClaim() as claim if not claim.deleting:
                self._nodes.add(claim.status.node_name)
            case PodDisruptionBudget() as earlier, PodDisruptionBudget() as pdb if earlier.spec == pdb.spec:
                self._objects.add(f"pdb/{pdb.key}")
            case (Scalable() | PodTemplateObject() as source, None) | (_, Scalable() | PodTemplateObject() as source):
                named = filter(None, map(source_of, self._ctx.store.all(kinds.CAPACITY_BUFFER)))
                if all(key != source.key for _, key in named):
                    return
                self._for_all = True
            case _:
                self._for_all = True
        self._trigger()


def _may_have_changed(why: Reason, changed: set[str], now: datetime) -> bool:
    return why.object in changed or why.code in _HELD_FOR_OTHERS or _has_ended(why, now)


def _has_ended(why: Reason, now: datetime) -> bool:
    return why.until is not None and why.until <= now
