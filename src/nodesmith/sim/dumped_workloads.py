"""Rewrites the workloads of a dump or snapshot, so that the simulated controllers leave their pods as they are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.meta import Json
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import merged
from nodesmith.cluster.buffers import BufferRequest, buffer_request, source_of
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.inputs.workloads import as_scalable, is_shape_only, pods_reported


def with_jobs_frozen(items: Sequence[InputObject], warn: Warn) -> Iterator[InputObject]:
    """Keeps each dumped Job to the pods that it has. A snapshot's Job takes one as its template, or is left out."""
    active: defaultdict[str, list[InputObject]] = defaultdict(list)
    for item, pod in of_kind(items, kinds.POD):
        if pod.controller and not (pod.finished or pod.deleting):
            active[pod.controller.uid].append(item)
    settled: dict[int, InputObject | None] = {}
    short = []
    for item, job in of_kind(items, kinds.JOB):
        pods, shape, patch = active[job.metadata.uid], is_shape_only(job), Json()
        if (reported := 0 if shape else pods_reported(item)) is None:
            continue
        if (has := max(len(pods), reported)) < job.pods_wanted:
            short.append(item.key)
            patch["parallelism"] = has
        elif job.status.is_true("FailureTarget") or job.status.is_true("SuccessCriteriaMet"):
            patch["parallelism"] = 0  # it only waits for its pods to stop
        if shape and pods:
            body, marks = pods[0].manifest.body, pods[0].view.metadata
            meta = {"labels": marks.labels, "annotations": marks.annotations}
            patch["template"] = {"metadata": meta, "spec": merged(body.get("spec"), {"nodeName": None})}
        settled[id(item)] = None if shape and not pods else item.edited({"spec": patch}) if patch else item
    if short:
        warn(f"these Jobs have fewer pods than they want, as in a back-off, and get no more: {some(short)}")
    return filter(None, (settled.get(id(item), item) for item in items))


def with_shapes_as_templates(items: Sequence[InputObject]) -> Iterator[InputObject]:
    """Replaces each shape-only workload, which would be rolled out, with a PodTemplate and a size for its buffers."""
    latest = {(kind, item.key): item.view for item in items if (kind := kinds.SCALABLE.get(item.kind.name))}
    shapes = {place: as_scalable(workload) for place, workload in latest.items() if is_shape_only(workload)}
    rewritten = {}
    for item, buffer in of_kind(items, kinds.CAPACITY_BUFFER):
        placed = replace(buffer, metadata=replace(buffer.metadata, namespace=item.key.partition("/")[0]))
        source = source_of(placed)
        if source in shapes and isinstance(
            request := buffer_request(placed, lambda *place: shapes.get(place)), BufferRequest
        ):
            meta = {"name": f"{buffer.name}-shape", "namespace": placed.metadata.namespace}
            template = msgspec.to_builtins(shapes[source].spec.template)
            yield item.derived(kinds.POD_TEMPLATE, {"metadata": meta, "template": template})
            spec = {"scalableRef": None, "percentage": None, "podTemplateRef": {"name": meta["name"]}}
            rewritten[id(item)] = item.edited({"spec": spec | {"replicas": request.places}})
    for item in items:
        if not (item.kind.name in kinds.SCALABLE and is_shape_only(item.view)):
            yield rewritten.get(id(item), item)
