"""The next step of a running move, proved again from where its pods really went."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress, filterfalse, islice

import numpy as np

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.admit import leaves_proved
from nodesmith.planning.disruption.fencing import MOST_FENCED, affordable_fences
from nodesmith.planning.disruption.placement import LaunchOptionsCache, PlacementSimulation
from nodesmith.planning.disruption.pool_limits import limit_passed
from nodesmith.planning.disruption.rivals import traded_for
from nodesmith.planning.launch.launches import FallbackLimits, Launch
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.successors import Sizes
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.pending import pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.placement.planned_for import place_as_recorded
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import launchable_pools
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.problem import DrainProblem
from nodesmith.planning.proof.search import Eviction, OrderSearch, Wave, eviction_order
from nodesmith.planning.proof.steering import FencedWavePlanner
from nodesmith.planning.proof.waves import find_waves, largest_safe_wave
from nodesmith.planning.state import NO_MOVE, PlanningState, planning_state

MOST_LEFT_OVER = 0.1
"""The share of a steered move's pods that may lose their place to newcomers. Up to that, going on saves the most."""


@dataclass(frozen=True)
class Evict:
    pods: tuple[Pod, ...]
    """None under force, and once all that are left came back, or have been made up for by other replicas."""
    fences: tuple[str, ...] = ()
    """Nodes to fence until its successors are bound."""


@dataclass(frozen=True)
class AddRoom:
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Wait:
    why: str


@dataclass(frozen=True)
class GiveUp:
    why: str
    node: str = ""
    """The source that is to blame, if it is only one."""


Step = Evict | AddRoom | Wait | GiveUp
NOT_YET = Wait("its next pods may not be evicted yet")


@dataclass(frozen=True)
class DrainProgress:
    move_id: str
    evictable: Set[str]
    """UIDs of the pods that nothing protects just now."""
    returned: Set[str]
    """UIDs of successors that came back to a source. They need a place, but are not evicted again."""
    committed: bool
    """Whether anything has been launched or evicted."""
    sizes: Sizes = field(default_factory=dict)


def next_drain_step(
    cluster: Cluster, policy: Policy, moves: Sequence[Move], progress: DrainProgress, paused: Mapping[str, Reason]
) -> Step:
    """Call it when the move is owed no successor. The model is left as it was."""
    with planning_state(cluster, moves, progress.sizes) as planning:
        party = next(party for party in planning.moves if party.id == progress.move_id)
        _take_taints_as_they_are(cluster)
        with cluster.trial():
            planning.count_stopping_pods()
            step = _Drain(planning, party, progress).next_wave()
        if isinstance(step, Evict) or party.consolidates:
            return step
        step = _more_room(planning, party, policy, paused) or step
        if isinstance(step, GiveUp) and (replicas := traded_for(planning, party, chain(*party.waves))):
            # Their successors would be pending in place of these, so no eviction could be proved.
            unready = next((pod for pod in replicas if not pod.ready), None)
            return Wait(f"pod {unready.key} is not Ready on its replacement") if unready else Evict(())
        return step


def room_for_successors(
    cluster: Cluster, policy: Policy, moves: Sequence[Move], progress: DrainProgress, paused: Mapping[str, Reason]
) -> Step | None:
    """What a drift does about a stranded successor. The model is left as it was."""
    with planning_state(cluster, moves, progress.sizes) as planning:
        return _more_room(planning, next(p for p in planning.moves if p.id == progress.move_id), policy, paused)


def stranded_successor(cluster: Cluster, moves: Sequence[Move], move_id: str) -> Pod | None:
    """A successor that the scheduler has refused, and that would fit nowhere even once terminating pods have left."""
    move = next(move for move in moves if move.id == move_id)
    with cluster.trial():
        for state in cluster.pods.terminating.values():
            if node := cluster.nodes.get(state.pod.spec.node_name):
                cluster.lift(state, node)
        nodes = [node for node in cluster.nodes.values() if not node.shape.leaving]
        refused = (s for s in cluster.unbound if s.pod.metadata.uid in move.successors and s.pod.unschedulable)
        groups = pending_groups(state for state in refused if not state.volumes.selected_node)
        Placer(cluster).place_on(groups, nodes, required_rules)
        return next((group.pods[0].pod for group in waiting(groups)), None)


def _take_taints_as_they_are(cluster: Cluster) -> None:
    """An eviction cannot wait for a taint that is only expected to go."""
    for state in list(cluster.nodes.values()):
        if state.shape.starting and not state.shape.leaving and state.node and state.node.initialized:
            cluster.reshape(state, replace(state.shape, taints=state.node.spec.taints, starting=False))


