"""Where the CapacityBuffers' placeholders have their room. Every planner asks here, so they all agree."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from nodesmith.api.core.quantity import CPU
from nodesmith.api.karpenter import DRIFTED
from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.disruption.objective import hourly_cost
from nodesmith.planning.placement.pending import pending_groups
from nodesmith.planning.placement.placer import Placer, as_the_scheduler_would
from nodesmith.planning.placement.planned_for import seat_as_recorded


@dataclass
class BufferPlacement:
    seats: dict[NodeState, list[PodState]] = field(default_factory=dict)
    unseated: list[PodState] = field(default_factory=list)

    def occupy(self, cluster: Cluster, but_not: Container[NodeState] = ()) -> None:
        """Call it within a trial. The scheduler does not see placeholders, so no proof may be made meanwhile."""
        for node, placeholders in self.seats.items():
            for cls, count in Counter(state.cls for state in placeholders).items() if node not in but_not else ():
                cluster.place(cls, node, count)

    def shorter_than(self, other: "BufferPlacement") -> str:
        """The key of a buffer that lacks more room here, if there is one."""
        own, theirs = (Counter(buffer_of(state.pod) for state in spare.unseated) for spare in (self, other))
        return next(iter(own - theirs), "")

    def also_unseated_in(self, other: "BufferPlacement") -> list[PodState]:
        return list((Counter(self.unseated) & Counter(other.unseated)).elements())

    def reasons(self, node: NodeState) -> list[Reason]:
        counts = Counter(buffer_of(state.pod) for state in self.seats.get(node, ()))
        return [
            Reason(
                "HeldForBuffer",
                f"it keeps room for capacitybuffer {key}",
                f"capacitybuffer/{key}",
                fix="shrink or delete the buffer",
            )
            for key in counts
        ]


def find_spare(cluster: Cluster, busy: Container[NodeState]) -> BufferPlacement:
    """`busy` are the nodes that hold places for real pods, which must be on them. The model is left as it was."""
    pods = [cluster.pods.placeholders[key] for key, wish in cluster.buffers.wishes.items() for _ in range(wish.places)]
    if not pods:
        return BufferPlacement()

    def is_needed(node: NodeState) -> bool:
        return bool(node.workloads) or node in busy or node.claim is None

    def is_drifted(node: NodeState) -> bool:
        return node.claim is not None and node.claim.status.is_true(DRIFTED)

    def burden(spare: BufferPlacement) -> tuple[int, float]:
        return len(spare.unseated), sum(hourly_cost(cluster, node) for node in spare.seats if not is_needed(node))

    nodes = [node for node in cluster.nodes.values() if not node.shape.leaving]
    nodes.sort(key=lambda node: (is_drifted(node), not is_needed(node), node.free(CPU), node.name))
    first_fit = _seated(cluster, pods, nodes, ())
    # First fit may not find again the tight packing for which nodes were bought.
    return (
        first_fit if burden(first_fit) == (0, 0) else min(first_fit, _seated(cluster, pods, nodes, nodes), key=burden)
    )


def _seated(
    cluster: Cluster, pods: Sequence[PodState], nodes: Sequence[NodeState], recorded: Sequence[NodeState]
) -> BufferPlacement:
    seating, backlogs = Placer(cluster), pending_groups(pods)
    with cluster.trial():
        seat_as_recorded(seating, backlogs, recorded)
        seating.anywhere(backlogs, nodes, as_the_scheduler_would)
    return BufferPlacement(seating.guests, [state for backlog in backlogs for state in backlog.pods])
