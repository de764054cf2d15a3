"""The next step of a running move, proved again from where its pods really went."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, filterfalse, islice, starmap

import numpy as np

from nodesmith.api.core.pods import Pod, deployment_of
from nodesmith.api.core.quantity import CPU
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.disruption.admit import leaves_proved
from nodesmith.planning.disruption.fencing import MOST_FENCED, affordable_fences
from nodesmith.planning.disruption.placement import LaunchOptionsCache, PlacementSimulation
from nodesmith.planning.disruption.pool_limits import limit_passed, traded_for
from nodesmith.planning.launch.launches import ANY_PRICE, FallbackLimits, Launch
from nodesmith.planning.moves.going_on import makes_up_for, saving_by_finishing
from nodesmith.planning.moves.move import Move, PodPlacement
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.pending import pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.placement.planned_for import place_as_recorded
from nodesmith.planning.policy import Policy
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.problem import DrainProblem
from nodesmith.planning.proof.search import Eviction, OrderSearch, Wave, eviction_order
from nodesmith.planning.proof.steering import FencedWavePlanner
from nodesmith.planning.proof.waves import find_waves, largest_safe_wave
from nodesmith.planning.rules.rollouts import rollout_under_way
from nodesmith.planning.state import NO_MOVE, PlanningState, planning_state

MOST_LEFT_OVER = 0.1
"""The share of a steered move's pods that may be without a place while it steers the rest."""


@dataclass(frozen=True)
class Evict:
    """The step of evicting a wave."""

    pods: tuple[Pod, ...]
    """Empty under force, and once all that are left came back, or have been made up for by other replicas."""
    fences: tuple[str, ...] = ()
    """Nodes to fence until its successors are bound."""


@dataclass(frozen=True)
class AddRoom:
    """The step of launching more nodes: whatever a drift needs, or what newcomers took from a consolidation."""

    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Wait:
    """The step of waiting, while no eviction is safe or allowed."""

    why: str


@dataclass(frozen=True)
class GiveUp:
    """The step of rolling back, since the remaining pods have no place."""

    why: str
    node: str = ""
    """The source that is to blame, if it is only one."""


Step = Evict | AddRoom | Wait | GiveUp
NOT_YET = Wait("its next pods may not be evicted yet")


@dataclass(frozen=True)
class DrainProgress:
    """What only a move's runner knows of its drain."""

    move_id: str
    evictable: Set[str]
    """UIDs of the pods that nothing protects just now."""
    returned: Set[str]
    """UIDs of successors that came back to a source. They need a place, but are not evicted again."""
    patient: bool
    """Whether its deadline leaves time to wait for what will pass by itself, such as a rollout."""
    detaching: Set[str] = frozenset()
    """UIDs of the pods that would run on until their successors are Ready."""


def next_drain_step(cluster: Cluster, policy: Policy, observed: ObservedState, progress: DrainProgress) -> Step:
    """Returns the next step of a move that awaits no successor. The model is left as it was."""
    with planning_state(cluster, policy, observed) as planning:
        move = next(move for move in planning.moves if move.id == progress.move_id)
        _take_taints_as_they_are(cluster)
        rolling = _in_later_rollouts(cluster, move, move.pods) if move.consolidates and progress.patient else {}
        with cluster.trial():
            planning.count_stopping_pods()
            step = _Drain(planning, move, replace(progress, evictable=progress.evictable - rolling.keys())).next_wave()
        if step is NOT_YET and rolling:
            return next(iter(rolling.values()))
        if move.consolidates:
            return _short_of_room(planning, move, step, progress.patient) if isinstance(step, GiveUp) else step
        if isinstance(step, Evict):
            return step
        step = _more_room(planning, move) or step
        if isinstance(step, GiveUp) and (replicas := traded_for(planning, move, chain(*move.waves))):
            # Their successors would be pending in place of these, so no eviction could be proved.
            unready = next((pod for pod in replicas if not pod.ready), None)
            return Wait(f"pod {unready.key} is not Ready on its replacement") if unready else Evict(())
        return step


