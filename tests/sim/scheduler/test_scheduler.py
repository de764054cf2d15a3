from asyncio import sleep

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import Taint
from nodesmith.sim.scheduler.scheduler import SimScheduler
from tests.sim.world import World, node, priority_class, times
from tests.support.controllers.world import virtual
from tests.support.manifests import among, apart_from, deployment, near, pdb, pod, selects, spread

SOFT = {"key": "soft", "effect": "PreferNoSchedule"}
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
CLASSES = [priority_class(name, value) for name, value in (("low", 1), ("mid", 5), ("high", 9))]


def prefers(kind, app):
    term = {"labelSelector": selects(app), "topologyKey": keys.HOSTNAME}
    return {kind: {PREFERRED: [{"weight": 10, "podAffinityTerm": term}]}}


LIKES_B = {
    "nodeAffinity": {PREFERRED: [{"weight": 1, "preference": {"matchExpressions": [among(keys.HOSTNAME, "b")]}}]}
}


async def choices(mode, *manifests):
    """Where the pod `new` lands, over several seeds."""
    found = set()
    for seed in range(12):
        world = World(seed, scheduler=mode)
        world.apply(*manifests)
        await sleep(1)
        found.add(world.pod("new").spec.node_name)
    return "".join(sorted(found))


@pytest.mark.parametrize(
    ("mode", "expected"), [("default", "a"), ("most-allocated", "b"), ("adversary", "ab"), ("heedless", "abc")]
)
@virtual
async def test_each_mode_chooses_among_the_legal_nodes(mode, expected):
    nodes = node("a"), node("b"), node("c", taints=[SOFT]), node("d", taints=[SOFT | {"effect": "NoSchedule"}])
    assert await choices(mode, *nodes, pod("old", "1", memory="4Gi", nodeName="b"), pod("new")) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({}, {}, "a"),
        ({}, {"affinity": LIKES_B}, "b"),
        ({}, {"affinity": prefers("podAffinity", "old")}, "b"),
        ({"affinity": prefers("podAffinity", "new")}, {}, "b"),
        ({"affinity": near("new")}, {}, "b"),
        ({}, {"affinity": LIKES_B | prefers("podAntiAffinity", "old")}, "a"),
    ],
)
@virtual
async def test_preferences_outweigh_free_room(old, new, expected):
    held = pod("old", "2", memory="8Gi", nodeName="b", **old)
    assert await choices("default", node("a"), node("b"), held, pod("new", **new)) == expected


@virtual
async def test_a_soft_taint_outweighs_one_preference_but_is_no_ban():
    assert await choices("default", node("a"), node("b", taints=[SOFT]), pod("new", affinity=LIKES_B)) == "a"
    assert await choices("adversary", node("b", taints=[SOFT]), pod("new")) == "b"


@virtual
async def test_balance_breaks_a_tie_in_free_room():
    lopsided, even = pod("x", "2", memory="0", nodeName="a"), pod("y", "1", memory="4Gi", nodeName="b")
    assert await choices("default", node("a"), node("b"), lopsided, even, pod("new", "1", memory="4Gi")) == "b"


@pytest.mark.parametrize("constraints", [[], [spread("web", keys.ZONE, whenUnsatisfiable="ScheduleAnyway")]])
@virtual
async def test_replicas_spread_although_one_node_is_emptier(constraints):
    world = World()
    world.apply(node("a"), node("b", zone="zb"), pod("old", "1", memory="4Gi", nodeName="b"))
    world.apply(deployment("web", 4, "1m", memory="1Mi", topologySpreadConstraints=constraints))
    await sleep(1)
    assert world.places("web") == {"a": 2, "b": 2}


@pytest.mark.parametrize("mode", ["default", "most-allocated", "adversary", "heedless"])
@virtual
async def test_every_mode_keeps_the_hard_rules(mode):
    world = World(scheduler=mode)
    world.apply(*(node(name, zone=f"z{name}") for name in "abc"))
    world.apply(deployment("shy", 4, affinity=apart_from("shy")), deployment("port", 4, host_port=80))
    world.apply(deployment("even", 6, topologySpreadConstraints=[spread("even", keys.ZONE)]))
    await sleep(1)
    assert world.places("shy") == world.places("port") == {"a": 1, "b": 1, "c": 1, "": 1}
    assert world.places("even") == {"a": 2, "b": 2, "c": 2}


