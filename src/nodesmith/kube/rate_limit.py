"""The limit on the rate of requests to the API server."""

import asyncio
import math


class TokenBucket:
    """A rate limiter that lets `burst` callers through at once and then `rate` a second, in their order."""

    def __init__(self, rate: float, burst: int) -> None:
        self._interval, self._burst = 1 / rate, burst
        self._empty_at = -math.inf

    async def take(self) -> None:
        now = asyncio.get_running_loop().time()
        self._empty_at = max(self._empty_at, now - self._burst * self._interval) + self._interval
        if self._empty_at > now:
            await asyncio.sleep(self._empty_at - now)
