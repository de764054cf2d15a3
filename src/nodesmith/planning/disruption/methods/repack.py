"""Finds a pool's most wasteful nodes, and packs all their pods afresh onto new ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from itertools import accumulate, islice

import numpy as np

from nodesmith.api import keys
from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, PodState, until_pods_change
from nodesmith.planning.costs import hourly_cost, workload_requests
from nodesmith.planning.disruption.effort import SearchCache
from nodesmith.planning.disruption.evaluate import LEAST_SHARE_OF_A_REPACKING, MoveEvaluator
from nodesmith.planning.disruption.fencing import MOST_FENCED
from nodesmith.planning.disruption.objective import LEAST_SAVING
from nodesmith.planning.moves.move import Move
from nodesmith.planning.packing.fleet import MOST_NODES, pack_thoroughly
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer, shadow_prices
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER
from nodesmith.planning.proof.steering import can_be_steered
from nodesmith.planning.rules.budgets import BudgetTracker
from nodesmith.planning.rules.records import is_as_repacked

WASTED_SHARES = (0.03, 0.1, 0.25)
"""Nodes that waste this much of their price go together. If that saves too little, the next share is tried."""
# A repacking moves nearly every pod, so it must save a share of the bill, and clearly more than a proved deletion.
LEAST_SHARE_OF_THE_BILL, BETTER_THAN_DELETING, DELETIONS_TO_PROVE = 0.01, 0.03, 3
LONGEST_WAIT_FOR_MORE_NODES = timedelta(minutes=2)  # so that one scale-down makes one move
SAME_WASTE = 1.1  # amounts within this factor count as the same question
WORTH_THOROUGHNESS = 0.05  # of the cluster's bill, since pending pods wait while the integer program runs

Waste = dict[NodeState, float]
"""Dollars an hour that a node costs beyond what its pods would, at the best rates for CPU, memory and so on."""


class RepackingPlanner:
    """Proposes, for one plan, to replace a pool's most wasteful nodes all together."""

    def __init__(
        self,
        evaluator: MoveEvaluator,
        budgets: BudgetTracker,
        search_cache: SearchCache,
        nearly_consolidatable: Sequence[NodeState],
    ) -> None:
        self._options, self._evaluator, self._budgets, self._cache = evaluator.options, evaluator, budgets, search_cache
        self._cluster, self._nearly_consolidatable = evaluator.planning.cluster, dict.fromkeys(nearly_consolidatable)
        self._cost_of = cache(partial(hourly_cost, self._cluster))
        self._candidates: dict[str, list[NodeState]] = {}
        self._has_been_thorough = False
        self.waiting: dict[str, Reason] = {}
        """Pools to leave alone for now."""

    def assess(self, candidates: Sequence[NodeState]) -> None:
        """Notes each pool's candidates, or that the pool waits for more of them."""
        if not candidates or self._options.pools.have_soft_taints:
            return
        by_pool: dict[str, list[NodeState]] = defaultdict(list)
        for node in (*candidates, *self._nearly_consolidatable):
            spot = node.shape.labels.get(keys.CAPACITY_TYPE) == keys.SPOT
            if (self._options.policy.spot_to_spot or not spot) and not is_as_repacked(node):
                by_pool[node.pool_name].append(node)
        for pool, nodes in by_pool.items():
            # To wait would forfeit a turn at the budget that was long in coming.
            unsettled = not self._budgets.starved(pool) and any(node in self._nearly_consolidatable for node in nodes)
            if not self._waits_for_more_nodes(pool, self._waste(pool, nodes) if unsettled else {}):
                self._candidates[pool] = [node for node in nodes if node not in self._nearly_consolidatable]

    def proposal(self, pool: str, deletions: Sequence[Move], is_futile: Callable[[Move], bool]) -> Move | None:
        """Returns the pool's repacking if it clearly beats any deletion, since it keeps other moves waiting."""
        nodes, budget = self._candidates.pop(pool, []), self._budgets.remaining(pool, UNDERUTILIZED)
        if not nodes or any(sum(node.pool_name == pool for node in move.sources) >= budget for move in deletions):
            return None
        waste, least = self._waste(pool, nodes), self._least_saving(nodes)
        if not (sets := list(self._sets(waste, budget))):
            return None
        rival = _best_saving(deletions, is_futile)
        for sources in sets:
            wasted, price = sum(map(waste.__getitem__, sources)), self._price(sources)
            to_beat = max(least, rival + BETTER_THAN_DELETING * max(price - rival, 0))
            # In a cluster that never holds still, it is the same question for as long as the waste is much the same.
            question = pool, *(round(math.log(amount, SAME_WASTE)) for amount in (wasted, price, to_beat))
            if wasted < to_beat or self._cache.repackings.get(question):
                continue
            if isinstance(found := self._evaluate(sources), Move) and found.saving >= to_beat:
                return found
            self._cache.repackings.keep(question, True)
        return None

    def cheaper_than(self, known: Move) -> Move | None:
        """Returns the same move with a better choice of new nodes. That takes seconds, so a plan asks it once."""
        if self._has_been_thorough or not 0 < len(known.launches) <= MOST_NODES:
            return None
        if self._price(known.sources) < WORTH_THOROUGHNESS * self._price(list(self._cluster.nodes.values())):
            return None
        self._has_been_thorough = True
        found = self._evaluate(known.sources, pack_thoroughly)
        return found if isinstance(found, Move) and found.saving > known.saving + LEAST_SAVING else None

    def _waste(self, pool: str, nodes: Sequence[NodeState]) -> Waste:
        """Returns the waste of those nodes that waste enough to be worth a look."""
        if _pods_on(nodes) <= MOST_PODS_TO_STEER:
            return {}
        options = self._options.options()
        groups = [own for own in options.offering_groups if own.template.pool.name == pool and len(own.frontier)]
        if not groups:
            return {}
        room = np.concatenate([own.room[own.frontier] for own in groups])
        price = np.concatenate([own.price[own.frontier] for own in groups])
        loads = np.array([[workload_requests(node).get(name, 0) for name in options.resources] for node in nodes])
        worth = loads @ shadow_prices(room, price, loads.sum(axis=0).astype(np.float64))[0]
        waste = {node: self._price([node]) - float(own) for node, own in zip(nodes, worth, strict=True)}
        return {node: own for node, own in waste.items() if own > WASTED_SHARES[0] * self._price([node])}

    def _waits_for_more_nodes(self, pool: str, waste: Waste) -> bool:
        """Whether a scale-down is still reaching nodes. Starting with the first would move pods onto the last."""
        began, now = self._cache.repacking_waits, self._cluster.now
        if self._nearly_consolidatable.keys().isdisjoint(waste) or not self._is_promising(list(waste), waste):
            began.pop(pool, None)
        elif now < (until := began.setdefault(pool, now) + LONGEST_WAIT_FOR_MORE_NODES):
            message = f"more nodes of nodepool {pool} are about to pass consolidateAfter, and may be repacked with it"
            self.waiting[pool] = Reason("ConsolidateAfter", message, f"nodepool/{pool}", until)
        return pool in self.waiting

    def _sets(self, waste: Waste, budget: float) -> Iterator[tuple[NodeState, ...]]:
        ranked, offered = sorted(waste, key=lambda node: (-waste[node], node.name)), set()
        most_pods = self._evaluator.effort.limits.pods_in_a_repacking
        for share in WASTED_SHARES:
            members = (node for node in ranked if waste[node] > share * self._price([node]))
            steerable = (n for n in members if not n.shape.leaving and all(map(can_be_steered, _samples(n))))
            chosen = self._budgets.within_budget(islice(steerable, int(min(budget, most_pods))), UNDERUTILIZED)
            pods = accumulate(len(node.workloads) for node in chosen)
            sources = tuple(node for node, total in zip(chosen, pods, strict=True) if total <= most_pods)
            if self._is_promising(sources, waste) and sources not in offered:
                offered.add(sources)
                yield sources

    def _evaluate(self, sources: Sequence[NodeState], packer: Packer = pack) -> Move | Reason:
        with self._evaluator.effort.unmetered():
            found = self._evaluator.evaluate(UNDERUTILIZED, sources, use_existing=False, packer=packer)
        if isinstance(found, Reason):
            return found
        if (launches := len(found.launches)) > MOST_FENCED and len(sources) > 1:
            return self._evaluate(sources[: len(sources) // math.ceil(launches / MOST_FENCED)] or sources[:1])
        return replace(found, steered=1 < launches <= MOST_FENCED)

    def _is_promising(self, nodes: Sequence[NodeState], waste: Waste) -> bool:
        """Whether the nodes waste enough, and have too many pods for the exhaustive search."""
        enough = LEAST_SHARE_OF_A_REPACKING * self._price(nodes)
        return _pods_on(nodes) > MOST_PODS_TO_STEER and sum(map(waste.__getitem__, nodes)) > enough

    def _least_saving(self, nodes: Sequence[NodeState]) -> float:
        """Returns a share of the bill or, in a large pool, the price of an average node."""
        return self._price(nodes) * min(LEAST_SHARE_OF_THE_BILL, 1 / len(nodes))

    def _price(self, nodes: Sequence[NodeState]) -> float:
        return sum(map(self._cost_of, nodes))


def _best_saving(deletions: Sequence[Move], is_futile: Callable[[Move], bool]) -> float:
    """Returns the best saving of a deletion that can be proved. Giving way to another would let lesser moves start."""
    ranked = enumerate(sorted(deletions, key=lambda estimate: -estimate.saving))
    return next((move.saving for rank, move in ranked if rank >= DELETIONS_TO_PROVE or not is_futile(move)), 0)


def _pods_on(nodes: Sequence[NodeState]) -> int:
    return sum(len(node.workloads) for node in nodes)


@until_pods_change
def _samples(node: NodeState) -> list[PodState]:
    return list({(state.cls, state.pod.spec.scheduler_name): state for state in node.workloads}.values())