def room_for_successors(
    cluster: Cluster, policy: Policy, observed: ObservedState, progress: DrainProgress
) -> Step | None:
    """What a move does about a stranded successor, if anything but roll back. The model is left as it was."""
    with planning_state(cluster, policy, observed) as planning:
        move = next(move for move in planning.moves if move.id == progress.move_id)
        step = _extension(planning, move) if move.consolidates else _more_room(planning, move)
        return step if isinstance(step, AddRoom) or not move.consolidates else None


def _in_later_rollouts(cluster: Cluster, move: Move, pods: Iterable[PodState]) -> dict[str, Wait]:
    """Returns by UID the pods of Deployments whose rollouts began after the move."""
    index, found = cluster.pods.replica_sets, {}
    for pod in (state.pod for state in pods) if index.mixed else ():
        rollout = rollout_under_way(index, deployment := deployment_of(pod), cluster.now)
        if rollout and move.began and rollout.began >= move.began:
            found[pod.metadata.uid] = Wait(f"{deployment.replace('/', ' ', 1)} is rolling out")
    return found


def _short_of_room(planning: PlanningState, move: Move, refusal: GiveUp, patient: bool) -> Step:
    """Returns what a consolidation does in place of giving up: wait for room that is coming, or extend its plan."""
    cluster = planning.cluster
    newcomers = [*_newcomers(cluster, move), *planning.pending_pods]
    if patient and (surges := _in_later_rollouts(cluster, move, newcomers)):
        return next(iter(surges.values()))
    step = _extension(planning, move) if move.committed else None
    if isinstance(step, AddRoom | Wait):
        return step
    passing = cluster.pods.terminating or any(node.shape.starting for node in planning.destinations())
    if patient and newcomers and passing:
        return Wait("newcomers have taken its pods' room, and other room may be about to come")
    return GiveUp(f"{refusal.why}, and {step.why}") if isinstance(step, GiveUp) else refusal


def _newcomers(cluster: Cluster, move: Move) -> list[PodState]:
    """Returns those that are bound, and are still there."""
    pods = cluster.pods.all.values() if move.newcomers else ()
    return [state for state in pods if state.pod.metadata.uid in move.newcomers and state.pod.spec.node_name]


def _extension(planning: PlanningState, move: Move) -> Step | None:
    """Returns what a consolidation may buy for the pods that have lost their room, or why it may not."""
    cluster, pending = planning.cluster, set(planning.pending_pods)
    if not ((newcomers := _newcomers(cluster, move)) or pending):
        return None
    saving = saving_by_finishing(cluster, move)
    if not isinstance(step := _more_room(planning, move, FallbackLimits(saving)), AddRoom):
        return step
    newcomers += filter(pending.__contains__, chain(*planning.assumed_pods.values()))
    placement = PodPlacement(list(step.launches))
    if not makes_up_for(step.launches, newcomers, move.extended):
        return GiveUp("it would have to buy more than newcomers have taken")
    if placement.cost >= saving:
        return GiveUp(f"more room would cost ${placement.cost:.4g} an hour, where finishing saves ${saving:.4g}")
    weights = [cluster.pools[node.pool_name].spec.weight for node in move.sources if node.pool_name in cluster.pools]
    if any(launch.pool.spec.weight < min(weights, default=0) for launch in step.launches):
        return GiveUp("more room is only to be had in a nodepool of less weight")
    return step


def stranded_successor(cluster: Cluster, _: Policy, observed: ObservedState, move_id: str) -> Pod | None:
    """A successor that the scheduler has refused, and that would fit nowhere even once terminating pods have left."""
    move = next(move for move in observed.moves if move.id == move_id)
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
    """Gives initialized nodes their real taints, since an eviction cannot wait for one that is expected to go."""
    for state in list(cluster.nodes.values()):
        if state.shape.starting and not state.shape.leaving and state.node and state.node.initialized:
            cluster.reshape(state, replace(state.shape, taints=state.node.spec.taints, starting=False))


