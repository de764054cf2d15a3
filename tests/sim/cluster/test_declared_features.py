"""Simulated kubelets declare the features that pods may need."""

from tests.support import manifests as m
from tests.support.controllers.world import World, virtual


@virtual
async def test_a_pod_that_needs_a_kubelet_feature_runs_on_a_new_node():
    world = World(m.deployment("web", 1, hostNetwork=True, hostUsers=False))
    await world.run(minutes=20)
    assert (len(world.running("web")), len(world.launched)) == (1, 1)
