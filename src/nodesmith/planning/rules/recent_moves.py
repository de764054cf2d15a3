"""How often each workload's pods have been moved lately. The pools' annotations keep that across restarts."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import accumulate

from nodesmith.api import keys
from nodesmith.api.annotations import RECENT_MOVES, RecentMovesRecord
from nodesmith.api.karpenter import NodePool

REMEMBERED_FOR = timedelta(days=1)
"""One move of a single replica is forgotten in this time."""
BY_SIZE = 1.5
"""A pod's move counts as 1 over its replicas to this power. A large workload feels even a move of all its pods less."""
MOST_REMEMBERED = 4  # or a few rolls in a row would keep a workload's nodes for weeks
MOST_BYTES, BYTES_BESIDE_A_NAME = 64_000, 26  # of the 256 kB that a pool's annotations may have

ForgottenAt = Mapping[str, datetime]
"""By workload, when its recent moves will all be forgotten."""


def recent_moves(pools: Iterable[NodePool]) -> ForgottenAt:
    return _joined(tuple(filter(None, (pool.metadata.annotations.get(keys.RECENT_MOVES) for pool in pools))))


@lru_cache(maxsize=2)
def _joined(texts: tuple[str, ...]) -> ForgottenAt:
    entries = (entry for record in map(RECENT_MOVES.parse, texts) if record for entry in record.workloads.items())
    return dict(sorted(entries, key=lambda entry: entry[1]))


def moves_remembered(forgotten_at: datetime, now: datetime) -> float:
    """Returns how many moves of a single replica the workload's recent moves come to."""
    return min(max((forgotten_at - now) / REMEMBERED_FOR, 0), MOST_REMEMBERED)


def after_moves(
    pool: NodePool, known: ForgottenAt, moved: Mapping[str, tuple[int, int]], now: datetime
) -> RecentMovesRecord:
    """Returns the pool's record after evictions from its nodes: by workload, so many pods of so many replicas."""
    entries = dict(recent_moves([pool]))
    for workload, (pods, replicas) in moved.items():
        share = pods / max(replicas, 1) ** BY_SIZE
        count = min(moves_remembered(known.get(workload, now), now) + share, MOST_REMEMBERED)
        entries[workload] = (now + count * REMEMBERED_FOR).replace(microsecond=0)
    most_moved = sorted((entry for entry in entries.items() if entry[1] > now), key=lambda e: e[::-1], reverse=True)
    sizes = accumulate(len(workload) + BYTES_BESIDE_A_NAME for workload, _ in most_moved)
    return RecentMovesRecord(
        1, dict(entry for entry, size in zip(most_moved, sizes, strict=True) if size <= MOST_BYTES)
    )
