"""Gathers triggers that arrive close together, so that their pods are planned as one."""

import asyncio
from contextlib import suppress
from datetime import timedelta


async def wait_for(event: asyncio.Event, seconds: float | None) -> bool:
    """Waits until the event is set or the time is up. Clears the event, and returns whether it was set."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


class BatchWindow:
    """A window that a trigger opens, and that closes once it has been idle, or open, for long enough."""

    def __init__(self, idle: timedelta, longest: timedelta) -> None:
        self._idle, self._longest = idle.total_seconds(), longest.total_seconds()
        self._opened = asyncio.Event()
        self._last_trigger = 0.0

    def trigger(self) -> None:
        self._opened.set()
        self.prolong()

    def trigger_within(self, seconds: float) -> None:
        """Opens a batch that closes soon, for a trigger that no others will follow. An open one is not cut short."""
        self._opened.set()
        self._last_trigger = max(self._last_trigger, asyncio.get_running_loop().time() - max(self._idle - seconds, 0))

    def prolong(self) -> None:
        """Keeps an open batch open, and opens none."""
        self._last_trigger = asyncio.get_running_loop().time()

    async def closed(self, patience: float | None) -> bool:
        """Waits for a batch to open and close. Returns False if none opens within `patience` seconds."""
        opened = await wait_for(self._opened, patience)
        loop = asyncio.get_running_loop()
        latest = loop.time() + self._longest
        while (pause := min(self._last_trigger + self._idle, latest) - loop.time()) > 1e-3:
            await asyncio.sleep(pause)
        opened |= self._opened.is_set()
        self._opened.clear()
        return opened
