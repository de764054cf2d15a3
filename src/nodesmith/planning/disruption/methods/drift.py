"""Moves that replace drifted nodes, at whatever price."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from nodesmith.api.karpenter import DRIFTED
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.disruption.admit import accept, add_launch, loses_its_replacements
from nodesmith.planning.disruption.effort import TtlCache, cache_key
from nodesmith.planning.disruption.placement import LaunchOptionsCache, PlacementSimulation
from nodesmith.planning.disruption.pool_limits import PoolWeights, limit_passed
from nodesmith.planning.launch.launches import FallbackLimits
from nodesmith.planning.moves.move import Move, PodPlacement
from nodesmith.planning.pools import LaunchablePools
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.provisioning.static_pools import gate_refusal, headroom_refusal, launches_for
from nodesmith.planning.rules.budget_tracker import BudgetTracker
from nodesmith.planning.state import PlanningState

SOURCES_PER_MOVE = 20
ATTEMPTS_PER_POOL = 60


class DriftPlanner:
    def __init__(
        self, planning: PlanningState, shop: LaunchOptionsCache, ledger: BudgetTracker, refusals: TtlCache[Reason]
    ) -> None:
        self._planning, self._shop, self._ledger = planning, shop, ledger
        self._refusals, self._weights = refusals, PoolWeights(planning.cluster)
        self.verdicts: dict[NodeState, Reason] = {}
        self.cut_short = False

    def roll(self, candidates: Sequence[NodeState], *, forced: bool, most: float = math.inf) -> list[Move]:
        """The candidates are of one pool, in the order in which they should go. No more than `most` of them do."""
        self.verdicts |= {node: why for node in candidates if (why := self._refusals.get(cache_key([node])))}
        static = any(node.pool_name in self._shop.pools.static for node in candidates[:1])
        size = largest = 1 if static else SOURCES_PER_MOVE
        moves, queue = [], [node for node in candidates if node not in self.verdicts]
        for _ in range(ATTEMPTS_PER_POOL):
            sources = self._ledger.within_budget(queue[: int(min(size, most))], DRIFTED)
            if not sources:
                break
            if static and (why := static_hold(self._shop, sources[0].pool_name)):
                self.verdicts |= dict.fromkeys(queue, why)
                break
            paper = self._plan(sources, forced, static)
            if not paper.unplaced and (why := limit_passed(self._planning, paper.launches)):
                if self._planning.replacements:  # it is the turn of the move that has passed it
                    self.verdicts |= dict.fromkeys(queue, why)
                    break
                paper.unplaced[sources[0].name] = why
            proposal = self._proposal(sources, paper, forced)
            if not (paper.unplaced or forced) and (why := loses_its_replacements(self._planning, proposal)):
                paper.unplaced[sources[0].name] = why
            if paper.unplaced and len(sources) > 1:
                size = len(sources) // 2  # they may be crowding each other out of a limit
                continue
            del queue[: len(sources)]
            if paper.unplaced:
                self.verdicts[sources[0]] = why = next(iter(paper.unplaced.values()))
                self._refusals.keep(cache_key(sources), why, dear=len(candidates) > ATTEMPTS_PER_POOL / 2)
            else:
                moves.append(self._accept(proposal))
                size, most = min(2 * size, largest), most - len(sources)
        else:
            self.cut_short = True
        return moves

    def _plan(self, sources: Sequence[NodeState], forced: bool, static: bool) -> PodPlacement:
        # A Job may afford the pods of each node, but not those of all the nodes that go together.
        if (len(sources) > 1 or self._planning.moves) and (
            awaited := self._planning.work_at_risk.awaited_by_drift(sources)
        ):
            return PodPlacement(unplaced={sources[0].name: awaited[0]})
        if static:
            return self._one_for_one(sources[0], forced)
        heavy, lighter = self._weights.closed_to(sources, paper := self._paper(sources, forced))
        at_home = self._paper(sources, forced, closed=set(lighter)) if heavy else paper
        return paper if at_home.unplaced or self._weights.launches_lighter_than(sources, at_home) else at_home

    def _one_for_one(self, source: NodeState, forced: bool) -> PodPlacement:
        """A static pool's node is replaced even if it is not needed, and by one that holds its pods if there is one."""
        shop, cluster = self._shop, self._planning.cluster
        pool = cluster.pools[source.pool_name]
        with cluster.trial():
            own_shop = LaunchOptionsCache(cluster, LaunchablePools([pool], []), shop.policy, [source])
            paper = PlacementSimulation(own_shop, self._lift([source], forced), ()).buy(FallbackLimits())
        if len(paper.launches) == 1 and not paper.unplaced:
            return paper
        with cluster.trial():
            self._planning.vacate([source], forced=forced)  # or it would count towards its zone
            launches, why = launches_for(cluster, pool, shop.policy, 1)
        if why:
            return PodPlacement(unplaced={source.name: why})
        with cluster.trial():
            paper = self._paper([source], forced, also=[new := add_launch(cluster, launches[0])])
        paper.launches.insert(0, replace(launches[0], pods=tuple(paper.on_existing.pop(new, ()))))
        return paper

    def _lift(self, sources: Sequence[NodeState], forced: bool) -> list[Eviction]:
        planning = self._planning
        planning.buffer_room.occupy(planning.cluster, but_not=sources)
        return [*planning.vacate(sources, forced=forced), *planning.placeholders_on(sources)]

    def _paper(
        self, sources: Sequence[NodeState], forced: bool, also: Sequence[NodeState] = (), closed: Container[str] = ()
    ) -> PodPlacement:
        planning, move = self._planning, Move(DRIFTED)
        with planning.cluster.trial():
            trips = self._lift(sources, forced)
            # A node that this plan has only just thought of has no name to wait for.
            nodes = [
                node for node in planning.destinations() if (node.node or node.claim) and planning.may_use(move, node)
            ]
            fitting = PlacementSimulation(
                self._shop, trips, [*also, *(node for node in nodes if node.name not in closed)]
            )
            fitting.place()
            return fitting.buy(FallbackLimits())

    def _proposal(self, sources: Sequence[NodeState], paper: PodPlacement, forced: bool) -> Move:
        saving = sum(hourly_cost(self._planning.cluster, node) for node in sources) - paper.cost
        return Move(DRIFTED, tuple(sources), paper, saving, forced=forced)

    def _accept(self, proposal: Move) -> Move:
        self._ledger.spend(proposal.sources, DRIFTED)
        # Drift needs no complete proof: it evicts what is safe, and buys more room if the rest then has none.
        return accept(self._planning, proposal, ())


def static_hold(shop: LaunchOptionsCache, pool_name: str) -> Reason | None:
    """Why no node of a static pool can be replaced now."""
    pool = shop.cluster.pools[pool_name]
    return gate_refusal(pool, shop.policy) or shop.pools.static[pool_name] or headroom_refusal(shop.cluster, pool)