class _Drain:
    def __init__(self, planning: PlanningState, party: Move, progress: DrainProgress) -> None:
        self._planning, self._party, self._progress, self._id = planning, party, progress, party.id

    def next_wave(self) -> Step:
        party, returned = self._party, self._progress.returned
        if party.forced:
            return replace(self._evict(self._planning.drain_problem([party]), Wave(tuple(party.to_evict)), ()), pods=())
        if why := next(
            filter(
                None, map(self._planning.missing_successors.hold, dict.fromkeys(trip.source for trip in party.to_evict))
            ),
            None,
        ):
            return Wait(why.message)
        trips = [trip for trip in party.to_evict if trip.pod.pod.metadata.uid not in returned]
        if trips and not party.consolidates:
            return self._safe_part(Wave(tuple(trips)))
        if party.steered and (step := self._steered_wave()):
            return step
        # Drift buys what it turns out to need, so to another drift only its evicted pods are in the way.
        others = self._others if party.consolidates else self._in_flight
        # Once it evicts, the fences around its replacements fall, and any move's pods may land there.
        board = self._planning.drain_problem([*others, replace(party, evicting=True, awaiting_bind=())])
        counting, own = CountingProof(board), board.count(self._id, party.pods)
        waves = find_waves(counting, self._id, party.to_evict, board.totals - own)
        ahead = [other for other in others if other.evicting and other.pods and not party.evicting]
        if ahead and (waves is None or not leaves_proved(counting, own, ahead)):
            return Wait("other moves are using the same room")
        if not trips:
            return Evict(()) if waves is not None else Wait("a pod that came back has no other place")
        if waves is None and self._progress.committed:
            waves = self._waves_ahead_of_others()
        if waves is not None:
            return self._safe_part(next(wave for wave in waves if not set(trips).isdisjoint(wave.evictions)))
        if not self._progress.committed:
            return GiveUp("pods have come and gone since it was planned, and its proof no longer holds")
        with self._planning.cluster.trial():
            fits = _fits(self._planning, party)
        # Having paid for part of the move, it goes on for as long as each wave is safe.
        return self._safe_part(Wave(tuple(trips))) if fits else GiveUp("its remaining pods no longer fit elsewhere")

    def _waves_ahead_of_others(self) -> list[Wave] | None:
        """Moves that have yet to evict will wait for this one, so it can have its replacements to itself."""
        party, cluster = self._party, self._planning.cluster
        behind = [other for other in self._others if other.consolidates and not other.evicting]
        if not behind:
            return None
        with cluster.trial():
            for trip in (trip for other in behind for trip in other.to_evict):
                cluster.put(trip.pod, trip.source)
            others = [replace(other, to_evict=()) if other in behind else other for other in self._others]
            board = self._planning.drain_problem([*others, replace(party, evicting=True, awaiting_bind=())])
            return find_waves(
                CountingProof(board), self._id, party.to_evict, board.totals - board.count(self._id, party.pods)
            )

    def _steered_wave(self) -> Step | None:
        """None once its replacements hold no more places, or if far too few are left."""
        planning, party, cluster = self._planning, self._party, self._planning.cluster
        own = [node for node, id_ in planning.replacements.items() if id_ == self._id and not node.shape.leaving]
        # If pods have found holes elsewhere, the nodes that they were meant for stay short.
        own.sort(key=lambda node: -node.free(CPU))
        placer, groups = Placer(cluster), pending_groups(party.pods)
        with cluster.trial():
            place_as_recorded(placer, groups, own)
            placer.place_on(groups, own, required_rules)
        left_over = sum(len(group.pods) for group in groups)
        if not placer.assumed_pods or left_over > MOST_LEFT_OVER * (
            len(party.pods) + sum(len(n.workloads) for n in own)
        ):
            return None
        if wave := FencedWavePlanner(cluster, party.to_evict, placer.assumed_pods).next_wave(self._progress.evictable):
            holes = self._with_holes([n for n in planning.destinations() if n.claim and n not in placer.assumed_pods])
            few = len(holes) + len(wave.fences) <= MOST_FENCED
            return self._safe_part(wave, holes if few else ())
        held = any(trip.pod.pod.metadata.uid not in self._progress.evictable for trip in party.to_evict)
        return NOT_YET if held else None

    def _with_holes(self, nodes: Sequence[NodeState]) -> list[NodeState]:
        """A pod that landed on one would strand no other, but it would leave its own node short."""
        free_capacity, classes = FreeCapacityIndex(nodes), dict.fromkeys(trip.pod.cls for trip in self._party.to_evict)
        tempting = (islice(free_capacity.suiting(cls, cls.needs.required), MOST_FENCED + 1) for cls in classes)
        return list(dict.fromkeys(chain.from_iterable(tempting)))

    @cached_property
    def _others(self) -> list[Move]:
        return self._planning.related_moves(self._party)

    @property
    def _in_flight(self) -> list[Move]:
        return [replace(other, to_evict=()) for other in self._others]

    def _safe_part(self, wave: Wave, holes: Sequence[NodeState] = ()) -> Step:
        """Fences and reservations only sway the scheduler. What is evicted must be safe even if it ignores them."""
        planning, party, cluster = self._planning, self._party, self._planning.cluster
        ready = [trip for trip in wave.evictions if trip.pod.pod.metadata.uid in self._progress.evictable]
        if not ready:
            return NOT_YET
        going = set(ready)
        with cluster.trial():
            for trip in (trip for other in planning.moves for trip in other.to_evict if trip not in going):
                cluster.put(trip.pod, trip.source)
            board = planning.drain_problem(
                [*self._in_flight, replace(party, to_evict=ready, awaiting_bind=())], fenced=False
            )
            counting, own = CountingProof(board), board.count(self._id, (trip.pod for trip in ready))
            crowd = board.totals - own
            safe = largest_safe_wave(counting, self._id, ready, crowd, _protected(counting, crowd)).evictions
            crowded = board.are_entangled(own, crowd * board.capacity.any(axis=1))
            if safe := safe or (() if crowded else self._one_sure_pod(ready, board)):
                return self._evict(board, Wave(safe, wave.fences), holes)
        why = "no pod can be evicted without a risk of stranding one"
        may_change = (
            crowded or cluster.pods.terminating or len(ready) < len(wave.evictions) or any(p.pods for p in self._others)
        )
        return Wait(why) if may_change or not party.consolidates else GiveUp(why)

    def _one_sure_pod(self, trips: Sequence[Eviction], board: DrainProblem) -> tuple[Eviction, ...]:
        """With nothing else in the way, the rules themselves can vouch for one pod where counting is too cautious."""
        cluster = self._planning.cluster
        nodes = [node for node in board.nodes if board.may_count_on(self._id, node)]
        for trip in sorted({(t.pod.cls, t.source): t for t in trips}.values(), key=eviction_order):
            with cluster.trial():
                for other in trips:
                    if other != trip:
                        cluster.put(other.pod, other.source)
                # A drift has to end, and no room that it could buy would keep the pod from preempting.
                if OrderSearch(
                    cluster, [trip], nodes, set(nodes), lets_preempt=not self._party.consolidates
                ).safe_order():
                    return (trip,)
        return ()

    def _evict(self, board: DrainProblem, wave: Wave, holes: Sequence[NodeState]) -> Evict:
        """The proof's fences stand in any case. Those that only spare pods a second move give way to other pods."""
        planning, move = self._planning, self._party
        reach = board.within_reach_of(board.count(self._id, (trip.pod for trip in wave.evictions)))
        with_room = list(compress(board.nodes, reach.tolist()))
        unwanted = [node for node in with_room if not planning.may_use(move, node)]
        reserved = [node for node in planning.replacements if not planning.may_use(move, node)]
        astray = (node for *_, node in planning.successors.astray(wave.evictions, planning.destinations))
        needed = _names((*wave.fences, *astray, *filterfalse(planning.is_about_to_drift, unwanted), *reserved))
        closed = {*needed, *(name for other in planning.moves if other is not self._party for name in other.fences)}
        wished = dict.fromkeys((*filter(planning.is_about_to_drift, unwanted), *holes))
        joined = [node for node in with_room if not node.shape.starting]
        afforded = _names(affordable_fences(wished, joined, closed, len(wave.evictions)))
        return Evict(tuple(trip.pod.pod for trip in wave.evictions), tuple(dict.fromkeys((*needed, *afforded))))


