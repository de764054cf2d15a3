from datetime import UTC, datetime, timedelta

from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.controllers.setbacks import Setbacks

SECOND = timedelta(seconds=1)


class HandClock:
    moment = datetime(2026, 1, 6, tzinfo=UTC)

    def now(self):
        return self.moment


def pause(setbacks, clock):
    reason = setbacks.paused_pools().get("default")
    return (reason.until - clock.now()) // SECOND if reason else 0


def test_a_shortage_is_avoided_for_three_minutes():
    setbacks, key = Setbacks(clock := HandClock()), OfferingKey("s2", "za", "spot")
    setbacks.refused([key])
    clock.moment += 179 * SECOND
    assert setbacks.unavailable() == {key}
    clock.moment += SECOND
    assert not setbacks.unavailable()


def test_pauses_double_up_to_an_hour_and_recovery_starts_them_over():
    setbacks, pauses = Setbacks(clock := HandClock()), []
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
    setbacks, pauses = Setbacks(clock := HandClock()), []
    for recovered in (False, False, False, True):
        if recovered:
            setbacks.pool_recovered("default")
        bought = clock.now()
        clock.moment += 900 * SECOND
        for _ in range(3):
            setbacks.node_failed("default", bought, "a taint stayed")
        pauses.append(pause(setbacks, clock))
    assert pauses == [0, 60, 120, 0]
