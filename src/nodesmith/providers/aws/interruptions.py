"""Deletes the claims whose instances AWS will take away or has found unhealthy.

The news comes from EventBridge's events in the interruption queue, from EC2's status checks and scheduled events, which
need no queue, and from the state of capacity reservations.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.kube.port import ApiError, NotFound
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.classes import selection
from nodesmith.providers.aws.client import AwsClient, AwsDenied, AwsError, filters
from nodesmith.providers.aws.instances import InstanceInventory
from nodesmith.providers.host import Host
from nodesmith.providers.port import ProviderError

_STATE_CHANGE = "EC2 Instance State-change Notification"
_POLL = {"MaxNumberOfMessages": 10, "WaitTimeSeconds": 20, "VisibilityTimeout": 20}


class InterruptionType(NamedTuple):
    """One type of interruption, such as a spot warning, and how it is reported."""

    kind: str
    """The label of the metrics."""
    event: str = ""
    """The reason of the Kubernetes event."""
    meaning: str = ""


SPOT_INTERRUPTED = InterruptionType(
    "spot_interrupted", "SpotInterrupted", "EC2 is about to take back the spot instance"
)
REBALANCE = InterruptionType(
    "rebalance_recommendation", "SpotRebalanceRecommendation", "the spot instance is at raised risk"
)
STOPPED = InterruptionType("instance_stopped", "InstanceStopping", "the instance is stopping")
TERMINATED = InterruptionType("instance_terminated", "InstanceTerminating", "the instance is terminating")
SCHEDULED_CHANGE = InterruptionType(
    "scheduled_change", "InstanceUnhealthy", "AWS has scheduled maintenance of the instance"
)
RESERVATION_INTERRUPTED = InterruptionType(
    "capacity_reservation_interrupted",
    "CapacityReservationInstanceInterrupted",
    "the owner of the instance's capacity reservation is taking it back",
)
IRRELEVANT = InterruptionType("no_op")
MALFORMED = InterruptionType("malformed")

_BY_STATE = {"stopping": STOPPED, "stopped": STOPPED, "shutting-down": TERMINATED, "terminated": TERMINATED}
_BY_DETAIL_TYPE = {
    "EC2 Spot Instance Interruption Warning": SPOT_INTERRUPTED,
    "EC2 Instance Rebalance Recommendation": REBALANCE,
    "EC2 Capacity Reservation Instance Interruption Warning": RESERVATION_INTERRUPTED,
}


class InterruptionMessage(NamedTuple):
    """A parsed message from the interruption queue."""

    interruption: InterruptionType
    instance_ids: tuple[str, ...] = ()
    sent_at: datetime | None = None
    problem: str = ""


class _Envelope(Struct, rename="kebab"):
    version: str
    source: str
    detail_type: str
    detail: msgspec.Raw
    time: datetime | None = None


class _Ec2Detail(Struct, rename="kebab"):
    instance_id: str
    state: str = ""


class _Entity(Struct, rename="camel"):
    entity_value: str = ""


class _HealthDetail(Struct, rename="camel"):
    service: str
    event_type_category: str
    affected_entities: list[_Entity] = field(default_factory=list)


def read_message(body: str) -> InterruptionMessage:
    try:
        envelope = msgspec.json.decode(body, type=_Envelope)
        interruption, ids = _meaning(envelope)
    except (msgspec.DecodeError, RecursionError) as error:
        return InterruptionMessage(MALFORMED, problem=str(error))
    return InterruptionMessage(interruption, ids, envelope.time if envelope.time and envelope.time.tzinfo else None)


def _meaning(envelope: _Envelope) -> tuple[InterruptionType, tuple[str, ...]]:
    origin, about = (envelope.version, envelope.source), envelope.detail_type
    if origin == ("0", "aws.ec2") and about in (_STATE_CHANGE, *_BY_DETAIL_TYPE):
        detail = msgspec.json.decode(envelope.detail, type=_Ec2Detail)
        if interruption := _BY_DETAIL_TYPE.get(about) or _BY_STATE.get(detail.state.lower()):
            return interruption, (detail.instance_id,)
    if origin == ("0", "aws.health") and about == "AWS Health Event":
        health = msgspec.json.decode(envelope.detail, type=_HealthDetail)
        if (health.service, health.event_type_category) == ("EC2", "scheduledChange"):
            return SCHEDULED_CHANGE, tuple(entity.entity_value for entity in health.affected_entities)
    return IRRELEVANT, ()


def announce(host: Host, claim: NodeClaim, interruption: InterruptionType) -> None:
    record = host.events.normal if interruption is REBALANCE else host.events.warning
    record(NODE_CLAIM, claim, interruption.event, interruption.meaning)
    for node in host.store.nodes_of(claim):
        record(NODE, node, interruption.event, interruption.meaning)


class InterruptionQueue:
    """The consumer of the SQS interruption queue. It calls `exhaust` with a reservation that is taken back."""

    def __init__(
        self, aws: AwsClient, host: Host, inventory: InstanceInventory, exhaust: Callable[[str], None]
    ) -> None:
        self._aws, self._host, self._inventory, self._exhaust = aws, host, inventory, exhaust
        self._url = ""
        metrics = host.metrics
        self._received = metrics.counter(
            "karpenter_interruption_received_messages_total", "Messages read from the queue.", ["message_type"]
        )
        self._deleted = metrics.counter("karpenter_interruption_deleted_messages_total", "Messages deleted from it.")
        self._waited = metrics.histogram(
            "karpenter_interruption_message_queue_duration_seconds", "From an event to its handling."
        )

    async def poll(self) -> timedelta:
        name = self._host.flags.interruption_queue
        try:
            self._url = self._url or (await self._aws.call("sqs", "get_queue_url", QueueName=name))["QueueUrl"]
            reply = await self._aws.call("sqs", "receive_message", QueueUrl=self._url, **_POLL)
        except AwsError as error:
            queue = f"--interruption-queue {name} in {self._aws.region}"
            raise ProviderError(f"spot warnings are not heard, as {queue} cannot be read: {error}") from error
        await asyncio.gather(*map(self._consume, reply.get("Messages", ())))
        return timedelta(0)

    async def _consume(self, queued: Json) -> None:
        """Handles a message and deletes it. After a failure it stays, and the queue delivers it again."""
        log, message = self._host.log, read_message(queued.get("Body", ""))
        self._received.labels(message.interruption.kind).inc()
        if message.problem:
            log.warning("dropped a malformed interruption message", id=queued["MessageId"], error=message.problem)
        try:
            for claim in filter(None, map(self._inventory.claim_of, message.instance_ids)):
                await self._act(claim, message.interruption)
            await self._aws.call("sqs", "delete_message", QueueUrl=self._url, ReceiptHandle=queued["ReceiptHandle"])
        except (ApiError, AwsError) as error:
            log.error("failed handling an interruption message", id=queued["MessageId"], error=str(error))
            return
        self._deleted.inc()
        if message.sent_at:
            self._waited.observe(max(0, (self._host.clock.now() - message.sent_at).total_seconds()))

    async def _act(self, claim: NodeClaim, interruption: InterruptionType) -> None:
        host, labels = self._host, claim.metadata.labels
        if interruption is SPOT_INTERRUPTED:
            lost = OfferingKey(labels.get(keys.INSTANCE_TYPE, ""), labels.get(keys.ZONE, ""), keys.SPOT)
            host.controllers.unavailable([lost])
        if interruption is RESERVATION_INTERRUPTED:
            self._exhaust(labels.get(ec2.RESERVATION_ID, ""))
        if claim.deleting and interruption is TERMINATED:  # the echo of our own termination
            return
        announce(host, claim, interruption)
        if interruption is not REBALANCE:
            await host.controllers.interrupt(claim, interruption.kind, interruption.meaning)


CHECK_EVERY = timedelta(minutes=1)
ASK_AGAIN_AFTER = timedelta(minutes=15)
FAILING_FOR = timedelta(minutes=2)
_EVENT = "EventStatus"
_INTERRUPTIONS = {
    "InstanceStatus": InterruptionType("instance_status", "InstanceUnhealthy", "the instance fails its status check"),
    "SystemStatus": InterruptionType(
        "system_status", "InstanceUnhealthy", "the instance's host fails its status check"
    ),
    _EVENT: SCHEDULED_CHANGE._replace(kind="event_status"),
}
# Filters are ANDed, so each takes a call.
_FILTERS = {
    "instance-status.status": ["impaired"],
    "system-status.status": ["impaired"],
    "event.code": ["instance-reboot", "system-reboot", "system-maintenance", "instance-retirement", "instance-stop"],
}
_PAST = ("[Completed]", "[Canceled]")  # such events stay listed for up to a week


class StatusCheckPoller:
    """Polls EC2's status checks, and deletes the claims of unhealthy instances."""

    def __init__(self, aws: AwsClient, host: Host, inventory: InstanceInventory) -> None:
        self._aws, self._host, self._inventory = aws, host, inventory
        self._counted: set[tuple[str, str]] = set()
        self._denied = False
        self._unhealthy = host.metrics.counter(
            "karpenter_interruption_instance_status_unhealthy_total", "Instances found unhealthy.", ["category"]
        )

    async def check(self) -> timedelta:
        try:
            found = await self._read()
        except AwsDenied as error:
            if error.code != "UnauthorizedOperation":  # the credentials are at fault, rather than the policy
                raise
            if not self._denied:
                self._host.log.warning(f"status checks are off until the role allows {error.action}", error=str(error))
            self._denied = True
            return ASK_AGAIN_AFTER
        self._denied = False
        self._counted &= found
        for id_, category in sorted(found):
            try:
                await self._act(id_, category)
            except ApiError as error:
                self._host.log.error("failed replacing an unhealthy instance", id=id_, error=str(error))
        return CHECK_EVERY

    async def _read(self) -> set[tuple[str, str]]:
        """The current faults, each as an instance's ID and a category."""
        found: set[tuple[str, str]] = set()
        for name, values in _FILTERS.items():
            wanted = filters({name: values})
            for status in await self._aws.items("ec2", "describe_instance_status", "InstanceStatuses", Filters=wanted):
                found.update((status["InstanceId"], category) for category in _faults(status, self._host.clock.now()))
        return found

    async def _act(self, id_: str, category: str) -> None:
        claim, interruption = self._inventory.claim_of(id_), _INTERRUPTIONS[category]
        if claim is None or self._inventory.in_shifted_zone(claim):
            return
        if (id_, category) not in self._counted:
            self._counted.add((id_, category))
            self._unhealthy.labels(category).inc()
            announce(self._host, claim, interruption)
        # The kubelet of an unreachable instance would never finish a drain.
        await self._host.controllers.interrupt(claim, interruption.kind, interruption.meaning, force=category != _EVENT)


