from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL
from nodesmith.planning.takeover import grace_ends
from tests.support import manifests as m
from tests.support.world import World, virtual


def kill_at_write(world, number, hooks):
    seen = []

    def count(request):
        if request.writes and request.kind is NODE_POOL:
            seen.append(request)
            if len(seen) == number:
                world.restart_soon()

    getattr(world.network, hooks).append(count)


@pytest.mark.parametrize("hooks", ["before", "after"])
@pytest.mark.parametrize("number", [1, 2, 3])
@virtual
async def test_a_pool_of_our_own_never_gets_the_grace(number, hooks):
    world = World()
    first = world.context
    kill_at_write(world, number, hooks)
    await world.run(minutes=1)
    world.patch(NODE_POOL, "default", {"spec": {"template": {"metadata": {"labels": {"team": "a"}}}}})
    await world.run(minutes=1)
    versions = [pool for _, pool in world.versions(NODE_POOL)]
    assert world.context is not first
    assert keys.POOL_HASH in versions[-1].metadata.annotations
    assert {grace_ends(pool, world.clock.now()) for pool in versions} == {None}


@virtual
async def test_karpenters_pool_gets_it_once():
    pool = m.pool()
    pool["metadata"]["annotations"] = {keys.POOL_HASH: "7428780003907761376", keys.POOL_HASH_VERSION: "v3"}
    world = World(pool)
    met = world.clock.now()
    await world.run(minutes=30)
    await world.restart()
    await world.run(minutes=1)
    assert grace_ends(world.versions(NODE_POOL)[-1][1], world.clock.now()) == met + timedelta(hours=1)
