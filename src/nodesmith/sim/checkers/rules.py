"""The user's own rules, read straight from the objects."""

from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.cron import parse_schedule
from nodesmith.api.duration import parse_duration, parse_time_limit
from nodesmith.api.karpenter import Budget, NodeClaim, NodePool
from nodesmith.api.pods import Pod

_DEFAULT_MINUTES = {"drain-timeout": 10, "initialize-timeout": 15, "takeover-grace": 60}


def setting(pool: NodePool | None, name: str) -> str:
    return pool.metadata.annotations.get(keys.OWN_PREFIX + name, "").strip() if pool else ""


def timeout(pool: NodePool | None, name: str) -> timedelta:
    given = parse_time_limit(setting(pool, name))
    return timedelta(minutes=_DEFAULT_MINUTES[name]) if given is None else given


def node_fee(pool: NodePool | None) -> float:
    try:
        return max(0.0, float(setting(pool, "node-fee")))
    except ValueError:
        return 0.0


def grace(pod: Pod) -> timedelta:
    return timedelta(seconds=pod.spec.termination_grace_period_seconds)


def undisruptable(pod: Pod, now: datetime) -> bool:
    value = pod.metadata.annotations.get(keys.DO_NOT_DISRUPT)
    if value is None or pod.finished or pod.deleting:
        return False
    lasts = parse_time_limit(value)
    return value == "true" or (lasts is not None and now < (pod.status.start_time or now) + lasts)


def expired(claim: NodeClaim, now: datetime) -> bool:
    life, born = parse_time_limit(claim.spec.expire_after), claim.metadata.creation_timestamp
    return life is not None and born is not None and now >= born + life


def forced_end(claim: NodeClaim) -> datetime | None:
    """When a deleted claim's pods must be gone, whatever protects them."""
    period, deleted = parse_time_limit(claim.spec.termination_grace_period), claim.metadata.deletion_timestamp
    if stamp := claim.metadata.annotations.get(keys.TERMINATION_TIMESTAMP):
        try:
            return datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S%z")
        except ValueError:
            pass
    return deleted + period if deleted and period is not None else None


def allowed_disruptions(pool: NodePool, reason: str, nodes: int, now: datetime) -> float:
    try:
        return min((_allows(b, reason, nodes, now) for b in pool.spec.disruption.budgets), default=float("inf"))
    except ValueError:
        return 0


def _allows(budget: Budget, reason: str, nodes: int, now: datetime) -> float:
    count = -(-int(budget.nodes[:-1]) * nodes // 100) if budget.nodes.endswith("%") else int(budget.nodes)
    opened = parse_schedule(budget.schedule).last_by(now) if budget.schedule else None
    active = opened is None or now < opened + parse_duration(budget.duration or "")
    return count if active and (budget.reasons is None or reason in budget.reasons) else float("inf")
