"""The record of the workloads that were moved lately."""

from datetime import timedelta

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import RECENT_MOVES, RecentMovesRecord, encode
from nodesmith.planning.rules.recent_moves import MOST_BYTES, after_moves, recent_moves
from tests.support import manifests as m
from tests.support.cluster.model import NOW

HOUR = timedelta(hours=1)


def pool(name="default", text=None, **hours):
    record = RecentMovesRecord(1, {workload: NOW + own * HOUR for workload, own in hours.items()})
    built = m.pool(name)
    built["metadata"]["annotations"] = {keys.RECENT_MOVES: text} if text else RECENT_MOVES.entry(record)
    return m.typed(kinds.NODE_POOL, built)


def hours_after(own, moved, *others):
    record = after_moves(own, recent_moves([own, *others]), moved, NOW)
    return {workload: (end - NOW) / HOUR for workload, end in record.workloads.items()}


@pytest.mark.parametrize(
    ("before", "pods", "replicas", "hours"),
    [(-5, 1, 1, 24), (10, 1, 1, 34), (0, 1, 4, 3), (0, 4, 4, 12), (0, 100, 100, 2.4), (90, 1, 1, 96)],
)
def test_each_eviction_is_remembered_for_a_time_that_falls_with_the_replicas(before, pods, replicas, hours):
    assert hours_after(pool(web=before), {"web": (pods, replicas)}) == {"web": pytest.approx(hours, abs=0.001)}


def test_moves_in_another_pool_count_and_forgotten_ones_are_dropped():
    after = hours_after(pool(web=1, api=2, old=-1), {"web": (1, 1)}, pool("other", web=5, db=9))
    assert after == {"web": 29, "api": 2}


@pytest.mark.parametrize("text", ["{", '{"version":2}', '{"version":1,"workloads":{"web":"9999-12-31T23:59:59Z"}}'])
def test_a_record_that_cannot_be_read_is_begun_again(text):
    assert hours_after(pool(text=text), {"web": (1, 1)}) == {"web": 24}


def test_the_record_fits_an_annotation_and_keeps_the_most_moved():
    moved = {f"deployment/team/{'long' * 20}-{number}": (1, 2) for number in range(3000)} | {"web": (1, 1)}
    record = after_moves(pool(), {}, moved, NOW)
    assert "web" in record.workloads
    assert 0.9 * MOST_BYTES < len(encode(record)) < 1.01 * MOST_BYTES
