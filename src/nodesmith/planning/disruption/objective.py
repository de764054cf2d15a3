"""The one measure of a consolidation, in dollars: what it saves, less what its evictions and its overlap cost.

A saving is in dollars an hour, so it must be counted for some time. That is the time for which the room has already
been paid for unused, plus the time for which the saving is likely to last. A move is worth starting once it pays.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache, cached_property, partial
from typing import NamedTuple

from nodesmith.api.core.pods import workload_of
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import EMPTY, INITIALIZED
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.costs import dominant_share, hourly_cost, idle_share, pod_cost, workload_requests
from nodesmith.planning.disruption.pool_limits import PoolWeights, exceeded_resource
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.candidates import staying_pods
from nodesmith.planning.rules.idle_time import ALWAYS_IDLE, idle_record
from nodesmith.planning.rules.job_progress import JobProgress
from nodesmith.planning.rules.lost_work import at_risk_on, runs_to_completion
from nodesmith.planning.rules.recent_moves import REMEMBERED_FOR, moves_for_each_replica, recent_moves
from nodesmith.tune import T

HOUR = timedelta(hours=1)
LEAST_SAVING = 1e-6  # less is a rounding error
USUAL_PRICE = T("P", 0.04)
LEAST_POD_HOURS, MOST_POD_HOURS = 0.1, T("PH", 2)
"""The default price stays within what the pool's average pod costs in these times, so it suits cheap pools and GPUs."""
HOURS_FOR_SPARE_ROOM, MOST_HOURS_AHEAD = T("HS", 6), T("HM", 1)
USUAL_SPARE_SHARE, LEAST_HOURS_AHEAD = T("H0", 0.05), T("HL", 0.1)
STILL = T("STILL", 2)
OVERLAP_HOURS = T("OV", 5) / 60
"""A replacement runs beside its sources while it starts and they drain."""
MOVED_AGAIN = T("G", 1)
POWER = T("GP", 6)
LOST_WORK = 5
"""An hour of lost work counts as this many hours of its room, since somebody also waits for the result."""
LONGEST_WAIT_HOURS = 24 * 365
NOT_YET_WORTH_MOVING, JOB_NEARLY_DONE = "NotYetWorthMoving", "JobNearlyDone"


class Appraisal(NamedTuple):
    """What the objective makes of one move."""

    gain: float
    """Dollars: the saving for as long as it counts, less the cost. Moves are ranked by this."""
    wait: Reason | None = None
    """Why it is not worth starting yet."""


@dataclass(frozen=True)
class _PoolTerms:
    price: float
    hours_ahead: float
    hours_still: float


@dataclass
class _Cost:
    """What some evictions cost, now and later."""

    fixed: float
    lost_each_hour: float
    moved_lately: list[tuple[float, float]]
    """For each such workload, what its evictions would cost otherwise, and its moves for each replica."""

    def after(self, hours: float) -> float:
        forgotten = hours * (HOUR / REMEMBERED_FOR)
        again = sum([cost * (moves - forgotten) ** POWER for cost, moves in self.moved_lately if moves > forgotten])
        return self.fixed + self.lost_each_hour * hours + MOVED_AGAIN * again


