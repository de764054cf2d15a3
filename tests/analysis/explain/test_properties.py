"""What `explain` says of a node is true, is all there is, and is needed."""

from collections import Counter

import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.plan.edits import bring_up_to_date
from nodesmith.api.reasons import Reason
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from tests.support.analysis.held import PLACEMENT, described

SEEDS = range(120)
NO_HOLDS = ("Unhealthy", "Empty", "Drifted", "Underutilized", "OtherMoves", "KarpenterCouldStrand")


def survey_of(description, name):
    """The controller's own, with every other node left alone."""
    bring_up_to_date(cluster := description.build())
    others = {other: Reason("Backoff", "not its turn") for other in description.nodes if other != name}
    return plan_disruption(cluster, Policy(), ObservedState(node_backoffs=others)), cluster.nodes[name]


def is_removed(description, name):
    found, node = survey_of(description, name)
    return any(node in move.sources for move in found.moves)


@pytest.fixture(scope="module")
def cases():
    """Each node of each seed, with what is said to hold it."""
    found = []
    for seed in SEEDS:
        description = described(seed)
        items = [
            item for item in make_explanation(description.build(), Policy()).items if item.name in description.nodes
        ]
        description.going = [item.name for item in items if item.going]
        staying = (item for item in items if not item.going)
        found += ((seed, description, i.name, [why for why in i.reasons if why.code not in NO_HOLDS]) for i in staying)
    return found


def test_the_seeds_hold_nodes_in_many_ways_at_once(cases):
    codes = Counter(why.code for *_, reasons in cases for why in reasons)
    assert len([code for code, count in codes.items() if count >= 5]) >= 12, codes
    assert sum(len(reasons) >= 3 for *_, reasons in cases) >= 30


def test_each_reason_is_true_of_the_input(cases):
    for seed, description, name, reasons in cases:
        for why in reasons:
            assert description.is_true(name, why), (seed, name, why)


def test_lifting_all_reasons_makes_the_node_removable(cases):
    for seed, description, name, reasons in cases:
        assert is_removed(description.lifted(name, reasons), name), (seed, name, reasons)


def test_any_one_rule_that_is_left_keeps_the_node(cases):
    for seed, description, name, reasons in cases:
        for kept in () if description.nodes[name].drifted else reasons:  # a drifted node has two ways out
            # Some fixes lift several reasons at once, and a budget may be in use only by the other moves of the plan.
            lifted = description.lifted(name, [why for why in reasons if why.code != kept.code])
            if kept.code not in {*PLACEMENT, "BudgetInUse"} and lifted.is_true(name, kept):
                assert not is_removed(lifted, name), (seed, name, kept)
