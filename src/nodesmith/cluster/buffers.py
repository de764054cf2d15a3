"""What each CapacityBuffer asks for: room for so many pods of one shape, which never run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.buffer import ACTIVE_CAPACITY, CapacityBuffer, CapacityBufferSpec, PodTemplateObject, Scalable
from nodesmith.api.core.pods import Pod, PodTemplate
from nodesmith.api.core.quantity import Resources, parse_resources
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object, ObjectMeta, OwnerReference
from nodesmith.api.reasons import Reason
from nodesmith.cluster.pod_needs import pod_requests

MOST_PLACES = 10_000  # every plan places each placeholder

Source = tuple[Kind[Object], str]
"""The kind and key of the object that gives a buffer its shape."""


class BufferRequest(NamedTuple):
    """What one CapacityBuffer asks for: room for so many copies of a placeholder pod."""

    placeholder: Pod
    places: int


def source_of(buffer: CapacityBuffer) -> Source | None:
    spec, namespace = buffer.spec, buffer.metadata.namespace
    if spec.pod_template_ref and not spec.scalable_ref:
        return kinds.POD_TEMPLATE, f"{namespace}/{spec.pod_template_ref.name}"
    ref = None if spec.pod_template_ref else spec.scalable_ref
    if ref and ref.api_group in ("", "apps") and ref.kind in kinds.SCALABLE:
        return kinds.SCALABLE[ref.kind], f"{namespace}/{ref.name}"
    return None


def buffer_request(
    buffer: CapacityBuffer, find: Callable[[Kind[Object], str], Object | None]
) -> BufferRequest | Reason:
    """What the buffer asks for, or else why it cannot, as a reason for the condition `ReadyForProvisioning`."""

    def fault(why: str, code: str = "ResolutionFailed") -> Reason:
        return Reason(code, f"capacitybuffer {buffer.key} keeps no room: {why}", f"capacitybuffer/{buffer.key}")

    if buffer.spec.provisioning_strategy != ACTIVE_CAPACITY:
        return fault(f"spec.provisioningStrategy: the only one is {ACTIVE_CAPACITY}")
    if (source := source_of(buffer)) is None:
        return fault("it needs either a podTemplateRef, or a scalableRef to a Deployment, StatefulSet or ReplicaSet")
    match find(*source):
        case PodTemplateObject(template=template):
            replicas = 0
        case Scalable(spec=spec):
            template, replicas = spec.template, spec.replicas
        case _:
            code = "PodTemplateNotFound" if source[0] is kinds.POD_TEMPLATE else "ScalableRefNotFound"
            return fault(f"{source[0].name} {source[1]} does not exist", code)
    if template.spec.resource_claims:
        return fault("its pods claim devices through Dynamic Resource Allocation, which nodesmith does not plan for")
    try:
        places = _places(buffer.spec, pod_requests(template.spec), replicas)
    except ValueError as error:
        return fault(str(error))
    if places > MOST_PLACES:
        return fault(f"it asks for {places:,} pods, and the most is {MOST_PLACES:,}")
    return BufferRequest(_placeholder(buffer, template), places)


def buffer_of(pod: Pod) -> str:
    """The key of the buffer, if the pod is only its placeholder."""
    owner = None if pod.metadata.uid else pod.controller
    return f"{pod.metadata.namespace}/{owner.name}" if owner and owner.kind == kinds.CAPACITY_BUFFER.name else ""


def _places(spec: CapacityBufferSpec, requests: Resources, workload_replicas: int) -> int:
    asked = [] if spec.replicas is None else [spec.replicas]
    if spec.percentage is not None and spec.scalable_ref:
        asked.append(-(-spec.percentage * workload_replicas // 100))
    caps = [limit // requests[r] for r, limit in parse_resources(spec.limits).items() if r in requests]
    return max(0, min([*caps, *([max(asked)] if asked else ())], default=0))


def _placeholder(buffer: CapacityBuffer, template: PodTemplate) -> Pod:
    owner = OwnerReference(kind=kinds.CAPACITY_BUFFER.name, name=buffer.name, controller=True)
    name, namespace = f"{buffer.name}-placeholder", buffer.metadata.namespace
    meta = ObjectMeta(name, namespace, labels=template.metadata.labels, owner_references=(owner,))
    return Pod(meta, replace(template.spec, node_name="", volumes=()))


class CapacityBuffers:
    """The cluster's CapacityBuffers, the objects that they refer to, and what each asks for."""

    def __init__(self) -> None:
        self.objects: dict[Kind[Object], dict[str, Any]] = {kind: {} for kind in kinds.FOR_BUFFERS}
        self.requests: dict[str, BufferRequest] = {}
        self.faults: dict[str, Reason] = {}
        """Each buffer is in one of these two, by its key."""

    def resolve(self) -> None:
        live = ((key, b) for key, b in sorted(self.objects[kinds.CAPACITY_BUFFER].items()) if not b.deleting)
        found = {key: buffer_request(buffer, lambda kind, key: self.objects[kind].get(key)) for key, buffer in live}
        self.requests = {key: request for key, request in found.items() if isinstance(request, BufferRequest)}
        self.faults = {key: why for key, why in found.items() if isinstance(why, Reason)}
