"""Pods with ephemeral and pre-made volumes, from launch to consolidation."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import VOLUME_CLAIM
from tests.cluster.test_volumes import SCRATCH, STATIC, premade
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r
from tests.support.controllers.layouts import Layout
from tests.support.controllers.world import World, virtual


@pytest.mark.parametrize("storage_class", [r.storage_class("fast"), STATIC], ids=["provisioned", "published"])
@pytest.mark.parametrize("workload", [m.deployment, m.stateful_set])
@virtual
async def test_a_pod_with_a_scratch_volume_moves_to_a_smaller_node(storage_class, workload):
    world = Layout(storage_class)
    await world.add_nodes("s16")
    world.apply(workload("web", 1, "1", volumes=SCRATCH))
    await world.run(minutes=1)
    assert (world.fleet, len(world.running("web"))) == (["s16"], 1)
    await world.thaw()
    await world.settles()
    assert (world.fleet, len(world.running("web")), world.rollbacks) == (["s2"], 1, [])


@virtual
async def test_pods_that_each_need_a_nodes_one_disk_get_a_node_each_and_stay():
    world = World(STATIC, m.deployment("web", 3, volumes=SCRATCH))
    await world.run(minutes=40)
    assert (len(world.running("web")), len(world.nodes), len(world.launched)) == (3, 3, 3)


@virtual
async def test_a_pod_gets_a_node_in_the_zone_of_a_pre_made_volume():
    claim = r.volume_claim("data", storageClassName="fast")
    world = World(STATIC, premade("v", r.in_zone("zc")), claim, m.pod("db", volumes=r.mounts("data")))
    await world.run(minutes=3)
    assert [node.metadata.labels[keys.ZONE] for node in world.nodes] == ["zc"]
    assert (len(world.running("db")), world.cluster.get(VOLUME_CLAIM, "default/data").spec.volume_name) == (1, "v")


@virtual
async def test_a_claim_whose_selected_node_is_gone_is_provisioned_elsewhere():
    claim = r.volume_claim("data", storageClassName="fast")
    chosen = model.with_metadata(claim, annotations={"volume.kubernetes.io/selected-node": "gone"})
    world = World(r.storage_class("fast"), chosen, m.pod("db", volumes=r.mounts("data")))
    await world.run(minutes=3)
    assert len(world.running("db")) == 1
