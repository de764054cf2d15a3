"""Moves that wait until they pay for their evictions. The prices are explicit, and the margins wide."""

from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.core.duration import format_time
from nodesmith.api.kinds import NODE_POOL
from nodesmith.controllers.disruption import controller
from nodesmith.sim.observer import USER
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, PROTECTED, names
from tests.support.controllers.world import virtual

ON_TIME = timedelta(seconds=20)


def priced(price, *requirements, **options):
    return frozen_pool("default", *requirements, settings={"eviction-price": price}, **options)


async def two_that_fit_on_one(pool, *budgets):
    """Two s4, of which the one that is returned could go, to save $0.19 an hour for one eviction."""
    world = Layout(pool)
    target, source = await world.add_nodes("s4", "s4")
    await world.place(target, m.deployment("anchor", 1, "2", annotations=PROTECTED))
    await world.place(source, m.deployment("web", 1, "1"))
    await world.thaw(*budgets)
    await world.run(minutes=1)
    return world, source


async def room_for_one_of(world, first, second):
    """Gives each workload a node of its own, beside a third node that has room for one of them."""
    nodes = await world.add_nodes("s4", "s4", "s4")
    anchor = m.deployment("anchor", 1, "1", annotations=PROTECTED)
    for node, workload in zip(nodes, (first, second, anchor), strict=True):
        await world.place(node, workload)
    await world.run(minutes=1)


def waits_said(world):
    return [message for message in world.events("Unconsolidatable") if "would save" in message]


def moved(world):
    return [pod.metadata.labels["app"] for pod in world.evictions]


async def goes_at(world, until):
    await world.until(lambda: world.marked, seconds=(until + ON_TIME - world.clock.now()).total_seconds())
    assert world.clock.now() > until - ON_TIME


@virtual
async def test_a_node_says_what_it_would_save_and_cost_and_goes_when_it_said():
    world, source = await two_that_fit_on_one(priced("1", ONLY_S4))
    until, figures = (
        world.waits_until(source),
        "removing it would save $0.19 an hour, and moving 1 pod would cost $1.00",
    )
    assert until > world.clock.now() + timedelta(minutes=15)
    await goes_at(world, until)
    (said,) = set(waits_said(world))
    assert (figures in said, f"(until {format_time(until)})" in said) == (True, True)
    await world.settles(minutes=2)
    assert (len(world.nodes), moved(world)) == (1, ["web"])


@virtual
async def test_a_restart_does_not_begin_the_wait_again():
    world, source = await two_that_fit_on_one(priced("1", ONLY_S4))
    await world.run(minutes=10)
    await world.place(source, m.deployment("visitor", 1, "1m", memory="1Mi"))  # so only the record has the time
    world.scale("visitor", 0)
    await world.run(minutes=1)
    until, changed_at = world.waits_until(source), world.clock.now() - timedelta(minutes=1)
    fresh, _ = await two_that_fit_on_one(priced("1", ONLY_S4))
    began = fresh.clock.now() - timedelta(minutes=1)
    assert until - changed_at < fresh.waits_until(source) - began - timedelta(minutes=1)
    await world.restart(down_seconds=60)
    await goes_at(world, until)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("lately", ["one", "two"])
@virtual
async def test_a_workload_that_was_moved_lately_is_spared_in_favour_of_another(lately, restart):
    world = Layout(priced("0.001", ONLY_S4))
    await room_for_one_of(world, m.deployment("one", 1, "2500m"), m.deployment("two", 1, "2500m"))
    (pod,) = world.pods(lately)
    await world.cluster.client(USER).evict(pod)
    await world.place(pod.spec.node_name)
    await world.run(minutes=30)
    if restart:
        await world.restart(down_seconds=5)
    await world.thaw()
    await world.run(minutes=3)
    assert moved(world) == list({"one", "two"} - {lately})


@pytest.mark.parametrize(("dear", "cheap"), [("one", "two"), ("two", "one")])
@virtual
async def test_disruption_cost_outranks_pod_deletion_cost(dear, cheap):
    most = str(2**31 - 1)
    costs = {
        dear: {keys.DISRUPTION_COST: most, keys.POD_DELETION_COST: "0"},
        cheap: {keys.DISRUPTION_COST: "0", keys.POD_DELETION_COST: most},
    }
    world = Layout(priced("0.001", ONLY_S4))
    await room_for_one_of(world, *(m.deployment(app, 1, "2500m", annotations=costs[app]) for app in ("one", "two")))
    await world.thaw()
    await world.run(minutes=3)
    assert moved(world) == [cheap]


@pytest.mark.parametrize(("price", "fleet"), [("0", ["thrifty"]), ("0.01", ["usual"]), ("cheap", ["usual"])])
@virtual
async def test_only_a_price_of_0_takes_a_tiny_saving_at_once_and_a_bad_price_is_the_default(price, fleet):
    world = Layout(
        priced(price), types=[m.instance_type("usual", 4, 16, 0.2), m.instance_type("thrifty", 4, 16, 0.199)]
    )
    (node,) = await world.add_nodes("usual")
    await world.place(node, m.deployment("web", 4, "900m"))
    await world.thaw()
    await world.run(minutes=5)
    assert (world.fleet, bool(waits_said(world))) == (fleet, price != "0")
    assert any("eviction-price" in message for message in world.events("InvalidSetting")) == (price == "cheap")


