"""Whether a consolidation would leave the buffers their room. If not, that would only be bought again."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.placement.buffers import place_buffers
from nodesmith.planning.placement.pending import PendingGroup, pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.proof.steering import can_be_steered
from nodesmith.planning.state import PlanningState


def room_at_risk(planning: PlanningState, places: Mapping[NodeState, Sequence[PodState]]) -> Reason | None:
    """Returns that the planned places could cost a buffer room. Call it with sources vacated and launches added."""
    if not planning.buffer_room.placed:
        return None
    planned = [(state, node) for node, own in places.items() for state in own if not buffer_of(state.pod)]
    kept = {node: list(own) for node, own in planning.buffer_room.placed.items() if not node.shape.leaving}
    for node, own in places.items():
        if node.node and (arriving := [state for state in own if buffer_of(state.pod)]):
            kept.setdefault(node, []).extend(arriving)
    # Only a fence keeps a pod off those nodes, and their free room is just what the scheduler looks for.
    strays = [state for state, _ in planned if not can_be_steered(state)]
    crowded_out = (_crowded_out(planning.cluster, strays, node, own) for node, own in kept.items() if strays)
    if key := next(filter(None, crowded_out), "") or _lost_in_the_plan(planning, planned):
        message = f"moving its pods could take the room of capacitybuffer {key}"
        return Reason("HeldForBuffer", message, f"capacitybuffer/{key}", fix="shrink or delete the buffer")
    return None


def _crowded_out(cluster: Cluster, pods: Sequence[PodState], host: NodeState, placeholders: Sequence[PodState]) -> str:
    """Returns the key of a buffer that would lose room on the node if the pods landed there."""
    with cluster.trial():
        placer = Placer(cluster)
        placer.place_on(pending_groups(pods), [host], required_rules)
        groups = pending_groups(placeholders if placer.assumed_pods else ())
        placer.place_on(groups, [host], _on_one_host)
    return next((buffer_of(group.pods[0].pod) for group in waiting(groups)), "")


def _on_one_host(group: PendingGroup) -> tuple[Constraints, None]:
    """Returns the rules but for spreads, which cannot be judged without the placeholders on the other nodes."""
    return replace(group.cls.needs.required, spreads=()), None


def _lost_in_the_plan(planning: PlanningState, planned: Sequence[tuple[PodState, NodeState]]) -> str:
    """Returns the key of a buffer whose room the provisioner would not find again after the move."""
    with planning.cluster.trial():
        for state, node in planned:
            planning.cluster.put(state, node)
        after = place_buffers(planning.cluster, {*planning.assumed_pods, *(node for _, node in planned)})
    return after.shorter_than(planning.buffer_room)
