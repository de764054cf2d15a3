"""An API server in memory. Its calls take no time; `nodesmith.sim.apiserver.client` puts a client in front of it."""

import asyncio
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from random import Random
from typing import Any, Generic, Literal, NamedTuple

import msgspec

from nodesmith.api import kinds
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import KNOWN, PRIORITY_CLASS, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.unstructured import merged, with_conditions
from nodesmith.api.unsupported import read_object
from nodesmith.inputs.objects import SYSTEM_PRIORITY_CLASSES
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import AlreadyExists, Conflict, Expired, NotFound, Refused
from nodesmith.kube.store import ObjectIndex
from nodesmith.sim.apiserver import admission
from nodesmith.sim.cluster.garbage_collector import OwnerGarbageCollector
from nodesmith.sim.observer import SYSTEM, ApiChange, SimObserver

EVENTS_KEPT = 2000
BOOKMARK_SECONDS = 60.0
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_SET_BY_SERVER = ("uid", "creationTimestamp", "generation", "deletionTimestamp", "deletionGracePeriodSeconds")


class WatchEntry(NamedTuple):
    """One event in the history that watches replay."""

    version: int
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK"]
    body: Json
    view: Object


def view_of(kind: Kind[T], body: Json) -> T:
    try:
        return read_object(kind.type, body)
    except msgspec.ValidationError as error:
        raise admission.invalid(kind, body, str(error)) from None


class ObjectTable(Generic[T]):
    """The stored objects of one kind."""

    def __init__(self, kind: Kind[T], history: int) -> None:
        self.kind = kind
        self.bodies: dict[str, Json] = {}
        self.views: dict[str, T] = {}
        self.listeners: list[Callable[[T | None, T | None], None]] = []
        self.watches: list[Callable[[WatchEntry], None]] = []
        self._history: deque[WatchEntry] = deque(maxlen=history)
        self._forgotten = 0
        self._parts = [name for name in ("spec", "status") if name in kind.type.__struct_fields__]

    def view(self, key: str, body: Json) -> T:
        """Returns the typed form of an object's next version, sharing the unchanged parts with the current one."""
        old = self.bodies.get(key)
        if old is not None:
            same: dict[str, Any] = {n: getattr(self.views[key], n) for n in self._parts if body.get(n) is old.get(n)}
            body = body | same
        return view_of(self.kind, body)

    def record(self, entry: WatchEntry) -> None:
        if len(self._history) == self._history.maxlen:
            self._forgotten = self._history[0].version
        self._history.append(entry)
        for watch in self.watches:
            watch(entry)

    def since(self, version: int) -> list[WatchEntry]:
        if version < self._forgotten:
            raise Expired(f"too old resource version: {version} ({self._forgotten})", 410)
        return [entry for entry in self._history if entry.version > version]


