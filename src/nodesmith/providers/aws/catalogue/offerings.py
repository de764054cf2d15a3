"""A class's catalogue, from what a region supplies."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.drift_hash import class_hash
from nodesmith.api.aws.ec2 import Ec2NodeClass, Ec2NodeClassSpec, Reservation
from nodesmith.api.core.pods import PodSpec
from nodesmith.api.core.quantity import Resources
from nodesmith.api.core.selectors import satisfied
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.cluster.catalogue import Extras, InstanceType, Offering, OfferingKey
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.allocatable import MIB, Overheads, Sizer
from nodesmith.providers.aws.catalogue.bundled import PRICED_REGION, list_prices, price_ratio
from nodesmith.providers.aws.catalogue.extras import address_cost, disk_cost
from nodesmith.providers.aws.catalogue.hardware import Hardware
from nodesmith.providers.aws.classes.images import image_for

_RESERVED_SHARE = 1e-7  # a reservation is paid for already, yet the smaller of two should still win
_DEDICATED_MARKUP = 1.1  # an estimate, which keeps dedicated instances for those who ask for them
_USUAL_VCPU_PRICE, _USUAL_GIB_PRICE = 0.03, 0.004


@dataclass(frozen=True)
class RegionOffers:
    hardware: Sequence[Hardware]
    zones: Mapping[str, Sequence[str]]
    """Where each type is sold."""
    on_demand: Mapping[str, float]
    spot: Mapping[tuple[str, str], float] | None = None
    """By type and zone. If None, spot is taken to cost `spot_share` of on-demand."""
    spot_share: float = 1

    @cached_property
    def price_level(self) -> float:
        """How its prices compare with us-east-1's. Disks are taken to be dearer by as much as instances are."""
        return price_ratio(self.on_demand, list_prices())


class Placement(NamedTuple):
    """A placement group."""

    id: str
    strategy: str
    partitions: int = 0


@dataclass(frozen=True)
class ClassAccess:
    """What a class can buy, beyond what its spec says."""

    zones: Mapping[str, str]
    """The zones of its subnets, with their IDs if known."""
    shifted: Set[str] = frozenset()
    """IDs of zones that are to be kept out of."""
    open_reservations: Set[str] = frozenset()
    reservation_sizes: Mapping[OfferingKey, int] = field(default_factory=dict)
    placement: Placement | None = None
    dedicated: bool = False
    overheads: Overheads = field(default_factory=Overheads)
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
    """The places that are free, and those that the cluster's own instances have."""
    sizes = Counter[OfferingKey]()
    for reservation, places in free.items():
        key = OfferingKey(reservation.instance_type, reservation.availability_zone, keys.RESERVED)
        sizes[key] += max(places, 0) if reservation.state == "active" else 0
    sizes.update(key for claim in (claims if free else ()) if (key := OfferingKey.of(claim.metadata.labels)) in sizes)
    return dict(sizes)


def reservation_labels(reservation: Reservation) -> dict[str, str]:
    return {
        ec2.RESERVATION_ID: reservation.id,
        labels.RESERVATION_TYPE: reservation.reservation_type,
        labels.RESERVATION_INTERRUPTIBLE: str(reservation.interruptible).lower(),
    }


def types_for(node_class: Ec2NodeClass, supply: RegionOffers, reach: ClassAccess) -> tuple[InstanceType, ...]:
    """What the class cannot launch is listed as unavailable, because nodes of that kind may be running.

    Raises ValueError if the class has an unreadable amount.
    """
    spec, sizer = node_class.spec, Sizer(node_class.spec, reach.overheads)
    build = labels.WINDOWS_BUILDS.get(spec.family)
    shared = {keys.OS: "windows", keys.WINDOWS_BUILD: build} if build else {keys.OS: "linux"}
    shared |= {ec2.PLACEMENT_GROUP_ID: reach.placement.id} if reach.placement else {}
    shop, own_labels = _Shop(supply, reach, node_class), labels.OPTIONAL - reach.unknown_labels
    settings = class_hash(spec, "")
    types = []
    for hardware in supply.hardware:
        if build and hardware.arch != "amd64":
            continue
        facts = hardware.labels() | shared
        usable = _suits(hardware, spec, reach.placement) and _has_image(node_class, facts)
        capacity = sizer.capacity(hardware) | sizer.network_resources(hardware)
        revision = f"{settings} {image.id if (image := image_for(node_class, facts)) else ''}"
        types.append(
            instance_type(hardware, sizer, facts, capacity, shop.offerings(hardware, usable), own_labels, revision)
        )
    return tuple(type_ for type_ in types if type_.offerings)


