"""What a pool's budgets allow now, when that changes, and what keeps it from launching."""

from collections.abc import Iterator, Sequence

from nodesmith.analysis.explain.result import Allowance, BudgetWindow, PoolExplanation
from nodesmith.analysis.plan.billing import dollars
from nodesmith.api.core.conditions import FALSE, TRUE
from nodesmith.api.karpenter import DRIFTED, EMPTY, NODE_REGISTRATION_HEALTHY, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason, with_fix
from nodesmith.api.validation import pool_problems
from nodesmith.cluster.model import Cluster
from nodesmith.planning.disruption.methods.drift import static_pool_blocker
from nodesmith.planning.disruption.objective import Objective
from nodesmith.planning.disruption.pool_limits import PoolWeights
from nodesmith.planning.launch.limits import RemainingLimits, limit_in_words, places_left, reservations_of
from nodesmith.planning.launch.offering_groups import node_templates
from nodesmith.planning.rules.budgets import DISRUPTION_REASONS, BudgetTracker, allowance, budget_warnings
from nodesmith.planning.rules.consolidatable import prices_evictions
from nodesmith.planning.rules.rolls import halt_of
from nodesmith.planning.state import PlanningState


def pool_item(
    planning: PlanningState, budgets: BudgetTracker, pool: NodePool, shortfall: Reason | None, overlays: Sequence[str]
) -> PoolExplanation:
    """Explains a pool. `shortfall` is why a static one is not at its replicas."""
    cluster, replicas = planning.cluster, pool.spec.replicas
    members = [node for node in cluster.nodes.values() if node.claim and node.pool_name == pool.name]
    drifted = any(node.claim and node.claim.status.is_true(DRIFTED) and not node.shape.leaving for node in members)
    static = replicas is not None and cluster.manages(pool)
    stuck = static_pool_blocker(planning, pool.name) if drifted and static else None
    troubles = (*_troubles(planning, pool), *filter(None, (shortfall, stuck)), *_full_reservations(cluster, pool))
    health = pool.status.condition(NODE_REGISTRATION_HEALTHY)
    allowances = [_allowance(budgets, pool, reason) for reason in DISRUPTION_REASONS]
    empty = not any(node.node and node.node.initialized for node in members)
    # A percentage of no nodes is 0, but it is rounded up as soon as there is one.
    verdicts = (why for a in allowances for why in budgets.each_refusal(pool, a.reason, 1) or [_open(pool, a, empty)])
    cost = dollars(cluster.price_of(node) or 0 for node in members)
    return PoolExplanation(
        name=pool.name,
        summary=f"has {len(members)} node{'' if len(members) == 1 else 's'}, at ${cost:,.4f} an hour",
        reasons=list(dict.fromkeys((*troubles, *map(with_fix, verdicts)))),
        allowances=allowances,
        budgets=[_window(cluster, pool, position) for position in range(len(pool.spec.disruption.budgets))],
        time_zone=str(pool_settings(pool).time_zone),
        replicas=replicas,
        overlays=list(overlays),
        registration_healthy={TRUE: True, FALSE: False}.get(health.status) if health else None,
        eviction_price=_eviction_price(cluster, pool),
        eviction_price_is_default=pool_settings(pool).eviction_price is None,
    )


def _eviction_price(cluster: Cluster, pool: NodePool) -> float | None:
    if not prices_evictions(pool):
        return 0.0 if pool_settings(pool).eviction_price == 0 else None
    return dollars([Objective(cluster, PoolWeights(cluster)).eviction_price(pool.name)]) or None


def _allowance(budgets: BudgetTracker, pool: NodePool, reason: str) -> Allowance:
    now = budgets.allowance(pool.name, reason)
    then = allowance(pool, reason, budgets.initialized(pool.name), now.changes_at) if now.changes_at else now
    return Allowance(reason, now.nodes, budgets.going(pool.name, reason), now.changes_at, then.nodes)


def _open(pool: NodePool, found: Allowance, empty: bool) -> Reason:
    count = "any number of" if found.allowed is None else f"{found.allowed - found.going} more of its"
    message = f"nodepool {pool.name}'s budgets let {count} nodes go for {found.reason}"
    if empty and found.allowed == 0:
        message = f"nodepool {pool.name}'s budgets will let nodes go for {found.reason}, once it has any"
    return Reason("BudgetOpen", message, f"nodepool/{pool.name}", found.changes_at)


def _window(cluster: Cluster, pool: NodePool, position: int) -> BudgetWindow:
    budget = pool.spec.disruption.budgets[position]
    found = allowance(pool, next(iter(budget.reasons or ()), EMPTY), 0, cluster.now, only=position)
    reasons = None if budget.reasons is None else list(budget.reasons)
    return BudgetWindow(
        budget.nodes, reasons, budget.schedule, budget.duration, found.nodes is not None, found.changes_at
    )


def _troubles(planning: PlanningState, pool: NodePool) -> Iterator[Reason]:
    cluster, name = planning.cluster, f"nodepool/{pool.name}"
    closed = [why for why in planning.pools.closed if why.object == name]
    yield from closed
    yield from filter(None, (cluster.pause_of(pool.name), halt_of(pool)))
    yield from (Reason("InvalidSetting", problem, name) for problem in pool_settings(pool).problems)
    yield from (Reason("InvalidBudget", problem, name) for problem in budget_warnings(pool))
    if (health := pool.status.condition(NODE_REGISTRATION_HEALTHY)) and health.status == FALSE:
        message = f"nodepool {pool.name}'s latest launches did not become nodes: {health.message or health.reason}"
        yield Reason("NodeRegistrationUnhealthy", message, name, fix="check its node class, and the nodes' own logs")
    limits = RemainingLimits(cluster, [] if closed else [pool])
    for (_, resource), left in zip(limits.accounts, limits.left, strict=False):
        if left <= 0:
            limit, fix = limit_in_words(pool, resource)
            yield Reason("LimitReached", f"nodepool {pool.name} has used up its limit of {limit}", name, fix=fix)


def _full_reservations(cluster: Cluster, pool: NodePool) -> Iterator[Reason]:
    """Yields the reservations that are full, of those that the pool's requirements allow."""
    sizes, table = reservations_of(cluster, [pool]), cluster.catalogues.table(pool.class_ref, pool.name)
    if not sizes or table is None or pool_problems(pool):
        return
    templates = list(node_templates(pool, table, (), ()))
    for (key, size), left in zip(sizes.items(), places_left(cluster, sizes), strict=True):
        if not left and any((template.rows & table.rows_of([key])).any() for template in templates):
            message = f"the reservation of {size} {key.instance_type} in {key.zone} is full"
            yield Reason("ReservationFull", message, f"nodepool/{pool.name}")
