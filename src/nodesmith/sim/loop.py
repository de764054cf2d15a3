"""An event loop on which waiting takes no time, and the clock that goes with it."""

import asyncio
import selectors
from collections.abc import Coroutine
from datetime import datetime, timedelta
from typing import Any, NoReturn, TypeVar

from nodesmith.inputs.objects import DEFAULT_START

R = TypeVar("R")


class Deadlock(RuntimeError):
    """The error when every task is waiting, and no timer is left to wake one."""


class _SkippingSelector(selectors.SelectSelector):
    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise Deadlock("every task is waiting, and no timer is set")
        self.seconds += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop whose time starts at 0 and jumps to the next timer. It has no sockets and no threads."""

    def __init__(self) -> None:
        self._skipper = _SkippingSelector()
        super().__init__(self._skipper)
        # With the default of a nanosecond, rounding stops the clock after about a simulated year.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._skipper.seconds

    def run_in_executor(self, *_: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError("threads cannot run in virtual time")


def run_virtual(main: Coroutine[Any, Any, R]) -> R:
    """Runs a coroutine as `asyncio.run` does, in virtual time. An exception in a callback ends the run."""
    failures: list[BaseException] = []
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop = runner.get_loop()
        task = loop.create_task(main)

        def fail(_: object, context: dict[str, Any]) -> None:
            if "handle" in context and "exception" in context:
                failures.append(context["exception"])
                task.cancel()
            else:
                loop.default_exception_handler(context)

        loop.set_exception_handler(fail)
        try:
            return loop.run_until_complete(task)
        finally:
            if failures:
                raise failures[0]


class VirtualClock:
    """A clock that reads `start` when the running loop's time is 0, and before there is a loop."""

    def __init__(self, start: datetime = DEFAULT_START) -> None:
        self.start = start
        self._read_at: tuple[datetime, float] | None = None
        self._reading = start

    def now(self) -> datetime:
        try:
            seconds = asyncio.get_running_loop().time()
        except RuntimeError:
            return self.start
        if self._read_at != (self.start, seconds):  # most readings are at the same instant as the last
            self._read_at, self._reading = (self.start, seconds), self.start + timedelta(seconds=seconds)
        return self._reading
