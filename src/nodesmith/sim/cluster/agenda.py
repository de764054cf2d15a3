"""When the parts of the simulated cluster act. They note what changed, and write a moment later."""

import asyncio
from collections.abc import Callable
from typing import Any

from nodesmith.kube.port import Refused

REACTION_SECONDS = 0.02
LAST_RETRY_SECONDS = 1000.0


class Agenda:
    """Timers that count from the start of `run`, and end with it."""

    def __init__(self) -> None:
        self.refusals: dict[str, str] = {}
        """What the cluster's own controllers cannot do at present, such as create a ReplicaSet's pods."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._held: list[tuple[float, Callable[..., object], tuple[Any, ...]]] = []

    def after(self, seconds: float, action: Callable[..., object], *args: Any) -> None:
        if self._loop is None:
            self._held.append((seconds, action, args))
        else:
            self._loop.call_later(max(seconds, 0.0), self._act, action, args)

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        held, self._held = self._held, []
        for seconds, action, args in held:
            self.after(seconds, action, *args)
        try:
            await self._loop.create_future()
        finally:
            self._loop = None

    def _act(self, action: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self._loop is not None:
            action(*args)


class Chores:
    """Keys to reconcile. Those added within one reaction time are done together, each once."""

    def __init__(self, agenda: Agenda, name: str, reconcile: Callable[[str], None]) -> None:
        self._agenda, self._name, self._reconcile = agenda, name, reconcile
        self.last_retry_seconds = LAST_RETRY_SECONDS
        self._due: dict[str, None] = {}
        self._retry_seconds: dict[str, float] = {}
        self._retrying: set[str] = set()

    def add(self, key: str) -> None:
        if not self._due:
            self._agenda.after(REACTION_SECONDS, self._work)
        self._due[key] = None

    def add_after(self, seconds: float, key: str) -> None:
        self._agenda.after(seconds, self.add, key)

    def _work(self) -> None:
        due, self._due = self._due, {}
        for key in due:
            try:
                self._reconcile(key)
            except Refused as error:
                self._back_off(key, error)
            else:
                if self._retry_seconds.pop(key, None):
                    del self._agenda.refusals[f"{self._name}/{key}"]

    def _back_off(self, key: str, error: Refused) -> None:
        self._agenda.refusals[f"{self._name}/{key}"] = str(error)
        seconds = self._retry_seconds[key] = min(2 * self._retry_seconds.get(key, 0.5), self.last_retry_seconds)
        if key not in self._retrying:
            self._retrying.add(key)
            self._agenda.after(seconds, self._retry, key)

    def _retry(self, key: str) -> None:
        self._retrying.remove(key)
        self.add(key)
