"""What moves leave on NodeClaims."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Literal, TypeVar

import msgspec

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.karpenter import DISRUPTION_REASON, NodeClaim
from nodesmith.api.meta import Moment, Record
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.objective import asked_for

FIRST_BACKOFF = timedelta(minutes=5)
LONGEST_BACKOFF = timedelta(hours=6)
STILL_AS_FULL = 0.9

_R = TypeVar("_R", bound=Record)


class MoveRecord(Record, frozen=True):
    version: Literal[1]
    id: str
    reason: str
    began: Moment
    replacements: tuple[str, ...]


class Backoff(Record, frozen=True):
    version: Literal[1]
    failures: Annotated[int, msgspec.Meta(ge=1)]
    until: Moment
    cause: str


class Repacked(Record, frozen=True):
    version: Literal[1]
    pods: int
    """How many workloads the repacking left on the node."""
    cpu: int = 0
    memory: int = 0
    """What they requested, in millicores and bytes."""


def repacked_with(requests: Sequence[Resources]) -> Repacked:
    return Repacked(1, len(requests), *(sum(own.get(resource, 0) for own in requests) for resource in (CPU, MEMORY)))


def as_text(record: Record) -> str:
    return msgspec.json.encode(record).decode()


def record_on(claim: NodeClaim | None, key: str, type_: type[_R]) -> _R | None:
    """The record in that annotation, if there is one that can be read."""
    text = claim.metadata.annotations.get(key) if claim else None
    try:
        return msgspec.json.decode(text, type=type_) if text else None
    except msgspec.DecodeError:
        return None


def is_marked(claim: NodeClaim, nodes: Iterable[Node]) -> bool:
    tainted = any(among(DISRUPTED_TAINT, node.spec.taints) for node in nodes)
    return tainted or keys.MOVE in claim.metadata.annotations or claim.status.condition(DISRUPTION_REASON) is not None


def move_id_of(claim: NodeClaim) -> str:
    return record.id if (record := record_on(claim, keys.MOVE, MoveRecord)) else ""


def backoff_of(claim: NodeClaim | None) -> Backoff | None:
    return record_on(claim, keys.BACKOFF, Backoff)


def running_backoff(claim: NodeClaim | None, now: datetime) -> Backoff | None:
    return backoff if (backoff := backoff_of(claim)) and backoff.until > now else None


def is_as_repacked(node: NodeState) -> bool:
    """Whether a repacking filled the node, and it has no fewer pods now, nor much smaller ones."""
    if (then := record_on(node.claim, keys.REPACKED, Repacked)) is None:
        return False
    asked = asked_for(node)
    shrunk = asked.get(CPU, 0) < STILL_AS_FULL * then.cpu or asked.get(MEMORY, 0) < STILL_AS_FULL * then.memory
    return 0 < then.pods <= len(node.workloads) and not shrunk


def next_backoff(claim: NodeClaim, cause: str, now: datetime) -> Backoff:
    failures = last.failures if (last := backoff_of(claim)) else 0
    pause = min(FIRST_BACKOFF * 2 ** min(failures, 16), LONGEST_BACKOFF)
    return Backoff(1, failures + 1, (now + pause).replace(microsecond=0), cause[:512])
