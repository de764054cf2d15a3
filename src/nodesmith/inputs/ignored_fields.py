"""Fields that are written in vain, so that the answer would not be to the question that was meant."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from nodesmith.api import kinds
from nodesmith.api.karpenter import UNSUPPORTED_KEY, NodeClass, PoolOrClass
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import mapping_at
from nodesmith.inputs.findings import Path, Problem, field_name, nearest
from nodesmith.inputs.gates import GATED
from nodesmith.inputs.items import InputObject, pod_spec_path
from nodesmith.inputs.schemas import definition_of, misplaced, misspelled, unknown_fields
from nodesmith.inputs.stand_ins import StandIn, is_like_a_deployment

WARNINGS_SHOWN = 10
_PLACEMENT = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "priorityClassName")
_AFFINITIES = ("nodeAffinity", "podAffinity", "podAntiAffinity")
_SIDES = ("requests", "limits")
_OF_A_POD = (*_PLACEMENT, "initContainers", "runtimeClassName", "schedulerName")
_OF_A_JOB = ("parallelism", "completions", "backoffLimit", "podFailurePolicy")
_COUNTS = {
    **dict.fromkeys(("Deployment", "StatefulSet", "ReplicaSet"), ("replicas",)),
    "Job": _OF_A_JOB,
    "CronJob": ("concurrencyPolicy", "timeZone", "suspend"),
    "HorizontalPodAutoscaler": ("minReplicas", "maxReplicas"),
    "ScaledObject": ("minReplicaCount", "maxReplicaCount", "idleReplicaCount"),
}
"""By kind, the fields of its spec that say how many pods there are."""
_LIKENESS = 0.85  # no other field that Kubernetes has in these places is this like one of them


def ignored_fields(items: Iterable[InputObject]) -> list[str]:
    """Returns the warnings of the commands that plan or simulate."""
    found = list(dict.fromkeys(warning for item in items for warning in _warnings(item)))
    more = len(found) - WARNINGS_SHOWN
    return found if more <= 0 else [*found[:WARNINGS_SHOWN], f"{more} more fields are ignored; run lint"]


def _warnings(item: InputObject) -> Iterator[str]:
    manifest = item.manifest
    if isinstance(manifest, StandIn) and is_like_a_deployment(manifest.written.body):
        manifest = manifest.written
    ours = item.kind in (kinds.NODE_POOL, *GATED) or isinstance(item.view, NodeClass)
    if ours and (definition := definition_of(manifest.body)):
        faults = list(unknown_fields(manifest.body, definition))
    else:
        faults = [] if item.view.metadata.owner_references else list(workload_field_problems(manifest.body))
    refused = item.view.unsupported if isinstance(item.view, PoolOrClass) else {}
    for found in (fault.found_in(manifest) for fault in faults):
        if found.field not in refused and not found.field.endswith(f"[{UNSUPPORTED_KEY}]"):
            yield f"{found.file}:{found.line}: {found.message} (it is ignored)"
        elif not item.view.metadata.uid:  # it may be a slip of the author's, which this places
            yield f"{found.file}:{found.line}: {found.message}"


def workload_field_problems(body: Json) -> Iterator[Problem]:
    """Reports misplaced and misspelt fields that give pods their number, size or node.

    Without Kubernetes' own schemas, no others can be judged.
    """
    if is_like_a_deployment(body):
        body = body | {"apiVersion": kinds.DEPLOYMENT.api_version, "kind": kinds.DEPLOYMENT.name}
    kind, home = str(body.get("kind")), pod_spec_path(body)
    if home or str(body.get("apiVersion")).startswith(("autoscaling/", "keda.sh/")):
        yield from _near_misses(body, ("spec",), _COUNTS.get(kind, ()))
    if home is None:
        return
    if kind == "CronJob":
        yield from _near_misses(body, home[:-2], _OF_A_JOB)
        yield from _belonging_under(body, ("spec",), _OF_A_JOB, home[:-2])
    containers = list(_containers(body, home))
    for path in (*(home[:depth] for depth in range(len(home))), *containers):
        yield from _belonging_under(body, path, _PLACEMENT, home)
        yield from _belonging_under(body, path, _AFFINITIES, (*home, "affinity"))
    yield from _belonging_under(body, home, _AFFINITIES, (*home, "affinity"))
    yield from _near_misses(body, home, _OF_A_POD)
    yield from _near_misses(body, (*home, "affinity"), _AFFINITIES)
    for path in containers:
        sizes = (*path, "resources")
        yield from _near_misses(body, path, ("resources",))
        yield from _belonging_under(body, path, _SIDES, sizes)
        yield from _near_misses(body, sizes, _SIDES)
        yield from _belonging_under(body, sizes, ("cpu", "memory"), (*sizes, "requests"))


def _containers(body: Json, home: Path) -> Iterator[Path]:
    for part in ("containers", "initContainers"):
        if isinstance(listed := mapping_at(body, home).get(part), list):
            yield from ((*home, part, index) for index in range(len(listed)))


def _belonging_under(body: Json, path: Path, names: Sequence[str], home: Path) -> Iterator[Problem]:
    return (misplaced((*path, name), field_name(home)) for name in mapping_at(body, path) if name in names)


def _near_misses(body: Json, path: Path, names: tuple[str, ...]) -> Iterator[Problem]:
    return (misspelled((*path, name), meant) for name in mapping_at(body, path) if (meant := _meant(name, names)))


@lru_cache(maxsize=4096)
def _meant(written: str, names: tuple[str, ...]) -> str | None:
    return None if written in names else nearest(written, names, _LIKENESS)
