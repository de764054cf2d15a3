"""When waiting pods are planned for."""

from tests.support import manifests as m
from tests.support.controllers.world import World, virtual


@virtual
async def test_pods_that_have_waited_get_the_best_of_pools_applied_together_without_another_batch():
    world = World(m.deployment("web", 2), pool=None)
    await world.run(seconds=15)
    world.apply(m.pool("light"))
    await world.run(seconds=0.1)
    world.apply(m.pool("heavy", weight=5))
    await world.run(seconds=0.6)
    assert [claim.pool_name for claim in world.claims] == ["heavy"]
