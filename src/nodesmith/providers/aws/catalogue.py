"""EC2's instance types at list prices, from the bundled tables. It needs no account, and no boto3."""

from collections.abc import Iterable, Sequence

from nodesmith.api import ec2, keys
from nodesmith.api.ec2 import Ec2NodeClass, Ec2NodeClassSpec
from nodesmith.api.karpenter import NodePool
from nodesmith.cluster.catalogue import InstanceType, Offering
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.allocatable import Overheads, Sizer
from nodesmith.providers.aws.bundled import bundled_hardware, list_prices, price_date
from nodesmith.providers.aws.offerings import (
    PRICED_REGION,
    Reach,
    Supply,
    asks_for_tenancy,
    subnet_zones,
    types_for,
    zone_labels,
)

__all__ = ["PRICED_REGION", "class_types", "ec2_types", "price_date"]

LABEL_PREFIX = labels.PREFIX
DEFAULT_ZONES = tuple(PRICED_REGION + letter for letter in "abc")
SPOT_DISCOUNT = 0.6
"""An assumption: real spot prices differ by type, zone and hour."""

MISSING_LABELS = frozenset(
    {
        labels.ZONE_ID,
        ec2.RESERVATION_ID,
        labels.RESERVATION_TYPE,
        labels.RESERVATION_INTERRUPTIBLE,
        ec2.PLACEMENT_GROUP_ID,
        labels.PARTITION,
    }
)
"""Only an account knows these. `class_types` has the first four if the class's status does."""


def class_types(
    node_class: Ec2NodeClass, zones: Sequence[str] | None = None, pools: Iterable[NodePool] = ()
) -> tuple[InstanceType, ...]:
    """The types as this class would launch them. Raises ValueError, naming the field, for an unreadable amount.

    They can be bought in the zones of the class's subnets, or in `zones` if it has no status. Reservations have a
    price but no room, since only the account knows how full they are. Dedicated instances are offered if one of
    `pools`, the class's own, names a tenancy.
    """
    reached = subnet_zones(node_class) or dict.fromkeys(zones or DEFAULT_ZONES, "")
    everywhere = list(dict.fromkeys((*(zones or ()), *reached)))
    prices = list_prices()
    supply = Supply(bundled_hardware(), dict.fromkeys(prices, everywhere), prices, spot_share=1 - SPOT_DISCOUNT)
    return types_for(node_class, supply, Reach(reached, dedicated=any(map(asks_for_tenancy, pools))))


def ec2_types(zones: Sequence[str] = DEFAULT_ZONES, os: str = "linux") -> tuple[InstanceType, ...]:
    """For no class in particular. Windows costs the same as Linux, and comes without Arm or devices."""
    places = {zone: zone_labels(zone) for zone in zones}
    sizer = Sizer(Ec2NodeClassSpec(ami_family=ec2.WINDOWS[0] if os == "windows" else ec2.AL2023), Overheads())
    types = []
    for hardware in bundled_hardware():
        if os == "windows" and (hardware.arch != "amd64" or hardware.devices()):
            continue
        price, capacity = list_prices()[hardware.name], sizer.capacity(hardware)
        prices = {keys.ON_DEMAND: round(price, 6), keys.SPOT: round(price * (1 - SPOT_DISCOUNT), 6)}
        offerings = tuple(Offering(z, market, prices[market], labels=places[z]) for market in prices for z in places)
        facts = hardware.labels() | {keys.OS: os}
        allocatable, volumes = sizer.allocatable(hardware, capacity), sizer.attach_limits(hardware)
        types.append(InstanceType(hardware.name, facts, capacity, allocatable, offerings, attach_limits=volumes))
    return tuple(types)
