"""The API server's defaults, checks and webhooks, as far as they bear on nodes. No function changes its arguments."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.core.quantity import Quantity, parse_resources
from nodesmith.api.core.taints import NO_EXECUTE, NO_SCHEDULE
from nodesmith.api.core.workloads import ReplicaSet
from nodesmith.api.kinds import DEPLOYMENT, PRIORITY_CLASS, REPLICA_SET, Kind
from nodesmith.api.meta import Json, Object
from nodesmith.inputs.objects import NAMESPACE_LABEL, default_storage_class, priority_class_for
from nodesmith.inputs.workloads import SHAPE_ONLY
from nodesmith.kube.port import Refused

Lookup = Callable[[Kind[Object]], Iterable[Any]]
"""Gives the typed objects of a kind."""

_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_LABEL_PART = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_REASON = re.compile(r"([A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?)?")
_CONDITION_FIELDS: dict[Kind[Object], tuple[str, ...]] = {
    kinds.NODE_CLAIM: ("type", "status", "lastTransitionTime"),
    kinds.NODE_POOL: ("type", "status", "lastTransitionTime", "reason", "message"),
}
_MUTABLE_IN_PODS = ("tolerations", "schedulingGates", "activeDeadlineSeconds")
_WITHOUT_GENERATION = (kinds.NODE, kinds.NAMESPACE, kinds.EVENT, kinds.VOLUME, kinds.VOLUME_CLAIM)
_FIRST_STATUS: dict[Kind[Object], Json] = {
    kinds.POD: {"phase": "Pending"},
    kinds.VOLUME_CLAIM: {"phase": "Pending"},
    kinds.NAMESPACE: {"phase": "Active"},
}


def invalid(kind: Kind[Object], body: Json, problem: str) -> Refused:
    name = meta.get("name", "") if isinstance(meta := body.get("metadata"), dict) else ""
    return Refused(f'{kind.name} "{name}" is invalid: {problem}', 422)


def has_generation(kind: Kind[Object]) -> bool:
    return kind not in _WITHOUT_GENERATION and kind.group not in ("storage.k8s.io", "coordination.k8s.io")


def is_custom(kind: Kind[Object]) -> bool:
    return "." in kind.group and not kind.group.endswith(".k8s.io")


def admit(kind: Kind[Object], body: Json, lookup: Lookup) -> Json:
    """Returns what the server makes of a new object. Only a Node may bring its own status."""
    if kind is kinds.NODE:
        return _new_node(body)
    body = {name: part for name, part in body.items() if name != "status"}
    if kind in _FIRST_STATUS:
        body["status"] = _FIRST_STATUS[kind]
    if kind is kinds.POD:
        body["spec"] = _new_pod_spec(body, lookup)
        if body["spec"].get("schedulingGates"):
            gated = {"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}
            body["status"] = body["status"] | {"conditions": [gated]}
    elif kind is kinds.VOLUME_CLAIM and (default := default_storage_class(lookup(kinds.STORAGE_CLASS))):
        body["spec"] = {"storageClassName": default} | body.get("spec", {})
    return body


def with_defaults(kind: Kind[Object], body: Json) -> Json:
    """Returns the defaults that hold for every version of an object."""
    meta = {name: value for name, value in body["metadata"].items() if value or value == 0}
    if kind is kinds.NAMESPACE:
        meta["labels"] = meta.get("labels", {}) | {NAMESPACE_LABEL: meta["name"]}
    body = body | {"metadata": meta}
    if kind is kinds.NODE:
        body["spec"] = {name: value for name, value in body.get("spec", {}).items() if value}
    elif kind is kinds.NODE_CLAIM and "expireAfter" not in body.get("spec", {}):
        body["spec"] = body.get("spec", {}) | {"expireAfter": "720h"}
    elif kind is kinds.KWOK_NODE_CLASS and "status" not in body:
        ready = {"type": "Ready", "status": "True", "reason": "Ready", "message": ""}
        body["status"] = {"conditions": [ready | {"lastTransitionTime": "2024-01-01T01:01:01Z"}]}
    return body


def check(kind: Kind[Object], old: Json | None, new: Json) -> None:
    """Raises Refused for an invalid object or change. The body is already known to have the right types."""
    try:
        _check_metadata(kind, old["metadata"] if old else {}, new["metadata"])
        if old is None or old.get("spec") is not new.get("spec"):
            if SHAPE_ONLY not in new["metadata"].get("annotations", ()):  # a snapshot leaves out its template
                _check_spec(kind, new.get("spec", {}))
            if old is not None:
                _check_immutable(kind, old.get("spec", {}), new.get("spec", {}))
    except ValueError as error:
        raise invalid(kind, new, str(error)) from None


def check_status(kind: Kind[Object], body: Json) -> None:
    """Raises Refused for conditions that break the CRDs' rules."""
    if kind not in _CONDITION_FIELDS:
        return
    for condition in body.get("status", {}).get("conditions", ()):
        if missing := [name for name in _CONDITION_FIELDS[kind] if name not in condition]:
            raise invalid(kind, body, f"status.conditions: {missing[0]} is required")
        reason = condition.get("reason", "")
        if condition["status"] not in ("True", "False", "Unknown") or not _REASON.fullmatch(reason):
            raise invalid(kind, body, f"status.conditions: {condition['type']} has a malformed status or reason")


