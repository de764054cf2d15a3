"""Faults that the seeds found, each as the smallest story that shows it. Seeds themselves shift with every change."""

import asyncio

import pytest

from nodesmith.api import keys, kinds
from nodesmith.cluster.pod_needs import NeedsReader
from nodesmith.controllers.runtime.context import Settings
from nodesmith.kube.port import ApiError
from nodesmith.planning.placement.planned_for import digest
from nodesmith.planning.policy import Policy
from nodesmith.sim.cluster.context import NodeBootSettings
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual
from tests.support.sim.checked import violations


def test_a_pod_behind_a_pdb_that_cannot_recover_holds_no_place():
    async def story(checked):
        await asyncio.sleep(900)
        checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
        await asyncio.sleep(3000)
        assert len(checked.cluster.provider.machines) == 3

    one_too_many = m.deployment("web", 4, "1", affinity=m.apart_from("web", keys.ZONE))
    assert violations([m.pool(), one_too_many, m.pdb("web", maxUnavailable=1)], story) == []


@pytest.mark.parametrize("boot", [NodeBootSettings(becomes_ready=False), NodeBootSettings(startup_taint_seconds=None)])
def test_a_pod_that_tolerates_everything_keeps_nobody_waiting_for_a_node_that_never_initializes(boot):
    async def story(checked):
        checked.cluster.provider.boot_for = lambda machine: boot if machine.node_name == "node-1" else None
        await asyncio.sleep(1200)
        assert [pod.ready for pod in checked.cluster.all(kinds.POD)] == [True, True]

    pool = m.pool(template={"startupTaints": [{"key": "example.com/agent", "effect": "NoSchedule"}]})
    tolerant = m.deployment("tolerant", 1, tolerations=[{"operator": "Exists"}])
    assert violations([pool, tolerant, m.deployment("web", 1)], story) == []


def test_pods_that_name_the_same_company_for_different_ends_do_not_take_each_others_places():
    rules = [
        {"affinity": m.near("web", keys.ZONE)},
        {"affinity": m.apart_from("web", keys.ZONE)},
        {"topologySpreadConstraints": [m.spread("web", keys.ZONE)]},
        {"topologySpreadConstraints": [m.spread("web", keys.ZONE, whenUnsatisfiable="ScheduleAnyway")]},
    ]
    pods = [m.typed(kinds.POD, m.pod("web", **rule)) for rule in rules]
    assert len({digest(NeedsReader().read(pod.metadata, pod.spec, pod.status)) for pod in pods}) == len(rules)


def test_a_lone_pod_that_seeks_its_own_company_is_not_moved_to_where_it_would_preempt():
    def in_zone(zone):
        return {"nodeSelector": {keys.ZONE: zone}}

    async def story(checked):
        await asyncio.sleep(120)
        checked.cluster.apply(m.deployment("near", 1, "1500m", **in_zone("za")))
        checked.cluster.apply(m.deployment("far", 1, "100m", **in_zone("zb")))
        await asyncio.sleep(1800)
        assert len(checked.cluster.provider.machines) == 3

    high = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 9}
    slow = {"nodesmith.dev/stop-time": "20s"}
    lone = m.deployment(
        "lone", 1, "700m", annotations=slow, priorityClassName="high", affinity=m.near("lone", keys.ZONE)
    )
    assert violations([m.pool("default", m.among(keys.INSTANCE_TYPE, "s2")), high, lone], story) == []


def test_a_forced_drift_takes_an_empty_node_despite_a_protected_daemon():
    async def story(checked):
        await asyncio.sleep(120)
        checked.cluster.scale("web", 0)
        await asyncio.sleep(300)
        assert len(checked.claims) == 1
        checked.cluster.provider.image = "newer"
        await asyncio.sleep(900)
        assert checked.claims == []

    agent = m.daemon_set("agent", annotations={keys.DO_NOT_DISRUPT: "true"})
    assert violations([m.pool(template={"terminationGracePeriod": "1m"}), agent, m.deployment("web", 1)], story) == []


