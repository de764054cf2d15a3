"""Posts the controller's status on its pools."""

from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.annotations import encode
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import NODE_POOL
from nodesmith.controllers.disruption.detacher import PodDetacher
from nodesmith.controllers.provisioning.unschedulable import UnschedulableBackoff
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.planning.controller_status import MOST_FAILURES, MOST_REFUSED_PODS, ControllerStatus, status_of

GATHER_FOR = timedelta(seconds=5)  # failures come in bursts


class StatusPublisher:
    """Keeps each pool's `controller` annotation current, and reads back what the last controller left there."""

    def __init__(self, ctx: Context, refused_pods: UnschedulableBackoff, detacher: PodDetacher) -> None:
        self._ctx, self._refused_pods, self._detacher = ctx, refused_pods, detacher
        detacher.listeners.append(self._on_change)
        refused_pods.on_change = self._on_change
        self._queue = WorkQueue(ctx, "nodepool.bulletin", self._post, workers=1)
        ctx.store.subscribe(NODE_POOL, self._on_pool)
        ctx.launch_failures.listeners.append(self._on_change)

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

    def _on_change(self) -> None:
        for pool in self._ctx.store.all(NODE_POOL):
            self._queue.add_after(pool.name, GATHER_FOR)

    async def _post(self, name: str) -> None:
        ctx = self._ctx
        if (pool := ctx.store.get(NODE_POOL, name)) is None or not ctx.manages(pool):
            return
        failures, refused = ctx.launch_failures, tuple(self._refused_pods.listed()[:MOST_REFUSED_PODS])
        latest = sorted(failures.of_offerings(), key=lambda one: (one.avoided_until, one.offering))[-MOST_FAILURES:]
        backoff = failures.launch_backoffs().get(name)
        right = self._detacher.missing_right
        status = ControllerStatus(1, ctx.settings.policy, tuple(latest), backoff, failures.losses(), refused, right)
        text = None if status == ControllerStatus(1) else encode(status)
        if text != pool.metadata.annotations.get(keys.CONTROLLER_STATUS):
            await ctx.api.patch(NODE_POOL, name, {"metadata": {"annotations": {keys.CONTROLLER_STATUS: text}}})
