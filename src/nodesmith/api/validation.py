"""What makes a NodePool unusable, whether or not an API server has checked it against the CRD.

Budgets are left out: a bad one stops disruption, not provisioning.
"""

from collections.abc import Iterator
from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.core.duration import NEVER, parse_duration
from nodesmith.api.core.quantity import Quantity, parse_quantity
from nodesmith.api.core.selectors import COMPARISONS, Requirement, key_problem, label_integer, value_problem
from nodesmith.api.core.taints import NO_EXECUTE, NO_SCHEDULE, PREFER_NO_SCHEDULE, Taint, among
from nodesmith.api.karpenter import ClaimTemplateMeta, ClaimTemplateSpec, NodePool

OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", *COMPARISONS)
EFFECTS = (NO_SCHEDULE, PREFER_NO_SCHEDULE, NO_EXECUTE)
CONSOLIDATION_POLICIES = ("WhenEmpty", "WhenEmptyOrUnderutilized", "Balanced")
CAPACITY_TYPES = (keys.ON_DEMAND, keys.SPOT, keys.RESERVED)
MOST_MIN_VALUES = 50
MOST_ANNOTATION_BYTES = 256 * 1024

_Checks = Iterator[tuple[str, str]]
"""Pairs of a field and its problem, which is empty if it has none."""


def pool_problems(pool: NodePool) -> list[str]:
    """Returns one message for each fault, starting with the field's path."""
    return [f"{path}: {problem}" for path, problem in _check_pool(pool) if problem]


def _check_pool(pool: NodePool) -> _Checks:
    spec = pool.spec
    yield "metadata.name", value_problem(pool.name)  # it becomes a label on every node
    yield from _within("spec.template.metadata", _check_metadata(spec.template.metadata))
    yield from _within("spec.template.spec", _check_template(spec.template.spec))
    yield "spec.disruption.consolidateAfter", _duration_problem(spec.disruption.consolidate_after, NEVER)
    yield "spec.disruption.consolidationPolicy", _one_of(spec.disruption.consolidation_policy, CONSOLIDATION_POLICIES)
    for resource, limit in spec.limits.items():
        yield f"spec.limits[{resource}]", _quantity_problem(limit)


def _quantity_problem(limit: Quantity) -> str:
    try:
        return f"{limit} is negative" if parse_quantity(str(limit)) < 0 else ""
    except ValueError as error:
        return str(error)


def _check_metadata(meta: ClaimTemplateMeta) -> _Checks:
    for key, value in (meta.labels or {}).items():
        yield f"labels[{key}]", _label_key_problem(key) or value_problem(value)
    annotations = meta.annotations or {}
    for key in annotations:
        yield f"annotations[{key}]", key_problem(key.lower())
    if sum(len((key + value).encode()) for key, value in annotations.items()) > MOST_ANNOTATION_BYTES:
        yield "annotations", "a node can carry at most 256 KiB of annotations"


def _check_template(spec: ClaimTemplateSpec) -> _Checks:
    ref = spec.node_class_ref
    for field, text in (("group", ref.group), ("kind", ref.kind), ("name", ref.name)):
        yield f"nodeClassRef.{field}", "" if text else "it is required"
    if "/" in ref.group:
        yield "nodeClassRef.group", f"{ref.group!r} must be a group alone, with no version"
    yield "nodeClassRef.name", value_problem(ref.name)  # it becomes a label too
    for position, requirement in enumerate(spec.requirements):
        yield from _within(f"requirements[{position}]", check_requirement(requirement))
    earlier: list[Taint] = []
    for field, taints in (("taints", spec.taints), ("startupTaints", spec.startup_taints)):
        for position, taint in enumerate(taints or ()):
            yield from _within(f"{field}[{position}]", _check_taint(taint, earlier))
            earlier.append(taint)
    yield "expireAfter", _duration_problem(spec.expire_after, NEVER)
    yield "terminationGracePeriod", _duration_problem(spec.termination_grace_period, None)


def check_requirement(requirement: Requirement, also_allowed: str | None = None) -> _Checks:
    """Checks one requirement. `also_allowed` is a reserved key that may be used."""
    operator, values, least = requirement.operator, requirement.values, requirement.min_values
    yield "key", "" if requirement.key == also_allowed else _label_key_problem(requirement.key)
    yield "operator", _one_of(operator, OPERATORS)
    if operator in COMPARISONS:
        bound = label_integer(values[0]) if len(values) == 1 else None
        if bound is None or bound < 0:
            yield "values", f"{operator} takes exactly one whole number, 0 or more"
            return
    for position, value in enumerate(values):
        yield f"values[{position}]", value_problem(value)
    if least is not None and not 1 <= least <= MOST_MIN_VALUES:
        yield "minValues", f"{least} is not between 1 and {MOST_MIN_VALUES}"
    if operator == "In":
        on_capacity = requirement.key == keys.CAPACITY_TYPE
        usable = {value for value in values if value in CAPACITY_TYPES or not on_capacity}
        if not usable:
            yield "values", "In needs at least one " + (f"of {', '.join(CAPACITY_TYPES)}" if on_capacity else "value")
        elif len(usable) < (least or 0):
            yield "minValues", f"it asks for {least} values, but the list has only {len(usable)} that can be used"


def _check_taint(taint: Taint, earlier: list[Taint]) -> _Checks:
    yield "key", key_problem(taint.key)
    yield "value", value_problem(taint.value)
    yield "effect", _one_of(taint.effect, EFFECTS)
    if among(taint, earlier):
        yield "key", f"{taint.key} appears twice with the effect {taint.effect}, counting taints and startupTaints"


def _label_key_problem(key: str) -> str:
    domain = key.partition("/")[0] if "/" in key else ""
    if key == keys.HOSTNAME or (f".{domain}".endswith(".karpenter.sh") and key != keys.CAPACITY_TYPE):
        return f"{key} is reserved, and a pool may not set or require it"
    return key_problem(key)


def _duration_problem(text: str | None, unlimited: str | None) -> str:
    if text is None or text == unlimited:
        return ""
    try:
        return f"{text!r} is negative" if parse_duration(text) < timedelta(0) else ""
    except ValueError as error:
        return str(error)


def _one_of(value: str, allowed: tuple[str, ...]) -> str:
    return "" if value in allowed else f"{value!r} is not one of {', '.join(allowed)}"


def _within(path: str, checks: _Checks) -> _Checks:
    return ((f"{path}.{field}", problem) for field, problem in checks)
