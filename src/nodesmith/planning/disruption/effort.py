"""How much work one plan's search may do, and what it keeps for the next plan. Losing that costs time, never safety."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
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
SEARCHES_EVERY, SURVEYS_EVERY = timedelta(minutes=2), timedelta(minutes=30)
RATES_KEPT = timedelta(minutes=30)  # the mix of a pool's pods changes slowly
CONGESTION_KEPT = timedelta(minutes=2)
GATHERS_FOR, GATHERS_EVERY = timedelta(minutes=1), timedelta(minutes=5)

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class SearchLimits:
    """The bounds on one plan's search. They count steps, so that a seed replays, and pending pods never wait long."""

    purchases: int = 60
    """How many times it may choose new nodes, which is its slowest step."""
    pods_in_a_purchase: int = 100
    """A choice for more pods counts as several."""
    nodes_in_a_purchase: int = 100
    """To look so many nodes over takes as long. So a large cluster has fewer purchases and proofs to spare."""
    pods: int = 15_000
    """How many pods it may try elsewhere, node by node."""
    proofs: int = 12
    """How many consolidations it may try to prove and start."""
    moves_to_compare: int = 24
    """For how many single nodes it works out a saving. Others get a bound."""
    few_candidates: int = 20
    """With more, refusals are kept while the cluster changes, so that the search gets round to every node."""
    pods_in_a_move: int = 3000
    drift_attempts: int = 60
    """How many sets of drifted nodes it may try in each pool."""


class SearchEffort:
    """What one plan has left of its `SearchLimits`."""

    def __init__(self, limits: SearchLimits, nodes: int = 0) -> None:
        self.limits, self._kept = limits, limits.purchases / 3
        self._purchases: float = max(limits.purchases - nodes // limits.nodes_in_a_purchase, self._kept)
        self._withheld = limits.purchases - self._purchases
        self._spare_proofs = limits.proofs * (self._purchases - self._kept) / (limits.purchases - self._kept or 1)
        self._pods = limits.pods
        self.has_been_thorough = False
        """Whether the integer program has run. It takes seconds, so a plan runs it once."""
        self.cut_short = False
        """Whether something was left untried, so that another plan is due."""

    @property
    def has_pods_left(self) -> bool:
        return self._pods > 0

    @property
    def has_purchases_left(self) -> bool:
        return self._purchases > 0

    @property
    def has_purchases_to_spare(self) -> bool:
        """Whether it may work out moves that cannot pay yet. A third is kept for those that can."""
        return self._purchases > self._kept

    def leave_untried(self) -> None:
        self.cut_short = True

    def spend_pods(self, count: int) -> None:
        self._pods -= count

    def spend_purchase(self, pods: int = 0) -> bool:
        """Counts a purchase for so many pods, and returns whether there was one left."""
        had_one = self._purchases > 0
        self._purchases -= 1 + pods // self.limits.pods_in_a_purchase
        return had_one

    def find_a_purchase(self) -> bool:
        """Returns whether it may price another node. To use those that were withheld is quicker than another plan."""
        if not self.has_purchases_left and self._withheld > 0:
            self._purchases, self._withheld = 1, self._withheld - 1
        return self.has_purchases_left

    def spend_spare_proof(self) -> bool:
        """Counts the proof of a move that cannot pay yet, and returns whether there was one left."""
        self._spare_proofs -= 1
        return self._spare_proofs >= 0

    def grant_a_purchase(self) -> None:
        """Leaves one for the next pools, or the first could keep them from ever being judged."""
        self._purchases = max(self._purchases, 1)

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

    def __init__(self, longest: timedelta = LONGEST_KEPT, stale_for: timedelta = EXPENSIVE_ANSWERS_KEPT) -> None:
        self._longest, self._stale_for = longest, stale_for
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
        first = min(map(self._expiry, stale), default=None)
        return first and first.replace(second=0, microsecond=0) + timedelta(minutes=1)  # or each would start a plan

    def _expiry(self, entry: _Entry[Answer]) -> datetime:
        current = entry.version is self._version
        return entry.given_at + (self._longest if current else self._stale_for * entry.expensive)


class BusyNode(NamedTuple):
    """A node on which pods keep coming and going: since when it has been worth removing, and when it was priced."""

    since: datetime
    priced_at: datetime


@dataclass
class SearchCache:
    """The answers and the waits that one plan hands to the next."""

    busy: dict[str, BusyNode] = field(default_factory=dict)
    budget_waits: BudgetWaits = field(default_factory=dict)
    purchases: TtlCache[Reason] = field(default_factory=TtlCache)
    """Sets of pods for which no cheaper room can be bought. These depend on the catalogues alone."""
    removals: TtlCache[Move | Reason] = field(default_factory=TtlCache)
    """What removing a set of nodes would save, or why it would not. These depend on the whole cluster."""
    proved: TtlCache[Move | Reason] = field(default_factory=TtlCache)
    """For moves that wait, the variation that has a proof, or why none has."""
    replacements: TtlCache[Reason] = field(default_factory=TtlCache)
    """Drifted nodes whose pods have nowhere to go."""
    searches: TtlCache[float] = field(default_factory=lambda: TtlCache(stale_for=SEARCHES_EVERY))
    """By pools, what their candidates wasted when a search last found nothing to start."""
    surveys: TtlCache[bool] = field(default_factory=lambda: TtlCache(stale_for=SURVEYS_EVERY))
    """The pools in which even the moves that seem far from paying have been worked out."""
    rates: TtlCache[Mapping[str, float]] = field(default_factory=lambda: TtlCache(RATES_KEPT))
    """By pool, the least that each unit of a resource costs there."""
    gatherings: TtlCache[datetime] = field(default_factory=lambda: TtlCache(GATHERS_EVERY))
    """By pool, until when its moves may wait for more nodes to pass `consolidateAfter`."""
    congestion: TtlCache[Reason] = field(default_factory=lambda: TtlCache(CONGESTION_KEPT))
    """Pools whose room is needed by pods on the move. These last until some of those have arrived."""


def cache_key(nodes: Sequence[NodeState]) -> Hashable:
    """Returns the nodes' names and their pods' keys, which change when a pod comes or goes."""
    return frozenset(map(_node_key, nodes))


@until_pods_change
def _node_key(node: NodeState) -> Hashable:
    return node.name, frozenset(node.pods)  # a frozenset remembers its hash
