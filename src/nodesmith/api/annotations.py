"""The records that nodesmith keeps in annotations, and the one codec that reads and writes them.

Users' clusters hold these, so a field may be added, with a default, but none may change.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from nodesmith.api import keys
from nodesmith.api.core.quantity import Resources
from nodesmith.api.meta import Moment, Object, Record

R = TypeVar("R", bound=msgspec.Struct)


def encode(record: msgspec.Struct) -> str:
    return msgspec.json.encode(record).decode()


def decode(text: str, type_: type[R]) -> R | None:
    """Returns the record, or None if it cannot be read or is of another version. Anybody may have edited it."""
    try:
        return msgspec.json.decode(text, type=type_) if text else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _is_in_range(value: object) -> bool:
    """Whether its times and numbers are far enough from their types' ends to calculate with."""
    match value:
        case datetime():
            return 1000 < value.year < 9000
        case int():
            return abs(value) < 2**63
        case msgspec.Struct():
            return all(map(_is_in_range, msgspec.structs.astuple(value)))
        case tuple() | dict():
            return all(map(_is_in_range, value.values() if isinstance(value, dict) else value))
    return True


@dataclass(frozen=True)
class Annotation(Generic[R]):
    """An annotation whose value is a record in JSON."""

    key: str
    type: type[R]

    def read(self, obj: Object | None) -> R | None:
        return self.parse(obj.metadata.annotations.get(self.key, "")) if obj else None

    def parse(self, text: str) -> R | None:
        record = decode(text, self.type)
        return record if record and _is_in_range(record) else None

    def entry(self, record: R) -> dict[str, str]:
        return {self.key: encode(record)}


class MoveRecord(Record, frozen=True):
    """The move that is removing a claim."""

    version: Literal[1]
    id: str
    reason: str
    began: Moment
    replacements: tuple[str, ...]
    """The claims that it began by launching."""
    awaited: tuple[str, ...] = ()
    """Other claims that it waits for."""
    avoided: tuple[str, ...] = ()
    saving: float = 0.0
    price: float = 0.0
    """Dollars an hour for all the sources that it began with."""
    drains: bool = False
    forced: bool = False
    steered: bool = False
    unready: bool = False
    evicting: bool = False
    idle_since: Moment | None = None
    """The first restart since which it has made no progress."""
    steps_left: int = 0
    """The pods on its sources and the replacements that were starting, at that restart."""


class Backoff(Record, frozen=True):
    """How often moves of a claim have rolled back, and when the next may start."""

    version: Literal[1]
    failures: Annotated[int, msgspec.Meta(ge=1)]
    until: Moment
    cause: str


class IdleRecord(Record, frozen=True):
    """The share of a claim's node that no workload asks for, and since when on average that room has been unused."""

    version: Literal[1]
    share: Annotated[float, msgspec.Meta(ge=0, le=1)]
    since: Moment


class RecentMovesRecord(Record, frozen=True):
    """The workloads whose pods were lately evicted from a pool's nodes, each with the time when that is forgotten."""

    version: Literal[1]
    workloads: dict[str, Moment]


class SurgeRecord(Record, frozen=True):
    """The names of a replacement's sources, and its pool's limits when it was launched."""

    version: Literal[1]
    sources: tuple[str, ...]
    limits: Resources


class Owner(Record, frozen=True):
    """A ReplicaSet, StatefulSet or Job with a pod on a move's source."""

    kind: str
    key: str
    uid: str
    pods: int
    """How many active pods it had when the move began, or has wanted since if that is fewer."""


class OwnersRecord(Record, frozen=True):
    """The owners of a source's pods, until each has as many pods again."""

    version: Literal[1]
    owners: tuple[Owner, ...]


class DrainRecord(Record, frozen=True):
    """When the pods that tolerate the disruption taint were evicted, in whole seconds like a creation time."""

    version: Literal[1]
    last_call: Moment


class DetachRecord(Record, frozen=True):
    """What a detached pod had, and until when it waits for its successor."""

    version: Literal[1]
    hash: str
    """Its `pod-template-hash` label."""
    replica_set: str
    replica_set_uid: str
    since: Moment
    deadline: Moment
    ready: int = 1
    """The Ready replicas that its Deployment had, and must have without it before it is evicted."""


class FailedSuccessor(Record, frozen=True):
    """A pod template whose successor did not become Ready in time."""

    hash: str
    """Its `pod-template-hash`, if it has one."""
    until: Moment
    timeout_seconds: int = 0
    """The `drain-timeout` that it passed after its predecessor had gone. It is 0 if that was detached, and ran on."""


class FailedSuccessorsRecord(Record, frozen=True):
    """By workload, the failures on a pool's nodes that are still remembered."""

    version: Literal[1]
    workloads: dict[str, FailedSuccessor]


class PlannedPodsRecord(Record, frozen=True):
    """How many pods of each kind a claim was bought for, by a digest of their needs."""

    version: Literal[1]
    pods: dict[str, int]
    unusual: dict[str, int] = {}  # noqa: RUF012
    """The same pods again, as far as tolerations or other pods' rules set them apart."""


class HashDispute(Record, frozen=True):
    """The hash that Karpenter had left on a pool, and the one that its template had."""

    found: str
    computed: str


class Takeover(Record, frozen=True):
    """What nodesmith found when it first saw a pool."""

    version: Literal[1]
    taken_over_at: Moment | None = None
    """Absent for a pool that was never Karpenter's."""
    disputed_hash: HashDispute | None = None


class FailedNode(Record, frozen=True):
    """A new node of a roll on which pods did not become Ready."""

    claim: str
    image: str
    what: str


class UnreadyPod(Record, frozen=True):
    """A pod that has yet to become Ready on a new node of a roll."""

    uid: str
    since: Moment


class RollRecord(Record, frozen=True):
    """The new nodes that have failed in a row. It counts only for the template that they were launched from."""

    version: Literal[1]
    template: str
    class_generation: int
    failures: tuple[FailedNode, ...]
    unready: tuple[UnreadyPod, ...] = ()
    """One for each of the first few nodes that have got pods since the last one passed."""

    @property
    def halted(self) -> bool:
        return len(self.failures) >= FAILURES_TO_HALT


FAILURES_TO_HALT = 3  # one or two nodes may fail by chance

# On NodeClaims
MOVE = Annotation(keys.MOVE, MoveRecord)
BACKOFF = Annotation(keys.BACKOFF, Backoff)
IDLE = Annotation(keys.IDLE, IdleRecord)
SURGE = Annotation(keys.SURGE, SurgeRecord)
OWNERS = Annotation(keys.OWNERS, OwnersRecord)
DRAIN = Annotation(keys.DRAIN, DrainRecord)
PLANNED_FOR = Annotation(keys.PLANNED_FOR, PlannedPodsRecord)
# On NodePools. The controller's status holds the planners' own types, and is declared beside them.
TAKEOVER = Annotation(keys.TAKEOVER, Takeover)
ROLL = Annotation(keys.ROLL, RollRecord)
RECENT_MOVES = Annotation(keys.RECENT_MOVES, RecentMovesRecord)
FAILED_SUCCESSORS = Annotation(keys.FAILED_SUCCESSORS, FailedSuccessorsRecord)
# On pods
DETACHED = Annotation(keys.DETACHED, DetachRecord)
