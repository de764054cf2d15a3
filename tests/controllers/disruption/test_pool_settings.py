"""The settings that are off by default."""

from datetime import UTC, datetime

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.pool_settings import pool_settings
from nodesmith.planning.rules.budgets import allowance
from tests.support import manifests as m
from tests.support.cluster.model import ready_node, replicas
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual
from tests.support.planning.plans import claims_for, codes, plan_for

APART = m.deployment("web", 3, "1", affinity=m.apart_from("web"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("time-zone", "Mars/Olympus"),
        ("time-zone", "../etc"),
        ("time-zone", "Europe"),
        ("hourly-limit", "$5"),
        ("expiry-grace", "0s"),
    ],
)
def test_a_bad_value_is_named_and_the_default_applies(name, text):
    found, default = (pool_settings(m.typed(kinds.NODE_POOL, m.pool(settings=given))) for given in ({name: text}, {}))
    field = name.replace("-", "_")
    assert (getattr(found, field), [name in problem for problem in found.problems]) == (getattr(default, field), [True])


@pytest.mark.parametrize(
    ("utc", "nodes", "changes_at"),
    [
        ("2026-01-06T07:59", None, "2026-01-06T08:00"),
        ("2026-01-06T08:00", 0, "2026-01-06T16:00"),
        ("2026-07-06T07:00", 0, "2026-07-06T15:00"),
        ("2026-03-28T17:00", None, "2026-03-29T07:00"),
    ],
)
def test_a_schedule_follows_its_time_zone_through_the_year(utc, nodes, changes_at):
    budgets = [{"nodes": "0", "schedule": "0 9 * * *", "duration": "8h"}]
    pool = m.typed(kinds.NODE_POOL, m.pool(budgets=budgets, settings={"time-zone": "Europe/Berlin"}))
    now, then = (datetime.fromisoformat(text).replace(tzinfo=UTC) for text in (utc, changes_at))
    found = allowance(pool, "Empty", 5, now)
    assert (found.nodes, found.changes_at) == (nodes, then)


@pytest.mark.parametrize(("limit", "fee"), [("0.55", "0"), ("0.55", "0.05"), ("1", "0"), ("0.1", "0")])
def test_a_limit_in_dollars_holds_whichever_types_are_launched(limit, fee):
    pool = m.pool(settings={"hourly-limit": limit, "node-fee": fee})
    manifests = [pool, ready_node("old", "s2", pods=[m.pod("old", "2")]), replicas("a", 30, "1")]
    plan = plan_for(manifests)
    dearest = [
        max(m.PRICES[name] for r in launch.requirements if r.key == keys.INSTANCE_TYPE for name in r.values)
        for launch in plan.launches
    ]
    bill = sum(price + float(fee) for price in (m.PRICES["s2"], *dearest))
    assert float(limit) - m.PRICES["s4"] - float(fee) < bill <= float(limit) + 1e-9
    assert codes(plan) == {"LimitReached"}
    assert f"${limit} an hour" in plan.unschedulable[0].reasons[0].message
    assert plan_for(manifests, claims_for(plan)).launches == []


@pytest.mark.parametrize(("least", "fleet"), [("0.05", ["s2"]), ("0.1", ["s4"])])
@virtual
async def test_a_move_must_save_the_least_saving(least, fleet):
    world = Layout(frozen_pool(settings={"least-saving": least}))
    (node,) = await world.add_nodes("s4")
    await world.add_nodes("s2", zone="zb")
    await world.place(node, m.deployment("web", 1, "1", nodeSelector={keys.ZONE: "za"}))
    await world.thaw()
    await world.settles()
    assert (world.fleet, "SavingTooSmall" in world.staying()) == (fleet, fleet == ["s4"])


@virtual
async def test_with_a_grace_expiry_launches_first_and_obeys_budgets():
    settings, template = {"expiry-grace": "1h"}, {"expireAfter": "30m"}
    world = Layout(m.pool(budgets=[{"nodes": "1"}], settings=settings, template=template), APART)
    await world.run(minutes=29)
    first = {claim.name for claim in world.claims}
    for _ in range(300):
        await world.run(seconds=2)
        assert not world.pending()
        assert sum(any(taint.key == keys.DISRUPTED for taint in node.spec.taints) for node in world.nodes) <= 1
    assert first.isdisjoint(claim.name for claim in world.claims)
    assert world.checkers.finish() == []


@virtual
async def test_the_end_of_the_grace_is_a_hard_deadline():
    world = Layout(frozen_pool(settings={"expiry-grace": "1h"}, template={"expireAfter": "30m"}), APART)
    await world.run(minutes=89)
    assert len(world.claims_ever) == 3
    await world.run(minutes=3)
    assert (len(world.claims_ever), len(world.claims), world.checkers.finish()) == (6, 3, [])


@pytest.mark.parametrize(("setting", "agents"), [("true", 1), ("false", 0)])
@pytest.mark.parametrize("change", ["new", "grown"])
@virtual
async def test_a_node_that_a_daemon_set_has_outgrown_is_replaced(setting, agents, change):
    world = Layout(m.pool(after="Never", settings={"drift-on-daemonsets": setting}), m.deployment("web", 1, "1800m"))
    if change == "grown":
        world.apply(m.daemon_set("agent", "100m"))
    await world.run(minutes=10)
    world.apply(m.daemon_set("agent", "500m"))
    await world.run(minutes=20)
    assert (len(world.running("agent")), len(world.running("web")), len(world.claims_ever)) == (agents, 1, 1 + agents)
