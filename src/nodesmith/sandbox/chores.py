"""The work loop of the stand-ins."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Generic

from structlog.typing import FilteringBoundLogger

from nodesmith.api.kinds import Kind, T
from nodesmith.kube.port import ApiError, Conflict, NotFound
from nodesmith.kube.store import Store

AT_ONCE = 16
RETRY_SECONDS = 1.0


class Chores(Generic[T]):
    """Calls `tend` with the latest state of each object of a kind when it changes, and again after a failure."""

    def __init__(
        self, store: Store, kind: Kind[T], tend: Callable[[T], Awaitable[None]], log: FilteringBoundLogger
    ) -> None:
        self._store, self._kind, self._tend, self._log = store, kind, tend, log
        self._due: dict[str, None] = {}
        self._any_due = asyncio.Event()
        store.subscribe(kind, lambda _, new: None if new is None else self.add(new.key))

    def add(self, key: str) -> None:
        self._due[key] = None
        self._any_due.set()

    def add_after(self, key: str, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self.add, key)

    async def run(self) -> None:
        while True:
            await self._any_due.wait()
            await asyncio.gather(*map(self._attempt, islice(self._due, AT_ONCE)))
            if not self._due:
                self._any_due.clear()

    async def _attempt(self, key: str) -> None:
        del self._due[key]
        try:
            if obj := self._store.get(self._kind, key):
                await self._tend(obj)
        except ApiError as error:
            if not isinstance(error, Conflict | NotFound):
                self._log.warning("a stand-in's write failed", kind=self._kind.name, name=key, error=str(error))
            self.add_after(key, RETRY_SECONDS)
