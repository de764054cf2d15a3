"""The request for a fleet of one instance, and what the reply means."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import Json
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.classes.template import tag_specifications
from nodesmith.providers.aws.launch.choice import Option
from nodesmith.providers.port import ProviderError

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


class Line(NamedTuple):
    """One way to fill an order."""

    option: Option
    subnet_id: str
    image_id: str
    template: str


class Refusal(NamedTuple):
    code: str
    message: str
    lines: Sequence[Line]


@dataclass(frozen=True)
class Order:
    node_class: Ec2NodeClass
    lines: Sequence[Line]
    tags: Mapping[str, str]

    @property
    def reservation_id(self) -> str:
        return self.lines[0].option.reservation_id

    def request(self, claim: NodeClaim, number: int) -> Json:
        target, options = _market(self.lines[0].option)
        overrides = defaultdict(list)
        for rank, (option, subnet_id, image_id, template) in enumerate(self.lines):
            place = {"SubnetId": subnet_id, "AvailabilityZone": option.offering.zone}
            priority = {"Priority": float(rank)} if target == "on-demand" else {}
            overrides[template].append({"InstanceType": option.type.name, "ImageId": image_id, **place, **priority})
        # As in Karpenter, a fleet that has less variety than its pool asks for goes without the context.
        relaxed = claim.metadata.annotations.get(keys.MIN_VALUES_RELAXED) == "true"
        context = None if relaxed else self.node_class.spec.context
        return {
            "Type": "instant",
            "ClientToken": f"{claim.metadata.uid}-{number}",
            "LaunchTemplateConfigs": [
                {"LaunchTemplateSpecification": {"LaunchTemplateName": name, "Version": "$Latest"}, "Overrides": some}
                for name, some in overrides.items()
            ],
            "TargetCapacitySpecification": {"TotalTargetCapacity": 1, "DefaultTargetCapacityType": target},
            "TagSpecifications": tag_specifications(self.tags, "instance", "volume", "fleet"),
            **options,
            **({"Context": context} if context else {}),
        }

    def launched(self, reply: Json) -> tuple[str, Line] | None:
        """The instance's ID, and what it is."""
        for entry in reply.get("Instances", ()):
            for id_ in entry.get("InstanceIds", ()):
                if len(lines := self._lines_of(entry)) != 1:
                    raise ProviderError(f"EC2 launched {id_}, but its reply does not say of which type, or where")
                return id_, lines[0]
        return None

    def refusals(self, reply: Json) -> Iterator[Refusal]:
        """They come in a reply of status 200, even beside an instance."""
        for entry in reply.get("Errors", ()):
            yield Refusal(entry.get("ErrorCode", ""), entry.get("ErrorMessage", ""), self._lines_of(entry))

    def _lines_of(self, entry: Json) -> list[Line]:
        said = entry.get("LaunchTemplateAndOverrides", {}).get("Overrides", {}) | entry
        return [
            line
            for line in self.lines
            if said.get("InstanceType") in (None, line.option.type.name)
            and said.get("SubnetId") in (None, line.subnet_id)
            and said.get("AvailabilityZone") in (None, line.option.offering.zone)
        ]


def _market(option: Option) -> tuple[str, Json]:
    if option.offering.capacity_type == keys.SPOT:
        return "spot", {"SpotOptions": {"AllocationStrategy": "price-capacity-optimized"}}
    if option.label(labels.RESERVATION_TYPE) == ec2.CAPACITY_BLOCK:
        return "capacity-block", {}
    if option.label(labels.RESERVATION_INTERRUPTIBLE) == "true":
        return "reserved-capacity", {
            "ReservedCapacityOptions": {"ReservationTypes": ["interruptible-capacity-reservation"]}
        }
    # The lines are in order of cost. `lowest-price` would ignore their order among equal prices.
    return "on-demand", {"OnDemandOptions": {"AllocationStrategy": "prioritized"}}
