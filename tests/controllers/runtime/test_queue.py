import asyncio
from datetime import timedelta
from types import SimpleNamespace

import pytest
import structlog

from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.kube.port import ApiError, Conflict
from nodesmith.sim.loop import run_virtual


def calls_made(script, work, *, workers=16, current=True):
    """The second and key of each reconciliation in the ten minutes after `script(queue, ctx)`."""
    calls = []

    async def reconcile(key):
        calls.append((round(asyncio.get_running_loop().time(), 2), key))
        return await work(key)

    async def main():
        log = structlog.wrap_logger(structlog.ReturnLogger(), processors=[])
        ctx = SimpleNamespace(current=current, metrics=Metrics(), log=log)
        queue = WorkQueue(ctx, "test", reconcile, workers)
        running = asyncio.create_task(queue.run())
        await script(queue, ctx)
        await asyncio.sleep(600)
        assert not running.done()

    run_virtual(main())
    return calls


def adding(*keys):
    async def script(queue, _):
        for key in keys:
            queue.add(key)

    return script


async def ten_seconds(_):
    await asyncio.sleep(10)


def test_a_key_is_never_worked_on_twice_at_once_and_no_change_is_lost():
    async def script(queue, _):
        for _ in range(4):
            queue.add("a")
            await asyncio.sleep(1)

    assert calls_made(script, ten_seconds) == [(0, "a"), (10, "a")]


def test_no_more_keys_are_worked_on_than_there_are_workers():
    assert calls_made(adding("a", "a", "b", "c"), ten_seconds, workers=2) == [(0, "a"), (0, "b"), (10, "c")]


@pytest.mark.parametrize("error", [ApiError("down"), Conflict("stale"), KeyError("bug")])
def test_failures_back_off_and_spare_other_keys(error):
    async def work(key):
        if key == "bad":
            raise error

    calls = calls_made(adding("bad", "good"), work, workers=1)
    assert calls[:5] == [(0, "bad"), (0, "good"), (0.25, "bad"), (0.75, "bad"), (1.75, "bad")]
    assert calls[-1][0] - calls[-2][0] == 60


def test_a_key_comes_back_when_it_asks_to():
    async def work(_):
        return timedelta(seconds=250)

    assert calls_made(adding("a"), work) == [(0, "a"), (250, "a"), (500, "a")]


def test_the_earliest_wait_counts():
    async def script(queue, _):
        for seconds in (50, 20, 90):
            queue.add_after("a", timedelta(seconds=seconds))

    assert calls_made(script, ten_seconds) == [(20, "a")]


def test_nothing_is_done_on_a_partial_view():
    async def script(queue, ctx):
        queue.add("a")
        await asyncio.sleep(29.9)
        ctx.current = True

    assert calls_made(script, ten_seconds, current=False) == [(30, "a")]


def test_its_metrics_show_what_waits_what_runs_and_what_failed():
    async def work(key):
        await asyncio.sleep(10)
        if key == "b":
            raise KeyError(key)

    async def main():
        log, metrics = structlog.wrap_logger(structlog.ReturnLogger(), processors=[]), Metrics()
        queue = WorkQueue(SimpleNamespace(current=True, metrics=metrics, log=log), "q", work, 2)
        running = asyncio.create_task(queue.run())
        for key in "abcdee":
            queue.add(key)
        await asyncio.sleep(10.125)
        running.cancel()
        return {s.name: s.value for family in metrics.snapshot().collect() for s in family.samples}

    expected = {
        "workqueue_adds_total": 5,
        "workqueue_depth": 1,
        "workqueue_retries_total": 1,
        "workqueue_queue_duration_seconds_sum": 20,
        "workqueue_work_duration_seconds_sum": 20,
        "workqueue_unfinished_work_seconds": 0.25,
        "workqueue_longest_running_processor_seconds": 0.125,
        "controller_runtime_active_workers": 2,
        "controller_runtime_max_concurrent_reconciles": 2,
        "controller_runtime_reconcile_time_seconds_count": 2,
        "controller_runtime_reconcile_errors_total": 1,
        "controller_runtime_reconcile_panics_total": 1,
        "controller_runtime_terminal_reconcile_errors_total": 0,
    }
    found = run_virtual(main())
    assert {name: found[name] for name in expected} == pytest.approx(expected)
