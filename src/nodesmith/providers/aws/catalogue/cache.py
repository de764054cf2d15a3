"""Each class's catalogue, built again only when something that it depends on has changed, and shown as metrics."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from prometheus_client import Gauge

from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.core.pods import PodSpec
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL, POD, POD_TEMPLATE
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.providers.aws.catalogue import offerings
from nodesmith.providers.aws.catalogue.allocatable import MIB, NodeOverheads
from nodesmith.providers.aws.catalogue.hardware import InstanceHardware
from nodesmith.providers.aws.classes.discovered import DiscoveredResources
from nodesmith.providers.aws.launch.free_counts import FreeCounts
from nodesmith.providers.host import Host, Instruments

Item = TypeVar("Item")

AT_A_TIME = 200  # a region has some 30,000 series, so the event loop gets turns while they are set
REST_SECONDS = 0.01


@dataclass(frozen=True)
class ClassCatalogue:
    """One EC2NodeClass's instance types, with the inputs that they were built from."""

    types: Sequence[InstanceType] = ()
    built_from: object = None

    @cached_property
    def by_name(self) -> dict[str, InstanceType]:
        return {type_.name: type_ for type_ in self.types}


EMPTY = ClassCatalogue()


class CatalogueCache:
    """The cached catalogue of each EC2NodeClass."""

    def __init__(self, host: Host, discovered_for: Callable[[Ec2NodeClass], DiscoveredResources | None]) -> None:
        self._host, self._discovered_for = host, discovered_for
        self._overheads = NodeOverheads(host.flags.vm_memory_overhead_percent, host.flags.reserved_enis)
        self.reservation_slots = FreeCounts()
        """The free slots of each capacity reservation."""
        self._regional: offerings.RegionCatalogue | None = None
        self._shifted: Set[str] = frozenset()
        self._catalogues: dict[str, ClassCatalogue] = {}
        self._tenancy_selected = False
        host.store.subscribe(POD, lambda _, pod: self._note(pod.spec if pod else None))
        if POD_TEMPLATE in host.store.kinds:  # a buffer's
            host.store.subscribe(POD_TEMPLATE, lambda _, stored: self._note(stored.template.spec if stored else None))

    def of(self, node_class: Ec2NodeClass) -> ClassCatalogue:
        catalogue = self._made_from(node_class, self._regional, self._shifted) if self._regional else EMPTY
        self._catalogues[node_class.name] = catalogue
        return catalogue

    async def renew(
        self, classes: Sequence[Ec2NodeClass], regional: offerings.RegionCatalogue, shifted: Set[str]
    ) -> list[ClassCatalogue]:
        """Rebuilds all catalogues. The old serve until then, since a planner asks for them all in one go."""
        fresh = {}
        for node_class in classes:
            fresh[node_class.name] = self._made_from(node_class, regional, shifted)
            await asyncio.sleep(REST_SECONDS)
        self._regional, self._shifted, self._catalogues = regional, shifted, fresh
        return list(fresh.values())

    def _note(self, spec: PodSpec | None) -> None:
        """Notes a pod that selects a tenancy. Dedicated offerings double a catalogue, so they wait for one."""
        if spec and not self._tenancy_selected and offerings.selects_tenancy(spec):
            self._tenancy_selected = True

    def _made_from(
        self, node_class: Ec2NodeClass, regional: offerings.RegionCatalogue, shifted: Set[str]
    ) -> ClassCatalogue:
        spec, discovered = node_class.spec, self._discovered_for(node_class)
        if discovered is None and (spec.placement_group_selector or spec.capacity_reservation_selector_terms):
            return EMPTY
        inputs = self._inputs(node_class, discovered or DiscoveredResources(), shifted)
        status, known = node_class.status, self._catalogues.get(node_class.name, EMPTY)
        built_from = regional, spec, status.amis, status.capacity_reservations, inputs
        if built_from == known.built_from:
            return known
        try:
            return ClassCatalogue(offerings.types_for(node_class, regional, inputs), built_from)
        except ValueError as error:
            self._host.log.error("cannot size a nodeclass's nodes", nodeclass=node_class.name, error=str(error))
            return ClassCatalogue((), built_from)

    def _inputs(
        self, node_class: Ec2NodeClass, discovered: DiscoveredResources, shifted: Set[str]
    ) -> offerings.CatalogueInputs:
        host, name = self._host, node_class.name
        self.reservation_slots.read(name, discovered.free_slots)
        pools = (pool for pool in host.store.all(NODE_POOL) if pool.class_ref.name == name)
        free = {found: self.reservation_slots.free(found.id) for found in node_class.status.capacity_reservations}
        return offerings.CatalogueInputs(
            zones=offerings.subnet_zones(node_class),
            shifted=shifted,
            open_reservations={id_ for id_ in discovered.free_slots if self.reservation_slots.left(id_) > 0},
            reservation_sizes=offerings.reservation_sizes(free, host.store.all(NODE_CLAIM)),
            placement_group=discovered.placement_group,
            dedicated=self._tenancy_selected
            or any(host.class_kind.is_named_by(pool.class_ref) and offerings.asks_for_tenancy(pool) for pool in pools),
            overheads=self._overheads,
            public_subnets=discovered.public_subnets,
        )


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
