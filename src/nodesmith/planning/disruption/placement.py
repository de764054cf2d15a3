"""Where some nodes' pods would fit, and what would have to be bought for the rest."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.state import NodeState, PodClass, PodState, until_pods_change
from nodesmith.planning.disruption.lower_bound import CostLowerBound
from nodesmith.planning.launch.launches import FallbackLimits
from nodesmith.planning.launch.options import LaunchOptions, pool_refusals
from nodesmith.planning.launch.planner import LaunchPlanner
from nodesmith.planning.moves.move import PodPlacement
from nodesmith.planning.packing.greedy import pack
from nodesmith.planning.packing.problem import Packer
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.pending import PendingGroup, pending_groups, waiting
from nodesmith.planning.placement.placer import NodeQuota, Placer
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER, Eviction, OrderSearch
from nodesmith.planning.rules.candidates import staying_pods
from nodesmith.scheduling.rules import ReachableDomains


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
        return (
            self
            if avoid == self._avoid
            else LaunchOptionsCache(self.cluster, self.pools, self.policy, self._sources, avoid, self._pods)
        )

    def options(self, headroom: float = 0.0) -> LaunchOptions:
        if headroom not in self._by_headroom:
            self._by_headroom[headroom] = LaunchOptions(
                self.cluster, self.pools.open, self._samples, headroom, self._avoid
            )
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
        return pending_groups(
            pods, preferences=self.policy.respect_preferences, soft_taints=self.pools.have_soft_taints
        )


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

    @property
    def _may_yet_fit(self) -> bool:
        """Whether giving up a preference, or placing other pods, could let those left over onto the given nodes."""
        return any(len(b.relaxations) > 1 or b.constraints.spreads or b.constraints.affinity for b in self.left_over)

    def least_cost(self, to_beat: float) -> tuple[float, float]:
        """Returns what one new node for the pods left over would cost at the very least, and what several would."""
        plain = (
            b
            for b in self.left_over
            if len(b.relaxations) == 1 and not (b.constraints.spreads or b.constraints.affinity)
        )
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
        quotas: dict[PendingGroup, list[NodeQuota]] = {group: [] for group in self._groups}
        group_of = {state: group for group in self._groups for state in group.pods}
        for eviction, node in OrderSearch(self._options.cluster, self._evictions, nodes, set(nodes)).placements() or ():
            quotas[group_of[eviction.pod]].append(NodeQuota(node, 1))
        self.placer.fill_quotas(dict(quotas), self._rules_for)
        return not self.left_over

    def buy(self, fallbacks: FallbackLimits, headroom: float = 0.0) -> PodPlacement:
        """Buys for the pods that are left over."""
        placement, launch_options = PodPlacement(), self._options
        if self.left_over:
            options = launch_options.options(headroom)
            options.limits.recount(for_a_move=True)
            planner = LaunchPlanner(self.placer, options, self.left_over, launch_options.policy, self._packer)
            existing = self._free_capacity.for_any_of([b.cls for b in self.left_over]) if self._may_yet_fit else ()
            placement.launches = list(planner.buy(existing, fallbacks).values())
            for group in self.left_over:
                refusals = [why for pool in options.pools for why in pool_refusals(options, pool, group)]
                for state in group.pods:
                    why = _no_place(state, [*refusals, *launch_options.pools.closed])
                    placement.unplaced.setdefault(state.pod.spec.node_name, why)
        placement.on_existing = {
            node: pods for node, pods in self.placer.assumed_pods.items() if node in self._free_capacity
        }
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


def _no_place(state: PodState, refusals: Sequence[Reason]) -> Reason:
    key, detail = state.pod.key, "; ".join(why.message for why in refusals) or "there is no pool to launch from"
    until = min((why.until for why in refusals if why.until), default=None)
    fix = next((why.fix for why in refusals if why.fix), None)
    what, name = f"pod {key}", f"pod/{key}"
    if buffer := buffer_of(state.pod):
        what, name = f"the room of capacitybuffer {buffer}", f"capacitybuffer/{buffer}"
    return Reason("NoPlaceForPod", f"{what} fits no other node, and none can be launched: {detail}", name, until, fix)
