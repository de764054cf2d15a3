"""Moves that replace drifted nodes, at whatever price."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from nodesmith.api.karpenter import DRIFTED
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.disruption.admit import accept, add_launch, loses_its_replacements
from nodesmith.planning.disruption.effort import SearchEffort, TtlCache, cache_key
from nodesmith.planning.disruption.placement import LaunchOptionsCache, PlacementSimulation
from nodesmith.planning.disruption.pool_limits import PoolWeights, limit_passed
from nodesmith.planning.launch.launches import FallbackLimits
from nodesmith.planning.moves.move import Move, PodPlacement
from nodesmith.planning.pools import LaunchablePools, gate_refusal
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.provisioning.static_pools import headroom_refusal, launches_for
from nodesmith.planning.rules.budgets import BudgetTracker
from nodesmith.planning.state import PlanningState

SOURCES_PER_MOVE = 20  # more would pack a little better, and all roll back together


class DriftPlanner:
    """Plans the moves that replace drifted nodes, for one plan."""

    def __init__(
        self,
        planning: PlanningState,
        launch_options: LaunchOptionsCache,
        budgets: BudgetTracker,
        effort: SearchEffort,
        refusals: TtlCache[Reason],
    ) -> None:
        self._planning, self._options, self._budgets = planning, launch_options, budgets
        self._effort, self._refusals, self._weights = effort, refusals, PoolWeights(planning.cluster)
        self.verdicts: dict[NodeState, Reason] = {}
        """For each node that cannot be replaced."""

    def roll(self, candidates: Sequence[NodeState], *, forced: bool, most: float = math.inf) -> list[Move]:
        """Starts moves for the first of one pool's candidates, and for no more than `most` of them."""
        self.verdicts |= {node: why for node in candidates if (why := self._refusals.get(cache_key([node])))}
        static = any(node.pool_name in self._options.pools.static for node in candidates[:1])
        size = largest = 1 if static else SOURCES_PER_MOVE
        moves, queue = [], [node for node in candidates if node not in self.verdicts]
        for _ in range(attempts := self._effort.limits.drift_attempts):
            sources = self._budgets.within_budget(queue[: int(min(size, most))], DRIFTED)
            if not sources:
                break
            if static and (why := static_pool_blocker(self._planning, sources[0].pool_name)):
                self.verdicts |= dict.fromkeys(queue, why)
                break
            placement = self._plan(sources, forced, static)
            proposal = self._proposal(sources, placement, forced)
            if not placement.unplaced and (why := limit_passed(self._planning, proposal, placement.launches)):
                if self._planning.replacements:  # it is the turn of the move that has passed it
                    self.verdicts |= dict.fromkeys(queue, why)
                    break
                placement.unplaced[sources[0].name] = why
            if not (placement.unplaced or forced) and (why := loses_its_replacements(self._planning, proposal)):
                placement.unplaced[sources[0].name] = why
            if placement.unplaced and len(sources) > 1:
                size = len(sources) // 2  # they may be crowding each other out of a limit
                continue
            del queue[: len(sources)]
            if placement.unplaced:
                self.verdicts[sources[0]] = why = next(iter(placement.unplaced.values()))
                self._refusals.keep(cache_key(sources), why, expensive=len(candidates) > attempts / 2)
            else:
                moves.append(self._accept(proposal))
                size, most = min(2 * size, largest), most - len(sources)
        else:
            self._effort.leave_untried()
        return moves

    def _plan(self, sources: Sequence[NodeState], forced: bool, static: bool) -> PodPlacement:
        # A Job may afford the pods of each node, but not those of all the nodes that go together.
        together = len(sources) > 1 or self._planning.moves
        if together and (awaited := self._planning.work_at_risk.awaited_by_drift(sources)):
            return PodPlacement(unplaced={sources[0].name: awaited[0]})
        if static:
            return self._one_for_one(sources[0], forced)
        heavy, lighter = self._weights.closed_to(sources, placement := self._place(sources, forced))
        within_weight = self._place(sources, forced, closed=set(lighter)) if heavy else placement
        failed = within_weight.unplaced or self._weights.launches_lighter_than(sources, within_weight)
        return placement if failed else within_weight

    def _one_for_one(self, source: NodeState, forced: bool) -> PodPlacement:
        """Plans a static node's replacement, even if no pod needs it: one that holds its pods, if there is one."""
        launch_options, cluster = self._options, self._planning.cluster
        pool = cluster.pools[source.pool_name]
        with cluster.trial():
            own_options = LaunchOptionsCache(cluster, LaunchablePools([pool], []), launch_options.policy, [source])
            placement = PlacementSimulation(own_options, self._lift([source], forced), ()).buy(FallbackLimits())
        if len(placement.launches) == 1 and not placement.unplaced:
            return placement
        with cluster.trial():
            self._planning.vacate([source], forced=forced)  # or it would count towards its zone
            launches, why = launches_for(cluster, pool, launch_options.policy, 1)
        if why:
            return PodPlacement(unplaced={source.name: why})
        with cluster.trial():
            placement = self._place([source], forced, also=[new := add_launch(cluster, launches[0])])
        placement.launches.insert(0, replace(launches[0], pods=tuple(placement.on_existing.pop(new, ()))))
        return placement

    def _lift(self, sources: Sequence[NodeState], forced: bool) -> list[Eviction]:
        planning = self._planning
        planning.buffer_room.occupy(planning.cluster, but_not=sources)
        return [*planning.vacate(sources, forced=forced), *planning.placeholders_on(sources)]

    def _place(
        self, sources: Sequence[NodeState], forced: bool, also: Sequence[NodeState] = (), closed: Container[str] = ()
    ) -> PodPlacement:
        planning, move = self._planning, Move(DRIFTED)
        with planning.cluster.trial():
            evictions = self._lift(sources, forced)
            # A node that this plan has only just thought of has no name to wait for.
            named = (node for node in planning.destinations() if node.node or node.claim)
            nodes = [node for node in named if planning.may_use(move, node) and node.name not in closed]
            simulation = PlacementSimulation(self._options, evictions, [*also, *nodes])
            simulation.place()
            return simulation.buy(FallbackLimits())

    def _proposal(self, sources: Sequence[NodeState], placement: PodPlacement, forced: bool) -> Move:
        saving = sum(hourly_cost(self._planning.cluster, node) for node in sources) - placement.cost
        return Move(DRIFTED, tuple(sources), placement, saving, forced=forced)

    def _accept(self, proposal: Move) -> Move:
        self._budgets.spend(proposal.sources, DRIFTED)
        # Drift needs no complete proof: it evicts what is safe, and buys more room if the rest then has none.
        return accept(self._planning, proposal, ())


def static_pool_blocker(planning: PlanningState, pool_name: str) -> Reason | None:
    """Returns why no node of a static pool can be replaced now."""
    cluster, pool = planning.cluster, planning.cluster.pools[pool_name]
    return gate_refusal(pool, planning.policy) or planning.pools.static[pool_name] or headroom_refusal(cluster, pool)
