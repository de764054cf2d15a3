"""Our CRDs' schemas, and an object as the API server sees it before it validates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from jsonschema_rs import Draft4Validator

from nodesmith.analysis.lint.findings import Path
from nodesmith.api.meta import Json
from nodesmith.providers import bundled

EACH = "*"
"""In a path through a schema, any item of a list or entry of a map."""

_TEXTS = {"type": "object", "additionalProperties": {"type": "string"}}
_UNCHECKED_METADATA = (
    "uid resourceVersion generation selfLink creationTimestamp deletionTimestamp deletionGracePeriodSeconds "
    "ownerReferences finalizers managedFields"
)
# A CRD leaves its objects' metadata to the server.
_METADATA = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("name", "generateName", "namespace")}
    | {"labels": _TEXTS, "annotations": _TEXTS}
    | {name: {} for name in _UNCHECKED_METADATA.split()},
}


@dataclass(frozen=True)
class CrdSchema:
    """The schema of one version of a CRD."""

    kind: str
    api_version: str
    schema: Json

    @cached_property
    def validator(self) -> Draft4Validator:
        return Draft4Validator(self.schema, validate_formats=True)

    @cached_property
    def fields(self) -> list[Path]:
        return list(_fields(self.schema, ()))


@cache
def definitions() -> tuple[CrdSchema, ...]:
    found = []
    for crd in (*bundled.manifests(), *bundled.manifests(canary=True)):
        [version] = crd["spec"]["versions"]
        kind, schema = crd["spec"]["names"]["kind"], version["schema"]["openAPIV3Schema"]
        # The server drops the status of an object that is applied.
        schema = schema | {"properties": schema["properties"] | {"metadata": _METADATA, "status": {}}}
        found.append(CrdSchema(kind, f"{crd['spec']['group']}/{version['name']}", schema))
    return tuple(found)


def definition_of(body: Json) -> CrdSchema | None:
    named = body.get("apiVersion"), body.get("kind")
    return next((found for found in definitions() if (found.api_version, found.kind) == named), None)


def admitted(value: Any, schema: Json) -> Any:
    """Returns the value without unknown fields and nulls, and with defaults."""
    if isinstance(value, list) and "items" in schema:
        return [admitted(item, schema["items"]) for item in value]
    if not isinstance(value, dict) or not is_structured(schema):
        return value
    defaults = {name: field["default"] for name, field in schema.get("properties", {}).items() if "default" in field}
    given = {name: part for name, part in value.items() if part is not None}
    return {
        name: admitted(part, field)
        for name, part in (defaults | given).items()
        if (field := field_schema(schema, name)) is not None
    }


def parts(value: Any, schema: Json, path: Path = ()) -> Iterator[tuple[Path, Any, Json]]:
    """Yields the value and everything in it that the schema describes, each with its own schema."""
    yield path, value, schema
    if isinstance(value, list) and "items" in schema:
        for position, item in enumerate(value):
            yield from parts(item, schema["items"], (*path, position))
    elif isinstance(value, dict):
        for name, part in value.items():
            if (field := field_schema(schema, name)) is not None:
                yield from parts(part, field, (*path, name))


def field_schema(schema: Json, name: str) -> Json | None:
    field: Json | None = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
    return field


def is_structured(schema: Json) -> bool:
    return "properties" in schema or "additionalProperties" in schema


def _fields(schema: Json, path: Path) -> Iterator[Path]:
    if "items" in schema:
        yield from _fields(schema["items"], (*path, EACH))
    for name, field in schema.get("properties", {}).items():
        yield (*path, name)
        yield from _fields(field, (*path, name))
