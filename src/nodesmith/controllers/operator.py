"""All the controllers, wired to one store."""

import asyncio
from random import Random

from structlog.typing import FilteringBoundLogger

from nodesmith.controllers.bulletins import Bulletins
from nodesmith.controllers.context import Offload
from nodesmith.controllers.disruption.book import Book
from nodesmith.controllers.disruption.controller import Disruption
from nodesmith.controllers.hosting import assemble
from nodesmith.controllers.lifecycle.controller import Lifecycle
from nodesmith.controllers.lifecycle.repair import Repair
from nodesmith.controllers.metrics import Metrics
from nodesmith.controllers.overlays import OverlayStatus
from nodesmith.controllers.pauses import Pauses
from nodesmith.controllers.planner import Planner
from nodesmith.controllers.pools import Pools
from nodesmith.controllers.protections import Protections
from nodesmith.controllers.provisioner import Provisioner
from nodesmith.controllers.settings import Settings
from nodesmith.controllers.state_metrics import register_state_metrics
from nodesmith.controllers.transitions import Transitions
from nodesmith.kube.clock import Clock
from nodesmith.kube.informer import keep_current
from nodesmith.kube.port import KubeApi
from nodesmith.kube.standby import HeadStart
from nodesmith.providers.loading import ProviderChoice
from nodesmith.providers.port import Provider


class Operator:
    def __init__(
        self,
        *,
        api: KubeApi,
        provider: Provider | ProviderChoice,
        clock: Clock,
        random: Random,
        settings: Settings,
        log: FilteringBoundLogger,
        metrics: Metrics,
        offload: Offload,
    ) -> None:
        self._api = api
        self.context = assemble(api, provider, clock, random, settings, log, metrics, offload)
        self.store = self.context.store
        register_state_metrics(self.context)
        self._bulletins = Bulletins(self.context)
        planner, book = Planner(self.context), Book(self.context)
        self._provisioner = Provisioner(self.context, planner, book)
        self.disruption = Disruption(self.context, planner, book)
        self._overlay_status = OverlayStatus(self.context, planner)

    async def run(self, head_start: HeadStart | None = None) -> None:
        """Runs until it is cancelled. Nothing is tidied up then, so cancelling is the same as a kill."""
        ctx, head_start = self.context, head_start or {}
        Transitions(ctx).subscribe()
        async with asyncio.TaskGroup() as tasks:
            for kind in self.store.kinds:
                tasks.create_task(keep_current(self._api, self.store, kind, ctx.log, head_start.pop(kind, None)))
            tasks.create_task(ctx.provider.run())
            tasks.create_task(ctx.events.run())
            tasks.create_task(Pools(ctx).run())
            tasks.create_task(self._bulletins.run())
            tasks.create_task(Pauses(ctx).run())
            tasks.create_task(Lifecycle(ctx).run())
            tasks.create_task(Protections(ctx).run())
            tasks.create_task(self._provisioner.run())
            tasks.create_task(self.disruption.run())
            if ctx.settings.policy.node_repair:
                tasks.create_task(Repair(ctx).run())
            if ctx.settings.policy.node_overlay and not ctx.settings.policy.canary:
                tasks.create_task(self._overlay_status.run())

    async def tidy_up(self) -> None:
        """For a clean stop, after `run` has been cancelled. Whoever comes next copes with every other mark."""
        await self.disruption.fences.take_all_down()
