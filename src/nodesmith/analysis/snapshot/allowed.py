"""What a snapshot may hold.

The types in `api` are the first allow-list: they have no field for an env value, a command or an image. This is the
second, for the fields of theirs that can hold any text.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from nodesmith.analysis.plan.selectors import SELECTOR_HASHES, selector_hashes
from nodesmith.analysis.snapshot.detaching import kept_for_detaching
from nodesmith.api import keys, kinds
from nodesmith.api.buffer import CapacityBuffer, CapacityBufferStatus, PodTemplateObject, Scalable
from nodesmith.api.core.pods import Pod, PodSpec, PodTemplate
from nodesmith.api.core.storage import DEFAULT_CLASS, PROVISIONED_BY, SELECTED_NODE
from nodesmith.api.core.workloads import INDEX_FAILURES, DaemonSet, Deployment, Job, PodDisruptionBudget
from nodesmith.api.karpenter import DRIFTED, READY, NodeClaim, NodeClass, NodePool
from nodesmith.api.kinds import PRIORITY_CLASS
from nodesmith.api.meta import ConditionedStatus, Object, ObjectMeta
from nodesmith.inputs.drift import spec_hash
from nodesmith.inputs.gates import AS_READ, gated_objects
from nodesmith.inputs.model import LoadedCluster
from nodesmith.inputs.objects import ObjectsByKind
from nodesmith.inputs.snapshots import SPEC_HASH
from nodesmith.inputs.workloads import SHAPE_ONLY, as_shape
from nodesmith.planning.nodes.health import unhealthy_condition
from nodesmith.providers import bundled
from nodesmith.providers.offline import OfflineProvider

STORAGE_CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"
_ANNOTATIONS = {
    keys.DO_NOT_DISRUPT,
    keys.POOL_HASH,
    keys.POOL_HASH_VERSION,
    keys.TERMINATION_TIMESTAMP,
    keys.MIN_VALUES_RELAXED,
    keys.POD_DELETION_COST,
    keys.DISRUPTION_COST,
    keys.SAFE_TO_EVICT,
    INDEX_FAILURES,
    *(key for provider in bundled.OFFLINE.values() for key in provider.hash_annotations),
    DEFAULT_CLASS,
    STORAGE_CLASS_ANNOTATION,
    SELECTED_NODE,
    PROVISIONED_BY,
    "pv.kubernetes.io/bind-completed",
}
_POD_CONDITIONS = (READY, "PodScheduled", "DisruptionTarget", "PodResizePending")
_APART = (kinds.VOLUME_ATTACHMENT, *kinds.FOR_DETACHING)
_KINDS = (PRIORITY_CLASS, *(kind for kind in kinds.WATCHED if kind not in _APART))


def allowed_objects(source: LoadedCluster) -> ObjectsByKind:
    """Returns what a snapshot holds. Jobs, Deployments and the workloads that a buffer refers to are shapes."""
    # A template's annotations are part of its hash, and its claims are compared with them.
    templated = {key for pool in source.all(kinds.NODE_POOL) for key in pool.spec.template.metadata.annotations or ()}
    allowed = ObjectsByKind(source.now)
    for node_class in source.all(source.class_kind):
        allowed.put(source.class_kind, _node_class(node_class, source.given.provider))
    for kind in _KINDS:
        for obj in source.all(kind):
            allowed.put(kind, _allowed(obj, templated, _unhealthy_type(source, obj.name) if kind is kinds.NODE else ""))
    for kind, obj in kept_for_detaching(source.objects):
        allowed.put(kind, obj)
    for kind, obj in gated_objects(source.objects):
        shape, read_as = _allowed(obj, ()), AS_READ.get(kind, kind)
        if isinstance(shape, Scalable) and isinstance(own := allowed.get(read_as, obj.key), Deployment):
            shape = replace(own, spec=replace(own.spec, template=shape.spec.template))
        allowed.put(read_as, shape)
    return allowed


def _unhealthy_type(source: LoadedCluster, name: str) -> str:
    """Returns the type of the condition for which the node would be repaired."""
    state = source.cluster.nodes[name]
    node = state.node if state.claim else None
    unhealthy = unhealthy_condition(source.cluster.repair_after, node, source.now) if node else None
    return unhealthy.type if unhealthy else ""


def _allowed(obj: Object, templated: Collection[str], unhealthy: str = "") -> Object:
    if isinstance(obj, Job):
        return as_shape(obj)
    parts: dict[str, Any] = {"metadata": _metadata(obj.metadata, templated if isinstance(obj, NodeClaim) else ())}
    if isinstance(status := getattr(obj, "status", None), ConditionedStatus):
        parts["status"] = _status(status, obj, unhealthy)
    if isinstance(obj, Pod):
        parts["spec"] = _pod_spec(obj.spec)
        if keys.STANDS_FOR in obj.metadata.annotations:
            parts["metadata"].annotations[keys.STANDS_FOR] = "true"
    elif isinstance(obj, DaemonSet):
        parts["spec"] = replace(obj.spec, template=allowed_template(obj.spec.template))
    elif isinstance(obj, Scalable):
        parts["spec"] = replace(obj.spec, template=_shape(obj.spec.template))
        parts["metadata"].annotations[SHAPE_ONLY] = "true"
    elif isinstance(obj, PodTemplateObject):
        parts["template"] = _shape(obj.template)
    elif isinstance(obj, PodDisruptionBudget):
        own = tuple(condition for condition in obj.status.conditions if condition.type == "DisruptionAllowed")
        parts["status"] = replace(obj.status, conditions=own)
    elif isinstance(obj, CapacityBuffer):
        parts["status"] = CapacityBufferStatus()
    return replace(obj, **parts)


def _node_class(whole: NodeClass, provider: OfflineProvider) -> NodeClass:
    """Returns the part that the provider keeps, with hashes that tell a later edit of the whole from a copy."""
    meta = _metadata(whole.metadata, provider.hash_annotations)
    with suppress(ValueError):
        hashes = {SPEC_HASH: spec_hash(whole, provider), SELECTOR_HASHES: selector_hashes(whole, provider)}
        meta.annotations.update({key: text for key, text in hashes.items() if text})
    return provider.for_snapshot(replace(whole, metadata=meta, status=_status(whole.status, whole, "")))


def allowed_template(template: PodTemplate) -> PodTemplate:
    return PodTemplate(_metadata(template.metadata), _pod_spec(template.spec))


def _shape(template: PodTemplate) -> PodTemplate:
    """Strips a template of annotations and volumes, which a buffer's placeholders do not get."""
    return PodTemplate(ObjectMeta(labels=template.metadata.labels), replace(template.spec, volumes=()))


def _metadata(meta: ObjectMeta, also: Collection[str] = ()) -> ObjectMeta:
    annotations = {
        key: value
        for key, value in meta.annotations.items()
        if key in _ANNOTATIONS or key.startswith(keys.OWN_PREFIX) or key in also
        if key != keys.STANDS_FOR  # it holds a name
    }
    finalizers = tuple(name for name in meta.finalizers if name == keys.TERMINATION)
    return replace(meta, resource_version="", annotations=annotations, finalizers=finalizers)


def _status(status: ConditionedStatus, obj: Object, unhealthy: str) -> ConditionedStatus:
    conditions = tuple(
        condition if condition.type == DRIFTED else replace(condition, message="")
        for condition in status.conditions
        if condition.type in _POD_CONDITIONS or condition.type == unhealthy or isinstance(obj, NodeClaim | NodePool)
    )
    return replace(status, conditions=conditions)


def _pod_spec(spec: PodSpec) -> PodSpec:
    return replace(spec, volumes=tuple(volume for volume in spec.volumes if volume.bears_on_scheduling))
