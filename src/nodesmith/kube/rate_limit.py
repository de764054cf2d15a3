"""A token bucket."""

import asyncio
import math


class TokenBucket:
    """Lets `burst` callers through at once and `rate` a second after that, in the order they came."""

    def __init__(self, rate: float, burst: int) -> None:
        self._interval, self._burst = 1 / rate, burst
        self._empty_at = -math.inf

    async def take(self) -> None:
        now = asyncio.get_running_loop().time()
        self._empty_at = max(self._empty_at, now - self._burst * self._interval) + self._interval
        if self._empty_at > now:
            await asyncio.sleep(self._empty_at - now)
