"""What one survey hands to the next. Losing it costs time, never safety."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Generic, TypeVar

from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.successors import Sizes
from nodesmith.planning.rules.budget_tracker import Waits

LONGEST_KEPT = timedelta(hours=6)
DEAR_ANSWERS_KEPT = timedelta(minutes=5)
REPACKINGS_KEPT = timedelta(minutes=30)
CONGESTION_KEPT = timedelta(minutes=2)

Busy = dict[str, tuple[datetime, datetime]]
"""For each node that is not calm, since when it has been worth removing and when that was last worked out."""


Answer = TypeVar("Answer")


@dataclass(frozen=True)
class _Kept(Generic[Answer]):
    answer: Answer
    circumstances: Hashable
    given_at: datetime
    dear: bool


class TtlCache(Generic[Answer]):
    """Answers, which stand for as long as the circumstances do.

    One that was dear to work out stands a little longer. So in a cluster that never holds still, the search gets past
    it to the other nodes.
    """

    def __init__(self, longest: timedelta = LONGEST_KEPT) -> None:
        self._longest = longest
        self._answers: dict[Hashable, _Kept[Answer]] = {}
        self._circumstances: Hashable = None
        self._now = datetime.min  # noqa: DTZ901

    def refresh(self, circumstances: Hashable, now: datetime) -> None:
        if circumstances != self._circumstances:
            self._circumstances = circumstances  # answers refer to this very object, which spares comparing them
        self._now = now
        self._answers = {question: kept for question, kept in self._answers.items() if now < self._end_of(kept)}

    def get(self, question: Hashable) -> Answer | None:
        return kept.answer if (kept := self._answers.get(question)) else None

    def keep(self, question: Hashable, answer: Answer, *, dear: bool = False) -> None:
        self._answers[question] = _Kept(answer, self._circumstances, self._now, dear)

    @property
    def next_doubt(self) -> datetime | None:
        """When the first answer that has outlived its circumstances is to be worked out again."""
        outlived = (kept for kept in self._answers.values() if kept.circumstances is not self._circumstances)
        return min(map(self._end_of, outlived), default=None)

    def _end_of(self, kept: _Kept[Answer]) -> datetime:
        if kept.circumstances is self._circumstances:
            return kept.given_at + self._longest
        return kept.given_at + DEAR_ANSWERS_KEPT * kept.dear


@dataclass
class SearchCache:
    watching_since: datetime | None = None
    """The end of the API server's last outage, or else the controller's start."""
    successor_sizes: Sizes = field(default_factory=dict)
    busy: Busy = field(default_factory=dict)
    postponed_since: datetime | None = None
    awaiting_calm: dict[str, datetime] = field(default_factory=dict)
    """By pool, since when its repacking has waited for more of its nodes."""
    waits: Waits = field(default_factory=dict)
    purchases: TtlCache[Reason] = field(default_factory=TtlCache)
    """Sets of pods for which no cheaper room can be bought. These depend on the market alone."""
    removals: TtlCache[Move | Reason] = field(default_factory=TtlCache)
    """What removing a set of nodes would save, or why it would not. These depend on the whole cluster."""
    replacements: TtlCache[Reason] = field(default_factory=TtlCache)
    """Drifted nodes whose pods have nowhere to go."""
    repackings: TtlCache[bool] = field(default_factory=lambda: TtlCache(REPACKINGS_KEPT))
    """Pools that, with about this much waste, were not worth repacking."""
    congestion: TtlCache[Reason] = field(default_factory=lambda: TtlCache(CONGESTION_KEPT))
    """Pools whose room is needed by pods on the move. These last until some of those have arrived."""


def cache_key(nodes: Sequence[NodeState]) -> Hashable:
    """Stands for these nodes with these pods."""
    return frozenset(map(_as_it_is, nodes))


@until_pods_change
def _as_it_is(node: NodeState) -> Hashable:
    return node.name, frozenset(node.pods)  # a frozenset remembers its hash
