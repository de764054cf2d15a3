"""The move: nodes to remove, and where their pods will go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import Resources
from nodesmith.api.karpenter import DRIFTED
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.proof.search import Eviction


@dataclass
class PodPlacement:
    """Where a move's pods would go: on nodes to launch, or on existing ones."""

    launches: list[Launch] = field(default_factory=list)
    on_existing: dict[NodeState, list[PodState]] = field(default_factory=dict)
    """On the nodes that are not bought for it."""
    unplaced: dict[str, Reason] = field(default_factory=dict)
    """By the name of the source, why one of its pods has no place."""

    @property
    def cost(self) -> float:
        return sum(launch.price + launch.fee for launch in self.launches)


@dataclass(frozen=True, eq=False)
class Move:
    """The removal of some nodes, with the launches and evictions that it takes.

    It is the same type from the first estimate to the last eviction. Each step returns a copy that says more.
    """

    reason: str
    """Empty, Underutilized or Drifted."""
    sources: tuple[NodeState, ...] = ()
    """The nodes that it has yet to remove."""
    placement: PodPlacement = field(default_factory=PodPlacement)
    saving: float = 0.0
    """Dollars an hour, node fees included. Drift may cost money."""
    avoided: frozenset[str] = frozenset()
    """The names of nodes that its pods should stay off, such as those that are to go next."""
    forced: bool = False
    """Whether it deletes its sources without a drain, and leaves their pods to the termination."""
    steered: bool = False
    """Whether fences send each pod to the very launch that was planned for it."""

    # Set when a plan accepts it.
    waves: tuple[tuple[Pod, ...], ...] = ()
    """Its pods in the planned order of eviction. Each wave is proved again before it is evicted."""
    fenced: bool = False
    """Whether its waves rely on fences, and so are likely rather than proved."""
    replacements: tuple[str, ...] = ()
    """The names of the claims that it waits for: those already on their way, and its own once it has made them."""
    unready_sources: frozenset[str] = frozenset()
    """The names of the sources that were not Ready."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """Its score in each `Balanced` pool."""
    eviction_cost: float = 0.0
    """Dollars, at which the objective prices a consolidation's evictions."""

    # Set while it runs.
    id: str = ""
    began: datetime | None = None
    launched: tuple[str, ...] = ()
    """The names of the claims that it has made."""
    newcomers: frozenset[str] = frozenset()
    """The UIDs of the pods that have taken a place since it began, other than moves' successors."""
    extended: Resources = field(default_factory=dict)
    """The requests of the pods for which it has launched beyond its plan."""
    evicting: bool = False
    """Whether it has begun to evict."""
    rolling_back: bool = False
    waiting_for: str = ""
    awaiting_successor: tuple[Pod, ...] = ()
    """Evicted pods whose successors have not appeared."""
    successors: frozenset[str] = frozenset()
    """The UIDs of the successors that have appeared and are not bound."""
    fences: frozenset[str] = frozenset()
    """The names of the nodes that are fenced for its latest wave."""

    # Set within a trial, in which its pods are lifted off their nodes.
    to_evict: Sequence[Eviction] = ()
    awaiting_bind: Sequence[PodState] = ()
    """Successors that are not bound, and stand-ins for those that have not appeared."""

    @property
    def consolidates(self) -> bool:
        return self.reason != DRIFTED

    @property
    def committed(self) -> bool:
        """Whether it has launched or evicted anything, which going back would waste."""
        return self.evicting or bool(self.launched)

    @cached_property
    def source_names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.sources)

    @cached_property
    def planned_pods(self) -> set[str]:
        """The UIDs of the pods in its waves."""
        return {pod.metadata.uid for wave in self.waves for pod in wave}

    @property
    def launches(self) -> list[Launch]:
        return self.placement.launches

    @property
    def hosts(self) -> list[NodeState]:
        """The existing nodes that would take its pods."""
        return list(self.placement.on_existing)

    @property
    def bought(self) -> set[str]:
        """The instance types that it launches."""
        return {launch.offering.instance_type for launch in self.launches}

    @cached_property
    def evictions(self) -> int:
        return sum(len(node.workloads) for node in self.sources)

    @property
    def pods(self) -> list[PodState]:
        """The lifted pods, which need a place."""
        return [*self.awaiting_bind, *(eviction.pod for eviction in self.to_evict)]

    @cached_property
    def classes(self) -> set[PodClass]:
        return {pod.cls for pod in self.pods}
