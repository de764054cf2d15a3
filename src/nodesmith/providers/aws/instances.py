"""The cluster's EC2 instances: the tags that mark them as ours, and finding, naming and terminating them.

EC2's answers lag behind launches, so an absence is believed only with care.
"""

import asyncio
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import CANARY_EC2_NODE_CLASS, Ec2NodeClass
from nodesmith.api.karpenter import LAUNCHED, NodeClaim
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.kube.store import ObjectIndex
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.offerings import region_of, zone_labels
from nodesmith.providers.aws.client import (
    MAX_BATCH_SIZE,
    AwsClient,
    AwsError,
    AwsThrottled,
    AwsUnanswered,
    RequestBatcher,
    filters,
    tag_list,
    tags_of,
)
from nodesmith.providers.host import Host
from nodesmith.providers.port import ProviderError

CLAIM_UID_TAG = keys.OWN_PREFIX + "nodeclaim-uid"
CLASS_HASH_TAG = keys.OWN_PREFIX + "ec2nodeclass-hash"
_CANARY_KEY = keys.class_label(CANARY_EC2_NODE_CLASS.group, CANARY_EC2_NODE_CLASS.name)

SHUTTING_DOWN, TERMINATED = "shutting-down", "terminated"
LIVING_STATES = ("pending", "running", "stopping", "stopped", SHUTTING_DOWN)
_PROVIDER_ID = re.compile(r"aws:///([^/]*)/(i-[0-9a-f]+)")

VISIBLE_WITHIN = timedelta(minutes=2)
PAGE_SIZE = 100  # parsing a page holds up the event loop, and one instance can take 18 kB

TAGGED = "karpenter.k8s.aws/tagged"
SECONDS_APART = 1  # names can wait, and the account's allowance of CreateTags is shared


@dataclass(frozen=True)
class OwnershipTags:
    """The tags that mark an EC2 resource as this controller's.

    Karpenter terminates whatever has its class tag and no claim that it manages. So a canary writes its own class tag
    instead, and each controller leaves alone what has only the other's.
    """

    cluster: str
    class_key: str

    def tags(self, node_class: Ec2NodeClass, pool: str) -> dict[str, str]:
        own = {keys.NODE_POOL: pool, self.class_key: node_class.name}
        return (node_class.spec.tags or {}) | self._cluster_tags | own

    @property
    def filters(self) -> list[Json]:
        """The filters that narrow a listing to ours. Only `owns` decides."""
        return filters({f"tag:{ec2.CLUSTER_TAG}": [self.cluster], "tag-key": [self.class_key]})

    def owns(self, tags: Mapping[str, str]) -> bool:
        """Whether the tags alone prove that a resource is ours."""
        return self._cluster_tags.items() <= tags.items() and self.class_key in tags and self.may_own(tags)

    def may_own(self, tags: Mapping[str, str]) -> bool:
        """Whether a resource is ours if a claim names it. Old releases of Karpenter wrote fewer tags."""
        class_key = next((key for key in (ec2.CLASS_KEY, _CANARY_KEY) if key in tags), self.class_key)
        in_cluster = tags.get(ec2.OWNER_TAG_PREFIX + self.cluster) == "owned"
        return in_cluster and keys.NODE_POOL in tags and class_key == self.class_key

    @property
    def _cluster_tags(self) -> dict[str, str]:
        return {ec2.OWNER_TAG_PREFIX + self.cluster: "owned", ec2.CLUSTER_TAG: self.cluster}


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


