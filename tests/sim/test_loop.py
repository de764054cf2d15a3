import asyncio
from datetime import timedelta

import pytest

from nodesmith.sim.loop import Deadlock, VirtualClock, run_virtual


def test_the_clock_follows_sleeps_even_after_years():
    clock = VirtualClock()

    async def main():
        await asyncio.sleep(3 * 365 * 86400)
        for _ in range(1000):
            await asyncio.sleep(0.001)
        return clock.now() - clock.start

    assert abs(run_virtual(main()) - timedelta(days=3 * 365, seconds=1)) < timedelta(milliseconds=1)


def test_waiting_for_nothing_is_a_deadlock():
    with pytest.raises(Deadlock):
        run_virtual(asyncio.Event().wait())


def test_threads_are_refused():
    with pytest.raises(RuntimeError, match="threads"):
        run_virtual(asyncio.to_thread(print))


def test_an_error_in_a_timer_ends_the_run():
    async def main():
        asyncio.get_running_loop().call_later(1, lambda: 1 / 0)
        await asyncio.sleep(2)

    with pytest.raises(ZeroDivisionError):
        run_virtual(main())
