"""Fields that a schema does not have there: where each belongs, or how it is spelled."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from nodesmith.analysis.lint.findings import Path, Problem, field_name, nearest
from nodesmith.analysis.lint.schemas import EACH, CrdSchema, definitions, field_schema, is_structured, parts
from nodesmith.api.meta import Json
from nodesmith.providers import bundled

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


class UnknownField(NamedTuple):
    """A field that the schema does not have where it was written."""

    fault: Problem
    meant: str = ""
    """The name of the field that was meant, if that is clear."""


def unknown_fields(body: Json, definition: CrdSchema) -> Iterator[UnknownField]:
    for path, value, schema in parts(body, definition.schema):
        if isinstance(value, dict) and is_structured(schema):
            for name in value:
                if field_schema(schema, name) is None:
                    yield _unknown_field((*path, name), schema, definition)


def _unknown_field(path: Path, parent: Json, definition: CrdSchema) -> UnknownField:
    name = str(path[-1])
    if path[-2:] == ("nodeClassRef", "apiVersion"):
        return UnknownField(
            Problem("UnknownField", path, "unknown field", "write group instead, with no version"), "group"
        )
    if name in RENAMED:
        return UnknownField(
            Problem("UnknownField", path, "a field of an older Karpenter", f"use {RENAMED[name]} instead")
        )
    spelling = nearest(name, parent["properties"])
    if (home := _home(name, path, definition)) and not nearest(name, parent["properties"], 0.9):
        return UnknownField(_misplaced(path, field_name(home[:-1]) or "the top level"), name)
    if spelling:
        return UnknownField(_misspelled(path, spelling), spelling)
    for other in definitions():
        if ("spec", name) in other.fields and other.kind.endswith("NodeClass") != definition.kind.endswith("NodeClass"):
            return UnknownField(_misplaced(path, f"spec in the {other.kind}"))
    spelling = nearest(name, (str(field[-1]) for field in definition.fields), 0.85)
    if spelling and (home := _home(spelling, path, definition)):
        problem = f"unknown field; did you mean {field_name(home)}?"
        return UnknownField(
            Problem("UnknownField", path, problem, f"rename it and move it to {field_name(home)}"), spelling
        )
    return UnknownField(
        Problem("UnknownField", path, "unknown field", f"remove it; here go {', '.join(parent['properties'])}")
    )


def _home(name: str, path: Path, definition: CrdSchema) -> Path | None:
    """Returns the place for a field of this name that shares the most with where it was put."""
    shape = [EACH if isinstance(step, int) else step for step in path]

    def closeness(home: Path) -> tuple[int, int]:
        return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(home, shape, strict=False)))), -len(home)

    return max((field for field in definition.fields if field[-1] == name), key=closeness, default=None)


def _misplaced(path: Path, home: str) -> Problem:
    return Problem("MisplacedField", path, f"unknown field here; it belongs under {home}", f"move it under {home}")


def _misspelled(path: Path, spelling: str) -> Problem:
    return Problem("UnknownField", path, f"unknown field; did you mean {spelling}?", f"rename it to {spelling}")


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
