"""Sees one move through: prepare, evict, and then finish or roll back."""

import asyncio
from collections.abc import Callable, Iterable, Set
from datetime import timedelta
from functools import partial
from typing import TypeVar

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import MoveRecord, encode
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import SELECTED_NODE
from nodesmith.api.karpenter import DRIFTED, NodeClaim
from nodesmith.controllers.disruption import marks, replacements
from nodesmith.controllers.disruption.debts import Debt
from nodesmith.controllers.disruption.evictions import Evictions
from nodesmith.controllers.disruption.fences import Fences
from nodesmith.controllers.disruption.objections import free_to_go, objection, stop_order, work_at_risk
from nodesmith.controllers.disruption.outcomes import Outcomes
from nodesmith.controllers.disruption.owners import owner_of
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback, RunningMove
from nodesmith.controllers.nodeclaim.removal import remove_claim
from nodesmith.controllers.provisioning.unschedulable import PATIENCE
from nodesmith.controllers.runtime.batch import wait_for
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import until_current
from nodesmith.controllers.runtime.requests import all_of
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.port import ApiError
from nodesmith.planning.disruption.next_wave import (
    NOT_YET,
    AddRoom,
    Evict,
    GiveUp,
    Progress,
    Step,
    Wait,
    advance,
    room_for_successors,
    stranded,
)
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.records import next_backoff

STALE_BINDS_SECONDS = 2.0  # a scheduler that has not yet seen the taint may still bind a pod
FENCES_SEEN_SECONDS = 1.0
FORCED_WAVE_SECONDS = 5.0  # for the termination to evict what it may, and the successors to be bound
LOOK_AGAIN_SECONDS = 5.0
GATHER_NEWS_SECONDS = 0.2
MOST_TOP_UPS = 5
PLAN_LASTS = timedelta(seconds=45)

_Answer = TypeVar("_Answer", bound=Step | None)


