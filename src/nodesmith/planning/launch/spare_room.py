"""Buying for the pods that will come next, so that a pool which grows in small steps has less to consolidate.

The cheapest node for a few pods is small, and has just their mix of CPU and memory. The scheduler then fills it with
other pods until one of the two runs out. So a pool pays a little more for fewer nodes whose spare room it can use.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.quantity import PODS, Resources, add_resources
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import NodePool
from nodesmith.api.meta import ObjectMeta
from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.state import PodClass
from nodesmith.planning.costs import hourly_cost, staying_nodes, workload_requests
from nodesmith.planning.launch.launches import NodeDraft, NodeDrafts
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.packing.greedy import packed, price_of
from nodesmith.planning.packing.problem import PackedNode, Packer, PackingProblem, budget_left
from nodesmith.planning.rules.consolidatable import prices_evictions
from nodesmith.scheduling.host_limits import most_per_host

SHARE_OF_THE_BILL, AVERAGE_PODS = 0.06, 25
"""One plan may pay this much for spare room in a pool, but no more than so many of its pods cost."""
WORTH_OF_SPARE_ROOM, WORTH_WHILE_GROWING = 0.95, 1.2
"""As shares of its price. Room that is about to be needed also spares pods a wait."""
GROWING_FOR = timedelta(minutes=5)
"""For this long after a launch for pending pods, a pool counts as growing."""
LEAST_OF_THE_ROOM = 0.9  # a claim asks for this much of the spare room, so that types of about that size will do too
FEW_PODS = 500  # more fill large nodes anyway
MOST_ENLARGED = 500  # of a pool's launches in one plan, to bound its time


class _PoolSize(NamedTuple):
    requests: Resources
    bill: float
    growing: bool


class SpareRoomBuyer:
    """Decides how much spare room the launches of one plan get. Pools that take every saving get none."""

    def __init__(self, options: LaunchOptions) -> None:
        self._options, self._size = options, cache(self._size_of)
        self._members = cache(partial(staying_nodes, options.cluster))

    def preferring_fewer_nodes(self, packer: Packer, pools: Iterable[NodePool]) -> Packer:
        own = {pool.name: pool for pool in pools}
        return partial(self._pack, packer, list(own)) if all(map(prices_evictions, own.values())) else packer

    def _pack(self, packer: Packer, pools: Sequence[str], problem: PackingProblem) -> list[PackedNode]:
        cheapest = packer(problem)
        if len(cheapest) < 2 or packed(cheapest) > FEW_PODS:
            return cheapest
        allowance = self._allowance(pools, price_of(problem, cheapest), packed(cheapest))
        fewer = packer(replace(problem, price=problem.price + allowance))
        as_good = packed(fewer) >= packed(cheapest) and (budget_left(problem, fewer) >= 0).all()
        affordable = price_of(problem, fewer) <= price_of(problem, cheapest) + allowance
        return fewer if as_good and affordable and len(fewer) < len(cheapest) else cheapest

    def enlarge(self, drafts: NodeDrafts) -> None:
        """Gives each draft the size that is cheapest once the room that its pool's usual pods could use is deducted."""
        for name, own in grouped(drafts, lambda draft: draft.offerings.template.pool.name).items():
            template, size = own[0].offerings.template, self._size(name)
            if template.min_values or not prices_evictions(template.pool):
                continue
            loads = np.sum([draft.load for draft in own], axis=0)
            demand = loads + [size.requests.get(resource, 0) for resource in self._options.resources]
            pods = loads[self._options.resources.index(PODS)]
            left = self._allowance([name], sum(draft.price for draft in own), pods)
            worth = WORTH_WHILE_GROWING if size.growing else WORTH_OF_SPARE_ROOM
            shareable = (draft for draft in own if not all(map(_is_limited_by_host, draft.asked_for)))
            for draft in sorted(shareable, key=lambda draft: -draft.price)[:MOST_ENLARGED]:
                left -= self._enlarge(drafts, draft, demand, worth, left)

    def _enlarge(self, drafts: NodeDrafts, draft: NodeDraft, demand: Floats, worth: float, most: float) -> float:
        """Resizes one draft, and returns what that adds to the bill."""
        offerings, load, before = draft.offerings, draft.load, draft.price
        asked = np.flatnonzero(demand[: len(offerings.requestable)])
        room, demand = offerings.room[:, asked], demand[asked]
        held = (room / demand).min(axis=1) * offerings.available
        best_rate = (offerings.price[held > 0] / held[held > 0]).min(initial=np.inf)
        usable = ((room - load[asked]) / demand).min(axis=1)
        allowed = self._options.fitting(offerings, load, drafts.draw(draft)) & (offerings.price <= before + most)
        if not (allowed.any() and np.isfinite(best_rate)):
            return 0
        best = int(np.where(allowed, offerings.price - worth * best_rate * usable, np.inf).argmin())
        if offerings.price[best] > before:
            draft.least_load = load.copy()
            draft.least_load[asked] += np.floor(LEAST_OF_THE_ROOM * usable[best] * demand)
            drafts.shrink(draft)
        return draft.price - before

    def _allowance(self, pools: Sequence[str], price: float, pods: float) -> float:
        """Returns the dollars an hour for spare room, in pools that are about to get these further pods."""
        sizes = list(map(self._size, pools))
        bill, pods = price + sum(size.bill for size in sizes), pods + sum(size.requests.get(PODS, 0) for size in sizes)
        return bill * min(SHARE_OF_THE_BILL, AVERAGE_PODS / max(pods, 1))

    def _size_of(self, pool: str) -> _PoolSize:
        cluster, nodes, requests = self._options.cluster, self._members().get(pool, ()), Resources()
        for node in nodes:
            add_resources(requests, node.requested if node.shape.starting else workload_requests(node))
        growing = any(_is_recent_growth(node.claim.metadata, cluster.now) for node in nodes if node.claim)
        return _PoolSize(requests, sum(hourly_cost(cluster, node) for node in nodes), growing)


def _is_limited_by_host(cls: PodClass) -> bool:
    """Whether more such pods would need more nodes, and not more room."""
    return most_per_host(cls, cls.needs.required) < math.inf


def _is_recent_growth(claim: ObjectMeta, now: datetime) -> bool:
    for_pending_pods = keys.PLANNED_FOR in claim.annotations and keys.REPLACES not in claim.annotations
    return for_pending_pods and claim.creation_timestamp is not None and now < claim.creation_timestamp + GROWING_FOR