class _Drain:
    """Finds the next wave of one move."""

    def __init__(self, planning: PlanningState, move: Move, progress: DrainProgress) -> None:
        self._planning, self._move, self._progress, self._id = planning, move, progress, move.id

    def next_wave(self) -> Step:
        move, returned = self._move, self._progress.returned
        if move.forced:
            return Evict((), self._evict(self._planning.drain_problem([move]), Wave(tuple(move.to_evict)), ()).fences)
        sources = dict.fromkeys(eviction.source for eviction in move.to_evict)
        if why := next(filter(None, map(self._planning.missing_successors.blocker, sources)), None):
            return Wait(why.message)
        evictions = [eviction for eviction in move.to_evict if eviction.pod.pod.metadata.uid not in returned]
        if evictions and not move.consolidates:
            return self._safe_part(Wave(tuple(evictions)))
        if move.steered and (step := self._steered_wave()):
            return step
        # Drift buys what it turns out to need, so to another drift only its evicted pods are in the way.
        others = self._others if move.consolidates else self._in_flight
        # Once it evicts, the fences around its replacements fall, and any move's pods may land there.
        problem = self._planning.drain_problem([*others, replace(move, evicting=True, awaiting_bind=())])
        proof, own = CountingProof(problem), problem.count(self._id, move.pods)
        waves = find_waves(proof, self._id, move.to_evict, problem.totals - own)
        ahead = [other for other in others if other.evicting and other.pods and not move.evicting]
        if ahead and (waves is None or not leaves_proved(proof, own, ahead)):
            return Wait("other moves are using the same room")
        if not evictions:
            return Evict(()) if waves is not None else Wait("a pod that came back has no other place")
        if waves is None and move.committed:
            waves = self._waves_ahead_of_others()
        if waves is not None:
            return self._safe_part(next(wave for wave in waves if not set(evictions).isdisjoint(wave.evictions)))
        if not move.committed:
            return GiveUp("pods have come and gone since it was planned, and its proof no longer holds")
        if not _fits(self._planning, move):
            return GiveUp("its remaining pods no longer fit elsewhere")
        # Having paid for part of the move, it goes on for as long as each wave is safe.
        return self._safe_part(Wave(tuple(evictions)))

    def _waves_ahead_of_others(self) -> list[Wave] | None:
        """Proves the waves without the moves that have yet to evict, since those will wait for this one."""
        move, cluster = self._move, self._planning.cluster
        behind = [other for other in self._others if other.consolidates and not other.evicting]
        if not behind:
            return None
        with cluster.trial():
            for eviction in (eviction for other in behind for eviction in other.to_evict):
                cluster.put(eviction.pod, eviction.source)
            others = [replace(other, to_evict=()) if other in behind else other for other in self._others]
            problem = self._planning.drain_problem([*others, replace(move, evicting=True, awaiting_bind=())])
            rivals = problem.totals - problem.count(self._id, move.pods)
            return find_waves(CountingProof(problem), self._id, move.to_evict, rivals)

    def _steered_wave(self) -> Step | None:
        """Returns a repacking's next step, or None if its replacements have far too few places left."""
        planning, move, cluster = self._planning, self._move, self._planning.cluster
        own = _replacements(planning, move)
        # If pods have found room elsewhere, the nodes that they were meant for stay short.
        own.sort(key=lambda node: -node.free(CPU))
        placer, groups = Placer(cluster), pending_groups(move.pods)
        with cluster.trial():
            place_as_recorded(placer, groups, own)
            placer.place_on(groups, own, required_rules)
            Placer(cluster).place_on(groups, _usable(planning, move) if waiting(groups) else (), required_rules)
        moved = len(move.pods) + sum(len(node.workloads) for node in own)
        if not placer.assumed_pods or sum(len(group.pods) for group in groups) > MOST_LEFT_OVER * moved:
            return None
        if wave := FencedWavePlanner(cluster, move.to_evict, placer.assumed_pods).next_wave(self._progress.evictable):
            tempting = self._with_room([n for n in planning.destinations() if n.claim and n not in placer.assumed_pods])
            few = len(tempting) + len(wave.fences) <= MOST_FENCED
            return self._safe_part(wave, tempting if few else ())
        blocked = any(eviction.pod.pod.metadata.uid not in self._progress.evictable for eviction in move.to_evict)
        return NOT_YET if blocked else None

    def _with_room(self, nodes: Sequence[NodeState]) -> list[NodeState]:
        """Returns the nodes that have room for a pod, and would so draw it from its replacement."""
        free_capacity = FreeCapacityIndex(nodes)
        classes = dict.fromkeys(eviction.pod.cls for eviction in self._move.to_evict)
        tempting = (islice(free_capacity.suiting(cls, cls.needs.required), MOST_FENCED + 1) for cls in classes)
        return list(dict.fromkeys(chain.from_iterable(tempting)))

    @cached_property
    def _others(self) -> list[Move]:
        return self._planning.related_moves(self._move)

    @property
    def _in_flight(self) -> list[Move]:
        return [replace(other, to_evict=()) for other in self._others]

    def _safe_part(self, wave: Wave, tempting: Sequence[NodeState] = ()) -> Step:
        """Evicts the part of the wave that is safe even if the scheduler ignores every fence."""
        planning, move, cluster = self._planning, self._move, self._planning.cluster
        ready = [eviction for eviction in wave.evictions if eviction.pod.pod.metadata.uid in self._progress.evictable]
        if not ready:
            return NOT_YET
        going = set(ready := _beside_old_pods(ready, self._progress.detaching))
        with cluster.trial():
            for eviction in filterfalse(going.__contains__, chain(*(other.to_evict for other in planning.moves))):
                cluster.put(eviction.pod, eviction.source)
            moves = [*self._in_flight, replace(move, to_evict=ready, awaiting_bind=())]
            problem = planning.drain_problem(moves, fenced=False)
            proof, own = CountingProof(problem), problem.count(self._id, (eviction.pod for eviction in ready))
            arrivals = problem.totals - own
            safe = largest_safe_wave(proof, self._id, ready, arrivals, _protected(proof, arrivals)).evictions
            crowded = problem.are_entangled(own, arrivals * problem.capacity.any(axis=1))
            if safe := safe or (() if crowded else self._one_sure_pod(ready, problem)):
                return self._evict(problem, Wave(safe, wave.fences), tempting)
        why = "no pod can be evicted without a risk of stranding one"
        busy = crowded or cluster.pods.terminating or any(other.pods for other in self._others)
        may_change = busy or len(ready) < len(wave.evictions)
        return Wait(why) if may_change or not move.consolidates else GiveUp(why)

    def _one_sure_pod(self, evictions: Sequence[Eviction], problem: DrainProblem) -> tuple[Eviction, ...]:
        """Returns one pod that the scheduling rules themselves prove safe, where counting is too cautious."""
        cluster = self._planning.cluster
        nodes = [node for node in problem.nodes if problem.may_count_on(self._id, node)]
        # A drift has to end, and no room that it could buy would keep the pod from preempting.
        drifts = not self._move.consolidates
        for eviction in sorted({(t.pod.cls, t.source): t for t in evictions}.values(), key=eviction_order):
            with cluster.trial():
                for other in evictions:
                    if other != eviction:
                        cluster.put(other.pod, other.source)
                if OrderSearch(cluster, [eviction], nodes, set(nodes), lets_preempt=drifts).safe_order():
                    return (eviction,)
        return ()

    def _evict(self, problem: DrainProblem, wave: Wave, tempting: Sequence[NodeState]) -> Evict:
        """Adds the fences: all that the proof needs, and as many as is harmless of those that spare a second move."""
        planning, move = self._planning, self._move
        reach = problem.within_reach_of(problem.count(self._id, (eviction.pod for eviction in wave.evictions)))
        with_room = list(compress(problem.nodes, reach.tolist()))
        unwanted = [node for node in with_room if not planning.may_use(move, node)]
        reserved = [node for node in planning.replacements if not planning.may_use(move, node)]
        astray = (node for *_, node in planning.successors.astray(wave.evictions, planning.destinations))
        needed = _names((*wave.fences, *astray, *filterfalse(planning.is_about_to_drift, unwanted), *reserved))
        closed = {*needed, *(name for other in planning.moves if other is not self._move for name in other.fences)}
        wished = dict.fromkeys((*filter(planning.is_about_to_drift, unwanted), *tempting))
        joined = [node for node in with_room if not node.shape.starting]
        afforded = _names(affordable_fences(wished, joined, closed, len(wave.evictions)))
        return Evict(tuple(eviction.pod.pod for eviction in wave.evictions), tuple(dict.fromkeys((*needed, *afforded))))


