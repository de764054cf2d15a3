"""Our CRDs' schemas, and the fields that they do not have: where each belongs, or how it is spelled."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import takewhile
from typing import Any

from jsonschema_rs import Draft4Validator

from nodesmith.api.meta import Json
from nodesmith.inputs.findings import Path, Problem, field_name, nearest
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
RENAMED = {
    "ttlSecondsAfterEmpty": "spec.disruption.consolidateAfter",
    "ttlSecondsUntilExpired": "spec.template.spec.expireAfter",
    "consolidation": "spec.disruption.consolidationPolicy",
    "providerRef": "spec.template.spec.nodeClassRef",
    "Provisioner": "NodePool",
    "Machine": "NodeClaim",
    **{old: new for provider in bundled.OFFLINE.values() for old, new in provider.renamed.items()},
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


def unknown_fields(body: Json, definition: CrdSchema) -> Iterator[Problem]:
    for path, value, schema in parts(body, definition.schema):
        if isinstance(value, dict) and is_structured(schema):
            for name in value:
                if field_schema(schema, name) is None:
                    yield _unknown_field((*path, name), schema, definition)


def _unknown_field(path: Path, parent: Json, definition: CrdSchema) -> Problem:
    name, unknown = str(path[-1]), partial(Problem, "UnknownField", path)
    if path[-2:] == ("nodeClassRef", "apiVersion"):
        return unknown("unknown field", "write group instead, with no version", meant="group")
    if name in RENAMED:
        return unknown("a field of an older Karpenter", f"use {RENAMED[name]} instead")
    if (home := _home(name, path, definition)) and not nearest(name, parent["properties"], 0.9):
        return misplaced(path, field_name(home[:-1]) or "the top level", meant=name)
    if spelling := nearest(name, parent["properties"]):
        return misspelled(path, spelling)
    for other in definitions():
        if ("spec", name) in other.fields and other.kind.endswith("NodeClass") != definition.kind.endswith("NodeClass"):
            return misplaced(path, f"spec in the {other.kind}")
    spelling = nearest(name, (str(field[-1]) for field in definition.fields), 0.85)
    if spelling and (home := _home(spelling, path, definition)):
        place = field_name(home)
        return unknown(f"unknown field; did you mean {place}?", f"rename it and move it to {place}", meant=spelling)
    return unknown("unknown field", f"remove it; here go {', '.join(parent['properties'])}")


def _home(name: str, path: Path, definition: CrdSchema) -> Path | None:
    """Returns the place for a field of this name that shares the most with where it was put."""
    shape = [EACH if isinstance(step, int) else step for step in path]

    def closeness(home: Path) -> tuple[int, int]:
        return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(home, shape, strict=False)))), -len(home)

    return max((field for field in definition.fields if field[-1] == name), key=closeness, default=None)


def misplaced(path: Path, home: str, meant: str = "") -> Problem:
    problem = f"unknown field here; it belongs under {home}"
    return Problem("MisplacedField", path, problem, f"move it under {home}", meant)


def misspelled(path: Path, meant: str) -> Problem:
    return Problem("UnknownField", path, f"unknown field; did you mean {meant}?", f"rename it to {meant}", meant)
