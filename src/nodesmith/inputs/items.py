"""An object of the input, in its written and its typed form, and the checks that its type leaves out."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, cast

import msgspec

from nodesmith.api.buffer import CapacityBuffer, PodTemplateObject
from nodesmith.api.core.autoscalers import Autoscaler, ScaledObject, Trigger
from nodesmith.api.core.cron_jobs import CronJob
from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pod_defaults import LimitRange, RuntimeClass
from nodesmith.api.core.pods import Pod, PodSpec, PodStatus, PodTemplate, ResourceRequirements
from nodesmith.api.core.quantity import Quantity, parse_quantity
from nodesmith.api.core.workloads import PodDisruptionBudget, ResourceQuota
from nodesmith.api.cron import parse_time_zone, parse_zoned
from nodesmith.api.karpenter import READY, KwokNodeClass, NodeClaim, NodeClass
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import ConditionedStatus, Json, Object
from nodesmith.api.unstructured import merged, without_nulls
from nodesmith.api.unsupported import read_object
from nodesmith.files.documents import Step
from nodesmith.files.faults import fault
from nodesmith.files.manifests import Manifest

Warn = Callable[[str], None]

_READY_CLASS = {"conditions": [{"type": READY, "status": "True", "reason": READY}]}
_POD_SPEC_PATHS: dict[str, tuple[str, ...]] = {
    "Pod": ("spec",),
    "PodTemplate": ("template", "spec"),
    "CronJob": ("spec", "jobTemplate", "spec", "template", "spec"),
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job"), ("spec", "template", "spec")),
}


@dataclass(frozen=True)
class InputObject:
    """An object of the input: its manifest, its kind, and its typed form."""

    manifest: Manifest
    kind: Kind[Object]
    view: Object
    class_assumed: bool = False
    """For a pool: that the class it now refers to is not expected in the input."""

    @property
    def key(self) -> str:
        meta = self.view.metadata
        return f"{meta.namespace or 'default'}/{meta.name}" if self.kind.namespaced else meta.name

    def edited(self, patch: Json) -> "InputObject":
        return self.derived(self.kind, merged(self.manifest.body, patch))

    def derived(self, kind: Kind[Object], body: Json) -> "InputObject":
        """Returns an object that this one implies. Its errors are reported at this one's place in the files."""
        if not isinstance(body, dict):
            raise fault(self.manifest, (), f"its {kind.name}: expected a mapping")
        body = without_nulls(body) | {"apiVersion": kind.api_version, "kind": kind.name}
        try:
            return InputObject(replace(self.manifest, body=body), kind, read_object(kind.type, body))
        except msgspec.ValidationError as error:
            raise fault(self.manifest, (), f"its {kind.name}: {error}") from None


def of_kind(items: Iterable[InputObject], kind: Kind[T]) -> Iterator[tuple[InputObject, T]]:
    return ((item, cast(T, item.view)) for item in items if item.kind is kind)


def pod_spec_path(body: Json) -> tuple[str, ...] | None:
    """Returns the path of the pod spec in one of Kubernetes' own workloads, and None for anything else."""
    built_in = body.get("apiVersion") in ("v1", "apps/v1", "batch/v1")
    return _POD_SPEC_PATHS.get(str(body.get("kind"))) if built_in else None


def ready_class(item: InputObject) -> InputObject:
    assert isinstance(item.view, NodeClass)
    return item if item.view.status.condition(READY) else item.edited({"status": _READY_CLASS})


Check = tuple[tuple[Step, ...], Callable[[Any], object], object]
"""A field's path, a function that raises ValueError for a bad value, and the value."""


def first_problem(view: Object) -> tuple[tuple[Step, ...], str] | None:
    """Returns the path of the first bad quantity, count or time, and what is wrong with it."""
    for path, check, value in (*_times(view), *_amounts(view), *_rules(view)):
        try:
            check(value)
        except ValueError as error:
            return path, str(error)
    return None


def check_time(moment: datetime | None) -> None:
    if moment and (moment.tzinfo is None or not 1 < moment.year < 9000):
        raise ValueError(f"{moment.isoformat()} needs a time zone, such as Z, and a year before 9000")


def _amounts(view: Object) -> Iterator[Check]:
    if isinstance(view, Pod):
        yield from _of_pod_spec(view.spec, "spec")
        yield from _of_pod_status(view.status)
    elif isinstance(view, Node | NodeClaim):
        yield from _quantities(view.status.capacity, "status", "capacity")
        yield from _quantities(view.status.allocatable, "status", "allocatable")
    elif isinstance(view, KwokNodeClass):
        yield ("spec", "nodeRegistrationDelay"), parse_duration, view.spec.node_registration_delay
    elif isinstance(view, PodDisruptionBudget):
        yield ("spec", "minAvailable"), _count_or_share, view.spec.min_available
        yield ("spec", "maxUnavailable"), _count_or_share, view.spec.max_unavailable
    elif isinstance(view, ResourceQuota):
        yield from _quantities(view.spec.hard, "spec", "hard")
    elif isinstance(view, CapacityBuffer):
        yield ("spec", "replicas"), _not_negative, view.spec.replicas or 0
        yield ("spec", "percentage"), _not_negative, view.spec.percentage or 0
        yield from _quantities(view.spec.limits, "spec", "limits")
    elif isinstance(view, PodTemplateObject):
        yield ("template",), _has_containers, view.template.spec
        yield from _of_pod_spec(view.template.spec, "template", "spec")
    elif isinstance(view, CronJob):
        yield from _of_workload(view.spec.job_template.spec, "spec", "jobTemplate", "spec")
    elif (spec := getattr(view, "spec", None)) and isinstance(getattr(spec, "template", None), PodTemplate):
        yield from _of_workload(spec, "spec")


