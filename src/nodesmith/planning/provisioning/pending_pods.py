"""What to launch for the pods that need a place, and after them for the CapacityBuffers' placeholder pods."""

from collections.abc import Container, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.launch.options import LaunchOptions, pool_refusals
from nodesmith.planning.launch.planner import LaunchPlanner
from nodesmith.planning.moves.going_on import saving_by_finishing
from nodesmith.planning.moves.move import Move, PodPlacement
from nodesmith.planning.moves.pods import lift_moves, without_successors
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.packing.choice import pack_for_the_scheduler
from nodesmith.planning.placement.buffers import place_buffers
from nodesmith.planning.placement.demand import gather_demand, place_on_existing
from nodesmith.planning.placement.pending import PendingGroup, pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, find_host_groups, full_host, required_rules
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools, launchable_pools
from nodesmith.planning.provisioning.canary import left_to_karpenter
from nodesmith.planning.rules.blockers import immovable
from nodesmith.planning.state import place_moving_pods, planning_state
from nodesmith.scheduling.rules import refusal, refusal_everywhere

# These say only that a pool is meant for other pods. They come last, since a long event is cut short.
_FOR_OTHERS = ("NodeAffinity", "UntoleratedTaint", "NodePoolStatic", "NodePoolUnmanaged")


@dataclass(frozen=True)
class UnschedulablePod:
    """A pod for which no node is launched, and why."""

    pod: Pod
    reasons: tuple[Reason, ...]


@dataclass
class ProvisioningPlan:
    """The launches for pending pods, and what becomes of the pods that they are not for."""

    launches: list[Launch] = field(default_factory=list)
    held: dict[NodeState, list[PodState]] = field(default_factory=dict)
    """The pods that have a place on a node that exists or is on its way."""
    unschedulable: list[UnschedulablePod] = field(default_factory=list)
    roll_back: dict[str, PodState] = field(default_factory=dict)
    """By move, a pod that has no place but on one of its sources."""


def plan_provisioning(cluster: Cluster, policy: Policy, observed: ObservedState) -> ProvisioningPlan:
    """Plans the launches for the pods that have no place. The model is left as it was.

    A consolidation that has launched or evicted gives its sources back only if that is cheaper, or places more pods.
    """
    going_back = _plan(cluster, policy, observed, ())
    committed = {move.id: move for move in observed.moves if move.committed}
    if not (at_stake := [committed[id_] for id_ in going_back.roll_back if id_ in committed]):
        return going_back
    going_on = _plan(cluster, policy, observed, committed)
    extra = PodPlacement(going_on.launches).cost - PodPlacement(going_back.launches).cost
    pays = extra < sum(saving_by_finishing(cluster, move) for move in at_stake)
    return going_on if pays and len(going_on.unschedulable) <= len(going_back.unschedulable) else going_back


def _plan(cluster: Cluster, policy: Policy, observed: ObservedState, going_on: Container[str]) -> ProvisioningPlan:
    """`going_on` has the IDs of the moves that keep their sources."""
    refused = ((state.pod, observed.refused_pods.get(state.pod.metadata.uid)) for state in cluster.unbound)
    plan = ProvisioningPlan(unschedulable=[UnschedulablePod(pod, (why,)) for pod, why in refused if why])
    moves = observed.for_provisioning().moves
    with ExitStack() as stand_ins, cluster.trial():
        demand = []
        takers: dict[str, PodState] = {}
        wanted = sorted(without_successors(gather_demand(cluster, observed.refused_pods), moves), key=_turn_for_volumes)
        left = left_to_karpenter(cluster, wanted) if policy.canary else {}
        for state in wanted:
            if why := left.get(state.cls) or _unplannable(cluster, state, policy) or _take_volumes(state, takers):
                plan.unschedulable.append(UnschedulablePod(state.pod, (why,)))
            else:
                demand.append(state)
        if not demand:
            return plan
        pools = launchable_pools(cluster, observed.launch_backoffs)
        groups = pending_groups(demand, preferences=policy.respect_preferences, soft_taints=pools.have_soft_taints)
        placer = Placer(cluster)
        lifted = lift_moves(cluster, moves, stand_ins)
        place_on_existing(placer, groups)
        if waiting(groups):
            place_moving_pods(Placer(cluster), lifted)
            plan.roll_back = _reclaim_sources(placer, groups, moves, going_on)
        if groups := waiting(groups):
            _buy_for(plan, placer, pools, groups, policy)
        plan.held = {node: pods for node, pods in placer.assumed_pods.items() if node.node or node.claim}
    return plan


