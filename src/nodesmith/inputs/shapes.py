"""Workloads that make no pods: they give a CapacityBuffer its shape, or say what the loss of a Job's pod means."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.buffer import Scalable, ScalableSpec
from nodesmith.api.core.pods import PodTemplate
from nodesmith.api.core.workloads import Deployment, Job, ReplicaSet, StatefulSet
from nodesmith.api.meta import Object
from nodesmith.cluster.buffers import BufferRequest, buffer_request, source_of
from nodesmith.inputs.items import InputObject, of_kind
from nodesmith.kube.sharing import lean_job

SHAPE_ONLY = f"{keys.OWN_PREFIX}shape-only"


def is_shape_only(workload: Object) -> bool:
    return SHAPE_ONLY in workload.metadata.annotations


def as_shape(job: Job) -> Job:
    lean = lean_job(job)
    meta = replace(lean.metadata, resource_version="", annotations={SHAPE_ONLY: "true"})
    return Job(meta, replace(lean.spec, template=PodTemplate()), lean.status)


def as_scalable(workload: Object) -> Scalable:
    assert isinstance(workload, Deployment | StatefulSet | ReplicaSet)
    return Scalable(workload.metadata, ScalableSpec(workload.spec.replicas, workload.spec.template))


def with_shapes_as_templates(items: Sequence[InputObject]) -> Iterator[InputObject]:
    """A simulated controller would roll such a workload out, so its buffers get a PodTemplate and a fixed size."""
    latest = {(kind, item.key): item.view for item in items if (kind := kinds.SCALABLE.get(item.kind.name))}
    shapes = {place: as_scalable(workload) for place, workload in latest.items() if is_shape_only(workload)}
    rewritten = {}
    for item, buffer in of_kind(items, kinds.CAPACITY_BUFFER):
        placed = replace(buffer, metadata=replace(buffer.metadata, namespace=item.key.partition("/")[0]))
        source = source_of(placed)
        if source in shapes and isinstance(
            wish := buffer_request(placed, lambda *place: shapes.get(place)), BufferRequest
        ):
            meta = {"name": f"{buffer.name}-shape", "namespace": placed.metadata.namespace}
            template = msgspec.to_builtins(shapes[source].spec.template)
            yield item.derived(kinds.POD_TEMPLATE, {"metadata": meta, "template": template})
            spec = {"scalableRef": None, "percentage": None, "podTemplateRef": {"name": meta["name"]}}
            rewritten[id(item)] = item.edited({"spec": spec | {"replicas": wish.places}})
    for item in items:
        if not (item.kind.name in kinds.SCALABLE and is_shape_only(item.view)):
            yield rewritten.get(id(item), item)
