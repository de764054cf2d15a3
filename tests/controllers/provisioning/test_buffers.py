"""CapacityBuffers."""

from random import Random

import pytest

from nodesmith.api import keys, kinds
from nodesmith.cluster.buffers import buffer_request
from tests.support import manifests as m
from tests.support.controllers.gates import GATED
from tests.support.controllers.world import World, virtual


async def started(*manifests):
    world = World(*manifests, settings=GATED)
    await world.run(minutes=3)
    return world


def spare(places, cpu="3", **options):
    return m.stored_template("spare", cpu, **options), m.buffer("spare", replicas=places)


def only(*types):
    return m.pool("default", m.among(keys.INSTANCE_TYPE, *types))


def standing(world, name="spare"):
    status = world.cluster.get(kinds.CAPACITY_BUFFER, f"default/{name}").status
    return status.replicas, *(condition.reason for condition in status.conditions)


@pytest.mark.parametrize(
    ("spec", "places"),
    [
        ({"replicas": 3}, 3),
        ({"percentage": 20}, 3),
        ({"percentage": 0}, 0),
        ({"replicas": 2, "percentage": 50}, 6),
        ({"replicas": 9, "percentage": 50}, 9),
        ({"replicas": 9, "limits": {"cpu": "2200m"}}, 4),
        ({"replicas": 2, "limits": {"cpu": "8"}}, 2),
        ({"limits": {"cpu": "8", "memory": "640Mi"}}, 5),
        ({"limits": {"nvidia.com/gpu": "8"}}, 0),
        ({"replicas": 10_001}, "ResolutionFailed"),
        ({"limits": {"cpu": "lots"}}, "ResolutionFailed"),
        ({"replicas": 1, "podTemplateRef": {"name": "too"}}, "ResolutionFailed"),
    ],
)
def test_how_many_places(spec, places):
    web = m.typed(kinds.SCALABLE["Deployment"], m.deployment("web", 11, "500m"))
    wish = buffer_request(m.typed(kinds.CAPACITY_BUFFER, m.buffer("b", deployment="web", **spec)), lambda *_: web)
    assert (wish.code if isinstance(places, str) else wish.places) == places


@virtual
async def test_room_is_bought_kept_across_a_restart_and_let_go():
    world = await started(only("s4"), *spare(2))
    assert (world.fleet, standing(world)) == (["s4", "s4"], (2, "Resolved", "FitsExistingCapacity"))
    assert "keeps room for capacitybuffer default/spare" in world.events("Unconsolidatable")[-1]
    await world.restart()
    await world.stays_quiet()
    world.delete(kinds.CAPACITY_BUFFER, "default/spare")
    await world.run(minutes=2)
    assert not world.nodes


@virtual
async def test_without_the_gate_a_buffer_is_not_read():
    world = World(*spare(2))
    await world.run(minutes=2)
    assert not world.claims_ever


@virtual
async def test_a_pod_takes_the_room_at_once_and_it_is_bought_again():
    world = await started(only("s4"), *spare(1))
    world.apply(m.deployment("web", 1, "3"))
    await world.run(seconds=10)
    assert world.running("web")
    await world.run(minutes=2)
    assert world.fleet == ["s4", "s4"]
    await world.stays_quiet()


@virtual
async def test_holes_beside_real_pods_serve():
    world = await started(only("s4"), m.deployment("web", 1, "2"))
    world.apply(*spare(1, "1"))
    await world.run(minutes=2)
    assert (len(world.claims_ever), standing(world)[-1]) == (1, "FitsExistingCapacity")


@virtual
async def test_real_pods_get_the_limit_first():
    world = await started(m.pool(limits={"cpu": "4"}), *spare(4), m.deployment("web", 1, "3"))
    assert (world.fleet, len(world.running("web")), standing(world)[-1]) == (["s4"], 1, "RequiresNewCapacity")
    status = world.cluster.get(kinds.CAPACITY_BUFFER, "default/spare").status
    assert "limit of 4 cpu" in status.condition("Provisioning").message


@virtual
async def test_it_follows_a_deployment_that_comes_later_and_avoids_its_pods():
    world = await started(m.buffer("spare", deployment="web", percentage=50))
    assert standing(world) == (None, "ScalableRefNotFound", "NotReadyForProvisioning")
    world.apply(m.deployment("web", 2, affinity=m.apart_from("web")))
    await world.run(minutes=3)
    assert (len(world.nodes), standing(world)[0]) == (3, 1)
    world.scale("web", 5)
    await world.run(minutes=3)
    assert (len(world.nodes), standing(world)[0]) == (8, 3)
    await world.stays_quiet()


@virtual
async def test_a_smaller_buffer_gets_a_smaller_node_with_no_gap():
    world = await started(only("s2", "s16"), *spare(15, "1"))
    world.patch(kinds.CAPACITY_BUFFER, "default/spare", {"spec": {"replicas": 1}})
    await world.run(minutes=10)
    assert world.fleet == ["s2"]
    await world.stays_quiet()


@virtual
async def test_a_drifted_host_is_replaced_before_it_goes():
    world = await started(only("s4"), *spare(2))
    world.patch(kinds.NODE_POOL, "default", {"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}})
    await world.until(lambda: any(claim.deleting for claim in world.claims))
    assert sum(node.initialized for node in world.nodes) == 4
    await world.run(minutes=5)
    assert (len(world.nodes), len(world.claims_ever)) == (2, 4)


@pytest.mark.parametrize("seed", range(8))
@virtual
async def test_consolidation_beside_buffers_settles(seed):
    random = Random(seed)
    sizes = ["300m", "700m", "1", "1500m", "3"]
    apps = [m.deployment(f"app{n}", random.randint(4, 10), random.choice(sizes)) for n in range(4)]
    buffers = [m.stored_template(name, random.choice(sizes)) for name in "ab"]
    buffers += (m.buffer(name, replicas=random.randint(1, 5)) for name in "ab")
    world = await started(only("s2", "s4", "s8"), *apps, *buffers)
    before = world.cloud.hourly_cost
    for n in range(4):
        world.scale(f"app{n}", random.randint(1, 3))
    await world.run(minutes=40)
    await world.stays_quiet(minutes=60)
    assert world.cloud.hourly_cost < before
    assert standing(world, "a")[-1] == standing(world, "b")[-1] == "FitsExistingCapacity"


@virtual
async def test_no_room_is_kept_for_pods_with_devices():
    world = await started(*spare(1, resourceClaims=[{"name": "gpu"}]))
    assert (world.claims_ever, standing(world)) == ([], (None, "ResolutionFailed", "NotReadyForProvisioning"))
