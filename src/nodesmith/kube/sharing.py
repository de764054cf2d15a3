"""Keeps pods and their owners small, so that replicas, or finished Jobs, cost little more than their names."""

from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from sys import intern
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from nodesmith.api.core.pods import Pod, PodSpec, PodStatus, PodTemplate
from nodesmith.api.core.workloads import Deployment, Job
from nodesmith.api.meta import Condition, Object, ObjectMeta

CAPACITY = 50_000
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"

_SPEC_PARTS = (
    "containers",
    "init_containers",
    "resources",
    "overhead",
    "node_selector",
    "affinity",
    "tolerations",
    "topology_spread_constraints",
)
_Part = TypeVar("_Part")
_Object = TypeVar("_Object", bound=Object)
_NO_TEMPLATE = PodTemplate()
_JOB_CONDITIONS = {
    type_: Condition(type_, "True") for type_ in ("Complete", "Failed", "FailureTarget", "SuccessCriteriaMet")
}


def lean_job(job: Job) -> Job:
    """The Job with no labels, annotations or message, and no template once it has ended."""
    meta, spec = job.metadata, job.spec
    conditions = tuple(condition for type_, condition in _JOB_CONDITIONS.items() if job.status.is_true(type_))
    return Job(
        replace(meta, namespace=intern(meta.namespace), labels={}, annotations={}, finalizers=()),
        replace(
            spec,
            template=_NO_TEMPLATE if conditions else spec.template,
            completion_mode=intern(spec.completion_mode),
            pod_replacement_policy=intern(spec.pod_replacement_policy),
        ),
        replace(job.status, conditions=conditions),
    )


def lean(obj: _Object) -> _Object:
    """The object with no labels or annotations, and a Deployment with no template."""
    bare = replace(obj, metadata=replace(obj.metadata, labels={}, annotations={}))
    return replace(bare, spec=replace(obj.spec, template=_NO_TEMPLATE)) if isinstance(obj, Deployment) else bare


class PodInterner:
    """Makes pods share their equal parts. It keeps the most recent, and one that is pushed out is shared less."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._parts: OrderedDict[int, Any] = OrderedDict()
        self._encode = msgspec.msgpack.Encoder().encode
        self._text: Callable[[str], str] = lru_cache(capacity)(str)
        # Their times make most conditions one of a kind, so they have a small pool of their own.
        self._condition = lru_cache(capacity // 10)(self._with_shared_text)

    def share(self, pod: Pod) -> Pod:
        """An equal pod, but for its last-applied annotation and the volumes that scheduling ignores."""
        return Pod(self._metadata(pod.metadata), self._spec(pod.spec), self._status(pod.status))

    def _metadata(self, meta: ObjectMeta) -> ObjectMeta:
        annotations = {key: value for key, value in meta.annotations.items() if key != LAST_APPLIED}
        return replace(
            meta,
            namespace=self._text(meta.namespace),
            labels=self._pooled(meta.labels, self._with_shared_entries),
            annotations=self._pooled(annotations, self._with_shared_entries),
            owner_references=self._pooled(meta.owner_references),
        )

    def _spec(self, spec: PodSpec) -> PodSpec:
        template = self._pooled(replace(spec, node_name="", volumes=()), self._with_shared_parts)
        claimed = tuple(self._pooled(v) if v.ephemeral else v for v in spec.volumes if v.bears_on_scheduling)
        return replace(template, node_name=self._text(spec.node_name), volumes=claimed)

    def _status(self, status: PodStatus) -> PodStatus:
        return replace(
            status,
            phase=self._text(status.phase),
            conditions=tuple(map(self._condition, status.conditions)),
            container_statuses=self._pooled(status.container_statuses),
            init_container_statuses=self._pooled(status.init_container_statuses),
            resources=self._pooled(status.resources),
            allocated_resources=self._pooled(status.allocated_resources),
        )

    def _with_shared_parts(self, spec: PodSpec) -> PodSpec:
        return replace(spec, **{name: self._pooled(getattr(spec, name)) for name in _SPEC_PARTS})

    def _with_shared_entries(self, entries: dict[str, str]) -> dict[str, str]:
        return {self._text(key): self._text(value) if len(value) < 64 else value for key, value in entries.items()}

    def _with_shared_text(self, condition: Condition) -> Condition:
        text = self._text
        return replace(
            condition, type=text(condition.type), status=text(condition.status), reason=text(condition.reason)
        )

    def _pooled(self, part: _Part, prepare: Callable[[_Part], _Part] | None = None) -> _Part:
        if part is None or part == ():
            return part
        key = hash(self._encode(part))  # parts hold dicts, which have no hash of their own
        known: _Part | None = self._parts.get(key)
        if known is not None and known == part:
            self._parts.move_to_end(key)
            return known
        part = self._parts[key] = prepare(part) if prepare else part
        if len(self._parts) > self._capacity:
            self._parts.popitem(last=False)
        return part
