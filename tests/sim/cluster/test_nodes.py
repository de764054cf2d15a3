"""The cloud, kubelets and volumes."""

import asyncio
from asyncio import sleep

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import UNREGISTERED_TAINT, Taint
from nodesmith.providers.port import InsufficientCapacity, ProviderError
from nodesmith.sim.cluster.cloud import Shortage
from nodesmith.sim.cluster.context import NodeBootSettings, Timings, UndeclaredTaint
from tests.sim.world import World, node, times
from tests.support.controllers.world import virtual
from tests.support.manifests import CLASS_REF, among, deployment, node_class, pod, stateful_set, typed

CLASS = typed(kinds.KWOK_NODE_CLASS, node_class())


def claim(uid="u", *requirements, **spec):
    spec |= {"nodeClassRef": CLASS_REF, "requirements": list(requirements)}
    return {"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": uid, "uid": uid}, "spec": spec}


async def launch(world, *args, avoid=frozenset(), node_class=CLASS, **spec):
    made = claim(*args, **spec)
    made["metadata"]["annotations"] = {keys.ZONE_ORDER: "za,zb,zc"}
    return await world.provider.launch(typed(kinds.NODE_CLAIM, made), node_class, avoid)


def taint_keys(world):
    return {taint.key for taint in world.all(kinds.NODE)[0].spec.taints}


@virtual
async def test_an_instance_joins_unready_and_sheds_its_taints_in_turn():
    passing = (
        UndeclaredTaint(Taint("boot", effect="NoSchedule"), 20),
        UndeclaredTaint(Taint("late", effect="NoSchedule"), appears=60),
    )
    world = World(
        boot=NodeBootSettings(
            startup_taint_seconds={"brief": 10}, taints=passing, allocatable={"s2": {"memory": 2**30}}
        )
    )
    instance = await launch(world, startupTaints=[{"key": key, "effect": "NoSchedule"} for key in ("brief", "stuck")])
    await sleep(24)
    assert world.all(kinds.NODE) == []
    await sleep(2)
    assert taint_keys(world) == {keys.UNREGISTERED, keys.NOT_READY, "brief", "stuck", "boot"}
    await sleep(5)
    [joined] = world.all(kinds.NODE)
    assert (joined.ready, joined.spec.provider_id) == (True, instance.provider_id)
    assert (joined.status.allocatable["memory"], instance.allocatable["memory"]) == ("1Gi", 8 * 2**30)
    await sleep(5)
    assert taint_keys(world) == {keys.UNREGISTERED, "stuck", "boot"}
    await sleep(600)
    assert taint_keys(world) == {keys.UNREGISTERED, "stuck", "late"}


@virtual
async def test_single_instances_can_boot_badly_and_a_class_can_set_the_time():
    world = World()
    boots = iter([NodeBootSettings(joins=False), NodeBootSettings(becomes_ready=False), None])
    world.provider.boot_for = lambda machine: next(boots)
    for uid in "abc":
        await launch(world, uid, node_class=typed(kinds.KWOK_NODE_CLASS, node_class(delay="2m")))
    await sleep(100)
    assert world.all(kinds.NODE) == []
    await sleep(30)
    assert [(found.name, found.ready) for found in world.all(kinds.NODE)] == [("node-2", False), ("node-3", True)]


@virtual
async def test_shortages():
    world, small = World(), among(keys.INSTANCE_TYPE, "s2")
    world.provider.shortages = [
        Shortage("s2", "za"),
        Shortage(zone="zb", named=False),
        Shortage(pool="other"),
    ]
    instance = await launch(world)
    assert (instance.labels[keys.ZONE], instance.refused) == ("zc", [("s2", "za", "on-demand")])
    with pytest.raises(InsufficientCapacity) as caught:
        await launch(world, "second", small, avoid={("s2", "zc", "on-demand")})
    assert caught.value.refused == instance.refused
    assert await world.provider.instances() == [instance]


@pytest.mark.parametrize(("fault", "seconds", "made"), [("fails", 0, 0), ("hangs", 600, 0), ("unreported", 0, 1)])
@virtual
async def test_a_faulty_launch_can_be_repeated_without_a_second_instance(fault, seconds, made):
    world, faults = World(), [fault]
    world.provider.launch_fault = lambda claim: faults.pop() if faults else None
    with pytest.raises(ProviderError):
        await launch(world)
    assert (int(asyncio.get_running_loop().time()), len(await world.provider.instances())) == (seconds, made)
    assert await launch(world) is await launch(world)
    assert world.instance_events == ["launched"]


