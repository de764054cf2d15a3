"""An EC2 instance, as far as nodesmith looks at it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.meta import Json
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.offerings import zone_labels
from nodesmith.providers.aws.instances.ownership import CLAIM_UID_TAG, tags_of

SHUTTING_DOWN, TERMINATED = "shutting-down", "terminated"
LIVING_STATES = ("pending", "running", "stopping", "stopped", SHUTTING_DOWN)
_PROVIDER_ID = re.compile(r"aws:///([^/]*)/(i-[0-9a-f]+)")


@dataclass(frozen=True, slots=True)
class Ec2Instance:
    """An instance as EC2 described it at one time, or as we launched it."""

    id: str
    state: str
    launched_at: datetime
    seen_at: datetime
    image_id: str
    subnet_id: str
    security_groups: frozenset[str]
    tags: Mapping[str, str]
    labels: Mapping[str, str]  # those of a node's that say what was bought, and where

    @property
    def zone(self) -> str:
        return self.labels[keys.ZONE]

    @property
    def provider_id(self) -> str:
        return f"aws:///{self.zone}/{self.id}"

    @property
    def claim_uid(self) -> str:
        return self.tags.get(CLAIM_UID_TAG, "")

    @property
    def reservation_id(self) -> str:
        return self.labels.get(ec2.RESERVATION_ID, "")


def instance_id(provider_id: str) -> str:
    """The instance ID in a providerID, or nothing if it is no EC2 instance's."""
    return found[2] if (found := _PROVIDER_ID.fullmatch(provider_id)) else ""


def zone_of(provider_id: str) -> str:
    return found[1] if (found := _PROVIDER_ID.fullmatch(provider_id)) else ""


def instance_of(described: Json, seen_at: datetime) -> Ec2Instance:
    """Parses an entry of DescribeInstances."""
    place = described["Placement"]
    optional = {ec2.PLACEMENT_GROUP_ID: place.get("GroupId"), labels.PARTITION: place.get("PartitionNumber")}
    bought = {
        keys.INSTANCE_TYPE: described["InstanceType"],
        keys.ZONE: place["AvailabilityZone"],
        labels.TENANCY: place.get("Tenancy") or labels.SHARED,
        **zone_labels(place["AvailabilityZone"], place.get("AvailabilityZoneId", "")),
        **{key: str(value) for key, value in optional.items() if value},
        **_capacity_type_labels(described),
    }
    return Ec2Instance(
        id=described["InstanceId"],
        state=described["State"]["Name"],
        launched_at=described["LaunchTime"],
        seen_at=seen_at,
        image_id=described.get("ImageId", ""),
        subnet_id=described.get("SubnetId", ""),
        security_groups=frozenset(group["GroupId"] for group in described.get("SecurityGroups", ())),
        tags=tags_of(described),
        labels=bought,
    )


def _capacity_type_labels(described: Json) -> dict[str, str]:
    lifecycle, reservation = described.get("InstanceLifecycle"), described.get("CapacityReservationId")
    preference = described.get("CapacityReservationSpecification", {}).get("CapacityReservationPreference")
    # An on-demand instance may fall into an open reservation by chance. That does not make its node reserved.
    if not (reservation and preference == "capacity-reservations-only"):
        return {keys.CAPACITY_TYPE: keys.SPOT if lifecycle == "spot" else keys.ON_DEMAND}
    return {
        keys.CAPACITY_TYPE: keys.RESERVED,
        ec2.RESERVATION_ID: reservation,
        labels.RESERVATION_TYPE: ec2.CAPACITY_BLOCK if lifecycle == ec2.CAPACITY_BLOCK else "default",
        labels.RESERVATION_INTERRUPTIBLE: str(lifecycle == "interruptible-capacity-reservation").lower(),
    }
