"""The objects of one kind: their current versions, their recent history, and who listens."""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple

import msgspec

from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.unsupported import read_object
from nodesmith.kube.port import Expired
from nodesmith.sim.apiserver.admission import invalid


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
        raise invalid(kind, body, str(error)) from None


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
