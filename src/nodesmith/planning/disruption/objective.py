"""The one measure of a consolidation, in dollars: what it saves, less what its evictions and its overlap cost.

A saving is in dollars an hour, so it must be counted for some time. That is the time for which the room has already
been paid for unused, plus the time for which the saving is likely to last. A move is worth starting once it pays.
"""

import math
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
from typing import NamedTuple

from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.api.karpenter import EMPTY, INITIALIZED
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import dominant_share, hourly_cost, idle_share, staying_nodes, workload_requests
from nodesmith.planning.disruption.eviction_costs import HOUR, EvictionCost, default_price, eviction_cost, total
from nodesmith.planning.disruption.pool_limits import PoolWeights, exceeded_resource, unfinished_surges
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.candidates import staying_pods
from nodesmith.planning.rules.downtime import Downtime
from nodesmith.planning.rules.idle_time import ALWAYS_IDLE, idle_record
from nodesmith.planning.rules.job_progress import JobProgress
from nodesmith.planning.rules.recent_moves import recent_moves
from nodesmith.planning.rules.successor_first import SuccessorFirstRules

LEAST_SAVING = 1e-6  # less is a rounding error
USUAL_SPARE_SHARE, HOURS_FOR_SPARE_ROOM = 0.05, 10
"""A pool soon needs a little spare room again. A saving is expected to last an hour for each further tenth."""
LEAST_HOURS_AHEAD, MOST_HOURS_AHEAD = 0.1, 4
STILLNESS_LASTS = 3
"""It lasts longer by this many times the time for which no pod has come to the pool or left it."""
WORTH_OF_ROOM = 0.6
"""For the rest of the time, spare room that the pool's usual pods could use is worth this share of its price."""
OVERLAP_HOURS = 5 / 60  # a replacement runs beside its sources while it starts and they drain
LONGEST_WAIT_HOURS = 24 * 365
HIGHEST_PRICE = 1e9  # no saving pays for that either, and sums of it stay finite
NOT_YET_WORTH_MOVING = "NotYetWorthMoving"


class Appraisal(NamedTuple):
    """What the objective makes of one move."""

    gain: float
    """Dollars: the saving for as long as it counts, less the cost. Moves are ranked by this."""
    wait: Reason | None = None
    """Why it is not worth starting yet."""


class _PoolTerms(NamedTuple):
    price: float
    """Of one eviction."""
    hours_for_room: float
    hours_still: float
    requests: Resources
    used: float
    """Dollars an hour of its nodes that those requests take."""

    def usable(self, allocatable: Resources, *taken: Resources) -> float:
        """Returns the dollars an hour of a node's free room that pods of the pool's usual mix could use."""
        least = math.inf if self.requests else 0
        for resource, asked in self.requests.items():
            free = allocatable.get(resource, 0)
            for own in taken:
                free -= own.get(resource, 0)
            least = min(least, free / asked)
        return self.used * max(least, 0)


