"""The budgets of a pool that has no node."""

import pytest

from tests.analysis.explain.test_explain import codes, item_for
from tests.support import manifests as m


@pytest.mark.parametrize(
    ("budgets", "blockers"),
    [(["10%"], 0), (["10%", "5"], 0), (["0"], 3), (["0%"], 3), (["10%", "0"], 3)],
)
def test_only_a_budget_that_would_hold_a_node_is_a_blocker(budgets, blockers):
    item = item_for("nodepool/default", m.pool(budgets=[{"nodes": nodes} for nodes in budgets]))
    assert codes(item) == ["BudgetZero"] * blockers + ["BudgetOpen"] * (3 - blockers)
    assert not any(" 0 more" in why.message for why in item.reasons)
