"""What a pool's budgets allow now, and when that changes."""

from collections.abc import Iterator

from nodesmith.api.karpenter import EMPTY, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reason import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.inquiry.explain.result import Allowance, PoolItem, Window
from nodesmith.inquiry.plan.budgets import Budgets, with_only
from nodesmith.inquiry.plan.census import dollars
from nodesmith.inquiry.plan.holds import with_fix
from nodesmith.planning.budgets import allowance, budget_warnings
from nodesmith.planning.buying.limits import Limits, limit_in_words
from nodesmith.planning.disruption.ledger import REASONS
from nodesmith.planning.disruption.rolls import halt_of
from nodesmith.planning.pools import sort_pools


def pool_item(cluster: Cluster, budgets: Budgets, pool: NodePool) -> PoolItem:
    members = [node for node in cluster.nodes.values() if node.claim and node.pool_name == pool.name]
    allowances = [_allowance(budgets, pool, reason) for reason in REASONS]
    verdicts = (why for a in allowances for why in budgets.refusals(pool.name, a.reason) or [_open(pool, a)])
    cost = dollars(cluster.price_of(node) or 0 for node in members)
    return PoolItem(
        name=pool.name,
        summary=f"has {len(members)} node{'' if len(members) == 1 else 's'}, at ${cost:,.4f} an hour",
        reasons=list(dict.fromkeys(map(with_fix, (*_troubles(cluster, pool), *verdicts)))),
        allowances=allowances,
        budgets=[_window(cluster, pool, position) for position in range(len(pool.spec.disruption.budgets))],
        time_zone=str(pool_settings(pool).time_zone),
    )


def _allowance(budgets: Budgets, pool: NodePool, reason: str) -> Allowance:
    now = budgets.allowance(pool.name, reason)
    then = budgets.allowance_at(pool, reason, now.changes_at) if now.changes_at else now
    return Allowance(reason, now.nodes, budgets.going(pool.name, reason), now.changes_at, then.nodes)


def _open(pool: NodePool, found: Allowance) -> Reason:
    count = "any number of" if found.allowed is None else f"{found.allowed - found.going} more of its"
    message = f"nodepool {pool.name}'s budgets let {count} nodes go for {found.reason}"
    return Reason("BudgetOpen", message, f"nodepool/{pool.name}", found.changes_at)


def _window(cluster: Cluster, pool: NodePool, position: int) -> Window:
    budget = pool.spec.disruption.budgets[position]
    found = allowance(with_only(pool, position), next(iter(budget.reasons or ()), EMPTY), 0, cluster.now)
    reasons = None if budget.reasons is None else list(budget.reasons)
    return Window(budget.nodes, reasons, budget.schedule, budget.duration, found.nodes is not None, found.changes_at)


def _troubles(cluster: Cluster, pool: NodePool) -> Iterator[Reason]:
    name = f"nodepool/{pool.name}"
    closed = [why for why in sort_pools(cluster, {}).closed if why.object == name]
    yield from closed
    yield from filter(None, (cluster.pause_of(pool.name), halt_of(pool)))
    yield from (Reason("InvalidSetting", problem, name) for problem in pool_settings(pool).problems)
    yield from (Reason("InvalidBudget", problem, name) for problem in budget_warnings(pool))
    limits = Limits(cluster, [] if closed else [pool])
    for (_, resource), left in zip(limits.accounts, limits.left, strict=False):
        if left <= 0:
            limit, fix = limit_in_words(pool, resource)
            yield Reason("LimitReached", f"nodepool {pool.name} has used up its limit of {limit}", name, fix=fix)