def _faults(status: Json, now: datetime) -> Iterator[str]:
    for category in ("InstanceStatus", "SystemStatus"):
        failed = (check for check in status.get(category, {}).get("Details", ()) if check["Status"] == "failed")
        if any(now - check.get("ImpairedSince", now) >= FAILING_FOR for check in failed):
            yield category
    if any(not event.get("Description", "").startswith(_PAST) for event in status.get("Events", ())):
        yield _EVENT


_AS_ON_DEMAND = {keys.CAPACITY_TYPE: keys.ON_DEMAND, **dict.fromkeys(sorted(labels.OF_RESERVATIONS))}


async def follow_reservations(aws: AwsClient, host: Host, inventory: InstanceInventory) -> None:
    """Drains nodes whose capacity block is ending, and relabels as on-demand those whose reservation has ended."""
    claims = {
        id_: claim
        for id_, claim in inventory.claims().items()
        if claim.metadata.labels.get(keys.CAPACITY_TYPE) == keys.RESERVED and not claim.deleting
    }
    expiring = await _expiring_blocks(aws, claims.values(), host.clock.now())
    for claim in claims.values():
        if (reservation := claim.metadata.labels.get(ec2.RESERVATION_ID)) in expiring:
            why = f"capacity block {reservation} is about to end"
            await host.controllers.interrupt(claim, "capacity_block_expired", why)
    for id_, instance in (await inventory.describe(list(claims))).items():
        if instance.state == "running" and not instance.reservation_id:
            inventory.known[id_] = instance
            await _relabel(host, claims[id_])


async def _expiring_blocks(aws: AwsClient, claims: Iterable[NodeClaim], now: datetime) -> set[str]:
    """The IDs of the blocks that are about to end. EC2 is asked, since a class may no longer select one."""
    held = (claim.metadata.labels for claim in claims)
    ids = {each.get(ec2.RESERVATION_ID, "") for each in held if each.get(labels.RESERVATION_TYPE) != "default"}
    found = await selection.reservations(aws, [ec2.ReservationTerm(id=id_) for id_ in sorted(ids - {""})], now)
    return {reservation.id for reservation in found if reservation.state == "expiring"}


async def _relabel(host: Host, claim: NodeClaim) -> None:
    with suppress(NotFound):
        # The node first: the claim's label is what brings us back after a crash.
        for node in host.store.nodes_of(claim):
            await host.api.patch(NODE, node.name, {"metadata": {"uid": node.metadata.uid, "labels": _AS_ON_DEMAND}})
        await host.api.patch(NODE_CLAIM, claim.name, {"metadata": {"uid": claim.metadata.uid, "labels": _AS_ON_DEMAND}})
        host.log.info("a reserved node is now on-demand", NodeClaim={"name": claim.name})
