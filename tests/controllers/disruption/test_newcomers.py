"""Moves whose room is taken by pods that arrive while they run."""

import pytest

from nodesmith.api import keys
from nodesmith.api.annotations import BACKOFF
from nodesmith.api.kinds import NODE
from tests.controllers.disruption.test_repacking import mismatched
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import PROTECTED, half_drained, names, oversized
from tests.support.controllers.world import virtual


def extensions(world):
    return [line for line in world.logs if line.get("record") == "extension"]


@pytest.mark.parametrize("evicted", [0, 2, 6])
@pytest.mark.parametrize("newcomers", [1, 3])
@virtual
async def test_a_replacement_goes_on_and_evicts_each_pod_once(evicted, newcomers):
    world, big = await half_drained(evicted)
    world.apply(m.deployment("late", newcomers, "1", annotations=PROTECTED))
    await world.until(lambda: big not in names(world))
    assert (len(world.evictions), world.rollbacks, len(extensions(world)) <= 1) == (8, [], True)
    await world.settles()


@virtual
async def test_an_extension_is_reported_and_counts_against_the_saving():
    world, big = await half_drained(2)
    world.apply(m.deployment("late", 1, "1"))
    await world.until(lambda: big not in names(world))
    (finished,) = [line for line in world.logs if line["event"] == "finished move"]
    assert [line["saving"] for line in extensions(world)] == [-0.1]
    assert finished["saving"] == pytest.approx(m.PRICES["s16"] - m.PRICES["s8"] - m.PRICES["s2"])
    assert world.events("DisruptionExtended")


async def deletion(source_type):
    """The removal of a node whose three pods just fit another, after its first eviction."""
    world = Layout(frozen_pool(), m.pdb("api", maxUnavailable=1))
    source, target = await world.add_nodes(source_type, "s8")
    await world.place(source, m.deployment("api", 3, "600m"))
    await world.place(target, m.deployment("anchor", 1, "6100m", annotations=PROTECTED))
    await world.thaw()
    await world.until(lambda: world.evictions)
    await world.run(seconds=1)
    return world, source


@pytest.mark.parametrize(("source_type", "goes_on"), [("s4", True), ("s2", False)])
@virtual
async def test_a_deletion_is_extended_only_if_finishing_costs_less_than_going_back(source_type, goes_on):
    world, source = await deletion(source_type)
    world.apply(m.deployment("late", 1, "700m", annotations=PROTECTED))
    await world.run(minutes=25)
    assert (source not in names(world), world.launches, len(world.rollbacks)) == (goes_on, goes_on, not goes_on)
    assert goes_on or (len(world.evictions) < 3 and BACKOFF.read(world.claims[0]).until > world.clock.now())
    await world.settles()


@virtual
async def test_a_small_newcomer_that_takes_a_larger_pods_place_is_made_up_for():
    world, source = await deletion("s4")
    world.apply(m.deployment("late", 1, "200m", memory="1Mi", annotations=PROTECTED))
    await world.until(lambda: source not in names(world))
    assert (world.launches, world.rollbacks) == (1, [])
    await world.settles()


@virtual
async def test_a_small_newcomer_is_no_excuse_for_room_that_was_lost_otherwise():
    world, source = await deletion("s4")
    world.apply(m.deployment("late", 1, "10m", memory="1Mi", annotations=PROTECTED))
    await world.run(seconds=1)
    world.patch(NODE, world.pods("anchor")[0].spec.node_name, {"spec": {"unschedulable": True}})
    await world.until(lambda: world.rollbacks)
    assert (source in names(world), world.launches) == (True, 0)
    assert "more than newcomers have taken" in world.rollbacks[0]["why"]


@virtual
async def test_a_pod_that_no_new_node_may_take_gets_the_source_back():
    world, big = await oversized(frozen_pool(limits={"cpu": "16"}))
    await world.until(lambda: world.marked)
    world.apply(m.deployment("late", 1, "2"))
    await world.run(seconds=10)
    assert ([line["cause"] for line in world.rollbacks], world.pods("late")[0].spec.node_name) == (["Needed"], big)


@virtual
async def test_pods_that_a_later_rollout_replaces_are_left_to_it():
    world, big = await half_drained(2)
    world.cluster.restart("api")
    await world.run(seconds=1)
    evicted = len(world.evictions)
    await world.until(lambda: big not in names(world))
    assert (len(world.evictions), world.rollbacks) == (evicted, [])


@virtual
async def test_a_rollout_that_stalls_does_not_hold_the_move_to_its_deadline():
    world, big = await oversized()
    await world.until(lambda: world.marked)
    world.apply(m.deployment("web", 1, "1", nodeSelector={keys.ZONE: "nowhere"}))
    await world.run(minutes=4)
    assert not world.evictions
    await world.run(minutes=3)
    assert (big in names(world), world.rollbacks) == (False, [])


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("evicted", "newcomers"), [(0, 2), (0, 9), (4, 1), (20, 6)])
@virtual
async def test_a_repacking_goes_on_and_evicts_each_pod_once(evicted, newcomers, restarts):
    world = await mismatched(m.pdb("busy", maxUnavailable=4))
    old = names(world)
    await world.thaw()
    await world.until(lambda: world.launches and len(world.evictions) >= evicted)
    world.apply(m.deployment("late", newcomers, "1500m", memory="1Gi", annotations=PROTECTED))
    if restarts:
        await world.restart(down_seconds=3)
    await world.until(lambda: world.rollbacks or not old & names(world))
    assert (world.rollbacks, len(world.evictions), world.checkers.finish()) == ([], 32, [])
