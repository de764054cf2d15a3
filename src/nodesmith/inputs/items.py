"""Picking the objects that bear on a simulation, checking them, and applying them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import msgspec

from nodesmith.api.karpenter import READY, NodeClass
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.unstructured import merged, without_nulls
from nodesmith.api.unsupported import read_object
from nodesmith.files.faults import fault
from nodesmith.files.manifests import Manifest

Warn = Callable[[str], None]

_READY_CLASS = {"conditions": [{"type": READY, "status": "True", "reason": READY}]}


@dataclass(frozen=True)
class InputObject:
    manifest: Manifest
    kind: Kind[Object]
    view: Object
    class_assumed: bool = False
    """For a pool: that the class it now refers to is not expected in the input."""

    @property
    def key(self) -> str:
        meta = self.view.metadata
        return f"{meta.namespace or 'default'}/{meta.name}" if self.kind.namespaced else meta.name

    def edited(self, patch: Json) -> "InputObject":
        return self.derived(self.kind, merged(self.manifest.body, patch))

    def derived(self, kind: Kind[Object], body: Json) -> "InputObject":
        """An object that the input implies. Its faults are blamed on this one's place in the files."""
        if not isinstance(body, dict):
            raise fault(self.manifest, (), f"its {kind.name}: expected a mapping")
        body = without_nulls(body) | {"apiVersion": kind.api_version, "kind": kind.name}
        try:
            return InputObject(replace(self.manifest, body=body), kind, read_object(kind.type, body))
        except msgspec.ValidationError as error:
            raise fault(self.manifest, (), f"its {kind.name}: {error}") from None


def of_kind(items: Iterable[InputObject], kind: Kind[T]) -> Iterator[tuple[InputObject, T]]:
    return ((item, cast(T, item.view)) for item in items if item.kind is kind)


def ready_class(item: InputObject) -> InputObject:
    assert isinstance(item.view, NodeClass)
    return item if item.view.status.condition(READY) else item.edited({"status": _READY_CLASS})
