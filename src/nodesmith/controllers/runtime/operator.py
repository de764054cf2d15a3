"""All the controllers, wired to one store."""

import asyncio
from random import Random

from structlog.typing import FilteringBoundLogger

from nodesmith.controllers.disruption.controller import DisruptionController
from nodesmith.controllers.disruption.do_not_disrupt import DoNotDisruptReporter
from nodesmith.controllers.disruption.registry import MoveRegistry
from nodesmith.controllers.metrics.conditions import TransitionRecorder
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.metrics.state import register_state_metrics
from nodesmith.controllers.nodeclaim.controller import NodeClaimController
from nodesmith.controllers.nodeclaim.repair import RepairController
from nodesmith.controllers.nodepool.controller import NodePoolController
from nodesmith.controllers.nodepool.overlays import OverlayController
from nodesmith.controllers.nodepool.pauses import PauseReporter
from nodesmith.controllers.nodepool.status_publisher import StatusPublisher
from nodesmith.controllers.provisioning.pending_pods import Provisioner
from nodesmith.controllers.runtime.context import Offload, Settings
from nodesmith.controllers.runtime.hosting import assemble
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.clock import Clock
from nodesmith.kube.informer import WarmListings, keep_current
from nodesmith.kube.port import KubeApi
from nodesmith.providers.loading import ProviderChoice
from nodesmith.providers.port import Provider


class Operator:
    """Builds and runs every controller, with the watches that they share."""

    def __init__(
        self,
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
        model = self.model = SharedModel(self.context)
        moves = MoveRegistry(self.context)
        self._status_publisher = StatusPublisher(self.context, model.refused_pods)
        self._provisioner = Provisioner(self.context, model, moves)
        self.disruption = DisruptionController(self.context, model, moves)
        self._overlays = OverlayController(self.context, model)

    async def run(self, warm_listings: WarmListings | None = None) -> None:
        """Runs until it is cancelled. Nothing is tidied up then, so cancelling is the same as a kill."""
        ctx, warm_listings = self.context, warm_listings or {}
        TransitionRecorder(ctx)
        async with asyncio.TaskGroup() as tasks:
            for kind in self.store.kinds:
                tasks.create_task(keep_current(self._api, self.store, kind, ctx.log, warm_listings.pop(kind, None)))
            tasks.create_task(ctx.provider.run())
            tasks.create_task(ctx.events.run())
            tasks.create_task(NodePoolController(ctx).run())
            tasks.create_task(self._status_publisher.run())
            tasks.create_task(PauseReporter(ctx).run())
            tasks.create_task(NodeClaimController(ctx).run())
            tasks.create_task(DoNotDisruptReporter(ctx).run())
            tasks.create_task(self._provisioner.run())
            tasks.create_task(self.disruption.run())
            if ctx.settings.policy.node_repair:
                tasks.create_task(RepairController(ctx).run())
            if ctx.settings.policy.node_overlay and not ctx.settings.policy.canary:
                tasks.create_task(self._overlays.run())

    async def tidy_up(self) -> None:
        """Removes the fences at a clean stop, once `run` is cancelled. The next leader copes with other marks."""
        await self.disruption.fences.take_all_down()
