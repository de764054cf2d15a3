"""Our CRDs' schemas, and the fields that they do not have: where each belongs, or how it is spelled."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import takewhile
from typing import Any

from jsonschema_rs import Draft4Validator

from nodesmith.analysis.lint.findings import Path, Problem, field_name, nearest
from nodesmith.api import kinds
from nodesmith.api.karpenter import UNSUPPORTED_KEY, PoolOrClass
from nodesmith.api.meta import Json
from nodesmith.inputs.gates import GATED
from nodesmith.inputs.model import LoadedCluster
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
_POD_SPEC_PATHS: dict[str, Path] = {
    "Pod": ("spec",),
    "PodTemplate": ("template", "spec"),
    "CronJob": ("spec", "jobTemplate", "spec", "template", "spec"),
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job"), ("spec", "template", "spec")),
}
_PLACEMENT = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "priorityClassName")
_AFFINITIES = ("nodeAffinity", "podAffinity", "podAntiAffinity")
WARNINGS_SHOWN = 10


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
        return _misplaced(path, field_name(home[:-1]) or "the top level", meant=name)
    if spelling := nearest(name, parent["properties"]):
        return _misspelled(path, spelling)
    for other in definitions():
        if ("spec", name) in other.fields and other.kind.endswith("NodeClass") != definition.kind.endswith("NodeClass"):
            return _misplaced(path, f"spec in the {other.kind}")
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


def _misplaced(path: Path, home: str, meant: str = "") -> Problem:
    problem = f"unknown field here; it belongs under {home}"
    return Problem("MisplacedField", path, problem, f"move it under {home}", meant)


def _misspelled(path: Path, meant: str) -> Problem:
    return Problem("UnknownField", path, f"unknown field; did you mean {meant}?", f"rename it to {meant}", meant)


def pod_spec_path(body: Json) -> Path | None:
    """Returns the path of the pod spec in one of Kubernetes' own workloads, and None for anything else."""
    built_in = body.get("apiVersion") in ("v1", "apps/v1", "batch/v1")
    return _POD_SPEC_PATHS.get(str(body.get("kind"))) if built_in else None


def misplaced_scheduling_fields(body: Json) -> Iterator[Problem]:
    """Reports misplaced fields that choose a pod's node. Without Kubernetes' own schemas, no others can be judged."""
    if (home := pod_spec_path(body)) is None:
        return
    spec = mapping_at(body, home)
    containers = spec.get("containers")
    around = [home[:depth] for depth in range(len(home))]
    around += [(*home, "containers", i) for i in range(len(containers))] if isinstance(containers, list) else []
    for path in (*around, home):
        for name in mapping_at(body, path):
            if name in _AFFINITIES:
                yield _misplaced((*path, name), field_name((*home, "affinity")))
            elif name in _PLACEMENT and path != home:
                yield _misplaced((*path, name), field_name(home))
            elif path == home and name not in _PLACEMENT and (spelling := _placement_like(name)):
                yield _misspelled((*path, name), spelling)


def _placement_like(name: str) -> str | None:
    return next((field for field in _PLACEMENT if field.lower().rstrip("s") == name.lower().rstrip("s")), None)


def mapping_at(body: Json, path: Path) -> Json:
    """Returns the mapping at the path, or an empty one."""
    value: Any = body
    for step in path:
        value = value[step] if isinstance(step, int) else value.get(step) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def ignored_fields(source: LoadedCluster) -> list[str]:
    """Warns the commands that plan of fields written in vain, by which the answer is not to the question meant."""
    found = list(_warnings(source))
    more = len(found) - WARNINGS_SHOWN
    return found if more <= 0 else [*found[:WARNINGS_SHOWN], f"{more} more fields are ignored; run lint"]


def _warnings(source: LoadedCluster) -> Iterator[str]:
    for item in source.given.items.values():
        manifest = item.manifest
        if item.kind in (kinds.NODE_POOL, source.class_kind, *GATED) and (definition := definition_of(manifest.body)):
            faults = list(unknown_fields(manifest.body, definition))
        else:
            faults = [] if item.view.metadata.owner_references else list(misplaced_scheduling_fields(manifest.body))
        refused = item.view.unsupported if isinstance(item.view, PoolOrClass) else {}
        for found in (fault.found_in(manifest) for fault in faults):
            if found.field not in refused and not found.field.endswith(f"[{UNSUPPORTED_KEY}]"):
                yield f"{found.file}:{found.line}: {found.message} (it is ignored)"
            elif not item.view.metadata.uid:  # it may be a slip of the author's, which this places
                yield f"{found.file}:{found.line}: {found.message}"
