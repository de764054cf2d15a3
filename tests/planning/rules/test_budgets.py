import math
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodesmith.api.kinds import NODE_POOL
from nodesmith.planning.rules.budgets import BudgetAllowance, allowance, budget_warnings
from tests.support.manifests import typed

REASONS = ("Empty", "Underutilized", "Drifted")
FREEZE = {"nodes": "0", "schedule": "0 9 * * mon-fri", "duration": "6h"}


def with_budgets(*budgets):
    return typed(NODE_POOL, {"spec": {"disruption": {"budgets": budgets}}})


def at(hour, minute=0, second=0, day=1):
    """The first is a Tuesday."""
    return datetime(2030, 1, day, hour, minute, second, tzinfo=UTC)


@pytest.mark.parametrize(
    ("nodes", "size", "allowed"),
    [("10%", 0, 0), ("10%", 1, 1), ("10%", 10, 1), ("10%", 11, 2), ("7%", 100, 7), ("0%", 9, 0), ("5", 2, 5)],
)
def test_percentages_round_up(nodes, size, allowed):
    assert allowance(with_budgets({"nodes": nodes}), "Empty", size, at(0)) == BudgetAllowance(allowed, 0)


def test_a_zero_for_one_reason_does_not_leak_to_the_others():
    pool = with_budgets(
        {"nodes": "3"}, {"nodes": "1", "reasons": ["Empty", "Drifted"]}, {"nodes": "0", "reasons": ["Underutilized"]}
    )
    assert [allowance(pool, why, 5, at(0)) for why in REASONS] == [
        BudgetAllowance(1, 1),
        BudgetAllowance(0, 2),
        BudgetAllowance(1, 1),
    ]


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (at(8, 59, 59), BudgetAllowance(2, 0, at(9))),
        (at(9), BudgetAllowance(0, 1, at(15))),
        (at(14, 59, 59), BudgetAllowance(0, 1, at(15))),
        (at(15), BudgetAllowance(2, 0, at(9, day=2))),
        (at(12, day=5), BudgetAllowance(2, 0, at(9, day=7))),
    ],
)
def test_a_freeze_holds_for_every_reason(reason, now, expected):
    assert allowance(with_budgets({"nodes": "2"}, FREEZE), reason, 4, now) == expected


def test_with_no_active_budget_there_is_no_limit():
    assert allowance(with_budgets(), "Empty", 4, at(0)) == BudgetAllowance(None)
    assert allowance(with_budgets({"nodes": "0", "reasons": []}), "Empty", 4, at(0)) == BudgetAllowance(None)
    assert allowance(with_budgets(FREEZE), "Empty", 4, at(0)) == BudgetAllowance(None, changes_at=at(9))


def test_remaining():
    assert [BudgetAllowance(2).remaining(going) for going in (0, 2, 3)] == [2, 0, 0]
    assert BudgetAllowance(None).remaining(3) == math.inf


def test_windows_that_touch_are_one():
    pool = with_budgets({"nodes": "0", "schedule": "0 9-16 * * *", "duration": "1h"})
    assert allowance(pool, "Empty", 4, at(9, 30)).changes_at == at(17)


def test_of_equal_budgets_the_one_that_lasts_is_responsible():
    assert allowance(with_budgets(FREEZE, {"nodes": "0"}), "Empty", 4, at(10)) == BudgetAllowance(0, 1)


@pytest.mark.parametrize(
    ("budget", "field"),
    [
        (FREEZE | {"schedule": "0 9 * * 7"}, "[1].schedule"),
        (FREEZE | {"duration": "99999999h"}, "[1].duration"),
        ({"nodes": "101%"}, "[1].nodes"),
        ({"nodes": "1", "schedule": "@daily"}, "[1]: a schedule and a duration"),
    ],
)
def test_an_unusable_budget_allows_nothing_and_says_why(budget, field):
    pool = with_budgets({"nodes": "5"}, budget | {"reasons": ["Drifted"]})
    allowed = allowance(pool, "Empty", 4, at(0))
    assert (allowed.nodes, allowed.budget) == (0, 1)
    assert allowed.problem.startswith(f"spec.disruption.budgets{field}")
    assert [warning.startswith(allowed.problem) for warning in budget_warnings(pool)] == [True]


def test_a_date_that_never_comes_always_applies_with_a_warning():
    pool = with_budgets({"nodes": "1", "schedule": "0 0 30 2 *", "duration": "1h"})
    assert allowance(pool, "Empty", 4, at(0)) == BudgetAllowance(1, 0)
    assert "never comes" in budget_warnings(pool)[0]


scheduled = st.fixed_dictionaries(
    {
        "nodes": st.sampled_from(["0", "1", "2", "50%"]),
        "schedule": st.sampled_from(["@hourly", "@daily", "*/7 3-9 * * *", "30 9 * * wed"]),
        "duration": st.sampled_from(["0m", "5m", "1h", "30h"]),
    }
)


@given(st.lists(scheduled, min_size=1, max_size=3), st.integers(0, 7 * 86400), st.floats(0, 0.999))
def test_nothing_changes_before_the_moment_given(budgets, seconds, share):
    pool, now = with_budgets(*budgets), at(0) + timedelta(seconds=seconds)
    allowed = allowance(pool, "Empty", 6, now)
    assert allowed.changes_at > now
    assert allowance(pool, "Empty", 6, now + (allowed.changes_at - now) * share).nodes == allowed.nodes
