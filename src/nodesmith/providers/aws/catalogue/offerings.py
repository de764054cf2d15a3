"""Builds an EC2NodeClass's catalogue from its region's, with the disks and address that EC2 bills beside each node."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.drift_hash import class_hash
from nodesmith.api.aws.ec2 import Ebs, Ec2NodeClass, Ec2NodeClassSpec, Reservation
from nodesmith.api.core.pods import PodSpec
from nodesmith.api.core.quantity import Resources, parse_quantity
from nodesmith.api.core.selectors import satisfied
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.cluster.catalogue import InstanceSurcharges, InstanceType, Offering, OfferingKey
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.allocatable import MIB, NodeOverheads, ResourceCalculator
from nodesmith.providers.aws.catalogue.bundled import PRICED_REGION, list_prices, price_ratio
from nodesmith.providers.aws.catalogue.hardware import InstanceHardware
from nodesmith.providers.aws.classes.discovered import PlacementGroup
from nodesmith.providers.aws.classes.images import image_for

_RESERVED_SHARE = 1e-7  # a reservation is paid for already, yet the smaller of two should still win
_DEDICATED_MARKUP = 1.1  # an estimate, which keeps dedicated instances for those who ask for them
_USUAL_VCPU_PRICE, _USUAL_GIB_PRICE = 0.03, 0.004

HOURS_A_MONTH = 730
PUBLIC_ADDRESS = 0.005  # dollars an hour, in every region

# Dollars a month in us-east-1.
_A_GIB = {"gp3": 0.08, "gp2": 0.10, "io1": 0.125, "io2": 0.125, "st1": 0.045, "sc1": 0.015, "standard": 0.05}
_AN_IOPS = {  # each from one number of IOPS to another
    "gp3": ((3000, math.inf, 0.005),),
    "io1": ((0, math.inf, 0.065),),
    "io2": ((0, 32_000, 0.065), (32_000, 64_000, 0.0455), (64_000, math.inf, 0.03185)),
}
_GP3_FREE_MIBPS, _A_MIBPS = 125, 0.04
_IMAGES_OWN = Ebs(volume_size="20Gi", volume_type="gp3")  # a guess: only the image knows


@dataclass(frozen=True)
class RegionCatalogue:
    """The instance types that a region sells, with their zones and prices."""

    hardware: Sequence[InstanceHardware]
    zones: Mapping[str, Sequence[str]]  # where each type is sold
    on_demand: Mapping[str, float]
    spot: Mapping[tuple[str, str], float] | None = None
    """By type and zone. If None, spot is taken to cost `spot_share` of on-demand."""
    spot_share: float = 1

    @cached_property
    def price_level(self) -> float:
        """The ratio of its prices to us-east-1's. Disks are taken to differ by as much as instances do."""
        return price_ratio(self.on_demand, list_prices())


@dataclass(frozen=True)
class CatalogueInputs:
    """What a class's catalogue depends on besides its spec: zones, reservations and its placement group."""

    zones: Mapping[str, str]
    """The zones of its subnets, with their IDs if known."""
    shifted: Set[str] = frozenset()  # IDs of zones that are to be kept out of
    open_reservations: Set[str] = frozenset()
    reservation_sizes: Mapping[OfferingKey, int] = field(default_factory=dict)
    placement_group: PlacementGroup | None = None
    dedicated: bool = False
    overheads: NodeOverheads = field(default_factory=NodeOverheads)
    public_subnets: Set[str] = frozenset()
    """IDs of those that give instances a public address, unless the class says otherwise."""
    unknown_labels: frozenset[str] = frozenset()
    """The provider's labels that only a look at the account would give."""


def asks_for_tenancy(pool: NodePool) -> bool:
    template = pool.spec.template
    return labels.TENANCY in (*(template.metadata.labels or ()), *(r.key for r in template.spec.requirements))


