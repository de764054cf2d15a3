"""Wrappers of the API's writes: one keeps the store as current as they are, and one refuses them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import POD, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.kube.port import AlreadyExists, ApiError, Conflict, KubeApi, Listing, NotFound, Refused, WatchEvent
from nodesmith.kube.store import Store

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 5.0
_Read = Callable[[], Awaitable[object]]
_Reply = TypeVar("_Reply")


class _Wrapper:
    _api: KubeApi

    async def list(self, kind: Kind[T]) -> Listing[T]:
        return await self._api.list(kind)

    def watch(self, kind: Kind[T], since: str) -> AsyncIterator[WatchEvent[T]]:
        return self._api.watch(kind, since)


class WriteThroughApi(_Wrapper):
    """A wrapper of the API whose callers always find their own writes in the store, however far the watches lag.

    If a reply has no object, the call lasts until that has been read back, so its caller cannot act again on the old
    state. The wait lasts only while the API server is out of reach, when nothing else could be done either.
    """

    def __init__(self, api: KubeApi, store: Store) -> None:
        self._api, self._store = api, store

    async def pods_on(self, node_name: str) -> Sequence[Pod]:
        pods = await self._api.pods_on(node_name)
        for pod in pods:
            self._store.remember(POD, pod)
        return pods

    async def get(self, kind: Kind[T], key: str) -> T:
        obj = await self._api.get(kind, key)
        self._store.remember(kind, obj)
        return obj

    async def create(self, kind: Kind[T], body: Json) -> T:
        meta = body.get("metadata", {})
        if name := meta.get("name"):
            key = f"{meta.get('namespace', 'default')}/{name}" if kind.namespaced else name
            return await self._write(kind, self._api.create(kind, body), partial(self.get, kind, key))
        return await self._write(kind, self._api.create(kind, body), partial(self._read_all, kind))

    async def patch(self, kind: Kind[T], key: str, patch: Json, *, status: bool = False) -> T:
        return await self._write(kind, self._api.patch(kind, key, patch, status=status), partial(self.get, kind, key))

    async def delete(self, kind: Kind[Object], key: str, *, uid: str = "", grace_seconds: int | None = None) -> None:
        await self._remove(kind, key, self._api.delete(kind, key, uid=uid, grace_seconds=grace_seconds))

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        request = self._api.evict(pod, dry_run=dry_run)
        await (request if dry_run else self._remove(POD, pod.key, request))

    async def _write(self, kind: Kind[T], request: Awaitable[T], read: _Read) -> T:
        if kind not in self._store.kinds:
            return await request
        obj = await _read_on_failure(request, read, AlreadyExists, Conflict)
        self._store.remember(kind, obj)
        return obj

    async def _remove(self, kind: Kind[Object], key: str, request: Awaitable[None]) -> None:
        if kind not in self._store.kinds:
            return await request
        read = partial(self._read_removed, kind, key)
        await _read_on_failure(request, read, NotFound, Conflict)
        known = self._store.get(kind, key)

        def shown() -> bool:
            now = self._store.get(kind, key)
            return known is None or now is None or now.deleting or now.metadata.uid != known.metadata.uid

        return await _retry_read(read, until=shown)

    async def _read_removed(self, kind: Kind[Object], key: str) -> None:
        known = self._store.get(kind, key)  # taken first: a namesake that arrives during the read is not gone
        try:
            await self.get(kind, key)
        except NotFound:
            if known is not None:
                self._store.forget(kind, known)

    async def _read_all(self, kind: Kind[T]) -> None:
        for obj in (await self._api.list(kind)).items:
            self._store.remember(kind, obj)


async def _read_on_failure(request: Awaitable[_Reply], read: _Read, *signs_of_lag: type[Refused]) -> _Reply:
    try:
        return await request
    except signs_of_lag:
        with suppress(ApiError):  # the store is behind, and the caller's next try would meet the same refusal
            await read()
        raise
    except ApiError as error:
        if not isinstance(error, Refused):
            await _retry_read(read)
        raise


async def _retry_read(read: _Read, until: Callable[[], bool] | None = None) -> None:
    """Repeats a read until it works, or else until the condition holds. With no condition, a final answer ends it."""
    delay = FIRST_RETRY_SECONDS
    while True:
        try:
            await read()
            return
        except ApiError as error:
            if until() if until else _is_final(error):
                return
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_RETRY_SECONDS)


def _is_final(error: ApiError) -> bool:
    """Whether asking again would bring the same answer. Status 200 is an object that arrived but is unreadable."""
    return error.status == 200 or (isinstance(error, Refused) and error.status != 429)


class WriteGuard(_Wrapper):
    """A wrapper of the API that refuses each write for which `write_blocker` gives a reason, such as a dry run."""

    def __init__(self, api: KubeApi, write_blocker: Callable[[], str]) -> None:
        self._api, self._write_blocker = api, write_blocker

    async def pods_on(self, node_name: str) -> Sequence[Pod]:
        return await self._api.pods_on(node_name)

    async def get(self, kind: Kind[T], key: str) -> T:
        return await self._api.get(kind, key)

    async def create(self, kind: Kind[T], body: Json) -> T:
        return await self._writer().create(kind, body)

    async def patch(self, kind: Kind[T], key: str, patch: Json, *, status: bool = False) -> T:
        return await self._writer().patch(kind, key, patch, status=status)

    async def delete(self, kind: Kind[Object], key: str, *, uid: str = "", grace_seconds: int | None = None) -> None:
        await self._writer().delete(kind, key, uid=uid, grace_seconds=grace_seconds)

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        await self._writer().evict(pod, dry_run=dry_run)

    def _writer(self) -> KubeApi:
        if write_blocker := self._write_blocker():
            raise Refused(f"nothing is written: {write_blocker}")
        return self._api
