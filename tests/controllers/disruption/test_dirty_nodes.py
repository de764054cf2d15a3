"""In a large cluster, a change leads to a look at the nodes that it touches."""

from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, POD
from nodesmith.controllers.disruption import controller
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual


@pytest.fixture
def looks(monkeypatch):
    """For each plan, the nodes that it was about. None is all of them."""
    seen, plan = [], controller.plan_disruption

    def noted(*args, **options):
        seen.append(options.get("only"))
        return plan(*args, **options)

    monkeypatch.setattr(controller, "FEW_NODES", 5)
    monkeypatch.setattr(controller, "plan_disruption", noted)
    return seen


async def settled(looks):
    world = Layout(frozen_pool("default", m.among(keys.INSTANCE_TYPE, "s4")))
    for node in await world.add_nodes(*["s4"] * 20):
        await world.place(node, m.deployment(node, 1, "3"))
    await world.thaw()
    await world.run(minutes=11)
    looks.clear()
    await world.until(lambda: looks)
    looks.clear()
    return world


@virtual
async def test_heartbeats_cause_no_plan(looks):
    world = await settled(looks)
    for second in range(120):
        beat = {"status": {"nodeInfo": {"bootID": str(second)}}}
        world.patch(NODE, world.nodes[second % 20].name, beat, status=True)
        await world.run(seconds=1)
    assert looks == []


@virtual
async def test_a_change_to_a_pod_changes_the_reason_of_its_node_alone(looks):
    world = await settled(looks)
    (pod,) = world.pods("node-3")
    world.patch(POD, pod.key, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})
    await world.run(seconds=30)
    assert looks == [{"node-3"}]
    staying = {code: world.metric("nodesmith_nodes_staying", code=code) for code in world.staying()}
    assert staying == {"DoNotDisrupt": 1, "NoCheaperOption": 19}


@virtual
async def test_a_node_that_could_go_calls_for_a_full_plan(looks):
    world = await settled(looks)
    world.scale("node-3", 0)
    await world.run(seconds=60)
    assert (looks[0], None in looks, len(world.nodes)) == ({"node-3"}, True, 19)
    await world.settles()


@virtual
async def test_room_that_one_node_gains_is_found_for_the_others_within_minutes(looks):
    world = await settled(looks)
    protected = {keys.DO_NOT_DISRUPT: "true"}
    await world.place("node-3", m.deployment("keeper", 1, "100m", annotations=protected))
    world.scale("node-3", 0)
    await world.run(minutes=6)
    assert len(world.nodes) == 19


@virtual
async def test_a_merge_that_waits_starts_on_time_between_two_full_plans(looks, monkeypatch):
    monkeypatch.setattr(controller, "IN_FULL_EVERY", timedelta(days=1))
    monkeypatch.setattr(controller, "MOST_CHANGED", 1)
    types = [m.instance_type("s2", 2, 8, 0.10), m.instance_type("s4", 4, 16, 0.18)]
    world = Layout(frozen_pool(settings={"eviction-price": "0.001"}), types=types)
    for node in await world.add_nodes(*["s4"] * 4):
        await world.place(node, m.deployment(node, 1, "4"))
    for node in await world.add_nodes("s2", "s2"):
        await world.place(node, m.deployment(node, 1, "1900m"))
    await world.run(minutes=1)
    await world.thaw()
    await world.run(minutes=2)
    until = world.waits_until(node)
    world.patch(NODE, world.nodes[0].name, {"metadata": {"labels": {"team": "a"}}})  # outdates the estimates
    await world.until(lambda: world.launches, seconds=(until - world.clock.now()).total_seconds() + 15)
    assert world.clock.now() >= until - timedelta(seconds=2)
