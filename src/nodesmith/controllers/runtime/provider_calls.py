"""A provider whose calls are measured, and given up when they hang."""

import asyncio
from collections.abc import Awaitable, Sequence, Set
from typing import TypeVar

from nodesmith.api.karpenter import NodeClaim, NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.providers.port import Instance, Provider, ProviderError, Throttled

Answer = TypeVar("Answer")

CALL_SECONDS = 60
LIST_SECONDS = 180  # thousands of instances take dozens of pages


class ProviderTimeout(ProviderError):
    """No answer came, so the call may or may not have taken effect."""


class TimedProvider:
    def __init__(self, provider: Provider, metrics: Metrics) -> None:
        self._provider = provider
        labels = ["controller", "method", "provider"]
        self._durations = metrics.histogram(
            "karpenter_cloudprovider_duration_seconds", "How long calls to the provider took.", labels
        )
        self._errors = metrics.counter(
            "karpenter_cloudprovider_errors_total", "Calls to the provider that failed.", [*labels, "error"]
        )

    @property
    def name(self) -> str:
        return self._provider.name

    @property
    def class_kind(self) -> Kind[NodeClass]:
        return self._provider.class_kind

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
            return await _bounded(call, seconds)
        except Throttled:
            raise
        except ProviderError as error:
            self._errors.labels(controller, method, self.name, type(error).__name__).inc()
            raise
        finally:
            self._durations.labels(controller, method, self.name).observe(loop.time() - started)


async def _bounded(call: Awaitable[Answer], seconds: int) -> Answer:
    try:
        async with asyncio.timeout(seconds):
            return await call
    except TimeoutError:
        raise ProviderTimeout(f"the provider did not answer within {seconds}s") from None
