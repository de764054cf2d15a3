"""Evicts a move's pods wave by wave, for as long as that makes progress."""

import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial

from nodesmith.api import kinds
from nodesmith.api.duration import format_duration
from nodesmith.api.pods import Pod
from nodesmith.api.pool_settings import FORCE, PoolSettings, pool_settings
from nodesmith.controllers.context import Context
from nodesmith.controllers.disruption import marks
from nodesmith.controllers.disruption.book import Rollback, RunningMove
from nodesmith.controllers.lifecycle import drain_record
from nodesmith.controllers.lifecycle.draining import Drainer
from nodesmith.planning.drain import tolerates_disruption
from nodesmith.planning.eviction import covering, may_bypass_pdb, pdb_refusal

LONGEST_GRACE = timedelta(days=365)


class Evictions:
    def __init__(self, ctx: Context, move: RunningMove) -> None:
        self._ctx, self._move = ctx, move
        self._drainer = Drainer(ctx, move.plan.reason)
        self._forced_on: set[str] = set()
        self._last_call: set[str] = set()
        self.count = 0
        self._progress_at = ctx.clock.now()

    def remaining(self, node_name: str) -> list[Pod]:
        """The pods that need a place before the node can go. Any others are left to its termination."""
        pods = self._ctx.store.pods_on(node_name)
        return [pod for pod in pods if pod.is_workload and pod.controller and not pod.deleting]

    def evictable(self) -> set[str]:
        """The UIDs of the pods that are worth asking for now."""
        pods = (pod for name in self._move.sources for pod in self.remaining(name))
        return {pod.metadata.uid for pod in pods if pod.metadata.uid not in self._move.returned and self._may_ask(pod)}

    def made_progress(self, until: datetime | None = None) -> None:
        self._progress_at = max(self._progress_at, until or self._ctx.clock.now())

    async def evict(self, pods: Sequence[Pod]) -> None:
        """Their debts must be booked already."""
        ctx, move = self._ctx, self._move
        hosts = [name for name in dict.fromkeys(pod.spec.node_name for pod in pods) if name in move.sources]
        await asyncio.gather(*(marks.insist(partial(marks.exclude_from_load_balancers, ctx, name)) for name in hosts))
        for name in dict.fromkeys(pod.spec.node_name for pod in pods if tolerates_disruption(pod)):
            if name in move.sources and name not in self._last_call:  # so that the termination does not evict it again
                await marks.insist(
                    partial(marks.annotate, ctx, move.sources[name], drain_record.with_last_call(ctx.clock.now()))
                )
                self._last_call.add(name)
        blocked = [pod for pod in pods if self._is_blocked(pod) and self._may_bypass(pod)]
        await self._drainer.evict(pod for pod in pods if pod not in blocked)
        await self._drainer.delete(blocked, "its pool's settings let the drain go on")
        for pod in pods:
            if pod.metadata.uid not in self._drainer.refusals:
                self.count += 1
                grace = min(pod.spec.termination_grace_period_seconds, LONGEST_GRACE.total_seconds())
                self.made_progress(ctx.clock.now() + timedelta(seconds=grace))

    def enforce_deadline(self, waiting_for: str) -> None:
        """Once the drain has stalled, forces it where the user chose that, and otherwise raises Rollback."""
        for name in self._move.sources:
            settings, pods = self._settings(name), self.remaining(name)
            refused = [self._drainer.refusals[p.metadata.uid] for p in pods if p.metadata.uid in self._drainer.refusals]
            tried_enough = any(refusal.attempts >= (settings.max_eviction_attempts or 2**63) for refusal in refused)
            timed_out = self._ctx.clock.now() >= self._progress_at + settings.drain_timeout
            if not (timed_out or (tried_enough and name not in self._forced_on)):
                continue
            held = next((why for pod in pods if (why := pdb_refusal(pod, self._ctx.store.all(kinds.PDB)))), None)
            if settings.on_drain_timeout == FORCE and name not in self._forced_on:
                self._forced_on.add(name)
                self._move.news.set()
                continue
            if name in self._forced_on and self._ctx.clock.now() < self._progress_at + 2 * settings.drain_timeout:
                continue
            cause = held.message if held else refused[0].message if refused else waiting_for
            stall = (
                f"made no progress for {format_duration(settings.drain_timeout)}"
                if timed_out
                else "was refused too often"
            )
            raise Rollback("DrainTimeout", f"its drain {stall}: {cause}")

    def _may_ask(self, pod: Pod) -> bool:
        if self._is_blocked(pod) and self._may_bypass(pod):
            return True
        refusal = self._drainer.refusals.get(pod.metadata.uid)
        if (
            pdb_refusal(pod, self._ctx.store.all(kinds.PDB))
            and not self._settings(pod.spec.node_name).max_eviction_attempts
        ):
            if refusal:  # the PDB explains it, and will say when to ask again
                for pdb in covering(pod, self._ctx.store.all(kinds.PDB)):
                    self._drainer.reconsider(pdb, None)
            return False
        return refusal is None or refusal.retry_at <= self._ctx.clock.now()

    def _is_blocked(self, pod: Pod) -> bool:
        refusal = self._drainer.refusals.get(pod.metadata.uid)
        return bool((refusal and refusal.attempts) or pdb_refusal(pod, self._ctx.store.all(kinds.PDB)))

    def _may_bypass(self, pod: Pod) -> bool:
        name = pod.spec.node_name
        return name in self._forced_on or may_bypass_pdb(pod, self._settings(name), self._ctx.clock.now())

    def _settings(self, node_name: str) -> PoolSettings:
        claim = self._move.sources.get(node_name)
        return pool_settings(self._ctx.store.get(kinds.NODE_POOL, claim.pool_name) if claim else None)