def _names(nodes: Iterable[NodeState]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.name for node in nodes if node.node))


def _protected(counting: CountingProof, crowd: Floats) -> Floats:
    """Other moves' successors must stay safe, and so must any other waiting pod that is safe now."""
    board, protected = counting.problem, crowd.copy()
    for k in np.flatnonzero(crowd).tolist():
        if not board.capacity[k].any() or (board.classes[k].move_id == NO_MOVE and not counting.is_safe(k, crowd)):
            protected[k] = 0
    return protected


def _fits(planning: PlanningState, party: Move) -> bool:
    nodes = [node for node in planning.destinations() if planning.may_use(party, node)]
    if OrderSearch(planning.cluster, party.to_evict, nodes, set(nodes)).placements():
        return True
    groups = pending_groups(party.pods)
    Placer(planning.cluster).place_on(groups, nodes, required_rules)
    return not waiting(groups)


def _more_room(planning: PlanningState, party: Move, policy: Policy, paused: Mapping[str, Reason]) -> Step | None:
    """A drift that is waiting for want of room buys more."""
    cluster = planning.cluster
    planning.hold_places(but_not_for=party)
    shop = LaunchOptionsCache(cluster, launchable_pools(cluster, paused), policy, (), pods=party.pods)
    nodes = [node for node in planning.destinations() if planning.may_use(party, node)]
    with cluster.trial():
        fitting = PlacementSimulation(shop, party.to_evict, nodes, also=party.awaiting_bind)
        fitting.place()
        paper = fitting.buy(FallbackLimits())
    for node, why in paper.unplaced.items():
        return GiveUp(why.message, node)
    if passed := limit_passed(planning, paper.launches, party.id):
        return Wait(passed.message)
    return AddRoom(tuple(paper.launches)) if paper.launches else None
