"""What it costs, in dollars, to evict a node's pods."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.costs import dominant_share, pod_cost, workload_keys
from nodesmith.planning.rules.downtime import Downtime
from nodesmith.planning.rules.lost_work import at_risk_on, runs_to_completion
from nodesmith.planning.rules.recent_moves import REMEMBERED_FOR, ForgottenAt, moves_remembered

HOUR = timedelta(hours=1)
USUAL_PRICE = 0.035
LEAST_POD_HOURS, MOST_POD_HOURS = 0.05, 1.5
"""The default stays between what an average pod costs for these times, so that it suits cheap pools and GPUs."""
LOST_WORK = 5
"""An hour of lost work counts as this many hours of its room, since somebody also waits for the result."""
DOWNTIME = 2
"""An eviction that leaves its workload without a Ready replica costs this many times the price on top."""
STEEPNESS = 6
"""So a single replica's second move in a day costs 3 times the price, and its third up to 67 times."""


def default_price(average_pod: float) -> float:
    """Returns the price of an eviction in a pool whose average pod takes this many dollars an hour of its node."""
    return min(max(USUAL_PRICE, LEAST_POD_HOURS * average_pod), MOST_POD_HOURS * average_pod)


@dataclass(frozen=True)
class EvictionCost:
    """What some evictions cost, now and later."""

    fixed: float
    lost_each_hour: float = 0.0
    """How fast it grows, with the work that pods which run to completion would lose."""
    moved_lately: Sequence[tuple[float, float]] = ()
    """For each workload with recent moves, what its evictions would cost without those, and how many they are."""

    def after(self, hours: float) -> float:
        return self.fixed + self.lost_each_hour * hours + self.for_recent_moves(hours)

    def for_recent_moves(self, hours: float) -> float:
        forgotten = hours * (HOUR / REMEMBERED_FOR)
        return sum([cost * (n + n**STEEPNESS) for cost, moves in self.moved_lately if (n := moves - forgotten) > 0])


def total(costs: Iterable[EvictionCost]) -> EvictionCost:
    costs = list(costs)
    moved_lately = [entry for cost in costs for entry in cost.moved_lately]
    return EvictionCost(sum(cost.fixed for cost in costs), sum(cost.lost_each_hour for cost in costs), moved_lately)


def eviction_cost(
    node: NodeState, hourly: float, price: float, recent: ForgottenAt, now: datetime, downtime: Downtime
) -> EvictionCost:
    """Returns the cost for a node that costs `hourly`, in a pool with this price. At a price of 0 there is none."""
    if not price:
        return EvictionCost(0)
    weights = _weights_by_workload(node)
    moves = ((weights[name], moves_remembered(recent[name], now)) for name in weights if name in recent)
    fixed, lost_each_hour = price * sum(weights.values()), 0.0
    fixed += price * DOWNTIME * sum(pod_cost(pod) for pod, _ in downtime.on(node))
    for pod in filter(runs_to_completion, at_risk_on(node)):
        each_hour = LOST_WORK * hourly * dominant_share(node.pods[pod.key].cls.requests, node.shape.allocatable)
        lost_each_hour += each_hour
        fixed += each_hour * max((now - (pod.status.start_time or now)) / HOUR, 0)
    return EvictionCost(fixed, lost_each_hour, [(price * weight, count) for weight, count in moves if count])


@until_pods_change
def _weights_by_workload(node: NodeState) -> dict[str, float]:
    weights: dict[str, float] = defaultdict(float)
    for workload, state in zip(workload_keys(node), node.workloads, strict=True):
        if not state.cls.identity.terminating:
            weights[workload] += pod_cost(state.pod)
    return weights
