"""Pods that must share a host get room for all of them."""

from collections import Counter
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, POD
from tests.support import manifests as m
from tests.support.cluster.model import ready_node, replicas
from tests.support.controllers.layouts import FROZEN, Layout
from tests.support.controllers.world import virtual
from tests.support.planning.plans import bought, claims_for, plan_for


def only(*types, name="default", **options):
    return m.pool(name, m.among(keys.INSTANCE_TYPE, *types), **options)


def cell(name, count, cpu):
    return replicas(name, count, cpu, affinity=m.near(name))


def with_a_cache(name, count, cpu, **options):
    return [
        replicas(f"{name}-cache", 1, "300m"),
        replicas(name, count, cpu, affinity=m.near(f"{name}-cache"), **options),
    ]


def price(plan):
    return round(sum(launch.price for launch in plan.launches), 6)


def apps(pods):
    return Counter(state.pod.metadata.labels["app"] for state in pods)


@pytest.mark.parametrize("group", [cell, with_a_cache])
@pytest.mark.parametrize("seed", range(20))
def test_every_group_gets_a_place_and_only_one(group, seed):
    random = Random(seed)
    pods = [group(f"g{i}", random.randint(2, 4), random.choice(("300m", "900m"))) for i in range(random.randint(1, 9))]
    pool = only(*random.choice((["s4"], ["s2", "s4"], ["s2", "s4", "s8"])))
    partly_free = [ready_node(f"n{i}", pods=[m.pod(f"old-{i}", "2800m")]) for i in range(random.randint(0, 3))]
    plan = plan_for(pool, pods, partly_free)
    assert not plan.unschedulable
    assert not plan_for(pool, pods, partly_free, claims_for(plan)).launches


def test_free_room_that_holds_the_whole_group_is_used():
    small, large = ready_node("a", pods=[m.pod("x", "3")]), ready_node("b", pods=[m.pod("y", "1")])
    plan = plan_for(cell("g", 3, "900m"), small, large)
    assert (bought(plan), {node.name: len(pods) for node, pods in plan.held.items()}) == ([], {"b": 3})


def test_a_pool_whose_types_are_too_small_for_the_group_is_passed_over():
    plan = plan_for(only("s2", name="heavy", weight=10), only("s4"), cell("g", 3, "900m"))
    assert (bought(plan), plan.unschedulable) == (["s4"], [])


def test_the_host_suits_every_follower():
    picky = replicas("b", 1, affinity=m.near("a-cache"), nodeSelector={keys.ZONE: "zc"})
    (launch,) = plan_for(with_a_cache("a", 2, "500m"), picky).launches
    assert (launch.offering.zone, len(launch.pods)) == ("zc", 4)


def test_a_group_that_no_node_holds_gets_a_node_to_itself():
    plan = plan_for(only("s4"), cell("small", 2, "600m"), cell("large", 6, "900m"))
    assert sorted(list(apps(launch.pods).items()) for launch in plan.launches) == [[("large", 4)], [("small", 2)]]


@pytest.mark.parametrize("size", [1, 2])
def test_a_tiny_group_does_not_put_the_batch_on_one_large_node(size):
    plain = replicas("web", 9, "1")
    alone, beside = plan_for(plain), plan_for(plain, cell("tiny", size, "100m"))
    assert price(beside) <= price(alone) + price(plan_for(cell("tiny", size, "100m")))


def test_small_groups_do_not_each_get_a_node_sized_for_the_largest():
    small = [cell(f"g{i}", 2, "200m") for i in range(4)]
    assert len(plan_for(only("s2", "s4", "s8"), cell("big", 7, "1"), cell("mid", 3, "1"), small).launches) == 2


def test_pods_that_cannot_join_their_group_name_the_full_node_and_the_pod_on_it():
    first, *rest = cell("g", 3, "900m")
    plan = plan_for(rest, ready_node("full", pods=[m.pod("other", "2800m"), first]))
    (message,) = {item.reasons[0].message for item in plan.unschedulable}
    assert f"pod default/{first['metadata']['name']}, and node full has no room" in message
    assert "delete that pod" in message


@virtual
async def test_other_pods_use_the_room_beside_the_groups():
    groups = [m.deployment(f"g{i}", 3, "900m", affinity=m.near(f"g{i}")) for i in range(6)]
    world = Layout(only("s4"), m.deployment("web", 10, "500m"), *groups)
    await world.settles(minutes=5)
    assert (world.launches, world.evictions) == (6, [])


@pytest.mark.parametrize("place", range(5))
@virtual
async def test_a_large_group_finds_room_wherever_it_is_in_the_queue(place):
    workloads = [m.deployment(f"g{i}", 2, "400m", affinity=m.near(f"g{i}")) for i in range(3)]
    workloads.append(m.deployment("web", 4, "500m"))
    workloads.insert(place, m.deployment("big", 7, "1", affinity=m.near("big")))
    await Layout(only("s2", "s4", "s8"), *workloads).settles(minutes=5)


@pytest.mark.parametrize("seed", range(6))
@virtual
async def test_the_scheduler_finds_room_for_every_group(seed):
    random = Random(seed)
    sizes = [(random.randint(2, 4), random.choice(("300m", "500m", "900m"))) for _ in range(8)]
    groups = [m.deployment(f"g{i}", *size, affinity=m.near(f"g{i}")) for i, size in enumerate(sizes)]
    world = Layout(only(*random.choice((["s4"], ["s2", "s4", "s8"]))), *groups, seed=seed)
    await world.settles(minutes=5)


@virtual
async def test_a_group_that_was_cut_short_runs_once_its_first_pod_is_deleted_from_the_cordoned_node():
    world = Layout(only("s4", budgets=FROZEN), m.deployment("other", 1, "2800m"))
    await world.run(minutes=2)
    world.apply(m.deployment("g", 3, "900m", affinity=m.near("g")))
    await world.run(minutes=2)
    assert (len(world.pending()), world.launches) == (2, 1)
    (node,) = world.nodes
    (first,) = (pod for pod in world.cluster.all(POD) if pod.spec.node_name and pod.metadata.labels["app"] == "g")
    world.patch(NODE, node.name, {"spec": {"unschedulable": True}})
    world.delete(POD, first.key)
    await world.run(minutes=5)
    assert not world.pending()