def _beside_old_pods(evictions: list[Eviction], detaching: Set[str]) -> list[Eviction]:
    """Returns those that can go together, given that a detached pod still counts in the others' rules."""
    together: list[Eviction] = []
    staying: dict[PodClass, None] = {}
    arriving: dict[PodClass, None] = {}
    for eviction in evictions if detaching else ():
        cls, stays = eviction.pod.cls, eviction.pod.pod.metadata.uid in detaching
        pairs = chain(((old, cls) for old in staying), ((cls, new) for new in arriving if stays))
        if not any(starmap(_bears_on, pairs)):
            staying |= {cls: None} if stays else {}
            arriving[cls] = None
            together.append(eviction)
    return together or evictions


def _bears_on(old: PodClass, new: PodClass) -> bool:
    """Whether a pod of the one class sways where a pod of the other may go, beyond its own node."""
    counted = (query for query in new.needs.required.queries() if query in old.counted_by)
    repelled = (query for query in old.needs.required.anti_affinity if query in new.counted_by)
    return any(not query.per_host for query in chain(counted, repelled))


def _names(nodes: Iterable[NodeState]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.name for node in nodes if node.node))


def _protected(proof: CountingProof, arrivals: Floats) -> Floats:
    """Counts the pods that must stay safe: other moves' successors, and any waiting pod that is safe now."""
    problem, protected = proof.problem, arrivals.copy()
    for k in np.flatnonzero(arrivals).tolist():
        if not problem.capacity[k].any() or (problem.classes[k].move_id == NO_MOVE and not proof.is_safe(k, arrivals)):
            protected[k] = 0
    return protected


