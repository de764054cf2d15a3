"""The kinds of consolidation. Each only proposes moves, and the objective chooses among them."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from nodesmith.api import keys
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, PodState, until_pods_change
from nodesmith.planning.costs import disruption_cost, workload_requests
from nodesmith.planning.disruption.effort import TtlCache
from nodesmith.planning.disruption.evaluate import MoveEvaluator
from nodesmith.planning.disruption.fencing import MOST_FENCED
from nodesmith.planning.disruption.objective import LEAST_SAVING
from nodesmith.planning.disruption.placement import PlacementSimulation
from nodesmith.planning.moves.move import Move
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer, shadow_prices
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER, Eviction
from nodesmith.planning.proof.steering import can_be_steered
from nodesmith.planning.rules.budgets import BudgetTracker

MERGE_SIZES = (2, 3, 4, 6, 10, 16, 32)
PAIRS_TO_MERGE, PAIRS_TO_DELETE = 4, 8  # every pair of so many nodes is proposed. A deletion is quick to work out
WELL_FILLED = 0.03  # a new node would waste about this share of its price too
REPACKED_SHARES = (0.95, 0.8, 0.5)
"""A repacking takes the fewest nodes that have one of these shares of the waste."""

Sources = tuple[NodeState, ...]


class MoveProposer:
    """Proposes sets of nodes to remove together, for one plan. Its lists of nodes are as `ranked` returns them."""

    def __init__(
        self, evaluator: MoveEvaluator, budgets: BudgetTracker, rates: TtlCache[Mapping[str, float]], reason: str
    ) -> None:
        self._evaluator, self._budgets, self._rates, self._reason = evaluator, budgets, rates, reason
        self._planning, self._cluster = evaluator.planning, evaluator.planning.cluster
        self._hourly = evaluator.objective.hourly_cost
        self.waste = cache(self._waste)
        """Returns what a node costs an hour beyond what its pods would at the pool's best rates."""

    def ranked(self, nodes: Sequence[NodeState]) -> list[NodeState]:
        """Returns the nodes with the most waste for each pod first. Time does not change that order."""
        return sorted(nodes, key=lambda node: (-self.waste(node) / disruption_cost(node), node.name))

    def removable(self, nodes: Sequence[NodeState], most: float = math.inf) -> list[NodeState]:
        """Greedily picks nodes whose pods all fit on the remaining nodes, so that no pod is sent to the next to go."""
        cluster, evaluator, removable = self._cluster, self._evaluator, list[NodeState]()
        if len(nodes) < 2:
            return list(nodes)
        assumed: dict[NodeState, list[Eviction]] = defaultdict(list)
        with cluster.trial():
            destinations = evaluator.destinations(self._reason, evaluator.avoided_by(nodes[:1]))
            free_capacity = FreeCapacityIndex.fullest_first(destinations)
            for node in itertools.takewhile(lambda _: len(removable) < most, nodes):
                with cluster.trial() as attempt:
                    for eviction in assumed[node]:
                        cluster.lift(eviction.pod, node)
                    evictions = [*assumed[node], *self._planning.vacate([node])]
                    rest = free_capacity.without([node.name])
                    simulation = PlacementSimulation(evaluator.options, evictions, rest)
                    if simulation.place():
                        attempt.keep()
                        free_capacity = rest
                        free_capacity.measure_again(simulation.placer.assumed_pods)
                        removable.append(node)
                        for host, pods in simulation.placer.assumed_pods.items():
                            assumed[host] += (Eviction(pod, node) for pod in pods)
        return removable

    def pairs_worth_more(
        self, deletable: Sequence[NodeState], removable: Sequence[NodeState]
    ) -> Iterator[list[Sources]]:
        """Yields for each pool the pairs of nodes that cost more than its removable ones, the costliest first."""
        for pool, nodes in grouped(deletable, lambda node: node.pool_name).items():
            to_beat = self.price(node for node in removable if node.pool_name == pool) + LEAST_SAVING
            pairs = (pair for pair in itertools.combinations(nodes[:PAIRS_TO_DELETE], 2) if self.price(pair) > to_beat)
            yield sorted((pair for pair in pairs if self.affordable(pair) == pair), key=self.price, reverse=True)

    def merges(self, ranked: Sequence[NodeState]) -> Iterator[Iterator[Sources]]:
        """Yields series of ever larger sets whose pods could likely share nodes: of all, a pool, a zone, and both."""
        families: dict[tuple[str, ...], list[NodeState]] = defaultdict(list)
        for node in ranked:
            pool, zone = node.pool_name, node.shape.labels.get(keys.ZONE, "")
            for family in ((), (pool,), ("", zone), (pool, zone)):
                families[family].append(node)
        for nodes in dict.fromkeys(map(self.affordable, families.values())):
            yield (nodes[:size] for size in dict.fromkeys(min(size, len(nodes)) for size in MERGE_SIZES) if size > 1)
        pairs = (pair for pair in itertools.combinations(ranked[:PAIRS_TO_MERGE], 2) if self.affordable(pair) == pair)
        yield from (iter([pair]) for pair in pairs)

    def repackings(self, ranked: Sequence[NodeState]) -> Iterator[list[Sources]]:
        """Yields for each pool some sets whose pods could be packed afresh onto new nodes, the most promising first."""
        for members in grouped(filter(self._gain, ranked), lambda node: node.pool_name).values():
            nodes = self.affordable(self.first_of_each_pool(members, self.can_repack))
            gains = list(itertools.accumulate(map(self._gain, nodes)))
            sets = (nodes[: int(np.searchsorted(gains, share * gains[-1])) + 1] for share in REPACKED_SHARES if nodes)
            hopes = map(self.guess, dict.fromkeys(sets))
            large = [hope for hope in hopes if hope.evictions > MOST_PODS_TO_STEER]  # the exact search does the others
            large.sort(key=lambda hope: -self._evaluator.objective.appraise(hope).gain)
            yield [hope.sources for hope in large]

    def can_repack(self, node: NodeState) -> bool:
        options = self._evaluator.options
        if self._reason != UNDERUTILIZED or options.pools.have_soft_taints or self._planning.keeps_buffer_room(node):
            return False
        spot = node.shape.labels.get(keys.CAPACITY_TYPE) == keys.SPOT
        return (options.policy.spot_to_spot or not spot) and all(map(can_be_steered, _samples(node)))

    def repack(self, sources: Sources, packer: Packer = pack) -> Move | Reason:
        """Returns the move that puts all the pods on new nodes, with no room to spare and so steered by fences."""
        found = self._evaluator.evaluate(self._reason, sources, use_existing=False, packer=packer)
        if isinstance(found, Reason):
            return found
        if (launches := len(found.launches)) > MOST_FENCED and len(sources) > 1:
            return self.repack(sources[: len(sources) // math.ceil(launches / MOST_FENCED)] or sources[:1])
        return replace(found, steered=1 < launches <= MOST_FENCED)

    def guess(self, sources: Sources) -> Move:
        """Returns the move that puts the pods on well-filled nodes of the best types, were there such a move."""
        return Move(self._reason, sources, saving=sum(map(self._gain, sources)))

    def affordable(self, nodes: Iterable[NodeState]) -> Sources:
        """Returns the first of the nodes that the budgets and the limit on pods let go in one move."""
        allowed = self._budgets.within_budget(nodes, self._reason)
        pods = itertools.accumulate(len(node.workloads) for node in allowed)
        return tuple(allowed[: max(1, sum(total <= self._evaluator.effort.limits.pods_in_a_move for total in pods))])

    def first_of_each_pool(
        self, ranked: Sequence[NodeState], suits: Callable[[NodeState], bool], beyond_the_budget: int = 0
    ) -> list[NodeState]:
        """Returns as many nodes that suit as each pool's budget allows. It spares itself the test of the others."""
        left = Counter(node.pool_name for node in self._budgets.within_budget(ranked, self._reason))
        found = []
        for node in ranked:
            if left[pool := node.pool_name] + beyond_the_budget > 0 and suits(node):
                left[pool] -= 1
                found.append(node)
        return found

    def price(self, nodes: Iterable[NodeState]) -> float:
        return sum(map(self._hourly, nodes))

    def _gain(self, node: NodeState) -> float:
        return max(self.waste(node) - WELL_FILLED * self._hourly(node), 0)

    def _waste(self, node: NodeState) -> float:
        if (rates := self._rates.get(node.pool_name)) is None:
            self._rates.keep(node.pool_name, rates := self._best_rates(node.pool_name))
        worth = sum([rates.get(resource, 0) * amount for resource, amount in workload_requests(node).items()])
        return self._hourly(node) - worth

    @cached_property
    def _by_pool(self) -> Mapping[str, Sequence[NodeState]]:
        return grouped(self._cluster.nodes.values(), lambda node: node.pool_name)

    def _best_rates(self, pool: str) -> Mapping[str, float]:
        """Returns the shadow prices of the resources, for the pods that the pool has now."""
        options = self._evaluator.options.options()
        groups = [own for own in options.offering_groups if own.template.pool.name == pool and len(own.frontier)]
        if not groups:
            return {}
        room = np.concatenate([own.room[own.frontier] for own in groups])
        price = np.concatenate([own.price[own.frontier] for own in groups])
        loads = [workload_requests(node) for node in self._by_pool[pool]]
        demand = np.array([sum(load.get(name, 0) for load in loads) for name in options.resources], dtype=np.float64)
        return dict(zip(options.resources, shadow_prices(room, price, demand)[0].tolist(), strict=True))


@until_pods_change
def _samples(node: NodeState) -> list[PodState]:
    return list({(state.cls, state.pod.spec.scheduler_name): state for state in node.workloads}.values())
