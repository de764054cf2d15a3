"""An API whose callers always find their own writes in the store, however far the watches lag."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import POD, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.kube.port import AlreadyExists, ApiError, Conflict, KubeApi, Listing, NotFound, Refused, WatchEvent
from nodesmith.kube.store import Store

FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 5.0


class WriteThroughApi:
    """A wrapper of the API that puts replies into the store, and reads the object back if a reply has none.

    The call does not end until that read is answered, so its caller cannot act again on the old state. The wait
    lasts only while the API server is out of reach, when nothing else could be done either.
    """

    def __init__(self, api: KubeApi, store: Store) -> None:
        self._api, self._store = api, store

    async def list(self, kind: Kind[T]) -> Listing[T]:
        return await self._api.list(kind)

    async def pods_on(self, node_name: str) -> Sequence[Pod]:
        pods = await self._api.pods_on(node_name)
        for pod in pods:
            self._store.remember(POD, pod)
        return pods

    def watch(self, kind: Kind[T], since: str) -> AsyncIterator[WatchEvent[T]]:
        return self._api.watch(kind, since)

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

    async def _write(self, kind: Kind[T], request: Awaitable[T], read: Callable[[], Awaitable[object]]) -> T:
        if kind not in self._store.kinds:
            return await request
        try:
            obj = await request
        except (AlreadyExists, Conflict):
            with suppress(ApiError):  # the store is behind, and the caller's next try would meet the same refusal
                await read()
            raise
        except ApiError as error:
            if not isinstance(error, Refused):
                await _retry_read(read)
            raise
        self._store.remember(kind, obj)
        return obj

    async def _remove(self, kind: Kind[Object], key: str, request: Awaitable[None]) -> None:
        if kind not in self._store.kinds:
            return await request
        read = partial(self._read_removed, kind, key)
        try:
            await request
        except (NotFound, Conflict):
            with suppress(ApiError):
                await read()
            raise
        except ApiError as error:
            if not isinstance(error, Refused):
                await _retry_read(read)
            raise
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


async def _retry_read(read: Callable[[], Awaitable[object]], until: Callable[[], bool] | None = None) -> None:
    """Repeats a read until it works, or else until the condition holds. With no condition, a final answer ends it."""
    delay = FIRST_RETRY_SECONDS
    while True:
        try:
            await read()
        except ApiError as error:
            if until() if until else _is_final(error):
                return
        else:
            return
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_RETRY_SECONDS)


def _is_final(error: ApiError) -> bool:
    """Whether asking again would bring the same answer. Status 200 is an object that arrived but is unreadable."""
    return error.status == 200 or (isinstance(error, Refused) and error.status != 429)
