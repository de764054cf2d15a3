"""All the controllers, wired to one store."""

import asyncio
from random import Random

from structlog.typing import FilteringBoundLogger

from nodesmith.controllers.context import Context, Offload
from nodesmith.controllers.disruption.book import Book
from nodesmith.controllers.disruption.controller import Disruption
from nodesmith.controllers.events import Events
from nodesmith.controllers.lifecycle.controller import Lifecycle
from nodesmith.controllers.metrics import Metrics
from nodesmith.controllers.planner import Planner
from nodesmith.controllers.pools import Pools
from nodesmith.controllers.protections import Protections
from nodesmith.controllers.provisioner import Provisioner
from nodesmith.controllers.setbacks import Setbacks
from nodesmith.controllers.settings import Settings
from nodesmith.controllers.state_metrics import register_state_metrics
from nodesmith.controllers.timed_provider import TimedProvider
from nodesmith.kube.clock import Clock
from nodesmith.kube.informer import keep_current
from nodesmith.kube.port import KubeApi
from nodesmith.kube.store import Store
from nodesmith.kube.write_through import WriteThrough
from nodesmith.providers.port import Provider


class Operator:
    def __init__(
        self,
        *,
        api: KubeApi,
        provider: Provider,
        clock: Clock,
        random: Random,
        settings: Settings,
        log: FilteringBoundLogger,
        metrics: Metrics,
        offload: Offload,
    ) -> None:
        self._api = api
        self.store = Store(provider.class_kind)
        self.context = Context(
            api=WriteThrough(api, self.store),
            store=self.store,
            provider=TimedProvider(provider, metrics),
            clock=clock,
            random=random,
            settings=settings,
            events=Events(api, clock, random, log),
            metrics=metrics,
            setbacks=Setbacks(clock),
            log=log,
            offload=offload,
        )
        register_state_metrics(self.context)
        planner, book = Planner(self.context), Book(self.context)
        self._provisioner = Provisioner(self.context, planner, book)
        self._disruption = Disruption(self.context, planner, book)

    async def run(self) -> None:
        """Runs until it is cancelled. Nothing is tidied up then, so cancelling is the same as a kill."""
        ctx = self.context
        async with asyncio.TaskGroup() as tasks:
            for kind in self.store.kinds:
                tasks.create_task(keep_current(self._api, self.store, kind, ctx.log))
            tasks.create_task(ctx.provider.run())
            tasks.create_task(ctx.events.run())
            tasks.create_task(Pools(ctx).run())
            tasks.create_task(Lifecycle(ctx).run())
            tasks.create_task(Protections(ctx).run())
            tasks.create_task(self._provisioner.run())
            tasks.create_task(self._disruption.run())

    async def tidy_up(self) -> None:
        """For a clean stop, after `run` has been cancelled. Whoever comes next copes with every other mark."""
        await self._disruption.fences.take_all_down()
