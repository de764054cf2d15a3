"""Repair is the user choosing force, but only for a node that has been unhealthy for its time, among healthy ones."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from nodesmith.api.core.nodes import Node
from nodesmith.sim.checkers.base import SLACK, Checker, Wait
from nodesmith.sim.checkers.history import STALE, History, Unit


def repair_objection(history: History, unit: Unit) -> str:
    """Empty if the unit may be repaired now."""
    now, pool = history.now, unit.claim.pool_name
    ailments = list(_ailments(unit))
    if not history.gates.node_repair:
        return "the gate NodeRepair is off"
    if not ailments:
        return "its node is healthy"
    if (due := min(since + patience for since, patience in ailments)) > now:
        return f"its repair is not due until {due:%H:%M:%S}"
    if (paused := history.paused_since(pool)) and paused < now - STALE:
        return "its pool is paused"
    return too_many_unhealthy(history, pool)


def too_many_unhealthy(history: History, pool: str) -> str:
    """Words for it, if over a fifth of the pool has been unhealthy for long enough for the controller to know."""
    now = history.now
    peers = [other for other in history.by_uid.values() if pool in ("", other.claim.pool_name)]
    nodes = sum(other.node is not None or other.node_gone_at >= now - STALE for other in peers)
    known = (other for other in peers if other.claim.status.provider_id)  # a launch may have gone unreported
    sick = sum(history.exists(o) and any(since < now - STALE for since, _ in _ailments(o)) for o in known)
    return f"{sick} of the {nodes} nodes of its pool are unhealthy" if sick > fifth_of(nodes) else ""


def is_unhealthy(unit: Unit) -> bool:
    return any(_ailments(unit))


class Repairs(Checker):
    promise = "Never stuck"

    def waits(self) -> Iterator[Wait]:
        history = self.history
        for unit in filter(is_unhealthy, history.units.values()) if history.gates.node_repair else ():
            pool = unit.claim.pool_name
            peers = [other for other in history.units.values() if other.node and pool in ("", other.claim.pool_name)]
            held = history.paused_since(pool) or sum(map(is_unhealthy, peers)) > fifth_of(len(peers))
            if not (held or unit.deleted_at or repair_objection(history, unit)):
                yield Wait(unit, SLACK, f"{unit} is due for repair and is not deleted")


def fifth_of(nodes: int) -> int:
    return -(-nodes // 5)


def _ailments(unit: Unit) -> Iterator[tuple[datetime, timedelta]]:
    """Since when its node has had each bad condition, and for how long that is borne."""
    node: Node | None = unit.node
    for condition in node.status.conditions if node else ():
        if period := unit.repair_after.get((condition.type, condition.status)):
            yield condition.last_transition_time or unit.seen_at, period
