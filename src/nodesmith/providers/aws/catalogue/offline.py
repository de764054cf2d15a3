"""EC2's instance types at list prices, from the bundled tables. It needs no account, and no boto3."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import Ec2NodeClass, Ec2NodeClassSpec
from nodesmith.api.karpenter import NodePool
from nodesmith.api.reasons import some
from nodesmith.cluster.catalogue import InstanceSurcharges, InstanceType, Offering, canonical
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue import offerings
from nodesmith.providers.aws.catalogue.allocatable import NodeOverheads, ResourceCalculator
from nodesmith.providers.aws.catalogue.bundled import PRICED_REGION, bundled_hardware, list_prices, price_date
from nodesmith.providers.offline import CatalogueRequest, ProviderCatalogue

DEFAULT_ZONES = tuple(PRICED_REGION + letter for letter in "abc")
SPOT_DISCOUNT = 0.6
"""An assumption: real spot prices differ by type, zone and hour."""

_ZONE = re.compile(r"([a-z]{2}(?:-[a-z]+)+-[0-9]+)[a-z]")


def list_price_catalogue(request: CatalogueRequest) -> ProviderCatalogue:
    """Returns the bundled types in the input's zones, sized for each class that has settings."""
    zones, warn = _zones(request), request.warn
    if not all(zone.startswith(PRICED_REGION) for zone in zones):
        warn(f"the zones are taken from the input ({some(zones)}), but the prices are those of {PRICED_REGION}")
    by_class = dict(_sized_for_classes(request, zones))
    pools = (pool for pool in request.pools if pool.class_ref.name not in by_class)
    if classes := [pool.class_ref.name for pool in pools if _is_windows_only(pool)]:
        by_class |= dict.fromkeys(classes, ec2_types(zones, "windows"))
    if any(type_.labels.get(keys.OS) == "windows" for types in by_class.values() for type_ in types[:1]):
        warn("Windows nodes are priced as Linux nodes, without the licence")
    source = f"EC2 list prices in {PRICED_REGION} on {price_date()}, with spot assumed {SPOT_DISCOUNT:.0%} off"
    return ProviderCatalogue(_linux_types(tuple(zones)), source, by_class)


def asks_for_dedicated(request: CatalogueRequest) -> bool:
    return any(map(offerings.asks_for_tenancy, request.pools)) or any(
        r.key == labels.TENANCY for r in request.requirements
    )


def class_types(
    node_class: Ec2NodeClass, zones: Sequence[str] | None = None, dedicated: bool = False
) -> tuple[InstanceType, ...]:
    """Returns the types as this class would launch them. Raises ValueError, naming the field, for an unreadable amount.

    They can be bought in the zones of the class's subnets, or in `zones` if it has no status. Reservations have a
    price but no room, since only the account knows how full they are.
    """
    reached = offerings.subnet_zones(node_class) or dict.fromkeys(zones or DEFAULT_ZONES, "")
    everywhere = list(dict.fromkeys((*(zones or ()), *reached)))
    sold_in = dict.fromkeys(list_prices(), everywhere)
    regional = offerings.RegionCatalogue(bundled_hardware(), sold_in, list_prices(), spot_share=1 - SPOT_DISCOUNT)
    spec, unknown = node_class.spec, frozenset({labels.ZONE_ID})
    if spec.capacity_reservation_selector_terms and not node_class.status.subnets:
        unknown |= labels.OF_RESERVATIONS
    if spec.placement_group_selector:
        unknown |= labels.OF_PLACEMENT_GROUPS
    return offerings.types_for(
        node_class, regional, offerings.CatalogueInputs(reached, dedicated=dedicated, unknown_labels=unknown)
    )


def ec2_types(zones: Sequence[str] = DEFAULT_ZONES, os: str = "linux") -> tuple[InstanceType, ...]:
    """Returns the types for a class with no settings. Windows costs the same, and has no Arm or devices."""
    places = {zone: offerings.zone_labels(zone) for zone in zones}
    spec = Ec2NodeClassSpec(ami_family=ec2.WINDOWS[0] if os == "windows" else ec2.AL2023)
    calculator, extras = (
        ResourceCalculator(spec, NodeOverheads()),
        InstanceSurcharges(round(offerings.disk_cost(spec), 6)),
    )
    own_labels = labels.OPTIONAL - labels.OF_ACCOUNTS - {keys.WINDOWS_BUILD}
    types = []
    for hardware in bundled_hardware():
        if os == "windows" and (hardware.arch != "amd64" or hardware.devices()):
            continue
        price, capacity = list_prices()[hardware.name], calculator.capacity(hardware)
        prices = {keys.ON_DEMAND: round(price, 6), keys.SPOT: round(price * (1 - SPOT_DISCOUNT), 6)}
        offered = (Offering(z, m, prices[m], labels=places[z], extras=extras) for m in prices for z in places)
        facts = hardware.labels() | {keys.OS: os}
        types.append(offerings.instance_type(hardware, calculator, facts, capacity, offered, own_labels))
    return tuple(types)


_linux_types = lru_cache(maxsize=4)(ec2_types)


def _sized_for_classes(request: CatalogueRequest, zones: Sequence[str]) -> Iterator[tuple[str, Sequence[InstanceType]]]:
    dedicated = asks_for_dedicated(request)
    for node_class in request.classes:
        if isinstance(node_class, Ec2NodeClass) and (dedicated or node_class.spec != Ec2NodeClassSpec()):
            try:
                yield node_class.name, class_types(node_class, zones, dedicated)
            except ValueError as error:
                request.warn(f"{request.locate(node_class, str(error))}; its nodes get default disks and kubelets")


def _zones(request: CatalogueRequest) -> list[str]:
    """Returns a dump's zones. Manifests only hint at a region, which is then given three."""
    of_pools = (r for r in request.pool_requirements() if r.key == keys.ZONE and r.operator == "In")
    chosen = {*request.zones, *(zone for r in of_pools for zone in r.values)}
    if existing := request.label_values(keys.ZONE):
        return sorted(existing | chosen)
    asked = {z for r in request.requirements if r.key.endswith("/zone") and r.operator == "In" for z in r.values}
    regions = sorted(found[1] for zone in chosen or asked if (found := _ZONE.fullmatch(zone)))
    if not regions:
        return sorted(chosen or DEFAULT_ZONES)
    nearby = {zone for zone in asked if zone.startswith(regions[0]) and _ZONE.fullmatch(zone)}
    return sorted(chosen | nearby | {regions[0] + letter for letter in "abc"})


def _is_windows_only(pool: NodePool) -> bool:
    on_os = [r for r in canonical(pool.spec.template.spec.requirements) if r.key == keys.OS]
    return all(r.admits("windows") for r in on_os) and not all(r.admits("linux") for r in on_os)
