"""Proves a planned move beside the running ones, and then counts it as one of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import filterfalse

import numpy as np

from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.shapes import future_labels
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.buffer_room import room_at_risk
from nodesmith.planning.disruption.move import Move
from nodesmith.planning.disruption.pool_limits import limit_passed
from nodesmith.planning.disruption.rivals import outrun
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.nodes.drain import is_critical
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.steering import FencedWavePlanner, Places
from nodesmith.planning.proof.waves import Wave, find_waves, waves_by_counting
from nodesmith.planning.state import LOOSE, PlanningState

NO_SAFE_ORDER = Reason(
    "NoSafeOrder", "its pods fit elsewhere on paper, but the scheduler could strand one in any order of eviction"
)
OTHER_MOVES = Reason("OtherMoves", "its pods would compete for room with pods that are already moving")


def prove(stage: PlanningState, proposal: Move) -> list[Wave] | Reason:
    if why := limit_passed(stage, proposal.launches):
        return OTHER_MOVES if stage.reserved else why
    with _on_trial(stage, proposal) as (party, bought):
        places = {node: launch.pods for node, launch in bought.items()}
        if why := outrun(stage, bought) or room_at_risk(stage, {**proposal.placement.seats, **places}):
            return why
        others = stage.neighbours(party)
        stage.release_places(others)
        for state, tie, _ in stage.successors.astray(party.to_evict, stage.destinations):
            message = f"pod {state.pod.key}'s {tie.source} requires {tie}, and the scheduler could put it elsewhere"
            return Reason(NO_SAFE_ORDER.code, message, f"pod/{state.pod.key}", fix="give it a nodeSelector for that")
        return _prove(stage, party, others, _starting_hosts(proposal), places)


def loses_its_replacements(stage: PlanningState, proposal: Move) -> Reason | None:
    """The one part of `prove` that a drift needs beforehand, since at a limit it could buy no more."""
    if not stage.unseated:
        return None
    with _on_trial(stage, proposal) as (_, bought):
        return outrun(stage, bought, trades=True)


@contextmanager
def _on_trial(stage: PlanningState, proposal: Move) -> Iterator[tuple[Move, dict[NodeState, Launch]]]:
    reserved = dict(stage.reserved)
    try:
        with stage.cluster.trial():
            yield _enter(stage, proposal)
    finally:
        stage.reserved = reserved


def accept(stage: PlanningState, proposal: Move, waves: Sequence[Wave]) -> Move:
    """Later moves of the same plan see this one as running."""
    party, bought = _enter(stage, proposal)
    stage.moves.append(party)
    stage.work.forget()
    places = proposal.placement.seats | {node: list(launch.pods) for node, launch in bought.items()}
    for node in proposal.sources:
        stage.spare.placed.pop(node, None)
    for node, pods in places.items():
        if node in bought:
            stage.placer.assumed_pods.setdefault(node, [])
        for state in pods:
            if buffer_of(state.pod):
                stage.spare.placed.setdefault(node, []).append(state)
            else:
                stage.placer.assumed_pods.setdefault(node, []).append(state)
                stage.cluster.put(state, node)
    evicted = [tuple(trip.pod.pod for trip in wave.evictions) for wave in waves]
    listed = {pod.key for wave in evicted for pod in wave}
    rest = (state.pod for node in proposal.sources for state in node.workloads)
    evicted.append(tuple(pod for pod in rest if pod.key not in listed and not pod.deleting))
    if critical := tuple(pod for wave in evicted for pod in wave if is_critical(pod)):
        evicted = [*(tuple(filterfalse(is_critical, wave)) for wave in evicted), critical]
    return replace(
        proposal,
        waves=tuple(filter(None, evicted)),
        fenced=any(wave.fences for wave in waves),
        replacements=tuple(node.claim.name for node in _starting_hosts(proposal) if node.claim),
    )


def _starting_hosts(move: Move) -> list[NodeState]:
    return [node for node in move.hosts if node.shape.starting]


def _enter(stage: PlanningState, proposal: Move) -> tuple[Move, dict[NodeState, Launch]]:
    to_evict = stage.vacate(proposal.sources, forced=proposal.forced)
    move = replace(proposal, id=f"(move of {proposal.sources[0].name})", to_evict=to_evict)
    bought = {add_launch(stage.cluster, launch): launch for launch in move.launches}
    stage.reserved |= dict.fromkeys(bought, move.id)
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
    stage: PlanningState, party: Move, others: Sequence[Move], awaited: Sequence[NodeState], places: Places
) -> list[Wave] | Reason:
    if not party.to_evict:
        return []
    board, own_id = stage.board([*others, party], awaited), party.id
    counting, own = CountingProof(board), board.count(own_id, party.pods)
    rivals = board.totals - own
    if not party.steered:
        waves = find_waves(counting, own_id, party.to_evict, rivals)
    elif board.are_entangled(own, rivals - board.count(LOOSE, stage.loose)):
        return OTHER_MOVES
    else:
        waves = FencedWavePlanner(stage.cluster, party.to_evict, places).route()
    if waves is None:
        return OTHER_MOVES if board.are_entangled(own, rivals) else NO_SAFE_ORDER
    if not leaves_proved(counting, own, others):
        return OTHER_MOVES
    loose = np.flatnonzero(board.count(LOOSE, stage.loose)).tolist()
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
