"""The simulated garbage collector, which follows owner references."""

import asyncio
from typing import TYPE_CHECKING, cast

from nodesmith.api import kinds
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object, OwnerReference
from nodesmith.sim.observer import GARBAGE_COLLECTOR

if TYPE_CHECKING:
    from nodesmith.sim.apiserver.server import ApiServer

COLLECT_SECONDS = 0.05


class OwnerGarbageCollector:
    """An index of who owns what, which deletes the objects whose owners are all gone."""

    def __init__(self, server: "ApiServer") -> None:
        self._server = server
        self._live: set[str] = set()
        self._dependents: dict[str, dict[Kind[Object], dict[str, Object]]] = {}

    def assume(self, uid: str) -> None:
        """Takes an owner that the input leaves out to exist."""
        self._live.add(uid)

    def forget(self, uid: str) -> None:
        """Notes that the owner is gone, so that what it alone owned goes too."""
        self._live.discard(uid)
        for kind, dependents in self._dependents.get(uid, {}).items():
            for key in dependents:
                self._collect_soon(kind, key)

    def exists(self, owner: OwnerReference) -> bool:
        """Whether the owner is there. One of a kind that is not served can never be shown to be gone."""
        return owner.uid in self._live or self._server.kind_named(owner.api_version, owner.kind) is None

    def owned(self, owner_uid: str, kind: Kind[T]) -> list[T]:
        return cast(list[T], list(self._dependents.get(owner_uid, {}).get(kind, {}).values()))

    def update(self, kind: Kind[Object], old: Object | None, new: Object | None) -> None:
        before = old.metadata.owner_references if old else ()
        after = new.metadata.owner_references if new else ()
        if old and before != after:
            self._unlink(kind, old)
        if new:
            self._live.add(new.metadata.uid)
            for owner in after:
                self._dependents.setdefault(owner.uid, {}).setdefault(kind, {})[new.key] = new
            if before != after and not all(map(self.exists, after)):
                self._collect_soon(kind, new.key)
        elif old:
            self.forget(old.metadata.uid)
            if kind is kinds.NAMESPACE:
                asyncio.get_running_loop().call_later(COLLECT_SECONDS, self._empty_namespace, old.name)

    def _unlink(self, kind: Kind[Object], obj: Object) -> None:
        for uid in {owner.uid for owner in obj.metadata.owner_references}:
            by_kind = self._dependents[uid]
            del by_kind[kind][obj.key]
            if not any(by_kind.values()):
                del self._dependents[uid]

    def _collect_soon(self, kind: Kind[Object], key: str) -> None:
        asyncio.get_running_loop().call_later(COLLECT_SECONDS, self._collect, kind, key)

    def _collect(self, kind: Kind[Object], key: str) -> None:
        obj = self._server.get(kind, key)
        if obj is None or obj.deleting or not obj.metadata.owner_references:
            return
        references: list[Json] = self._server.body(kind, key)["metadata"]["ownerReferences"]
        left = [raw for raw, owner in zip(references, obj.metadata.owner_references, strict=True) if self.exists(owner)]
        if left:
            self._server.patch(kind, key, {"metadata": {"ownerReferences": left}}, GARBAGE_COLLECTOR)
        else:
            self._server.delete(kind, key, GARBAGE_COLLECTOR)

    def _empty_namespace(self, namespace: str) -> None:
        for kind in self._server.kinds:
            for key in [key for key in self._server.all(kind) if key.startswith(f"{namespace}/")]:
                self._server.delete(kind, key, GARBAGE_COLLECTOR)
