"""Finding and terminating instances. EC2's answers lag behind launches, so an absence is believed only with care."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.karpenter import LAUNCHED, NodeClaim
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.kube.store import ObjectIndex
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.offerings import region_of
from nodesmith.providers.aws.client.batcher import MAX_BATCH_SIZE, RequestBatcher
from nodesmith.providers.aws.client.calls import AwsClient, filters
from nodesmith.providers.aws.client.errors import AwsError, AwsThrottled, AwsUnanswered
from nodesmith.providers.aws.instances.instance import (
    LIVING_STATES,
    SHUTTING_DOWN,
    TERMINATED,
    Ec2Instance,
    instance_id,
    instance_of,
    zone_of,
)
from nodesmith.providers.aws.instances.ownership import CLAIM_UID_TAG, OwnershipTags
from nodesmith.providers.host import Host
from nodesmith.providers.port import ProviderError

VISIBLE_WITHIN = timedelta(minutes=2)
PAGE_SIZE = 100  # parsing a page holds up the event loop, and one instance can take 18 kB


class InstanceInventory:
    """The cluster's EC2 instances, and the claim of each."""

    def __init__(self, aws: AwsClient, host: Host, ownership: OwnershipTags, is_shifted: Callable[[str], bool]) -> None:
        self._aws, self._host, self._ownership, self._is_shifted = aws, host, ownership, is_shifted
        self.known: dict[str, Ec2Instance] = {}  # by instance ID, as last listed or as launched since
        self._claims = ObjectIndex[NodeClaim](
            lambda claim: instance_id(claim.status.provider_id) if self._ours(claim) else ""
        )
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
        claims = filter(self._ours, self._host.store.all(NODE_CLAIM))
        return {id_: claim for claim in claims if (id_ := instance_id(claim.status.provider_id))}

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
        id_, zone = instance_id(provider_id), zone_of(provider_id)
        if not (id_ and region_of(zone) == self._aws.region):
            raise ProviderError(f"{provider_id} is not an EC2 instance in {self._aws.region}")
        instance = await self.look_up(id_)
        ended = instance is not None and instance.state in (SHUTTING_DOWN, TERMINATED)
        if not ended and (claim := self.claim_of(id_)) and self.in_shifted_zone(claim):
            raise ProviderError(f"instance {id_} is terminated once the zonal shift away from {zone} has ended")
        if instance is None and self._is_new(id_):
            return False
        if instance is None or instance.state == TERMINATED or self._is_foreign(instance):
            self.known.pop(id_, None)
            return True
        if not ended and (error := await self._terminations.ask(id_)):
            if not isinstance(error, AwsThrottled):
                self._failures.labels(zone, instance.labels.get(labels.ZONE_ID, "")).inc()
            raise error
        return False

    def _is_foreign(self, instance: Ec2Instance) -> bool:
        if foreign := not self._ownership.may_own(instance.tags):
            self._host.log.warning("left an instance running, as its tags are not this controller's", id=instance.id)
        return foreign

    def _ours(self, claim: NodeClaim) -> bool:
        return self._host.class_kind.is_named_by(claim.class_ref)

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
    """What drift depends on."""
    return instance and (instance.subnet_id, instance.security_groups, instance.labels[keys.CAPACITY_TYPE])
