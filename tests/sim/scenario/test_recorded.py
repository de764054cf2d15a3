import msgspec
import pytest

from nodesmith.sim.outcome import SimulationCost
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.recorded import summarize_recorded

RECORD = {
    "nodes": [
        {"name": "old", "price": 1.0, "age": "10h", "until": "2h"},
        {"name": "brief", "price": 4.0, "at": "1h", "until": "90m"},
        {"name": "late", "price": 2.0, "at": "3h"},
    ],
    "evictions": [{"at": "90m", "count": 3}, {"at": "2h", "count": 5}],
    "gaps": [{"at": "1h40m", "until": "2h"}],
}


def read(record):
    return msgspec.convert(record, schema.Recorded, dec_hook=schema.decode)


@pytest.mark.parametrize(
    ("hours", "cost", "counts", "lifetimes", "gap"),
    [
        (4, SimulationCost(1, 2, 5, 6), (2, 2, 8), [12 * 3600, 1800], 1200),
        (1.75, SimulationCost(1, 1, 5, 3.75), (1, 1, 3), [1800], 300),
        (0.5, SimulationCost(1, 1, 1, 0.5), (0, 0, 0), [], 0),
    ],
)
def test_a_shorter_run_is_set_beside_as_much_of_the_record(hours, cost, counts, lifetimes, gap):
    summary = summarize_recorded(read(RECORD), hours * 3600)
    assert (summary.cost, summary.node_lifetimes, summary.gap_seconds) == (cost, lifetimes, gap)
    assert (summary.launches, summary.deletions, summary.evictions) == counts


def test_what_the_metrics_lacked_is_unknown_and_not_zero():
    nothing = summarize_recorded(read({}), 3600)
    assert (nothing.cost, nothing.launches, nothing.deletions, nothing.evictions) == (None,) * 4
    unpriced = summarize_recorded(read({"nodes": [{"name": "a", "at": "1m"}], "evictions": []}), 3600)
    assert (unpriced.cost, unpriced.launches, unpriced.evictions) == (None, 1, 0)


@pytest.mark.parametrize(("own", "scenario_seconds"), [({"duration": "4h"}, 8 * 3600), ({}, 4 * 3600)])
def test_a_longer_run_does_not_prolong_the_record(own, scenario_seconds):
    summary = summarize_recorded(read(RECORD | own), 12 * 3600, scenario_seconds)
    assert (summary.seconds, summary.cost.total) == (4 * 3600, 6)
