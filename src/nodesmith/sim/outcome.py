"""What a simulation found. Its JSON form is what `nodesmith simulate -o json` prints, so a key may never change."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from nodesmith.api.reasons import Reason
from nodesmith.cluster.totals import CpuAndMemory, DiskAndAddressCost

Event = Literal["step", "move", "rollback", "launch", "evict", "preempt", "remove", "terminate"]
DETACHED_MESSAGE = "detached, so its successor starts first"  # of an `evict` event


class _Part(Struct, frozen=True, rename="camel"):
    pass


class SimulationCost(_Part, frozen=True):
    """What a run cost: in dollars an hour before, after and at its peak, and in dollars in all."""

    before: float
    after: float
    peak: float
    total: float
    extras: DiskAndAddressCost = DiskAndAddressCost()  # of the total


class NodeSummary(_Part, frozen=True):
    """A node at the start or the end of a run."""

    name: str
    node_pool: str
    instance_type: str
    zone: str
    capacity_type: str
    price: float | None  # None for a node that is not in the bill
    pods: int
    requested: CpuAndMemory = CpuAndMemory()
    allocatable: CpuAndMemory = CpuAndMemory()  # zero for an instance whose node has not joined
    extras: DiskAndAddressCost = DiskAndAddressCost()  # of its price


class StayingNode(_Part, frozen=True):
    """A node that is still there at the end, with the controller's reasons."""

    node: str
    reasons: list[Reason]


class PendingTimes(_Part, frozen=True):
    """How many seconds pods waited from their creation until they had a node, were deleted, or the run ended."""

    pods: int
    total: float
    median: float
    p95: float
    longest: float


class WaitingObject(_Part, frozen=True):
    """A pod, buffer or workload that still waits at the end, and why."""

    object: str
    message: str


class Violation(_Part, frozen=True):
    """A promise that a checker saw broken."""

    promise: str
    message: str
    time: datetime


class TimelineEntry(_Part, frozen=True, omit_defaults=True):
    """One thing that happened during a run."""

    second: float
    event: Event
    cost: float  # dollars an hour, just after it
    message: str = ""
    node: str = ""
    pod: str = ""
    instance_type: str = ""
    zone: str = ""
    capacity_type: str = ""


class Outcome(_Part, frozen=True):
    """The result of a simulation."""

    start: datetime
    seconds: float
    seed: int
    prices: str
    launches: int
    deletions: int
    evictions: int
    preemptions: int
    rebuys: int
    rollbacks: int
    cost: SimulationCost
    time_pending: PendingTimes
    nodes: list[NodeSummary]
    pending_pods: list[str]
    waiting: list[WaitingObject]
    violations: list[Violation]
    warnings: list[str]
    timeline: list[TimelineEntry]
    nodes_before: list[NodeSummary] = field(default_factory=list)
    staying: list[StayingNode] = field(default_factory=list)
