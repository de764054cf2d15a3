"""The Kubernetes API over HTTP."""

import asyncio
import builtins
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import aiohttp
import msgspec
import structlog
from structlog.typing import FilteringBoundLogger

from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import POD, Kind, T
from nodesmith.api.meta import Json, Object, ObjectMeta, Record
from nodesmith.kube.credentials import Credentials
from nodesmith.kube.decoding import ObjectDecoder, UnreadableObject, decode_envelope
from nodesmith.kube.kubeconfig import ConnectionConfig
from nodesmith.kube.port import Expired, Listing, NotFound, WatchEvent
from nodesmith.kube.rate_limit import TokenBucket
from nodesmith.kube.transport import ApiRequest, FailureStatus, Observer, Transport

PAGE_SIZE = 500
# The server is asked to end each watch this soon, so a connection that stays silent for longer is dead.
WATCH_SECONDS = 30
WATCH_SILENCE_SECONDS = 45.0
Query = Mapping[str, str]
_PodsByNode = dict[str, list[Pod]]


class _PageMeta(Record, frozen=True):
    resource_version: str
    next_page: str = msgspec.field(default="", name="continue")


class _Page(Record, frozen=True):
    metadata: _PageMeta
    items: list[msgspec.Raw] | None = None


class _Version(Record, frozen=True):
    major: str
    minor: str


class _Event(Record, frozen=True):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


def path_of(kind: Kind[Object], key: str = "", subresource: str = "") -> str:
    """The URL path of an object. `namespace/` gives that namespace's collection, and no key the whole one."""
    namespace, _, name = key.rpartition("/") if kind.namespaced else ("", "", key)
    parts = ("namespaces", namespace) if namespace else ()
    tail = "/".join(quote(part, safe="") for part in (*parts, kind.plural, name, subresource) if part)
    return f"/{'apis' if kind.group else 'api'}/{kind.api_version}/{tail}"


def collection_of(kind: Kind[Object]) -> str:
    return path_of(kind, kind.only.rpartition("/")[0] + "/") if kind.only else path_of(kind)


def selection_of(kind: Kind[Object]) -> dict[str, str]:
    """The field selector for a kind of which one object is read. With it, a role may grant just that name."""
    return {"fieldSelector": f"metadata.name={kind.only.rpartition('/')[2]}"} if kind.only else {}


def _object_path(kind: Kind[Object], key: str, subresource: str = "") -> str:
    if key.rpartition("/")[2] in ("", ".", ".."):  # the path would be the collection's, where DELETE removes everything
        raise NotFound(f"no {kind.name} is named {key!r}", 404)
    return path_of(kind, key, subresource)


