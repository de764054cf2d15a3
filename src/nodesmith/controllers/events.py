"""Kubernetes events, written in the background so that they never hold up a decision."""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta
from random import Random

from structlog.typing import FilteringBoundLogger

from nodesmith.api.duration import format_time
from nodesmith.api.kinds import EVENT, Kind, T
from nodesmith.api.meta import Json
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import ApiError, KubeApi, NotFound

COMPONENT = "karpenter"  # dashboards and alerts filter on it
REPEAT_AFTER = timedelta(minutes=2)
BACKLOG = 2000
REMEMBERED = 20_000
SECONDS_BETWEEN_WRITES = 0.02
LONGEST_MESSAGE = 1024


@dataclass
class _Series:
    """One thing said about one object, perhaps many times."""

    body: Json
    said_at: datetime
    count: int = 0


class Events:
    def __init__(self, api: KubeApi, clock: Clock, random: Random, log: FilteringBoundLogger) -> None:
        self._api, self._clock, self._random, self._log = api, clock, random, log
        self._series: dict[tuple[str, str, str], _Series] = {}
        # Warnings go first: a flood of routine events must not crowd out the one that explains a fault.
        self._backlog: asyncio.PriorityQueue[tuple[bool, int, _Series]] = asyncio.PriorityQueue()
        self._queued = 0

    def normal(self, kind: Kind[T], obj: T, reason: str, message: str) -> None:
        self._say(kind, obj, "Normal", reason, message)

    def warning(self, kind: Kind[T], obj: T, reason: str, message: str) -> bool:
        """Returns whether it is news, rather than a repeat that was held back."""
        return self._say(kind, obj, "Warning", reason, message)

    async def run(self) -> None:
        while True:
            _, _, series = await self._backlog.get()
            try:
                await self._write(series)
            except ApiError as error:
                self._log.debug("could not write an event", reason=series.body["reason"], error=str(error))
            await asyncio.sleep(SECONDS_BETWEEN_WRITES)

    def _say(self, kind: Kind[T], obj: T, type_: str, reason: str, message: str) -> bool:
        now, identity, routine = self._clock.now(), (obj.metadata.uid, reason, message), type_ == "Normal"
        series = self._series.get(identity)
        if (series and now - series.said_at < REPEAT_AFTER) or self._backlog.qsize() >= BACKLOG * (1 if routine else 2):
            return False
        series = self._series.pop(identity, None) or _Series(self._body(kind, obj, type_, reason, message), now)
        series.said_at = now
        self._series[identity] = series
        if len(self._series) > REMEMBERED:
            del self._series[next(iter(self._series))]
        self._queued += 1
        self._backlog.put_nowait((routine, self._queued, series))
        return True

    def _body(self, kind: Kind[T], obj: T, type_: str, reason: str, message: str) -> Json:
        meta = obj.metadata
        return {
            "metadata": {
                "name": f"{meta.name[:200].rstrip('.-')}.{self._random.getrandbits(64):016x}",
                "namespace": meta.namespace or "default",
            },
            "involvedObject": {
                "apiVersion": kind.api_version,
                "kind": kind.name,
                "name": meta.name,
                "namespace": meta.namespace,
                "uid": meta.uid,
            },
            "type": type_,
            "reason": reason,
            "message": message[:LONGEST_MESSAGE],
            "source": {"component": COMPONENT},
            "reportingComponent": COMPONENT,
            "firstTimestamp": format_time(self._clock.now()),
        }

    async def _write(self, series: _Series) -> None:
        series.count += 1
        latest = {"count": series.count, "lastTimestamp": format_time(series.said_at)}
        if series.count > 1:
            try:
                await self._api.patch(EVENT, "{namespace}/{name}".format_map(series.body["metadata"]), latest)
            except NotFound:
                pass  # the server keeps events for an hour
            else:
                return
        await self._api.create(EVENT, series.body | latest)
