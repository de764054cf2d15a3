"""The `operator_*` metrics, and the events on conditions and finalizers."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import EVENT, NODE, NODE_CLAIM, NODE_POOL
from nodesmith.controllers.runtime.context import Settings
from nodesmith.sim.observer import USER
from tests.controllers.hearing import told
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, idle_pool, virtual

OF_POOL = {"karpenter_sh_nodepool": "default", "karpenter_kwok_sh_kwoknodeclass": "default"}


async def one_node(**options):
    world = World(idle_pool(), **options)
    await world.run(seconds=5)
    world.apply(claim("a", pool="default"))
    await world.run(minutes=2)
    return world


def set_condition(world, name, status):
    world.cluster.server.set_conditions(NODE, name, [{"type": "DiskPressure", "status": status, "reason": "R"}], USER)


@virtual
async def test_a_nodes_condition_is_timed_counted_and_told():
    world = await one_node()
    name, labels = world.nodes[0].name, {"type": "DiskPressure", "karpenter_sh_initialized": "true", **OF_POOL}
    for status, seconds in (("False", 40), ("True", 25)):
        set_condition(world, name, status)
        await world.run(seconds=seconds)
    family = "operator_node_status_condition"
    assert world.metric(f"{family}_transitions_total", status="True", reason="R", **labels) == 1
    assert world.metric(f"{family}_transition_seconds_sum", status="False", **labels) == 40
    assert world.metric(f"{family}_current_status_seconds", **labels) == 25
    assert (told(world, "DiskPressure"), world.events("DiskPressure")) == (
        [("Node", "Normal")],
        ["DiskPressure is now True"],
    )


@virtual
async def test_claims_and_pools_are_counted_once_and_a_restart_counts_nothing():
    world = await one_node()
    claims, pools = (f"operator_{kind}_status_condition_transitions_total" for kind in ("nodeclaim", "nodepool"))
    assert world.metric(claims, type="Initialized", status="True", karpenter_sh_nodepool="default") == 1
    assert world.metric(pools, type="Ready", status="True") == 1
    assert 30 <= world.metric("operator_nodeclaim_status_condition_transition_seconds_sum", type="Ready") <= 35
    events = len(world.cluster.server.all(EVENT))
    await world.restart()
    await world.run(minutes=2)
    assert (world.metric(claims), world.metric(pools)) == (0, 0)
    assert len(world.cluster.server.all(EVENT)) <= events + 3  # why the node stays, on it, its claim and its pool


@virtual
async def test_a_pool_whose_health_is_unknown_again_says_so():
    world = await one_node()
    world.apply(idle_pool(weight=5))
    await world.run(seconds=10)
    assert world.events("NodeRegistrationHealthy") == [
        f"NodeRegistrationHealthy is now {s}" for s in ("True", "Unknown")
    ]


@pytest.mark.parametrize("observed", [True, False])
@virtual
async def test_an_end_is_timed_and_each_finalizer_told(observed):
    world = await one_node(settings=Settings(object_gauges=observed))
    world.delete(NODE_CLAIM, "a")
    await world.until(lambda: not world.claims)
    world.patch(NODE_POOL, "default", {"metadata": {"finalizers": ["example.com/hold"]}})
    world.delete(NODE_POOL, "default")
    await world.run(seconds=30)
    ending = "operator_nodepool_termination_current_time_seconds"
    assert world.metric(ending) == pytest.approx(30 * observed, abs=1 * observed)
    world.patch(NODE_POOL, "default", {"metadata": {"finalizers": []}})
    await world.run(seconds=5)
    assert world.metric("operator_nodepool_termination_duration_seconds_sum") == pytest.approx(30, abs=1)
    for kind in ("node", "nodeclaim"):
        assert world.metric(f"operator_{kind}_termination_duration_seconds_count", **OF_POOL) == 1
    assert world.metric(ending) == 0
    assert told(world, "Finalized") == [(kind, "Normal") for kind in ("Node", "NodeClaim", "NodePool") if observed]
    assert (f"Finalized {keys.TERMINATION}" in world.events("Finalized")) == observed


@virtual
async def test_a_node_that_is_not_ours_is_counted_but_gets_no_event():
    world = World(m.pool())
    world.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "theirs"}})
    for status in ("False", "True"):
        await world.run(seconds=5)
        set_condition(world, "theirs", status)
    await world.run(seconds=5)
    assert world.metric("operator_node_status_condition_transitions_total", type="DiskPressure") == 2
    assert told(world, "DiskPressure") == []