@virtual
async def test_a_new_price_ends_a_wait():
    world, source = await two_that_fit_on_one(priced("50", ONLY_S4))
    assert world.waits_until(source)
    world.patch(NODE_POOL, "default", {"metadata": {"annotations": {keys.OWN_PREFIX + "eviction-price": "0"}}})
    await world.until(lambda: world.marked, seconds=ON_TIME.total_seconds())


@pytest.mark.parametrize("price", ["0", "0.001"])
@pytest.mark.parametrize(("after", "budget", "code"), [("30s", "0", "BudgetZero"), ("2h", "100%", "ConsolidateAfter")])
@virtual
async def test_a_move_that_pays_still_heeds_budgets_and_consolidate_after(price, after, budget, code):
    world, source = await two_that_fit_on_one(priced(price, ONLY_S4, after=after), {"nodes": budget})
    await world.run(minutes=10)
    assert ([why.code for why in world.operator.disruption.reasons.latest[source]], moved(world)) == ([code], [])


@pytest.mark.parametrize("price", ["0", "0.001"])
@virtual
async def test_a_move_that_pays_must_still_be_balanced(price):
    pool = priced(price)
    pool["spec"]["disruption"]["consolidationPolicy"] = "Balanced"
    world = Layout(pool)
    (node,) = await world.add_nodes("s16")
    await world.place(node, m.deployment("web", 3, "3"))
    await world.thaw()
    await world.run(minutes=10)
    assert (world.staying(), moved(world)) == ({"NotBalanced"}, [])


def run_of_a_cron_job(name):
    job = m.job(name, run_time="20m")
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": "nightly", "controller": True}
    job["metadata"]["ownerReferences"] = [owner]
    return job


@pytest.mark.parametrize(
    ("first", "second", "left_to_finish"),
    [
        (run_of_a_cron_job("monday"), [run_of_a_cron_job("tuesday")], True),
        (m.job("rounds", run_time="20m", completions=2), [], True),
        (m.job("one", run_time="20m"), [m.job("unrelated", run_time="20m")], False),
    ],
    ids=["by its CronJob", "by its own pods", "with nothing to judge by"],
)
@virtual
async def test_a_job_that_is_nearly_done_is_left_to_finish(first, second, left_to_finish):
    world = Layout(priced("0.001"))
    (node,) = await world.add_nodes("s16")
    await world.place(node, first)
    await world.run(minutes=20, seconds=30)
    world.apply(*second)
    await world.run(minutes=16)
    await world.thaw()
    await world.run(minutes=2)
    assert ("JobNearlyDone" in world.staying(), not moved(world)) == (left_to_finish, left_to_finish)
    await world.run(minutes=5)
    assert (node in names(world), not moved(world)) == (False, left_to_finish)


@pytest.mark.parametrize(("price", "restarted"), [("0", True), ("0.001", False)])
@virtual
async def test_the_tail_of_a_batch_is_not_restarted(price, restarted):
    world = Layout(priced(price, ONLY_S4))
    for node in await world.add_nodes("s4", "s4"):
        await world.place(node, m.job(f"short-{node}", cpu="2", run_time="30m"))
        await world.place(node, m.job(f"long-{node}", cpu="2", run_time="45m"))
    await world.thaw()
    await world.run(minutes=48)
    assert (bool(moved(world)), bool(world.nodes)) == (restarted, restarted)


@virtual
async def test_a_wait_is_not_announced_again_with_every_pod_that_comes_or_goes():
    world, source = await two_that_fit_on_one(priced("50", ONLY_S4, after="0s"))
    before, times = len(set(waits_said(world))), set()
    for number in range(1, 16):
        await world.place(source, m.deployment("visitor", number, "10m", memory="1Mi"))
        await world.run(seconds=30)
        times.add(world.waits_until(source))
    assert (before, len(times), len(set(waits_said(world))) - before) == (1, 15, 0)
    await world.run(minutes=15)
    assert "moving 16 pods" in waits_said(world)[-1]


@virtual
async def test_a_steady_cluster_in_which_many_nodes_wait_makes_few_plans(monkeypatch):
    world = Layout(priced("50", ONLY_S4))
    await world.add_nodes(*["s4"] * 30)
    world.apply(m.deployment("web", 30, "1"))
    await world.thaw()
    await world.run(minutes=40)
    plans, plan = [], controller.plan_disruption
    monkeypatch.setattr(controller, "plan_disruption", lambda *args: plans.append(1) or plan(*args))
    await world.run(minutes=30)
    assert world.metric("nodesmith_nodes_staying", code="NotYetWorthMoving") == 30
    assert 0 < len(plans) <= 4
