"""What the API server accepts in a NodePool, but the controller cannot use, or can launch nothing from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from datetime import UTC, datetime, timedelta

import numpy as np
from msgspec.structs import replace

from nodesmith.analysis.lint.violations import FORMS, LABEL_KEY, LABEL_TEXT
from nodesmith.api import keys
from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.quantity import NODES, readable_resources
from nodesmith.api.core.selectors import Requirement, one_of
from nodesmith.api.cron import parse_schedule
from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED, ClaimTemplateMeta, Disruption, NodeClassRef, NodePool
from nodesmith.api.pool_settings import PoolSettings, pool_settings
from nodesmith.api.validation import pool_problems
from nodesmith.cluster.catalogue import InstanceType, canonical
from nodesmith.cluster.offerings import OfferingTable
from nodesmith.files.faults import dissect
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.catalogue import InputCatalogue
from nodesmith.inputs.findings import Path, Problem, nearest
from nodesmith.inputs.schemas import definitions
from nodesmith.planning.launch.offering_groups import NodeTemplate, node_templates
from nodesmith.planning.launch.options import NO_TYPES
from nodesmith.planning.rules.budgets import allowance, budget_warnings
from nodesmith.providers import bundled

CLASS_REF = ("spec", "template", "spec", "nodeClassRef")
_ANNOTATIONS = ("metadata", "annotations")
_BUDGETS = ("spec", "disruption", "budgets")
_FIXES = {
    "name": "use a name of at most 63 letters, digits, '-' and '.'",
    "labels": LABEL_KEY,
    "annotations": f"{LABEL_KEY}, and keep the values short",
    "key": f"{LABEL_KEY}, and give each taint once",
    "value": LABEL_TEXT,
    "values": "list only values that the label can have",
    "minValues": "lower minValues, or list more values",
    "limits": "write a quantity of 0 or more",
}
_LEAP_YEAR = datetime(2028, 1, 1, tzinfo=UTC)
_MOST_WINDOWS = 400
_SETTINGS = [keys.OWN_PREFIX + f.name.replace("_", "-") for f in fields(PoolSettings) if f.name != "problems"]
_STATE = [key for key in vars(keys).values() if isinstance(key, str) and key.startswith(keys.OWN_PREFIX)]
_VALUES_SHOWN = 8
_CAPACITY_TYPES = (keys.ON_DEMAND, keys.SPOT, keys.RESERVED)
_NAMES_OF_TYPES = {keys.INSTANCE_TYPE}.union(*(provider.family_labels for provider in bundled.OFFLINE.values()))
_ACCOUNT_LABELS = [key for provider in bundled.OFFLINE.values() for key in provider.account_labels]

Asked = dict[Path, Requirement]


def pool_faults(manifest: Manifest, pool: NodePool) -> Iterator[Problem]:
    for complaint in pool_problems(pool):
        path, problem = dissect(manifest, complaint)
        fix = next((_FIXES[step] for step in map(str, reversed(path)) if step in _FIXES), "correct it")
        yield Problem("NodePoolInvalid", path, f"{problem}; the pool launches nothing", fix)
    yield from _misnamed_class(pool.class_ref)
    yield from _setting_problems(pool)
    yield from _without_headroom(pool)
    for complaint in budget_warnings(pool):
        path, problem = dissect(manifest, complaint)
        yield Problem("BudgetInvalid", path, problem, FORMS.get(str(path[-1]), "correct it"))
    if not allowance(pool, EMPTY, 1, _LEAP_YEAR).problem:
        yield from _closed_budgets(pool)


def _misnamed_class(ref: NodeClassRef) -> Iterator[Problem]:
    """Reports a near miss of a bundled class kind. Any other kind may be another provider's."""
    ours = [(d.api_version.partition("/")[0], d.kind) for d in definitions() if d.kind.endswith("NodeClass")]
    kind = nearest(ref.kind, (kind for _, kind in ours), 0.9)
    if kind and (ref.group, ref.kind) not in ours:
        group = next(group for group, other in ours if other == kind)
        path, problem = (*CLASS_REF, "group" if kind == ref.kind else "kind"), f"{ref.group} has no kind {ref.kind}"
        yield Problem("NodeClassMissing", path, problem, f"use the group {group} and the kind {kind}")


