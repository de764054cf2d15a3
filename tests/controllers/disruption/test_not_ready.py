"""Nodes that stay NotReady, without the feature gate NodeRepair."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE
from nodesmith.kube.port import ApiError
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, names
from tests.support.controllers.world import virtual

TENTH = {"nodes": "10%"}


async def fleet(*more, workload=None, count=9, budgets=(TENTH,), **pool):
    """A pod on each node, and as many nodes in each zone."""
    world = Layout(frozen_pool("default", ONLY_S4, **pool), *more)
    nodes = [name for zone in m.ZONES for name in await world.add_nodes(*["s4"] * (count // 3), zone=zone)]
    world.apply(workload or m.deployment("web", count, "3"))
    await world.run(minutes=1)
    await world.thaw(*budgets)
    return world, nodes


def cut_off(world, nodes, seconds=None, status="Unknown"):
    for name in nodes:
        world.cluster.nodes.set_unhealthy(name, "Ready", status, seconds)


@pytest.mark.parametrize("status", ["Unknown", "False"])
@virtual
async def test_a_sick_node_pins_no_empty_one_and_goes_after_an_hour(status):
    world, (sick, *_) = await fleet()
    cut_off(world, [sick], status=status)
    await world.run(minutes=15)
    world.scale("web", 0)
    await world.run(minutes=44)
    assert (names(world), world.staying()) == ({sick}, {"NotReady"})
    await world.run(minutes=4)
    assert not world.instances
    await world.settles()


@virtual
async def test_a_sick_node_pins_no_roll_once_its_pods_run_elsewhere():
    world, (sick, *others) = await fleet()
    cut_off(world, [sick])
    await world.run(minutes=12)
    world.drift()
    await world.run(minutes=40)
    assert names(world) & {sick, *others} == {sick}


@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.parametrize("budget", [TENTH, {"nodes": "100%"}])
@virtual
async def test_a_zone_that_is_cut_off_for_half_an_hour_loses_no_instance(budget, drifts):
    world, nodes = await fleet(budgets=[budget])
    cut_off(world, nodes[:3], 1800)
    if drifts:
        world.drift()
    await world.run(minutes=29, seconds=55)
    assert {machine.node_name for machine in world.instances if not machine.stopping} >= set(nodes[:3])
    await world.settles(minutes=60)


@pytest.mark.parametrize(
    "workload",
    [
        m.stateful_set("db", 9, "3"),
        m.deployment("db", 9, "3", tolerations=[{"operator": "Exists", "effect": "NoExecute"}]),
    ],
)
@virtual
async def test_a_pod_that_hangs_with_its_node_runs_again(workload):
    world, (hung, *_) = await fleet(workload=workload, after="Never")
    cut_off(world, [hung])
    await world.run(minutes=66)
    assert (hung in names(world), sum(pod.ready for pod in world.running("db")), world.launches) == (False, 9, 1)
    await world.settles()


@virtual
async def test_sick_nodes_go_one_at_a_time():
    world, nodes = await fleet(count=12, budgets=[{"nodes": "100%"}])
    cut_off(world, nodes[:2])
    most = 0
    await world.run(minutes=59)
    for _ in range(600):
        await world.run(seconds=1)
        most = max(most, len(set(world.marked) & set(nodes[:2])))
    assert (most, names(world) & set(nodes[:2])) == (1, set())


@pytest.mark.parametrize("code", ["BudgetZero", "NodeRepairBlocked", "DoNotDisrupt"])
@virtual
async def test_what_keeps_a_sick_node(code):
    world, nodes = await fleet(budgets=[{"nodes": "0" if code == "BudgetZero" else "1"}])
    sick = nodes[: 4 if code == "NodeRepairBlocked" else 1]
    if code == "DoNotDisrupt":
        world.patch(NODE, sick[0], {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})
    cut_off(world, sick)
    await world.run(minutes=180)
    assert (names(world) >= set(sick), code in world.staying()) == (True, True)


@pytest.mark.parametrize("status", ["Unknown", "False"])
@virtual
async def test_a_local_volume_keeps_a_sick_node(status):
    world, (sick, *_) = await fleet()
    place = {"required": {"nodeSelectorTerms": [{"matchExpressions": [m.among(keys.HOSTNAME, sick)]}]}}
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = {"kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": {"nodeAffinity": place, **size}}
    claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "default"}}
    claim |= {"spec": {"volumeName": "disk", **size}, "status": {"phase": "Bound"}}
    mounts = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    world.apply(*({"apiVersion": "v1", **made} for made in (volume, claim)), m.stateful_set("db", 1, volumes=mounts))
    await world.run(minutes=1)
    assert world.running("db")
    cut_off(world, [sick], status=status)
    await world.run(minutes=180)
    assert (sick in names(world), "LocalVolume" in world.staying()) == (True, True)


@virtual
async def test_the_hour_starts_again_after_an_outage_of_the_api():
    def refuse(request):
        raise ApiError("unreachable", 503)

    world, (sick, *_) = await fleet()
    cut_off(world, [sick])
    await world.run(minutes=20)
    world.network.before.append(refuse)
    world.operator._api.end_watches(error=ApiError("unreachable", 503))
    await world.run(minutes=50)
    world.network.before.clear()
    await world.run(minutes=59)
    assert sick in names(world)
    await world.run(minutes=6)
    assert sick not in names(world)


@virtual
async def test_a_zone_that_comes_back_keeps_its_nodes_for_a_stateful_set_that_starts_in_turn():
    in_zone = {"nodeSelector": {keys.ZONE: m.ZONES[0]}, "annotations": {f"{keys.OWN_PREFIX}ready-time": "5m"}}
    world, nodes = await fleet(workload=m.stateful_set("db", 5, "3", **in_zone), count=15, budgets=[{"nodes": "0"}])
    await world.run(minutes=30)
    await world.thaw()
    await world.run(minutes=5)
    cut_off(world, nodes[:5], 1800)
    await world.run(minutes=29)
    before = world.launches
    await world.run(minutes=45)
    assert (names(world), world.launches - before, len(world.running("db"))) == (set(nodes[:5]), 0, 5)
