"""Posts the controller's settings and setbacks on its pools."""

from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.annotations import encode
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import NODE_POOL
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.planning.controller_status import ControllerStatus, status_of

GATHER_FOR = timedelta(seconds=5)
MOST_SETBACKS = 300  # about 35 kB


class StatusPublisher:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._queue = WorkQueue(ctx, "nodepool.bulletin", self._post, workers=1)
        ctx.store.subscribe(NODE_POOL, self._on_pool)
        ctx.launch_failures.listeners.append(self._on_setback)

    async def run(self) -> None:
        await self._queue.run()

    def _on_pool(self, old: NodePool | None, new: NodePool | None) -> None:
        if new is None or not self._ctx.manages(new):
            return
        if old is None:
            self._ctx.launch_failures.recall(status_of(new))
        # A pool that is replaced whole loses it. Our own write needs no answer.
        if old is None or keys.CONTROLLER_STATUS in old.metadata.annotations.keys() - new.metadata.annotations.keys():
            self._queue.add(new.name)

    def _on_setback(self) -> None:
        for pool in self._ctx.store.all(NODE_POOL):
            self._queue.add_after(pool.name, GATHER_FOR)

    async def _post(self, name: str) -> None:
        ctx = self._ctx
        if (pool := ctx.store.get(NODE_POOL, name)) is None or not ctx.manages(pool):
            return
        setbacks = sorted(
            ctx.launch_failures.of_offerings(), key=lambda setback: (setback.shunned_until, setback.offering)
        )
        paused = ctx.launch_failures.launch_backoffs().get(name)
        bulletin = ControllerStatus(
            1, ctx.settings.policy, tuple(setbacks[-MOST_SETBACKS:]), paused, ctx.launch_failures.losses()
        )
        text = None if bulletin == ControllerStatus(1) else encode(bulletin)
        if text != pool.metadata.annotations.get(keys.CONTROLLER_STATUS):
            await ctx.api.patch(NODE_POOL, name, {"metadata": {"annotations": {keys.CONTROLLER_STATUS: text}}})
