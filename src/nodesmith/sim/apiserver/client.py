"""A client of the in-memory API server, with latency, lagging watches and a place to inject faults."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar, cast

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.unstructured import over_the_wire, without_nulls
from nodesmith.kube.port import Listing, Refused, WatchEvent
from nodesmith.sim.apiserver.eviction import evict
from nodesmith.sim.apiserver.server import ApiServer, WatchEntry, bookmark, view_of
from nodesmith.sim.observer import CONTROLLER

R = TypeVar("R")
Verb = Literal["list", "watch", "get", "create", "update", "patch", "delete", "evict"]


@dataclass(frozen=True, slots=True)
class SimRequest:
    """One call to the in-memory API server, as a `SimNetwork` sees it."""

    verb: Verb
    kind: Kind[Object]
    key: str = ""  # for a list of one node's pods, the node's name
    body: Json | None = None
    dry_run: bool = False

    @property
    def writes(self) -> bool:
        return self.verb not in ("list", "watch", "get") and not self.dry_run


@dataclass
class SimNetwork:
    """What lies between one client and the server. Subclass it to inject faults."""

    latency: float = 0.005
    watch_lag: float = 0.02

    async def send(self, request: SimRequest, perform: Callable[[], R]) -> R:
        """Carries a request. Raising before `perform` loses the request, and raising after it loses the reply."""
        await asyncio.sleep(self.latency)
        return perform()

    def lag(self, kind: Kind[Object]) -> float:
        """Seconds until a change made now reaches a watch. Events never overtake one another."""
        return self.watch_lag


class _Stream:
    def __init__(self, kind: Kind[Object], network: SimNetwork) -> None:
        self.kind, self._network = kind, network
        self._loop = asyncio.get_running_loop()
        self._entries: deque[tuple[float, WatchEntry]] = deque()
        self._woken = asyncio.Event()
        self._ended = False
        self._error: Exception | None = None

    def push(self, entry: WatchEntry) -> None:
        self._entries.append((self._loop.time() + self._network.lag(self.kind), entry))
        self._woken.set()

    def end(self, error: Exception | None) -> None:
        self._ended, self._error = True, error
        self._woken.set()

    async def next(self) -> WatchEntry | None:
        while not self._entries and not self._ended:
            self._woken.clear()
            await self._woken.wait()
        if not self._ended and (wait := self._entries[0][0] - self._loop.time()) > 1e-6:
            await asyncio.sleep(wait)
        if self._error:
            raise self._error
        return None if self._ended else self._entries.popleft()[1]


def _replacing(old: Json, new: Json) -> Json:
    """The merge patch that leaves nothing of the old."""
    both = (name for name, part in new.items() if isinstance(part, dict) and isinstance(old.get(name), dict))
    return dict.fromkeys(old) | new | {name: _replacing(old[name], new[name]) for name in both}


def _forbidden(request: SimRequest) -> Refused:
    """Returns RBAC's refusal, in the API server's words."""
    kind, (namespace, _, name) = request.kind, request.key.rpartition("/")
    verb, resource = ("create", "pods/eviction") if request.verb == "evict" else (request.verb, kind.plural)
    subject = ".".join(filter(None, (kind.plural, kind.group))) + (f' "{name}"' if name and verb != "list" else "")
    scope = f'in the namespace "{namespace}"' if namespace else "at the cluster scope"
    lack = f'cannot {verb} resource "{resource}" in API group "{kind.group}" {scope}'
    return Refused(f'{subject} is forbidden: User "system:serviceaccount:kube-system:nodesmith" {lack}', 403)


class SimClient:
    """A `KubeApi` for the in-memory API server. Observers see its writes under the name `author`."""

    def __init__(self, server: ApiServer, author: str = CONTROLLER, network: SimNetwork | None = None) -> None:
        self.network = network or SimNetwork()
        self.withheld: set[tuple[Verb, Kind[Object]]] = set()
        """What its role does not grant. A watch that is open goes on, as a real one does."""
        self._server, self._author = server, author
        self._streams: list[_Stream] = []

    def end_watches(self, kind: Kind[Object] | None = None, error: Exception | None = None) -> None:
        """Ends the open watches of one kind or all, cleanly or with the error. Events on their way are lost."""
        for stream in self._streams:
            if kind in (None, stream.kind):
                stream.end(error)

    async def list(self, kind: Kind[T]) -> Listing[T]:
        def perform() -> Listing[T]:
            items = [self._read(kind, key) for key in sorted(self._server.all(kind))]
            return Listing(items, str(self._server.version))

        return await self._send(SimRequest("list", kind), perform)

    async def pods_on(self, node_name: str) -> Sequence[Pod]:
        request = SimRequest("list", kinds.POD, node_name)
        return await self._send(request, lambda: self._server.pods_on(node_name))

    async def watch(self, kind: Kind[T], since: str) -> AsyncIterator[WatchEvent[T]]:
        table, stream = self._server.table(kind), _Stream(kind, self.network)
        await self._send(SimRequest("watch", kind), lambda: None)
        self._server.watch(kind, stream.push)
        self._streams.append(stream)
        try:
            accepted = bookmark(kind, int(since))
            for missed in table.since(int(since)):
                stream.push(missed)
            yield WatchEvent("BOOKMARK", cast(T, accepted.view))
            while entry := await stream.next():
                same_type = table.kind.type is kind.type
                yield WatchEvent(entry.type, cast(T, entry.view) if same_type else view_of(kind, entry.body))
        finally:
            table.watches.remove(stream.push)
            self._streams.remove(stream)

    async def get(self, kind: Kind[T], key: str) -> T:
        return await self._send(SimRequest("get", kind, key), lambda: self._read(kind, key))

    async def create(self, kind: Kind[T], body: Json) -> T:
        sent = without_nulls(over_the_wire(body))

        def perform() -> T:
            return self._read(kind, self._server.create(kind, sent, self._author).key)

        return await self._send(SimRequest("create", kind, body=sent), perform)

    async def patch(self, kind: Kind[T], key: str, patch: Json, *, status: bool = False) -> T:
        sent = over_the_wire(patch)

        def perform() -> T:
            before = self._server.body(kind, key)
            if kind is kinds.POD and not status:
                self._review_patch(key, before)
            reply = self._server.patch(kind, key, sent, self._author, status=status)
            after = self._server.table(kind).bodies.get(key, before)
            return reply if type(reply) is kind.type else view_of(kind, after)

        return await self._send(SimRequest("patch", kind, key, sent), perform)

    async def update(self, kind: Kind[T], key: str, body: Json) -> T:
        head, sent = {"apiVersion": kind.api_version, "kind": kind.name}, without_nulls(over_the_wire(body))

        def perform() -> T:
            self._server.patch(kind, key, _replacing(self._server.body(kind, key), head | sent), self._author)
            return self._read(kind, key)

        return await self._send(SimRequest("update", kind, key, sent), perform)

    async def delete(self, kind: Kind[Object], key: str, *, uid: str = "", grace_seconds: int | None = None) -> None:
        perform = partial(self._server.delete, kind, key, self._author, uid=uid, grace_seconds=grace_seconds)
        await self._send(SimRequest("delete", kind, key), perform)

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        perform = partial(evict, self._server, pod.key, self._author, uid=pod.metadata.uid, dry_run=dry_run)
        await self._send(SimRequest("evict", kinds.POD, pod.key, dry_run=dry_run), perform)

    async def _send(self, request: SimRequest, perform: Callable[[], R]) -> R:
        def authorized() -> R:
            if (request.verb, request.kind) in self.withheld:
                self._tell_of_denial("")
                raise _forbidden(request)
            return perform()

        return await self.network.send(request, authorized)

    def _review_patch(self, key: str, pod: Json) -> None:
        try:
            self._server.review_pod_patch(pod)
        except Refused:
            self._tell_of_denial(key)
            raise

    def _tell_of_denial(self, pod_key: str) -> None:
        for observer in self._server.observers:
            observer.denied(pod_key)

    def _read(self, kind: Kind[T], key: str) -> T:
        body, table = self._server.body(kind, key), self._server.table(kind)
        return table.views[key] if table.kind.type is kind.type else view_of(kind, body)
