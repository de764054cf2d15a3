"""The CreateFleet request for one instance: which offerings it puts to EC2, its parameters, and its reply.

All the offerings are within the claim's requirements, which carry the plan's price limit.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.core.quantity import PODS
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import Json
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey, canonical, offerings_for
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.classes.images import image_for
from nodesmith.providers.aws.classes.template import TemplateVariant
from nodesmith.providers.aws.client import tag_specifications
from nodesmith.providers.port import InsufficientCapacity, ProviderError

MOST_TYPES = 60

SUBNET_FULL = "InsufficientFreeAddressesInSubnet"
RESERVATION_FULL = "ReservationCapacityExceeded"
SPOT_FORBIDDEN = "AuthFailure.ServiceLinkedRoleCreationNotPermitted"
SPREAD_GROUP_FULL = "limit of instances in this spread placement group"
"""Only the message tells it from a lack of capacity."""
FOR_EVERY_CLASS = frozenset(
    {"MaxSpotInstanceCountExceeded", "VcpuLimitExceeded", "MaxFleetCountExceeded", RESERVATION_FULL, SPOT_FORBIDDEN}
)
SHORTAGES = FOR_EVERY_CLASS | {
    "InsufficientInstanceCapacity",
    "UnfulfillableCapacity",
    "Unsupported",
    "SpotMaxPriceTooLow",  # the spot price has reached the on-demand one
    SUBNET_FULL,
}
MOST_TEMPLATES = 50  # CreateFleet's limit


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


class FleetOverride(NamedTuple):
    """One of the alternatives in a fleet request: an offering, with its subnet, image and launch template."""

    option: TypeOffering
    subnet_id: str
    image_id: str
    template: str


class FleetError(NamedTuple):
    """An error in CreateFleet's reply, with the overrides that it is about."""

    code: str
    message: str
    overrides: Sequence[FleetOverride]


@dataclass(frozen=True)
class FleetRequest:
    """A CreateFleet request for one instance."""

    node_class: Ec2NodeClass
    overrides: Sequence[FleetOverride]
    tags: Mapping[str, str]

    @property
    def reservation_id(self) -> str:
        return self.overrides[0].option.reservation_id

    def params(self, claim: NodeClaim, number: int) -> Json:
        target, options = _target_options(self.overrides[0].option)
        by_template = defaultdict(list)
        for rank, (option, subnet_id, image_id, template) in enumerate(self.overrides):
            place = {"SubnetId": subnet_id, "AvailabilityZone": option.offering.zone}
            priority = {"Priority": float(rank)} if target == "on-demand" else {}
            by_template[template].append({"InstanceType": option.type.name, "ImageId": image_id, **place, **priority})
        # As in Karpenter, a fleet that has less variety than its pool asks for goes without the context.
        relaxed = claim.metadata.annotations.get(keys.MIN_VALUES_RELAXED) == "true"
        context = None if relaxed else self.node_class.spec.context
        return {
            "Type": "instant",
            "ClientToken": f"{claim.metadata.uid}-{number}",
            "LaunchTemplateConfigs": [
                {"LaunchTemplateSpecification": {"LaunchTemplateName": name, "Version": "$Latest"}, "Overrides": some}
                for name, some in by_template.items()
            ],
            "TargetCapacitySpecification": {"TotalTargetCapacity": 1, "DefaultTargetCapacityType": target},
            "TagSpecifications": tag_specifications(self.tags, "instance", "volume", "fleet"),
            **options,
            **({"Context": context} if context else {}),
        }

    def launched(self, reply: Json) -> tuple[str, FleetOverride] | None:
        """The ID of the instance that was launched, if any, and the override that it came from."""
        for entry in reply.get("Instances", ()):
            for id_ in entry.get("InstanceIds", ()):
                if len(overrides := self._overrides_of(entry)) != 1:
                    raise ProviderError(f"EC2 launched {id_}, but its reply does not say of which type, or where")
                return id_, overrides[0]
        return None

    def errors(self, reply: Json) -> Iterator[FleetError]:
        """The errors in a reply. They come with status 200, even beside an instance."""
        for entry in reply.get("Errors", ()):
            yield FleetError(entry.get("ErrorCode", ""), entry.get("ErrorMessage", ""), self._overrides_of(entry))

    def _overrides_of(self, entry: Json) -> list[FleetOverride]:
        said = entry.get("LaunchTemplateAndOverrides", {}).get("Overrides", {}) | entry
        return [
            override
            for override in self.overrides
            if said.get("InstanceType") in (None, override.option.type.name)
            and said.get("SubnetId") in (None, override.subnet_id)
            and said.get("AvailabilityZone") in (None, override.option.offering.zone)
        ]


def _target_options(option: TypeOffering) -> tuple[str, Json]:
    if option.offering.capacity_type == keys.SPOT:
        return "spot", {"SpotOptions": {"AllocationStrategy": "price-capacity-optimized"}}
    if option.label(labels.RESERVATION_TYPE) == ec2.CAPACITY_BLOCK:
        return "capacity-block", {}
    if option.label(labels.RESERVATION_INTERRUPTIBLE) == "true":
        options = {"ReservationTypes": ["interruptible-capacity-reservation"]}
        return "reserved-capacity", {"ReservedCapacityOptions": options}
    # The overrides are in order of cost. `lowest-price` would ignore their order among equal prices.
    return "on-demand", {"OnDemandOptions": {"AllocationStrategy": "prioritized"}}


def gets_efa(claim: NodeClaim, node_class: Ec2NodeClass) -> bool:
    return labels.EFA in claim.spec.resources.requests or bool(node_class.spec.network_interfaces)


def template_variant(
    claim: NodeClaim, node_class: Ec2NodeClass, option: TypeOffering, tags: Mapping[str, str]
) -> TemplateVariant:
    if (image := image_for(node_class, option.type.labels)) is None:
        raise ProviderError(f"EC2NodeClass {node_class.name} has no image for {option.type.name}")
    capacity, reservations = option.type.capacity, node_class.status.capacity_reservations
    return TemplateVariant(
        image_id=image.id,
        max_pods=capacity[PODS],
        capacity_type=option.offering.capacity_type,
        tags=tags,
        efa_interfaces=capacity.get(labels.EFA, 0) if gets_efa(claim, node_class) else 0,
        tenancy=option.label(labels.TENANCY),
        reservation=next((found for found in reservations if found.id == option.reservation_id), None),
        partition=int(option.label(labels.PARTITION) or 0),
    )
