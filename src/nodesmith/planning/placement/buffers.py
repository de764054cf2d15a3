"""Where the CapacityBuffers' placeholders have their room. Every planner asks here, so they all agree."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from nodesmith.api.core.quantity import CPU
from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.placement.pending import pending_groups
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.placement.planned_for import place_as_recorded
from nodesmith.planning.rules.rolls import is_drifted


@dataclass
class BufferPlacement:
    """The nodes on which the CapacityBuffers' placeholders have room, and the placeholders that have none."""

    placed: dict[NodeState, list[PodState]] = field(default_factory=dict)
    unplaced: list[PodState] = field(default_factory=list)

    def occupy(self, cluster: Cluster, but_not: Container[NodeState] = ()) -> None:
        """Puts the placeholders on their nodes, within a trial. The scheduler does not see them, so no proof may."""
        for node, placeholders in self.placed.items():
            for cls, count in Counter(state.cls for state in placeholders).items() if node not in but_not else ():
                cluster.place(cls, node, count)

    def shorter_than(self, other: "BufferPlacement") -> str:
        """The key of a buffer that lacks more room here, if there is one."""
        own, theirs = (Counter(buffer_of(state.pod) for state in placement.unplaced) for placement in (self, other))
        return next(iter(own - theirs), "")

    def also_unplaced_in(self, other: "BufferPlacement") -> list[PodState]:
        return list((Counter(self.unplaced) & Counter(other.unplaced)).elements())

    def reasons(self, node: NodeState) -> list[Reason]:
        """One blocker for each buffer that has room on the node."""
        fix = "shrink or delete the buffer"
        return [
            Reason("HeldForBuffer", f"it keeps room for capacitybuffer {key}", f"capacitybuffer/{key}", fix=fix)
            for key in dict.fromkeys(buffer_of(state.pod) for state in self.placed.get(node, ()))
        ]


def place_buffers(cluster: Cluster, busy: Container[NodeState]) -> BufferPlacement:
    """Finds room for the placeholders, and leaves the model as it was.

    `busy` are the nodes that hold places for real pods, which must be on them.
    """
    pods = [cluster.pods.placeholders[key] for key, own in cluster.buffers.requests.items() for _ in range(own.places)]
    if not pods:
        return BufferPlacement()

    def is_needed(node: NodeState) -> bool:
        return bool(node.workloads) or node in busy or node.claim is None

    def cost(found: BufferPlacement) -> tuple[int, float]:
        return len(found.unplaced), sum(hourly_cost(cluster, node) for node in found.placed if not is_needed(node))

    nodes = [node for node in cluster.nodes.values() if not node.shape.leaving]
    nodes.sort(key=lambda node: (is_drifted(node), not is_needed(node), node.free(CPU), node.name))
    first_fit = _placed(cluster, pods, nodes, ())
    # First fit may not find again the tight packing for which nodes were bought.
    return first_fit if cost(first_fit) == (0, 0) else min(first_fit, _placed(cluster, pods, nodes, nodes), key=cost)


def _placed(
    cluster: Cluster, pods: Sequence[PodState], nodes: Sequence[NodeState], recorded: Sequence[NodeState]
) -> BufferPlacement:
    placer, groups = Placer(cluster), pending_groups(pods)
    with cluster.trial():
        place_as_recorded(placer, groups, recorded)
        placer.place_on(groups, nodes, required_rules)
    return BufferPlacement(placer.assumed_pods, [state for group in groups for state in group.pods])