class HttpApi:
    """The client of a real API server."""

    def __init__(self, transport: Transport, decoder: ObjectDecoder) -> None:
        self._transport, self._decoder = transport, decoder
        self._batch_turn = asyncio.Lock()
        self._next_batch: tuple[_PodsByNode, asyncio.Task[None]] | None = None

    @property
    def target(self) -> ConnectionConfig:
        return self._transport.credentials.target

    def with_own_limit(self, qps: float, burst: int) -> "HttpApi":
        """The same connection, for requests that must not queue behind the others."""
        return HttpApi(replace(self._transport, bucket=TokenBucket(qps, burst)), self._decoder)

    async def list(self, kind: Kind[T]) -> Listing[T]:
        return await self._list(kind, selection_of(kind))

    async def pods_on(self, node_name: str) -> Sequence[Pod]:
        """A node's pods, from a consistent read that begins after this call.

        Before Kubernetes 1.31, such a list makes etcd scan every pod. So all who ask at about the same time share one
        list of a single pod, for its version. The server's cache, which has an index by node, then answers each as of
        that version or later.
        """
        if self._next_batch is None:
            batch: _PodsByNode = {}
            self._next_batch = batch, asyncio.create_task(self._fill_batch(batch))
        batch, reading = self._next_batch
        pods = batch.setdefault(node_name, [])
        await asyncio.shield(reading)
        return pods

    async def namesakes(self, kind: Kind[T], name: str) -> Sequence[T]:
        """The objects of this name in all namespaces, from the server's cache. A role may grant just that name."""
        query = {"fieldSelector": f"metadata.name={name}", "resourceVersion": "0"}
        return (await self._list(kind, query)).items

    async def watch(self, kind: Kind[T], since: str) -> AsyncGenerator[WatchEvent[T], None]:
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(WATCH_SECONDS)}
        request = ApiRequest("GET", collection_of(kind), query | selection_of(kind) | {"resourceVersion": since})
        async with aclosing(self._transport.stream(request, WATCH_SILENCE_SECONDS)) as lines:
            async for line in lines:
                yield self._event(kind, line) if line else _bookmark(kind, since)

    async def get(self, kind: Kind[T], key: str) -> T:
        return self._decoder.decode(kind, await self._send("GET", _object_path(kind, key)))

    async def create(self, kind: Kind[T], body: Json) -> T:
        scope = f"{body.get('metadata', {}).get('namespace') or 'default'}/" if kind.namespaced else ""
        body = {"apiVersion": kind.api_version, "kind": kind.name} | body
        return self._decoder.decode(kind, await self._send("POST", path_of(kind, scope), body))

    async def patch(self, kind: Kind[T], key: str, patch: Json, *, status: bool = False) -> T:
        path = _object_path(kind, key, "status" if status else "")
        return self._decoder.decode(kind, await self._send("PATCH", path, patch))

    async def update(self, kind: Kind[T], key: str, body: Json) -> T:
        body = {"apiVersion": kind.api_version, "kind": kind.name} | body
        return self._decoder.decode(kind, await self._send("PUT", _object_path(kind, key), body))

    async def delete(self, kind: Kind[Object], key: str, *, uid: str = "", grace_seconds: int | None = None) -> None:
        options: Json = {"propagationPolicy": "Background"}
        if uid:
            options["preconditions"] = {"uid": uid}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        await self._send("DELETE", _object_path(kind, key), options)

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.metadata.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}} | ({"dryRun": ["All"]} if dry_run else {}),
        }
        await self._send("POST", _object_path(POD, pod.key, "eviction"), eviction)

    async def minor_version(self) -> str:
        """The server's version, such as `1.34`, without the `+` that EKS adds."""
        found = decode_envelope(await self._send("GET", "/version"), _Version)
        return f"{found.major}.{found.minor.rstrip('+')}"

    async def request(self, method: str, path: str, body: object = None, query: Query | None = None) -> Json:
        """Any JSON request that the port lacks, with the same retries and errors. `path_of` builds paths."""
        return decode_envelope(await self._send(method, path, body, query), dict)

    async def _send(self, method: str, path: str, body: object = None, query: Query | None = None) -> bytes:
        encoded = None if body is None else msgspec.json.encode(body)
        return await self._transport.send(ApiRequest(method, path, query or {}, encoded))

    async def _list(self, kind: Kind[T], selection: Query) -> Listing[T]:
        with suppress(Expired):  # etcd was compacted between two pages, which won't happen again for minutes
            return await self._read_pages(kind, selection)
        return await self._read_pages(kind, selection)

    async def _read_pages(self, kind: Kind[T], selection: Query) -> Listing[T]:
        items: builtins.list[T] = []
        query = {**selection, "limit": str(PAGE_SIZE)}
        while True:
            page, next_page = await self._read_page(kind, query)
            items += page.items
            if not next_page:
                return Listing(items, page.version)
            query["continue"] = next_page

    async def _read_page(self, kind: Kind[T], query: Query) -> tuple[Listing[T], str]:
        page, items = decode_envelope(await self._send("GET", collection_of(kind), query=query), _Page), []
        for item in page.items or ():
            with suppress(UnreadableObject):
                items.append(self._decoder.decode(kind, item))
        return Listing(items, page.metadata.resource_version), page.metadata.next_page

    async def _fill_batch(self, batch: _PodsByNode) -> None:
        async with self._batch_turn:
            self._next_batch = None
            for listing in await self._read_bound_pods(*batch):
                for pod in listing.items:
                    if pod.spec.node_name in batch:
                        batch[pod.spec.node_name].append(pod)

    async def _read_bound_pods(self, first: str, *others: str) -> Sequence[Listing[Pod]]:
        async def first_page(query: Query) -> Listing[Pod]:
            return (await self._read_page(POD, query))[0]

        version = (await first_page({"limit": "1"})).version
        cached = {"resourceVersion": version, "resourceVersionMatch": "NotOlderThan"}  # a limit would send it to etcd
        with suppress(Expired):
            listing = await first_page(cached | _on_node(first))  # alone, since the server may hold it for 3 s
            return [listing, *await asyncio.gather(*(first_page(cached | _on_node(name)) for name in others))]
        # While no pod changes, an older server's cache does not reach the version. One scan then serves all.
        return [await self._list(POD, {} if others else _on_node(first))]

    def _event(self, kind: Kind[T], line: bytes) -> WatchEvent[T]:
        event = decode_envelope(line, _Event)
        if event.type == "ERROR":
            raise decode_envelope(event.object, FailureStatus).as_error()
        if event.type == "BOOKMARK":  # its other fields are zero values, often null
            return _bookmark(kind, decode_envelope(event.object, _Page).metadata.resource_version)
        try:
            return WatchEvent(event.type, self._decoder.decode(kind, event.object))
        except UnreadableObject as error:
            # It leaves the store, as it would at the next list: an outdated rule is no safer than none.
            return WatchEvent("DELETED", kind.type(error.remains.metadata))


def _on_node(node_name: str) -> dict[str, str]:
    return {"fieldSelector": f"spec.nodeName={node_name}"}


def _bookmark(kind: Kind[T], resource_version: str) -> WatchEvent[T]:
    return WatchEvent("BOOKMARK", kind.type(ObjectMeta(resource_version=resource_version)))


@asynccontextmanager
async def connect(
    kubeconfig: Path | None,
    context: str | None = None,
    qps: float = 200,
    burst: int = 300,
    *,
    log: FilteringBoundLogger | None = None,
    observer: Observer | None = None,
) -> AsyncIterator[HttpApi]:
    """Reads the credentials, and raises KubeconfigError if they are unusable. It sends nothing yet."""
    credentials = Credentials(kubeconfig, context)
    await credentials.load()
    headers = {"User-Agent": f"nodesmith/{version('nodesmith')}", "Accept": "application/json"}
    connector = aiohttp.TCPConnector(limit=0)  # each watch holds a connection, and the transport bounds the rest
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        try:
            transport = Transport(session, credentials, TokenBucket(qps, burst), observer)
            yield HttpApi(transport, ObjectDecoder(log or structlog.get_logger()))
        finally:
            await credentials.close()
