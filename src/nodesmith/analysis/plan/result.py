"""A plan. Its JSON form is what `nodesmith plan -o json` prints, so a key may never change.

Prices are dollars an hour, with disks and addresses, and without the pools' node fees. Pods are `namespace/name`.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from nodesmith.api.reasons import Reason
from nodesmith.cluster.totals import CpuAndMemory, DiskAndAddressCost

Proof = Literal["proved", "fenced", "stepwise", "forced"]


class PlanResultBase(Struct, frozen=True, rename="camel"):
    """A part of a JSON result."""


class DiskAndAddressTotals(PlanResultBase, frozen=True):
    """What disks and addresses make up of each figure of a cost."""

    before: DiskAndAddressCost = DiskAndAddressCost()
    after: DiskAndAddressCost = DiskAndAddressCost()
    settled: DiskAndAddressCost = DiskAndAddressCost()


class Cost(PlanResultBase, frozen=True):
    """The bill at a plan's three moments."""

    before: float
    after: float
    """Once the launches and moves that start now are done."""
    settled: float
    """Once the later rounds are done too, if the workload holds still."""
    lower_bound: float
    """No fleet that the pools allow runs the same pods for less."""
    extras: DiskAndAddressTotals = DiskAndAddressTotals()


class NodeCounts(PlanResultBase, frozen=True):
    """The number of nodes at a plan's three moments."""

    before: int
    after: int
    settled: int


class PoolCost(PlanResultBase, frozen=True):
    """One pool's bill and nodes."""

    name: str
    before: float
    after: float
    settled: float
    nodes: NodeCounts


class TypeCount(PlanResultBase, frozen=True):
    """The nodes of one instance type and capacity type."""

    instance_type: str
    capacity_type: str
    nodes: NodeCounts


class PlannedLaunch(PlanResultBase, frozen=True, omit_defaults=True):
    """A node that would be launched."""

    name: str
    """Made up, since a real node gets its name at launch."""
    node_pool: str
    instance_type: str
    zone: str
    capacity_type: str
    price: float
    pods: list[str]
    static: bool = False
    """Whether it is for its pool's replicas, and would be launched without any pod."""
    buffers: dict[str, int] = field(default_factory=dict)
    """By CapacityBuffer, how many places it keeps."""
    extras: DiskAndAddressCost = DiskAndAddressCost()
    """Of its price."""


class Removal(PlanResultBase, frozen=True):
    """A node that is deleted outside any move, whatever the budgets say."""

    node: str
    reason: Reason
    """Its code is ScaledDown or Unhealthy."""
    saving: float
    waits_for: list[Reason]
    """The PDBs and annotations that hold up its drain. If there are any, it stays in the bill."""
    lost: list[str]


class ReplicaGoingDown(PlanResultBase, frozen=True):
    """A workload's last Ready replica that is evicted before its successor has started."""

    pod: str
    why: str


class PlannedMove(PlanResultBase, frozen=True):
    """A move that would start."""

    reason: str
    """Empty, Underutilized or Drifted."""
    remove: list[str]
    launches: list[PlannedLaunch]
    waves: list[list[str]]
    proof: Proof
    """A `stepwise` or `forced` move lists its pods as one wave, which is no order of eviction."""
    saving: float
    """Drift may cost money."""
    causes: list[Reason]
    """In what ways its nodes have drifted."""
    waits_for: Reason | None
    """The takeover grace, if `run` would wait for its end."""
    lost: list[str]
    """Its pods that have no controller to start them again."""
    eviction_cost: float = 0.0
    """Dollars, once. It is what a consolidation's saving is weighed against, and is in no bill."""
    successor_first: list[str] = field(default_factory=list)
    """Its pods that run on until their successors are available."""
    goes_down: list[ReplicaGoingDown] = field(default_factory=list)

    @property
    def evictions(self) -> int:
        return sum(map(len, self.waves))


class Round(PlanResultBase, frozen=True):
    """The launches, moves and removals that can start together."""

    launches: list[PlannedLaunch]
    moves: list[PlannedMove]
    cost: float
    """Once it is done."""
    removals: list[Removal] = field(default_factory=list)
    due: datetime | None = None
    """About when its waits are over. Slow launches and drains delay it."""

    @property
    def evictions(self) -> int:
        return sum(move.evictions for move in self.moves)


class WaitingNode(PlanResultBase, frozen=True):
    """A node that waits now, until a move pays for its evictions, or for a Job or a rollout."""

    node: str
    reason: Reason
    goes: datetime | None
    """When the round that removes it is due. None if it is still there at the end."""


def removal_times(rounds: Iterable[Round]) -> dict[str, datetime | None]:
    """Returns for each node that a move removes when its round is due."""
    return {name: round_.due for round_ in rounds for move in round_.moves for name in move.remove}


