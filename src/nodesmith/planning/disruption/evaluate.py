"""What removing a given set of nodes would save, if anything."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from nodesmith.api import keys
from nodesmith.api.karpenter import EMPTY
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, PodClass, PodState, until_pods_change
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.disruption.admit import NO_SAFE_ORDER, OTHER_MOVES
from nodesmith.planning.disruption.balanced import BalancedScorer
from nodesmith.planning.disruption.effort import SearchEffort, TtlCache
from nodesmith.planning.disruption.objective import LEAST_SAVING, Objective
from nodesmith.planning.disruption.placement import LaunchOptionsCache, PlacementSimulation
from nodesmith.planning.disruption.pool_limits import PoolWeights, exceeded_resource, kept_by_weight
from nodesmith.planning.launch.launches import FallbackLimits
from nodesmith.planning.launch.options import wide_keys
from nodesmith.planning.moves.move import Move, PodPlacement
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.candidates import staying_pods
from nodesmith.planning.state import PlanningState

SPOT_TYPES = 15  # as in Karpenter
HOPELESS = 1000  # at so many times the price no type has the room, and the launch planner can say why

NO_CHEAPER = "NoCheaperOption"
NOT_YET_JUDGED = Reason("NotYetJudged", "other nodes are being judged first")
NEEDS_A_NODE = Reason("PodsNeedNode", "its pods do not all fit on other nodes")
SPOT_GATE = Reason(
    "SpotToSpotOff",
    "a cheaper spot node would do, but spot nodes are not replaced by spot nodes",
    fix="turn on the feature gate SpotToSpotConsolidation",
)


class MoveEvaluator:
    """Works out where some nodes' pods would go, and what removing those nodes would save."""

    def __init__(
        self,
        planning: PlanningState,
        launch_options: LaunchOptionsCache,
        effort: SearchEffort,
        refusals: TtlCache[Reason],
        idle: Collection[NodeState],
    ) -> None:
        """`idle` are empty nodes that will go in their own time, unless a move can put them to better use."""
        self.planning, self.effort, self.options = planning, effort, launch_options.without_recently_failed
        self._all_options, self._refusals, self._cluster = launch_options, refusals, planning.cluster
        self._scorer, self._weights = BalancedScorer(self._cluster), PoolWeights(self._cluster)
        observed = planning.observed
        self.objective = Objective(self._cluster, self._weights, observed.look_ahead, observed.missing_right)
        self._idle = {node: hourly_cost(self._cluster, node) for node in idle}
        self._last: tuple[Hashable, Move | Reason] | None = None  # the best move is asked for again at once
        classes = (state.cls for state in planning.cluster.pods.placeholders.values())
        self._buffers_affect_other_nodes = any(wide_keys(cls, [cls.needs.required]) for cls in classes)
        self._within: Sequence[NodeState] | None = None
        self._measured: tuple[int, FreeCapacityIndex] | None = None

    def avoided_by(self, sources: Sequence[NodeState]) -> list[str]:
        """Returns the nodes that the sources' pods must stay off. A buffer's room would only be bought again."""
        hosts = [node for node in self.planning.buffer_room.placed if node not in sources]
        on_their_way = (node.claim.name for node in hosts if node.claim and not node.node)  # joining renames them
        return [*self._no_cheaper_than(sources), *(node.name for node in hosts), *on_their_way]

    def _no_cheaper_than(self, sources: Sequence[NodeState]) -> list[str]:
        """Returns the idle nodes that cost as much as the sources, so that moving there would save nothing."""
        price = sum(hourly_cost(self._cluster, node) for node in sources)
        return [node.name for node, cost in self._idle.items() if cost >= price - LEAST_SAVING]

    def destinations(self, reason: str, avoided: Collection[str]) -> list[NodeState]:
        planning, move = self.planning, Move(reason, avoided=frozenset(avoided))
        nodes = planning.destinations() if self._within is None else (n for n in self._within if not n.shape.leaving)
        return [node for node in nodes if node not in planning.replacements and planning.may_use(move, node)]

    @contextmanager
    def within(self, nodes: Sequence[NodeState] | None) -> Iterator[None]:
        """Looks only at these nodes, which are all that the pods in question accept. None is for all that there are."""
        self._within, self._measured = nodes, None
        yield
        self._within = self._measured = None

    def without_room(self, reason: str, node: NodeState) -> dict[PodClass, int]:
        """Returns those of its pods that are too large for any other node."""
        return self._free_capacity(reason).without_room(_movable_pods(node), node)

    def most_saving(self, reason: str, node: NodeState) -> float | Reason:
        """Returns an upper bound on the saving, or a refusal, in a twentieth of the time of `evaluate`."""
        price, stuck = hourly_cost(self._cluster, node), self.without_room(reason, node)
        if not stuck or reason == EMPTY:
            return NEEDS_A_NODE if stuck else price
        least = self._all_options.lower_bound.of(stuck, price)
        return _no_cheaper(price) if _costs_too_much(least, price) else price - least if least < price else price

    def _free_capacity(self, reason: str) -> FreeCapacityIndex:
        """Returns the destinations' free room, measured again after each move that the plan has accepted."""
        if self._measured is None or self._measured[0] != len(self.planning.moves):
            free_capacity = FreeCapacityIndex.fullest_first(self.destinations(reason, ()), last=self._idle)
            self._measured = len(self.planning.moves), free_capacity
        return self._measured[1]

    def evaluate(
        self,
        reason: str,
        sources: Sequence[NodeState],
        *,
        removable: Collection[NodeState] = (),
        may_launch: bool = True,
        use_existing: bool = True,
        headroom: float = 0.0,
        packer: Packer = pack,
    ) -> Move | Reason:
        """Returns the move that removes the sources, or why it does not pay. `removable` nodes are to go next."""
        terms = tuple(sources), tuple(removable), may_launch, use_existing, headroom, packer
        question = len(self.planning.moves), reason, terms
        if self._last is None or self._last[0] != question or self._last[1] is NOT_YET_JUDGED:
            self._last = question, self._harmless(sources, partial(self._evaluate, reason, *terms))
        return self._last[1]

    def _harmless(
        self, sources: Sequence[NodeState], evaluate: Callable[[Sequence[str]], Move | Reason]
    ) -> Move | Reason:
        """Returns the move, if it loses no work and heeds the pools' weights. `evaluate` takes nodes to avoid."""
        # A single node's own work is a blocker, which `explain` looks past.
        if len(sources) > 1 and (lost := self.planning.work_at_risk.lost_with(sources)):
            return lost[0]
        if isinstance(found := evaluate(()), Reason):
            return found
        full, lighter = self._weights.closed_to(sources, found.placement)
        if full and isinstance(found := evaluate(lighter), Reason):
            return found if found is NOT_YET_JUDGED else kept_by_weight(full)
        heavy = self._weights.launches_lighter_than(sources, found.placement)
        return kept_by_weight(heavy) if heavy else found

    def _evaluate(
        self,
        reason: str,
        sources: Sequence[NodeState],
        removable: Collection[NodeState],
        may_launch: bool,
        use_existing: bool,
        headroom: float,
        packer: Packer,
        closed: Sequence[str],
    ) -> Move | Reason:
        cluster = self._cluster
        price = sum(hourly_cost(cluster, node) for node in sources)
        avoided = frozenset((*self.avoided_by(sources), *(node.name for node in removable if node not in sources)))
        barred = (*avoided, *closed, *(node.name for node in sources))
        nodes = self._free_capacity(reason).without(barred) if use_existing else FreeCapacityIndex(())
        if (placeholders := self.planning.placeholders_on(sources)) and self.planning.moves:
            return OTHER_MOVES
        with cluster.trial():
            evictions = self.planning.vacate(sources)
            if self._buffers_affect_other_nodes and not placeholders:
                self.planning.buffer_room.occupy(cluster)
            moved: dict[NodeState, list[PodState]] = {}
            if placeholders:
                moved, placeholders = self._move_placeholders(placeholders, sources, removable)
            if moved or placeholders:
                avoided |= {node.name for node in moved}
                # On one new node with all the real pods, they keep their room wherever the scheduler puts those.
                nodes = FreeCapacityIndex(()) if placeholders else nodes.without(avoided)
                evictions += placeholders
            with cluster.trial():
                simulation = PlacementSimulation(self.options, evictions, nodes, packer)
                placement = self._complete(simulation, sources, price, headroom, may_launch and reason != EMPTY)
            if (isinstance(placement, Reason) or placement.launches) and (len(sources) == 1 or not may_launch):
                with cluster.trial():
                    exact = PlacementSimulation(self.options, evictions, nodes)
                    placement = exact.buy(FallbackLimits()) if exact.place_by_search() else placement
            if isinstance(placement, Reason) and may_launch and reason != EMPTY and len(sources) == 1:
                placement = self._blame_failed_offering(placement, evictions, nodes, sources[0])
        if isinstance(placement, Reason):
            return placement
        if 0 < len(placeholders) < len(evictions) and len(placement.launches) > 1:
            return NO_SAFE_ORDER
        placement.on_existing |= moved
        # An idle node that gets pods is no longer about to go.
        saving = price - placement.cost - sum(self._idle.get(node, 0) for node in placement.on_existing)
        if (placement.launches and saving < LEAST_SAVING) or saving < 0:
            return _no_cheaper(price)
        refusal = self._too_small(sources, saving) or (
            None if reason == EMPTY else self._scorer.refusal(sources, saving)
        )
        above_limits = (exceeded_resource(self._weights.room(node.pool_name)) for node in sources)
        if refusal and not placement.launches and all(above_limits):
            refusal = None  # a rollback may have left the pool above its limit
        return refusal or Move(reason, tuple(sources), placement, saving, avoided)

    def _move_placeholders(
        self, placeholders: Sequence[Eviction], sources: Sequence[NodeState], removable: Collection[NodeState]
    ) -> tuple[dict[NodeState, list[PodState]], list[Eviction]]:
        """Returns the places that the sources' placeholders find on other nodes, and those that find none."""
        self.planning.buffer_room.occupy(self._cluster, but_not=sources)
        self.effort.spend_pods(len(self.planning.buffer_room.placed))
        barred = {*self._no_cheaper_than(sources), *(node.name for node in removable)}
        nodes = [node for node in self.planning.destinations() if node.name not in barred and not node.shape.starting]
        staying = [node for node in nodes if not self.planning.is_about_to_drift(node)]
        simulation = PlacementSimulation(self.options, placeholders, staying)
        simulation.place()
        left_over = [Eviction(state, sources[0]) for group in simulation.left_over for state in group.pods]
        return simulation.placer.assumed_pods, left_over

    def _blame_failed_offering(
        self, why: Reason, evictions: Sequence[Eviction], nodes: FreeCapacityIndex, source: NodeState
    ) -> Reason:
        """Returns the failure of an offering in place of `why`, if that offering would have made the move pay."""
        cluster, failed = self._cluster, self._cluster.catalogues.recently_failed
        price = hourly_cost(cluster, source)
        if not failed or why.code not in (NO_CHEAPER, "NoPlaceForPod") or not self.effort.has_purchases_left:
            return why
        with cluster.trial():
            simulation = PlacementSimulation(self._all_options, evictions, nodes)
            if simulation.place() or _costs_too_much(simulation.least_cost(price), price):
                return why
            self.effort.spend_purchase()
            placement = simulation.buy(FallbackLimits(price))
        spot_price = price * (source.shape.labels.get(keys.CAPACITY_TYPE) == keys.SPOT)
        if placement.unplaced or self._unprofitable(placement, price, 1, spot_price):
            return why
        return next((failed[launch.offering] for launch in placement.launches if launch.offering in failed), why)

    def _too_small(self, sources: Sequence[NodeState], saving: float) -> Reason | None:
        for name in dict.fromkeys(node.pool_name for node in sources):
            if saving < (least := pool_settings(self._cluster.pools[name]).least_saving) - LEAST_SAVING:
                message = f"moving its pods would save ${saving:.4g} an hour, and nodepool {name} asks for ${least:.4g}"
                fix = f"lower the pool's annotation {keys.OWN_PREFIX}least-saving"
                return Reason("SavingTooSmall", message, f"nodepool/{name}", fix=fix)
        return None

    def _complete(
        self,
        simulation: PlacementSimulation,
        sources: Sequence[NodeState],
        price: float,
        headroom: float,
        may_launch: bool,
    ) -> PodPlacement | Reason:
        if simulation.place():
            return simulation.buy(FallbackLimits())
        if not may_launch:
            return NEEDS_A_NODE
        spot = [node for node in sources if node.shape.labels.get(keys.CAPACITY_TYPE) == keys.SPOT]
        spot_price = sum(hourly_cost(self._cluster, node) for node in spot)
        left_over = tuple((group.cls, group.volumes, len(group.pods)) for group in simulation.left_over)
        pools = frozenset(node.pool_name for node in sources)
        question = price, pools, len(sources) > 1, spot_price, headroom, left_over
        if known := self._refusals.get(question):
            return known
        if _costs_too_much(simulation.least_cost(price), price):
            return _no_cheaper(price)
        if not self.effort.spend_purchase(sum(len(group.pods) for group in simulation.left_over)):
            self.effort.leave_untried()
            return NOT_YET_JUDGED
        lone_spot = len(spot) == len(sources) == 1
        placement = simulation.buy(FallbackLimits(price, SPOT_TYPES) if lone_spot else FallbackLimits(price), headroom)
        if placement.unplaced:
            return next(iter(placement.unplaced.values()))
        if why := self._unprofitable(placement, price, len(sources), spot_price):
            self._refusals.keep(question, why)
        return why or placement

    def _unprofitable(self, placement: PodPlacement, price: float, sources: int, spot_price: float) -> Reason | None:
        if placement.launches and price - placement.cost < LEAST_SAVING:
            return _no_cheaper(price)
        spot = [launch for launch in placement.launches if launch.offering.capacity_type == keys.SPOT]
        # If the other capacity types would cost as much as before, the whole saving comes from swapping spot for spot.
        spot_saving = spot_price - sum(launch.price + launch.fee for launch in spot)
        spot_for_spot = spot_price > 0 and spot_saving >= price - placement.cost - LEAST_SAVING
        if spot_for_spot and spot and not self.options.policy.spot_to_spot:
            return SPOT_GATE
        # With few types to choose from, the provider could not avoid the ones that are about to be interrupted.
        fewest = min((launch.type_count for launch in spot), default=math.inf)
        if spot_for_spot and sources == 1 and fewest < SPOT_TYPES:
            message = f"replacing a spot node takes {SPOT_TYPES} cheaper types, and there are {fewest}"
            return Reason("SpotTooFewTypes", message)
        return None


@until_pods_change
def _movable_pods(node: NodeState) -> Counter[PodClass]:
    return Counter([state.cls for state in staying_pods(node) if state.pod.controller])


def _costs_too_much(lower_bound: float, price: float) -> bool:
    return price - LEAST_SAVING <= lower_bound < HOPELESS * price


def _no_cheaper(price: float) -> Reason:
    return Reason(NO_CHEAPER, f"it costs ${price:.4g} an hour, and other room for its pods would cost no less")