def selects_tenancy(spec: PodSpec) -> bool:
    required = spec.affinity.node_affinity.required
    terms = required.node_selector_terms if required else ()
    return labels.TENANCY in spec.node_selector or any(
        r.key == labels.TENANCY for t in terms for r in t.match_expressions
    )


def subnet_zones(node_class: Ec2NodeClass) -> dict[str, str]:
    return dict(sorted((subnet.zone, subnet.zone_id) for subnet in node_class.status.subnets))


def region_of(zone: str) -> str:
    return found[0] if (found := re.match(r"[a-z]+(-[a-z]+)+-[0-9]+", zone)) else ""


def zone_labels(zone: str, zone_id: str = "") -> dict[str, str]:
    known = {keys.EBS_ZONE: zone, keys.REGION: region_of(zone) or PRICED_REGION}
    return known | ({labels.ZONE_ID: zone_id} if zone_id else {})


def reservation_sizes(free: Mapping[Reservation, int], claims: Iterable[NodeClaim]) -> dict[OfferingKey, int]:
    """Each reserved offering's size: its free slots, and those that the cluster's own instances fill."""
    sizes = Counter[OfferingKey]()
    for reservation, locations in free.items():
        key = OfferingKey(reservation.instance_type, reservation.availability_zone, keys.RESERVED)
        sizes[key] += max(locations, 0) if reservation.state == "active" else 0
    sizes.update(key for claim in (claims if free else ()) if (key := OfferingKey.of(claim.metadata.labels)) in sizes)
    return dict(sizes)


def reservation_labels(reservation: Reservation) -> dict[str, str]:
    return {
        ec2.RESERVATION_ID: reservation.id,
        labels.RESERVATION_TYPE: reservation.reservation_type,
        labels.RESERVATION_INTERRUPTIBLE: str(reservation.interruptible).lower(),
    }


def types_for(node_class: Ec2NodeClass, regional: RegionCatalogue, inputs: CatalogueInputs) -> tuple[InstanceType, ...]:
    """A class's catalogue. What it cannot launch is listed as unavailable, since such nodes may be running.

    Raises ValueError if the class has an unreadable amount.
    """
    spec, calculator = node_class.spec, ResourceCalculator(node_class.spec, inputs.overheads)
    build = labels.WINDOWS_BUILDS.get(spec.family)
    shared = {keys.OS: "windows", keys.WINDOWS_BUILD: build} if build else {keys.OS: "linux"}
    shared |= {ec2.PLACEMENT_GROUP_ID: inputs.placement_group.id} if inputs.placement_group else {}
    builder, own_labels = _OfferingBuilder(regional, inputs, node_class), labels.OPTIONAL - inputs.unknown_labels
    settings = class_hash(spec, "")
    types = []
    for hardware in regional.hardware:
        if build and hardware.arch != "amd64":
            continue
        facts = hardware.labels() | shared
        usable = _suits(hardware, spec, inputs.placement_group) and _has_image(node_class, facts)
        capacity = calculator.capacity(hardware) | calculator.network_resources(hardware)
        revision = f"{settings} {image.id if (image := image_for(node_class, facts)) else ''}"
        offerings = builder.offerings(hardware, usable)
        types.append(instance_type(hardware, calculator, facts, capacity, offerings, own_labels, revision))
    return tuple(type_ for type_ in types if type_.offerings)


def instance_type(
    hardware: InstanceHardware,
    calculator: ResourceCalculator,
    facts: Mapping[str, str],
    capacity: Resources,
    offerings: Iterable[Offering],
    own_labels: frozenset[str],
    revision: str = "",
) -> InstanceType:
    return InstanceType(
        hardware.name,
        facts,
        capacity,
        calculator.allocatable(hardware, capacity),
        tuple(offerings),
        attach_limits=calculator.attach_limits(hardware),
        generation=int(facts.get(labels.PREFIX + "generation", 0)),
        specialised="metal" in hardware.name or bool(hardware.gpu or hardware.accelerator),
        own_labels=own_labels,
        nominal_memory=hardware.mib * MIB,
        revision=revision,
    )


