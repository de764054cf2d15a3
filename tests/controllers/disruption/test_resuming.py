"""Moves that a restarted controller takes up."""

import json

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.sim.cluster.context import NodeBootSettings, Timings
from tests.support import manifests as m
from tests.support.controllers.layouts import frozen_pool
from tests.support.controllers.moves import half_drained, names, oversized
from tests.support.controllers.world import virtual


def logged(world, event):
    return [line for line in world.logs if line["event"] == event]


@pytest.mark.parametrize("down", [0, 90])
@pytest.mark.parametrize("evicted", [0, 2, 8])
@virtual
async def test_a_move_ends_as_it_would_have_without_the_restart(evicted, down):
    world, _ = await half_drained(evicted, frozen_pool(limits={"cpu": "16"}))
    await world.restart(down_seconds=down)
    await world.settles()
    assert (world.fleet, world.launches, len(world.evictions)) == (["s8"], 1, 8)
    assert (len(logged(world, "disrupting nodes")), len(logged(world, "finished move"))) == (1, 1)


@virtual
async def test_newcomers_from_before_the_restart_still_allow_an_extension():
    world, big = await half_drained(2)
    await world.kill()
    await world.run(seconds=2)
    world.apply(m.deployment("late", 1, "1"))
    await world.run(seconds=2)
    world.start()
    await world.until(lambda: big not in names(world))
    assert (len(world.evictions), len(logged(world, "extending move")), world.rollbacks) == (8, 1, [])


@virtual
async def test_the_successor_of_a_pod_that_is_still_stopping_is_awaited():
    pod = m.stateful_set("db", 1, "1", terminationGracePeriodSeconds=600)
    world, big = await oversized(pod=pod, timings=Timings(pod_stop=120))
    await world.until(lambda: world.evictions)
    await world.restart()
    await world.run(seconds=100)
    assert not world.cluster.get(NODE, big).deleting
    await world.settles()
    assert (world.fleet, world.launches, len(world.evictions)) == (["s2"], 1, 1)


@pytest.mark.parametrize("cause", ["LaunchFailed", "DrainTimeout"])
@virtual
async def test_a_crash_loop_does_not_put_off_a_deadline(cause):
    world, _ = await oversized(m.pdb("api", maxUnavailable=1), pod=m.deployment("api", 2, "500m"))
    world.cluster.kubelets.break_image("pause")
    if cause == "LaunchFailed":
        world.cloud.boot_for = lambda *_: NodeBootSettings(becomes_ready=False)
    for _ in range(7):
        await world.run(minutes=2)
        await world.restart()
    assert [line["cause"] for line in world.rollbacks] == [cause]


@virtual
async def test_a_record_with_only_the_first_fields_is_resumed():
    world, _ = await half_drained(2)
    await world.kill()
    record = json.loads(world.claims[0].metadata.annotations[keys.MOVE])
    text = json.dumps({key: record[key] for key in ("version", "id", "reason", "began", "replacements")})
    world.patch(NODE_CLAIM, world.claims[0].name, {"metadata": {"annotations": {keys.MOVE: text}}})
    world.start()
    await world.settles()
    assert (len(logged(world, "disrupting nodes")), world.launches, len(world.evictions)) == (1, 1, 8)


@virtual
async def test_a_move_that_was_killed_before_its_launch_is_planned_afresh():
    world, _ = await oversized()

    killed = []

    def kill(request):
        if request.verb == "create" and request.kind is NODE_CLAIM and not killed:
            killed.append(request)
            world.restart_soon()

    world.network.before.append(kill)
    await world.settles()
    assert (logged(world, "resuming move"), world.fleet, world.launches) == ([], ["s2"], 1)
