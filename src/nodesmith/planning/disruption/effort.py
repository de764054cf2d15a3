"""How much work one plan's search may do, and what it keeps for the next plan. Losing that costs time, never safety."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Generic, NamedTuple, TypeVar

from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.budgets import BudgetWaits

LONGEST_KEPT = timedelta(hours=6)
EXPENSIVE_ANSWERS_KEPT = timedelta(minutes=5)  # long enough for the search to get round a busy cluster's other nodes
REPACKINGS_KEPT = timedelta(minutes=30)
CONGESTION_KEPT = timedelta(minutes=2)

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class SearchLimits:
    """The bounds on one plan's search. They count steps, so that a seed replays, and pending pods never wait long."""

    purchases: int = 60
    """How many times it may choose new nodes, which is its slowest step."""
    large_cluster: int = 500
    """With more nodes a plan is long already, so a merge counts as one purchase for each of its nodes."""
    purchases_for_single_nodes: int = 20
    """There merges leave so many, or those of the first pools would leave no node of the last judged."""
    pods: int = 15_000
    """How many pods a large search may try elsewhere, node by node."""
    proofs: int = 12
    """How many consolidations it may try to prove and start."""
    every_pair_up_to: int = 8
    """With no more candidates than this, it tries every pair."""
    thorough_up_to: int = 20
    """With more, it gives merges up sooner, keeps all answers longer, and first lets pending pods get their nodes."""
    compare_all_up_to: int = 60
    """With more, it searches independent pools apart, and starts with one bulk deletion or a repacking."""
    moves_to_compare: int = 24
    """If neither starts, it chooses among the first so many moves that it finds."""
    pods_in_a_deletion: int = 1500
    pods_in_a_repacking: int = 3000
    drift_attempts: int = 60
    """How many sets of drifted nodes it may try in each pool."""


class SearchEffort:
    """What one plan has left of its `SearchLimits`."""

    def __init__(self, limits: SearchLimits) -> None:
        self.limits = limits
        self._purchases: float = limits.purchases
        self._pods = limits.pods
        self.cut_short = False
        """Whether something was left untried, so that another plan is due."""

    @property
    def has_pods_left(self) -> bool:
        return self._pods > 0

    @property
    def has_purchases_left(self) -> bool:
        return self._purchases > 0

    def leave_untried(self) -> None:
        self.cut_short = True

    def spend_pods(self, count: int) -> None:
        self._pods -= count

    def spend_purchase(self, sources: int = 1, cluster_size: int = 0) -> bool:
        """Counts a purchase for so many sources, and returns whether there was one left."""
        large_merge = sources > 1 and cluster_size > self.limits.large_cluster
        left = self._purchases - (self.limits.purchases_for_single_nodes if large_merge else 0)
        if left > 0:
            self._purchases -= min(sources, left) if large_merge else 1
        return left > 0

    @contextmanager
    def unmetered(self) -> Iterator[None]:
        """Lifts the limit on purchases while one move is seen through, which must not stop halfway."""
        left, self._purchases = self._purchases, math.inf
        yield
        self._purchases = left


@dataclass(frozen=True)
class _Entry(Generic[Answer]):
    answer: Answer
    version: Hashable
    given_at: datetime
    expensive: bool


class TtlCache(Generic[Answer]):
    """A cache whose answers expire with age, or when the version of what they depend on changes.

    An expensive answer outlives its version a little, so that in a cluster that never holds still the search gets past
    it to the other nodes.
    """

    def __init__(self, longest: timedelta = LONGEST_KEPT) -> None:
        self._longest = longest
        self._entries: dict[Hashable, _Entry[Answer]] = {}
        self._version: Hashable = None
        self._now = datetime.min  # noqa: DTZ901

    def refresh(self, version: Hashable, now: datetime) -> None:
        """Drops the answers that have expired."""
        if version != self._version:
            self._version = version  # entries refer to this very object, which spares comparing them
        self._now = now
        self._entries = {key: entry for key, entry in self._entries.items() if now < self._expiry(entry)}

    def get(self, key: Hashable) -> Answer | None:
        return entry.answer if (entry := self._entries.get(key)) else None

    def keep(self, key: Hashable, answer: Answer, *, expensive: bool = False) -> None:
        self._entries[key] = _Entry(answer, self._version, self._now, expensive)

    @property
    def next_stale_expiry(self) -> datetime | None:
        """When the first answer that has outlived its version is to be worked out again."""
        stale = (entry for entry in self._entries.values() if entry.version is not self._version)
        return min(map(self._expiry, stale), default=None)

    def _expiry(self, entry: _Entry[Answer]) -> datetime:
        current = entry.version is self._version
        return entry.given_at + (self._longest if current else EXPENSIVE_ANSWERS_KEPT * entry.expensive)


class BusyNode(NamedTuple):
    """A node on which pods keep coming and going: since when it has been worth removing, and when it was priced."""

    since: datetime
    priced_at: datetime


@dataclass
class SearchCache:
    """The answers and the waits that one plan hands to the next."""

    busy: dict[str, BusyNode] = field(default_factory=dict)
    postponed_since: datetime | None = None
    repacking_waits: dict[str, datetime] = field(default_factory=dict)
    """By pool, since when its repacking has waited for more of its nodes."""
    budget_waits: BudgetWaits = field(default_factory=dict)
    purchases: TtlCache[Reason] = field(default_factory=TtlCache)
    """Sets of pods for which no cheaper room can be bought. These depend on the catalogues alone."""
    removals: TtlCache[Move | Reason] = field(default_factory=TtlCache)
    """What removing a set of nodes would save, or why it would not. These depend on the whole cluster."""
    replacements: TtlCache[Reason] = field(default_factory=TtlCache)
    """Drifted nodes whose pods have nowhere to go."""
    repackings: TtlCache[bool] = field(default_factory=lambda: TtlCache(REPACKINGS_KEPT))
    """Pools that, with about this much waste, were not worth repacking."""
    congestion: TtlCache[Reason] = field(default_factory=lambda: TtlCache(CONGESTION_KEPT))
    """Pools whose room is needed by pods on the move. These last until some of those have arrived."""


def cache_key(nodes: Sequence[NodeState]) -> Hashable:
    """Returns the nodes' names and their pods' keys, which change when a pod comes or goes."""
    return frozenset(map(_node_key, nodes))


@until_pods_change
def _node_key(node: NodeState) -> Hashable:
    return node.name, frozenset(node.pods)  # a frozenset remembers its hash
