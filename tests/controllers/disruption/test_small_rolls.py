"""A roll keeps one old node serving until a new one works."""

import pytest

from nodesmith.api.kinds import NODE, POD
from nodesmith.sim.observer import USER
from tests.controllers.disruption.test_rolls import FORCED, ONLY_S4, fleet, halt, images, publish
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual

ROOMY = {"cpu": "16", "memory": "64Gi", "pods": "50"}


def ready(world):
    return sum(pod.ready and not pod.deleting for pod in world.cluster.all(POD))


@pytest.mark.parametrize("template", [None, FORCED])
@pytest.mark.parametrize(("size", "budget"), [(2, "10%"), (2, "100%"), (3, "1"), (3, "2"), (4, "2"), (6, "100%")])
@virtual
async def test_a_broken_image_never_takes_the_last_old_node_and_a_good_one_does(size, budget, template):
    world = await fleet(size, template=template)
    publish(world, "bad", broken=True)
    await world.thaw({"nodes": budget})
    await world.run(minutes=60)
    # Replicas that go one after another halt the roll at the third, unless their nodes' deadlines force them out.
    assert ready(world) == (1 if template else max(1, size - 3))
    assert world.staying() & {"RollUnproven", "RollHalted"}
    publish(world, "good")
    await world.run(minutes=30)
    assert (images(world), ready(world)) == (["good"] * size, size)


@virtual
async def test_a_second_broken_image_is_tried_on_the_node_that_serves_nothing():
    world = await fleet(2)
    publish(world, "bad", broken=True)
    await world.thaw({"nodes": "1"})
    await world.run(minutes=20)
    publish(world, "worse", broken=True)
    await world.run(minutes=40)
    assert (ready(world), images(world).count("worse")) == (1, 1)


@virtual
async def test_restarts_forget_nothing_even_where_the_nodes_share_no_workload():
    world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
    await world.add_nodes("s4", "s4")
    world.apply(m.deployment("web", 1, "3"), m.deployment("api", 1, "3"))
    await world.run(minutes=1)
    publish(world, "bad", broken=True)
    await world.thaw()
    await world.until(lambda: ready(world) == 1)
    await world.run(seconds=2)
    await world.restart()
    await world.run(minutes=60)
    assert ready(world) == 1


@pytest.mark.parametrize(("size", "ready_after"), [(1, "1s"), (2, "Never"), (2, "15m")])
@virtual
async def test_a_pool_of_one_rolls_and_so_do_pods_that_are_slow_or_never_ready(size, ready_after):
    world = await fleet(size, annotations={"nodesmith.dev/ready-time": ready_after})
    await world.run(minutes=20)
    publish(world, "good")
    await world.thaw()
    await world.run(minutes=40)
    assert images(world) == ["good"] * size


@virtual
async def test_a_roll_ends_when_its_pods_land_on_a_node_that_was_there():
    world = await fleet(2)
    world.apply(
        {"apiVersion": "v1", "kind": NODE.name, "metadata": {"name": "fixed"}, "status": {"allocatable": ROOMY}}
    )
    publish(world, "good")
    await world.thaw()
    await world.run(minutes=10)
    assert (images(world), ready(world)) == ([], 2)


@pytest.mark.parametrize(("rejected", "halts"), [(1, False), (1000, True)])
@virtual
async def test_the_successor_of_a_pod_that_the_kubelet_rejects_takes_over_its_check(rejected, halts):
    world = await fleet(6, annotations={"nodesmith.dev/ready-time": "30s"})
    publish(world, "new")
    await world.thaw({"nodes": "1"})
    old, seen = {node.name for node in world.nodes}, {}
    for _ in range(120):
        await world.run(seconds=10)
        for pod in world.cluster.all(POD):
            node = pod.spec.node_name
            if node and node not in old and not (pod.ready or pod.finished) and seen.get(node, 0) < rejected:
                seen[node] = seen.get(node, 0) + 1
                status = {"status": {"phase": "Failed", "reason": "OutOfcpu"}}
                world.cluster.server.patch(POD, pod.key, status, USER, status=True)
    assert (bool(halt(world)), images(world) == ["new"] * 6) == (halts, not halts)
