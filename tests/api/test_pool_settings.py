from dataclasses import replace
from datetime import timedelta

import pytest

from nodesmith.api.kinds import NODE_POOL
from nodesmith.api.pool_settings import PoolSettings, pool_settings
from tests.support.manifests import pool, typed


def read(settings):
    return pool_settings(typed(NODE_POOL, pool(settings=settings)))


def test_defaults():
    defaults = PoolSettings(initialize_timeout=timedelta(minutes=15), drain_timeout=timedelta(minutes=10), node_fee=0)
    assert pool_settings(None) == read({}) == defaults


def test_values():
    assert read({"initialize-timeout": "1h", "drain-timeout": " 90s\n", "node-fee": "0.03"}) == PoolSettings(
        initialize_timeout=timedelta(hours=1), drain_timeout=timedelta(seconds=90), node_fee=0.03
    )


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max-eviction-attempts", "3", 3),
        ("on-drain-timeout", "Force", "Force"),
        ("on-drain-timeout", "Rollback", "Rollback"),
        ("delete-unready-after", "15m", timedelta(minutes=15)),
        ("delete-unready-after", "0s", timedelta(0)),
        ("delete-unready-after", "Never", None),
        ("consolidate-busy-after", "1h", timedelta(hours=1)),
        ("consolidate-busy-after", "Never", None),
        ("consolidate-bare-pods", "true", True),
        ("consolidate-bare-pods", "false", False),
        ("takeover-grace", "0s", timedelta(0)),
    ],
)
def test_each_setting_changes_only_itself(name, text, value):
    assert read({name: text}) == PoolSettings(**{name.replace("-", "_"): value})


@pytest.mark.parametrize(("after", "minutes"), [("0s", 5), ("100s", 5), ("10m", 30), ("Never", 5)])
def test_the_default_for_busy_nodes_follows_consolidate_after(after, minutes):
    assert pool_settings(typed(NODE_POOL, pool(after=after))).consolidate_busy_after == timedelta(minutes=minutes)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("drain-timeout", text) for text in ("10", "0s", "-1m", "")],
        *[("max-eviction-attempts", text) for text in ("0", "-1", "1.5", "many", "9" * 30)],
        *[("on-drain-timeout", text) for text in ("force", "Delete", "")],
        *[("delete-unready-after", text) for text in ("never", "-1m", "5")],
        *[("consolidate-busy-after", text) for text in ("1d", "-1m")],
        *[("consolidate-bare-pods", text) for text in ("yes", "True")],
        *[("takeover-grace", text) for text in ("Never", "-1h")],
        *[("node-fee", text) for text in ("$1", "0,03", "-1", "nan", "inf")],
    ],
)
def test_a_bad_value_is_reported_and_only_it_keeps_its_default(name, text):
    settings = read({name: text, "initialize-timeout": "1m"})
    assert replace(settings, problems=()) == PoolSettings(initialize_timeout=timedelta(minutes=1))
    (problem,) = settings.problems
    assert f"nodesmith.dev/{name}: {text!r}" in problem
