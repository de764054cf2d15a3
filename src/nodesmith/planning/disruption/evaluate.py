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
from nodesmith.planning.disruption.effort import TtlCache
from nodesmith.planning.disruption.objective import BALANCED_SCORE, LEAST_SAVING, BalancedScorer
from nodesmith.planning.disruption.placement import LaunchOptionsCache, PlacementSimulation
from nodesmith.planning.disruption.pool_limits import PoolWeights, exceeded_resource, kept_by_weight
from nodesmith.planning.launch.launches import FallbackLimits
from nodesmith.planning.launch.options import wide_keys
from nodesmith.planning.moves.move import Move, PodPlacement
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.records import is_as_repacked
from nodesmith.planning.state import PlanningState

SPOT_TYPES = 15
LEAST_SHARE_OF_A_MERGE = 0.02  # many evictions must buy more than a rounding error
LEAST_SHARE_OF_A_REPACKING = 0.05
LEAST_SHARE_TO_MOVE_AGAIN = 0.02  # of the pool's bill
PURCHASES_PER_PLAN = 60
LARGE_CLUSTER = 500  # there a plan is long already, so a merge counts as one purchase for each of its nodes
KEPT_FOR_SINGLE_NODES = 20  # of those, so that the first pools' merges leave no node of the last unjudged
PODS_PER_PLAN = 15_000
HOPELESS = 1000  # so dear that no type has the room, which the buyer can put better

NO_CHEAPER = "NoCheaperOption"
NOT_YET_JUDGED = Reason("NotYetJudged", "other nodes are being judged first")
NEEDS_A_NODE = Reason("PodsNeedNode", "its pods do not all fit on other nodes")
SPOT_GATE = Reason(
    "SpotToSpotOff",
    "a cheaper spot node would do, but spot nodes are not replaced by spot nodes",
    fix="turn on the feature gate SpotToSpotConsolidation",
)


