"""Publishes why each node stays: an event when that changes, and a metric by code."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from nodesmith.api.core.duration import format_time
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import NODE_POOL
from nodesmith.api.reasons import Reason, meaning_of
from nodesmith.controllers.disruption.reporting import count_verdict, emit_on_node
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.disruption.objective import NOT_YET_WORTH_MOVING
from nodesmith.planning.disruption.plan import DisruptionPlan

REPEAT_AFTER = timedelta(minutes=45)  # the API server keeps an event for an hour
NEW_FIGURES_AFTER = timedelta(minutes=10)  # those of a wait change with every pod that comes or goes
SAME_TIME = timedelta(seconds=2)  # the end of a wait is worked out afresh by each plan, and rounded
REASONS_SHOWN = 3
_CLOSED_BUDGETS = ("BudgetZero", "BudgetInvalid")


class _Said(NamedTuple):
    gist: tuple[object, ...]
    """The claim's UID and its reasons, less the figures of a wait."""
    reasons: Sequence[Reason]
    at: datetime
    holds_until: datetime
    """Until when its figures will do."""


class ReasonPublisher:
    """Publishes each disruption plan's reasons as events and metrics."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._said: dict[str, _Said] = {}
        self._counted: dict[str, list[tuple[str, str]]] = {}
        self._said_of_pools: dict[tuple[str, str], datetime] = {}  # by UID and message, when to say it again
        self._codes = Counter[tuple[str, str]]()
        self.latest: dict[str, list[Reason]] = {}
        """By node name."""

    def publish(self, plan: DisruptionPlan) -> bool:
        """Returns whether some event was held back, and so is still to be said."""
        now, outdated = self._ctx.clock.now(), False
        self._tell_of_pools(plan, now)
        for name in list(self.latest) if plan.only is None else plan.only:
            self._codes.subtract(self._counted.pop(name, ()))
            self.latest.pop(name, None)
        for node, reasons in plan.reasons.items():
            self.latest[node.name] = reasons
            self._counted[node.name] = [(node.pool_name, code) for code in dict.fromkeys(why.code for why in reasons)]
            self._codes.update(self._counted[node.name])
            if node.claim:
                outdated |= self._tell(node.name, node.claim, reasons, now)
        for name in self._said.keys() - self.latest.keys():
            del self._said[name]
        self._measure(plan)
        return outdated or len(self._said) < len(self.latest)

    def _tell(self, name: str, claim: NodeClaim, reasons: Sequence[Reason], now: datetime) -> bool:
        """Emits the node's event if that is due, and returns whether new figures were held back."""
        gist = (claim.metadata.uid, *(why.code if why.code == NOT_YET_WORTH_MOVING else why for why in reasons))
        if last := self._said.get(name):
            if last.gist[0] == gist[0] and now < last.at + REPEAT_AFTER and _read_alike(last.reasons, reasons):
                return False
            if last.gist == gist and now < last.holds_until:
                return True
        message = _as_text(reasons)
        nothing_better = all(meaning_of(why).nothing_better for why in reasons)
        self._said.pop(name, None)
        if emit_on_node(self._ctx, claim, "Unconsolidatable" if nothing_better else "DisruptionBlocked", message):
            ends = (why.until for why in reasons if why.until)
            self._said[name] = _Said(gist, reasons, now, min([now + NEW_FIGURES_AFTER, *ends]))
        return False

    def _tell_of_pools(self, plan: DisruptionPlan, now: datetime) -> None:
        """Reports closed budgets and new Balanced refusals. Call it while `latest` is still that of the plan before."""
        ctx, closed = self._ctx, dict[tuple[str, str], None]()
        for node, reasons in plan.reasons.items():
            for why in reasons:
                if why.code in _CLOSED_BUDGETS:
                    closed[node.pool_name, why.message] = None
                elif why.code == "NotBalanced" and all(was.code != why.code for was in self.latest.get(node.name, ())):
                    count_verdict(ctx, "rejected", node.pool_name, "Balanced")
        said = self._said_of_pools = {key: again for key, again in self._said_of_pools.items() if now < again}
        for name, message in closed:
            pool = ctx.store.get(NODE_POOL, name)
            if pool is None or (pool.metadata.uid, message) in said:
                continue
            if ctx.events.normal(NODE_POOL, pool, "DisruptionBlocked", message):
                said[pool.metadata.uid, message] = now + REPEAT_AFTER

    def _measure(self, plan: DisruptionPlan) -> None:
        self._codes = +self._codes
        meaning = "Nodes that stay, by each reason that holds them."
        self._set("nodesmith_nodes_staying", meaning, ("nodepool", "code"), self._codes)
        by_budget = ("nodepool", "reason")
        allowed = {account: min(left, 2**31 - 1) for account, (left, _) in plan.budgets.items()}
        self._set("karpenter_nodepools_allowed_disruptions", "Nodes that may still go now.", by_budget, allowed)
        going = {account: count for account, (_, count) in plan.budgets.items()}
        self._set("karpenter_nodepools_nodes_consuming_budgets", "Nodes that count against a budget.", by_budget, going)
        if plan.only is None:
            eligible = {(reason.lower(),): count for reason, count in plan.eligible.items()}
            meaning = "Nodes that nothing holds."
            self._set("karpenter_voluntary_disruption_eligible_nodes", meaning, ("reason",), eligible)

    def _set(self, name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]) -> None:
        gauge = self._ctx.metrics.gauge(name, meaning, labels)
        gauge.clear()
        for label_values, value in values.items():
            gauge.labels(*label_values).set(value)


def _read_alike(said: Sequence[Reason], reasons: Sequence[Reason]) -> bool:
    return len(said) == len(reasons) and all(
        a.message == b.message and (abs(a.until - b.until) < SAME_TIME if a.until and b.until else a.until == b.until)
        for a, b in zip(said[:REASONS_SHOWN], reasons, strict=False)
    )


def _as_text(reasons: Sequence[Reason]) -> str:
    shown = reasons[:REASONS_SHOWN]
    parts = [why.message + (f" (until {format_time(why.until)})" if why.until else "") for why in shown]
    if len(reasons) > REASONS_SHOWN:
        parts.append(f"and {len(reasons) - REASONS_SHOWN} more")
    return "The node stays: " + "; ".join(parts)