class Objective:
    """Appraises consolidations, for the length of one plan."""

    def __init__(
        self, cluster: Cluster, weights: PoolWeights, look_ahead: timedelta = timedelta(0), missing_right: str = ""
    ) -> None:
        """With `look_ahead`, it judges as if nothing happened for that long."""
        self._cluster, self._weights, self._now = cluster, weights, cluster.now + look_ahead
        self._recent, self._jobs = recent_moves(cluster.pools.values()), JobProgress(cluster)
        self.hourly_cost, self._terms = cache(partial(hourly_cost, cluster)), cache(self._terms_of)
        self._downtime = Downtime(cluster, SuccessorFirstRules(cluster, cluster.now, missing_right))
        self._has_excess, self._members = cache(self._has_excess_of), cache(partial(staying_nodes, cluster))
        self._cost, self._hours_idle = cache(self._cost_of), cache(self._hours_idle_of)

    def eviction_price(self, pool: str) -> float:
        return self._terms(pool).price

    def hours_still(self, pool: str) -> float:
        return self._terms(pool).hours_still

    def eviction_cost(self, node: NodeState) -> float:
        return self._cost(node).after(0)

    def priced(self, move: Move) -> Move:
        """Returns the move with what its evictions cost."""
        return replace(move, eviction_cost=sum(map(self.eviction_cost, move.sources)))

    def appraise(self, move: Move, *, at_most: bool = False) -> Appraisal:
        """Returns the move's gain, and its wait if it has one. With `at_most`, its saving is an upper bound."""
        pools = dict.fromkeys(node.pool_name for node in move.sources)
        excess = not move.launches and all(map(self._has_excess, pools))
        if move.reason == EMPTY or excess or not any(map(self.eviction_price, pools)):
            return Appraisal(move.saving)
        cost = total([*map(self._cost, move.sources), EvictionCost(OVERLAP_HOURS * move.placement.cost)])
        # A Job may end at any time, and its node would then go for nothing.
        lasting = not cost.lost_each_hour
        terms = list(map(self._terms, pools)) if lasting else []
        for_room, still = min([t.hours_for_room for t in terms] or [0]), min([t.hours_still for t in terms] or [0])
        net = move.saving + (WORTH_OF_ROOM * max(self._room_gained(move), -move.saving) if lasting else 0)
        counted = net * (self._hours_waited(move) + for_room) + move.saving * STILLNESS_LASTS * still
        gain = counted - cost.after(0)
        if not lasting and (nearly_done := self._jobs.nearly_done(move.sources, self._now)):
            return Appraisal(min(gain, 0), nearly_done)
        if gain >= 0:
            return Appraisal(gain)
        hours = _hours_until_paid(counted, net + move.saving * STILLNESS_LASTS * lasting, cost)
        until = None if hours is None else (self._now + hours * HOUR).replace(microsecond=0) + timedelta(seconds=1)
        return Appraisal(gain, _wait(move, cost, until, at_most))

    def _has_excess_of(self, pool: str) -> bool:
        """Whether a rollback has left the pool above its limit. To end that waits for no price."""
        cluster = self._cluster
        return bool(exceeded_resource(self._weights.room(pool)) and unfinished_surges(cluster, cluster.pools[pool]))

    def _room_gained(self, move: Move) -> float:
        """Returns by how many dollars an hour the usable room grows. To remove or fill stranded room loses none."""
        gained = sum(self._terms(new.pool.name).usable(new.shape.allocatable, new.requests) for new in move.launches)
        for host, pods in move.placement.on_existing.items():
            gained += self._usable(host, *(state.cls.requests for state in pods)) - self._usable(host)
        return gained - sum(map(self._usable, move.sources))

    def _usable(self, node: NodeState, *more: Resources) -> float:
        ours = node.pool_name in self._cluster.pools
        return self._terms(node.pool_name).usable(node.shape.allocatable, node.requested, *more) if ours else 0

    def _hours_waited(self, move: Move) -> float:
        """Returns for how long on average the room that the move frees or fills has been unused."""
        room = {node: self.hourly_cost(node) * (idle_share(node) + ALWAYS_IDLE) for node in move.sources}
        for host, pods in move.placement.on_existing.items():
            taken = sum(dominant_share(state.cls.requests, host.shape.allocatable) for state in pods)
            room[host] = self.hourly_cost(host) * taken
        return sum(dollars * self._hours_idle(node) for node, dollars in room.items()) / (sum(room.values()) or 1)

    def _hours_idle_of(self, node: NodeState) -> float:
        changed_at = self._last_pod_event(node)
        return self._hours_since(idle_record(node.claim, idle_share(node), changed_at).since) if node.claim else 0

    def _last_pod_event(self, node: NodeState) -> datetime:
        if (claim := node.claim) is None:
            return self._cluster.now
        joined = (initialized := claim.status.condition(INITIALIZED)) and initialized.last_transition_time
        return claim.status.last_pod_event_time or joined or self._cluster.now

    def _hours_since(self, moment: datetime) -> float:
        return max((self._now - moment) / HOUR, 0)

    def _cost_of(self, node: NodeState) -> EvictionCost:
        price = self.eviction_price(node.pool_name)
        return eviction_cost(node, self.hourly_cost(node), price, self._recent, self._now, self._downtime)

    def _terms_of(self, pool: str) -> _PoolTerms:
        nodes = [node for node in self._members().get(pool, ()) if not node.shape.starting]
        used = sum(self.hourly_cost(n) * dominant_share(workload_requests(n), n.shape.allocatable) for n in nodes)
        if (price := pool_settings(self._cluster.pools[pool]).eviction_price) is None:
            price = default_price(used / max(sum(len(staying_pods(node)) for node in nodes), 1))
        spare = 1 - used / (sum(map(self.hourly_cost, nodes)) or 1) - USUAL_SPARE_SHARE
        for_room = min(max(HOURS_FOR_SPARE_ROOM * spare, LEAST_HOURS_AHEAD), MOST_HOURS_AHEAD)
        still = self._hours_since(max(map(self._last_pod_event, nodes), default=self._now))
        requests = {r: asked for r in (CPU, MEMORY) if (asked := sum(workload_requests(n).get(r, 0) for n in nodes))}
        return _PoolTerms(min(price, HIGHEST_PRICE), for_room, still, requests, used)


def _hours_until_paid(counted: float, each_hour: float, cost: EvictionCost) -> float | None:
    """Returns when the saving will have caught up with the cost, by Newton's method. The cost is convex."""
    hours, step = 0.0, 1e-4
    while (short := cost.after(hours) - counted - each_hour * hours) > 0:
        slope = each_hour - (cost.after(hours + step) - cost.after(hours)) / step
        if slope <= 0 or (hours := hours + max(short / slope, step)) > LONGEST_WAIT_HOURS:
            return None
    return hours


def _wait(move: Move, cost: EvictionCost, until: datetime | None, at_most: bool) -> Reason:
    others, dollars = len(move.sources) - 1, cost.after(0)
    what = f"{'replacing' if move.launches else 'removing'} it{f' and {others} more' * bool(others)}"
    saving = f"{'at most ' * at_most}${_rounded(move.saving)} an hour"
    pods = "1 pod" if move.evictions == 1 else f"{move.evictions} pods"
    causes = {"work that would be lost": cost.lost_each_hour, "recent moves": cost.for_recent_moves(0) > dollars / 10}
    counting = " and ".join(cause for cause, counts in causes.items() if counts)
    message = f"{what} would save {saving}, and moving {pods} would cost ${_rounded(dollars)}"
    message += f", counting {counting}" * bool(counting)
    outrun = cost.lost_each_hour >= move.saving > 0
    never = ": its pods gather work too fast for that to pay" if outrun else ": that would take over a year to pay"
    message += ", so it waits until that pays" if until else never
    return Reason(NOT_YET_WORTH_MOVING, message, f"nodepool/{move.sources[0].pool_name}", until)


def _rounded(dollars: float) -> str:
    """Returns two significant digits, so that a reason's text seldom changes."""
    digits = max(2, 1 - math.floor(math.log10(dollars))) if dollars > 0 else 2
    return f"{float(f'{dollars:.2g}'):.{digits}f}"
