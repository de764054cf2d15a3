"""A class's catalogue, from what a region supplies."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from nodesmith.api import ec2, keys
from nodesmith.api.ec2 import Ec2NodeClass, Ec2NodeClassSpec, Reservation
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.selectors import satisfied
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.allocatable import Overheads, Sizer
from nodesmith.providers.aws.hardware import Hardware

PRICED_REGION = "us-east-1"
_RESERVED_SHARE = 1e-7  # a reservation is paid for already, yet the smaller of two should still win
_DEDICATED_MARKUP = 1.1  # an estimate, which keeps dedicated instances for those who ask for them
_USUAL_VCPU_PRICE, _USUAL_GIB_PRICE = 0.03, 0.004


@dataclass(frozen=True)
class Supply:
    hardware: Sequence[Hardware]
    zones: Mapping[str, Sequence[str]]
    """Where each type is sold."""
    on_demand: Mapping[str, float]
    spot: Mapping[tuple[str, str], float] | None = None
    """By type and zone. If None, spot is taken to cost `spot_share` of on-demand."""
    spot_share: float = 1


class Placement(NamedTuple):
    """A placement group."""

    id: str
    strategy: str
    partitions: int = 0


@dataclass(frozen=True)
class Reach:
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


def asks_for_tenancy(pool: NodePool) -> bool:
    template = pool.spec.template
    return labels.TENANCY in (*(template.metadata.labels or ()), *(r.key for r in template.spec.requirements))


def subnet_zones(node_class: Ec2NodeClass) -> dict[str, str]:
    return dict(sorted((subnet.zone, subnet.zone_id) for subnet in node_class.status.subnets))


def region_of(zone: str) -> str:
    return found[0] if (found := re.match(r"[a-z]+(-[a-z]+)+-[0-9]+", zone)) else ""


def zone_labels(zone: str, zone_id: str = "") -> dict[str, str]:
    known = {labels.EBS_ZONE: zone, keys.REGION: region_of(zone) or PRICED_REGION}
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


def types_for(node_class: Ec2NodeClass, supply: Supply, reach: Reach) -> tuple[InstanceType, ...]:
    """What the class cannot launch is listed as unavailable, because nodes of that kind may be running.

    Raises ValueError if the class has an unreadable amount.
    """
    spec, sizer = node_class.spec, Sizer(node_class.spec, reach.overheads)
    build = labels.WINDOWS_BUILDS.get(spec.family)
    shared = {keys.OS: "windows", keys.WINDOWS_BUILD: build} if build else {keys.OS: "linux"}
    shared |= {ec2.PLACEMENT_GROUP_ID: reach.placement.id} if reach.placement else {}
    shop = _Shop(supply, reach, node_class.status.capacity_reservations)
    types = []
    for hardware in supply.hardware:
        if build and hardware.arch != "amd64":
            continue
        facts = hardware.labels() | shared
        usable = _suits(hardware, spec, reach.placement) and _has_image(node_class, facts)
        capacity = sizer.capacity(hardware) | sizer.network_resources(hardware)
        offerings = tuple(shop.offerings(hardware, usable))
        allocatable, volumes = sizer.allocatable(hardware, capacity), sizer.attach_limits(hardware)
        types.append(InstanceType(hardware.name, facts, capacity, allocatable, offerings, attach_limits=volumes))
    return tuple(type_ for type_ in types if type_.offerings)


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


class _Shop:
    def __init__(self, supply: Supply, reach: Reach, reservations: Sequence[Reservation]) -> None:
        self._supply, self._reach, self._reservations = supply, reach, reservations
        # An instance runs on in a zone that has stopped selling its type, and must not drift for that.
        self._zones = list(dict.fromkeys((*(zone for zones in supply.zones.values() for zone in zones), *reach.zones)))
        self._places: dict[tuple[str, bool], list[dict[str, str]]] = {}

    def offerings(self, hardware: Hardware, usable: bool) -> Iterator[Offering]:
        supply, name = self._supply, hardware.name
        listed, sold_in = supply.on_demand.get(name), supply.zones.get(name, ())
        # Nothing is bought at a guessed price, but a node that is running must not look free.
        price = listed or hardware.vcpus * _USUAL_VCPU_PRICE + hardware.mib / 1024 * _USUAL_GIB_PRICE
        for market in hardware.markets:
            guessed = market == keys.SPOT and supply.spot is None and supply.spot_share == 1
            for zone in self._zones:
                quoted = self._spot_price(name, zone) if market == keys.SPOT else listed
                available = usable and bool(quoted) and zone in sold_in and self._reaches(zone)
                usd, shifted = quoted or price, self._is_shifted(zone)
                for place in self._places_in(zone, dedicated=False):
                    yield Offering(zone, market, round(usd, 6), available, place, guessed, shifted)
                for place in self._places_in(zone, dedicated=True) if self._reach.dedicated else ():
                    yield Offering(zone, market, round(usd * _DEDICATED_MARKUP, 6), available, place, guessed, shifted)
        for reservation in self._reservations:
            if reservation.instance_type == name:
                yield from self._reserved(reservation, price * _RESERVED_SHARE, usable)

    def _reserved(self, reservation: Reservation, price: float, usable: bool) -> Iterator[Offering]:
        zone = reservation.availability_zone
        has_room = reservation.state == "active" and reservation.id in self._reach.open_reservations
        for place in self._places_in(zone, dedicated=False):
            available = usable and has_room and self._reaches(zone)
            facts = place | reservation_labels(reservation)
            size = self._reach.reservation_sizes.get(OfferingKey(reservation.instance_type, zone, keys.RESERVED))
            yield Offering(
                zone, keys.RESERVED, price, available, facts, shifted=self._is_shifted(zone), reservation_size=size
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

    def _places_in(self, zone: str, dedicated: bool) -> list[dict[str, str]]:
        """The labels of each distinct place in the zone. All types share them."""
        if (zone, dedicated) not in self._places:
            place = zone_labels(zone, self._reach.zones.get(zone, ""))
            place |= {labels.TENANCY: labels.DEDICATED} if dedicated else {}
            partitions = range(1, self._reach.placement.partitions + 1) if self._reach.placement else ()
            self._places[zone, dedicated] = [place | {labels.PARTITION: str(n)} for n in partitions] or [place]
        return self._places[zone, dedicated]
