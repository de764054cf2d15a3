from datetime import timedelta

from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL, POD
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, idle_pool, virtual


def consolidatable(world):
    return world.claims[0].status.is_true("Consolidatable")


@virtual
async def test_a_node_is_consolidatable_once_its_pods_have_held_still():
    world = World(idle_pool(after="60s"), claim("a", pool="default"))
    for change in (
        lambda: None,
        lambda: world.apply(m.pod("web")),
        lambda: world.delete(POD, "default/web"),
    ):
        await world.until(lambda: world.nodes and world.nodes[0].initialized)
        change()
        await world.run(seconds=57)
        assert world.claims[0].status.condition("Consolidatable") is None
        await world.run(seconds=5)
        assert consolidatable(world)


@virtual
async def test_daemons_are_no_pod_events_and_a_pool_edit_counts_at_once():
    world = World(idle_pool(after="30s"), claim("a", pool="default"))
    await world.run(minutes=2)
    world.apply(m.daemon_set("agent"))
    await world.run(seconds=10)
    assert (consolidatable(world), world.claims[0].status.last_pod_event_time) == (True, None)
    world.patch(NODE_POOL, "default", {"spec": {"disruption": {"consolidateAfter": "Never"}}})
    await world.run(seconds=1)
    assert not consolidatable(world)


@virtual
async def test_a_burst_of_pods_costs_few_writes_and_its_last_event_is_kept():
    world = World(claim("a"), pool=None)
    await world.run(minutes=1)
    before = len(world.versions(NODE_CLAIM))
    for number in range(15):
        last = world.clock.now()
        world.apply(m.pod(f"web-{number}"))
        await world.run(seconds=1)
    await world.run(minutes=1)
    assert len(world.versions(NODE_CLAIM)) - before == 3
    assert abs(world.claims[0].status.last_pod_event_time - last) <= timedelta(seconds=1)
    assert not consolidatable(world)  # it has no pool


@virtual
async def test_a_pod_that_came_while_we_were_down_counts():
    world = World(idle_pool(after="60s"), claim("a", pool="default"))
    await world.run(minutes=5)
    await world.kill()
    world.apply(m.pod("web"))
    await world.run(seconds=20)
    world.start()
    await world.run(seconds=38)
    assert not consolidatable(world)
    await world.run(seconds=4)
    assert consolidatable(world)