@virtual
async def test_the_pods_of_a_move_that_is_rolling_back_still_count_for_a_spread():
    world = Layout(frozen_pool("default"))
    nodes = [(await world.add_nodes("s2", zone=zone))[0] for zone in m.ZONES]

    def land_pods_then_stall(request):
        if request.kind is kinds.NODE and keys.DISRUPTED in str(request.body) and not world.pods():
            spread = [m.spread("web", keys.ZONE)]
            world.apply(m.deployment("web", 3, "1500m", topologySpreadConstraints=spread))
            raise ApiError("the webhook is down", 500)
        if request.kind is kinds.NODE_CLAIM and world.rollbacks and keys.MOVE in str(request.body):
            world.scale("web", 5)
            raise ApiError("the webhook is down", 500)

    world.network.before.append(land_pods_then_stall)
    await world.thaw({"nodes": "1"})
    await world.until(lambda: world.launches)
    await world.run(seconds=0.5)
    bought = [claim for claim in world.claims if claim.status.node_name not in nodes]
    assert len({claim.metadata.labels[keys.ZONE] for claim in bought}) == 2


def test_a_node_that_died_before_any_claim_named_it_is_removed_as_in_a_cloud():
    async def story(checked):
        await checked.take_over()
        checked.checkers.suspend_deadlines()
        instance = await checked.launch(checked.buy(annotations={keys.REPLACES: "m1"}))
        await asyncio.sleep(60)
        assert len(checked.cluster.all(kinds.NODE)) == 1
        checked.cluster.provider.interrupt(instance.provider_id)
        await asyncio.sleep(600)
        assert checked.cluster.all(kinds.NODE) == []

    assert violations([m.pool()], story) == []


def test_a_pod_may_get_a_second_node_once_a_new_daemon_set_has_made_the_first_too_small():
    async def story(checked):
        await asyncio.sleep(10)
        checked.cluster.apply(m.daemon_set("late", "500m"))
        await asyncio.sleep(25)
        assert len(checked.claims) == 2

    assert violations([m.pool(), m.deployment("web", 1, "2")], story) == []


@pytest.mark.parametrize("rule", [m.apart_from("anchor", keys.ZONE), m.near("absent", keys.ZONE)])
@virtual
async def test_a_pod_that_can_run_nowhere_does_not_stall_a_move(rule):
    world = Layout(frozen_pool("default", m.among(keys.ZONE, "za"), settings=m.EVERY_SAVING))
    *sources, kept = await world.add_nodes("s2", "s2", "s2")
    await world.place(kept, m.deployment("anchor", 1, "2", annotations={keys.DO_NOT_DISRUPT: "true"}))
    for node in sources:
        await world.place(node, m.deployment(f"on-{node}", 1, "1900m"))
    world.apply(m.deployment("hopeless", 1, "2500m", affinity=rule))
    await world.thaw()
    await world.run(minutes=15)
    assert (world.fleet, world.rollbacks) == (["s2", "s4"], [])


@virtual
async def test_the_room_of_a_pod_that_waits_for_its_turn_in_a_stateful_set_is_not_consolidated_away():
    world = Layout(frozen_pool("default", m.among(keys.INSTANCE_TYPE, "s2"), after="0s"))
    first, second, *rest = await world.add_nodes(*["s2"] * 4)
    slow = {"nodesmith.dev/ready-time": "40s"}
    for replicas, node in enumerate((first, second), start=1):
        await world.place(node, m.stateful_set("db", replicas, "1500m", annotations=slow))
        await world.run(seconds=50)
    for node in rest:
        await world.place(node, m.deployment(f"on-{node}", 1, "400m"))
    world.delete(kinds.POD, "default/db-0")  # db-1 is not made again until this one is Ready
    await world.run(seconds=1)
    world.delete(kinds.NODE, second)
    await world.thaw()
    await world.run(minutes=3)
    assert (world.launches, len(world.running("db"))) == (0, 2)


@pytest.mark.parametrize(
    "later", [{"tolerations": [{"operator": "Exists"}]}, {"priorityClassName": "system-cluster-critical"}]
)
@virtual
async def test_no_node_is_bought_for_a_pod_whose_turn_cannot_come(later):
    world = Layout(frozen_pool("default"))
    (node,) = await world.add_nodes("s2")
    held = m.deployment("held", 1, annotations={keys.DO_NOT_DISRUPT: "true"})
    await world.place(node, held, m.deployment("later", 1, **later))
    await world.thaw()
    world.delete(kinds.NODE, node)
    await world.run(minutes=30)
    assert world.launches == 0

    world.apply(m.deployment("held", 0))
    await world.run(minutes=5)
    assert [pod.spec.node_name != node for pod in world.running("later")] == [True]


