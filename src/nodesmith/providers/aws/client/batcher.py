"""Gathers requests about single instances into one call, since EC2 throttles by the call."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from nodesmith.providers.host import Instruments
from nodesmith.providers.port import ProviderError

Answer = TypeVar("Answer")

QUIET_SECONDS, MOST_WAITS = 0.1, 10
"""A batch is sent once a wait has brought no more requests."""
MAX_BATCH_SIZE = 200  # the values that one of EC2's filters may have


@dataclass
class _Batch(Generic[Answer]):
    outcome: asyncio.Future[Mapping[str, Answer] | ProviderError]
    keys: list[str] = field(default_factory=list)


class RequestBatcher(Generic[Answer]):
    """Turns concurrent requests for single keys into one call to EC2."""

    def __init__(
        self, name: str, send: Callable[[Sequence[str]], Awaitable[Mapping[str, Answer]]], metrics: Instruments
    ) -> None:
        self._send = send
        self._open: _Batch[Answer] | None = None
        self._sizes = metrics.histogram(
            "karpenter_cloudprovider_batcher_batch_size", "Requests in a batch.", ["batcher"], (1, 2, 5, 10, 50, 200)
        ).labels(name)
        self._waits = metrics.histogram(
            "karpenter_cloudprovider_batcher_batch_time_seconds", "How long a batch gathered.", ["batcher"]
        ).labels(name)

    async def ask(self, key: str) -> Answer | None:
        """The answer for one key. The first to ask makes the call, so no task outlives those who wait for it."""
        joining = self._open is not None and len(self._open.keys) < MAX_BATCH_SIZE
        batch = self._open if self._open and joining else _Batch[Answer](asyncio.get_running_loop().create_future())
        batch.keys.append(key)
        if not joining:
            await self._lead(batch)
        outcome = await asyncio.shield(batch.outcome)
        if isinstance(outcome, ProviderError):
            raise outcome
        return outcome.get(key)

    async def _lead(self, batch: _Batch[Answer]) -> None:
        outcome: Mapping[str, Answer] | ProviderError = ProviderError("the call was abandoned")
        try:
            await self._gather(batch)
            outcome = await self._send(sorted(set(batch.keys)))
        except ProviderError as error:
            outcome = error
        finally:
            batch.outcome.set_result(outcome)

    async def _gather(self, batch: _Batch[Answer]) -> None:
        self._open = batch
        try:
            with self._waits.time():
                for _ in range(MOST_WAITS):
                    before = len(batch.keys)
                    await asyncio.sleep(QUIET_SECONDS)
                    if len(batch.keys) in (before, MAX_BATCH_SIZE):
                        break
        finally:
            if self._open is batch:
                self._open = None
        self._sizes.observe(len(batch.keys))
