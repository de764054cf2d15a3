"""A queue of object keys that are each reconciled one at a time, and again after a failure."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Protocol

from structlog.typing import FilteringBoundLogger

from nodesmith.controllers.metrics.queues import QueueMetrics
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.kube.port import ApiError, Conflict, NotFound
from nodesmith.providers.port import ProviderError

Reconcile = Callable[[str], Awaitable[timedelta | None]]
"""Takes a key, and returns how long to wait before looking again if nothing changes."""

FIRST_RETRY_SECONDS = 0.25
LAST_RETRY_SECONDS = 60.0
SOONEST_SECONDS = 0.01


class QueueContext(Protocol):
    """What a work queue needs of its owner: the controllers, or the sandbox's stand-ins."""

    @property
    def log(self) -> FilteringBoundLogger: ...
    @property
    def metrics(self) -> Metrics: ...
    @property
    def current(self) -> bool: ...


async def until_current(ctx: QueueContext) -> None:
    """Waits until every watch is up: nothing is decided on a partial view."""
    while not ctx.current:
        await asyncio.sleep(0.25)


class WorkQueue:
    """A controller's queue of keys, with a limit on its workers and exponential back-off."""

    def __init__(self, ctx: QueueContext, name: str, reconcile: Reconcile, workers: int = 16) -> None:
        self._ctx, self._name, self._reconcile = ctx, name, reconcile
        self._free_workers = asyncio.Semaphore(workers)
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: dict[str, float] = {}  # since when
        self._active: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._retry_seconds: dict[str, float] = {}
        self._metrics = QueueMetrics(ctx.metrics, name, workers, lambda: len(self._wanted))

    def add(self, key: str) -> None:
        if key not in self._wanted:
            self._wanted[key] = asyncio.get_running_loop().time()
            self._metrics.adds.inc()
            if key not in self._active:
                self._ready.put_nowait(key)

    def add_after(self, key: str, delay: timedelta) -> None:
        """Adds a key after a delay. Of several delays for one key, the earliest counts."""
        loop = asyncio.get_running_loop()
        when = loop.time() + max(delay.total_seconds(), SOONEST_SECONDS)
        if timer := self._timers.get(key):
            if timer.when() <= when:
                return
            timer.cancel()
        self._timers[key] = loop.call_at(when, self.add, key)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as workers:
                while True:
                    key = await self._ready.get()
                    await self._free_workers.acquire()
                    workers.create_task(self._work(key))
        finally:
            for timer in self._timers.values():
                timer.cancel()

    async def _work(self, key: str) -> None:
        await until_current(self._ctx)
        self._metrics.waited(self._wanted.pop(key))
        self._active.add(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        delay = await self._attempt(key)
        self._active.remove(key)
        self._free_workers.release()
        if key in self._wanted:
            self._ready.put_nowait(key)
        elif delay is not None:
            self._metrics.retries.inc()
            self.add_after(key, delay)

    async def _attempt(self, key: str) -> timedelta | None:
        log, crashed = self._ctx.log, False
        try:
            with self._metrics.working_on(key):
                delay = await self._reconcile(key)
        except (Conflict, NotFound) as error:
            log.debug("an object changed meanwhile", controller=self._name, name=key, error=str(error))
        except (ApiError, ProviderError) as error:
            log.error("reconcile failed", controller=self._name, name=key, error=str(error))
        except Exception:  # one bad object must not stop work on the others
            log.exception("reconcile crashed", controller=self._name, name=key)
            crashed = True
        else:
            self._retry_seconds.pop(key, None)
            self._metrics.succeeded(again=delay is not None)
            return delay
        self._metrics.failed(crashed=crashed)
        seconds = self._retry_seconds.get(key, FIRST_RETRY_SECONDS)
        self._retry_seconds[key] = min(2 * seconds, LAST_RETRY_SECONDS)
        return timedelta(seconds=seconds)
