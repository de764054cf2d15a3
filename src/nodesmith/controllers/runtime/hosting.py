"""Puts together the controllers' context with its provider, and carries what the provider reports to them."""

from collections.abc import Iterable
from random import Random

from structlog.typing import FilteringBoundLogger

from nodesmith.api.karpenter import NodeClaim
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.nodeclaim.removal import end_grace, remove_claim
from nodesmith.controllers.provisioning.launch_failures import LaunchFailures
from nodesmith.controllers.runtime.context import BaseContext, Context, Offload, Settings
from nodesmith.controllers.runtime.events import EventWriter
from nodesmith.controllers.runtime.provider_calls import TimedProvider
from nodesmith.controllers.runtime.queue import Reconcile, WorkQueue
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import KubeApi
from nodesmith.kube.store import Store
from nodesmith.kube.write_through import WriteThroughApi
from nodesmith.providers.host import Host
from nodesmith.providers.loading import ProviderChoice
from nodesmith.providers.port import Provider


def assemble(
    api: KubeApi,
    provider: Provider | ProviderChoice,
    clock: Clock,
    random: Random,
    settings: Settings,
    log: FilteringBoundLogger,
    metrics: Metrics,
    offload: Offload,
) -> Context:
    store = Store(provider.class_kind, settings.policy.gated_kinds)
    around = BaseContext(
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
        provider = provider.factory.build(_host(around, provider))
    return Context(**vars(around), provider=TimedProvider(provider, around.metrics))


def _host(around: BaseContext, choice: ProviderChoice) -> Host:
    return Host(
        flags=choice.flags,
        class_kind=choice.class_kind,
        api=around.api,
        store=around.store,
        clock=around.clock,
        random=around.random,
        log=around.log,
        metrics=around.metrics,
        events=around.events,
        controllers=_Controllers(around, choice),
        kubernetes_version=choice.kubernetes_version,
    )


class _Controllers:
    def __init__(self, around: BaseContext, choice: ProviderChoice) -> None:
        self._around, self._class_kind = around, choice.class_kind

    async def interrupt(self, claim: NodeClaim, reason: str, why: str, *, force: bool = False) -> None:
        if not self._class_kind.is_named_by(claim.class_ref):
            return
        if force:
            await end_grace(self._around, claim)
        await remove_claim(self._around, claim, reason, why)

    def unavailable(self, offerings: Iterable[OfferingKey]) -> None:
        self._around.launch_failures.refused(offerings)

    def refreshed(self) -> None:
        for listener in self._around.on_refresh:
            listener()

    def queue(self, name: str, reconcile: Reconcile, workers: int = 16) -> WorkQueue:
        return WorkQueue(self._around, name, reconcile, workers)
