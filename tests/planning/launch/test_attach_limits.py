"""Pods with volumes get nodes that can attach them all."""

from collections import Counter
from dataclasses import replace

import pytest

from nodesmith.api import keys, kinds
from nodesmith.cluster.node_sizes import expected_limits
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from nodesmith.providers.aws.catalogue.offline import ec2_types
from nodesmith.sim.cluster.context import NodeBootSettings
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import World, virtual
from tests.support.planning.plans import allowed_values, bought, claims_for, codes, plan_for

DRIVER = r.DRIVERS[0]


def attaching(**limits):
    """The small catalogue, with these limits for the types that are named."""
    return tuple(replace(t, attach_limits={DRIVER: limits[t.name]} if t.name in limits else {}) for t in model.SMALL)


TYPES = attaching(s2=4, s4=4, s8=6, s16=12)


def with_volumes(app, count, each=1):
    claims = [[f"{app}-{number}-{i}" for i in range(each)] for number in range(count)]
    pods = [model.replicas(app, 1, first=number, volumes=r.mounts(*own)) for number, own in enumerate(claims)]
    return [pods, [r.bound_volume(name) for own in claims for name in own]]


def volumes_on(launch):
    return len({attachment for state in launch.pods for attachment in state.volumes.attachments})


def shards(count, cpu="100m"):
    db = m.stateful_set("db", count, cpu)
    claim = {"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"], "storageClassName": "disk"}}
    db["spec"] |= {"volumeClaimTemplates": [claim], "podManagementPolicy": "Parallel"}
    return [r.storage_class("disk"), db]


@pytest.mark.parametrize("workloads", [[(10, 1)], [(5, 3)], [(7, 1), (3, 4), (4, 0)], [(2, 5), (30, 2)]])
def test_every_type_that_a_claim_allows_attaches_its_volumes(workloads):
    pods = [with_volumes(f"w{number}", *sizes) for number, sizes in enumerate(workloads)]
    plan, limits = plan_for(pods, types=TYPES), {t.name: t.attach_limits[DRIVER] for t in TYPES}
    assert not plan.unschedulable
    for launch in plan.launches:
        assert volumes_on(launch) <= min(limits[name] for name in allowed_values(launch, keys.INSTANCE_TYPE))
        assert launch.requests.keys() == {"cpu", "memory", "pods"}
    assert not plan_for(pods, claims_for(plan), types=TYPES).launches


def test_a_claim_on_its_way_is_no_room_beyond_its_limit():
    claims = claims_for(plan_for(with_volumes("a", 3), types=TYPES))
    assert list(map(volumes_on, plan_for(with_volumes("a", 6), claims, types=TYPES).launches)) == [2]


def test_a_shared_volume_counts_once():
    plan = plan_for(model.replicas("a", 15, volumes=r.mounts("v")), r.bound_volume("v"), types=TYPES)
    assert bought(plan) == ["s2"]


def test_a_pod_with_more_volumes_than_any_type_attaches_is_told_so():
    plan = plan_for(with_volumes("a", 1, 13), types=TYPES)
    assert (bought(plan), codes(plan)) == ([], {"VolumeAttachLimit"})


def test_a_csi_node_corrects_the_catalogue_even_after_its_node_has_gone():
    node = [model.ready_node("n", "s2"), r.csi_node("n", {DRIVER: 2})]
    cluster = model.build(
        [node, with_volumes("a", 4), m.pool("default", m.among(keys.INSTANCE_TYPE, "s2"))], types=TYPES
    )
    model.remove(cluster, node)
    assert list(map(volumes_on, plan_provisioning(cluster, Policy(), ObservedState()).launches)) == [2, 2]