def _check_metadata(kind: Kind[Object], old: Json, new: Json) -> None:
    name = new.get("name", "")
    # RBAC objects and events may have colons and capitals in their names.
    if not old and not (name and (kind.type is Object or (len(name) <= 253 and _NAME.fullmatch(name)))):
        raise ValueError("metadata.name: must be lower-case letters, digits, '-' and '.'")
    if new.get("labels") is not old.get("labels"):
        for key, value in new.get("labels", {}).items():
            if not _is_label(key, value):
                raise ValueError(f"metadata.labels: {key}={value} is not a valid label")
    if old and sum(bool(owner.get("controller")) for owner in new.get("ownerReferences", ())) > 1:
        raise ValueError("metadata.ownerReferences: only one reference can have controller set to true")
    if "deletionTimestamp" in old and not set(new.get("finalizers", ())) <= set(old.get("finalizers", ())):
        raise ValueError("metadata.finalizers: none can be added to an object that is being deleted")


@lru_cache(maxsize=4096)
def _is_label(key: str, value: str) -> bool:
    prefix, slash, name = key.rpartition("/")
    well_named = _LABEL_PART.fullmatch(name) and (not slash or _NAME.fullmatch(prefix))
    return bool(well_named and (not value or _LABEL_PART.fullmatch(value)))


def _check_spec(kind: Kind[Object], spec: Json) -> None:
    if kind is kinds.NODE:
        taints = [(taint.get("key"), taint.get("effect")) for taint in spec.get("taints", ())]
        if len(set(taints)) < len(taints):
            raise ValueError("spec.taints: must be unique by key and effect")
    elif kind is kinds.POD:
        _check_containers(spec, "spec")
    elif kind.group == "apps" or kind is kinds.JOB:
        _check_containers(spec.get("template", {}).get("spec", {}), "spec.template.spec")
        if spec.get("replicas", 0) < 0:
            raise ValueError("spec.replicas: must not be negative")
        for strategy in ("strategy", "updateStrategy"):
            for name, limit in spec.get(strategy, {}).get("rollingUpdate", {}).items():
                if not _is_count_or_share(limit, most="[0-9]+"):
                    raise ValueError(f"spec.{strategy}.rollingUpdate.{name}: must be a number or a percentage")
    elif kind is kinds.QUOTA:
        _check_quota(spec)
    elif kind is kinds.PDB:
        limits = [spec[name] for name in ("minAvailable", "maxUnavailable") if spec.get(name) is not None]
        if len(limits) > 1 or not all(_is_count_or_share(limit) for limit in limits):
            raise ValueError("spec: takes one of minAvailable and maxUnavailable, as a number or a percentage")


def _check_quota(spec: Json) -> None:
    try:
        parse_resources(msgspec.convert(spec.get("hard", {}), dict[str, Quantity]))
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"spec.hard: {error}") from None
    try:
        msgspec.convert(spec.get("scopeSelector", {}), dict[str, list[dict[str, str | list[str]]]])
    except msgspec.ValidationError as error:
        raise ValueError(f"spec.scopeSelector: {error}") from None


def _is_count_or_share(limit: int | str, most: str = "100") -> bool:
    return limit >= 0 if isinstance(limit, int) else bool(re.fullmatch(rf"({most}|[0-9][0-9]?)%", str(limit)))


def _check_containers(spec: Json, path: str) -> None:
    if not spec.get("containers"):
        raise ValueError(f"{path}.containers: required")
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        if not isinstance(container.get("image", ""), str):
            raise ValueError(f"{path}.containers[{container.get('name')}].image: expected text")
        for side in ("requests", "limits"):
            try:
                parse_resources(container.get("resources", {}).get(side, {}))
            except ValueError as error:
                raise ValueError(f"{path}.containers[{container.get('name')}].resources.{side}: {error}") from None


def _check_immutable(kind: Kind[Object], old: Json, new: Json) -> None:
    if kind is kinds.NODE_CLAIM and old != new:
        raise ValueError("spec: is immutable")
    if kind is kinds.NODE and old.get("providerID") not in (None, new.get("providerID")):
        raise ValueError("spec.providerID: cannot be changed once it is set")
    if kind is kinds.POD:
        for name in old | new:
            if name not in _MUTABLE_IN_PODS and old.get(name) != new.get(name):
                raise ValueError(f"spec.{name}: cannot be changed in a pod")


def _new_node(body: Json) -> Json:
    spec, status = body.get("spec", {}), body.get("status", {})
    taints = spec.get("taints") or []
    if not any((taint.get("key"), taint.get("effect")) == (keys.NOT_READY, NO_SCHEDULE) for taint in taints):
        taints = [*taints, {"key": keys.NOT_READY, "effect": NO_SCHEDULE}]
    return body | {"spec": spec | {"taints": taints}, "status": {"allocatable": status.get("capacity", {})} | status}


