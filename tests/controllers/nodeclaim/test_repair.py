"""Unhealthy nodes, and the health of pools."""

from datetime import UTC, datetime

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node, NodeStatus
from nodesmith.api.karpenter import KwokNodeClass, NodeClass
from nodesmith.api.meta import Condition
from nodesmith.planning.nodes.health import unhealthy_condition
from nodesmith.sim.cluster.context import NodeBootSettings
from tests.support import manifests as m
from tests.support.controllers.gates import GATED
from tests.support.controllers.world import World, virtual


async def started(nodes, settings=GATED):
    web = m.deployment("web", nodes, affinity=m.apart_from("web"), annotations={keys.DO_NOT_DISRUPT: "true"})
    pool = m.pool(budgets=[{"nodes": "0"}], template={"terminationGracePeriod": "24h"})
    world = World(pool, web, m.pdb("web", maxUnavailable=0), settings=settings)
    await world.run(minutes=2)
    return world


def set_ready(world, node, status):
    ready = {"type": "Ready", "status": status, "lastTransitionTime": format_time(world.clock.now())}
    world.patch(kinds.NODE, node.name, {"status": {"conditions": [ready]}}, status=True)


@pytest.mark.parametrize("status", ["False", "Unknown"])
@virtual
async def test_a_node_is_replaced_after_its_time_whatever_protects_it(status):
    world = await started(1)
    set_ready(world, sick := world.nodes[0], status)
    await world.run(minutes=9)
    assert not world.claims[0].deleting or len(world.claims) > 1
    await world.restart()
    await world.run(minutes=4)
    assert sick.name not in [node.name for node in world.nodes]
    assert len(world.running("web")) == 1
    labels = {"condition": "ready", "nodepool": "default", "capacity_type": "on-demand", "image_id": ""}
    assert world.metric("karpenter_nodeclaims_unhealthy_disrupted_total", **labels) == 1


@pytest.mark.parametrize("excuse", ["recovers", "gate off", "paused"])
@virtual
async def test_a_node_stays(excuse):
    world = await started(1, None if excuse == "gate off" else GATED)
    set_ready(world, sick := world.nodes[0], "False")
    await world.run(minutes=4)
    if excuse == "recovers":
        set_ready(world, sick, "True")
    elif excuse == "paused":
        world.cluster.pause()
    await world.run(minutes=30)
    assert sick.name in [node.name for node in world.nodes if not node.deleting]


@virtual
async def test_too_many_sick_nodes_stop_repairs():
    world = await started(10)
    sick = world.nodes[:4]
    for node in sick:
        set_ready(world, node, "False")
    await world.run(minutes=20)
    assert not any(claim.deleting for claim in world.claims)
    assert "more than 20% of those of nodepool default" in world.events("NodeRepairBlocked")[0]
    for node in sick[:2]:
        set_ready(world, node, "True")
    await world.run(minutes=5)
    assert {node.name for node in sick} - {node.name for node in world.nodes} == {node.name for node in sick[2:]}


@pytest.mark.parametrize(
    ("kind", "condition", "minutes"),
    [
        (KwokNodeClass, "Ready", 10),
        (KwokNodeClass, "KernelReady", None),
        (Ec2NodeClass, "Ready", 30),
        (Ec2NodeClass, "KernelReady", 30),
        (Ec2NodeClass, "AcceleratedHardwareReady", 10),
        (Ec2NodeClass, "DiskPressure", None),
        (NodeClass, "Ready", 30),
    ],
)
def test_how_long_a_condition_is_borne(kind, condition, minutes):
    since = datetime(2030, 1, 1, tzinfo=UTC)
    found = unhealthy_condition(
        kind.repair_after, Node(status=NodeStatus((Condition(condition, "False", last_transition_time=since),))), since
    )
    assert (found and (found.due - since).total_seconds() / 60) == minutes


@virtual
async def test_the_pools_condition_follows_its_launches():
    def health():
        found = world.cluster.get(kinds.NODE_POOL, "default").status.condition("NodeRegistrationHealthy")
        return found.status, found.reason

    world = World()
    await world.run(seconds=5)
    assert health()[0] == "Unknown"
    world.apply(m.deployment("web", 1, affinity=m.apart_from("web")))
    await world.run(minutes=2)
    await world.restart()
    world.cloud.boot = NodeBootSettings(joins=False)
    world.scale("web", 2)
    await world.run(minutes=20)
    assert health()[0] == "True"
    await world.run(minutes=15)
    assert health() == ("False", "RegistrationFailed")
    assert world.cluster.get(kinds.NODE_POOL, "default").status.is_true("Ready")
    await world.restart()
    await world.run(seconds=5)
    assert health()[0] == "False"
    world.patch(kinds.NODE_POOL, "default", {"spec": {"weight": 3}})
    await world.run(seconds=5)
    assert health()[0] == "Unknown"
