"""Wires all the controllers to one store and one provider."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence, Set
from random import Random
from typing import TypeVar

from structlog.typing import FilteringBoundLogger

from nodesmith.api.karpenter import NodeClaim, NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.controllers.disruption.bad_choices import report_bad_choices
from nodesmith.controllers.disruption.controller import DisruptionController
from nodesmith.controllers.disruption.do_not_disrupt import DoNotDisruptReporter
from nodesmith.controllers.disruption.downtime import DowntimeMeter
from nodesmith.controllers.disruption.registry import MoveRegistry
from nodesmith.controllers.metrics.conditions import TransitionRecorder
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.metrics.state import register_state_metrics
from nodesmith.controllers.nodeclaim.controller import NodeClaimController
from nodesmith.controllers.nodeclaim.repair import RepairController
from nodesmith.controllers.nodeclaim.writes import end_grace, note_interruption, remove_claim
from nodesmith.controllers.nodepool.controller import NodePoolController
from nodesmith.controllers.nodepool.overlays import OverlayController
from nodesmith.controllers.nodepool.pauses import PauseReporter
from nodesmith.controllers.nodepool.recent_moves import RecentMovesRecorder
from nodesmith.controllers.nodepool.status_publisher import StatusPublisher
from nodesmith.controllers.provisioning.launch_failures import LaunchFailures
from nodesmith.controllers.provisioning.pending_pods import Provisioner
from nodesmith.controllers.runtime.context import BaseContext, Context, PlannerExecutor, Settings
from nodesmith.controllers.runtime.events import EventWriter
from nodesmith.controllers.runtime.queue import Reconcile, WorkQueue
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.clock import Clock
from nodesmith.kube.informer import WarmListings, keep_current
from nodesmith.kube.port import KubeApi
from nodesmith.kube.store import Store
from nodesmith.kube.wrappers import WriteThroughApi
from nodesmith.providers.host import Host
from nodesmith.providers.loading import ProviderChoice
from nodesmith.providers.port import Instance, Provider, ProviderError, Throttled

Answer = TypeVar("Answer")
CALL_SECONDS = 60
LIST_SECONDS = 180  # thousands of instances take dozens of pages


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
        offload: PlannerExecutor,
    ) -> None:
        self._api = api
        self.context = assemble(api, provider, clock, random, settings, log, metrics, offload)
        self.store = self.context.store
        register_state_metrics(self.context)
        model = self.model = SharedModel(self.context)
        moves = MoveRegistry(self.context)
        self._status_publisher = StatusPublisher(self.context, model.refused_pods, moves.replicas.detacher)
        self._replicas = moves.replicas
        self._recent_moves = RecentMovesRecorder(self.context, moves.owners)
        self._provisioner = Provisioner(self.context, model, moves)
        self.disruption = DisruptionController(self.context, model, moves)
        self._overlays = OverlayController(self.context, model)

    async def run(self, warm_listings: WarmListings | None = None) -> None:
        """Runs until it is cancelled. Nothing is tidied up then, so cancelling is the same as a kill."""
        ctx, warm_listings = self.context, warm_listings or {}
        TransitionRecorder(ctx)
        report_bad_choices(ctx)
        async with asyncio.TaskGroup() as tasks:
            for kind in self.store.kinds:
                tasks.create_task(keep_current(self._api, self.store, kind, ctx.log, warm_listings.pop(kind, None)))
            tasks.create_task(ctx.provider.run())
            tasks.create_task(ctx.events.run())
            tasks.create_task(NodePoolController(ctx).run())
            tasks.create_task(self._status_publisher.run())
            tasks.create_task(self._recent_moves.run())
            tasks.create_task(DowntimeMeter(ctx, self._replicas).run())
            tasks.create_task(PauseReporter(ctx).run())
            tasks.create_task(NodeClaimController(ctx, self._replicas).run())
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


def assemble(
    api: KubeApi,
    provider: Provider | ProviderChoice,
    clock: Clock,
    random: Random,
    settings: Settings,
    log: FilteringBoundLogger,
    metrics: Metrics,
    offload: PlannerExecutor,
) -> Context:
    store = Store(provider.class_kind, settings.policy.gated_kinds)
    base = BaseContext(
        api=WriteThroughApi(api, store),
        store=store,
        clock=clock,
        random=random,
        settings=settings,
        events=EventWriter(api, clock, random, log),
        metrics=metrics,
        launch_failures=LaunchFailures(clock),
        log=log,
        offload=offload,
        on_refresh=[],
    )
    if isinstance(provider, ProviderChoice):
        host = Host(
            flags=provider.flags,
            class_kind=provider.class_kind,
            api=base.api,
            store=store,
            clock=clock,
            random=random,
            log=log,
            metrics=metrics,
            events=base.events,
            controllers=ProviderControllers(base, provider.class_kind),
            kubernetes_version=provider.kubernetes_version,
        )
        provider = provider.factory.build(host)
    return Context(**vars(base), provider=TimedProvider(provider, metrics))


class ProviderControllers:
    """The `Controllers` that a provider is handed."""

    def __init__(self, base: BaseContext, class_kind: Kind[NodeClass]) -> None:
        self._base, self._class_kind = base, class_kind

    async def interrupt(self, claim: NodeClaim, reason: str, why: str, *, force: bool = False) -> None:
        if not self._class_kind.is_named_by(claim.class_ref):
            return
        await note_interruption(self._base, claim)
        if force:
            await end_grace(self._base, claim)
        await remove_claim(self._base, claim, reason, why)

    def unavailable(self, offerings: Iterable[OfferingKey]) -> None:
        self._base.launch_failures.refused(offerings)

    def refreshed(self) -> None:
        for listener in self._base.on_refresh:
            listener()

    def queue(self, name: str, reconcile: Reconcile, workers: int = 16) -> WorkQueue:
        return WorkQueue(self._base, name, reconcile, workers)


class ProviderTimeout(ProviderError):
    """A call to the provider that got no answer, and so may or may not have taken effect."""


class TimedProvider:
    """A wrapper that measures a provider's calls, and gives up on those that hang."""

    def __init__(self, provider: Provider, metrics: Metrics) -> None:
        self._provider, self.name, self.class_kind = provider, provider.name, provider.class_kind
        labels = ["controller", "method", "provider"]
        self._durations = metrics.histogram(
            "karpenter_cloudprovider_duration_seconds", "How long calls to the provider took.", labels
        )
        self._errors = metrics.counter(
            "karpenter_cloudprovider_errors_total", "Calls to the provider that failed.", [*labels, "error"]
        )

    async def run(self) -> None:
        await self._provider.run()

    def instance_types(self, node_class: NodeClass) -> Sequence[InstanceType]:
        return self._provider.instance_types(node_class)

    def drift(self, claim: NodeClaim, node_class: NodeClass) -> Reason | None:
        return self._provider.drift(claim, node_class)

    async def launch(self, claim: NodeClaim, node_class: NodeClass, avoid: Set[OfferingKey]) -> Instance:
        return await self._measured("nodeclaim.lifecycle", "Create", self._provider.launch(claim, node_class, avoid))

    async def terminate(self, provider_id: str) -> bool:
        return await self._measured("node.termination", "Delete", self._provider.terminate(provider_id))

    async def instances(self) -> Sequence[Instance]:
        return await self._measured("nodeclaim.garbagecollection", "List", self._provider.instances(), LIST_SECONDS)

    async def _measured(
        self, controller: str, method: str, call: Awaitable[Answer], seconds: int = CALL_SECONDS
    ) -> Answer:
        loop = asyncio.get_running_loop()
        started = loop.time()
        try:
            try:
                async with asyncio.timeout(seconds):
                    return await call
            except TimeoutError:
                raise ProviderTimeout(f"the provider did not answer within {seconds}s") from None
        except Throttled:
            raise
        except ProviderError as error:
            self._errors.labels(controller, method, self.name, type(error).__name__).inc()
            raise
        finally:
            self._durations.labels(controller, method, self.name).observe(loop.time() - started)
