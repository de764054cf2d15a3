"""Consistent reads of the pods on nodes, which spare etcd.

Before Kubernetes 1.31, a consistent list of one node's pods makes etcd scan every pod. So all who ask at about the same
time share one list of a single pod, for its version. The server's cache, which has an index by node, then answers each
as of that version or later.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from nodesmith.api.core.pods import Pod
from nodesmith.kube.port import Expired, Listing

ListPods = Callable[[Mapping[str, str]], Awaitable[Listing[Pod]]]


class BoundPodReader:
    """Lists the pods on single nodes, in batches."""

    def __init__(self, all_pages: ListPods, first_page: ListPods) -> None:
        self._all_pages, self._first_page = all_pages, first_page
        self._turn = asyncio.Lock()
        self._next: tuple[dict[str, list[Pod]], asyncio.Task[None]] | None = None

    async def on(self, node_name: str) -> Sequence[Pod]:
        """A node's pods, from a read that begins after this call."""
        if self._next is None:
            batch: dict[str, list[Pod]] = {}
            self._next = batch, asyncio.create_task(self._fill(batch))
        batch, reading = self._next
        pods = batch.setdefault(node_name, [])
        await asyncio.shield(reading)
        return pods

    async def _fill(self, batch: dict[str, list[Pod]]) -> None:
        async with self._turn:
            self._next = None
            for listing in await self._read(*batch):
                for pod in listing.items:
                    if pod.spec.node_name in batch:
                        batch[pod.spec.node_name].append(pod)

    async def _read(self, first: str, *others: str) -> list[Listing[Pod]]:
        version = (await self._first_page({"limit": "1"})).version
        cached = {"resourceVersion": version, "resourceVersionMatch": "NotOlderThan"}  # a limit would send it to etcd
        with suppress(Expired):
            listing = await self._first_page(cached | _of(first))  # alone, since the server may hold it for 3 s
            return [listing, *await asyncio.gather(*(self._first_page(cached | _of(name)) for name in others))]
        # While no pod changes, an older server's cache does not reach the version. One scan then serves all.
        return [await self._all_pages({} if others else _of(first))]


def _of(node_name: str) -> dict[str, str]:
    return {"fieldSelector": f"spec.nodeName={node_name}"}