@dataclass
class BufferPlan:
    """The launches for the buffers, and which buffers lack room."""

    launches: list[Launch] = field(default_factory=list)
    awaited: set[str] = field(default_factory=set)
    """The keys of the buffers whose room is not all on nodes that are ready."""
    refusals: dict[str, tuple[Reason, ...]] = field(default_factory=dict)
    """By key, why some of a buffer's room cannot be bought."""


def plan_buffers(cluster: Cluster, policy: Policy, observed: ObservedState) -> BufferPlan:
    """Plans the launches that give each buffer its room. The model is left as it was."""
    if not cluster.buffers.requests:
        return BufferPlan()
    moves = (observed := observed.for_provisioning()).moves
    # Where a consolidation's pods will land is a guess, and room that is lost only by that guess is not bought again.
    as_it_stands = place_buffers(cluster, ()) if any(move.consolidates for move in moves) else None
    with planning_state(cluster, policy, observed) as planning:
        planning.hold_places()
        spare, plan, demand = planning.buffer_room, ProvisioningPlan(), []
        spare.occupy(cluster)
        left = left_to_karpenter(cluster, spare.unplaced) if policy.canary else {}
        for state in spare.also_unplaced_in(as_it_stands or spare):
            if why := left.get(state.cls) or _unplannable(cluster, state, policy):
                plan.unschedulable.append(UnschedulablePod(state.pod, (why,)))
            else:
                demand.append(state)
        pools, placer = planning.pools, Placer(cluster)
        groups = pending_groups(demand, preferences=policy.respect_preferences, soft_taints=pools.have_soft_taints)
        # A consolidation's source counts as spare room, or its pods' passage would have room bought twice.
        _reclaim_sources(placer, groups, moves)
        if groups := waiting(groups):
            _buy_for(plan, placer, pools, groups, policy)
    starting = (state for node, own in spare.placed.items() if node.shape.starting for state in own)
    awaited = {buffer_of(state.pod) for state in (*spare.unplaced, *starting)}
    return BufferPlan(plan.launches, awaited, {buffer_of(item.pod): item.reasons for item in plan.unschedulable})


def _unplannable(cluster: Cluster, state: PodState, policy: Policy) -> Reason | None:
    """Returns why no purchase could be relied on to give the pod a place."""
    return immovable(cluster, state) if policy.ignore_dra_requests else refusal_everywhere(cluster, state)


def _turn_for_volumes(state: PodState) -> tuple[float, str]:
    return state.pod.age_order if state.volumes.exclusive_claims else (0, "")


def _take_volumes(state: PodState, takers: dict[str, PodState]) -> Reason | None:
    """Gives the pod its ReadWriteOncePod claims, or returns that an older pod waits for one of them."""
    for claim in state.volumes.exclusive_claims:
        if (first := takers.setdefault(claim, state)) is not state:
            message = f"PersistentVolumeClaim {claim} is ReadWriteOncePod, and pod {first.pod.key} waits for it too"
            return Reason("VolumeInUse", message, f"pod/{first.pod.key}")
    return None


