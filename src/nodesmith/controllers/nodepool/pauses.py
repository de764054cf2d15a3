"""Reports pauses in the log, as metrics and on the pools. The controllers that honour one read it for themselves."""

import asyncio
from datetime import timedelta

from nodesmith.api.core.conditions import Conditions
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import NODE_POOL, PAUSE_CONFIG_MAP
from nodesmith.api.pause import ONE_POOL, PAUSED, UNREADABLE, entry_reason, in_words, pause_of, read_entry
from nodesmith.api.reasons import Reason
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.kube.port import if_unchanged


class PauseReporter:
    """The controller that shows which pauses are in force."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._queue = WorkQueue(ctx, "disruption.pause", self._report, workers=1)
        self._pools = WorkQueue(ctx, "nodepool.pause", self._show, workers=4)
        self._reported: dict[str, Reason] = {}
        self._since = ctx.metrics.gauge(
            "nodesmith_pause_start_timestamp_seconds",
            "When each pause in force began. 0 for one that cannot be read.",
            ["nodepool"],
        )

    async def run(self) -> None:
        self._ctx.store.subscribe(PAUSE_CONFIG_MAP, lambda old, new: self._queue.add(PAUSE_CONFIG_MAP.only))
        self._ctx.store.subscribe(NODE_POOL, self._pool_changed)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run())
            tasks.create_task(self._pools.run())

    def _pool_changed(self, old: NodePool | None, new: NodePool | None) -> None:
        if new and (self._reported or new.status.condition(PAUSED)):
            self._pools.add(new.name)

    async def _show(self, name: str) -> None:
        """Sets or removes a pool's pause condition. `Ready` does not depend on it, for Karpenter or for us."""
        ctx, now = self._ctx, self._ctx.clock.now()
        if (pool := ctx.store.get(NODE_POOL, name)) is None or not ctx.manages(pool):
            return
        conditions = Conditions(pool, pool.status.conditions, (), now)
        if why := pause_of(ctx.store.get(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only), name, now):
            conditions.set(PAUSED, reason=why.code, message=in_words(why))
        else:
            conditions.remove(PAUSED)
        if conditions.changed:
            patch = if_unchanged(pool, status={"conditions": conditions.to_json()})
            await ctx.api.patch(NODE_POOL, name, patch, status=True)

    async def _report(self, key: str) -> timedelta | None:
        ctx, now = self._ctx, self._ctx.clock.now()
        entries = config_map.data if (config_map := ctx.store.get(PAUSE_CONFIG_MAP, key)) else {}
        in_force = {scope: why for scope, text in entries.items() if (why := entry_reason(scope, text, now))}
        self._since.clear()
        for scope, why in in_force.items():
            pause = None if why.code == UNREADABLE else read_entry(entries[scope])
            pool = scope.removeprefix(ONE_POOL) if scope.startswith(ONE_POOL) else ""
            self._since.labels(pool).set(pause.since.timestamp() if pause else 0)
            if self._reported.get(scope) != why:
                ctx.log.warning("disruption is paused", why=why.message, until=why.until, fix=why.fix)
        for scope in (scope for scope in self._reported if scope not in in_force):
            ctx.log.info("a pause is over", scope=scope)
        self._reported = in_force
        for node_pool in ctx.store.all(NODE_POOL):
            self._pools.add(node_pool.name)
        return min((why.until - now for why in in_force.values() if why.until), default=None)