class InstanceInventory:
    """The cluster's EC2 instances, and the claim of each."""

    def __init__(self, aws: AwsClient, host: Host, ownership: OwnershipTags, is_shifted: Callable[[str], bool]) -> None:
        self._aws, self._host, self._ownership, self._is_shifted = aws, host, ownership, is_shifted
        self.known: dict[str, Ec2Instance] = {}  # by instance ID, as last listed or as launched since
        self._claims = ObjectIndex[NodeClaim](self._instance_id_of)
        host.store.subscribe(NODE_CLAIM, self._claims.update)
        self.look_up = RequestBatcher("describe_instances", self.describe, host.metrics).ask
        """Finds an instance by its ID."""
        self.launched_for = RequestBatcher("find_instances", self._find_by_claims, host.metrics).ask
        """Finds an instance by its claim's UID."""
        self._terminations = RequestBatcher("terminate_instances", self._terminate_all, host.metrics)
        self._failures = host.metrics.counter(
            "karpenter_cloudprovider_instance_termination_failures_total", "Failed terminations.", ["zone", "zone_id"]
        )

    def claim_of(self, id_: str) -> NodeClaim | None:
        return next(iter(self._claims[id_]), None)

    def claims(self) -> dict[str, NodeClaim]:
        """Our claims that have an instance, by its ID."""
        return {id_: claim for claim in self._host.store.all(NODE_CLAIM) if (id_ := self._instance_id_of(claim))}

    def in_shifted_zone(self, claim: NodeClaim) -> bool:
        return self._is_shifted(claim.metadata.labels.get(labels.ZONE_ID, ""))

    async def describe(self, ids: Sequence[str]) -> dict[str, Ec2Instance]:
        """Reads instances by ID. With a filter, unlike with InstanceIds, one unknown ID does not fail the call."""
        chunks = (ids[start : start + MAX_BATCH_SIZE] for start in range(0, len(ids), MAX_BATCH_SIZE))
        return {m.id: m for chunk in chunks for m in await self._search(filters({"instance-id": chunk}))}

    async def list_living(self) -> list[Ec2Instance]:
        """Every living instance that is ours. A claim's that the listing lacks is looked for by its ID too."""
        claims = self.claims()
        listed = await self._search([*self._ownership.filters, *filters({"instance-state-name": LIVING_STATES})])
        found = {instance.id: instance for instance in listed if self._ownership.owns(instance.tags)}
        found |= await self.describe([id_ for id_ in claims if id_ not in found])
        unseen = [claim for id_, claim in claims.items() if id_ not in found and not self._is_new(id_)]
        # EC2 shows terminated instances for about an hour, so to see none at all suggests the wrong account.
        if unseen and (not found or any(map(self.in_shifted_zone, unseen))):
            raise ProviderError(f"EC2's answer is in doubt: it lacks the instances of {len(unseen)} nodeclaims")
        new = {id_: instance for id_, instance in self.known.items() if self._is_new(id_)}
        living = {id_: instance for id_, instance in (new | found).items() if instance.state != TERMINATED}
        changed = any(_drift_inputs(self.known.get(id_)) != _drift_inputs(instance) for id_, instance in living.items())
        self.known = living
        if changed:
            self._host.controllers.refreshed()
        return list(living.values())

    async def terminate(self, provider_id: str) -> bool:
        zone, id_ = found.groups() if (found := _PROVIDER_ID.fullmatch(provider_id)) else ("", "")
        if not (id_ and region_of(zone) == self._aws.region):
            raise ProviderError(f"{provider_id} is not an EC2 instance in {self._aws.region}")
        instance = await self.look_up(id_)
        ended = instance is not None and instance.state in (SHUTTING_DOWN, TERMINATED)
        if not ended and (claim := self.claim_of(id_)) and self.in_shifted_zone(claim):
            raise ProviderError(f"instance {id_} is terminated once the zonal shift away from {zone} has ended")
        if instance is None and self._is_new(id_):
            return False
        if instance and instance.state != TERMINATED and not self._ownership.may_own(instance.tags):
            self._host.log.warning("left an instance running, as its tags are not this controller's", id=instance.id)
            instance = None
        if instance is None or instance.state == TERMINATED:
            self.known.pop(id_, None)
            return True
        if not ended and (error := await self._terminations.ask(id_)):
            if not isinstance(error, AwsThrottled):
                self._failures.labels(zone, instance.labels.get(labels.ZONE_ID, "")).inc()
            raise error
        return False

    def _instance_id_of(self, claim: NodeClaim) -> str:
        return instance_id(claim.status.provider_id) if self._host.class_kind.is_named_by(claim.class_ref) else ""

    def _is_new(self, id_: str) -> bool:
        claim, instance = self.claim_of(id_), self.known.get(id_)
        launched = claim.status.condition(LAUNCHED) if claim else None
        since = instance.launched_at if instance else launched.last_transition_time if launched else None
        return since is not None and self._host.clock.now() < since + VISIBLE_WITHIN

    async def _search(self, wanted: Iterable[Json]) -> list[Ec2Instance]:
        began = self._host.clock.now()
        return [
            instance_of(described, began)
            async for page in self._aws.pages("ec2", "describe_instances", Filters=wanted, MaxResults=PAGE_SIZE)
            for group in page.get("Reservations", ())
            for described in group["Instances"]
        ]

    async def _find_by_claims(self, uids: Sequence[str]) -> dict[str, Ec2Instance]:
        found = await self._search(filters({f"tag:{CLAIM_UID_TAG}": uids}))
        return {instance.claim_uid: instance for instance in found if self._ownership.owns(instance.tags)}

    async def _terminate_all(self, ids: Sequence[str]) -> dict[str, AwsError]:
        """Terminates them, and returns the failures. One protected instance fails a call, so each is retried."""
        try:
            await self._aws.call("ec2", "terminate_instances", InstanceIds=ids)
        except AwsError as error:
            if len(ids) == 1 or isinstance(error, AwsThrottled | AwsUnanswered):
                return dict.fromkeys(ids, error)
            alone = await asyncio.gather(*(self._terminate_all([id_]) for id_ in ids))
            return {id_: failure for failures in alone for id_, failure in failures.items()}
        return {}


