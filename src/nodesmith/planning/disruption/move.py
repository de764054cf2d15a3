"""Moves: remove these nodes, launch those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, UNDERUTILIZED
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.disruption.objective import BalancedScorer
from nodesmith.planning.launch.launches import Launch


@dataclass(frozen=True)
class Move:
    reason: str
    """Empty, Underutilized or Drifted."""
    sources: tuple[NodeState, ...]
    launches: tuple[Launch, ...] = ()
    waves: tuple[tuple[Pod, ...], ...] = ()
    """As things stand now. Each wave is proved again before it is evicted."""
    saving: float = 0.0
    """Dollars an hour, node fees included. Drift may cost money."""
    awaited: tuple[str, ...] = ()
    """Claims already on their way whose room it counts on."""
    shunned: frozenset[str] = frozenset()
    """Nodes that are to go soon, where its pods should not land."""
    forced: bool = False
    seats: Mapping[NodeState, Sequence[PodState]] = field(default_factory=dict)
    """On paper, the places of the pods that its launches are not for."""
    fenced: bool = False
    """Whether its waves rely on fences, and so are likely rather than proved."""
    steered: bool = False
    """Whether fences send each pod to the very launch that was planned for it."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """By `Balanced` pool, once `with_scores` has weighed it."""


def with_scores(cluster: Cluster, moves: Sequence[Move]) -> list[Move]:
    scales = BalancedScorer(cluster)

    def scores(move: Move) -> dict[str, float]:
        pools = dict.fromkeys(node.pool_name for node in move.sources)
        balanced = (name for name in pools if cluster.pools[name].spec.disruption.consolidation_policy == "Balanced")
        return {name: scales.score(name, move.sources, move.saving) for name in balanced}

    return [replace(move, scores=scores(move)) if move.reason == UNDERUTILIZED else move for move in moves]


@dataclass(frozen=True)
class Underway:
    """A running move, as the planners need to know it."""

    id: str
    reason: str
    sources: tuple[str, ...]
    """Node names."""
    replacements: tuple[str, ...] = ()
    """Claim names."""
    shunned: frozenset[str] = frozenset()
    forced: bool = False
    evicting: bool = False
    waiting_for: str = ""
    owed: tuple[Pod, ...] = ()
    """Evicted pods whose successors have not appeared."""
    successors: frozenset[str] = frozenset()
    """UIDs of those that have appeared and are not bound."""
    steered: bool = False
    fences: frozenset[str] = frozenset()
    """The nodes that are fenced for its latest wave."""

    @property
    def consolidates(self) -> bool:
        return self.reason != DRIFTED
