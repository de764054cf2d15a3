"""Pods that the scheduler refuses for a reason that we cannot see."""

from itertools import pairwise

import pytest

from nodesmith.controllers.provisioning.unschedulable import complaints
from nodesmith.sim.cluster.context import NodeBootSettings
from nodesmith.sim.cluster.kubelets import STOP_TIME
from nodesmith.sim.scheduler.scheduler import REFUSED_FOR
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, virtual

VETO = {REFUSED_FOR: "NoLicence"}
STATIC = m.pool(budgets=[{"nodes": "0"}])


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "0/12 nodes are available: 1 Insufficient cpu, 11 node(s) had untolerated taint {a.io/b: c}. "
            "preemption: 0/12 nodes are available: 12 No preemption victims found for incoming pod.",
            {"Insufficient cpu", "node(s) had untolerated taint {a.io/b: c}"},
        ),
        ("no nodes available to schedule pods", {"no nodes available to schedule pods"}),
        ("", set()),
    ],
)
def test_complaints(message, expected):
    assert complaints(message) == expected


@virtual
async def test_its_place_is_dropped_with_the_schedulers_own_words():
    world = World(m.pod("odd", annotations=VETO))
    await world.run(seconds=385)
    assert (len(world.nodes), world.events("FailedScheduling")) == (1, [])
    await world.run(minutes=2)
    (message,) = world.events("FailedScheduling")
    assert "pod default/odd" in message
    assert "node node-1" in message
    assert message.endswith("0/1 nodes are available: 1 NoLicence.")
    assert world.nodes == []


@virtual
async def test_launches_for_it_back_off_to_six_hours():
    world = World(m.pod("odd", annotations=VETO))
    await world.run(minutes=15 * 60)
    launches = [machine.instance.launched_at for machine in world.launched]
    gaps = [(later - earlier).total_seconds() / 60 for earlier, later in pairwise(launches)]
    assert all(6 < gap - wait < 9 for gap, wait in zip(gaps, [5, 20, 80, 320, 360], strict=True))


@virtual
async def test_the_back_off_ends_when_the_cluster_fills_up():
    world = World(STATIC, claim("a", pool="default"))
    await world.run(minutes=1)
    world.apply(m.pod("odd", "1", annotations=VETO))
    await world.run(minutes=19)  # into its second back-off, of 20 minutes
    assert (len(world.events("FailedScheduling")), len(world.launched)) == (2, 1)
    world.apply(m.pod("filler", "1500m"))
    await world.until(lambda: len(world.launched) == 2, seconds=330)  # the scheduler looks again within 5 minutes


@virtual
async def test_a_pod_that_the_scheduler_tries_again_only_after_five_minutes_keeps_its_node():
    world = World(m.pod("web", annotations=VETO))
    await world.run(minutes=6)
    assert (len(world.nodes), len(world.launched), world.events("FailedScheduling")) == (1, 1, [])


@virtual
async def test_a_slow_node_is_not_held_against_the_pod():
    world = World(m.pod("web"), boot=NodeBootSettings(seconds=600, unready_seconds=400))
    await world.run(minutes=12)
    assert (len(world.running("web")), len(world.launched), world.events("FailedScheduling")) == (1, 1, [])


@virtual
async def test_nor_is_a_wait_for_a_stopping_pods_room():
    old = m.pod("old", "1500m", annotations={STOP_TIME: "8m"}, terminationGracePeriodSeconds=480)
    world = World(STATIC, old)
    await world.run(minutes=1)
    await world.cluster.client(author="user").evict(world.pods("old")[0])
    world.apply(m.pod("new", "1500m"))
    await world.run(minutes=9)
    assert (len(world.running("new")), len(world.launched), world.events("FailedScheduling")) == (1, 1, [])


@virtual
async def test_nor_is_a_wait_for_the_last_node_of_its_gang():
    world = World(m.deployment("gang", 2, "10", annotations=VETO))
    world.cloud.boot_for = lambda machine: NodeBootSettings(seconds=600) if machine.node_name == "node-2" else None
    await world.run(minutes=11)
    assert (len(world.nodes), world.events("FailedScheduling")) == (2, [])