def _buy_for(
    plan: ProvisioningPlan, placer: Placer, pools: LaunchablePools, groups: list[PendingGroup], policy: Policy
) -> None:
    """Adds the groups' launches to the plan. Lately interrupted spot is only for pods that nothing else suits."""
    cluster, nodes = placer.cluster, placer.cluster.nodes.values()
    # A node that is there has refused them all, but may relent once a new one has taken some.
    ready_too = any(group.minds_domains for group in groups) or bool(find_host_groups(placer.cluster, groups))
    spare = [node for node in nodes if (ready_too or node.shape.starting) and not node.shape.leaving]
    spare.sort(key=lambda node: (not node.shape.starting, not node.workloads, node.name))

    def attempt(*first_without: frozenset[OfferingKey]) -> ProvisioningPlan:
        places, left = Placer(cluster), {group: group.pods.copy() for group in groups}
        found = ProvisioningPlan(held=places.assumed_pods)
        with cluster.trial():
            for avoid in (*first_without, frozenset()):
                # A launch planner gives up preferences as it goes, so each starts from the groups as they were.
                wanted = [replace(g, pods=pods, relaxations=g.relaxations[:]) for g, pods in left.items() if pods]
                if not wanted:
                    return found
                options = LaunchOptions(cluster, pools.open, wanted, avoid=avoid)
                planner = LaunchPlanner(
                    places,
                    options,
                    wanted,
                    policy,
                    pack_for_the_scheduler,
                    replays_scheduler=True,
                    spare_room=not buffer_of(groups[0].pods[0].pod),
                )
                bought = planner.buy(spare)
                found.launches += bought.values()
                for node, launch in bought.items() if avoid else ():
                    # The next planner counts it against limits by its capacity, and reservations by its labels.
                    labels = {**launch.shape.labels, keys.HOSTNAME: node.name}
                    cluster.reshape(node, replace(node.shape, labels=labels, capacity=launch.shape.capacity))
            for group in waiting(wanted):
                reasons = [why for pool in options.pools for why in pool_refusals(options, pool, group)] + pools.closed
                reasons = reasons or [Reason("NoNodePool", "there is no NodePool", fix="create a NodePool")]
                reasons.sort(key=lambda why: why.code in _FOR_OTHERS)
                reasons[:0] = filter(None, [full_host(cluster, group)])
                found.unschedulable += (UnschedulablePod(state.pod, tuple(reasons)) for state in group.pods)
        return found

    risky = cluster.catalogues.interrupted
    best = attempt(risky) if risky else attempt()
    if risky and best.unschedulable:  # the first planner may have used up a limit, or split a group
        best = min(best, attempt(), key=lambda found: len(found.unschedulable))
    plan.launches = best.launches
    plan.unschedulable += best.unschedulable
    for node, pods in best.held.items():
        placer.assumed_pods.setdefault(node, []).extend(pods)


def _reclaim_sources(
    placer: Placer, groups: Sequence[PendingGroup], moves: Sequence[Move], going_on: Container[str] = ()
) -> dict[str, PodState]:
    """Places pods on the sources of consolidations, and on nodes that a move which no longer runs has left tainted.

    Call it once the moves' pods have been lifted. Returns, by move, a pod that needs it rolled back.
    """
    cluster = placer.cluster
    move_of = {name: move for move in moves for name in move.source_names}
    set_aside = filter(_is_set_aside, cluster.nodes.values())
    kept = {name for name, move in move_of.items() if move.id in going_on or not move.consolidates}
    sources = [node for node in set_aside if node.name not in kept]
    if not sources:
        return {}
    starting = [node for node in cluster.nodes.values() if node.shape.starting and not node.shape.leaving]
    placer.place_on(groups, starting, required_rules)
    needed = {}
    for node in sources:
        if not waiting(groups):
            break
        with cluster.trial() as attempt:
            _return_to_service(cluster, node, lifted=node.name in move_of)
            placer.place_on(groups, [node], required_rules)
            if node in placer.assumed_pods:
                attempt.keep()
                if node.name in move_of:
                    needed[move_of[node.name].id] = placer.assumed_pods[node][0]
    return needed


def _is_set_aside(node: NodeState) -> bool:
    live = node.claim is not None and node.node is not None and not (node.claim.deleting or node.node.deleting)
    return live and among(DISRUPTED_TAINT, node.shape.taints)


def _return_to_service(cluster: Cluster, node: NodeState, *, lifted: bool) -> None:
    taints = tuple(taint for taint in node.shape.taints if not taint.same_as(DISRUPTED_TAINT))
    cluster.reshape(node, replace(node.shape, taints=taints, leaving=False))
    for state in node.workloads if lifted else ():
        if not state.pod.deleting:
            cluster.put(state, node)


class OpenPlace(NamedTuple):
    """A place that kube-scheduler could give to a pending pod now, if our rules are the same as its own."""

    pod: Pod
    node_name: str


def open_places(cluster: Cluster, plan: ProvisioningPlan) -> list[OpenPlace]:
    """Returns the open places. Call it outside any trial: one that waits for a pod to come or go is not open."""
    awaited = [*(launch.pods for launch in plan.launches), *(p for node, p in plan.held.items() if node.shape.starting)]
    # A gang, or a spread with minDomains, is refused as a whole until its last node is there.
    incomplete = {owner for pods in awaited for owner in _owners(pods)}
    return [
        OpenPlace(state.pod, node.name)
        for node, pods in plan.held.items()
        if not node.shape.starting
        for state in pods
        if state.pod.unschedulable and not state.volumes.selected_node  # or the condition is older than its choice
        if incomplete.isdisjoint(_owners([state])) and not refusal(cluster, state, node)
    ]


def _owners(pods: Iterable[PodState]) -> list[str]:
    return [owner.uid for state in pods if (owner := state.pod.controller)]
