"""Small nodes get a head start where the scheduler would put their pods on the large ones."""

from nodesmith.api.kinds import NODE_CLAIM
from tests.support import manifests as m
from tests.support.controllers.world import World, virtual

TYPES = (m.instance_type("small", 1, 4, 0.02), m.instance_type("large", 32, 128, 1.6))


def burst(**options):
    pods = m.deployment("little", 60, "900m", memory="3Gi"), m.deployment("big", 6, "16", memory="64Gi")
    return World(m.node_class(**options), *pods, types=TYPES)


def launch_times(world):
    return [second for second, change in world.changes if change.kind is NODE_CLAIM and change.old is None]


@virtual
async def test_no_node_is_bought_in_vain_and_no_pod_is_moved():
    world = burst()
    await world.run(minutes=10)
    assert (len(world.running()), world.evicted) == (66, [])
    assert len(world.claims_ever) == len(world.fleet) == 63
    assert world.events("LaunchDeferred")


@virtual
async def test_the_large_nodes_wait_only_so_long_for_small_ones_that_do_not_come():
    world = burst(delay="10m")
    await world.run(minutes=5)
    times = launch_times(world)
    assert len(times) == 63
    assert 90 <= times[-1] - times[0] <= 130


@virtual
async def test_another_pod_does_not_wait_with_them():
    world = burst(delay="10m")
    await world.run(seconds=20)
    world.apply(m.deployment("whole", 1, "32", memory="128Gi"))
    await world.run(seconds=15)
    assert len(launch_times(world)) == 61