def _rules(view: Object) -> Iterator[Check]:
    """Yields the checks of what scales, schedules or admits pods."""
    if isinstance(view, Autoscaler):
        yield from _of_autoscaler(view)
    elif isinstance(view, LimitRange):
        for index, rule in enumerate(view.spec.limits):
            for name in ("min", "max", "default", "defaultRequest", "maxLimitRequestRatio"):
                yield from _quantities(msgspec.to_builtins(rule).get(name), "spec", "limits", index, name)
    elif isinstance(view, RuntimeClass):
        yield from _quantities(view.overhead.pod_fixed, "overhead", "podFixed")
    elif isinstance(view, CronJob):
        yield ("spec", "timeZone"), parse_time_zone, view.spec.time_zone or "UTC"
        yield ("spec", "schedule"), partial(parse_zoned, zone=""), view.spec.schedule


def _of_workload(spec: Any, *path: Step) -> Iterator[Check]:
    yield from _of_pod_spec(spec.template.spec, *path, "template", "spec")
    for name in ("replicas", "parallelism", "completions"):
        yield (*path, name), _not_negative, getattr(spec, name, None) or 0


def _of_autoscaler(view: Autoscaler) -> Iterator[Check]:
    is_keda = isinstance(view, ScaledObject)
    yield ("spec", "minReplicaCount" if is_keda else "minReplicas"), _in_order, view.bounds
    if isinstance(view, ScaledObject):
        yield ("spec", "idleReplicaCount"), _not_negative, view.spec.idle_replica_count or 0
        yield ("spec", "cooldownPeriod"), _in_order, (view.spec.cooldown_period, 2**31 - 1)
        for index, trigger in enumerate(view.spec.triggers):
            if trigger.type == "cron":
                yield ("spec", "triggers", index, "metadata"), Trigger.window, trigger


def _times(view: Object) -> Iterator[Check]:
    meta, status = view.metadata, getattr(view, "status", None)
    yield ("metadata", "creationTimestamp"), check_time, meta.creation_timestamp
    yield ("metadata", "deletionTimestamp"), check_time, meta.deletion_timestamp
    yield ("status", "startTime"), check_time, getattr(status, "start_time", None)
    yield ("status", "lastScheduleTime"), check_time, getattr(status, "last_schedule_time", None)
    yield ("status", "lastSuccessfulTime"), check_time, getattr(status, "last_successful_time", None)
    yield ("status", "lastPodEventTime"), check_time, getattr(status, "last_pod_event_time", None)
    for index, condition in enumerate(status.conditions if isinstance(status, ConditionedStatus) else ()):
        yield ("status", "conditions", index, "lastTransitionTime"), check_time, condition.last_transition_time


def _of_pod_spec(spec: PodSpec, *path: Step) -> Iterator[Check]:
    for name, containers in (("containers", spec.containers), ("initContainers", spec.init_containers)):
        for index, container in enumerate(containers):
            yield from _sizes(container.resources, *path, name, index)
    yield from _sizes(spec.resources, *path)
    yield from _quantities(spec.overhead, *path, "overhead")


def _of_pod_status(status: PodStatus) -> Iterator[Check]:
    yield from _sizes(status.resources, "status")
    yield from _quantities(status.allocated_resources, "status", "allocatedResources")
    both = ("containerStatuses", status.container_statuses), ("initContainerStatuses", status.init_container_statuses)
    for name, containers in both:
        for index, container in enumerate(containers):
            yield from _sizes(container.resources, "status", name, index)
            yield from _quantities(container.allocated_resources, "status", name, index, "allocatedResources")


def _sizes(sizes: ResourceRequirements | None, *path: Step) -> Iterator[Check]:
    if sizes:
        yield from _quantities(sizes.requests, *path, "resources", "requests")
        yield from _quantities(sizes.limits, *path, "resources", "limits")


def _quantities(amounts: Mapping[str, Quantity] | None, *path: Step) -> Iterator[Check]:
    return (((*path, resource), _quantity, amount) for resource, amount in (amounts or {}).items())


def _quantity(amount: Quantity) -> None:
    _not_negative(parse_quantity(str(amount), "cpu"))  # in thousandths, or -500m would round up to 0


def _has_containers(spec: PodSpec) -> None:
    if not spec.containers:
        raise ValueError("it has no spec.containers; write the pod under template, at the top level of the object")


def _not_negative(count: int) -> None:
    if count < 0:
        raise ValueError("it must not be negative")


def _in_order(bounds: tuple[int, int]) -> None:
    if not 0 <= bounds[0] <= bounds[1]:
        raise ValueError(f"it must be from 0 to the maximum, which is {bounds[1]}")


def _count_or_share(limit: int | str | None) -> None:
    if isinstance(limit, int):
        _not_negative(limit)
    elif limit is not None and not re.fullmatch(r"(100|[0-9][0-9]?)%", limit):
        raise ValueError(f"{limit!r} is neither a whole number without quotes nor a percentage such as 25%")
