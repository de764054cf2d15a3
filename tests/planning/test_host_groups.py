"""Pods that must share a host get room for all of them."""

from collections import Counter
from random import Random

import pytest

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.layouts import Layout
from tests.support.model import ready_node, replicas
from tests.support.plans import bought, claims_for, plan_for
from tests.support.world import virtual


def only(*types, name="default", **options):
    return m.pool(name, m.among(keys.INSTANCE_TYPE, *types), **options)


def cell(name, count, cpu):
    return replicas(name, count, cpu, affinity=m.near(name))


def with_a_cache(name, count, cpu, **options):
    return [
        replicas(f"{name}-cache", 1, "300m"),
        replicas(name, count, cpu, affinity=m.near(f"{name}-cache"), **options),
    ]


def apps(pods):
    return Counter(state.pod.metadata.labels["app"] for state in pods)


@pytest.mark.parametrize("group", [cell, with_a_cache])
@pytest.mark.parametrize("seed", range(20))
def test_every_group_gets_a_place_and_only_one(group, seed):
    random = Random(seed)
    pods = [group(f"g{i}", random.randint(2, 4), random.choice(("300m", "900m"))) for i in range(random.randint(1, 9))]
    pool = only(*random.choice((["s4"], ["s2", "s4"], ["s2", "s4", "s8"])))
    holes = [ready_node(f"n{i}", pods=[m.pod(f"old-{i}", "2800m")]) for i in range(random.randint(0, 3))]
    plan = plan_for(pool, pods, holes)
    assert not plan.unschedulable
    assert not plan_for(pool, pods, holes, claims_for(plan)).launches


def test_a_hole_that_holds_the_whole_group_is_used():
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


def test_groups_and_other_pods_that_fit_one_node_leave_the_scheduler_no_choice():
    assert bought(plan_for(cell("a", 3, "900m"), cell("b", 2, "900m"), replicas("plain", 4, "1"))) == ["s16"]


def test_each_node_holds_any_of_the_groups():
    assert bought(plan_for(only("s2", "s4"), cell("a", 4, "900m"), cell("b", 2, "900m"))) == ["s4", "s4"]


@pytest.mark.parametrize("seed", range(6))
@virtual
async def test_the_scheduler_finds_room_for_every_group(seed):
    random = Random(seed)
    sizes = [(random.randint(2, 4), random.choice(("300m", "500m", "900m"))) for _ in range(8)]
    groups = [m.deployment(f"g{i}", *size, affinity=m.near(f"g{i}")) for i, size in enumerate(sizes)]
    world = Layout(only(*random.choice((["s4"], ["s2", "s4", "s8"]))), *groups, seed=seed)
    await world.settles(minutes=5)
