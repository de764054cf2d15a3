"""How many of a pool's nodes its disruption budgets let go at once, and how much of that a plan has left."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.api.core.duration import parse_duration
from nodesmith.api.cron import parse_schedule
from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED, Budget, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.rules.eviction import verdict_on
from nodesmith.planning.rules.not_ready import NotReadyNodes, is_not_ready
from nodesmith.planning.rules.records import is_marked

_NODES = re.compile(r"(100|[0-9]{1,2})%|[0-9]{1,18}")
_FOR_EVER = datetime.max.replace(tzinfo=UTC)
_ANY_MOMENT = datetime(2000, 1, 1, tzinfo=UTC)
_WINDOWS_JOINED = 100  # windows may overlap without end


@dataclass(frozen=True)
class BudgetAllowance:
    """How many of a pool's nodes may be going at once for one reason."""

    nodes: int | None
    """Before those that are already going are subtracted. None is no limit."""
    budget: int | None = None
    """The index of the budget responsible, in `spec.disruption.budgets`."""
    changes_at: datetime | None = None
    """The next moment at which a schedule can change the number."""
    problem: str = ""
    """Why that budget is unusable, and so allows nothing."""

    def remaining(self, going: int) -> float:
        """Returns how many more nodes may go: a whole number, or infinity."""
        return math.inf if self.nodes is None else max(0, self.nodes - going)


class _BudgetWindow(NamedTuple):
    position: int
    nodes: int
    active: bool
    until: datetime


def allowance(
    pool: NodePool, reason: str, initialized_nodes: int, now: datetime, only: int | None = None
) -> BudgetAllowance:
    """Returns what the strictest active budget for this reason allows, or the budget at the index `only`.

    One unusable budget stops every reason.
    """
    windows, zone = [], pool_settings(pool).time_zone
    for position, budget in enumerate(pool.spec.disruption.budgets):
        if only not in (None, position):
            continue
        if problem := _problem(position, budget):
            return BudgetAllowance(0, position, problem=problem)
        if budget.reasons is None or reason in budget.reasons:
            windows.append(_BudgetWindow(position, _nodes(budget, initialized_nodes), *_window(budget, now, zone)))
    strictest = max((s for s in windows if s.active), key=lambda s: (-s.nodes, s.until), default=None)
    changes = [s.until for s in windows if s is strictest or strictest is None or s.nodes < strictest.nodes]
    changes_at = min((moment for moment in changes if moment != _FOR_EVER), default=None)
    if strictest is None:
        return BudgetAllowance(None, changes_at=changes_at)
    return BudgetAllowance(strictest.nodes, strictest.position, changes_at)


def with_fixed_budgets(pool: NodePool, initialized_nodes: int) -> NodePool:
    """Returns the pool with each percentage as the count that it comes to now."""
    budgets = tuple(
        budget if _problem(position, budget) else replace(budget, nodes=str(_nodes(budget, initialized_nodes)))
        for position, budget in enumerate(pool.spec.disruption.budgets)
    )
    return replace(pool, spec=replace(pool.spec, disruption=replace(pool.spec.disruption, budgets=budgets)))


def budget_warnings(pool: NodePool) -> list[str]:
    """Returns a message for each budget that cannot be doing what its author meant."""
    warnings = []
    for position, budget in enumerate(pool.spec.disruption.budgets):
        if problem := _problem(position, budget):
            warnings.append(f"{problem}; no node is disrupted until that is fixed")
        elif budget.schedule is not None and _never_fires(budget.schedule):
            path = f"spec.disruption.budgets[{position}].schedule"
            warnings.append(f"{path}: {budget.schedule!r} names a date that never comes, so the budget always applies")
    return warnings


