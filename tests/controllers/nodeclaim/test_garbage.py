import asyncio

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.providers.port import ProviderError
from nodesmith.sim.cluster.context import NodeBootSettings
from tests.support.controllers.world import World, claim, virtual


@pytest.mark.parametrize("joins", [True, False])
@virtual
async def test_a_claim_whose_instance_is_gone_is_collected(joins):
    world = World(claim("a"), pool=None, boot=NodeBootSettings(joins=joins))
    await world.run(minutes=1)
    world.cloud.interrupt(world.claims[0].status.provider_id)
    await world.until(lambda: not world.claims and not world.nodes, seconds=180)
    assert world.metric("karpenter_nodeclaims_disrupted_total", reason="garbage_collected") == 1


@virtual
async def test_a_ready_node_outweighs_a_listing_that_lacks_it():
    world = World(claim("a"), pool=None)

    async def nothing():
        return []

    world.cloud.instances = nothing
    await world.run(minutes=30)
    assert [made.deleting for made in world.claims] == [False]


@virtual
async def test_a_failed_listing_removes_nothing():
    world = World(claim("a"), pool=None)
    await world.run(minutes=1)

    async def fail():
        raise ProviderError("throttled")

    world.cloud.instances = fail
    world.cloud.interrupt(world.claims[0].status.provider_id)
    await world.run(minutes=30)
    assert [made.deleting for made in world.claims] == [False]


@virtual
async def test_a_launch_during_a_slow_listing_is_not_taken_for_lost():
    world = World(pool=None, boot=NodeBootSettings(seconds=600))
    listing = world.cloud.instances

    async def slow():
        found = await listing()
        await asyncio.sleep(55)
        return found

    world.cloud.instances = slow
    await world.run(seconds=5)
    world.apply(claim("a"))
    await world.run(minutes=12)
    assert world.claims[0].status.is_true("Ready")


@virtual
async def test_an_instance_launched_unreported_for_a_claim_since_deleted_is_collected():
    world = World(claim("a"), pool=None)
    world.cloud.launch_fault = lambda _: "unreported"
    await world.run(seconds=250)
    assert (len(world.instances), len(world.nodes)) == (1, 1)  # its claim may yet learn of it
    world.delete(NODE_CLAIM, "a")
    await world.run(minutes=3)
    assert (world.claims, world.instances, world.nodes) == ([], [], [])


@virtual
async def test_a_claim_that_the_watch_has_not_shown_keeps_its_instance_and_node():
    world = World(claim("a"), pool=None)
    await world.run(minutes=2)
    world.context.store.forget(NODE_CLAIM, world.claims[0])
    await world.run(minutes=10)
    assert (len(world.instances), world.nodes[0].metadata.finalizers) == (1, (keys.TERMINATION,))


@virtual
async def test_a_node_whose_claim_was_forced_away_is_released():
    world = World(claim("a"), pool=None)
    await world.run(minutes=1)
    await world.kill()
    world.patch(NODE_CLAIM, "a", {"metadata": {"finalizers": None}})
    world.delete(NODE_CLAIM, "a")
    world.start()
    await world.until(lambda: not world.nodes, seconds=3)
    await world.until(lambda: not world.instances, seconds=130)


@virtual
async def test_nodes_that_are_not_ours_are_never_touched():
    meta = {"name": "theirs", "finalizers": [keys.TERMINATION], "labels": {"other.test/otherclass": "default"}}
    world = World(
        {"apiVersion": "v1", "kind": "Node", "metadata": meta, "spec": {"providerID": "other://1"}}, pool=None
    )
    await world.run(minutes=10)
    world.delete(NODE, "theirs")
    await world.run(minutes=10)
    assert (len(world.nodes), world.network.writes) == (1, [])