class ApiServer:
    """The objects of a simulated cluster. It shares their bodies with its callers, who must not edit them."""

    def __init__(
        self, clock: Clock, random: Random, *, more_kinds: Iterable[Kind[Object]] = (), history: int = 5000
    ) -> None:
        """Starts with the system's namespaces. A watch can catch up with `history` changes of each kind."""
        self.clock = clock
        self.version = 0
        self.observers: list[SimObserver] = []
        self.ownership = OwnerGarbageCollector(self)
        self.review_pod: Callable[[Json], Json] = lambda body: body
        """What webhooks make of a new pod. It raises Refused."""
        self.review_pod_patch: Callable[[Json], None] = lambda body: None
        """Is given a pod that a client would patch. It raises Refused."""
        self._random, self._history = random, history
        self._named: dict[tuple[str, str], ObjectTable[Any]] = {}
        self._tables: dict[Kind[Object], ObjectTable[Any]] = {}
        self._bookmark_due = self._watched = False
        for kind in (*KNOWN, *more_kinds):
            self.table(kind)
        self._pods_by_node = ObjectIndex[Pod](lambda pod: pod.spec.node_name)
        self.subscribe(kinds.POD, self._pods_by_node.update)
        for name in ("default", "kube-system", "kube-public", "kube-node-lease"):
            self.create(kinds.NAMESPACE, {"metadata": {"name": name}}, SYSTEM)
        for system in SYSTEM_PRIORITY_CLASSES:
            self.create(PRIORITY_CLASS, {"metadata": {"name": system.name}, "value": system.value}, SYSTEM)

    @property
    def kinds(self) -> list[Kind[Object]]:
        return [table.kind for table in self._named.values()]

    def kind_named(self, api_version: str, name: str) -> Kind[Object] | None:
        table = self._named.get((api_version.rpartition("/")[0], name))
        return table.kind if table else None

    def table(self, kind: Kind[T]) -> ObjectTable[T]:
        """The table of any kind. Its objects are typed as by the first `Kind` that named it."""
        if kind not in self._tables:
            self._tables[kind] = self._named.setdefault((kind.group, kind.name), ObjectTable(kind, self._history))
        return self._tables[kind]

    def timestamp(self) -> str:
        return format_time(self.clock.now())

    def get(self, kind: Kind[T], key: str) -> T | None:
        return self.table(kind).views.get(key)

    def all(self, kind: Kind[T]) -> Mapping[str, T]:
        """A live view of the kind's objects, by key."""
        return self.table(kind).views

    def pods_on(self, node_name: str) -> list[Pod]:
        return sorted(self._pods_by_node[node_name], key=lambda pod: pod.key)

    def body(self, kind: Kind[Object], key: str) -> Json:
        """The whole object. Raises NotFound."""
        if (body := self.table(kind).bodies.get(key)) is None:
            raise NotFound(f'{kind.plural} "{key.rpartition("/")[2]}" not found', 404)
        return body

    def subscribe(self, kind: Kind[T], listener: Callable[[T | None, T | None], None]) -> None:
        """Calls `listener(old, new)` for each object there is, then within every write. It must not write itself."""
        table = self.table(kind)
        table.listeners.append(listener)
        for view in table.views.values():
            listener(None, view)

    def watch(self, kind: Kind[Object], deliver: Callable[[WatchEntry], None]) -> None:
        self._watched = True
        self.table(kind).watches.append(deliver)

    def create(self, kind: Kind[T], body: Json, author: str) -> T:
        table = self.table(kind)
        meta = {name: value for name, value in body.get("metadata", {}).items() if name not in _SET_BY_SERVER}
        key, body = self._identified(table, body, meta)
        view_of(table.kind, body)  # admission relies on the types
        if table.kind is kinds.POD:
            body = self.review_pod(body)
        body = admission.admit(table.kind, body, lambda other: self.table(other).views.values())
        view = self._write(table, key, body, author)
        if table.kind is kinds.EVENT and len(table.bodies) > EVENTS_KEPT:
            self._remove(table, next(iter(table.bodies)), SYSTEM)
        return view

    def restore(self, kind: Kind[T], body: Json, author: str) -> T:
        """Takes in an object from a dump as it was, with its UID, age and status."""
        table = self.table(kind)
        return self._write(table, *self._identified(table, body, dict(body.get("metadata", {}))), author)

    def patch(self, kind: Kind[T], key: str, patch: Json, author: str, *, status: bool = False) -> T:
        table, old = self.table(kind), self.body(kind, key)
        wanted = patch.get("metadata") or {}
        if wanted.get("resourceVersion") not in (None, "", old["metadata"]["resourceVersion"]):
            raise Conflict(f'{kind.plural} "{key}": the object has been modified', 409)
        if status:
            parts = ("status",) if admission.is_custom(kind) else ("status", "metadata")
            patch = {name: patch[name] for name in parts if name in patch}
        else:
            patch = {name: part for name, part in patch.items() if name != "status"}
        new = merged(old, patch)
        if status and admission.is_custom(kind):
            table.view(key, new)  # the check relies on the types
            admission.check_status(table.kind, new)
        if "metadata" in patch:
            for name in ("uid", "name", "namespace"):
                if wanted.get(name) not in (None, "", old["metadata"].get(name)):
                    raise admission.invalid(kind, old, f"metadata.{name}: is immutable")
            kept = (*_SET_BY_SERVER, "resourceVersion", "name", "namespace")
            new["metadata"] = merged(new.get("metadata"), {name: old["metadata"].get(name) for name in kept})
        return self._write(table, key, new, author)

    def set_conditions(self, kind: Kind[T], key: str, conditions: Iterable[Json], author: str, **status: Any) -> T:
        """Sets some conditions and leaves the others. Keywords are further fields of the status."""
        status["conditions"] = with_conditions(self.body(kind, key), conditions, self.timestamp())
        return self.patch(kind, key, {"status": status}, author, status=True)

    def bind(self, key: str, node_name: str, author: str) -> Pod:
        table, old = self.table(kinds.POD), self.body(kinds.POD, key)
        if table.views[key].spec.node_name or table.views[key].deleting:
            raise Conflict(f"pod {key} is already bound, or is being deleted", 409)
        conditions = with_conditions(old, [{"type": "PodScheduled", "status": "True"}], self.timestamp())
        bound = {"spec": {"nodeName": node_name}, "status": {"conditions": conditions, "nominatedNodeName": None}}
        return self._commit(table, key, merged(old, bound), author)

    def delete(
        self, kind: Kind[Object], key: str, author: str, *, uid: str = "", grace_seconds: int | None = None
    ) -> None:
        table, body = self.table(kind), self.body(kind, key)
        view = table.views[key]
        meta = view.metadata
        if uid and uid != meta.uid:
            raise Conflict(f"precondition failed: the UID of {key} is {meta.uid}, not {uid}", 409)
        grace = _grace(view, grace_seconds) if isinstance(view, Pod) else 0
        now, marks = self.clock.now(), {}
        if meta.deletion_timestamp is None:
            if meta.finalizers or isinstance(view, Pod):
                when = format_time(now + timedelta(seconds=grace))
                marks = {"deletionTimestamp": when, "generation": meta.generation + 1 if meta.generation else None}
        elif grace < (before := meta.deletion_grace_period_seconds or 0):
            marks = {"deletionTimestamp": format_time(max(now, meta.deletion_timestamp + timedelta(0, grace - before)))}
        elif before:
            return
        if marks:
            self._commit(table, key, merged(body, {"metadata": marks | {"deletionGracePeriodSeconds": grace}}), author)
        if not grace and not meta.finalizers:
            self._remove(table, key, author)

    def _identified(self, table: ObjectTable[T], body: Json, meta: Json) -> tuple[str, Json]:
        kind = table.kind
        namespace = meta.pop("namespace", "") or "default"
        if kind.namespaced:
            self.body(kinds.NAMESPACE, namespace)
            meta["namespace"] = namespace
        prefix = f"{namespace}/" if kind.namespaced else ""
        while not meta.get("name") and meta.get("generateName"):
            name = meta["generateName"][:58] + "".join(self._random.choices(_NAME_LETTERS, k=5))
            meta["name"] = "" if prefix + name in table.bodies else name
        if not meta.get("name"):
            raise Refused(f"{kind.name} is invalid: metadata.name: a name or generateName is required", 422)
        if (key := f"{prefix}{meta['name']}") in table.bodies:
            raise AlreadyExists(f'{kind.plural} "{meta["name"]}" already exists', 409)
        meta.setdefault("uid", str(uuid.UUID(int=self._random.getrandbits(128), version=4)))
        meta.setdefault("creationTimestamp", self.timestamp())
        if admission.has_generation(kind):
            meta.setdefault("generation", 1)
        return key, body | {"apiVersion": kind.api_version, "kind": kind.name, "metadata": meta}

    def _write(self, table: ObjectTable[T], key: str, new: Json, author: str) -> T:
        old = table.bodies.get(key)
        if old is None or any(new.get(part) is not old.get(part) for part in ("metadata", "spec")):
            view = table.view(key, new)  # defaults and checks rely on the types
            new = admission.with_defaults(table.kind, new)
            admission.check(table.kind, old, new)
            meta = view.metadata
            if old and view.deleting and not meta.finalizers and not meta.deletion_grace_period_seconds:
                self._remove(table, key, author)
                return view
            if old and meta.generation and new.get("spec") != old.get("spec"):
                new["metadata"]["generation"] += 1
        return table.views[key] if new == old else self._commit(table, key, new, author)

    def _commit(self, table: ObjectTable[T], key: str, body: Json, author: str) -> T:
        body = self._next_version(body)
        old, new = table.views.get(key), table.view(key, body)
        table.bodies[key], table.views[key] = body, new
        self._announce(table, WatchEntry(self.version + 1, "MODIFIED" if old else "ADDED", body, new), old, new, author)
        return new

    def _remove(self, table: ObjectTable[T], key: str, author: str) -> None:
        body = self._next_version(table.bodies[key])
        last = WatchEntry(self.version + 1, "DELETED", body, table.view(key, body))
        del table.bodies[key]
        self._announce(table, last, table.views.pop(key), None, author)

    def _next_version(self, body: Json) -> Json:
        return body | {"metadata": body["metadata"] | {"resourceVersion": str(self.version + 1)}}

    def _announce(self, table: ObjectTable[T], entry: WatchEntry, old: T | None, new: T | None, author: str) -> None:
        self.version = entry.version
        table.record(entry)
        self.ownership.update(table.kind, old, new)
        for listener in table.listeners:
            listener(old, new)
        for observer in self.observers:
            observer.changed(ApiChange(table.kind, old, new, author))
        if self._watched and not self._bookmark_due:
            self._bookmark_due = True
            asyncio.get_running_loop().call_later(BOOKMARK_SECONDS, self._send_bookmarks)

    def _send_bookmarks(self) -> None:
        self._bookmark_due = False
        for table in self._named.values():
            for watch in table.watches:
                watch(bookmark(table.kind, self.version))


def bookmark(kind: Kind[Object], version: int) -> WatchEntry:
    body = {"metadata": {"resourceVersion": str(version)}}
    return WatchEntry(version, "BOOKMARK", body, view_of(kind, body))


def _grace(pod: Pod, asked: int | None) -> int:
    if pod.deleting:
        return (pod.metadata.deletion_grace_period_seconds or 0) if asked is None else asked
    if not pod.spec.node_name or pod.finished:
        return 0
    return pod.spec.termination_grace_period_seconds if asked is None else asked
