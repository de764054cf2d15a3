"""EC2's instance types at list prices, from the bundled tables. It needs no account, and no boto3."""

from collections.abc import Sequence

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import Ec2NodeClass, Ec2NodeClassSpec
from nodesmith.cluster.catalogue import Extras, InstanceType, Offering
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.allocatable import NodeOverheads, ResourceCalculator
from nodesmith.providers.aws.catalogue.bundled import PRICED_REGION, bundled_hardware, list_prices, price_date
from nodesmith.providers.aws.catalogue.extras import disk_cost
from nodesmith.providers.aws.catalogue.offerings import (
    CatalogueInputs,
    RegionCatalogue,
    instance_type,
    subnet_zones,
    types_for,
    zone_labels,
)

__all__ = ["PRICED_REGION", "class_types", "ec2_types", "price_date"]

LABEL_PREFIX = labels.PREFIX
DEFAULT_ZONES = tuple(PRICED_REGION + letter for letter in "abc")
SPOT_DISCOUNT = 0.6
"""An assumption: real spot prices differ by type, zone and hour."""

MISSING_LABELS = labels.OF_RESERVATIONS | labels.OF_PLACEMENT_GROUPS | {labels.ZONE_ID}
"""Only an account knows these. `class_types` has those of reservations and zones if the class's status does."""


def class_types(
    node_class: Ec2NodeClass, zones: Sequence[str] | None = None, dedicated: bool = False
) -> tuple[InstanceType, ...]:
    """The types as this class would launch them. Raises ValueError, naming the field, for an unreadable amount.

    They can be bought in the zones of the class's subnets, or in `zones` if it has no status. Reservations have a
    price but no room, since only the account knows how full they are.
    """
    reached = subnet_zones(node_class) or dict.fromkeys(zones or DEFAULT_ZONES, "")
    everywhere = list(dict.fromkeys((*(zones or ()), *reached)))
    prices = list_prices()
    regional = RegionCatalogue(
        bundled_hardware(), dict.fromkeys(prices, everywhere), prices, spot_share=1 - SPOT_DISCOUNT
    )
    spec, unknown = node_class.spec, frozenset({labels.ZONE_ID})
    if spec.capacity_reservation_selector_terms and not node_class.status.subnets:
        unknown |= labels.OF_RESERVATIONS
    if spec.placement_group_selector:
        unknown |= labels.OF_PLACEMENT_GROUPS
    return types_for(node_class, regional, CatalogueInputs(reached, dedicated=dedicated, unknown_labels=unknown))


def ec2_types(zones: Sequence[str] = DEFAULT_ZONES, os: str = "linux") -> tuple[InstanceType, ...]:
    """For a class with no settings. Windows costs the same as Linux, and comes without Arm or devices."""
    places = {zone: zone_labels(zone) for zone in zones}
    spec = Ec2NodeClassSpec(ami_family=ec2.WINDOWS[0] if os == "windows" else ec2.AL2023)
    calculator, extras = ResourceCalculator(spec, NodeOverheads()), Extras(round(disk_cost(spec), 6))
    own_labels = labels.OPTIONAL - MISSING_LABELS - {keys.WINDOWS_BUILD}
    types = []
    for hardware in bundled_hardware():
        if os == "windows" and (hardware.arch != "amd64" or hardware.devices()):
            continue
        price, capacity = list_prices()[hardware.name], calculator.capacity(hardware)
        prices = {keys.ON_DEMAND: round(price, 6), keys.SPOT: round(price * (1 - SPOT_DISCOUNT), 6)}
        offerings = (Offering(z, m, prices[m], labels=places[z], extras=extras) for m in prices for z in places)
        types.append(
            instance_type(hardware, calculator, hardware.labels() | {keys.OS: os}, capacity, offerings, own_labels)
        )
    return tuple(types)
