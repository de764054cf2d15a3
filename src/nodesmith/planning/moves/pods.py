"""The pods of running moves, taken off their nodes for the length of a trial."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.stand_ins import SuccessorStandIns
from nodesmith.planning.placement.demand import LEAD_TIME, stopping_soon
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.eviction import EvictionVerdict


def vacate(cluster: Cluster, sources: Iterable[NodeState], *, forced: bool = False) -> list[Eviction]:
    """Taints the nodes and lifts their pods. Returns those that will have a successor."""
    evictions = []
    for node in sources:
        taints = node.shape.taints
        tainted = taints if among(DISRUPTED_TAINT, taints) else (*taints, DISRUPTED_TAINT)
        cluster.reshape(node, replace(node.shape, taints=tainted, leaving=True))
        for state in node.workloads:
            if not (forced and _stays_until_deadline(cluster, node, state.pod)):
                cluster.lift(state, node)
                if state.pod.controller and not state.pod.deleting:
                    evictions.append(Eviction(state, node))
    return evictions


def lift_moves(
    cluster: Cluster, moves: Sequence[Move], stand_ins: ExitStack, successors: SuccessorStandIns | None = None
) -> list[Move]:
    """Returns the moves with their pods lifted, within a trial and after `gather_demand`.

    Close `stand_ins` after the trial.
    """
    unbound = {state.pod.metadata.uid: state for state in cluster.unbound} if moves else {}
    sources = {name for move in moves for name in move.source_names}
    for state, host in stopping_soon(cluster) if moves else ():
        if host.name in sources:
            cluster.put(state, host)  # or it would be lifted twice
    lifted = []
    for move in moves:
        nodes = (cluster.nodes.get(name) for name in move.source_names)
        to_evict = vacate(cluster, [node for node in nodes if node and not node.shape.leaving], forced=move.forced)
        going = {pod.metadata.uid for pod in move.awaiting_successor}  # expected from just before the eviction
        to_evict = [eviction for eviction in to_evict if eviction.pod.pod.metadata.uid not in going]
        arriving = [s for uid, s in unbound.items() if uid in move.successors and not _nominated(cluster, s)]
        arriving += (stand_ins.enter_context(cluster.pods.successor_of(pod)) for pod in move.awaiting_successor)
        to_evict = successors.of(to_evict) if successors else to_evict
        lifted.append(replace(move, to_evict=to_evict, awaiting_bind=arriving))
    return lifted


def without_successors(demand: Iterable[PodState], moves: Sequence[Move]) -> list[PodState]:
    """The rest of the demand. A move answers for the successors of the pods that it evicted."""
    theirs = {uid for move in moves for uid in move.successors}
    theirs |= {pod.metadata.uid for move in moves for pod in move.awaiting_successor}
    return [state for state in demand if state.pod.metadata.uid not in theirs]


def _stays_until_deadline(cluster: Cluster, node: NodeState, pod: Pod) -> bool:
    """Whether a forced move leaves the pod until the deadline, so that it needs no place before that nears."""
    period = parse_time_limit(node.claim.spec.termination_grace_period) if node.claim else None
    if period is not None and (period - LEAD_TIME).total_seconds() <= pod.spec.termination_grace_period_seconds:
        return False
    return EvictionVerdict(pod, cluster.pdbs_in(pod.metadata.namespace), cluster.now + LEAD_TIME).is_lasting


def _nominated(cluster: Cluster, state: PodState) -> bool:
    return state.pod.status.nominated_node_name in cluster.nodes
