"""What to launch for the pods that need a place."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.launch.options import LaunchOptions, pool_refusals
from nodesmith.planning.launch.planner import LaunchPlanner
from nodesmith.planning.moves.pods import lift_moves, without_successors
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.packing.choice import pack_for_the_scheduler
from nodesmith.planning.placement.demand import gather_demand, place_on_existing
from nodesmith.planning.placement.host_groups import find_host_groups, full_host
from nodesmith.planning.placement.pending import PendingGroup, pending_groups, waiting
from nodesmith.planning.placement.placer import Placer
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools, launchable_pools
from nodesmith.planning.provisioning.canary import left_to_karpenter
from nodesmith.planning.provisioning.reclaim import reclaim_sources
from nodesmith.planning.rules.blockers import immovable
from nodesmith.planning.state import place_moving_pods
from nodesmith.scheduling.rules import refusal_everywhere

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
    """Plans the launches for the pods that have no place. The model is left as it was."""
    refused = ((state.pod, observed.refused_pods.get(state.pod.metadata.uid)) for state in cluster.unbound)
    plan = ProvisioningPlan(unschedulable=[UnschedulablePod(pod, (why,)) for pod, why in refused if why])
    moves = observed.for_provisioning().moves
    with ExitStack() as stand_ins, cluster.trial():
        demand = []
        takers: dict[str, PodState] = {}
        wanted = sorted(without_successors(gather_demand(cluster, observed.refused_pods), moves), key=_turn_for_volumes)
        left = left_to_karpenter(cluster, wanted) if policy.canary else {}
        for state in wanted:
            if why := left.get(state.cls) or unplannable(cluster, state, policy) or _take_volumes(state, takers):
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
            plan.roll_back = reclaim_sources(placer, groups, moves)
        if groups := waiting(groups):
            buy_for(plan, placer, pools, groups, policy)
        plan.held = {node: pods for node, pods in placer.assumed_pods.items() if node.node or node.claim}
    return plan


def unplannable(cluster: Cluster, state: PodState, policy: Policy) -> Reason | None:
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


def buy_for(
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
                wanted = [
                    replace(group, pods=pods, relaxations=group.relaxations[:]) for group, pods in left.items() if pods
                ]
                if not wanted:
                    return found
                options = LaunchOptions(cluster, pools.open, wanted, avoid=avoid)
                bought = LaunchPlanner(
                    places, options, wanted, policy, pack_for_the_scheduler, replays_scheduler=True
                ).buy(spare)
                found.launches += bought.values()
                for node, launch in bought.items() if avoid else ():
                    # The next planner counts it against limits by its capacity, and reservations by its labels.
                    labels = {**launch.shape.labels, keys.HOSTNAME: node.name}
                    cluster.reshape(node, replace(node.shape, labels=labels, capacity=launch.shape.capacity))
            for group in waiting(wanted):
                reasons = [
                    *(why for pool in options.pools for why in pool_refusals(options, pool, group)),
                    *pools.closed,
                ]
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
