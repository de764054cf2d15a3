"""Faults in a node's life that users of other autoscalers have reported, from pending pod to quiet cluster."""

import pytest

from nodesmith.api import keys
from nodesmith.api.core.taints import DISRUPTED_TAINT, Taint
from nodesmith.api.kinds import NODE, NODE_CLAIM, POD
from nodesmith.sim.cluster.context import NodeBootSettings, Timings
from nodesmith.sim.cluster.kubelets import STOP_TIME
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, virtual

MIB = 2**20


def startup_taints(*names):
    return m.pool(template={"startupTaints": [{"key": name, "effect": "NoExecute"} for name in names]})


def first_second(world, kind, holds):
    return next(second for second, obj in world.versions(kind) if holds(obj))


def second_gone(world, kind, name):
    return next(s for s, change in world.changes if change.kind is kind and not change.new and change.old.name == name)


@virtual
async def test_a_type_that_is_smaller_than_advertised_is_bought_only_once():
    """https://github.com/aws/karpenter-provider-aws/issues/7060"""
    boot = NodeBootSettings(allocatable={"s2": {"memory": 7600 * MIB}})
    world = World(m.deployment("hoard", 1, "500m", memory="7900Mi"), boot=boot)
    await world.run(minutes=30)
    assert [machine.offering.instance_type for machine in world.launched] == ["s2", "s4"]
    assert (world.fleet, len(world.running("hoard"))) == (["s4"], 1)
    await world.stays_quiet()


@virtual
async def test_a_node_whose_startup_taint_never_clears_is_replaced():
    """https://github.com/aws/karpenter-provider-aws/issues/7595"""
    world = World(startup_taints("disk.test/warming"), m.deployment("scribe", 1, "1"))
    world.cloud.boot_for = lambda _: NodeBootSettings(startup_taint_seconds=None) if len(world.launched) == 1 else None
    await world.run(minutes=20)
    assert len(world.running("scribe")) == 1
    await world.run(minutes=10)
    assert (len(world.claims_ever), len(world.nodes)) == (2, 1)
    assert "disk.test/warming" in world.events("InitializationTimeout")[0]
    await world.stays_quiet()


@virtual
async def test_a_startup_taint_that_an_agent_cleared_is_not_put_back():
    """https://github.com/kubernetes-sigs/karpenter/issues/1772"""
    names = ("net.test/wait", "disk.test/wait")
    boot = NodeBootSettings(startup_taint_seconds={names[1]: 10})
    world, raced = World(startup_taints(*names), m.deployment("early", 1, "1"), boot=boot), []

    def clear_the_first_just_before_our_write(request):
        if request.verb == "patch" and request.kind is NODE and not raced:
            raced.append(request)
            world.cluster.nodes.untaint(request.key, Taint(names[0], effect="NoExecute"))

    world.network.before.append(clear_the_first_just_before_our_write)
    await world.run(minutes=2)
    assert (len(world.running("early")), names[0] in str(raced[0].body)) == (1, True)
    await world.run(minutes=28)
    for name in names:
        carried = [any(taint.key == name for taint in node.spec.taints) for _, node in world.versions(NODE)]
        assert carried == sorted(carried, reverse=True)
    assert len(world.claims_ever) == 1
    await world.stays_quiet()


@pytest.mark.parametrize("when", ["well before the taint", "just before it", "a second after it"])
@virtual
async def test_a_protected_pod_that_lands_on_an_empty_node_runs_to_its_end(when):
    """https://github.com/kubernetes-sigs/karpenter/issues/3185"""
    world = World(m.pool(after="60s"), claim("spare", "s4", pool="default"))
    await world.until(lambda: world.nodes and world.nodes[0].initialized)
    marks = {keys.DO_NOT_DISRUPT: "true", keys.RUN_TIME: "600s"}
    render = m.pod("render", "1", annotations=marks, nodeName=world.nodes[0].name, restartPolicy="Never")

    def land_before_the_taint(request):
        if request.kind is NODE and keys.DISRUPTED in str(request.body) and not world.pods():
            world.apply(render)

    if when == "just before it":
        world.network.before.append(land_before_the_taint)
    elif when == "a second after it":
        await world.until(lambda: DISRUPTED_TAINT in world.nodes[0].spec.taints)
        await world.run(seconds=1)
        world.apply(render)
    else:
        await world.run(seconds=50)
        world.apply(render)
    await world.run(minutes=30)
    succeeded = first_second(world, POD, lambda pod: pod.status.phase == "Succeeded")
    (machine,) = world.launched
    assert (machine.gone_at - world.clock.start).total_seconds() > succeeded > 600
    assert world.evicted == []
    await world.stays_quiet()


@virtual
async def test_daemons_outlast_the_pods_that_need_them():
    """https://github.com/kubernetes-sigs/karpenter/issues/1133"""
    till = m.deployment("till", 1, "1", annotations={STOP_TIME: "100s"}, terminationGracePeriodSeconds=120)
    world = World(m.daemon_set("tail"), till)
    await world.run(minutes=2)
    (old_till,), (old_claim,) = world.running("till"), world.claims
    world.delete(NODE_CLAIM, old_claim.name)
    await world.run(minutes=30)
    stopped = second_gone(world, POD, old_till.name)
    (_, first), (tail_evicted, second) = world.evicted
    assert (first.name, second.metadata.labels["app"]) == (old_till.name, "tail")
    assert 220 <= stopped <= tail_evicted <= (world.launched[0].gone_at - world.clock.start).total_seconds()
    assert (len(world.launched), world.fleet, len(world.running("till")), len(world.running("tail"))) == (
        2,
        ["s2"],
        1,
        1,
    )
    await world.stays_quiet()


@virtual
async def test_a_pdb_does_not_outlive_the_forced_deadline():
    """https://github.com/kubernetes-sigs/karpenter/issues/1776"""
    world = World(
        m.pool(template={"expireAfter": "2h", "terminationGracePeriod": "10m"}),
        m.deployment("stone", 1, "1", terminationGracePeriodSeconds=60),
        m.pdb("stone", maxUnavailable=0),
        timings=Timings(pod_stop=60),
    )
    await world.run(minutes=133)
    assert first_second(world, POD, lambda pod: pod.deleting) >= 129 * 60
    assert second_gone(world, NODE, world.launched[0].node_name) <= 131 * 60
    assert (len(world.nodes), len(world.running("stone")), len(world.launched)) == (1, 1, 2)
    await world.stays_quiet()
