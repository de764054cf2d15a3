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
    ("name", "text"),
    [
        *[("drain-timeout", text) for text in ("10", "0s", "-1m", "")],
        *[("node-fee", text) for text in ("$1", "0,03", "-1", "nan", "inf")],
    ],
)
def test_a_bad_value_is_reported_and_only_it_keeps_its_default(name, text):
    settings = read({name: text, "initialize-timeout": "1m"})
    assert replace(settings, problems=()) == PoolSettings(initialize_timeout=timedelta(minutes=1))
    (problem,) = settings.problems
    assert f"nodesmith.dev/{name}: {text!r}" in problem
