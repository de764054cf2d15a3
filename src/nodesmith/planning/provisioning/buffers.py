"""What to launch so that every CapacityBuffer has its room. Real pods have been provided for first."""

from dataclasses import dataclass, field

from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.model import Cluster
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.placement.buffers import place_buffers
from nodesmith.planning.placement.pending import pending_groups, waiting
from nodesmith.planning.placement.placer import Placer
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.canary import left_to_karpenter
from nodesmith.planning.provisioning.pending_pods import ProvisioningPlan, UnschedulablePod, buy_for, unplannable
from nodesmith.planning.provisioning.reclaim import reclaim_sources
from nodesmith.planning.state import planning_state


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
            if why := left.get(state.cls) or unplannable(cluster, state, policy):
                plan.unschedulable.append(UnschedulablePod(state.pod, (why,)))
            else:
                demand.append(state)
        pools, placer = planning.pools, Placer(cluster)
        groups = pending_groups(demand, preferences=policy.respect_preferences, soft_taints=pools.have_soft_taints)
        # A consolidation's source is as good as spare room, since a pod that needed it would get it back.
        reclaim_sources(placer, groups, moves)
        if groups := waiting(groups):
            buy_for(plan, placer, pools, groups, policy)
    starting = (state for node, own in spare.placed.items() if node.shape.starting for state in own)
    awaited = {buffer_of(state.pod) for state in (*spare.unplaced, *starting)}
    return BufferPlan(plan.launches, awaited, {buffer_of(item.pod): item.reasons for item in plan.unschedulable})