@virtual
async def test_only_an_adversary_lets_a_lesser_pod_go_first():
    pods = pod("old", "1", priorityClassName="low"), pod("new", "1", priorityClassName="high", app="x")
    patient = [priority_class("low", 1), priority_class("high", 9, preemptionPolicy="Never")]
    for mode, outcomes in (("default", {"a"}), ("adversary", {"a", ""})):
        worlds = [World(seed, scheduler=mode) for seed in range(8)]
        for world in worlds:
            world.apply(*patient, node("a", 1), *pods)
        await sleep(1)
        assert {world.pod("new").spec.node_name for world in worlds} == outcomes


@virtual
async def test_a_refused_pod_is_tried_again_on_relevant_events_and_every_five_minutes(monkeypatch):
    tries, schedule = [], SimScheduler._schedule
    monkeypatch.setattr(
        SimScheduler, "_schedule", lambda self, pod, state: (tries.append(pod.name), schedule(self, pod, state))
    )
    world, taint = World(), Taint("hard", effect="NoSchedule")
    world.apply(node("a", 2), pod("hog", "1", nodeName="a"), pod("new", "2"))
    await sleep(10)
    assert world.pod("new").unschedulable
    assert world.pod("new").status.condition("PodScheduled").message.endswith("1 InsufficientResources.")
    world.apply(pod("small", "0"), pod("elsewhere", schedulerName="other"))
    world.server.patch(kinds.NODE, "a", {"metadata": {"annotations": {"note": "x"}}}, "user")
    await sleep(280)
    assert tries == ["new", "small"]
    await sleep(20)
    assert tries == ["new", "small", "new"]
    world.nodes.taint("a", taint)
    world.delete(kinds.POD, "hog")
    await sleep(1)
    assert world.pod("new").unschedulable
    world.nodes.untaint("a", taint)
    await sleep(1)
    assert world.pod("new").spec.node_name == "a"


@virtual
async def test_a_pod_follows_the_company_it_was_waiting_for():
    world = World()
    world.apply(node("a"), pod("new", affinity=near("friend")))
    await sleep(10)
    world.apply(pod("friend"))
    await sleep(1)
    assert world.pod("new").spec.node_name == "a"


@virtual
async def test_preemption_takes_the_fewest_and_least_and_holds_the_room():
    world = World()
    world.apply(*CLASSES, node("a"), node("b"), pod("mid", "4", nodeName="b", priorityClassName="mid"))
    for name, cpu, rank in (("kept", "2", "mid"), ("victim", "1", "low")):
        world.apply(pod(name, cpu, nodeName="a", priorityClassName=rank, annotations=times(stop="20s")))
    await sleep(10)
    world.apply(pod("new", "2", priorityClassName="high"))
    await sleep(1)
    assert (world.pod("new").status.nominated_node_name, world.pod("new").unschedulable) == ("a", True)
    world.apply(pod("sneak", "1", priorityClassName="low"))
    world.apply(node("tiny", 0))
    await sleep(30)
    assert world.evictions == [("victim", "preemption", "new")]
    assert (world.pod("new").spec.node_name, world.pod("sneak").spec.node_name) == ("a", "")


@virtual
async def test_preemption_spares_a_budget_if_it_can_and_breaks_it_if_it_must():
    world = World()
    world.apply(*CLASSES, node("a"), node("b"), pdb("guarded", minAvailable=1))
    world.apply(pod("guarded", "4", nodeName="a", priorityClassName="low"))
    world.apply(pod("open", "4", nodeName="b", priorityClassName="mid"))
    for name in ("first", "second", "third"):
        await sleep(10)
        world.apply(pod(name, "4", priorityClassName="high"))
    await sleep(10)
    assert world.evictions == [("open", "preemption", "first"), ("guarded", "preemption", "second")]
    assert world.pod("third").unschedulable


@virtual
async def test_a_large_cluster_fills_up_completely():
    world = World()
    world.apply(*(node(f"n{i}", 1) for i in range(130)), deployment("web", 131, "1"))
    await sleep(1)
    assert set(world.places().values()) == {1}
    assert len(world.places()) == 131
