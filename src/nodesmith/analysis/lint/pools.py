"""What the API server accepts in a NodePool, but the controller cannot use."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from nodesmith.analysis.lint.annotations import setting_problems
from nodesmith.analysis.lint.findings import Path, Problem, nearest
from nodesmith.analysis.lint.schemas import definitions
from nodesmith.analysis.lint.violations import FORMS, LABEL_KEY, LABEL_TEXT
from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.quantity import NODES, readable_resources
from nodesmith.api.cron import parse_schedule
from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED, NodeClassRef, NodePool
from nodesmith.api.validation import pool_problems
from nodesmith.files.faults import dissect
from nodesmith.files.manifests import Manifest
from nodesmith.planning.rules.budgets import allowance, budget_warnings

CLASS_REF = ("spec", "template", "spec", "nodeClassRef")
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


def pool_faults(manifest: Manifest, pool: NodePool) -> Iterator[Problem]:
    for complaint in pool_problems(pool):
        path, problem = dissect(manifest, complaint)
        fix = next((_FIXES[step] for step in map(str, reversed(path)) if step in _FIXES), "correct it")
        yield Problem("NodePoolInvalid", path, f"{problem}; the pool launches nothing", fix)
    yield from _misnamed_class(pool.class_ref)
    yield from setting_problems(pool)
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
        yield Problem(
            "NoRoomToDrift", ("spec", "limits", NODES), short + problem, f"raise it to {replicas + 1} or more"
        )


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