def _new_pod_spec(body: Json, lookup: Lookup) -> Json:
    spec: Json = body.get("spec", {}) | _priority(body, lookup)
    for part in ("containers", "initContainers"):
        if part in spec:
            spec[part] = [_new_container(container, spec.get("hostNetwork", False)) for container in spec[part]]
    tolerations = spec.get("tolerations", [])
    spec["tolerations"] = tolerations + [
        {"key": key, "operator": "Exists", "effect": NO_EXECUTE, "tolerationSeconds": 300}
        for key in (keys.NOT_READY, keys.UNREACHABLE)
        if not any(t.get("key", "") in ("", key) and t.get("effect", "") in ("", NO_EXECUTE) for t in tolerations)
    ]
    return spec


def _new_container(container: Json, host_network: bool) -> Json:
    resources = container.get("resources", {})
    if limits := resources.get("limits"):
        container = container | {"resources": resources | {"requests": limits | resources.get("requests", {})}}
    if host_network and "ports" in container:
        container = container | {"ports": [{"hostPort": p.get("containerPort", 0)} | p for p in container["ports"]]}
    return container


def _priority(body: Json, lookup: Lookup) -> Json:
    name = body.get("spec", {}).get("priorityClassName", "")
    if found := priority_class_for(name, lookup(PRIORITY_CLASS)):
        return {"priorityClassName": found.name, "priority": found.value, "preemptionPolicy": found.preemption_policy}
    if name:
        raise Refused(f'pod "{body["metadata"]["name"]}" is forbidden: there is no PriorityClass named {name}', 403)
    return {}


Target = tuple[Kind[Object], str]
"""The kind and key of a workload or a namespace."""


@dataclass(frozen=True, eq=False)
class _Rule:
    target: Target | None
    requests: Mapping[str, Quantity] | None  # None refuses the pod


class AdmissionWebhooks:
    """The webhooks that review pods. Each method adds one, and returns a function that ends it."""

    def __init__(self, replica_sets: Mapping[str, ReplicaSet]) -> None:
        self._replica_sets = replica_sets
        self._rules: list[_Rule] = []
        self._unpatchable: list[Target | None] = []

    def refuse(self, target: Target | None = None) -> Callable[[], None]:
        return self._add(_Rule(target, None))

    def enlarge(self, requests: Mapping[str, Quantity], target: Target | None = None) -> Callable[[], None]:
        """Sets these requests on the first container. A DaemonSet's pods get them only if it is the target."""
        return self._add(_Rule(target, requests))

    def refuse_patches(self, target: Target | None = None) -> Callable[[], None]:
        self._unpatchable.append(target)
        return partial(self._unpatchable.remove, target)

    def review_patch(self, body: Json) -> None:
        meta = body["metadata"]
        for target in self._unpatchable:
            if target in (None, (kinds.NAMESPACE, meta["namespace"])) or self._is_named(meta, target):
                policy = "ValidatingAdmissionPolicy 'fixed-pods' with binding 'fixed-pods'"
                raise Refused(f'pods "{meta["name"]}" is forbidden: {policy} denied request: pods may not change', 403)

    def _is_named(self, meta: Json, target: Target | None) -> bool:
        return target is not None and (target[0].name, target[1]) in self._owners(meta)

    def _add(self, rule: _Rule) -> Callable[[], None]:
        self._rules.append(rule)
        return partial(self._rules.remove, rule)

    def review(self, body: Json) -> Json:
        for rule in self._rules:
            named = self._is_named(body["metadata"], rule.target)
            if not named and rule.target not in (None, (kinds.NAMESPACE, body["metadata"]["namespace"])):
                continue
            if rule.requests is None:
                raise Refused("admission denied the request to create a pod", 403)
            if named or all(kind != kinds.DAEMON_SET.name for kind, _ in self._owners(body["metadata"])):
                body = _with_requests(body, rule.requests)
        return body

    def _owners(self, meta: Json) -> list[tuple[str, str]]:
        namespace = meta["namespace"]
        owners = [(owner["kind"], f"{namespace}/{owner['name']}") for owner in meta.get("ownerReferences", ())]
        for kind, key in list(owners):
            between = self._replica_sets.get(key) if kind == REPLICA_SET.name else None
            if between and (top := between.controller):
                owners.append((DEPLOYMENT.name, f"{namespace}/{top.name}"))
        return owners


def _with_requests(body: Json, requests: Mapping[str, Quantity]) -> Json:
    if not (containers := body.get("spec", {}).get("containers")):
        return body  # the API server's own checks refuse it
    first, *others = containers
    resources = first.get("resources", {})
    resources = resources | {"requests": resources.get("requests", {}) | dict(requests)}
    if limits := resources.get("limits"):  # a limit may not be below its request
        resources["limits"] = {name: requests.get(name, limit) for name, limit in limits.items()}
    return body | {"spec": body["spec"] | {"containers": [first | {"resources": resources}, *others]}}
