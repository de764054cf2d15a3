"""What the tests of moves start from."""

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool

PROTECTED = {keys.DO_NOT_DISRUPT: "true"}
ONLY_S4 = m.among(keys.INSTANCE_TYPE, "s4")


def names(world):
    return {node.name for node in world.nodes}


async def oversized(*manifests, pod=None, **options):
    """One s16 with a 1-CPU pod, which an s2 would hold."""
    world = Layout(*manifests, **options)
    (big,) = await world.add_nodes("s16")
    await world.place(big, pod or m.deployment("web", 1, "1"))
    await world.thaw()
    return world, big


async def roomy_fleet(count):
    """Drifted nodes with a large pod, a small one, and room for another small one."""
    world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
    for number, node in enumerate(await world.add_nodes(*["s4"] * count)):
        await world.place(node, m.deployment(f"large-{number}", 1, "3"))
        await world.place(node, m.deployment(f"small-{number}", 1, "400m"))
    world.drift()
    return world


async def half_drained(evicted, *manifests):
    """The replacement of an s16 by an s8 that its eight pods fill, once that many have been evicted, two at a time."""
    world, big = await oversized(m.pdb("api", maxUnavailable=2), *manifests, pod=m.deployment("api", 8, "990m"))
    await world.until(lambda: world.launches and len(world.evictions) >= evicted)
    return world, big