class Objective:
    """Prices evictions and appraises consolidations, for the length of one plan."""

    def __init__(self, cluster: Cluster, weights: PoolWeights, look_ahead: timedelta = timedelta(0)) -> None:
        """With `look_ahead`, it judges as if nothing happened for that long."""
        self._cluster, self._weights, self._now = cluster, weights, cluster.now + look_ahead
        self._recent, self._jobs = recent_moves(cluster.pools.values()), JobProgress(cluster)
        self._price = cache(partial(hourly_cost, cluster))
        self._terms, self._cost_of, self._idle_hours = cache(self._terms_of), cache(self._cost), cache(self._hours_idle)

    def eviction_price(self, pool: str) -> float:
        return self._terms(pool).price

    def priced(self, move: Move) -> Move:
        """Returns a move that has been appraised, with what its evictions cost."""
        return replace(move, eviction_cost=sum(map(self.eviction_cost, move.sources)))

    def eviction_cost(self, node: NodeState) -> float:
        return self._cost_of(node).after(0)

    def appraise(self, move: Move, *, at_most: bool = False) -> Appraisal:
        """With `at_most`, the saving is an upper bound, and the pods have no places yet."""
        sources, saving = move.sources, move.saving
        pools = dict.fromkeys(node.pool_name for node in sources)
        # A rollback may have left a pool above its limit, and to end that waits for no price.
        excess = not move.launches and all(exceeded_resource(self._weights.room(pool)) for pool in pools)
        if move.reason == EMPTY or excess or not any(self._terms(pool).price for pool in pools):
            return Appraisal(saving)
        costs = [self._cost_of(node) for node in sources]
        fixed = sum(cost.fixed for cost in costs) + OVERLAP_HOURS * move.placement.cost
        moved_lately = [entry for cost in costs for entry in cost.moved_lately]
        cost = _Cost(fixed, sum(cost.lost_each_hour for cost in costs), moved_lately)
        still = min(self._terms(pool).hours_still for pool in pools)
        ahead = 0 if cost.lost_each_hour else min(self._terms(pool).hours_ahead for pool in pools)
        counted = saving * (self._hours_waited(move) + STILL * still + ahead)
        gain = counted - cost.after(0)
        if nearly_done := self._nearly_done(sources, saving) if cost.lost_each_hour else None:
            return Appraisal(min(gain, 0), nearly_done)
        if gain >= 0:
            return Appraisal(gain)
        hours = _hours_until_paid(counted, saving * (1 + STILL), cost)
        return Appraisal(gain, self._wait(move, cost, hours, at_most))

    def _wait(self, move: Move, cost: _Cost, hours: float | None, at_most: bool) -> Reason:
        others, pool = len(move.sources) - 1, move.sources[0].pool_name
        what = f"it and {others} more" if others else "it"
        verb = "replacing" if move.launches else "removing"
        pods = "1 pod" if move.evictions == 1 else f"{move.evictions} pods"
        saving = f"{'at most ' if at_most else ''}${_rounded(move.saving)} an hour"
        causes = ["work that would be lost"] * bool(cost.lost_each_hour) + ["recent moves"] * bool(cost.moved_lately)
        counting = f", counting {' and '.join(causes)}" if causes else ""
        message = (
            f"{verb} {what} would save {saving}, and moving {pods} would cost ${_rounded(cost.after(0))}{counting}"
        )
        if hours is None:
            why = "its pods lose work faster than that saves" if cost.lost_each_hour else "that would not pay in a year"
            return Reason(NOT_YET_WORTH_MOVING, f"{message}: {why}", f"nodepool/{pool}")
        until = (self._now + hours * HOUR + timedelta(seconds=1)).replace(microsecond=0)
        return Reason(NOT_YET_WORTH_MOVING, f"{message}, so it waits until that pays", f"nodepool/{pool}", until)

    def _nearly_done(self, sources: Sequence[NodeState], saving: float) -> Reason | None:
        """Returns a Job's pod that will finish before the move could have saved what that pod would lose."""
        for node in sources:
            for pod in at_risk_on(node):
                if (end := self._jobs.finishes_by(pod)) and pod.status.start_time and self._now < end:
                    lost = _lost_each_hour(self._cluster, node, pod.key) * self._hours_since(pod.status.start_time)
                    if (
                        saving * ((end - self._now) / HOUR) < lost
                        or end - self._now < self._now - pod.status.start_time
                    ):
                        message = f"pod {pod.key} should soon finish, judging by those before it, and is left to"
                        return Reason(
                            JOB_NEARLY_DONE, message, f"pod/{pod.key}", end.replace(microsecond=0) + HOUR / 3600
                        )
        return None

    def _hours_waited(self, move: Move) -> float:
        """Returns for how long on average the room that the move frees or fills has been unused."""
        room = {node: self._price(node) * (idle_share(node) + ALWAYS_IDLE) for node in move.sources}
        for host, pods in move.placement.on_existing.items():
            taken = sum(dominant_share(state.cls.requests, host.shape.allocatable) for state in pods)
            room[host] = self._price(host) * taken
        return sum(dollars * self._idle_hours(node) for node, dollars in room.items()) / (sum(room.values()) or 1)

    def _hours_idle(self, node: NodeState) -> float:
        changed_at = self._last_pod_event(node)
        return self._hours_since(idle_record(node.claim, idle_share(node), changed_at).since) if node.claim else 0

    def _last_pod_event(self, node: NodeState) -> datetime:
        if (claim := node.claim) is None:
            return self._cluster.now
        initialized = claim.status.condition(INITIALIZED)
        return (
            claim.status.last_pod_event_time or (initialized and initialized.last_transition_time) or self._cluster.now
        )

    def _hours_since(self, moment: datetime) -> float:
        return max((self._now - moment) / HOUR, 0)

    def _cost(self, node: NodeState) -> _Cost:
        price, weights = self._terms(node.pool_name).price, _weights_by_workload(node)
        cost = _Cost(price * sum(weights.values()), 0, [])
        for workload in weights.keys() & self._recent.keys() if price else ():
            if moves := moves_for_each_replica(self._recent[workload], self._now):
                cost.moved_lately.append((price * weights[workload], moves))
        cost.moved_lately.sort()  # or the order of a set would change the sum's last digit
        for pod in filter(runs_to_completion, at_risk_on(node) if price else ()):
            cost.lost_each_hour += (each_hour := _lost_each_hour(self._cluster, node, pod.key))
            cost.fixed += each_hour * self._hours_since(pod.status.start_time or self._cluster.now)
        return cost

    @cached_property
    def _members(self) -> Mapping[str, Sequence[NodeState]]:
        nodes = (node for node in self._cluster.nodes.values() if node.claim and not node.shape.leaving)
        return grouped(nodes, lambda node: node.pool_name)

    def _terms_of(self, pool: str) -> _PoolTerms:
        nodes = self._members.get(pool, ())
        prices = list(map(self._price, nodes))
        used = sum(price * _used_share(node) for node, price in zip(nodes, prices, strict=True))
        price = pool_settings(self._cluster.pools[pool]).eviction_price
        if price is None:
            pod_hour = used / max(sum(len(staying_pods(node)) for node in nodes), 1)
            price = min(max(USUAL_PRICE, LEAST_POD_HOURS * pod_hour), MOST_POD_HOURS * pod_hour)
        spare = 1 - used / (sum(prices) or 1) - USUAL_SPARE_SHARE
        return _PoolTerms(
            price,
            min(max(HOURS_FOR_SPARE_ROOM * spare, LEAST_HOURS_AHEAD), MOST_HOURS_AHEAD),
            self._hours_since(max(map(self._last_pod_event, nodes), default=self._now)),
        )


