"""Which offerings a launch puts to EC2. All are within the claim's requirements, which carry the plan's price limit."""

import math
import zlib
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.karpenter import NodeClaim
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey, canonical, offerings_for
from nodesmith.providers.aws import labels
from nodesmith.providers.port import InsufficientCapacity

MOST_TYPES = 60


class TypeOffering(NamedTuple):
    """An instance type with one of its offerings."""

    type: InstanceType
    offering: Offering

    @property
    def key(self) -> OfferingKey:
        return self.type.key(self.offering)

    @property
    def shortage(self) -> OfferingKey:
        """What EC2's lack of capacity rules out: in a placement group, or on dedicated hosts, only those."""
        return self.type.refusal_keys(self.offering)[2 if len(self.offering.scopes) > 1 else 0]

    @property
    def in_subnets(self) -> OfferingKey:
        """What a lack of addresses rules out, since another class may have other subnets."""
        return self.type.refusal_keys(self.offering)[min(1, len(self.offering.scopes))]

    @property
    def labels(self) -> dict[str, str]:
        return self.type.node_labels(self.offering)

    @property
    def reservation_id(self) -> str:
        return self.label(ec2.RESERVATION_ID)

    def label(self, key: str) -> str:
        return self.type.label(self.offering, key) or ""


def choose(
    claim: NodeClaim, types: Sequence[InstanceType], avoid: Set[OfferingKey], zones: Set[str]
) -> list[TypeOffering]:
    """The offerings to ask EC2 for, cheapest first. They differ only in type and zone, as in any one fleet."""
    stated = claim.metadata.labels
    allowed = [
        option
        for option in map(TypeOffering._make, offerings_for(claim, types))
        if all(stated.get(key, value) == value for key, value in option.labels.items())
    ]
    if not allowed:
        raise InsufficientCapacity("no instance type meets the claim's requirements, labels and requests")
    on_sale = [option for option in allowed if option.offering.available]
    open_ = [o for o in on_sale if not avoid or avoid.isdisjoint(o.type.refusal_keys(o.offering))]
    if not (usable := [option for option in open_ if option.offering.zone in zones]):
        refused = [key for o in on_sale for key in o.type.refusal_keys(o.offering) if key in avoid]
        refused += (option.in_subnets for option in open_)
        raise InsufficientCapacity("no offering that the claim allows has capacity", list(dict.fromkeys(refused)))
    least = {r.key: r.min_values for r in canonical(claim.spec.requirements) if r.min_values}
    if not least:
        usable = [o for o in usable if not o.type.specialised or o.offering.capacity_type == keys.RESERVED] or usable
    first = _first_choice(claim, usable)
    if first.offering.capacity_type == keys.RESERVED:
        return [first]
    shared = (keys.CAPACITY_TYPE, labels.TENANCY, labels.PARTITION)
    alike = [option for option in usable if all(option.label(key) == first.label(key) for key in shared)]
    on_demand = (option.offering.price for option in usable if option.offering.capacity_type == keys.ON_DEMAND)
    ceiling = min(on_demand, default=math.inf) if first.offering.capacity_type == keys.SPOT and not least else math.inf
    return _of_few_types([option for option in alike if option.offering.price <= ceiling] or alike, least)


def _first_choice(claim: NodeClaim, usable: Sequence[TypeOffering]) -> TypeOffering:
    """The cheapest offering. Spot wins a tie, as when its prices are unknown, and the UID picks a partition."""
    tied = [option for option in usable if option.offering.cost == usable[0].offering.cost]
    tied = [option for option in tied if option.offering.capacity_type == keys.SPOT] or tied
    tied = [option for option in tied if option.key == tied[0].key]
    return tied[zlib.crc32(claim.metadata.uid.encode()) % len(tied)]


def _of_few_types(options: Sequence[TypeOffering], least: Mapping[str, int]) -> list[TypeOffering]:
    """The cheapest types that give the variety which minValues asks for, and the cheapest others up to the most."""
    kept: dict[InstanceType, None] = {}
    for key, count in least.items():
        cheapest_with: dict[str, InstanceType] = {}
        for option in options:
            cheapest_with.setdefault(option.label(key), option.type)
        kept |= dict.fromkeys(list(cheapest_with.values())[:count])
    for option in options:
        if len(kept) < MOST_TYPES:
            kept[option.type] = None
    return [option for option in options if option.type in kept]
