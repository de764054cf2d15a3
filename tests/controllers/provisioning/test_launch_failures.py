from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import ObjectMeta
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.controllers.provisioning.launch_failures import LaunchFailures
from nodesmith.planning.controller_status import EVERY_TYPE

SECOND = timedelta(seconds=1)


class HandClock:
    moment = datetime(2026, 1, 6, tzinfo=UTC)

    def now(self):
        return self.moment


def pause(setbacks, clock):
    reason = setbacks.launch_backoffs().get("default")
    return (reason.until - clock.now()) // SECOND if reason else 0


def test_a_shortage_is_avoided_for_three_minutes():
    setbacks, key = LaunchFailures(clock := HandClock()), OfferingKey("s2", "za", "spot")
    setbacks.refused([key])
    clock.moment += 179 * SECOND
    assert setbacks.unavailable() == {key}
    clock.moment += SECOND
    assert not setbacks.unavailable()


def test_pauses_double_up_to_an_hour_and_recovery_starts_them_over():
    setbacks, pauses = LaunchFailures(clock := HandClock()), []
    for _ in range(5):
        setbacks.pool_failed("default", "it broke", 600 * SECOND)
        setbacks.pool_failed("default", "so did another", 600 * SECOND)
        pauses.append(pause(setbacks, clock))
        clock.moment += pauses[-1] * SECOND
    assert pauses == [600, 1200, 2400, 3600, 3600]
    setbacks.pool_recovered("default")
    setbacks.pool_failed("default", "it broke", 600 * SECOND)
    assert pause(setbacks, clock) == 600


def test_only_a_bad_node_that_was_bought_after_another_pauses_its_pool():
    setbacks, pauses = LaunchFailures(clock := HandClock()), []
    for recovered in (False, False, False, True):
        if recovered:
            setbacks.pool_recovered("default")
        bought = clock.now()
        clock.moment += 900 * SECOND
        for _ in range(3):
            setbacks.node_failed("default", bought, "a taint stayed")
        pauses.append(pause(setbacks, clock))
    assert pauses == [0, 60, 120, 0]


def spot_claim(zone, launched):
    labels = {keys.INSTANCE_TYPE: "s2", keys.ZONE: zone, keys.CAPACITY_TYPE: keys.SPOT}
    return NodeClaim(ObjectMeta(labels=labels, creation_timestamp=launched))


@pytest.mark.parametrize(
    ("losses", "survivor", "left"),
    [
        ([("a", 0, 3), ("b", 3, 6), ("a", 6, 9)], None, {"a", "b"}),
        ([("a", 0, 3), ("a", 3, 6), ("a", 6, 9)], ("b", 4), {"a"}),
        ([("a", 0, 3), ("a", 3, 6), ("a", 6, 9)], ("a", 4), set()),
        ([("a", 0, 3), ("a", 3, 6)], None, set()),
        ([("a", 0, 3), ("b", 0, 3), ("c", 0, 4), ("a", 1, 5)], None, set()),
        ([("a", 0, 40), ("a", 40, 80), ("a", 80, 120)], None, set()),
        ([("a", 0, 3), ("a", 60, 63), ("a", 120, 123)], None, set()),
    ],
)
def test_a_zones_spot_is_left_only_when_new_nodes_are_lost_one_after_another(losses, survivor, left):
    """Times are the minutes at which a node was launched, and lost."""
    setbacks, start, minute = LaunchFailures(clock := HandClock()), HandClock.moment, 60 * SECOND
    others = [spot_claim(survivor[0], start + survivor[1] * minute)] if survivor else []
    for zone, launched, lost in losses:
        clock.moment = start + lost * minute
        setbacks.interrupted(spot_claim(zone, start + launched * minute), others)
    assert {s.offering.zone for s in setbacks.of_offerings() if s.offering.instance_type == EVERY_TYPE} == left


def test_pending_pods_avoid_what_was_interrupted_but_not_what_was_only_short():
    setbacks, lost, short = (
        LaunchFailures(clock := HandClock()),
        OfferingKey("s2", "a", "spot"),
        OfferingKey("s2", "b", "spot"),
    )
    setbacks.interrupted(spot_claim("a", clock.now()), [])
    setbacks.refused([lost, short])
    clock.moment += 899 * SECOND
    assert (set(setbacks.recently_failed([])), setbacks.recently_interrupted([])) == ({lost, short}, {lost})
    clock.moment += SECOND
    assert not setbacks.recently_interrupted([])
