"""Which of the nodes that a wave had better avoid are fenced. A fence sways every pod, not only those of the wave."""

import math
from collections.abc import Collection, Container, Sequence

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.api.grouping import grouped
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import idle_share

# kube-scheduler stops looking once it has found enough nodes that fit, which is never fewer than 100. If all of
# those are fenced, it takes one of them.
MOST_FENCED = 90
MOST_FOR_EACH_POD = 10  # each fence takes two writes
OPEN_IN_EACH_ZONE = 3  # for pods that are deployed meanwhile to spread over, though some evicted pods then move twice


def affordable_fences(
    wished: Collection[NodeState], with_room: Sequence[NodeState], closed: Container[str], pods: int
) -> list[NodeState]:
    """Those of the wished fences that leave other pods some nodes in each zone to spread over.

    `with_room` are the nodes that the wave's pods fit, and `closed` names those that are fenced in any case.
    """

    fenced: list[NodeState] = []
    for nodes in grouped(with_room, lambda node: node.shape.labels.get(keys.ZONE, "")).values():
        unfenced = [node for node in nodes if node.name not in closed]
        # Those that need no fence stay open first, and then the fullest, which draw the fewest of the wave's pods.
        unfenced.sort(key=lambda node: (node in wished, idle_share(node), node.name))
        left_open = {*unfenced[: min(OPEN_IN_EACH_ZONE, math.ceil(len(nodes) / 2))]}
        fenced += (node for node in unfenced if node in wished and node not in left_open)
    fenced.sort(key=lambda node: (-idle_share(node), node.name))  # the scheduler prefers the emptiest
    _open_large_nodes(fenced, [node for node in with_room if node.name not in closed])
    return [*(node for node in wished if node.name in closed), *fenced[: max(MOST_FENCED, MOST_FOR_EACH_POD * pods)]]


def _open_large_nodes(fenced: list[NodeState], unfenced: Sequence[NodeState]) -> None:
    """Leaves two nodes open that have at least half the room of the roomiest, since small ones hold no large pod."""
    if roomiest := max(fenced, key=lambda node: node.free(CPU), default=None):
        large = {n for n in unfenced if all(2 * n.free(r) >= roomiest.free(r) for r in (CPU, MEMORY))}
        for node in [node for node in reversed(fenced) if node in large][: max(2 - len(large.difference(fenced)), 0)]:
            fenced.remove(node)