def _replacements(planning: PlanningState, move: Move) -> list[NodeState]:
    return [node for node, id_ in planning.replacements.items() if id_ == move.id and not node.shape.leaving]


def _usable(planning: PlanningState, move: Move) -> list[NodeState]:
    return [node for node in planning.destinations() if planning.may_use(move, node)]


def _fits(planning: PlanningState, move: Move) -> bool:
    cluster, nodes = planning.cluster, _usable(planning, move)

    def by_first_fit(as_recorded_on: Sequence[NodeState]) -> bool:
        groups = pending_groups(move.pods)
        with cluster.trial():
            place_as_recorded(placer := Placer(cluster), groups, as_recorded_on)
            placer.place_on(groups, nodes, required_rules)
        return not waiting(groups)

    with cluster.trial():
        if OrderSearch(cluster, move.to_evict, nodes, set(nodes)).placements():
            return True
    return by_first_fit(()) or by_first_fit(_replacements(planning, move))


def _more_room(planning: PlanningState, move: Move, fallbacks: FallbackLimits = ANY_PRICE) -> Step | None:
    """Returns what a move that is short of room must buy, or why it cannot."""
    cluster = planning.cluster
    planning.hold_places(but_not_for=move)
    options = LaunchOptionsCache(cluster, planning.pools, planning.policy, (), pods=move.pods)
    with cluster.trial():
        groups = pending_groups(move.pods)
        if move.consolidates:  # its packing is tight, so what is left of it is kept
            options = options.without_recently_failed
            place_as_recorded(Placer(cluster), groups, _replacements(planning, move))
        left = {state for group in groups for state in group.pods}
        evictions = [eviction for eviction in move.to_evict if eviction.pod in left]
        unbound = [state for state in move.awaiting_bind if state in left]
        simulation = PlacementSimulation(options, evictions, _usable(planning, move), also=unbound)
        simulation.place()
        placement = simulation.buy(fallbacks)
    for node, why in placement.unplaced.items():
        return GiveUp(why.message, node)
    if passed := limit_passed(planning, move, placement.launches):
        return Wait(passed.message)
    return AddRoom(tuple(placement.launches)) if placement.launches else None