def _without_headroom(pool: NodePool) -> Iterator[Problem]:
    replicas, limit = pool.spec.replicas, readable_resources(pool.spec.limits).get(NODES)
    if replicas and limit is not None and replicas >= limit:
        problem = "a new node must come before an old one goes, so no drifted node is ever replaced"
        short = f"it stops at {limit} of its {replicas} replicas, and " if replicas > limit else ""
        fix = f"raise it to {replicas + 1} or more"
        yield Problem("NoRoomToDrift", ("spec", "limits", NODES), short + problem, fix)


def _closed_budgets(pool: NodePool) -> Iterator[Problem]:
    budgets = pool.spec.disruption.budgets
    for position, budget in enumerate(budgets):
        if budget.duration is not None and not parse_duration(budget.duration):
            path: Path = (*_BUDGETS, position, "duration")
            yield Problem("BudgetInvalid", path, "it lasts no time, so the budget never applies", FORMS["duration"])
    closed: dict[int, list[str]] = {}
    for reason in (EMPTY, UNDERUTILIZED, DRIFTED):
        if (culprit := _always_closed(pool, reason)) is not None:
            closed.setdefault(culprit, []).append(reason)
    for position, reasons in closed.items():
        problem = f"it never lets a node go as {' or '.join(reasons)}"
        fix = "allow 1 node or more, or give it a schedule and a duration: the strictest active budget always wins"
        if budgets[position].schedule is not None:
            problem += ", since a budget of 0 is active at every moment"
            fix = "change the schedules or shorten a duration, so that there is a gap"
        yield Problem("BudgetNeverOpens", (*_BUDGETS, position), problem, fix)


def _always_closed(pool: NodePool, reason: str) -> int | None:
    """Returns the budget to blame, if the allowance is 0 through a whole turn of the schedules."""
    moment, end = _LEAP_YEAR, _LEAP_YEAR + _turn(pool)
    for _ in range(_MOST_WINDOWS):
        allowed = allowance(pool, reason, 1, moment)
        if allowed.nodes != 0:
            break
        if allowed.changes_at is None or allowed.changes_at > end:
            return allowed.budget
        moment = allowed.changes_at
    return None


def _turn(pool: NodePool) -> timedelta:
    schedules = [parse_schedule(b.schedule) for b in pool.spec.disruption.budgets if b.schedule is not None]
    if any(len(schedule.days) < 31 or len(schedule.months) < 12 for schedule in schedules):
        return timedelta(days=366)
    return timedelta(days=7 if any(len(schedule.weekdays) < 7 for schedule in schedules) else 1)


def _setting_problems(pool: NodePool) -> Iterator[Problem]:
    # One default is worked out from consolidateAfter, which may be at fault itself.
    for complaint in pool_settings(replace(pool, spec=replace(pool.spec, disruption=Disruption()))).problems:
        key, _, problem = complaint.removeprefix("annotation ").partition(": ")
        yield Problem("BadAnnotation", (*_ANNOTATIONS, key), problem, "correct the value, or remove the annotation")
    for key in pool.metadata.annotations:
        if key.startswith("nodesmith.") and key not in (*_SETTINGS, *_STATE):
            close = nearest(key.rpartition("/")[2], (setting.removeprefix(keys.OWN_PREFIX) for setting in _SETTINGS))
            fix = f"rename it to {keys.OWN_PREFIX}{close}" if close else "remove it"
            yield Problem("BadAnnotation", (*_ANNOTATIONS, key), "there is no such setting", fix)
    template = pool.spec.template.metadata
    for path, entries in (
        (("metadata", "labels"), pool.metadata.labels),
        (("spec", "template", "metadata", "labels"), template.labels),
        (("spec", "template", *_ANNOTATIONS), template.annotations),
    ):
        for key in filter(_SETTINGS.__contains__, entries or ()):
            fix = "move it to the pool's own metadata.annotations"
            yield Problem("MisplacedAnnotation", (*path, key), "the setting has no effect here", fix)


