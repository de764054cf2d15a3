"""The Kubernetes API as controllers see it. The HTTP client and the simulator both implement it."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol

from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object

DENIED = (400, 403, 422)
"""The statuses by which validation, permissions and admission refuse a write."""


class ApiError(Exception):
    """The request failed. Unless a subclass says otherwise, a write may still have taken effect."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or 0 if no reply came."""


class Refused(ApiError):
    """The server turned the request down, so nothing changed."""


class NotFound(Refused):
    """The object, or its kind, does not exist."""


class AlreadyExists(Refused):
    """An object of that name exists already."""


class Conflict(Refused):
    """A resourceVersion or UID precondition failed."""


class Expired(Refused):
    """The server no longer has the version that a watch or list asked for."""


class EvictionBlocked(Refused):
    """A PodDisruptionBudget does not allow the eviction now."""


@dataclass(frozen=True)
class Listing(Generic[T]):
    """The objects of one list, with its resourceVersion."""

    items: Sequence[T]
    version: str


@dataclass(frozen=True)
class WatchEvent(Generic[T]):
    """One change that a watch reports."""

    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK"]
    object: T  # for a bookmark, only its resourceVersion is set


class KubeApi(Protocol):
    """The Kubernetes API. A `key` is `namespace/name`, or the name alone for a kind outside namespaces."""

    async def list(self, kind: Kind[T]) -> Listing[T]:
        """Every object of the kind, in all namespaces, from a consistent read."""

    async def pods_on(self, node_name: str) -> Sequence[Pod]:
        """The pods bound to a node, from a consistent read. The node need not exist."""

    def watch(self, kind: Kind[T], since: str) -> AsyncIterator[WatchEvent[T]]:
        """Changes after that version, until the server ends the stream.

        The first event is a bookmark at `since`, which says that the server has accepted the watch.
        """

    async def get(self, kind: Kind[T], key: str) -> T: ...

    async def create(self, kind: Kind[T], body: Json) -> T:
        """Creates an object. `body` needs no apiVersion or kind."""

    async def patch(self, kind: Kind[T], key: str, patch: Json, *, status: bool = False) -> T:
        """Applies a JSON merge patch to the object, or to its status.

        A merge patch replaces lists whole, so one that edits a list must carry `metadata.resourceVersion`.
        """

    async def delete(self, kind: Kind[Object], key: str, *, uid: str = "", grace_seconds: int | None = None) -> None:
        """Deletes the object, provided that it has this UID if one is given."""

    async def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        """Asks the Eviction API to remove this very pod, by UID."""


def if_unchanged(obj: Object, **parts: Any) -> Json:
    """A merge patch of these parts that fails with a Conflict if the object has changed since it was read."""
    return parts | {"metadata": {"resourceVersion": obj.metadata.resource_version, **parts.get("metadata", {})}}