class MoveRunner:
    def __init__(
        self, ctx: Context, planner: SharedModel, book: MoveRegistry, fences: Fences, move: RunningMove
    ) -> None:
        self._ctx, self._planner, self._book, self._fences, self._move = ctx, planner, book, fences, move
        self._outcomes = Outcomes(ctx, move)
        self._launches = replacements.name_launches(ctx, move, move.plan.launches)
        self._top_ups = 0
        self._room_added_at = ctx.clock.now()

    async def prepare(self) -> None:
        """Marks the sources and creates the replacements. Call it while still holding the turn that planned them."""
        ctx, move = self._ctx, self._move
        record = MoveRecord(1, move.id, move.plan.reason, ctx.clock.now().replace(microsecond=0), tuple(self._launches))
        try:
            self._check()
            self._outcomes.started()
            await all_of(marks.insist(partial(self._mark, claim, record), 4) for claim in move.sources.values())
            if self._launches and ctx.clock.now() - record.began > PLAN_LASTS:
                raise Rollback("Outdated", "marking its nodes took so long that its plan is stale", backs_off=False)
            await replacements.launch_all(ctx, move, self._launches)
        except ApiError as error:
            move.cancelled = Rollback("ApiError", f"its nodes could not be marked: {error}", backs_off=False)
        except Rollback as why:
            move.cancelled = why

    async def _mark(self, claim: NodeClaim, record: MoveRecord) -> None:
        pods = (pod for pod in self._ctx.store.pods_on(claim.status.node_name) if pod.is_workload and not pod.deleting)
        owners = {} if self._move.plan.forced else self._book.owners.record(pods)
        await marks.annotate(self._ctx, claim, {keys.MOVE: encode(record), **owners})  # one write for both
        await marks.mark(self._ctx, claim, record)

    async def run(self) -> None:
        move = self._move
        try:
            try:
                await self._carry_out()
            except Rollback as why:
                await self._roll_back(why)
            except ApiError as error:
                await self._roll_back(Rollback("ApiError", f"the API server kept failing: {error}", backs_off=False))
            await replacements.note_repacked(self._ctx, move)
        except Exception:  # whatever it has marked is swept up once it is off the book
            self._ctx.log.exception("a move crashed", move=move.id)
            await asyncio.sleep(60)
        self._book.remove(move)
        await self._fences.review(sorted(move.fences))

    async def _carry_out(self) -> None:
        ctx, move = self._ctx, self._move
        self._check()
        await asyncio.sleep(STALE_BINDS_SECONDS)
        await replacements.await_all(ctx, move, self._check)
        self._outcomes.check_saving()
        evictions = Evictions(ctx, move, self._check, self._book.eviction_slots)
        while True:
            await until_current(ctx)
            self._check()
            waiting_for = await (self._await_successors(evictions) if move.debts.open else self._step(evictions))
            if not move.sources:
                self._outcomes.finished(evictions.count)
                return
            move.waiting_for = waiting_for
            if waiting_for:
                if not move.debts.are_near():
                    await self._set_fences()
                evictions.enforce_deadline(waiting_for)
                await wait_for(move.news, LOOK_AGAIN_SECONDS)
                await asyncio.sleep(GATHER_NEWS_SECONDS)

    def _check(self) -> None:
        """Raises Rollback if the move has lost its point or its right. Forgets sources that others have deleted."""
        ctx, move = self._ctx, self._move
        if move.cancelled:
            raise move.cancelled
        for name, planned in list(move.sources.items()):
            claim, node = marks.live_claim(ctx, planned), ctx.store.get(kinds.NODE, name)
            if claim is None or node is None:
                del move.sources[name]
                self._outcomes.lost(planned)
            elif stop := stop_order(ctx, move, claim):
                raise Rollback(stop.code, stop.message, backs_off=False)
            elif why := objection(ctx, move, claim, node):
                raise Rollback("Objection", why, backs_off=move.evicting)  # it may be our own doing
        if lost := work_at_risk(ctx, move):
            raise Rollback("Objection", lost.message, backs_off=move.evicting)
        for pod in move.returned.values():
            if not tolerates_disruption(pod):
                raise Rollback("CameBack", f"pod {pod.key} was bound to it again", node=pod.spec.node_name)

    async def _step(self, evictions: Evictions) -> str:
        """Returns what the move has to wait for, if anything."""
        move = self._move
        drained = [name for name in move.sources if not evictions.remaining(name)]
        # A replacement is paid for by all its sources together, so those go together.
        if drained and (len(drained) == len(move.sources) or move.plan.reason == DRIFTED or not move.replacements):
            await self._set_fences()
            return await self._delete(drained, evictions)
        if overdue := self._overdue_sibling(evictions):
            return f"the owner of pod {overdue.key}, which another move evicted, has made no successor"
        evictable = evictions.evictable()
        left = [
            pod for name in move.sources for pod in evictions.remaining(name) if pod.metadata.uid not in move.returned
        ]
        if left and not evictable and not move.plan.forced:
            return evictions.hindrance()
        return await self._take(await self._ask(advance, evictions, evictable), evictions)

    async def _ask(
        self, planner: Callable[..., _Answer], evictions: Evictions, evictable: Set[str] = frozenset()
    ) -> _Answer:
        ctx, move = self._ctx, self._move
        committed = bool(evictions.count or move.replacements)
        sizes, planned = dict(self._book.successor_sizes), [pod for wave in move.plan.waves for pod in wave]
        progress = Progress(move.id, evictable, set(move.returned), committed, sizes, planned)
        async with self._planner.turn:
            moves, paused = self._book.snapshot(), ctx.launch_failures.launch_backoffs()
            step = await self._planner.ask(
                partial(planner, policy=ctx.settings.policy, moves=moves, progress=progress, paused=paused)
            )
            self._check()
            await self._commit(step)
        return step

    def _overdue_sibling(self, evictions: Evictions) -> Pod | None:
        """An evicted pod with no successor, whose owner would not replace this move's pods either."""
        overdue = {owner_of(pod): pod for other in self._book.moves.values() for pod in other.debts.overdue()}
        owners = (owner_of(pod) for name in self._move.sources if overdue for pod in evictions.remaining(name))
        return next(filter(None, map(overdue.get, owners)), None)

    async def _commit(self, step: Step | None) -> None:
        """What the next plan must see of the step."""
        move = self._move
        if isinstance(step, Evict):
            move.evicting = True
            move.debts.book(step.pods)
        elif isinstance(step, AddRoom):
            self._top_ups += 1
            if self._top_ups > MOST_TOP_UPS:
                raise Rollback("NoRoom", "other pods kept taking the room that was bought for its own")
            await replacements.launch_all(self._ctx, move, replacements.name_launches(self._ctx, move, step.launches))

    async def _take(self, step: Step, evictions: Evictions) -> str:
        move = self._move
        if isinstance(step, GiveUp):
            raise Rollback(
                "NoRoom", step.why, node=step.node, backs_off=bool(evictions.count or move.replacements or step.node)
            )
        if isinstance(step, AddRoom):
            await self._set_fences()
            await replacements.await_all(self._ctx, move, self._check)
            self._room_added_at = self._ctx.clock.now()
            evictions.made_progress()
            return ""
        if not isinstance(step, Evict):
            return evictions.hindrance() if step is NOT_YET else step.why
        before = evictions.count
        try:
            await self._set_fences(step.fences)
            self._check()
            if not step.pods:
                waiting_for = await self._delete(list(move.sources), evictions)
                await asyncio.sleep(FORCED_WAVE_SECONDS if move.fences and move.plan.forced else 0)
                return waiting_for
            await evictions.evict(step.pods)
        finally:
            move.debts.cancel_unevicted()
        self._check()
        return "" if evictions.count > before else evictions.hindrance()

    async def _await_successors(self, evictions: Evictions) -> str:
        move = self._move
        await move.debts.write_off()
        debts = move.debts.open
        if refused := [debt for debt in debts if debt.successor and self._is_refused(debt.successor)]:
            async with self._planner.turn:
                pod = await self._planner.ask(partial(stranded, moves=self._book.snapshot(), move_id=move.id))
            buys = pod is not None and move.plan.reason == DRIFTED
            if buys and isinstance(step := await self._ask(room_for_successors, evictions), AddRoom | Wait):
                return await self._take(step, evictions)
            pod = pod or next((debt.successor for debt in refused if self._is_refused_for_good(debt)), None)
            if pod is not None and any(debt.successor and debt.successor.key == pod.key for debt in move.debts.open):
                raise Rollback("Stranded", f"pod {pod.key} found no other node")
        if not (debts := move.debts.open):
            evictions.made_progress()
            return ""
        return f"pod {debts[0].pod.key} has no bound successor yet"

    def _is_refused(self, pod: Pod) -> bool:
        """The scheduler leaves its last refusal on a pod whose volume it is having provisioned on a node."""
        claims = filter(None, (self._ctx.store.get(kinds.VOLUME_CLAIM, key) for key in pod.claim_keys))
        return pod.unschedulable and not any(
            SELECTED_NODE in c.metadata.annotations and not c.spec.volume_name for c in claims
        )

    def _is_refused_for_good(self, debt: Debt) -> bool:
        """Whether the scheduler has had long enough to use the room that our rules see."""
        created = debt.successor.metadata.creation_timestamp if debt.successor else None
        since = max(filter(None, (self._room_added_at, debt.gone_at, created)))
        return debt.gone_at is not None and since < self._ctx.clock.now() - PATIENCE

    async def _set_fences(self, names: Iterable[str] = ()) -> None:
        move = self._move
        old, move.fences = move.fences, frozenset(names)
        claims = (self._ctx.store.get(kinds.NODE_CLAIM, name) for name in move.awaited)
        await self._fences.review([*sorted(old), *(claim.status.node_name for claim in claims if claim)])
        if await self._fences.put_up(sorted(move.fences)) or (move.fences and old - move.fences):
            await asyncio.sleep(FENCES_SEEN_SECONDS)

    async def _delete(self, names: list[str], evictions: Evictions) -> str:
        ctx, move = self._ctx, self._move
        # The Pod watch may be behind, and a pod that it has not shown yet was in no proof.
        known = {pod.metadata.uid for name in names for pod in evictions.remaining(name)}
        await all_of(marks.insist(partial(ctx.api.pods_on, name)) for name in names)
        self._check()
        if any(pod.metadata.uid not in known for name in names for pod in evictions.remaining(name)):
            return ""
        move.closing = free_to_go(ctx, self._book, move, (name for name in names if name in move.sources))
        if move.sources and not move.closing:
            return "a pod that came back must not go down while another replica is down"
        claims = {name: move.sources[name] for name in move.closing}
        await all_of(marks.insist(partial(self._remove, claim)) for claim in claims.values())
        for name, claim in claims.items():
            move.sources.pop(name, None)
            self._outcomes.removed(claim)
        evictions.made_progress()
        return ""

    async def _remove(self, planned: NodeClaim) -> None:
        if claim := marks.live_claim(self._ctx, planned):
            await remove_claim(self._ctx, claim, self._move.plan.reason.lower(), f"move {self._move.id}")

    async def _roll_back(self, why: Rollback) -> None:
        ctx, move = self._ctx, self._move
        move.cancelled = why
        self._outcomes.rolled_back(why)
        if why.code == "ApiError":  # the claim may be just what cannot be written
            self._book.cool_off(move.sources, str(why))

        async def back_off(planned: NodeClaim, cause: str) -> None:
            if claim := marks.live_claim(ctx, planned):
                backoff = {keys.BACKOFF: encode(next_backoff(claim, cause, ctx.clock.now()))}
                await marks.insist(partial(marks.annotate, ctx, claim, backoff))

        async def restore(name: str, planned: NodeClaim) -> None:
            if why.backs_off and why.node in ("", name):
                await back_off(planned, str(why))
            await marks.insist(partial(marks.unmark, ctx, planned))

        try:
            await all_of(map(restore, move.sources, move.sources.values()))
            await all_of(back_off(claim, f"{why}, and the node has a pod of the same owner") for claim in why.likewise)
        except ApiError as error:
            ctx.log.error("could not finish a rollback, which the sweep will retry", move=move.id, error=str(error))