class Unschedulable(PlanResultBase, frozen=True):
    """A pod for which nothing would be launched."""

    pod: str
    reasons: list[Reason]


class NodeLoad(PlanResultBase, frozen=True):
    """What a node runs."""

    pods: int
    """Without DaemonSets' and static pods."""
    requested: CpuAndMemory
    """With them."""


class PlannedNode(PlanResultBase, frozen=True):
    """A node at a plan's three moments."""

    name: str
    node_pool: str
    instance_type: str
    zone: str
    capacity_type: str
    price: float | None
    """None for a node that is not ours, which is in no bill or count."""
    allocatable: CpuAndMemory
    before: NodeLoad | None
    """None if it is yet to be launched."""
    after: NodeLoad | None
    settled: NodeLoad | None
    """These two are None if the node is not there by then."""
    reasons: list[Reason]
    """Why it is still there at the end. Empty if it is not, or if the search stopped before it came to the node."""
    extras: DiskAndAddressCost = DiskAndAddressCost()
    """Of its price."""


class OptIn(PlanResultBase, frozen=True):
    """What the annotation `successor-first` on some PDBs would save, at the end of the plan."""

    pdbs: list[str]
    nodes: list[str]
    """Those that would go."""
    saving: float
    """Less the price of their replacements."""
    beyond_the_plan: bool = True
    """False if the plan stopped early, so that its further moves might save some of that too."""


class Blocker(PlanResultBase, frozen=True):
    """One rule that keeps nodes, and that the user could lift."""

    reason: Reason
    nodes: list[str]
    cost: float
    """The price of those nodes. A node counts for every rule that holds it."""
    idle: float
    """The part of that price which pays for CPU and memory that no workload requests."""
    opt_in: OptIn | None = None
    """For a PDB that a successor could pass, unless the effort did not suffice to work it out."""


class DriftedNodes(PlanResultBase, frozen=True):
    """The nodes that have drifted for one cause."""

    cause: Reason
    nodes: list[str]


class Concentration(PlanResultBase, frozen=True):
    """A node or zone that has more than half of a workload's replicas or of the bill, once the plan has settled."""

    of: str
    """`bill`, or a workload such as `deployment/shop/web`."""
    domain: str
    """`node` or `zone`."""
    name: str
    held: float
    total: float
    """These two are replicas, or dollars an hour."""
    share_before: float | None
    """The most that any one node or zone has now, from 0 to 1. None if nothing runs yet."""


class Plan(PlanResultBase, frozen=True, kw_only=True):
    """The result of `nodesmith plan`."""

    unsupported: list[Reason] = field(default_factory=list)
    """The pools and classes with fields that cannot be applied. They launch nothing, and no move takes their nodes."""
    time: datetime
    prices: str
    """Where they come from, in words."""
    cost: Cost
    node_count: NodeCounts
    launches: list[PlannedLaunch]
    """For static pools, for pods that wait or whose nodes are being deleted, and for buffers."""
    moves: list[PlannedMove]
    """Those that the budgets let start now."""
    later: list[Round]
    """Each round starts when it is due and the one before it is done, if the workload holds still."""
    complete: bool
    """Whether the search ended because nothing was left to do, and not for want of steps."""
    unschedulable: list[Unschedulable]
    blockers: list[Blocker]
    """The costliest first."""
    pools: list[PoolCost]
    types: list[TypeCount]
    nodes: list[PlannedNode]
    notices: list[str]
    drift: list[DriftedNodes] = field(default_factory=list)
    """Every drifted node, whether or not it can go."""
    removals: list[Removal] = field(default_factory=list)
    """Scale-downs and repairs that start now."""
    waiting: list[WaitingNode] = field(default_factory=list)
    """The first to go first."""
    opt_in: OptIn | None = None
    """For all the PDBs that a successor could pass, if that saves anything."""
    concentrations: list[Concentration] = field(default_factory=list)

    @property
    def rounds(self) -> list[Round]:
        """What starts now, and then the later ones."""
        return [Round(self.launches, self.moves, self.cost.after, self.removals, self.time), *self.later]

    @property
    def launched(self) -> float:
        """The price of the launches outside moves, in all rounds."""
        launches = (*self.launches, *(launch for round_ in self.later for launch in round_.launches))
        return sum(launch.price for launch in launches)

    @property
    def launched_for(self) -> str:
        """What those launches are for, in words."""
        launches = (*self.launches, *(launch for round_ in self.later for launch in round_.launches))
        ends = {"static pools" if one.static else "buffers" if one.buffers else "waiting pods" for one in launches}
        *first, last = sorted(ends, reverse=True) or [""]
        return f"{', '.join(first)} and {last}" if first else last

    @property
    def saved(self) -> float:
        """What the moves and deletions take off the bill."""
        return round(self.cost.before + self.launched - self.cost.settled, 6)
