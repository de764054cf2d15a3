"""Where some nodes' pods would fit, and what would have to be bought for the rest."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.state import NodeState, PodClass, PodState, until_pods_change
from nodesmith.planning.launch.launches import FallbackLimits
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions, pool_refusals
from nodesmith.planning.launch.planner import LaunchPlanner
from nodesmith.planning.moves.move import PodPlacement
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer, undominated
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.pending import PendingGroup, pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, PodsDueOnNode
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER, Eviction, OrderSearch
from nodesmith.planning.rules.candidates import staying_pods
from nodesmith.scheduling.rules import ReachableDomains

_MIB_PER_MILLICORE = np.geomspace(0.5, 64, 15)


class CostLowerBound:
    """A quick lower bound on the price of new nodes for some pods, which rules most replacements out."""

    def __init__(self, options: LaunchOptions) -> None:
        self._options = options
        self._offering_groups: dict[PodClass, tuple[OfferingGroup, ...]] = {}
        self._shared: dict[tuple[OfferingGroup, ...], tuple[OfferingGroup, ...]] = {}
        self._needs: dict[PodClass, Floats] = {}
        self._offers: dict[frozenset[OfferingGroup], tuple[Floats, Floats, Floats]] = {}

    def of(self, pods: Mapping[PodClass, int], to_beat: float) -> float:
        """Returns the bound for one node or for several that each cost under `to_beat`; 0 if no offering suits."""
        groups = frozenset().union(*{id(own): own for own in map(self._offerings_for, pods)}.values())
        if not groups:
            return 0.0
        if groups not in self._offers:
            self._offers[groups] = _offers([own for own in self._options.offering_groups if own in groups])
        room, price, rates = self._offers[groups]
        needs = np.array([self._needs[cls] for cls in pods])
        load, rate = np.fromiter(pods.values(), np.float64) @ needs, rates[max(int(price.searchsorted(to_beat)) - 1, 0)]
        short = np.maximum(load[:, None] - room, 0)
        on_one = price[~short.any(axis=0)].min(initial=math.inf)
        # Some node must hold the largest pod, and others whatever that one has no room for.
        holds_largest = (room >= needs[int((needs @ rate.sum(axis=0)).argmax())][:, None]).all(axis=0)
        on_several = price + np.maximum((rate @ short).max(axis=0), price[0])
        return float(on_several[holds_largest].min(initial=on_one))

    def _offerings_for(self, cls: PodClass) -> tuple[OfferingGroup, ...]:
        if cls not in self._offering_groups:
            own = tuple(group for group in self._options.suitable(cls, cls.needs.required) if len(group.frontier))
            self._offering_groups[cls], self._needs[cls] = self._shared.setdefault(own, own), self._options.need(cls)
        return self._offering_groups[cls]


def _offers(offering_groups: list[OfferingGroup]) -> tuple[Floats, Floats, Floats]:
    """Returns the room [resources, offers], the prices, cheapest first, and each offer's rates for the resources.

    At those rates, for each resource alone and for mixes, neither it nor any cheaper offer is a bargain.
    """
    room = np.concatenate([offerings.room[offerings.frontier] for offerings in offering_groups])
    price = np.concatenate([offerings.price[offerings.frontier] for offerings in offering_groups])
    room, price = room[order := undominated(price, room)], price[order]
    mixes = np.zeros((len(_MIB_PER_MILLICORE), room.shape[1]))
    mixes[:, 0], mixes[:, 1] = 1, 1 / (_MIB_PER_MILLICORE * 2**20)
    weights = np.vstack([np.eye(room.shape[1]), mixes])
    best_value = np.maximum.accumulate(room @ weights.T / price.clip(1e-9)[:, None]).clip(1e-9)
    return np.ascontiguousarray(room.T), price, weights / best_value[:, :, None]


class LaunchOptionsCache:
    """The launch options for all the moves of one plan, built once and only when they are needed."""

    def __init__(
        self,
        cluster: Cluster,
        pools: LaunchablePools,
        policy: Policy,
        sources: Iterable[NodeState],
        avoid: frozenset[OfferingKey] = frozenset(),
        pods: Sequence[PodState] = (),
    ) -> None:
        """The options are for the pods of the `sources`, and for these `pods`."""
        self._pods = pods
        self.cluster, self.pools, self.policy, self._sources = cluster, pools, policy, list(sources)
        self._by_headroom: dict[float, LaunchOptions] = {}
        self._avoid = avoid

    @cached_property
    def without_recently_failed(self) -> "LaunchOptionsCache":
        avoid = frozenset(self.cluster.catalogues.recently_failed)
        if avoid == self._avoid:
            return self
        return LaunchOptionsCache(self.cluster, self.pools, self.policy, self._sources, avoid, self._pods)

    def options(self, headroom: float = 0.0) -> LaunchOptions:
        if headroom not in self._by_headroom:
            options = LaunchOptions(self.cluster, self.pools.open, self._samples, headroom, self._avoid)
            self._by_headroom[headroom] = options
        return self._by_headroom[headroom]

    @cached_property
    def lower_bound(self) -> CostLowerBound:
        return CostLowerBound(self.options())

    @cached_property
    def _samples(self) -> list[PendingGroup]:
        samples = {state.cls: state for state in (*self.cluster.pods.placeholders.values(), *self._pods)}
        for node in self._sources:
            samples |= samples_of(node)
        return self.groups(samples.values())

    def groups(self, pods: Iterable[PodState]) -> list[PendingGroup]:
        preferences = self.policy.respect_preferences
        return pending_groups(pods, preferences=preferences, soft_taints=self.pools.have_soft_taints)


class PlacementSimulation:
    """One attempt to place the pods of some evictions. Use it within a trial in which they are lifted."""

    def __init__(
        self,
        launch_options: LaunchOptionsCache,
        evictions: Sequence[Eviction],
        nodes: Sequence[NodeState] | FreeCapacityIndex,
        packer: Packer = pack,
        also: Sequence[PodState] = (),
    ) -> None:
        """`also` are pods that need a place beside them, and have no source."""
        self._options, self._evictions, self._packer, self._also = launch_options, evictions, packer, also
        self._free_capacity = nodes if isinstance(nodes, FreeCapacityIndex) else FreeCapacityIndex.fullest_first(nodes)
        self.placer = Placer(launch_options.cluster)
        self._reach: dict[PendingGroup, ReachableDomains | None] = {}

    @cached_property
    def _groups(self) -> list[PendingGroup]:
        return self._options.groups((*self._also, *(eviction.pod for eviction in self._evictions)))

    @property
    def left_over(self) -> list[PendingGroup]:
        return waiting(self._groups)

    def least_cost(self, to_beat: float) -> float:
        """Returns what new nodes for the pods left over would cost at the very least."""
        plain = (group for group in self.left_over if not _may_yet_fit(group))
        return self._options.lower_bound.of({group.cls: len(group.pods) for group in plain}, to_beat)

    def place(self) -> bool:
        """Places the pods on the given nodes, with all that they prefer, and returns whether each has a place."""
        self.placer.place_among(self._groups, self._free_capacity, self._rules_for)
        return not self.left_over

    def place_by_search(self) -> bool:
        """Does as `place` by exhaustive search, for the small and tight layouts that first fit gets wrong."""
        classes = [eviction.pod.cls for eviction in self._evictions]
        if len(classes) > MOST_PODS_TO_STEER or not self._free_capacity.could_hold(classes):
            return False
        nodes = self._free_capacity.for_any_of(classes)
        quotas: dict[PendingGroup, list[PodsDueOnNode]] = {group: [] for group in self._groups}
        group_of = {state: group for group in self._groups for state in group.pods}
        for eviction, node in OrderSearch(self._options.cluster, self._evictions, nodes, set(nodes)).placements() or ():
            quotas[group_of[eviction.pod]].append(PodsDueOnNode(node, 1))
        self.placer.fill_quotas(dict(quotas), self._rules_for)
        return not self.left_over

    def buy(self, fallbacks: FallbackLimits, headroom: float = 0.0) -> PodPlacement:
        """Buys for the pods that are left over."""
        placement, launch_options = PodPlacement(), self._options
        if self.left_over:
            options = launch_options.options(headroom)
            options.limits.recount(for_a_move=True)
            planner = LaunchPlanner(self.placer, options, self.left_over, launch_options.policy, self._packer)
            classes = [group.cls for group in self.left_over]
            existing = self._free_capacity.for_any_of(classes) if any(map(_may_yet_fit, self.left_over)) else ()
            placement.launches = list(planner.buy(existing, fallbacks).values())
            for group in self.left_over:
                refusals = [why for pool in options.pools for why in pool_refusals(options, pool, group)]
                for state in group.pods:
                    why = _no_place(state, [*refusals, *launch_options.pools.closed])
                    placement.unplaced.setdefault(state.pod.spec.node_name, why)
        assumed = self.placer.assumed_pods
        placement.on_existing = {node: pods for node, pods in assumed.items() if node in self._free_capacity}
        return placement

    def _rules_for(self, group: PendingGroup) -> tuple[Constraints, ReachableDomains | None]:
        if group not in self._reach:
            spreads = group.constraints.spreads
            wide = any(not spread.query.per_host for spread in spreads)
            self._reach[group] = self._options.options().reach(group, limited=False) if wide else {}
        return group.constraints, self._reach[group]


@until_pods_change
def samples_of(node: NodeState) -> dict[PodClass, PodState]:
    """Returns one pod of each class of workload that is staying."""
    return {state.cls: state for state in staying_pods(node)}


def _may_yet_fit(group: PendingGroup) -> bool:
    """Whether giving up a preference, or placing other pods, could let these onto a node that refused them."""
    return bool(len(group.relaxations) > 1 or group.constraints.spreads or group.constraints.affinity)


def _no_place(state: PodState, refusals: Sequence[Reason]) -> Reason:
    key, detail = state.pod.key, "; ".join(why.message for why in refusals) or "there is no pool to launch from"
    until = min((why.until for why in refusals if why.until), default=None)
    fix = next((why.fix for why in refusals if why.fix), None)
    what, name = f"pod {key}", f"pod/{key}"
    if buffer := buffer_of(state.pod):
        what, name = f"the room of capacitybuffer {buffer}", f"capacitybuffer/{buffer}"
    return Reason("NoPlaceForPod", f"{what} fits no other node, and none can be launched: {detail}", name, until, fix)
