"""A move changes little for the pods that it does not move."""

from collections import Counter

import pytest

from nodesmith.api import keys
from nodesmith.api.core.taints import NO_SCHEDULE, Taint
from nodesmith.api.kinds import NODE
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, PROTECTED, names
from tests.support.controllers.world import virtual


def fenced(world):
    return [node for node in world.nodes if any(taint.key == keys.FENCE for taint in node.spec.taints)]


async def rolling(zones):
    world = Layout(frozen_pool("default", ONLY_S4, m.among(keys.ZONE, *zones), after="Never"))
    for zone in zones:
        await world.add_nodes(*["s4"] * (12 // len(zones)), zone=zone)
    world.apply(m.deployment("base", 24, "500m"))
    await world.run(seconds=10)
    world.drift()
    await world.thaw({"nodes": "1"})
    return world


@pytest.mark.parametrize("zones", [["za"], m.ZONES])
@virtual
async def test_replicas_spread_while_the_fences_are_up(zones):
    world = await rolling(zones)
    await world.until(lambda: fenced(world))
    world.apply(m.deployment("bystander", 6))
    await world.run(seconds=0.5)
    hosts = Counter(pod.spec.node_name for pod in world.pods("bystander"))
    assert max(hosts.values()) <= 2
    assert {world.cluster.get(NODE, name).metadata.labels[keys.ZONE] for name in hosts} >= set(zones)


@virtual
async def test_fences_fall_once_their_wave_is_bound():
    world = await rolling(["za"])
    await world.until(lambda: world.evictions)
    assert fenced(world)
    await world.run(seconds=2)
    assert not fenced(world)


@virtual
async def test_a_large_roll_closes_no_node_that_is_not_going():
    world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
    await world.add_nodes(*["s4"] * 110)
    world.apply(m.deployment("base", 220, "1"))
    world.drift()
    await world.thaw({"nodes": "10%"})
    await world.until(lambda: world.evictions)
    fences = {t.effect for _, node in world.versions(NODE) for t in node.spec.taints if t.key == keys.FENCE}
    assert fences == {"PreferNoSchedule"}


@virtual
async def test_a_fence_that_no_move_wants_is_taken_down_whatever_its_effect():
    world = Layout()
    (node,) = await world.add_nodes("s2")
    world.cluster.nodes.taint(node, Taint(keys.FENCE, effect=NO_SCHEDULE))
    await world.run(seconds=1)
    assert not fenced(world)


async def with_a_partner(*, confined=True, room_elsewhere=False, after="30s"):
    """db needs the zone of cache, which is on too large a node."""
    world = Layout(frozen_pool(after=after))
    roomy, snug = await world.add_nodes("s16", "s2", zone="zc")
    await world.place(roomy, m.deployment("cache", 1, "1500m"))
    selector = {keys.ZONE: "zc"} if confined else {}
    await world.place(
        snug,
        m.deployment(
            "db", 1, "1500m", affinity=m.near("cache", keys.ZONE), nodeSelector=selector, annotations=PROTECTED
        ),
    )
    if room_elsewhere:
        (other,) = await world.add_nodes("s8")
        await world.place(other, m.deployment("anchor", 1, annotations=PROTECTED))
    return world, roomy


def zone_of(world, app):
    return world.cluster.get(NODE, world.running(app)[0].spec.node_name).metadata.labels[keys.ZONE]


@pytest.mark.parametrize(
    ("options", "zone", "stays"),
    [({}, "zc", False), ({"confined": False}, "za", False), ({"room_elsewhere": True}, "zc", True)],
)
@virtual
async def test_consolidation_leaves_a_pod_in_the_zone_of_a_partner_that_cannot_follow(options, zone, stays):
    world, roomy = await with_a_partner(**options)
    await world.thaw()
    await world.settles()
    assert (zone_of(world, "cache"), roomy in names(world)) == (zone, stays)


@pytest.mark.parametrize("room_elsewhere", [False, True])
@virtual
async def test_so_does_drift(room_elsewhere):
    world, roomy = await with_a_partner(room_elsewhere=room_elsewhere, after="Never")
    world.drift()
    await world.thaw()
    await world.settles()
    assert (zone_of(world, "cache"), roomy in names(world)) == ("zc", False)


@virtual
async def test_large_replicas_spread_although_the_fullest_nodes_are_small():
    world = Layout(frozen_pool("default", m.among(keys.INSTANCE_TYPE, "s2", "s16"), after="Never"))
    for number, node in enumerate(await world.add_nodes("s16", "s16", *["s2"] * 5)):
        await world.place(node, m.deployment(f"app-{number}", 1, "300m"))
    world.edit_pool("default", {"template": {"spec": {"requirements": [m.among(keys.INSTANCE_TYPE, "s8")]}}})
    await world.thaw({"nodes": "1"})
    await world.until(lambda: fenced(world))
    world.apply(m.deployment("bystander", 3, "2"))
    await world.run(seconds=0.5)
    assert len({pod.spec.node_name for pod in world.pods("bystander")}) > 1


@pytest.mark.parametrize(("pending", "removed"), [(1, ["idle"]), (2, [])])
def test_an_empty_node_waits_for_a_spread_pod_whose_turn_follows_a_node_that_is_starting(pending, removed):
    spread = {"topologySpreadConstraints": [m.spread("web", keys.ZONE)]}
    first, *rest = model.replicas("web", 1 + pending, "3", **spread)
    starting, _ = model.ready_node("starting", zone="za", age=10)
    starting["status"] |= {"nodeName": "", "conditions": model.conditions("Launched", since=-10)}
    idle, node = model.ready_node("idle", zone="zb")
    idle["status"]["conditions"] += model.conditions("Consolidatable")
    cluster = model.build(
        starting, idle, node, model.ready_node("full", zone="zb", pods=[first]), [*map(model.pending, rest)]
    )
    assert [
        node.name for move in plan_disruption(cluster, Policy(), ObservedState()).moves for node in move.sources
    ] == removed