class MoveEvaluator:
    def __init__(
        self, planning: PlanningState, shop: LaunchOptionsCache, refusals: TtlCache[Reason], idle: Collection[NodeState]
    ) -> None:
        """`idle` are empty nodes that will go in their own time, unless a move can put them to better use."""
        self._planning, self._shop, self._refusals, self._cluster = (
            planning,
            shop.without_recently_failed,
            refusals,
            planning.cluster,
        )
        self._whole_shop, self._scales, self._weights = (
            shop,
            BalancedScorer(planning.cluster),
            PoolWeights(planning.cluster),
        )
        self._idle = {node: hourly_cost(planning.cluster, node) for node in idle}
        self.purchases_left: float = PURCHASES_PER_PLAN
        self.pods_left = PODS_PER_PLAN
        """How many more a large search may try elsewhere, node by node."""
        self.cut_short = False
        self._last: tuple[Hashable, Move | Reason] | None = None  # the best quote is asked for again at once
        classes = (state.cls for state in planning.cluster.pods.placeholders.values())
        self._spare_is_felt_afar = any(wide_keys(cls, [cls.needs.required]) for cls in classes)
        self._within: Sequence[NodeState] | None = None
        self._measured: tuple[int, FreeCapacityIndex] | None = None

    def shunned_by(self, sources: Sequence[NodeState]) -> list[str]:
        """A pod that took a buffer's room would only have it bought again."""
        hosts = [node for node in self._planning.buffer_room.placed if node not in sources]
        on_their_way = (node.claim.name for node in hosts if node.claim and not node.node)  # joining renames them
        return [*self._no_cheaper_than(sources), *(node.name for node in hosts), *on_their_way]

    def _no_cheaper_than(self, sources: Sequence[NodeState]) -> list[str]:
        """Moving pods to an empty node saves nothing unless it is the cheaper one."""
        price = sum(hourly_cost(self._cluster, node) for node in sources)
        return [node.name for node, cost in self._idle.items() if cost >= price - LEAST_SAVING]

    def destinations(self, reason: str, shunned: Collection[str]) -> list[NodeState]:
        planning, move = self._planning, Move(reason, avoided=frozenset(shunned))
        nodes = planning.destinations() if self._within is None else (n for n in self._within if not n.shape.leaving)
        return [node for node in nodes if node not in planning.replacements and planning.may_use(move, node)]

    def focus(self, nodes: Sequence[NodeState] | None) -> None:
        """These are all the nodes that the pods of the next quotes accept. None is for all that there are."""
        self._within, self._measured = nodes, None

    def without_room(self, reason: str, node: NodeState) -> dict[PodClass, int]:
        """Those of its pods that are too large for any other node."""
        return self._free_capacity(reason).without_room(_travellers(node), node)

    def screen(self, reason: str, node: NodeState) -> Reason | None:
        """A refusal that is plain without moving any pod. It takes a twentieth of the time of a quote."""
        price, stuck = hourly_cost(self._cluster, node), self.without_room(reason, node)
        if not stuck or reason == EMPTY:
            return NEEDS_A_NODE if stuck else None
        return _no_cheaper(price) if _is_too_dear(self._whole_shop.lower_bound.of(stuck, price), price) else None

    def _free_capacity(self, reason: str) -> FreeCapacityIndex:
        """Measured again after each move that the plan has accepted."""
        if self._measured is None or self._measured[0] != len(self._planning.moves):
            free_capacity = FreeCapacityIndex.fullest_first(self.destinations(reason, ()), last=self._idle)
            self._measured = len(self._planning.moves), free_capacity
        return self._measured[1]

    @contextmanager
    def unmetered(self) -> Iterator[None]:
        """For seeing one proposal through, which must not stop halfway."""
        left, self.purchases_left = self.purchases_left, math.inf
        yield
        self.purchases_left = left

    def quote(
        self,
        reason: str,
        sources: Sequence[NodeState],
        *,
        doomed: Collection[NodeState] = (),
        may_launch: bool = True,
        use_holes: bool = True,
        headroom: float = 0.0,
        packer: Packer = pack,
    ) -> Move | Reason:
        """`doomed` nodes are to be removed next, so their room does not count."""
        terms = tuple(sources), tuple(doomed), may_launch, use_holes, headroom, packer
        question = len(self._planning.moves), reason, terms
        if self._last is None or self._last[0] != question or self._last[1] is NOT_YET_JUDGED:
            self._last = question, self._harmless(sources, partial(self._quote, reason, *terms))
        return self._last[1]

    def _harmless(self, sources: Sequence[NodeState], quote: Callable[[Sequence[str]], Move | Reason]) -> Move | Reason:
        """The quote, if it loses no work and heeds the pools' weights. `quote` takes the names of nodes to avoid."""
        # A single node's own work is a hold, which `explain` looks past.
        if len(sources) > 1 and (lost := self._planning.work_at_risk.lost_with(sources)):
            return lost[0]
        if isinstance(found := quote(()), Reason):
            return found
        full, lighter = self._weights.closed_to(sources, found.placement)
        if full and isinstance(found := quote(lighter), Reason):
            return found if found is NOT_YET_JUDGED else kept_by_weight(full)
        heavy = self._weights.launches_lighter_than(sources, found.placement)
        return kept_by_weight(heavy) if heavy else found

    def _quote(
        self,
        reason: str,
        sources: Sequence[NodeState],
        doomed: Collection[NodeState],
        may_launch: bool,
        use_holes: bool,
        headroom: float,
        packer: Packer,
        closed: Sequence[str],
    ) -> Move | Reason:
        cluster = self._cluster
        price = sum(hourly_cost(cluster, node) for node in sources)
        shunned = frozenset((*self.shunned_by(sources), *(node.name for node in doomed if node not in sources)))
        barred = (*shunned, *closed, *(node.name for node in sources))
        nodes = self._free_capacity(reason).without(barred) if use_holes else FreeCapacityIndex(())
        if (placeholders := self._planning.placeholders_on(sources)) and self._planning.moves:
            return OTHER_MOVES
        with cluster.trial():
            trips = self._planning.vacate(sources)
            if self._spare_is_felt_afar and not placeholders:
                self._planning.buffer_room.occupy(cluster)
            rehoused, placeholders = self._rehouse(placeholders, sources, doomed) if placeholders else ({}, [])
            if rehoused or placeholders:
                shunned |= {node.name for node in rehoused}
                # On one new node with all the real pods, they keep their room wherever the scheduler puts those.
                nodes = FreeCapacityIndex(()) if placeholders else nodes.without(shunned)
                trips += placeholders
            with cluster.trial():
                fitting = PlacementSimulation(self._shop, trips, nodes, packer)
                paper = self._complete(fitting, sources, price, headroom, may_launch and reason != EMPTY)
            if (isinstance(paper, Reason) or paper.launches) and (len(sources) == 1 or not may_launch):
                with cluster.trial():
                    exact = PlacementSimulation(self._shop, trips, nodes)
                    paper = exact.buy(FallbackLimits()) if exact.place_by_search() else paper
            if isinstance(paper, Reason) and may_launch and reason != EMPTY and len(sources) == 1:
                paper = self._blame_shunning(paper, trips, nodes, sources[0])
        if isinstance(paper, Reason):
            return paper
        if 0 < len(placeholders) < len(trips) and len(paper.launches) > 1:
            return NO_SAFE_ORDER
        paper.on_existing |= rehoused
        # An idle node that gets pods is no longer about to go.
        saving = price - paper.cost - sum(self._idle.get(node, 0) for node in paper.on_existing)
        if (paper.launches and saving < LEAST_SAVING) or saving < 0:
            return _no_cheaper(price)
        refusal = self._too_small(sources, saving) or self._unbalanced(reason, sources, saving)
        if (
            refusal
            and not paper.launches
            and all(exceeded_resource(self._weights.room(node.pool_name)) for node in sources)
        ):
            refusal = None  # a rollback may have left the pool above its limit
        return refusal or Move(reason, tuple(sources), paper, saving, shunned)

    def _rehouse(
        self, placeholders: Sequence[Eviction], sources: Sequence[NodeState], doomed: Collection[NodeState]
    ) -> tuple[dict[NodeState, list[PodState]], list[Eviction]]:
        """The seats that the sources' placeholders find on other nodes, and those that find none."""
        self._planning.buffer_room.occupy(self._cluster, but_not=sources)
        self.pods_left -= len(self._planning.buffer_room.placed)
        barred = {*self._no_cheaper_than(sources), *(node.name for node in doomed)}
        nodes = [node for node in self._planning.destinations() if node.name not in barred and not node.shape.starting]
        fitting = PlacementSimulation(
            self._shop, placeholders, [node for node in nodes if not self._planning.is_about_to_drift(node)]
        )
        fitting.place()
        return fitting.placer.assumed_pods, [
            Eviction(state, sources[0]) for group in fitting.left_over for state in group.pods
        ]

    def _blame_shunning(
        self, why: Reason, trips: Sequence[Eviction], nodes: FreeCapacityIndex, source: NodeState
    ) -> Reason:
        """The true reason may be that the cheaper room is of an offering which is left alone for now."""
        cluster, shunned, price = (
            self._cluster,
            self._cluster.catalogues.recently_failed,
            hourly_cost(self._cluster, source),
        )
        if not shunned or why.code not in (NO_CHEAPER, "NoPlaceForPod") or self.purchases_left <= 0:
            return why
        with cluster.trial():
            fitting = PlacementSimulation(self._whole_shop, trips, nodes)
            if fitting.place() or _is_too_dear(fitting.least_cost(price), price):
                return why
            self.purchases_left -= 1
            paper = fitting.buy(FallbackLimits(price))
        spot_price = price * (source.shape.labels.get(keys.CAPACITY_TYPE) == keys.SPOT)
        if paper.unplaced or self._unprofitable(paper, price, 1, spot_price):
            return why
        return next((shunned[launch.offering] for launch in paper.launches if launch.offering in shunned), why)

    def _too_small(self, sources: Sequence[NodeState], saving: float) -> Reason | None:
        for name in dict.fromkeys(node.pool_name for node in sources):
            if saving < (least := pool_settings(self._cluster.pools[name]).least_saving) - LEAST_SAVING:
                message = f"moving its pods would save ${saving:.4g} an hour, and nodepool {name} asks for ${least:.4g}"
                fix = f"lower the pool's annotation {keys.OWN_PREFIX}least-saving"
                return Reason("SavingTooSmall", message, f"nodepool/{name}", fix=fix)
        return None

    def _complete(
        self,
        fitting: PlacementSimulation,
        sources: Sequence[NodeState],
        price: float,
        headroom: float,
        may_launch: bool,
    ) -> PodPlacement | Reason:
        if fitting.place():
            return fitting.buy(FallbackLimits())
        if not may_launch:
            return NEEDS_A_NODE
        spot = [node for node in sources if node.shape.labels.get(keys.CAPACITY_TYPE) == keys.SPOT]
        spot_price = sum(hourly_cost(self._cluster, node) for node in spot)
        left_over = tuple((group.cls, group.volumes, len(group.pods)) for group in fitting.left_over)
        question = (
            price,
            frozenset(node.pool_name for node in sources),
            len(sources) > 1,
            spot_price,
            headroom,
            left_over,
        )
        if known := self._refusals.get(question):
            return known
        if _is_too_dear(fitting.least_cost(price), price, len(sources)):
            return _no_cheaper(price)
        if not self._count_purchase(len(sources)):
            self.cut_short = True
            return NOT_YET_JUDGED
        lone_spot = len(spot) == len(sources) == 1
        paper = fitting.buy(FallbackLimits(price, SPOT_TYPES) if lone_spot else FallbackLimits(price), headroom)
        if paper.unplaced:
            return next(iter(paper.unplaced.values()))
        if why := self._unprofitable(paper, price, len(sources), spot_price):
            self._refusals.keep(question, why)
        return why or paper

    def _count_purchase(self, sources: int) -> bool:
        """Returns whether the plan had one left."""
        large_merge = sources > 1 and len(self._cluster.nodes) > LARGE_CLUSTER
        spare = self.purchases_left - (KEPT_FOR_SINGLE_NODES if large_merge else 0)
        if spare > 0:
            self.purchases_left -= min(sources, spare) if large_merge else 1
        return spare > 0

    def _unprofitable(self, paper: PodPlacement, price: float, sources: int, spot_price: float) -> Reason | None:
        least = _least_share(sources, len(paper.launches)) * price
        if paper.launches and price - paper.cost < max(least, LEAST_SAVING):
            return _no_cheaper(price)
        spot = [launch for launch in paper.launches if launch.offering.capacity_type == keys.SPOT]
        # If the other markets would cost as much as before, the whole saving comes from swapping spot for spot.
        spot_saving = spot_price - sum(launch.price + launch.fee for launch in spot)
        spot_for_spot = spot_price > 0 and spot_saving >= price - paper.cost - LEAST_SAVING
        if spot_for_spot and spot and not self._shop.policy.spot_to_spot:
            return SPOT_GATE
        # With few types to choose from, the provider could not avoid the ones that are about to be interrupted.
        fewest = min((launch.type_count for launch in spot), default=math.inf)
        if spot_for_spot and sources == 1 and fewest < SPOT_TYPES:
            return Reason(
                "SpotTooFewTypes", f"replacing a spot node takes {SPOT_TYPES} cheaper types, and there are {fewest}"
            )
        return None

    def _unbalanced(self, reason: str, sources: Sequence[NodeState], saving: float) -> Reason | None:
        for name in dict.fromkeys(node.pool_name for node in sources if reason != EMPTY):
            balanced = self._cluster.pools[name].spec.disruption.consolidation_policy == "Balanced"
            repacked = any(node.pool_name == name and is_as_repacked(node) for node in sources)
            if not (balanced or repacked):
                continue
            if (score := self._scales.score(name, sources, saving)) < BALANCED_SCORE:
                scores = f"it scores {score:.2f} and needs {BALANCED_SCORE}"
                if balanced:
                    message = f"nodepool {name} is Balanced, and the saving is too small for the disruption"
                    return Reason("NotBalanced", f"{message}: {scores}", f"nodepool/{name}")
                return _repacked(scores)
            if repacked and self._scales.share_saved(name, sources, saving) < LEAST_SHARE_TO_MOVE_AGAIN:
                return _repacked(f"it is under {LEAST_SHARE_TO_MOVE_AGAIN:.0%} of the pool's bill")
        return None


def _repacked(why: str) -> Reason:
    message = f"a repacking brought its pods here, and the saving is too small to move them again: {why}"
    return Reason("Repacked", message, fix=f"remove its claim's annotation {keys.REPACKED}")


@until_pods_change
def _travellers(node: NodeState) -> Counter[PodClass]:
    return Counter(
        [state.cls for state in node.workloads if state.pod.controller and not state.cls.identity.terminating]
    )


def _least_share(sources: int, launches: int) -> float:
    """Of the sources' price, what replacing them must save."""
    if sources == launches == 1:
        return 0
    return LEAST_SHARE_OF_A_MERGE if launches < sources else LEAST_SHARE_OF_A_REPACKING


def _is_too_dear(lower_bound: tuple[float, float], price: float, sources: int = 1) -> bool:
    on_one, on_several = lower_bound
    dearer = on_one >= price - LEAST_SAVING and on_several > (1 - _least_share(sources, 2)) * price
    return dearer and min(lower_bound) < HOPELESS * price


def _no_cheaper(price: float) -> Reason:
    return Reason(NO_CHEAPER, f"it costs ${price:.4g} an hour, and other room for its pods would cost no less")
