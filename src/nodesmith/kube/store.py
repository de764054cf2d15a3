"""The watched objects, as current as the watches and our own writes can make them."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, Generic

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import VolumeAttachment
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Object
from nodesmith.kube.port import Listing, WatchEvent


def _version(obj: Object) -> int:
    # Within one kind the API server's versions are increasing integers.
    return int(obj.metadata.resource_version)


class _Table(Generic[T]):
    def __init__(self) -> None:
        self.objects: dict[str, T] = {}
        self.listeners: list[Callable[[T | None, T | None], None]] = []
        self.seen = 0  # every change up to this version has been applied
        self.gone: dict[str, int] = {}  # last versions, by UID, of objects that went before the watch said so
        self.listed = False
        self.watching = False
        self.forbidden = False  # so it is empty, whatever the cluster has

    def put(self, obj: T) -> None:
        old = self.objects.get(obj.key)
        if (old is None or _version(old) < _version(obj)) and obj.metadata.uid not in self.gone:
            self.objects[obj.key] = obj
            self._announce(old, obj)

    def drop(self, key: str, as_of: int) -> None:
        old = self.objects.get(key)
        if old is not None and _version(old) <= as_of:
            del self.objects[key]
            self._announce(old, None)

    def _announce(self, old: T | None, new: T | None) -> None:
        for listener in self.listeners:
            listener(old, new)


class ObjectIndex(Generic[T]):
    """An index of objects by one value, which is right for as long as `update` hears of every change."""

    def __init__(self, value_of: Callable[[T], str]) -> None:
        self._value_of = value_of
        self._groups: defaultdict[str, dict[str, T]] = defaultdict(dict)

    def __getitem__(self, value: str) -> list[T]:
        return list(self._groups[value].values()) if value in self._groups else []

    def update(self, old: T | None, new: T | None) -> None:
        if old is not None and (value := self._value_of(old)):
            del self._groups[value][old.key]
            if not self._groups[value]:
                del self._groups[value]
        if new is not None and (value := self._value_of(new)):
            self._groups[value][new.key] = new


class Store:
    """The watch cache: every watched object by kind and key, with indexes and listeners."""

    def __init__(self, class_kind: Kind[Object], more_kinds: Iterable[Kind[Object]] = ()) -> None:
        self.kinds = (*kinds.WATCHED, class_kind, *more_kinds)
        self._tables: dict[Kind[Object], _Table[Any]] = {kind: _Table() for kind in self.kinds}
        self._pods_by_node = self._index(kinds.POD, lambda pod: pod.spec.node_name)
        self._attachments_by_node = self._index(kinds.VOLUME_ATTACHMENT, lambda a: a.spec.node_name)
        self._nodes_by_id = self._index(kinds.NODE, lambda node: node.spec.provider_id)
        self._claims_by_id = self._index(kinds.NODE_CLAIM, lambda claim: claim.status.provider_id)
        self._claims_by_pool = self._index(kinds.NODE_CLAIM, lambda claim: claim.pool_name)

    @property
    def listed(self) -> bool:
        """Whether every kind has been read once."""
        return all(table.listed for table in self._tables.values())

    @property
    def current(self) -> bool:
        """Whether every kind is being watched. Nothing is launched or removed on less."""
        return all(table.watching for table in self._tables.values())

    def is_forbidden(self, kind: Kind[Object]) -> bool:
        """Whether it holds none of the kind for want of the right to watch it."""
        return self._table(kind).forbidden

    def get(self, kind: Kind[T], key: str) -> T | None:
        return self._table(kind).objects.get(key)

    def all(self, kind: Kind[T]) -> Collection[T]:
        """A live view of the kind's objects. Copy it before awaiting anything."""
        return self._table(kind).objects.values()

    def listing(self, kind: Kind[T]) -> Listing[T] | None:
        """What a list would have given at the watch's last news, unless the watch is down."""
        table = self._table(kind)
        known = table.watching and not table.forbidden
        return Listing(list(table.objects.values()), str(table.seen)) if known else None

    def pods_on(self, node_name: str) -> list[Pod]:
        return self._pods_by_node[node_name]

    def attachments_on(self, node_name: str) -> list[VolumeAttachment]:
        return self._attachments_by_node[node_name]

    def nodes_of(self, claim: NodeClaim) -> list[Node]:
        """The claim's node, once it has joined. More than one is a fault."""
        return self._nodes_by_id[claim.status.provider_id]

    def claim_of(self, node: Node) -> NodeClaim | None:
        return next(iter(self._claims_by_id[node.spec.provider_id]), None)

    def claims_in(self, pool_name: str) -> list[NodeClaim]:
        return self._claims_by_pool[pool_name]

    def subscribe(self, kind: Kind[T], listener: Callable[[T | None, T | None], None]) -> None:
        """Calls `listener(old, new)` for each object there is now, and then for every change."""
        table = self._table(kind)
        table.listeners.append(listener)
        for obj in table.objects.values():
            listener(None, obj)

    def replace(self, kind: Kind[T], listing: Listing[T]) -> None:
        """Takes in a full list. Objects that we wrote after it was read are kept."""
        table = self._table(kind)
        table.seen = int(listing.version)
        present = {obj.key for obj in listing.items}
        for key in [key for key in table.objects if key not in present]:
            table.drop(key, table.seen)
        for obj in listing.items:
            table.put(obj)
        listed = {obj.metadata.uid for obj in listing.items}
        table.gone = {uid: version for uid, version in table.gone.items() if uid in listed or version > table.seen}
        table.listed, table.forbidden = True, False

    def apply(self, kind: Kind[T], event: WatchEvent[T]) -> None:
        table = self._table(kind)
        table.seen = max(table.seen, _version(event.object))
        table.watching = True
        if event.type == "DELETED":
            table.drop(event.object.key, table.seen)
            table.gone.pop(event.object.metadata.uid, None)
        elif event.type != "BOOKMARK":
            table.put(event.object)

    def lost_watch(self, kind: Kind[Object]) -> None:
        self._table(kind).watching = False

    def assume(self, kind: Kind[T], stand_in: T) -> None:
        """Holds this in place of an object that may not be read, until a list succeeds. The rest goes on meanwhile."""
        table = self._table(kind)
        if table.objects.get(stand_in.key) != stand_in:
            table.drop(stand_in.key, sys.maxsize)
            table.put(stand_in)
        table.listed = table.watching = True

    def do_without(self, kind: Kind[Object]) -> None:
        """Holds none of a kind that may not be read, until a list succeeds. The rest goes on meanwhile."""
        table = self._table(kind)
        for key in list(table.objects):
            table.drop(key, sys.maxsize)
        table.listed = table.watching = table.forbidden = True

    def remember(self, kind: Kind[T], obj: T) -> None:
        """Takes in the server's reply to one of our own requests, unless the watch is already past it."""
        if kind in self._tables and _version(obj) > self._table(kind).seen:
            self._table(kind).put(obj)

    def forget(self, kind: Kind[T], obj: T) -> None:
        """Drops an object that the server no longer has. A lagging watch does not bring it back."""
        table = self._table(kind)
        held = table.objects.get(obj.key)
        if held is not None and held.metadata.uid == obj.metadata.uid:
            table.gone[held.metadata.uid] = _version(held)
            table.drop(held.key, _version(held))

    def _index(self, kind: Kind[T], value_of: Callable[[T], str]) -> ObjectIndex[T]:
        index = ObjectIndex(value_of)
        self.subscribe(kind, index.update)
        return index

    def _table(self, kind: Kind[T]) -> _Table[T]:
        return self._tables[kind]
