"""How many of a pool's nodes its disruption budgets let go at once."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from nodesmith.api.core.duration import parse_duration
from nodesmith.api.cron import parse_schedule
from nodesmith.api.karpenter import Budget, NodePool
from nodesmith.api.pool_settings import pool_settings

_NODES = re.compile(r"(100|[0-9]{1,2})%|[0-9]{1,18}")
_FOR_EVER = datetime.max.replace(tzinfo=UTC)
_ANY_MOMENT = datetime(2000, 1, 1, tzinfo=UTC)
_WINDOWS_JOINED = 100  # windows may overlap without end


@dataclass(frozen=True)
class BudgetAllowance:
    nodes: int | None
    """Before those that are already going are subtracted. None is no limit."""
    budget: int | None = None
    """The index of the budget responsible, in `spec.disruption.budgets`."""
    changes_at: datetime | None = None
    """The next moment at which a schedule can change the number."""
    problem: str = ""
    """Why that budget is unusable, and so allows nothing."""

    def remaining(self, going: int) -> float:
        """How many more nodes may go: a whole number, or infinity."""
        return math.inf if self.nodes is None else max(0, self.nodes - going)


class _Standing(NamedTuple):
    position: int
    nodes: int
    active: bool
    until: datetime


def allowance(pool: NodePool, reason: str, initialized_nodes: int, now: datetime) -> BudgetAllowance:
    """What the strictest active budget for this reason allows. One unusable budget stops every reason."""
    standings, zone = [], pool_settings(pool).time_zone
    for position, budget in enumerate(pool.spec.disruption.budgets):
        if problem := _problem(position, budget):
            return BudgetAllowance(0, position, problem=problem)
        if budget.reasons is None or reason in budget.reasons:
            standings.append(_Standing(position, _nodes(budget, initialized_nodes), *_window(budget, now, zone)))
    strictest = max((s for s in standings if s.active), key=lambda s: (-s.nodes, s.until), default=None)
    changes = [s.until for s in standings if s is strictest or strictest is None or s.nodes < strictest.nodes]
    changes_at = min((moment for moment in changes if moment != _FOR_EVER), default=None)
    if strictest is None:
        return BudgetAllowance(None, changes_at=changes_at)
    return BudgetAllowance(strictest.nodes, strictest.position, changes_at)


def budget_warnings(pool: NodePool) -> list[str]:
    """One message for each budget that cannot be doing what its author meant."""
    warnings = []
    for position, budget in enumerate(pool.spec.disruption.budgets):
        if problem := _problem(position, budget):
            warnings.append(f"{problem}; no node is disrupted until that is fixed")
        elif budget.schedule is not None and _never_fires(budget.schedule):
            warnings.append(
                f"spec.disruption.budgets[{position}].schedule: {budget.schedule!r} names a date that never comes, "
                "so the budget always applies"
            )
    return warnings


@lru_cache(maxsize=1024)
def _problem(position: int, budget: Budget) -> str:
    path = f"spec.disruption.budgets[{position}]"
    if not _NODES.fullmatch(budget.nodes):
        return f"{path}.nodes: {budget.nodes!r} is not a count, or a percentage up to 100%"
    if (budget.schedule is None) != (budget.duration is None):
        return f"{path}: a schedule and a duration go together"
    for field, text, parse in (
        ("schedule", budget.schedule, parse_schedule),
        ("duration", budget.duration, parse_duration),
    ):
        try:
            if text is not None:
                parse(text)
        except ValueError as error:
            return f"{path}.{field}: {error}"
    return ""


def _nodes(budget: Budget, initialized_nodes: int) -> int:
    if budget.nodes.endswith("%"):
        return math.ceil(int(budget.nodes[:-1]) * initialized_nodes / 100)
    return int(budget.nodes)


def _window(budget: Budget, now: datetime, zone: tzinfo) -> tuple[bool, datetime]:
    """Whether the budget is active, and until when that holds at least."""
    # Karpenter applies a budget whose date never comes at all times, which is also the cautious reading.
    if budget.schedule is None or budget.duration is None or _never_fires(budget.schedule):
        return True, _FOR_EVER
    # Schedules fire on whole minutes, so one search serves every call within the minute.
    last, following = _firings_around(budget.schedule, now.replace(second=0, microsecond=0), zone)
    duration = parse_duration(budget.duration)
    return (True, _closes(budget.schedule, last, duration, zone)) if now < last + duration else (False, following)


@lru_cache(maxsize=256)
def _never_fires(schedule: str) -> bool:
    return parse_schedule(schedule).next_after(_ANY_MOMENT) is None


@lru_cache(maxsize=1024)
def _firings_around(schedule: str, moment: datetime, zone: tzinfo) -> tuple[datetime, datetime]:
    parsed = parse_schedule(schedule)
    last, following = parsed.last_by(moment, zone), parsed.next_after(moment, zone)
    assert last is not None
    assert following is not None
    return last, following


@lru_cache(maxsize=256)
def _closes(schedule: str, opened: datetime, duration: timedelta, zone: tzinfo) -> datetime:
    """The end of this window and of those that follow it without a gap."""
    end = opened + duration
    for _ in range(_WINDOWS_JOINED):
        latest = parse_schedule(schedule).last_by(end, zone) or opened
        if latest + duration <= end or end - opened > timedelta(days=366):
            break
        end = latest + duration
    return end