@lru_cache(maxsize=1024)
def _problem(position: int, budget: Budget) -> str:
    path = f"spec.disruption.budgets[{position}]"
    if not _NODES.fullmatch(budget.nodes):
        return f"{path}.nodes: {budget.nodes!r} is not a count, or a percentage up to 100%"
    if (budget.schedule is None) != (budget.duration is None):
        return f"{path}: a schedule and a duration go together"
    for key, parse in (("schedule", parse_schedule), ("duration", parse_duration)):
        try:
            if (text := getattr(budget, key)) is not None:
                parse(text)
        except ValueError as error:
            return f"{path}.{key}: {error}"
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


DISRUPTION_REASONS = (EMPTY, DRIFTED, UNDERUTILIZED)
# A reason that other moves have kept out of a budget for so long then has it to itself for a while.
STARVED_AFTER = timedelta(minutes=10)
PRECEDENCE_LASTS = timedelta(minutes=2)

BudgetWaits = Mapping[tuple[str, str], datetime]
"""By pool and reason, since when other moves have kept the budget full."""


@dataclass
class _PoolUsage:
    initialized: int = 0
    passing: list[NodeState] = field(default_factory=list)
    """On their way out."""
    unready: list[NodeState] = field(default_factory=list)
    held: list[NodeState] = field(default_factory=list)
    """Deleted, and kept for longer than the drain timeout by a rule of the user's."""
    down: list[NodeState] = field(default_factory=list)
    """Not Ready for longer than that, with pods that do not run elsewhere."""

    def going(self, reason: str) -> list[NodeState]:
        return [*(() if reason == EMPTY else (*self.held, *self.down)), *self.unready, *self.passing]


