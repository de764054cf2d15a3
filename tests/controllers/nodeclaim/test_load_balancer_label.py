"""A node whose label says that it is not excluded from load balancers."""

import pytest

from nodesmith.api.keys import EXCLUDE_FROM_LOAD_BALANCERS as LABEL
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.sim.observer import USER
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual


@pytest.mark.parametrize("way", ["drift", "deletion"])
@pytest.mark.parametrize(("value", "then"), [("false", "karpenter"), ("0", "karpenter"), ("", ""), ("true", "true")])
@virtual
async def test_a_false_value_is_overwritten_before_the_first_eviction(way, value, then):
    world = Layout(frozen_pool(after="Never"))
    await world.add_nodes("s4")
    world.apply(m.deployment("web", 1, "3"))
    await world.run(minutes=1)
    name = world.nodes[0].name
    world.cluster.server.patch(NODE, name, {"metadata": {"labels": {LABEL: value}}}, USER)
    if way == "drift":
        world.drift()
        await world.thaw()
    else:
        world.cluster.server.delete(NODE_CLAIM, world.claims[0].name, USER)
    await world.until(lambda: world.evictions)
    assert world.cluster.get(NODE, name).metadata.labels[LABEL] == then
