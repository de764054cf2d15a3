"""Proves a planned move beside the running ones and the buffers' room, and then counts it as running."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse

import numpy as np
from msgspec import structs

from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.shapes import future_labels
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.disruption.pool_limits import limit_passed, taken_by_pending_pods
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.moves.move import Move
from nodesmith.planning.placement.buffers import place_buffers
from nodesmith.planning.placement.pending import PendingGroup, pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.search import Wave
from nodesmith.planning.proof.steering import FencedWavePlanner, Places, can_be_steered
from nodesmith.planning.proof.waves import find_waves, waves_by_counting
from nodesmith.planning.rules.drain import is_critical
from nodesmith.planning.state import NO_MOVE, PlanningState

NO_SAFE_ORDER = Reason(
    "NoSafeOrder", "its pods fit elsewhere on paper, but the scheduler could strand one in any order of eviction"
)
OTHER_MOVES = Reason("OtherMoves", "its pods would compete for room with pods that are already moving")


def prove(planning: PlanningState, proposal: Move) -> list[Wave] | Reason:
    """Returns waves that strand no pod, or why the move may not start. The state is left as it was."""
    if why := limit_passed(planning, proposal, proposal.launches):
        return OTHER_MOVES if planning.replacements else why
    with planning.trial():
        move, bought = _assume(planning, proposal)
        places = {node: launch.pods for node, launch in bought.items()}
        rooms = {**proposal.placement.on_existing, **places}
        if why := taken_by_pending_pods(planning, bought) or _buffer_room_at_risk(planning, rooms):
            return why
        others = planning.related_moves(move)
        planning.release_places(others)
        for state, tie, _ in planning.successors.astray(move.to_evict, planning.destinations):
            message = f"pod {state.pod.key}'s {tie.source} requires {tie}, and the scheduler could put it elsewhere"
            return Reason(NO_SAFE_ORDER.code, message, f"pod/{state.pod.key}", fix="give it a nodeSelector for that")
        return _prove(planning, move, others, _starting_hosts(proposal), places)


def loses_its_replacements(planning: PlanningState, proposal: Move) -> Reason | None:
    """Returns why pending pods would take a drift's replacements, when at a limit it could buy no more."""
    if not planning.unplaced_groups:
        return None
    with planning.trial():
        return taken_by_pending_pods(planning, _assume(planning, proposal)[1], trades=True)


def accept(planning: PlanningState, proposal: Move, waves: Sequence[Wave]) -> Move:
    """Returns the move with its waves, and has later moves of the same plan see it as running."""
    move, bought = _assume(planning, proposal)
    planning.add_move(move, {node: launch.pods for node, launch in bought.items()})
    evicted = [tuple(eviction.pod.pod for eviction in wave.evictions) for wave in waves]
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


def _assume(planning: PlanningState, proposal: Move) -> tuple[Move, dict[NodeState, Launch]]:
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
    planning: PlanningState, move: Move, others: Sequence[Move], awaited: Sequence[NodeState], places: Places
) -> list[Wave] | Reason:
    if not move.to_evict:
        return []
    problem, own_id = planning.drain_problem([*others, move], awaited), move.id
    proof, own = CountingProof(problem), problem.count(own_id, move.pods)
    competing = problem.totals - own
    if not move.steered:
        waves = find_waves(proof, own_id, move.to_evict, competing)
    elif problem.are_entangled(own, competing - problem.count(NO_MOVE, planning.pending_pods)):
        return OTHER_MOVES
    else:
        waves = FencedWavePlanner(planning.cluster, move.to_evict, places).route()
    if waves is None:
        return OTHER_MOVES if problem.are_entangled(own, competing) else NO_SAFE_ORDER
    if not leaves_proved(proof, own, others):
        return OTHER_MOVES
    pending = np.flatnonzero(problem.count(NO_MOVE, planning.pending_pods)).tolist()
    if any(not proof.is_safe(k, problem.totals) and proof.is_safe(k, competing) for k in pending):
        return OTHER_MOVES
    return waves


def leaves_proved(proof: CountingProof, own: Floats, others: Sequence[Move]) -> bool:
    """Whether the other consolidations keep their proofs beside these pods."""
    problem = proof.problem
    counted = ((move, problem.count(move.id, move.pods)) for move in others if move.consolidates)
    return all(_still_proved(proof, move, theirs) for move, theirs in counted if problem.are_entangled(own, theirs))


def _still_proved(proof: CountingProof, move: Move, theirs: Floats) -> bool:
    problem, id_ = proof.problem, move.id
    unbound, competing = problem.count(id_, move.awaiting_bind), problem.totals - theirs
    return (
        not move.steered  # it has no room to share
        and proof.all_safe(unbound, competing + unbound)
        and waves_by_counting(proof, id_, move.to_evict, competing + unbound) is not None
    )


def _buffer_room_at_risk(planning: PlanningState, places: Mapping[NodeState, Sequence[PodState]]) -> Reason | None:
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
    return structs.replace(group.cls.needs.required, spreads=()), None


def _lost_in_the_plan(planning: PlanningState, planned: Sequence[tuple[PodState, NodeState]]) -> str:
    """Returns the key of a buffer whose room the provisioner would not find again after the move."""
    with planning.cluster.trial():
        for state, node in planned:
            planning.cluster.put(state, node)
        after = place_buffers(planning.cluster, {*planning.assumed_pods, *(node for _, node in planned)})
    return after.shorter_than(planning.buffer_room)
