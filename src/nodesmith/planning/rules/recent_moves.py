"""How often each workload's pods have been moved lately. The pools' annotations keep that across restarts."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import accumulate

from nodesmith.api import keys
from nodesmith.api.annotations import RECENT_MOVES, RecentMovesRecord
from nodesmith.api.karpenter import NodePool
from nodesmith.api.meta import Object, ObjectMeta
from nodesmith.tune import T

REMEMBERED_FOR = timedelta(hours=T("REST", 24))
"""One move of each of a workload's replicas is forgotten in this time."""
MOST_REMEMBERED = 4  # moves of each replica, or a few rolls in a row would keep a workload's nodes for weeks
MOST_BYTES, BYTES_BESIDE_A_NAME = 64_000, 26  # of the 256 kB that a pool's annotations may have

ForgottenAt = Mapping[str, datetime]
"""By workload, when its recent moves will all be forgotten."""


def recent_moves(pools: Iterable[NodePool]) -> ForgottenAt:
    return _joined(tuple(filter(None, (pool.metadata.annotations.get(keys.RECENT_MOVES) for pool in pools))))


@lru_cache(maxsize=2)
def _joined(texts: tuple[str, ...]) -> ForgottenAt:
    records = (RECENT_MOVES.read(Object(metadata=ObjectMeta(annotations={keys.RECENT_MOVES: text}))) for text in texts)
    entries = (entry for record in records if record for entry in record.workloads.items())
    return dict(sorted(entries, key=lambda entry: entry[1]))


def moves_for_each_replica(forgotten_at: datetime, now: datetime) -> float:
    return min(max((forgotten_at - now) / REMEMBERED_FOR, 0), MOST_REMEMBERED)


def after_moves(pool: NodePool, known: ForgottenAt, moved: Mapping[str, float], now: datetime) -> RecentMovesRecord:
    """Returns the pool's record once these shares of some workloads' replicas have been evicted from its nodes."""
    entries = dict(recent_moves([pool]))
    for workload, share in moved.items():
        count = min(moves_for_each_replica(known.get(workload, now), now) + share, MOST_REMEMBERED)
        entries[workload] = (now + count * REMEMBERED_FOR).replace(microsecond=0)
    most_moved = sorted((entry for entry in entries.items() if entry[1] > now), key=lambda e: e[::-1], reverse=True)
    sizes = accumulate(len(workload) + BYTES_BESIDE_A_NAME for workload, _ in most_moved)
    return RecentMovesRecord(
        1, dict(entry for entry, size in zip(most_moved, sizes, strict=True) if size <= MOST_BYTES)
    )
