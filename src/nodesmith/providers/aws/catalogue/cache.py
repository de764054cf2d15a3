"""Each class's catalogue, built again only when something that it depends on has changed."""

import asyncio
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.core.pods import PodSpec
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL, POD, POD_TEMPLATE
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.providers.aws.catalogue.allocatable import NodeOverheads
from nodesmith.providers.aws.catalogue.offerings import (
    CatalogueInputs,
    RegionCatalogue,
    asks_for_tenancy,
    reservation_sizes,
    selects_tenancy,
    subnet_zones,
    types_for,
)
from nodesmith.providers.aws.classes.discovered import DiscoveredResources
from nodesmith.providers.aws.launch.free_counts import FreeCounts
from nodesmith.providers.host import Host


@dataclass(frozen=True)
class ClassCatalogue:
    """One EC2NodeClass's instance types, with the inputs that they were built from."""

    types: Sequence[InstanceType] = ()
    built_from: object = None

    @cached_property
    def by_name(self) -> dict[str, InstanceType]:
        return {type_.name: type_ for type_ in self.types}


EMPTY = ClassCatalogue()
REST_SECONDS = 0.01


class CatalogueCache:
    """The cached catalogue of each EC2NodeClass."""

    def __init__(self, host: Host, discovered_for: Callable[[Ec2NodeClass], DiscoveredResources | None]) -> None:
        self._host, self._discovered_for = host, discovered_for
        self._overheads = NodeOverheads(host.flags.vm_memory_overhead_percent, host.flags.reserved_enis)
        self.reservation_slots = FreeCounts()
        """The free slots of each capacity reservation."""
        self._regional: RegionCatalogue | None = None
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
        self, classes: Sequence[Ec2NodeClass], regional: RegionCatalogue, shifted: Set[str]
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
        if spec and not self._tenancy_selected and selects_tenancy(spec):
            self._tenancy_selected = True

    def _made_from(self, node_class: Ec2NodeClass, regional: RegionCatalogue, shifted: Set[str]) -> ClassCatalogue:
        spec, discovered = node_class.spec, self._discovered_for(node_class)
        if discovered is None and (spec.placement_group_selector or spec.capacity_reservation_selector_terms):
            return EMPTY
        inputs = self._inputs(node_class, discovered or DiscoveredResources(), shifted)
        status, known = node_class.status, self._catalogues.get(node_class.name, EMPTY)
        built_from = regional, spec, status.amis, status.capacity_reservations, inputs
        if built_from == known.built_from:
            return known
        try:
            return ClassCatalogue(types_for(node_class, regional, inputs), built_from)
        except ValueError as error:
            self._host.log.error("cannot size a nodeclass's nodes", nodeclass=node_class.name, error=str(error))
            return ClassCatalogue((), built_from)

    def _inputs(self, node_class: Ec2NodeClass, discovered: DiscoveredResources, shifted: Set[str]) -> CatalogueInputs:
        host, name = self._host, node_class.name
        self.reservation_slots.read(name, discovered.free_slots)
        pools = (pool for pool in host.store.all(NODE_POOL) if pool.class_ref.name == name)
        free = {found: self.reservation_slots.free(found.id) for found in node_class.status.capacity_reservations}
        return CatalogueInputs(
            zones=subnet_zones(node_class),
            shifted=shifted,
            open_reservations={id_ for id_ in discovered.free_slots if self.reservation_slots.left(id_) > 0},
            reservation_sizes=reservation_sizes(free, host.store.all(NODE_CLAIM)),
            placement_group=discovered.placement_group,
            dedicated=self._tenancy_selected
            or any(host.class_kind.is_named_by(pool.class_ref) and asks_for_tenancy(pool) for pool in pools),
            overheads=self._overheads,
            public_subnets=discovered.public_subnets,
        )
