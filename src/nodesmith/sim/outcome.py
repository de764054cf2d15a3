"""What a simulation found. Its JSON form is what `nodesmith simulate -o json` prints, so a key may never change."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from nodesmith.api.reasons import Reason
from nodesmith.cluster.totals import CpuAndMemory, DiskAndAddressCost

Event = Literal["step", "move", "rollback", "launch", "evict", "preempt", "remove", "terminate"]
EvictionPrice = float | Literal["default"]
LONG_WAIT_SECONDS = 900  # the default initialize-timeout, so a longer wait is not for a node to start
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


class FailedJob(_Part, frozen=True):
    """A Job that failed during a run, or a lost pod that runs once and has no Job."""

    name: str
    second: float
    reason: str


class WorkloadHarm(_Part, frozen=True):
    """What a run did to one workload."""

    workload: str  # such as deployment/shop/web
    moves: int = 0
    """Its pods that the controller evicted or deleted, or had an operator move."""
    lost_pods: int = 0
    """Those that were preempted, or went down with a node."""
    seconds_down: float | None = None
    """With no Ready replica, apart from the starts that succeeded. None for Jobs and DaemonSets."""
    seconds_starting: float | None = None
    """Until its first Ready replica, once it was created or scaled up from zero."""
    long_waits: int = 0
    """Its pods that waited over LONG_WAIT_SECONDS for a node."""
    failed_jobs: int = 0
    completed_jobs: int = 0
    failures: list[FailedJob] = field(default_factory=list)

    @property
    def severity(self) -> tuple[float, ...]:
        """A sort key that is greater for worse harm, and all zeros for none."""
        return self.failed_jobs, self.seconds_down or 0, self.long_waits, self.moves + self.lost_pods


class Harm(_Part, frozen=True):
    """What a run did to the workloads, the worst hit first. The totals leave out DaemonSets, but for their own."""

    moves: int = 0
    lost_pods: int = 0
    seconds_down: float = 0.0
    long_waits: int = 0
    failed_jobs: int = 0
    completed_jobs: int = 0
    daemon_set_evictions: int = 0
    workloads: list[WorkloadHarm] = field(default_factory=list)
    daemon_sets: list[WorkloadHarm] = field(default_factory=list)

    @property
    def harmed(self) -> list[WorkloadHarm]:
        return [workload for workload in self.workloads if any(workload.severity)]


class NodeLifetime(_Part, frozen=True):
    """How long a node lived, until it was removed or the run ended."""

    node: str
    instance_type: str
    seconds: float
    removed: bool


class NodeLifetimes(_Part, frozen=True):
    """The nodes' lifetimes. The three figures are seconds, of the removed nodes alone, or None if there were none."""

    shortest: float | None = None
    median: float | None = None
    longest: float | None = None
    nodes: list[NodeLifetime] = field(default_factory=list)


class RecordedSummary(_Part, frozen=True):
    """The real cluster's figures over the time of a run. None is what the metrics did not have."""

    source: str
    prices: str
    seconds: float  # less than the run's, if the record ends first
    cost: SimulationCost | None
    launches: int | None
    deletions: int | None
    evictions: int | None
    cost_over_time: list[tuple[float, float]]  # a second, and dollars an hour from then on
    node_lifetimes: list[float]  # in seconds, of the nodes that went
    gap_seconds: float
    notes: list[str]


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
    harm: Harm = field(default_factory=Harm)
    node_lifetimes: NodeLifetimes = field(default_factory=NodeLifetimes)
    recorded: RecordedSummary | None = None
    """What really happened, if the Scenario says."""


class ComparedRun(_Part, frozen=True):
    """One simulation of a comparison. It has either an outcome or an error."""

    name: str
    variant: str
    eviction_price: EvictionPrice | None = None
    """None leaves the pools' own."""
    error: str | None = None
    outcome: Outcome | None = None


class Comparison(_Part, frozen=True):
    """The result of simulating several variants, of which at least one ran."""

    runs: list[ComparedRun]
    recorded: RecordedSummary | None = None

    @property
    def outcomes(self) -> list[Outcome]:
        return [run.outcome for run in self.runs if run.outcome]