def _drift_inputs(instance: Ec2Instance | None) -> object:
    return instance and (instance.subnet_id, instance.security_groups, instance.labels[keys.CAPACITY_TYPE])


class NameTagger:
    """The controller that tags an instance with its node's name, and notes that on the claim as Karpenter does."""

    def __init__(self, aws: AwsClient, host: Host, inventory: InstanceInventory, ownership: OwnershipTags) -> None:
        self._aws, self._host, self._inventory, self._ownership = aws, host, inventory, ownership
        self._queue = host.controllers.queue("nodeclaim.tagging", self._name, 1)

    async def run(self) -> None:
        self._host.store.subscribe(NODE_CLAIM, self._notice)
        await self._queue.run()

    def _notice(self, _: NodeClaim | None, claim: NodeClaim | None) -> None:
        if claim and self._is_due(claim):
            self._queue.add(claim.name)

    def _is_due(self, claim: NodeClaim) -> bool:
        waiting = claim.status.node_name and TAGGED not in claim.metadata.annotations and not claim.deleting
        return bool(waiting) and self._host.class_kind.is_named_by(claim.class_ref)

    async def _name(self, claim_name: str) -> None:
        claim = self._host.store.get(NODE_CLAIM, claim_name)
        if claim is None or not self._is_due(claim):
            return
        instance = await self._inventory.look_up(instance_id(claim.status.provider_id))
        if instance is None:
            raise ProviderError(f"EC2 does not show {claim.status.provider_id} yet")
        wanted = {"Name": claim.status.node_name, ec2.CLAIM_TAG: claim.name, ec2.CLUSTER_TAG: self._ownership.cluster}
        missing = {key: value for key, value in wanted.items() if key not in instance.tags}
        if missing and self._ownership.may_own(instance.tags):
            await self._aws.call("ec2", "create_tags", Resources=[instance.id], Tags=tag_list(missing))
        done = {"metadata": {"uid": claim.metadata.uid, "annotations": {TAGGED: "true"}}}
        await self._host.api.patch(NODE_CLAIM, claim.name, done)
        await asyncio.sleep(SECONDS_APART)
