"""A roll that watches its new nodes, and stops itself."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL
from nodesmith.planning.rules.rolls import halt_of
from nodesmith.sim.cluster.context import NodeBootSettings
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual
from tests.support.sim.simulating import keeping_pool, moments, run, scenario

ONLY_S4 = m.among(keys.INSTANCE_TYPE, "s4")
FORCED = {"terminationGracePeriod": "2m"}


async def fleet(count, settings=None, template=None, **pod):
    world = Layout(frozen_pool("default", ONLY_S4, after="Never", settings=settings, template=template or {}))
    await world.add_nodes(*["s4"] * count)
    world.apply(m.deployment("web", count, "3", **pod))
    await world.run(minutes=1)
    return world


def publish(world, image, *, broken=False):
    world.cluster.provider.image, world.cluster.provider.image_is_broken = image, broken


def halt(world):
    return halt_of(world.cluster.get(NODE_POOL, "default"))


def images(world):
    return sorted(claim.status.image_id for claim in world.claims)


def test_a_broken_image_in_a_large_pool_reaches_three_nodes(tmp_path):
    nodes = [{"nodePool": "default", "instanceType": "s4", "count": 200, "pods": {"deployment/web": 1}}]
    story = scenario({"at": "1m", "nodeImage": {"name": "ami-bad", "broken": True}}, nodes=nodes)
    outcome = run(tmp_path, keeping_pool(budgets=[{"nodes": "1"}]), m.deployment("web", 200, "3"), story, span="1h")
    assert (outcome.launches, outcome.evictions, outcome.violations) == (3, 3, [])
    assert any("halted" in step.message and "ami-bad" in step.message for step in moments(outcome, "step"))


@pytest.mark.parametrize("way", ["forced", "forced past a PDB", "tolerating"])
@virtual
async def test_pods_that_leave_outside_a_move_are_evidence_too(way):
    tolerations = [{"operator": "Exists"}] if way == "tolerating" else []
    world = await fleet(6, template=None if tolerations else FORCED, tolerations=tolerations)
    if "PDB" in way:
        world.apply(m.pdb("web", maxUnavailable=1))
    publish(world, "bad", broken=True)
    await world.thaw({"nodes": "1"})
    await world.until(lambda: halt(world), seconds=3600)  # each replica waits for the one before
    assert images(world).count("bad") == 3


@virtual
async def test_consolidation_does_not_spread_an_image_that_is_unproven():
    world = Layout(frozen_pool())
    await world.add_nodes(*["s4"] * 6)
    world.apply(m.deployment("web", 6, "1", affinity=m.apart_from("web")))
    publish(world, "bad", broken=True)
    await world.run(minutes=6)
    await world.thaw({"nodes": "1"})
    await world.until(lambda: halt(world), seconds=3600)  # each replica waits for the one before
    assert images(world).count("bad") == 3


@virtual
async def test_open_readiness_checks_outlive_a_restart_and_end_when_the_image_is_taken_back():
    world = await fleet(6)
    world.apply(m.pdb("web", maxUnavailable=5))
    publish(world, "bad", broken=True)
    await world.thaw({"nodes": "1"})
    await world.run(minutes=4)
    await world.restart()
    await world.run(minutes=2)
    assert (world.launches, halt(world), "RollUnproven" in world.staying()) == (3, None, True)
    publish(world, "good")
    world.drift()
    await world.until(lambda: world.launches > 3, seconds=30)
    await world.settles()
    assert keys.ROLL not in world.cluster.get(NODE_POOL, "default").metadata.annotations


@pytest.mark.parametrize("cure", ["image", "template", "resume"])
@virtual
async def test_a_halt_outlives_a_restart_and_ends_with_its_cure(cure):
    world = await fleet(6)
    publish(world, "bad", broken=True)
    await world.thaw({"nodes": "1"})
    await world.run(minutes=4)
    await world.restart()
    await world.until(lambda: halt(world))
    await world.restart()
    await world.run(minutes=30)
    assert images(world).count("bad") == 3
    assert "RollHalted" in world.staying()
    assert world.metric("nodesmith_roll_halted", nodepool="default") == 1
    publish(world, "good" if cure == "image" else "bad")
    if cure == "template":
        world.drift()
    elif cure == "resume":
        world.cluster.kubelets.broken_nodes.clear()
        world.cluster.kubelets.fix_image("")  # starts the pods that have stalled
        world.cluster.resume("default")
    await world.settles()
    assert (halt(world), len(world.running("web")), len(set(images(world)))) == (None, 6, 1)
    assert world.metric("nodesmith_roll_halted", nodepool="default") == 0


@virtual
async def test_nodes_that_never_join_halt_it_too():
    world = await fleet(6)
    world.cluster.provider.boot = NodeBootSettings(joins=False)
    publish(world, "bad")
    await world.thaw({"nodes": "1"})
    await world.run(minutes=120)
    assert "was not usable" in halt(world).message
    assert (world.launches, world.evictions) == (3, [])


@virtual
async def test_failures_that_are_not_in_a_row_do_not_halt_it():
    world = await fleet(9, {"roll-ready-timeout": "20s"})
    cloud, broken = world.cluster.provider, world.cluster.kubelets.broken_nodes
    cloud.on_launch.append(lambda machine: len(cloud.machines) % 3 and broken.add(machine.node_name))
    publish(world, "flaky")
    await world.thaw({"nodes": "1"})
    await world.run(minutes=40)
    assert (images(world), len(broken), halt(world)) == (["flaky"] * 9, 6, None)


@virtual
async def test_pods_that_were_not_ready_before_are_no_evidence():
    world = await fleet(5, annotations={"nodesmith.dev/ready-time": "Never"})
    publish(world, "good")
    await world.thaw({"nodes": "1"})
    await world.run(minutes=40)
    assert (images(world), halt(world)) == (["good"] * 5, None)


@virtual
async def test_a_ramp_waits_for_the_pods_of_a_node_that_was_forced_out():
    world = await fleet(4, {"roll-ramp": "true"}, FORCED, annotations={keys.DO_NOT_DISRUPT: "true"})
    publish(world, "bad", broken=True)
    await world.thaw()
    await world.run(minutes=9)
    assert world.launches == 1


@pytest.mark.parametrize(("ramp", "rounds"), [("true", [1, 2, 4, 8]), ("false", [14, 1])])
@virtual
async def test_a_ramp_starts_with_one_node_and_doubles(ramp, rounds):
    world = await fleet(15, {"roll-ramp": ramp})
    world.drift()
    await world.thaw()
    await world.settles(minutes=15)
    assert [len(line["nodes"]) for line in world.logs if line["event"] == "disrupting nodes"] == rounds
