"""Kubernetes events, written in the background so that they never hold up a decision."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from random import Random
from typing import TypeVar

from structlog.typing import FilteringBoundLogger

from nodesmith.api.core.duration import format_time
from nodesmith.api.kinds import EVENT, Kind, T
from nodesmith.api.meta import Json
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import ApiError, KubeApi, NotFound, Refused

COMPONENT = "karpenter"  # dashboards and alerts filter on it
REPEAT_AFTER = timedelta(minutes=2)
SIMULTANEOUS_WITHIN = timedelta(seconds=1)  # things said together do not supersede one another
MAX_QUEUED = 2000
REMEMBERED = 20_000
FORGOTTEN_AFTER = timedelta(hours=1)  # the server keeps an event no longer
SECONDS_BETWEEN_WRITES = 0.02
LONGEST_MESSAGE = 1024
RETRIES = 10  # after 1 s, 2 s, 4 s and so on

Key = TypeVar("Key")


@dataclass
class _Series:
    """One thing said about one object, perhaps many times."""

    body: Json
    said_at: datetime
    queued_at: datetime | None = None
    count: int = 0
    failures: int = 0
    held_back: bool = False


class EventWriter:
    """Writes Kubernetes events, with repeats held back and a limit on the rate."""

    def __init__(self, api: KubeApi, clock: Clock, random: Random, log: FilteringBoundLogger) -> None:
        self._api, self._clock, self._random, self._log = api, clock, random, log
        self._series: OrderedDict[tuple[str, str, str], _Series] = OrderedDict()
        self._latest: OrderedDict[str, _Series] = OrderedDict()  # by object
        # Warnings go first: a flood of routine events must not crowd out the one that explains a fault.
        self._pending: asyncio.PriorityQueue[tuple[bool, int, _Series]] = asyncio.PriorityQueue()
        self._queued = 0

    def normal(self, kind: Kind[T], obj: T, reason: str, message: str) -> bool:
        """Queues a Normal event, and returns whether it is new rather than a repeat that was held back."""
        return self._say(kind, obj, "Normal", reason, message)

    def warning(self, kind: Kind[T], obj: T, reason: str, message: str) -> bool:
        return self._say(kind, obj, "Warning", reason, message)

    async def run(self) -> None:
        while True:
            _, _, series = await self._pending.get()
            try:
                await self._write(series)
            except ApiError as error:
                self._log.debug("could not write an event", reason=series.body["reason"], error=str(error))
                self._retry(series, error)
            else:
                series.failures = 0
            await asyncio.sleep(SECONDS_BETWEEN_WRITES)

    def _retry(self, series: _Series, error: ApiError) -> None:
        """Queues an event again. Many are written only at a change, so a lost one would leave an old reason."""
        if series.failures < RETRIES and (error.status == 429 or not isinstance(error, Refused)):
            asyncio.get_running_loop().call_later(2**series.failures, self._enqueue, series)
            series.failures += 1

    def _say(self, kind: Kind[T], obj: T, type_: str, reason: str, message: str) -> bool:
        now, uid = self._clock.now(), obj.metadata.uid
        series = self._series.get((uid, reason, message))
        if series and series.queued_at and now - series.queued_at < REPEAT_AFTER:
            if self._latest.get(uid, series).said_at - series.said_at >= SIMULTANEOUS_WITHIN:
                self._note(uid, series)
                self._hold_back(series, series.queued_at + REPEAT_AFTER - now)
            return False
        if self._pending.qsize() >= MAX_QUEUED * (1 if type_ == "Normal" else 2):
            return False
        series = series or _Series(self._body(kind, obj, type_, reason, message), now)
        self._note(uid, series)
        _keep_recent(self._series, (uid, reason, message), series)
        self._release(series)
        return True

    def _note(self, uid: str, series: _Series) -> None:
        series.said_at = self._clock.now()
        _keep_recent(self._latest, uid, series)

    def _hold_back(self, series: _Series, wait: timedelta) -> None:
        """Delays the event of a return to an earlier state. Dropping it would leave the one between as latest."""
        if not series.held_back:
            series.held_back = True
            asyncio.get_running_loop().call_later(wait.total_seconds(), self._release, series)

    def _release(self, series: _Series) -> None:
        series.queued_at, series.held_back = self._clock.now(), False
        series.count += 1
        self._enqueue(series)

    def _enqueue(self, series: _Series) -> None:
        self._queued += 1
        self._pending.put_nowait((series.body["type"] == "Normal", self._queued, series))

    def _body(self, kind: Kind[T], obj: T, type_: str, reason: str, message: str) -> Json:
        meta = obj.metadata
        name = f"{meta.name[:200].rstrip('.-')}.{self._random.getrandbits(64):016x}"
        identity = {"name": meta.name, "namespace": meta.namespace, "uid": meta.uid}
        return {
            "metadata": {"name": name, "namespace": meta.namespace or "default"},
            "involvedObject": {"apiVersion": kind.api_version, "kind": kind.name, **identity},
            "type": type_,
            "reason": reason,
            "message": message[:LONGEST_MESSAGE],
            "source": {"component": COMPONENT},
            "reportingComponent": COMPONENT,
            "firstTimestamp": format_time(self._clock.now()),
        }

    async def _write(self, series: _Series) -> None:
        latest = {"count": series.count, "lastTimestamp": format_time(series.said_at)}
        if series.count > 1:
            with suppress(NotFound):  # the server keeps events for an hour
                await self._api.patch(EVENT, "{namespace}/{name}".format_map(series.body["metadata"]), latest)
                return
        await self._api.create(EVENT, series.body | latest)


def _keep_recent(table: OrderedDict[Key, _Series], key: Key, series: _Series) -> None:
    table[key] = series
    table.move_to_end(key)
    while len(table) > REMEMBERED or series.said_at - next(iter(table.values())).said_at > FORGOTTEN_AFTER:
        table.popitem(last=False)
