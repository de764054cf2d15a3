"""Whether a consolidation would leave the buffers their room. If not, that would only be bought again."""

from collections.abc import Mapping, Sequence

from nodesmith.api.reason import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.backlog import backlogs_of
from nodesmith.planning.disruption.stage import Stage
from nodesmith.planning.proof.steering import can_be_steered
from nodesmith.planning.seating import Seating, as_the_scheduler_would
from nodesmith.planning.spare import find_spare


def room_at_risk(stage: Stage, places: Mapping[NodeState, Sequence[PodState]]) -> Reason | None:
    """`places` are the move's on paper. Call it with its sources vacated and its launches added."""
    if not stage.spare.seats:
        return None
    planned = [(state, node) for node, own in places.items() for state in own if not buffer_of(state.pod)]
    hosts = [node for node in stage.spare.seats if not node.shape.leaving]
    hosts += (node for node, own in places.items() if node.node and any(buffer_of(state.pod) for state in own))
    # Only a fence keeps a pod off those nodes, and their free room is just what the scheduler looks for.
    strays = [state for state, _ in planned if not can_be_steered(state)]
    return _loss(stage, planned, (), ()) or (_loss(stage, planned, strays, hosts) if strays else None)


def _loss(
    stage: Stage,
    planned: Sequence[tuple[PodState, NodeState]],
    strays: Sequence[PodState],
    hosts: Sequence[NodeState],
) -> Reason | None:
    """It asks what the provisioner will ask, since room that it does not find again is as good as lost."""
    cluster, seating = stage.cluster, Seating(stage.cluster)
    with cluster.trial():
        seating.anywhere(backlogs_of(strays), list(dict.fromkeys(hosts)), as_the_scheduler_would)
        landed = {state for own in seating.guests.values() for state in own}
        for state, node in planned:
            if state not in landed:
                cluster.put(state, node)
        after = find_spare(cluster, {*stage.seating.guests, *seating.guests, *(node for _, node in planned)})
    if key := after.shorter_than(stage.spare):
        message = f"moving its pods could take the room of capacitybuffer {key}"
        return Reason("HeldForBuffer", message, f"capacitybuffer/{key}", fix="shrink or delete the buffer")
    return None