@virtual
async def test_the_bill_runs_until_an_instance_is_gone():
    world = World(timings=Timings(termination=600, cloud_call=0))
    first = await launch(world)
    await launch(world, "big", among(keys.INSTANCE_TYPE, "s16"))
    await sleep(3000)
    assert not await world.provider.terminate(first.provider_id)
    assert world.provider.hourly_cost == pytest.approx(0.80)
    await sleep(4200)
    assert await world.provider.terminate(first.provider_id)
    assert (world.provider.hourly_cost, world.provider.bill()) == pytest.approx((0.70, 0.10 + 2 * 0.70))
    assert world.instance_events[2:] == ["terminating by controller", "terminated"]


@virtual
async def test_a_claim_from_a_dump_has_an_instance_that_is_billed_from_the_start():
    world, dumped, machine = World(), claim(), node("old")
    labels = {keys.INSTANCE_TYPE: "s4", keys.ZONE: "za", keys.CAPACITY_TYPE: "on-demand"}
    dumped["metadata"] |= {"labels": labels, "creationTimestamp": "2020-01-01T00:00:00Z"}
    machine["spec"]["providerID"] = "x://1"
    world.apply(dumped | {"status": {"providerID": "x://1"}}, machine)
    await sleep(3600)
    assert [(i.provider_id, i.claim_uid) for i in await world.provider.instances()] == [("x://1", "u")]
    assert world.provider.bill() == pytest.approx(0.19, abs=1e-4)
    await world.provider.terminate("x://1")
    await sleep(60)
    assert [(found.name, found.ready) for found in world.all(kinds.NODE)] == [("old", False)]


@virtual
async def test_the_pods_of_an_interrupted_instance_linger_until_its_node_is_deleted():
    world = World()
    instance = await launch(world)
    world.apply(deployment("web", 1))
    await sleep(31)
    world.nodes.untaint("node-1", UNREGISTERED_TAINT)
    await sleep(10)
    [victim] = world.pods()
    world.provider.interrupt(instance.provider_id)
    await sleep(45)
    assert world.pod(victim.name).ready
    await sleep(10)
    assert (taint_keys(world), world.pod(victim.name).ready) == ({keys.UNREACHABLE}, False)
    await sleep(290)
    assert world.evictions == []
    await sleep(600)
    assert world.evictions == [(victim.name, "taint", None)]
    world.delete(kinds.NODE, "node-1")
    await sleep(39)
    assert world.pod(victim.name).deleting
    await sleep(22)
    assert [found.unschedulable for found in world.pods()] == [True]


@pytest.mark.parametrize(("stop", "lasts"), [("10s", 10), ("5m", 30), ("Never", 30)])
@virtual
async def test_a_pod_stops_in_its_own_time_within_its_grace_period(stop, lasts):
    world = World()
    world.apply(node("a"), pod("p", annotations=times(start="20s", ready="10s", stop=stop)))
    await sleep(25)
    assert (world.pod("p").status.phase, world.pod("p").ready) == ("Running", False)
    await sleep(10)
    assert world.pod("p").ready
    world.delete(kinds.POD, "p")
    await sleep(lasts - 0.5)
    assert world.pod("p")
    await sleep(1)
    assert world.pod("p") is None


def with_disks(world, replicas):
    db = stateful_set("db", replicas, annotations=times(start="1s"))
    db["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"]}}]
    meta = {"name": "disk", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": meta}
    world.apply(db, kind | {"provisioner": "csi.test", "volumeBindingMode": "WaitForFirstConsumer"})


@virtual
async def test_a_volume_ties_its_pod_to_a_zone_and_must_detach_before_it_moves():
    world = World(timings=Timings(volume_detach=20))
    world.apply(node("a", zone="zb"))
    with_disks(world, 1)
    await sleep(10)
    world.apply(node("far", 64), node("near", zone="zb"))
    world.nodes.taint("a", Taint("out", effect="NoExecute"))
    for seconds, attached_to, ready in ((15, "a", False), (10, "near", True)):
        await sleep(seconds)
        assert [found.spec.node_name for found in world.all(kinds.VOLUME_ATTACHMENT)] == [attached_to]
        assert (world.pod("db-0").spec.node_name, world.pod("db-0").ready) == ("near", ready)


@virtual
async def test_a_node_attaches_no_more_than_its_limit():
    world = World(boot=NodeBootSettings(volume_limits={"csi.test": 2}))
    await launch(world)
    with_disks(world, 3)
    await sleep(31)
    world.nodes.untaint("node-1", UNREGISTERED_TAINT)
    await sleep(30)
    assert world.places() == {"node-1": 2, "": 1}
    assert len(world.all(kinds.VOLUME)) == 2