def _has_image(node_class: Ec2NodeClass, facts: Mapping[str, str]) -> bool:
    if amis := node_class.status.amis:
        return any(satisfied(ami.requirements, facts) for ami in amis)
    return node_class.spec.family not in ec2.WINDOWS or not {ec2.GPU_COUNT, ec2.ACCELERATOR_COUNT} & facts.keys()


def _suits(hardware: InstanceHardware, spec: Ec2NodeClassSpec, placement_group: PlacementGroup | None) -> bool:
    nests = spec.cpu_options is not None and spec.cpu_options.nested_virtualization == "enabled"
    return not (
        (spec.family == ec2.AL2023 and hardware.name.startswith("a1."))
        or (nests and not hardware.nests)
        or (spec.connection_tracking is not None and hardware.hypervisor != "nitro")
        or (placement_group is not None and placement_group.strategy not in hardware.placement_strategies)
        or not _takes_interfaces(hardware, spec)
    )


def _takes_interfaces(hardware: InstanceHardware, spec: Ec2NodeClassSpec) -> bool:
    wanted, cards = spec.network_interfaces or (), hardware.cards
    return (
        (hardware.ena or not wanted)
        and all(i.network_card_index < len(cards) and i.device_index < cards[i.network_card_index] for i in wanted)
        and sum(nic.interface_type == ec2.EFA_ONLY for nic in wanted) <= hardware.efa_interfaces
        and (spec.ip_prefix_count or 0) < hardware.addresses_each
    )


class _Location(NamedTuple):
    """A zone, or a tenancy or partition within one. All types share it."""

    labels: dict[str, str]
    scopes: tuple[str, ...]
    extras: InstanceSurcharges
    markup: float


class _OfferingBuilder:
    def __init__(self, regional: RegionCatalogue, inputs: CatalogueInputs, node_class: Ec2NodeClass) -> None:
        self._regional, self._inputs, self._class = regional, inputs, node_class
        # An instance runs on in a zone that has stopped selling its type, and must not drift for that.
        selling = (zone for zones in regional.zones.values() for zone in zones)
        self._zones = list(dict.fromkeys((*selling, *inputs.zones)))
        self._locations_in = cache(self._locations)

    def offerings(self, hardware: InstanceHardware, usable: bool) -> Iterator[Offering]:
        regional, name = self._regional, hardware.name
        listed, sold_in = regional.on_demand.get(name), regional.zones.get(name, ())
        # Nothing is bought at a guessed price, but a node that is running must not look free.
        price = listed or hardware.vcpus * _USUAL_VCPU_PRICE + hardware.mib / 1024 * _USUAL_GIB_PRICE
        for capacity_type, zone in product(hardware.capacity_types, self._zones):
            spot = capacity_type == keys.SPOT
            guessed = spot and regional.spot is None and regional.spot_share == 1
            known_price = self._spot_price(name, zone) if spot else listed
            sold, shifted = usable and zone in sold_in and self._has_subnet_in(zone), self._is_shifted(zone)
            # EC2 gives a spot price wherever it sells it.
            unpriced = sold and not known_price and (not spot or regional.spot is None)
            for facts, scopes, extras, markup in self._locations_in(zone, self._inputs.dedicated):
                usd, available = round((known_price or price) * markup, 6), sold and bool(known_price)
                yield Offering(
                    zone, capacity_type, usd, available, facts, guessed, shifted, None, None, extras, unpriced, scopes
                )
        for reservation in self._class.status.capacity_reservations:
            if reservation.instance_type == name:
                yield from self._reserved(reservation, price * _RESERVED_SHARE, usable)

    def _reserved(self, reservation: Reservation, price: float, usable: bool) -> Iterator[Offering]:
        zone = reservation.availability_zone
        has_room = reservation.state == "active" and reservation.id in self._inputs.open_reservations
        size = self._inputs.reservation_sizes.get(OfferingKey(reservation.instance_type, zone, keys.RESERVED))
        available, shifted = usable and has_room and self._has_subnet_in(zone), self._is_shifted(zone)
        for shared, scopes, extras, _ in self._locations_in(zone, False):
            facts = shared | reservation_labels(reservation)
            offering = Offering(zone, keys.RESERVED, price, available, facts, extras=extras, scopes=scopes)
            yield replace(offering, shifted=shifted, reservation_size=size)

    def _spot_price(self, name: str, zone: str) -> float | None:
        if self._regional.spot is None:
            return self._regional.on_demand.get(name, 0) * self._regional.spot_share
        return self._regional.spot.get((name, zone))

    def _has_subnet_in(self, zone: str) -> bool:
        return zone in self._inputs.zones and not self._is_shifted(zone)

    def _is_shifted(self, zone: str) -> bool:
        return self._inputs.zones.get(zone) in self._inputs.shifted

    def _locations(self, zone: str, with_dedicated: bool) -> list[_Location]:
        """A zone's locations. The first scope is the class's subnets, and any second is the hosts."""
        spec, group = self._class.spec, self._inputs.placement_group
        public = any(s.zone == zone and s.id in self._inputs.public_subnets for s in self._class.status.subnets)
        extras = InstanceSurcharges(round(disk_cost(spec) * self._regional.price_level, 6), address_cost(spec, public))
        tenancies = ("", labels.DEDICATED) if with_dedicated else ("",)
        partitions = group.partition_count if group and group.strategy == "partition" else 0
        locations = []
        for tenancy, partition in product(tenancies, range(1, partitions + 1) or (0,)):
            facts = zone_labels(zone, self._inputs.zones.get(zone, ""))
            facts |= {labels.TENANCY: tenancy} if tenancy else {}
            facts |= {labels.PARTITION: str(partition)} if partition else {}
            parts = (tenancy, group and group.id, partition and f"partition {partition}")
            hosts = ", ".join(str(part) for part in parts if part)
            scopes = (f"the subnets of {self._class.name}", *([hosts] if hosts else ()))
            locations.append(_Location(facts, scopes, extras, _DEDICATED_MARKUP if tenancy else 1.0))
        return locations


