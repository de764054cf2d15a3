"""A node's whole life, interrupted at each of the controller's writes in turn."""

import itertools
from collections import Counter

import pytest

from nodesmith.api.kinds import EVENT, NODE_CLAIM
from nodesmith.kube.port import ApiError
from nodesmith.sim.cluster.kubelets import STOP_TIME
from nodesmith.sim.loop import run_virtual
from tests.support import manifests as m
from tests.support.controllers.world import World, claim

ANY_TAINT = [{"operator": "Exists"}]


def kill(world):
    world.restart_soon(down_seconds=3)


def fail(_):
    raise ApiError("the connection broke")


async def live_and_die(mishap, moment, nth, lifetime):
    """Says whether there was an nth write."""
    world = World(
        claim("a", startupTaints=[{"key": "net.test/wait", "effect": "NoSchedule"}], terminationGracePeriod="1h"),
        m.deployment("web", 1, annotations={STOP_TIME: "10s"}),
        m.deployment("operator", 1, tolerations=ANY_TAINT),
        m.daemon_set("logs"),
        m.daemon_set("cni", tolerations=ANY_TAINT),
        pool=None,
    )
    writes = itertools.count(1)

    def strike(request):
        if request.writes and request.kind is not EVENT and next(writes) == nth:
            mishap(world)

    getattr(world.network, moment).append(strike)
    await world.run(seconds=lifetime)
    if lifetime > 60:
        assert (len(world.launched), world.claims[0].status.is_true("Ready"), len(world.running())) == (1, True, 4)
    world.delete(NODE_CLAIM, "a")
    await world.until(lambda: not world.claims, seconds=40)
    await world.run(seconds=5)
    assert [pod.key for pod in world.pods() if pod.spec.node_name] == []
    await world.run(minutes=4)
    assert (world.nodes, world.instances) == ([], [])
    if lifetime > 60:
        assert Counter(pod.metadata.labels["app"] for _, pod in world.evicted) == {"web": 1, "operator": 1, "logs": 1}
    return next(writes) > nth


@pytest.mark.parametrize("lifetime", [1, 27, 90])
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("mishap", [kill, fail])
def test_nothing_leaks_and_nothing_is_done_twice(mishap, moment, lifetime):
    nth = 1
    while run_virtual(live_and_die(mishap, moment, nth, lifetime)):
        nth += 1
    assert nth > 4
