"""What the events that EventBridge puts on the interruption queue mean."""

from datetime import datetime
from typing import NamedTuple

import msgspec
from msgspec import Struct, field


class InterruptionType(NamedTuple):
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

_STATE_CHANGE = "EC2 Instance State-change Notification"
_BY_STATE = {"stopping": STOPPED, "stopped": STOPPED, "shutting-down": TERMINATED, "terminated": TERMINATED}
_BY_DETAIL_TYPE = {
    "EC2 Spot Instance Interruption Warning": SPOT_INTERRUPTED,
    "EC2 Instance Rebalance Recommendation": REBALANCE,
    "EC2 Capacity Reservation Instance Interruption Warning": RESERVATION_INTERRUPTED,
}


class InterruptionMessage(NamedTuple):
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
