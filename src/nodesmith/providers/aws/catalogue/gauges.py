"""The catalogue as metrics. A region has some 30,000 series, so the event loop gets turns while they are set."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

from prometheus_client import Gauge

from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.providers.aws.catalogue.allocatable import MIB
from nodesmith.providers.aws.catalogue.hardware import InstanceHardware
from nodesmith.providers.host import Instruments

Item = TypeVar("Item")

AT_A_TIME = 200


async def _paced(items: Iterable[Item]) -> AsyncIterator[Item]:
    for number, item in enumerate(items, 1):
        yield item
        if number % AT_A_TIME == 0:
            await asyncio.sleep(0)


class _Series:
    """A gauge that is given all its values at once, and touches only those that changed."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._values: dict[tuple[str, ...], float] = {}

    async def show(self, values: dict[tuple[str, ...], float]) -> None:
        async for key in _paced(self._values.keys() - values.keys()):
            self._gauge.remove(*key)
        async for key, value in _paced(values.items()):
            if self._values.get(key) != value:
                self._gauge.labels(*key).set(value)
        self._values = values


class CatalogueGauges:
    """The gauges of each instance type's size, and each offering's price and availability."""

    def __init__(self, metrics: Instruments) -> None:
        def series(name: str, meaning: str, *labels: str) -> _Series:
            return _Series(metrics.gauge(name, meaning, ["instance_type", *labels]))

        where = OfferingKey._fields[1:]
        self._cores = series("karpenter_cloudprovider_instance_type_cpu_cores", "A type's vCPUs.")
        self._memory = series("karpenter_cloudprovider_instance_type_memory_bytes", "A type's nominal memory.")
        self._available = series(
            "karpenter_cloudprovider_instance_type_offering_available", "Whether some class can launch it.", *where
        )
        self._prices = series(
            "karpenter_cloudprovider_instance_type_offering_price_estimate", "An hour's price.", *where
        )

    async def show(self, hardware: Iterable[InstanceHardware], types: Iterable[InstanceType]) -> None:
        sizes = {(one.name,): one for one in hardware}
        await self._cores.show({name: one.vcpus for name, one in sizes.items()})
        await self._memory.show({name: one.mib * MIB for name, one in sizes.items()})
        available: dict[tuple[str, ...], float] = {}
        prices: dict[tuple[str, ...], float] = {}
        async for type_ in _paced(types):
            for offering in type_.offerings:
                key = type_.key(offering)
                available[key] = max(available.get(key, 0), offering.available)
                prices.setdefault(key, offering.price)
        await self._available.show(available)
        await self._prices.show(prices)
