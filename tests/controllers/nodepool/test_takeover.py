from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
from nodesmith.planning.nodes.drift import grace_ends
from tests.support import manifests as m
from tests.support.controllers.world import World, virtual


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


async def met_with_another_hash(template=None):
    """A fleet of two, whose pool and claims all bear a hash that is not ours."""
    world = World(m.deployment("web", 2, "9"))
    await world.run(minutes=2)
    await world.kill()
    stamp = {"metadata": {"annotations": {keys.POOL_HASH: "1234", keys.TAKEOVER: None}}}
    for claim in world.claims:
        world.patch(NODE_CLAIM, claim.name, stamp)
    world.patch(NODE_POOL, "default", stamp | {"spec": {"template": template or {}}})
    world.start()
    await world.run(seconds=10)
    return world


def drifted(world):
    return [
        claim.status.is_true("Drifted") for claim in world.claims if keys.REPLACES not in claim.metadata.annotations
    ]


@virtual
async def test_a_hash_that_disagrees_rolls_no_fleet_that_matches_its_template():
    world = await met_with_another_hash()
    (warning,) = world.events("HashDisputed")
    assert "left the hash 1234" in warning
    assert "2 in all" in warning
    await world.restart()
    await world.stays_quiet(minutes=90)
    assert drifted(world) == [False, False]


@virtual
async def test_an_edit_that_no_controller_saw_is_drift_all_the_same():
    world = await met_with_another_hash({"metadata": {"labels": {"team": "a"}}})
    assert (drifted(world), world.events("HashDisputed")) == ([True, True], [])


@pytest.mark.parametrize(
    "fix",
    [
        {"metadata": {"annotations": {keys.TAKEOVER: None}}},
        {"spec": {"template": {"spec": {"taints": []}}}},  # which no claim shows
    ],
)
@virtual
async def test_the_fixes_that_the_warning_names_end_the_hold(fix):
    world = await met_with_another_hash()
    world.patch(NODE_POOL, "default", fix)
    await world.run(seconds=5)
    assert drifted(world) == [True, True]