@virtual
async def test_a_replica_on_a_deleted_node_that_cannot_go_does_not_stop_its_twins_node_from_rolling():
    world = Layout(frozen_pool("default"))
    stuck, drifting = await world.add_nodes("s2", "s16")
    await world.place(stuck, m.deployment("held", 1, annotations={keys.DO_NOT_DISRUPT: "true"}))
    world.apply(m.deployment("web", 2, "1", tolerations=[{"operator": "Exists"}], affinity=m.apart_from("web")))
    await world.run(seconds=10)
    world.delete(kinds.NODE, stuck)
    world.drift()
    await world.thaw({"nodes": "100%"}, {"nodes": "0", "reasons": ["Underutilized"]})
    await world.run(minutes=20)
    assert world.rollbacks == []
    assert drifting not in [node.name for node in world.nodes]


@virtual
async def test_a_node_bought_to_be_near_a_pod_that_has_yet_to_move_is_not_removed_as_empty():
    world = Layout(frozen_pool("default", m.among(keys.ZONE, "zb"), after="10s"))
    (source,) = await world.add_nodes("s4", zone="zb")
    await world.place(source, m.deployment("leader", 1, "3500m"))
    slow = ("node-2", "node-3")  # the follower's first node, and the leader's replacement
    world.cluster.provider.boot_for = lambda machine: (
        NodeBootSettings(seconds=600) if machine.node_name in slow else None
    )
    world.apply(m.deployment("follower", 1, "3500m", affinity=m.near("leader", keys.ZONE)))
    await world.run(seconds=30)
    world.edit_pool("default", {"template": {"spec": {"requirements": [m.among(keys.ZONE, "za")]}}})
    await world.thaw()
    await world.run(minutes=3)
    assert world.launches == 2


def test_a_node_that_was_bought_for_pods_with_devices_is_not_consolidated():
    async def story(checked):
        await asyncio.sleep(200)
        checked.cluster.scale("gpu", 1)
        await asyncio.sleep(900)
        assert len(checked.cluster.provider.machines) == 1

    gpu = m.deployment("gpu", 4, "1", resourceClaims=[{"name": "gpu"}])
    assert violations([m.pool(), gpu], story, settings=Settings(policy=Policy(ignore_dra_requests=False))) == []


def test_no_past_time_is_promised_for_a_pod_that_cannot_stop():
    async def story(checked):
        await asyncio.sleep(200)
        checked.cluster.nodes.set_unhealthy(checked.pods("db")[0].spec.node_name, "Ready", "Unknown")
        await asyncio.sleep(1300)
        assert checked.pods("db")[0].deleting

    assert violations([m.pool(), m.stateful_set("db", 1)], story) == []


@virtual
async def test_the_room_of_a_jobs_pod_that_went_with_its_node_is_kept_through_the_jobs_back_off():
    world = Layout(frozen_pool("default", m.among(keys.INSTANCE_TYPE, "s2"), after="0s"))
    busy, _ = await world.add_nodes("s2", "s2")
    job = m.workload("Job", "batch", "1500m", {"parallelism": 1}, restartPolicy="Never") | {"apiVersion": "batch/v1"}
    await world.place(busy, job)
    await world.thaw({"nodes": "0"})
    world.delete(kinds.NODE, busy)
    world.edit_pool("default", {"disruption": {"budgets": [{"nodes": "100%"}]}})
    await world.run(minutes=3)
    assert (world.launches, len(world.running("batch"))) == (0, 1)


def test_a_tolerant_pod_that_cannot_be_bound_keeps_no_node_that_never_initializes():
    async def story(checked):
        checked.cluster.provider.boot_for = lambda machine: NodeBootSettings(startup_taint_seconds=None)
        await asyncio.sleep(120)
        assert len(checked.claims) == 1
        checked.cluster.scale("web", 0)
        await asyncio.sleep(1800)
        assert checked.claims == []

    pool = m.pool(template={"startupTaints": [{"key": "example.com/agent", "effect": "NoSchedule"}]})
    lonely = m.deployment("lonely", 1, tolerations=[{"operator": "Exists"}], affinity=m.near("absent", keys.ZONE))
    assert violations([pool, lonely, m.deployment("web", 1)], story) == []


def test_nothing_is_bought_next_to_a_terminating_pod_that_cannot_stop_and_keeps_its_successor_away():
    async def story(checked):
        await asyncio.sleep(200)
        checked.cluster.nodes.set_unhealthy(checked.pods("web")[0].spec.node_name, "Ready", "Unknown")
        await asyncio.sleep(900)
        assert len({claim.metadata.labels[keys.ZONE] for claim in checked.claims}) == 2
        assert len(checked.cluster.provider.machines) == 2

    assert violations([m.pool(), m.deployment("web", 1, affinity=m.apart_from("web", keys.ZONE))], story) == []
