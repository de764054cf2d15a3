"""A sample of benchmarks/tight_layouts.py."""

from collections import Counter

import pytest

from tests.support.drains.tight import App, Host, best_deletion, tight_layout
from tests.support.drains.tight_runs import run_real, run_simulated


def app(name, cores, rule=""):
    return App(name, 1000 * cores, 1, rule, 1, name)


@pytest.mark.parametrize(
    ("rule", "removable"),
    [("", (0,)), ("host apart", ()), ("host spread", ()), ("zone apart", ()), ("zone spread", ())],
)
def test_the_exhaustive_search_keeps_each_rule(rule, removable):
    web = app("web", 1, rule)
    hosts = Host("s4", "za", (web,)), Host("s4", "zb", (web, app("db", 2)))
    assert best_deletion(hosts, ("za", "zb")) == removable


@pytest.mark.control_plane(controllers=["replicaset"])
def test_the_real_scheduler_strands_nothing_and_the_saving_is_realised(fresh_control_plane, tmp_path):
    results = run_real(fresh_control_plane, [tight_layout(seed) for seed in range(1, 5)], tmp_path, quiet=25)
    counts = sum((result.counts for result in results), Counter())
    assert (counts["rebuys"], counts["rollbacks"]) == (0, 0)
    assert sum(result.realised for result in results) >= 0.95 * sum(result.layout.saving for result in results)


def test_the_most_wasteful_node_does_not_take_the_room_that_lets_two_others_go():
    results = run_simulated([tight_layout(15), tight_layout(47)])
    assert [result.realised for result in results] == [result.layout.saving for result in results]