class BudgetTracker:
    """What is left of each pool's disruption budgets during one plan, and whose turn it is to use them."""

    def __init__(self, cluster: Cluster, not_ready: NotReadyNodes, waits: BudgetWaits | None = None) -> None:
        """Make it once the sources of running moves are vacated. `waits` are those of the plan before."""
        self._cluster, self._not_ready, self._waits_before = cluster, not_ready, dict(waits or {})
        self.waits: dict[tuple[str, str], datetime] = {}
        """For the next plan."""
        self.changes_at: list[datetime] = []
        """When nodes that are not Ready stop counting."""
        self._usage: dict[str, _PoolUsage] = defaultdict(_PoolUsage)
        self._allowances: dict[tuple[str, str], BudgetAllowance] = {}
        for node in cluster.nodes.values():
            if node.claim and node.node and node.node.initialized:
                usage = self._usage[node.pool_name]
                usage.initialized += 1
                if node.shape.leaving or is_marked(node.claim, [node.node]):
                    (usage.held if _long_held(cluster, node) else usage.passing).append(node)
                elif not node.node.ready:
                    self._note_not_ready(usage, node)

    def _note_not_ready(self, usage: _PoolUsage, node: NodeState) -> None:
        if self._cluster.now < (until := self._not_ready.counts_until(node)):
            usage.unready.append(node)
            self.changes_at.append(until)
        elif self._not_ready.has_pods_down(node):
            usage.down.append(node)

    def not_ready_refusal(self, pool: str) -> Reason | None:
        """Returns that another of the pool's nodes that are not Ready is going."""
        if (other := next(filter(is_not_ready, self._usage[pool].passing), None)) is None:
            return None
        message = f"nodes that are not Ready go one at a time, and node {other.name} is going"
        return Reason("NotReady", message, f"node/{other.name}")

    def allowance(self, pool: str, reason: str) -> BudgetAllowance:
        if (pool, reason) not in self._allowances:
            nodes = self._usage[pool].initialized
            self._allowances[pool, reason] = allowance(self._cluster.pools[pool], reason, nodes, self._cluster.now)
        return self._allowances[pool, reason]

    def initialized(self, pool: str) -> int:
        return self._usage[pool].initialized

    def going(self, pool: str, reason: str) -> int:
        return len(self._usage[pool].going(reason))

    def remaining(self, pool: str, reason: str) -> float:
        return self.allowance(pool, reason).remaining(self.going(pool, reason))

    def within_budget(self, nodes: Iterable[NodeState], reason: str) -> list[NodeState]:
        """Returns the first of the nodes that may go together."""
        left: dict[str, float] = {}
        chosen = []
        for node in nodes:
            pool = node.pool_name
            if pool not in left:
                left[pool] = 0 if self._yields_to(pool, reason) else self.remaining(pool, reason)
            if left[pool] >= 1:
                left[pool] -= 1
                chosen.append(node)
        return chosen

    def spend(self, nodes: Iterable[NodeState], reason: str) -> None:
        for node in nodes:
            usage = self._usage[node.pool_name]
            self._waits_before.pop((node.pool_name, reason), None)
            for counted in (usage.unready, usage.down):
                if node in counted:
                    counted.remove(node)
            usage.passing.append(node)

    def note_waiting(self, pool: str, reason: str) -> None:
        """Records that nodes wait for this budget, if only other moves keep it full."""
        allowed, usage = self.allowance(pool, reason).nodes, self._usage[pool]
        if allowed and self.going(pool, reason) - len(usage.passing) < allowed <= self.going(pool, reason):
            self.waits[pool, reason] = self._waits_before.get((pool, reason), self._cluster.now)

    def refusal(self, pool: str, reason: str) -> Reason | None:
        """Returns why no more of the pool's nodes may go for this reason now."""
        return self._refusal(pool, reason, self.allowance(pool, reason))

    def each_refusal(self, pool: NodePool, reason: str, least_nodes: int = 0) -> list[Reason]:
        """Returns a refusal from each budget that has one, were the pool to have at least so many nodes."""
        nodes, positions = max(self.initialized(pool.name), least_nodes), range(len(pool.spec.disruption.budgets))
        allowances = (allowance(pool, reason, nodes, self._cluster.now, only=position) for position in positions)
        return list(filter(None, (self._refusal(pool.name, reason, allowed) for allowed in allowances)))

    def _refusal(self, pool: str, reason: str, allowed: BudgetAllowance) -> Reason | None:
        usage, name = self._usage[pool], f"nodepool/{pool}"
        if allowed.problem:
            return Reason("BudgetInvalid", f"nodepool {pool}: {allowed.problem}", name, fix="correct the budget")
        if allowed.remaining(len(going := usage.going(reason))) >= 1:
            message = f"nodepool {pool}'s budget is kept for {self.starved(pool)} nodes, which have waited long"
            return Reason("BudgetYielded", message, name) if self._yields_to(pool, reason) else None
        rule = f"nodepool {pool}'s spec.disruption.budgets[{allowed.budget}]"
        if not allowed.nodes:
            return Reason("BudgetZero", f"{rule} allows no {reason} nodes to go", name, allowed.changes_at)
        # Nodes that pass through are not named: they change all the time, and need nobody's attention.
        blamed = going[0] if going[0] not in usage.passing else None
        state = "is deleted but held by a PDB or do-not-disrupt" if blamed in usage.held else "is not Ready"
        detail = f"node {blamed.name} {state}" if blamed else "other nodes are going"
        message = f"{rule} lets {allowed.nodes} go at once for {reason}, and {detail}"
        return Reason("BudgetInUse", message, f"node/{blamed.name}" if blamed else name, allowed.changes_at)

    def starved(self, pool: str) -> str:
        """Returns the reason, if any, that has waited so long that it has the budget to itself for a while."""
        for other in DISRUPTION_REASONS:
            if since := self._waits_before.get((pool, other)):
                waited = self._cluster.now - since
                if waited % (STARVED_AFTER + PRECEDENCE_LASTS) >= STARVED_AFTER:
                    return other
        return ""

    def _yields_to(self, pool: str, reason: str) -> bool:
        return self.starved(pool) not in ("", reason)


def _long_held(cluster: Cluster, node: NodeState) -> bool:
    deleted = node.claim.metadata.deletion_timestamp if node.claim else None
    if deleted is None or cluster.now - deleted <= pool_settings(cluster.pools.get(node.pool_name)).drain_timeout:
        return False
    return any(verdict_on(cluster, state.pod).refusals for state in node.pods.values())