def disk_cost(spec: Ec2NodeClassSpec) -> float:
    """The disks' hourly cost in us-east-1. A mapping replaces the image's own disk on that device alone."""
    images = {disk.device_name: disk.ebs or _IMAGES_OWN for disk in Ec2NodeClassSpec(ami_family=spec.family).disks}
    mapped = [(disk.ebs or Ebs(), images.pop(disk.device_name, _IMAGES_OWN)) for disk in spec.disks]
    disks = [*mapped, *((own, own) for own in images.values())] or [(_IMAGES_OWN, _IMAGES_OWN)]
    return sum(_a_month(*pair) for pair in disks) / HOURS_A_MONTH


def address_cost(spec: Ec2NodeClassSpec, subnet_gives_one: bool) -> float:
    wanted = subnet_gives_one if spec.associate_public_ip_address is None else spec.associate_public_ip_address
    # EC2 gives none to an instance that starts with several interfaces that have addresses.
    several = sum(nic.interface_type != ec2.EFA_ONLY for nic in spec.network_interfaces or ()) > 1
    return PUBLIC_ADDRESS if wanted and not several else 0.0


def _a_month(ebs: Ebs, default: Ebs) -> float:
    volume_type = ebs.volume_type or default.volume_type or ""
    try:
        gib = math.ceil(parse_quantity(ebs.volume_size or default.volume_size or "0") / 2**30)
    except ValueError as error:
        raise ValueError(f"spec.blockDeviceMappings: {error}") from error
    iops = sum(rate * max(0, min(ebs.iops or 0, end) - first) for first, end, rate in _AN_IOPS.get(volume_type, ()))
    throughput = _A_MIBPS * max(0, (ebs.throughput or 0) - _GP3_FREE_MIBPS) if volume_type == "gp3" else 0
    return gib * _A_GIB.get(volume_type, _A_GIB["gp3"]) + iops + throughput