def _used_share(node: NodeState) -> float:
    return dominant_share(workload_requests(node), node.shape.allocatable)


def _lost_each_hour(cluster: Cluster, node: NodeState, pod_key: str) -> float:
    return (
        LOST_WORK * hourly_cost(cluster, node) * dominant_share(node.pods[pod_key].cls.requests, node.shape.allocatable)
    )


@until_pods_change
def _weights_by_workload(node: NodeState) -> dict[str, float]:
    weights: dict[str, float] = defaultdict(float)
    for state in staying_pods(node):
        weights[workload_of(state.pod)] += pod_cost(state.pod)
    return weights


def _hours_until_paid(counted: float, each_hour: float, cost: _Cost) -> float | None:
    """Returns when the saving will have caught up with the cost, by Newton's method. The cost is convex."""
    hours, step = 0.0, 1e-4
    while (short := cost.after(hours) - counted - each_hour * hours) > 0:
        slope = each_hour - (cost.after(hours + step) - cost.after(hours)) / step
        if slope <= 0 or (hours := hours + max(short / slope, step)) > LONGEST_WAIT_HOURS:
            return None
    return hours


def _rounded(dollars: float) -> str:
    """Returns two significant digits, so that a reason's text seldom changes."""
    digits = max(2, 1 - math.floor(math.log10(dollars))) if dollars > 0 else 2
    return f"{float(f'{dollars:.2g}'):.{digits}f}"
