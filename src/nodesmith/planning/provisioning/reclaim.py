"""Pods for which a move should be given up, rather than a node bought."""

from collections.abc import Sequence
from dataclasses import replace

from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.moves.move import Move
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.planning.placement.placer import Placer, required_rules


def reclaim_sources(placer: Placer, groups: Sequence[PendingGroup], moves: Sequence[Move]) -> dict[str, PodState]:
    """Places pods on the sources of consolidations, and on nodes that a move which no longer runs has left tainted.

    Call it once the moves' pods have been lifted. Returns, by move, a pod that needs it rolled back.
    """
    cluster = placer.cluster
    move_of = {name: move for move in moves for name in move.source_names}
    sources = [
        node
        for node in cluster.nodes.values()
        if _is_set_aside(node) and (node.name not in move_of or move_of[node.name].consolidates)
    ]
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
