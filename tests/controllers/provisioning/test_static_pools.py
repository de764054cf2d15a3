"""Pools with `replicas`."""

import pytest

from nodesmith.api import keys, kinds
from nodesmith.sim.cluster.context import NodeBootSettings
from tests.support import manifests as m
from tests.support.controllers.gates import GATED, most_claims_at_once
from tests.support.controllers.world import World, virtual


def static(replicas, *types, **options):
    return m.pool("fixed", m.among(keys.INSTANCE_TYPE, *types or ["s4"]), replicas=replicas, **options)


async def started(replicas, *manifests, types=(), **options):
    world = World(static(replicas, *types, **options), *manifests, settings=GATED)
    await world.run(minutes=2)
    return world


def edit(world, **spec):
    world.patch(kinds.NODE_POOL, "fixed", {"spec": spec})


def drift(world):
    edit(world, template={"metadata": {"labels": {"version": "2"}}})


def versions(world):
    return [claim.metadata.labels.get("version") for claim in world.claims]


def said(world, reason):
    return " ".join(world.events(reason))


@virtual
async def test_it_follows_its_replicas_and_keeps_empty_nodes():
    world = await started(3, budgets=[{"nodes": "0"}])
    assert world.fleet == ["s4"] * 3
    await world.stays_quiet()
    for replicas in (5, 1, 0):
        edit(world, replicas=replicas)
        await world.run(minutes=2)
        assert len(world.nodes) == replicas
    assert len(world.claims_ever) == 5


@virtual
async def test_without_the_gate_nothing_is_launched_and_the_pool_says_so():
    world = World(static(2))
    await world.run(minutes=2)
    assert not world.claims_ever
    assert "StaticCapacity" in said(world, "GateOff")


@virtual
async def test_more_than_one_plan_of_launches_and_a_restart_give_the_exact_number():
    world = World(static(130), settings=GATED)
    await world.until(lambda: len(world.claims) >= 100)
    await world.restart()
    await world.run(minutes=2)
    assert len(world.claims_ever) == len(world.nodes) == 130


@virtual
async def test_the_limit_holds_and_is_named():
    world = await started(10, limits={"nodes": "4"})
    assert len(world.claims_ever) == 4
    assert "limit of 4 nodes" in said(world, "LimitReached")


@virtual
async def test_waiting_pods_use_its_nodes_before_another_pool_grows():
    world = await started(2, m.pool(), m.deployment("web", 3, "3"))
    assert sorted(claim.pool_name for claim in world.claims) == ["default", "fixed", "fixed"]
    assert not world.pending()


@virtual
async def test_empty_nodes_go_first_and_protected_pods_last():
    world = await started(5)
    busy, quiet, guarded = (node.name for node in world.nodes[:3])
    world.apply(
        m.pod("a", nodeName=busy),
        m.pod("b", nodeName=busy),
        m.pod("c", nodeName=quiet),
        m.pod("d", nodeName=guarded, annotations={keys.DO_NOT_DISRUPT: "true"}),
    )
    for left in ({busy, quiet, guarded}, {busy, guarded}, {guarded}):
        edit(world, replicas=len(left))
        await world.run(minutes=2)
        assert {node.name for node in world.nodes} == left


@virtual
async def test_a_node_with_do_not_disrupt_outlasts_the_replicas():
    world = await started(2)
    kept = world.nodes[0].name
    world.patch(kinds.NODE, kept, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})
    edit(world, replicas=0)
    await world.run(minutes=2)
    assert [node.name for node in world.nodes] == [kept]
    assert keys.DO_NOT_DISRUPT in said(world, "DoNotDisrupt")


@pytest.mark.parametrize(("budget", "limit", "most"), [("4", 8, 8), ("2", 20, 8), ("100%", 20, 11)])
@virtual
async def test_drift_replaces_one_for_one_within_budget_and_limit(budget, limit, most):
    world = await started(6, m.deployment("web", 4, "3"), budgets=[{"nodes": budget}], limits={"nodes": str(limit)})
    drift(world)
    await world.run(minutes=20)
    assert versions(world) == ["2"] * 6
    assert (len(world.claims_ever), most_claims_at_once(world)) == (12, most)
    assert (len(world.evicted), len(world.running("web"))) == (4, 4)


@virtual
async def test_drift_at_the_limit_waits_and_says_for_what():
    world = await started(2, limits={"nodes": "2"})
    drift(world)
    await world.run(minutes=10)
    assert versions(world) == [None, None]
    assert "a new node must come before an old one goes" in said(world, "DisruptionBlocked")
    edit(world, limits={"nodes": "3"})
    await world.run(minutes=10)
    assert versions(world) == ["2", "2"]


@virtual
async def test_a_replacement_is_large_enough_for_the_pods():
    world = await started(1, m.deployment("web", 2, "3"), types=["s8"])
    edit(world, template={"metadata": {"labels": {"version": "2"}}, "spec": {"requirements": []}})
    await world.run(minutes=10)
    assert (versions(world), world.fleet, len(world.running("web"))) == (["2"], ["s8"], 2)


@virtual
async def test_a_replacement_that_never_joins_takes_no_old_node_with_it():
    world = await started(2, budgets=[{"nodes": "1"}])
    old = {claim.name for claim in world.claims}
    world.cloud.boot = NodeBootSettings(joins=False)
    drift(world)
    await world.run(minutes=40)
    assert old <= {claim.name for claim in world.claims}
    assert len(world.claims_ever) <= 6


@pytest.mark.parametrize("stop", ["drain times out", "pause"])
@virtual
async def test_a_roll_that_stops_halfway_through_a_node_gives_up_the_new_one(stop):
    web = m.deployment("web", 2, "1500m"), m.pdb("web", maxUnavailable=1)
    world = await started(1, *web, settings={"drain-timeout": "2m"})
    old = world.claims[0].name
    world.cloud.image, world.cloud.image_is_broken = "broken", True
    await world.until(lambda: len({pod.spec.node_name for pod in world.cluster.all(kinds.POD)} - {""}) == 2)
    if stop == "pause":
        world.cluster.pause()
    await world.until(lambda: any(claim.deleting for claim in world.claims))
    assert [claim.name for claim in world.claims if not claim.deleting] == [old]


@virtual
async def test_an_expired_node_is_replaced():
    world = await started(2, template={"expireAfter": "10m"})
    await world.run(minutes=12)
    assert (len(world.nodes), len(world.claims_ever)) == (2, 4)


@virtual
async def test_a_new_member_that_a_move_waits_for_is_not_bought_twice():
    world = await started(1, m.deployment("web", 2, "3"), types=["s8"], budgets=[{"nodes": "0"}])
    edit(world, replicas=2, template={"spec": {"requirements": [m.among(keys.INSTANCE_TYPE, "s4")]}})
    await world.run(seconds=5)
    edit(world, disruption={"budgets": [{"nodes": "100%"}]})
    await world.run(minutes=10)
    assert (world.fleet, len(world.claims_ever)) == (["s4", "s4"], 3)