@pytest.mark.parametrize(
    ("listed", "seen", "expected"),
    [
        ({}, {}, [None, None, None, None]),
        ({}, {"s4": 3, "s8": 5}, [3, 3, 5, 3]),
        ({"s2": 25, "s4": 25, "s8": 7, "s16": 127}, {"s2": 26}, [26, 25, 7, 127]),
        ({"s2": 25, "s4": 25, "s8": 7, "s16": 127}, {"s8": 6}, [24, 24, 6, 126]),
        ({"s2": 25, "s4": 25, "s8": 7, "s16": 127}, {"s2": 10}, [10, 10, 7, 112]),
        ({"s2": 25, "s4": 25, "s8": 7, "s16": 127}, {"not offered": 1}, [25, 25, 7, 127]),
    ],
)
def test_a_type_that_has_had_no_node_gets_a_cautious_limit(listed, seen, expected):
    limits = expected_limits(attaching(**listed), {name: {DRIVER: count} for name, count in seen.items()})
    assert [own.get(DRIVER) for own in limits.values()] == expected


def test_ec2_types_have_the_limits_that_the_ebs_driver_reports():
    expected = {
        "m5.xlarge": 25,
        "m5d.4xlarge": 23,
        "m7i.large": 31,
        "m7i.48xlarge": 127,
        "c4.large": 38,
        "d3.8xlarge": 1,
    }
    assert {t.name: t.attach_limits["ebs.csi.aws.com"] for t in ec2_types() if t.name in expected} == expected


@virtual
async def test_a_first_launch_buys_enough_nodes_for_the_volumes():
    world = World(m.pool(after="Never"), *shards(10), types=TYPES)
    await world.run(seconds=60)
    assert len(world.running("db")) == 10
    assert max(Counter(pod.spec.node_name for pod in world.pods("db")).values()) == 4


@virtual
async def test_a_consolidation_keeps_to_limits_that_only_csi_nodes_give():
    world = Layout(boot=NodeBootSettings(volume_limits={DRIVER: 3}))
    await world.add_nodes("s4", "s4")
    world.apply(*shards(6))
    await world.thaw()
    await world.settles()
    assert (world.fleet, world.rollbacks) == (["s2", "s2"], [])


async def drifted_with_a_volume(*others):
    world = Layout(frozen_pool(after="Never"), types=TYPES)
    (node,) = await world.add_nodes("s2")
    await world.place(node, *shards(1), *others)
    return world


@virtual
async def test_no_pod_with_a_volume_is_evicted_until_its_driver_has_registered():
    world = await drifted_with_a_volume()
    world.cluster.nodes.driver_seconds = 200
    world.drift()
    await world.thaw()
    await world.settles()
    registered = world.versions(kinds.CSI_NODE)[-1][0]
    assert [0 < second - registered < 10 for second, _ in world.evicted] == [True]


@virtual
async def test_a_move_is_rolled_back_if_the_driver_that_its_pod_needs_never_comes():
    world = await drifted_with_a_volume()
    world.cloud.boot = NodeBootSettings(volume_limits={"another.test": 9})
    world.drift()
    await world.thaw()
    await world.run(minutes=12)
    assert not world.evicted
    assert DRIVER in str(world.rollbacks[0])


@virtual
async def test_a_node_that_was_bought_for_other_pods_need_not_run_the_driver():
    world = await drifted_with_a_volume(m.deployment("web", 1, "1800m"))
    world.apply(frozen_pool("kept", after="Never"))
    (kept,) = await world.add_nodes("s2", pool="kept")
    await world.place(kept, m.deployment("other", 1, "1"))
    world.cloud.boot = NodeBootSettings(volume_limits={"another.test": 9})
    world.drift()
    await world.thaw()
    await world.run(minutes=5)
    assert (len(world.evictions), world.rollbacks, world.pending()) == (2, [], [])


@virtual
async def test_a_replacement_that_attaches_less_than_expected_strands_no_pod():
    world = Layout(types=attaching(s2=12, s4=4), boot=NodeBootSettings(volume_limits={DRIVER: 3}))
    await world.add_nodes("s4", "s4")
    world.apply(*shards(6))
    await world.thaw()
    await world.settles()
    assert sorted(Counter(pod.spec.node_name for pod in world.running("db")).values()) == [3, 3]
    assert len(world.evictions) <= 6
