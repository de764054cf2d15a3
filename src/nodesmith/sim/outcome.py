"""What a simulation found. Its JSON form is what `nodesmith simulate -o json` prints, so a key may never change."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from nodesmith.api.reasons import Reason
from nodesmith.cluster.totals import Amounts, ExtraCost

Event = Literal["step", "move", "rollback", "launch", "evict", "preempt", "remove", "terminate"]


class _Part(Struct, frozen=True, rename="camel"):
    pass


class SimulationCost(_Part, frozen=True):
    before: float
    after: float
    peak: float
    """These three are dollars an hour."""
    total: float
    """Dollars over the run."""
    extras: ExtraCost = ExtraCost()
    """Of the total."""


class NodeSummary(_Part, frozen=True):
    name: str
    node_pool: str
    instance_type: str
    zone: str
    capacity_type: str
    price: float | None
    """None for a node that is not in the bill."""
    pods: int
    requested: Amounts = Amounts()
    allocatable: Amounts = Amounts()
    """Zero for an instance whose node has not joined."""
    extras: ExtraCost = ExtraCost()
    """Of its price."""


class StayingNode(_Part, frozen=True):
    node: str
    reasons: list[Reason]


class PendingTimes(_Part, frozen=True):
    """Seconds from a pod's creation until it had a node, or was deleted, or the run ended."""

    pods: int
    total: float
    median: float
    p95: float
    longest: float


class WaitingObject(_Part, frozen=True):
    object: str
    message: str


class Violation(_Part, frozen=True):
    promise: str
    message: str
    time: datetime


class TimelineEntry(_Part, frozen=True, omit_defaults=True):
    second: float
    event: Event
    cost: float
    """Dollars an hour, just after it."""
    message: str = ""
    node: str = ""
    pod: str = ""
    instance_type: str = ""
    zone: str = ""
    capacity_type: str = ""


class Outcome(_Part, frozen=True):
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
