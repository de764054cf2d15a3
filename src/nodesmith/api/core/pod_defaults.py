"""LimitRanges and RuntimeClasses, and what admission makes of a new pod under them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import field

from nodesmith.api.core.quantity import CPU, Quantity, Resources, format_quantity, parse_quantity, parse_resources
from nodesmith.api.core.taints import Toleration
from nodesmith.api.meta import Json, Object, Record

Amounts = dict[str, Quantity]
_CONTAINER_LISTS = ("containers", "initContainers")


class LimitRule(Record, frozen=True):
    """One of a LimitRange's `limits`."""

    type: str = ""
    min: Amounts = field(default_factory=dict)
    max: Amounts = field(default_factory=dict)
    default: Amounts = field(default_factory=dict)
    default_request: Amounts = field(default_factory=dict)
    max_limit_request_ratio: Amounts = field(default_factory=dict)


class LimitRangeSpec(Record, frozen=True):
    """The spec of a LimitRange."""

    limits: tuple[LimitRule, ...] = ()


class LimitRange(Object, frozen=True):
    """A Kubernetes LimitRange."""

    spec: LimitRangeSpec = LimitRangeSpec()


class RuntimeOverhead(Record, frozen=True):
    """What a runtime takes for each pod."""

    pod_fixed: Amounts = field(default_factory=dict)


class RuntimeScheduling(Record, frozen=True):
    """The nodes that have a runtime."""

    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[Toleration, ...] = ()


class RuntimeClass(Object, frozen=True):
    """A Kubernetes RuntimeClass."""

    overhead: RuntimeOverhead = RuntimeOverhead()
    scheduling: RuntimeScheduling = RuntimeScheduling()


def with_defaults(spec: Json, ranges: Sequence[LimitRange], runtime: RuntimeClass | None) -> Json:
    """Returns a pod's spec as admission leaves it. Raises ValueError, with the reason, if the pod is refused.

    `ranges` are those of its namespace. Applying it to its own result changes nothing.
    """
    if ranges:
        lists = (part for part in _CONTAINER_LISTS if part in spec)
        spec = spec | {part: [_sized(container, ranges) for container in spec[part]] for part in lists}
        for limit_range in ranges:
            for problem in _breaches(spec, limit_range):
                raise ValueError(f"under LimitRange {limit_range.name}, {problem}")
    return _on_runtime(spec, runtime) if runtime else spec


def _sized(container: Json, ranges: Sequence[LimitRange]) -> Json:
    resources = container.get("resources", {})
    limits = resources.get("limits", {})
    requests = limits | resources.get("requests", {})  # a container's own limit comes before any default
    for limit_range in ranges:
        for rule in reversed(limit_range.spec.limits):
            if rule.type == "Container":
                limits = rule.max | rule.default | limits
                requests = rule.min | rule.max | rule.default | rule.default_request | requests
    return container | {"resources": resources | {"requests": requests, "limits": limits}}


class _Size(NamedTuple):
    whose: str
    requests: Resources
    limits: Resources


def _breaches(spec: Json, limit_range: LimitRange) -> Iterator[str]:
    containers = [c for part in _CONTAINER_LISTS for c in spec.get(part, ())]
    sizes = [_Size(f"container {c.get('name', '')}", _side(c, "requests"), _side(c, "limits")) for c in containers]
    for whose, requests, limits in sizes:
        for name in (name for name, limit in limits.items() if requests[name] > limit):
            asked, limit = (format_quantity(side[name], name) for side in (requests, limits))
            yield f"{whose} requests {asked} {name}, which is above its limit of {limit}"
    for rule in limit_range.spec.limits:
        if rule.type == "Container":
            yield from (problem for size in sizes for problem in _outside(rule, size))
        elif rule.type == "Pod":
            yield from _outside(rule, _Size("the pod", _of_pod(spec, "requests"), _of_pod(spec, "limits")))


def _side(sized: Json, side: str) -> Resources:
    return parse_resources(sized.get("resources", {}).get(side, {}))


def _of_pod(spec: Json, side: str) -> Resources:
    """Returns the pod's own figure, or else the most that its containers have at one time."""
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers", ()):
        moment = running + Counter(_side(container, side))
        peak |= moment
        running = moment if container.get("restartPolicy") == "Always" else running
    total = sum((Counter(_side(container, side)) for container in spec.get("containers", ())), running)
    return dict(total | peak) | _side(spec, side)


def _outside(rule: LimitRule, size: _Size) -> Iterator[str]:
    whose, requests, limits = size
    for name, least in rule.min.items():
        if requests.get(name, 0) < parse_quantity(least, name):
            yield f"{whose} must request {least} {name} or more"
    for name, most in rule.max.items():
        if name not in limits or max(limits[name], requests.get(name, 0)) > parse_quantity(most, name):
            yield f"{whose} must have a limit of {most} {name} or less"
    for name, ratio in rule.max_limit_request_ratio.items():
        in_thousandths = parse_quantity(ratio, CPU)
        if not limits.get(name) or 1000 * limits[name] > in_thousandths * requests.get(name, 0):
            yield f"{whose} must have a {name} limit of at most {ratio} times its request"


def _on_runtime(spec: Json, runtime: RuntimeClass) -> Json:
    own, scheduling = spec.get("nodeSelector", {}), runtime.scheduling
    for key, value in scheduling.node_selector.items():
        if own.get(key, value) != value:
            raise ValueError(f"RuntimeClass {runtime.name} selects {key}={value}, and the pod {key}={own[key]}")
    tolerations = spec.get("tolerations", [])
    more = [added for added in msgspec.to_builtins(scheduling.tolerations) if added not in tolerations]
    parts = {
        "nodeSelector": own | scheduling.node_selector,
        "tolerations": [*tolerations, *more],
        "overhead": runtime.overhead.pod_fixed,
    }
    return spec | {name: part for name, part in parts.items() if part}
