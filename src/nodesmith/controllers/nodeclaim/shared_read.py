"""One costly read that serves all who need a fresh answer at about the same time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Answer = TypeVar("Answer")

SECONDS_BETWEEN_READS = 1.0


class SharedRead(Generic[Answer]):
    def __init__(self, read: Callable[[], Awaitable[Answer]]) -> None:
        self._read = read
        self._turn = asyncio.Lock()
        self._rested_at = 0.0
        self._last: tuple[float, asyncio.Future[Answer]] | None = None

    async def get(self, max_age_seconds: float = 0.0) -> Answer:
        """The outcome, answer or error, of a read that began no longer ago than this."""
        loop = asyncio.get_running_loop()
        oldest = loop.time() - max_age_seconds
        async with self._turn:
            if self._last is None or self._last[0] < oldest:
                await asyncio.sleep(max(0.0, self._rested_at - loop.time()))
                self._last = loop.time(), asyncio.ensure_future(self._read())
            try:
                return await self._last[1]
            finally:
                self._rested_at = max(self._rested_at, self._last[0] + SECONDS_BETWEEN_READS)
