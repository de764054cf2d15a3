from datetime import UTC, datetime

from nodesmith.report.simulation import as_text
from nodesmith.sim.outcome import Outcome, PendingTimes, SimulationCost, TimelineEntry


def text_of(*moments):
    run = datetime(2026, 1, 6, tzinfo=UTC), 60, 0, "list prices"
    counts, cost, pending = [0] * 6, SimulationCost(0, 0, 0, 0), PendingTimes(0, 0, 0, 0, 0)
    return as_text(Outcome(*run, *counts, cost, pending, [], [], [], [], [], list(moments)))


def test_the_nodes_of_a_line_add_up():
    text = text_of(*(TimelineEntry(1, "launch", 1, instance_type=name) for name in "aaabbccddee"))
    assert "launched 11 nodes: 3 a, 2 b, 2 c and 4 more\n" in text


def test_a_launch_shows_its_cost_although_a_termination_follows():
    text = text_of(
        TimelineEntry(1, "launch", 0.3, instance_type="a"), TimelineEntry(40, "terminate", 0.1, instance_type="b")
    )
    assert "0:00:01  0.3000  launched 1 node" in text
    assert "0:00:40  0.1000  terminated 1 node" in text
