"""An API that refuses writes in a dry run, or without the Lease."""

from collections.abc import AsyncIterator, Callable, Sequence

from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.kube.port import KubeApi, Listing, Refused, WatchEvent


class WriteGuard:
    """A wrapper of the API that refuses each write for which `write_blocker` gives a reason."""

    def __init__(self, api: KubeApi, write_blocker: Callable[[], str]) -> None:
        self._api, self._write_blocker = api, write_blocker

    async def list(self, kind: Kind[T]) -> Listing[T]:
        return await self._api.list(kind)

    async def pods_on(self, node_name: str) -> Sequence[Pod]:
        return await self._api.pods_on(node_name)

    def watch(self, kind: Kind[T], since: str) -> AsyncIterator[WatchEvent[T]]:
        return self._api.watch(kind, since)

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
