"""An explanation. Its JSON form is what `nodesmith explain -o json` prints, so a key may never change."""

from datetime import datetime

from msgspec import Struct, field

from nodesmith.analysis.plan.result import Blocker, NodeLoad, OptIn, PlanResultBase
from nodesmith.api.reasons import Reason
from nodesmith.cluster.totals import CpuAndMemory, DiskAndAddressCost


class _Item(Struct, frozen=True, rename="camel", tag_field="kind"):
    name: str
    summary: str
    reasons: list[Reason]


class NodeExplanation(_Item, frozen=True, tag="node"):
    """A node's explanation."""

    node_pool: str
    instance_type: str
    zone: str
    capacity_type: str
    price: float | None
    """Dollars an hour, or None for a node that is not ours."""
    allocatable: CpuAndMemory
    load: NodeLoad
    going: bool
    """Whether a move, a scale-down or a repair that starts now removes it."""
    saving: float | None
    """Dollars an hour, if nothing held it and it alone were removed. None if that was not worked out."""
    extras: DiskAndAddressCost = DiskAndAddressCost()
    """Of its price."""
    departures: list[Reason] = field(default_factory=list)
    """How its last Ready replicas would be moved. Only for a node that was asked about."""


class PodExplanation(_Item, frozen=True, tag="pod"):
    """A pod's explanation."""

    node: str | None
    """Where it runs."""
    destination: str | None
    """Where the plan puts it, if it waits or is to be evicted."""
    refusals: dict[str, Reason] = field(default_factory=dict)
    """By name, why each node refuses it. Only for a waiting pod that was asked about."""
    departure: Reason | None = None
    """How it would be moved, if it is a Ready replica on one of our nodes."""


class Allowance(PlanResultBase, frozen=True):
    """What a pool's budgets allow for one reason."""

    reason: str
    allowed: int | None
    """How many nodes may be going at once. None is no limit."""
    going: int
    changes_at: datetime | None
    allowed_then: int | None


class BudgetWindow(PlanResultBase, frozen=True):
    """One entry of `spec.disruption.budgets`."""

    nodes: str
    reasons: list[str] | None
    schedule: str | None
    duration: str | None
    active: bool
    changes_at: datetime | None


class PoolExplanation(_Item, frozen=True, tag="nodepool"):
    """A pool's explanation."""

    allowances: list[Allowance]
    budgets: list[BudgetWindow]
    time_zone: str = "UTC"
    """Of the budgets' schedules."""
    replicas: int | None = None
    overlays: list[str] = field(default_factory=list)
    """The NodeOverlays that match something it could launch, the heaviest first."""
    registration_healthy: bool | None = None
    """Its condition NodeRegistrationHealthy, if that is known."""
    eviction_price: float | None = None
    """Dollars. None if it consolidates no pods, or has none for the default to follow."""
    eviction_price_is_default: bool = True


class BufferExplanation(_Item, frozen=True, tag="capacitybuffer"):
    """A CapacityBuffer's explanation."""

    places: int = 0
    """For how many pods it asks."""
    nodes: dict[str, int] = field(default_factory=dict)
    """By node, how many of those have room now."""


class OverlayExplanation(_Item, frozen=True, tag="nodeoverlay"):
    """A NodeOverlay's explanation."""

    node_pools: list[str] = field(default_factory=list)
    """Those that could launch an offering which it matches."""
    nodes: list[str] = field(default_factory=list)


class WorkloadExplanation(_Item, frozen=True, tag="workload"):
    """A workload's explanation. Its name includes its own kind, as in `deployment/shop/web`."""

    ready: int
    cost: float
    """Dollars an hour: each pod's node's price, times the largest share that it requests of any resource."""
    pods: list[PodExplanation]
    nodes: list[NodeExplanation]
    """Those that its pods run on."""
    departures: list[Reason] = field(default_factory=list)
    """How its Ready replicas would be moved."""


Item = NodeExplanation | PodExplanation | PoolExplanation | BufferExplanation | OverlayExplanation | WorkloadExplanation


class Explanation(PlanResultBase, frozen=True):
    """The result of `nodesmith explain`."""

    time: datetime
    items: list[Item]
    blockers: list[Blocker]
    """The costliest first."""
    notices: list[str]
    opt_in: OptIn | None = None
    """For all the PDBs that a successor could pass, if that saves anything. Only the overview has it."""
