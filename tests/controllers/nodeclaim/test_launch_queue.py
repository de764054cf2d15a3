"""Launches in a cloud that throttles."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.reasons import Reason
from nodesmith.providers.port import Throttled
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, idle_pool, virtual


def throttle(world, every, fault=lambda claim: None):
    """Lets one try through every so many seconds, from then on. Returns the tries' times, by the claim's name."""
    tries, next_at = {}, world.seconds + every

    def launch_fault(made):
        nonlocal next_at
        tries.setdefault(made.name, []).append(world.seconds)
        if world.seconds < next_at:
            raise Throttled("too many requests")
        next_at = world.seconds + every
        return fault(made)

    world.cloud.launch_fault = launch_fault
    return tries


def claims(count):
    return [claim(f"c{number:02}", pool="default") for number in range(count)]


@pytest.mark.parametrize("restart", [False, True])
@virtual
async def test_pods_whose_claims_wait_past_every_deadline_get_one_node_each(restart):
    world = World(m.pool("default", m.among(keys.INSTANCE_TYPE, "s2")), m.deployment("web", 10, "1500m"))
    throttle(world, every=120)
    await world.run(minutes=11)
    if restart:
        await world.restart()
    await world.until(lambda: len(world.running("web")) == 10)
    assert world.seconds > 20 * 60
    assert (len(world.claims_ever), len(world.launched), world.context.launch_failures.launch_backoffs()) == (
        10,
        10,
        {},
    )
    assert not world.metric("karpenter_cloudprovider_errors_total")


@virtual
async def test_waiting_claims_take_turns_in_order_and_ask_once_a_second_in_all():
    world = World(idle_pool(), *claims(30))
    tries = throttle(world, every=10)
    await world.run(seconds=25)
    world.apply(claim("late", pool="default"))
    world.delete(NODE_CLAIM, "c20")
    await world.until(lambda: len(world.launched) == 30)
    assert (max(tries, key=lambda name: tries[name][-1]), tries["c20"][1:]) == ("late", [])
    assert sum(map(len, tries.values())) < 30 + 1.2 * world.seconds


@virtual
async def test_a_cloud_that_lets_nothing_through_ends_the_claims():
    world = World(idle_pool(), *claims(20))
    throttle(world, every=10**6)
    await world.run(seconds=299)
    assert len(world.claims) == 20
    await world.until(lambda: not world.claims, seconds=30)
    assert "too many requests" in world.context.launch_failures.launch_backoffs()["default"].message


@virtual
async def test_a_failing_launch_has_five_minutes_beside_its_waits():
    failures = []
    world = World(idle_pool(), *claims(12))
    throttle(
        world, every=40, fault=lambda made: (failures.append(world.seconds), "fails")[1] if made.name == "z" else None
    )
    await world.run(seconds=1)
    world.apply(claim("z", pool="default"))
    await world.until(lambda: len(world.claims) == 12 and failures)
    assert (failures[0] > 8 * 60, len(failures) > 3, world.seconds - failures[0] >= 299) == (True, True, True)
    assert len(world.events("LaunchTimeout")) == 1


@virtual
async def test_time_in_which_nothing_could_be_tried_is_no_stall():
    world = World(idle_pool(), *claims(10))
    throttle(world, every=200)
    await world.run(seconds=30)
    store = world.context.store
    with pytest.MonkeyPatch.context() as patch:  # as while the API server is down
        patch.setattr(type(store), "current", False)
        await world.run(minutes=10)
        throttle(world, every=20)
    await world.run(minutes=5)
    assert (len(world.claims), len(world.launched)) == (10, 10)


@virtual
async def test_a_move_waits_for_a_replacement_that_waits_for_its_turn():
    world = World(m.deployment("web", 1, "1500m"))
    await world.until(lambda: world.running("web"))
    throttle(world, every=120)
    world.apply(*(claim(f"other{number}", taints=[{"key": "other", "effect": "NoSchedule"}]) for number in range(7)))
    await world.run(seconds=5)
    (old,) = [made for made in world.claims if made.pool_name]
    world.cloud.drifted[old.status.provider_id] = Reason("ImageDrifted", "")
    await world.until(lambda: old.name not in [made.name for made in world.claims])
    assert (len(world.claims_ever), world.metric("nodesmith_rollbacks_total")) == (9, 0)


@virtual
async def test_a_claim_that_alone_is_throttled_holds_up_no_other():
    world = World(idle_pool(), claim("stuck", pool="default"))
    world.cloud.launch_fault = lambda made: "throttled" if made.name == "stuck" else None
    await world.run(seconds=30)
    world.apply(*claims(5))
    await world.run(seconds=30)
    assert len(world.launched) == 5


@virtual
async def test_a_claim_that_comes_after_a_stall_has_its_own_time():
    world = World(idle_pool(), claim("first", pool="default"))
    world.cloud.launch_fault = lambda made: "throttled"
    await world.until(lambda: not world.claims)
    world.apply(claim("second", pool="default"))
    await world.run(minutes=1)
    assert [made.name for made in world.claims] == ["second"]