def offering_problems(pool: NodePool, table: OfferingTable, catalogue: InputCatalogue) -> Iterator[Problem]:
    template, missing_labels = pool.spec.template, catalogue.missing_labels
    listed = enumerate(canonical(template.spec.requirements))
    asked: Asked = {("spec", "template", "spec", "requirements", i): requirement for i, requirement in listed}
    for key, value in (template.metadata.labels or {}).items():
        [asked["spec", "template", "metadata", "labels", key]] = canonical([one_of(key, value)])
    yield from (missing_label(path, r.key, table) for path, r in asked.items() if r.key in missing_labels)
    node_template = _launchable_template(pool, asked.values(), table)
    if node_template is None:
        yield _conflict(pool, asked, table)
        return
    for path, requirement in asked.items():
        yield from _unmatched_values(path, requirement, (*catalogue.types, *table.types))
    for key, count in node_template.shortfall(np.flatnonzero(node_template.rows)).items():
        least = node_template.min_values[key]
        path = next(path for path, r in asked.items() if (r.key, r.min_values) == (key, least))
        problem = f"it asks for {least} values of {key}, and the types that the pool allows have {count}"
        yield Problem("MinValues", (*path, "minValues"), problem, f"lower it to {count}, or allow more types")


def _unmatched_values(path: Path, requirement: Requirement, types: Sequence[InstanceType]) -> Iterator[Problem]:
    """Reports mistyped values, which narrow the pool in silence beside one that matches."""
    key, values = requirement.key, requirement.values if requirement.operator == "In" else ()
    if key == keys.CAPACITY_TYPE:
        for value in (value for value in values if value not in _CAPACITY_TYPES):
            fix = f"use {nearest(value, _CAPACITY_TYPES) or ' or '.join(_CAPACITY_TYPES)}"
            yield Problem("UnknownValue", path, f"there is no capacity type {value}", fix)
    elif key in _NAMES_OF_TYPES:
        offered = {type_.name if key == keys.INSTANCE_TYPE else type_.labels.get(key, "") for type_ in types} - {""}
        if offered and (missing := [value for value in values if value not in offered]):
            close = nearest(missing[0], sorted(offered), 0.9)
            fix = f"write {close} for {missing[0]}, if that was meant" if close else "check the spelling"
            yield Problem("ValueNotInCatalogue", path, f"the catalogue has no {', '.join(missing)}", fix)


def missing_label(path: Path, key: str, table: OfferingTable) -> Problem:
    """Reports a label that the catalogue lacks. One in a domain that it does not know is another provider's."""
    domain, known = key.rpartition("/")[0], sorted((*table.keys, *_ACCOUNT_LABELS))
    names = {other.rpartition("/")[2]: other for other in known}
    close = nearest(key.rpartition("/")[2], names, 0.9) if any(k.startswith(f"{domain}/") for k in known) else None
    if close and names[close] != key:
        return Problem("UnknownLabel", path, f"no instance type has the label {key}", f"rename it to {names[close]}")
    problem = f"the catalogue lacks the label {key}, so what it selects was not checked"
    return Problem("LabelNotInCatalogue", path, problem, "to check it, pass --instance-types-file-path")


def _launchable_template(
    pool: NodePool, requirements: Iterable[Requirement], table: OfferingTable
) -> NodeTemplate | None:
    """Returns what the pool could launch, if it asked for only this."""
    spec = replace(pool.spec.template.spec, requirements=tuple(requirements))
    template = replace(pool.spec.template, metadata=ClaimTemplateMeta(), spec=spec)
    templates = node_templates(replace(pool, spec=replace(pool.spec, template=template)), table, (), ())
    return next((node_template for node_template in templates if node_template.rows.any()), None)


def _conflict(pool: NodePool, asked: Asked, table: OfferingTable) -> Problem:
    """Names the fewest requirements that still leave nothing."""
    for path in list(asked):
        rest = {other: requirement for other, requirement in asked.items() if other != path}
        if rest and _launchable_template(pool, rest.values(), table) is None:
            asked = rest
    *others, path = asked
    if others:
        problem = f"no instance type meets all of: {'; '.join(map(str, asked.values()))}"
        return Problem(NO_TYPES, path, problem, "relax or remove one of these")
    requirement = asked[path]
    offered = table.column(requirement.key).values if requirement.key in table.keys else []
    return Problem(NO_TYPES, path, f"no instance type meets {requirement}", _other_values(requirement, offered))


def _other_values(requirement: Requirement, offered: Sequence[str | None]) -> str:
    values = sorted(filter(None, offered), key=lambda value: value.zfill(20) if value.isdecimal() else value)
    if values and all(value.isdecimal() for value in values) and requirement.operator != "In":
        return f"change it: the catalogue's values run from {values[0]} to {values[-1]}"
    if 0 < len(values) <= _VALUES_SHOWN:
        return f"choose among {', '.join(values)}"
    close = next(filter(None, (nearest(value, values) for value in requirement.values)), None)
    return f"choose a value that the catalogue has, such as {close}" if close else "relax or remove it"