def instance_type(
    hardware: Hardware,
    sizer: Sizer,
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
        sizer.allocatable(hardware, capacity),
        tuple(offerings),
        attach_limits=sizer.attach_limits(hardware),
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


def _suits(hardware: Hardware, spec: Ec2NodeClassSpec, placement: Placement | None) -> bool:
    nests = spec.cpu_options is not None and spec.cpu_options.nested_virtualization == "enabled"
    return not (
        (spec.family == ec2.AL2023 and hardware.name.startswith("a1."))
        or (nests and not hardware.nests)
        or (spec.connection_tracking is not None and hardware.hypervisor != "nitro")
        or (placement is not None and placement.strategy not in hardware.placements)
        or not _takes_interfaces(hardware, spec)
    )


def _takes_interfaces(hardware: Hardware, spec: Ec2NodeClassSpec) -> bool:
    wanted, cards = spec.network_interfaces or (), hardware.cards
    return (
        (hardware.ena or not wanted)
        and all(
            nic.network_card_index < len(cards) and nic.device_index < cards[nic.network_card_index] for nic in wanted
        )
        and sum(nic.interface_type == ec2.EFA_ONLY for nic in wanted) <= hardware.efa_interfaces
        and (spec.ip_prefix_count or 0) < hardware.addresses_each
    )


class _Place(NamedTuple):
    """One distinct place in a zone. All types share it."""

    labels: dict[str, str]
    scopes: tuple[str, ...]
    extras: Extras


class _Shop:
    def __init__(self, supply: RegionOffers, reach: ClassAccess, node_class: Ec2NodeClass) -> None:
        self._supply, self._reach, self._class = supply, reach, node_class
        # An instance runs on in a zone that has stopped selling its type, and must not drift for that.
        self._zones = list(dict.fromkeys((*(zone for zones in supply.zones.values() for zone in zones), *reach.zones)))
        self._places_in = cache(self._places)

    def offerings(self, hardware: Hardware, usable: bool) -> Iterator[Offering]:
        supply, name = self._supply, hardware.name
        listed, sold_in = supply.on_demand.get(name), supply.zones.get(name, ())
        # Nothing is bought at a guessed price, but a node that is running must not look free.
        price = listed or hardware.vcpus * _USUAL_VCPU_PRICE + hardware.mib / 1024 * _USUAL_GIB_PRICE
        tenancies = {False: 1.0} | ({True: _DEDICATED_MARKUP} if self._reach.dedicated else {})
        for market in hardware.markets:
            guessed = market == keys.SPOT and supply.spot is None and supply.spot_share == 1
            for zone in self._zones:
                quoted = self._spot_price(name, zone) if market == keys.SPOT else listed
                sold, shifted = usable and zone in sold_in and self._reaches(zone), self._is_shifted(zone)
                # EC2 quotes spot wherever it sells it.
                unpriced = sold and not quoted and (market != keys.SPOT or supply.spot is None)
                for dedicated, markup in tenancies.items():
                    for facts, scopes, extras in self._places_in(zone, dedicated):
                        usd, available = round((quoted or price) * markup, 6), sold and bool(quoted)
                        yield Offering(
                            zone, market, usd, available, facts, guessed, shifted, None, None, extras, unpriced, scopes
                        )
        for reservation in self._class.status.capacity_reservations:
            if reservation.instance_type == name:
                yield from self._reserved(reservation, price * _RESERVED_SHARE, usable)

    def _reserved(self, reservation: Reservation, price: float, usable: bool) -> Iterator[Offering]:
        zone = reservation.availability_zone
        has_room = reservation.state == "active" and reservation.id in self._reach.open_reservations
        size = self._reach.reservation_sizes.get(OfferingKey(reservation.instance_type, zone, keys.RESERVED))
        for place in self._places_in(zone, False):
            available = usable and has_room and self._reaches(zone)
            facts = place.labels | reservation_labels(reservation)
            yield Offering(
                zone,
                keys.RESERVED,
                price,
                available,
                facts,
                shifted=self._is_shifted(zone),
                reservation_size=size,
                extras=place.extras,
                scopes=place.scopes,
            )

    def _spot_price(self, name: str, zone: str) -> float | None:
        supply = self._supply
        return (
            supply.on_demand.get(name, 0) * supply.spot_share if supply.spot is None else supply.spot.get((name, zone))
        )

    def _reaches(self, zone: str) -> bool:
        return zone in self._reach.zones and not self._is_shifted(zone)

    def _is_shifted(self, zone: str) -> bool:
        return self._reach.zones.get(zone) in self._reach.shifted

    def _places(self, zone: str, dedicated: bool) -> list[_Place]:
        """The first scope is the class's subnets, and any second is where EC2 looks for the hardware."""
        spec, group = self._class.spec, self._reach.placement
        facts = zone_labels(zone, self._reach.zones.get(zone, ""))
        facts |= {labels.TENANCY: labels.DEDICATED} if dedicated else {}
        public = any(s.zone == zone and s.id in self._reach.public_subnets for s in self._class.status.subnets)
        extras = Extras(round(disk_cost(spec) * self._supply.price_level, 6), address_cost(spec, public))
        places = []
        for partition in range(1, group.partitions + 1) if group and group.partitions else (0,):
            parts = (dedicated and labels.DEDICATED, group and group.id, partition and f"partition {partition}")
            hosts = ", ".join(str(part) for part in parts if part)
            scopes = (f"the subnets of {self._class.name}", *([hosts] if hosts else ()))
            places.append(_Place(facts | ({labels.PARTITION: str(partition)} if partition else {}), scopes, extras))
        return places
