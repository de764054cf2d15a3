"""Proves a planned move beside the running ones, and then counts it as one of them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse

import numpy as np

from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.shapes import future_labels
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.buffer_room import room_at_risk
from nodesmith.planning.disruption.pool_limits import limit_passed, taken_by_pending_pods
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.moves.move import Move
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.search import Wave
from nodesmith.planning.proof.steering import FencedWavePlanner, Places
from nodesmith.planning.proof.waves import find_waves, waves_by_counting
from nodesmith.planning.rules.drain import is_critical
from nodesmith.planning.state import NO_MOVE, PlanningState

NO_SAFE_ORDER = Reason(
    "NoSafeOrder", "its pods fit elsewhere on paper, but the scheduler could strand one in any order of eviction"
)
OTHER_MOVES = Reason("OtherMoves", "its pods would compete for room with pods that are already moving")


def prove(planning: PlanningState, proposal: Move) -> list[Wave] | Reason:
    if why := limit_passed(planning, proposal.launches):
        return OTHER_MOVES if planning.replacements else why
    with planning.trial():
        party, bought = _enter(planning, proposal)
        places = {node: launch.pods for node, launch in bought.items()}
        if why := taken_by_pending_pods(planning, bought) or room_at_risk(
            planning, {**proposal.placement.on_existing, **places}
        ):
            return why
        others = planning.related_moves(party)
        planning.release_places(others)
        for state, tie, _ in planning.successors.astray(party.to_evict, planning.destinations):
            message = f"pod {state.pod.key}'s {tie.source} requires {tie}, and the scheduler could put it elsewhere"
            return Reason(NO_SAFE_ORDER.code, message, f"pod/{state.pod.key}", fix="give it a nodeSelector for that")
        return _prove(planning, party, others, _starting_hosts(proposal), places)


def loses_its_replacements(planning: PlanningState, proposal: Move) -> Reason | None:
    """The one part of `prove` that a drift needs beforehand, since at a limit it could buy no more."""
    if not planning.unplaced_groups:
        return None
    with planning.trial():
        _, bought = _enter(planning, proposal)
        return taken_by_pending_pods(planning, bought, trades=True)


def accept(planning: PlanningState, proposal: Move, waves: Sequence[Wave]) -> Move:
    """Later moves of the same plan see this one as running."""
    party, bought = _enter(planning, proposal)
    planning.add_move(party, {node: launch.pods for node, launch in bought.items()})
    evicted = [tuple(trip.pod.pod for trip in wave.evictions) for wave in waves]
    listed = {pod.key for wave in evicted for pod in wave}
    rest = (state.pod for node in proposal.sources for state in node.workloads)
    evicted.append(tuple(pod for pod in rest if pod.key not in listed and not pod.deleting))
    if critical := tuple(pod for wave in evicted for pod in wave if is_critical(pod)):
        evicted = [*(tuple(filterfalse(is_critical, wave)) for wave in evicted), critical]
    return replace(
        proposal,
        waves=tuple(filter(None, evicted)),
        unready_sources=frozenset(node.name for node in proposal.sources if node.node and not node.node.ready),
        fenced=any(wave.fences for wave in waves),
        replacements=tuple(node.claim.name for node in _starting_hosts(proposal) if node.claim),
    )


def _starting_hosts(move: Move) -> list[NodeState]:
    return [node for node in move.hosts if node.shape.starting]


def _enter(planning: PlanningState, proposal: Move) -> tuple[Move, dict[NodeState, Launch]]:
    to_evict = planning.vacate(proposal.sources, forced=proposal.forced)
    move = replace(proposal, id=f"(move of {proposal.sources[0].name})", to_evict=to_evict)
    bought = {add_launch(planning.cluster, launch): launch for launch in move.launches}
    planning.add_replacements(bought, move)
    return move, bought


def add_launch(cluster: Cluster, launch: Launch) -> NodeState:
    """Puts into the trial the node that the launch would bring, with its DaemonSet pods."""
    name = f"(replacement {len(cluster.nodes)})"
    node = NodeState(name, replace(launch.shape, labels=future_labels(name, launch.shape.labels)))
    cluster.add_node(node)
    for daemon in launch.daemons:
        cluster.place(daemon, node)
    return node


def _prove(
    planning: PlanningState, party: Move, others: Sequence[Move], awaited: Sequence[NodeState], places: Places
) -> list[Wave] | Reason:
    if not party.to_evict:
        return []
    board, own_id = planning.drain_problem([*others, party], awaited), party.id
    counting, own = CountingProof(board), board.count(own_id, party.pods)
    rivals = board.totals - own
    if not party.steered:
        waves = find_waves(counting, own_id, party.to_evict, rivals)
    elif board.are_entangled(own, rivals - board.count(NO_MOVE, planning.pending_pods)):
        return OTHER_MOVES
    else:
        waves = FencedWavePlanner(planning.cluster, party.to_evict, places).route()
    if waves is None:
        return OTHER_MOVES if board.are_entangled(own, rivals) else NO_SAFE_ORDER
    if not leaves_proved(counting, own, others):
        return OTHER_MOVES
    loose = np.flatnonzero(board.count(NO_MOVE, planning.pending_pods)).tolist()
    if any(not counting.is_safe(k, board.totals) and counting.is_safe(k, rivals) for k in loose):
        return OTHER_MOVES
    return waves


def leaves_proved(counting: CountingProof, own: Floats, others: Sequence[Move]) -> bool:
    """Whether the other consolidations keep their proofs beside these pods."""
    board = counting.problem
    counted = ((party, board.count(party.id, party.pods)) for party in others if party.consolidates)
    return all(
        not board.are_entangled(own, theirs) or _still_proved(counting, party, theirs) for party, theirs in counted
    )


def _still_proved(counting: CountingProof, party: Move, theirs: Floats) -> bool:
    board, id_ = counting.problem, party.id
    airborne, rivals = board.count(id_, party.awaiting_bind), board.totals - theirs
    return (
        not party.steered  # it has no room to share
        and counting.all_safe(airborne, rivals + airborne)
        and waves_by_counting(counting, id_, party.to_evict, rivals + airborne) is not None
    )
