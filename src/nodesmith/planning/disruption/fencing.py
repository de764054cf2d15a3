"""Which of the nodes that a wave had better avoid are fenced. A fence sways every pod, not only those of the wave."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Sequence

from nodesmith.api import keys
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.costs import idle_share

# kube-scheduler stops looking once it has found enough nodes that fit, which is never fewer than 100. If all of
# those are fenced, it takes one of them.
MOST_FENCED = 90
MOST_FOR_EACH_POD = 10  # each fence takes two writes
OPEN_IN_EACH_ZONE = 3


def affordable_fences(
    wished: Collection[NodeState], with_room: Sequence[NodeState], closed: Container[str], pods: int
) -> list[NodeState]:
    """Those of the wished fences that leave other pods some nodes in each zone to spread over.

    `with_room` are the nodes that the wave's pods fit, and `closed` names those that are fenced in any case.
    """
    by_zone: dict[str, list[NodeState]] = defaultdict(list)
    for node in with_room:
        by_zone[node.shape.labels.get(keys.ZONE, "")].append(node)
    fenced = []
    for nodes in by_zone.values():
        free = [node for node in nodes if node.name not in closed]
        spare = len(free) - min(OPEN_IN_EACH_ZONE, math.ceil(len(nodes) / 2))
        fenced += _emptiest_first([node for node in free if node in wished])[: max(spare, 0)]
    shared = [node for node in wished if node.name in closed]
    return [*shared, *_emptiest_first(fenced)[: max(MOST_FENCED, MOST_FOR_EACH_POD * pods)]]


def _emptiest_first(nodes: Sequence[NodeState]) -> list[NodeState]:
    """The scheduler prefers those."""
    return sorted(nodes, key=lambda node: (-idle_share(node), node.name))
