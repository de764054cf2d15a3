"""Holds the proofs against brute force on one seed. Each check counts what it saw, and raises Unsound."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from nodesmith.api.core.taints import DISRUPTED_TAINT, FENCE_TAINT, tolerated
from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.cluster.shapes import future_labels
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.moves.move import Move
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.problem import DrainProblem
from nodesmith.planning.proof.search import Eviction, OrderSearch
from nodesmith.planning.proof.waves import find_waves, largest_safe_wave, search_for, waves_by_counting
from nodesmith.scheduling.rules import refusal
from tests.support.drains.brute_force import Drain, has_safe_order, stranding, tainted
from tests.support.drains.layouts import random_drain


class Unsound(AssertionError):
    pass


def check_proofs(seed, counts):
    """Counting, search and fences, with all the sources in one drain."""
    cluster, sources = random_drain(seed)
    evictions = _evictions(sources)
    pods = [eviction.pod for eviction in evictions]
    with tainted(cluster, sources):
        with _lifted(cluster, evictions):
            problem = DrainProblem(cluster, {"move": pods}, lambda move_id, node: True)
            nobody = np.zeros_like(problem.totals)
            counted = waves_by_counting(CountingProof(problem), "move", evictions, nobody)
            part = largest_safe_wave(CountingProof(problem), "move", evictions, nobody, nobody)
            search = search_for(problem, "move", evictions, nobody)
            order = search and search.safe_order()
            steered = search and not counted and not order and search.route()
        counts["layouts"] += 1
        if counted:
            counts["proved by counting"] += 1
            counts["proved by counting, in several waves"] += len(counted) > 1
            _judge(seed, "counting", cluster, Drain(sources, _pods_of(counted)))
        if order:
            counts["proved by search alone"] += not counted
            _judge(seed, "the search", cluster, Drain(sources, [[eviction.pod] for eviction in order]))
        if 0 < len(part.evictions) < len(evictions):
            counts["partial waves"] += 1
            _judge(seed, "the largest safe wave", cluster, Drain(sources, _pods_of([part]), finishes=False))
        if steered:
            counts["fenced"] += 1
            _follow_fences(seed, cluster, evictions)
        if (order and not counted) or len(counted or ()) > 1:
            counts["proved, and unsafe all at once"] += bool(stranding(cluster, Drain(sources, [pods])))
        if not counted and not order:
            safe = has_safe_order(cluster, sources, pods)
            counts["not proved, with a safe order" if safe else "not proved, with no safe order"] += 1
            counts["neither proved nor fenced, with a safe order"] += safe and not steered


def check_side_by_side(seed, counts):
    """Each source is a drain of its own, proved with the other's pods as rivals."""
    cluster, sources = random_drain(seed)
    if len(sources) < 2:
        return
    drains = [Drain([source], []) for source in sources]
    with tainted(cluster, sources):
        with _routes_noted() as routes:
            waves = _prove_together(cluster, drains, find_waves)
        if all(waves) and not routes:
            counts["pairs proved"] += 1
            _judge(seed, "a pair", cluster, *(replace(d, waves=own) for d, own in zip(drains, waves, strict=True)))


def check_plan(seed, counts):
    """The moves that the planner would start, with their replacements."""
    cluster, sources = random_drain(seed)
    with _routes_noted() as routes:
        drains = _already_running(cluster, sources[0]) if len(sources) > 1 and seed % 3 else []
        running = [Move(UNDERUTILIZED, (sources[0],), id="running")] * len(drains)
        drains += [
            _drain_of(move) for move in plan_disruption(cluster, Policy(), ObservedState(running)).moves if move.waves
        ]
    counts["plans"] += 1
    with tainted(cluster, [source for drain in drains for source in drain.sources]):
        if len(drains) > 1:  # a later move may change an earlier one's waves, which are proved again before they go
            for drain, waves in zip(drains[:-1], _prove_together(cluster, drains, waves_by_counting), strict=False):
                drain.waves = waves or drain.waves
        drains = [drain for drain in drains if drain.waves not in routes]
        counts["moves"] += len(drains)
        counts["moves in several waves"] += sum(len(drain.waves) > 1 for drain in drains)
        counts["moves with replacements"] += sum(bool(drain.replacements) for drain in drains)
        counts["moves side by side"] += len(drains) * (len(drains) > 1)
        _judge(seed, "the plan", cluster, *drains)


def _judge(seed, what, cluster, *drains):
    if story := stranding(cluster, *drains):
        raise Unsound(f"seed {seed}, {what}: {'; '.join(story)}")


def _follow_fences(seed, cluster, evictions):
    """Wherever the fences let the pod go, there must be a route from there. It is found afresh for each pod."""
    with _lifted(cluster, evictions):
        route = _search(cluster, evictions).route()
    if not route:
        raise Unsound(f"seed {seed}, the fences: they led to a dead end with {len(evictions)} pods left")
    [(pod, source)], fences = route[0]
    fences = () if tolerated(FENCE_TAINT, pod.cls.needs.tolerations) else fences
    rest = [eviction for eviction in evictions if eviction.pod is not pod]
    with _lifted(cluster, [Eviction(pod, source)]):
        legal = [n for n in cluster.nodes.values() if not n.shape.leaving and not refusal(cluster, pod, n)]
        if not set(legal) - set(fences):
            raise Unsound(f"seed {seed}, the fences: {pod.pod.name} has no unfenced node")
        if rest and tolerated(DISRUPTED_TAINT, pod.cls.needs.tolerations):
            raise Unsound(f"seed {seed}, the fences: {pod.pod.name} may come back, and then lose its place")
        for node in (node for node in legal if rest and node not in fences):
            with cluster.trial():
                cluster.put(pod, node)
                _follow_fences(seed, cluster, rest)


def _prove_together(cluster, drains, prove):
    moves = {str(d): _evictions(drain.sources) for d, drain in enumerate(drains)}
    reserved = {node: str(d) for d, drain in enumerate(drains) for node in drain.replacements}
    with _lifted(cluster, [eviction for evictions in moves.values() for eviction in evictions]):
        for node in reserved:
            cluster.add_node(node)
        pods = {move_id: [eviction.pod for eviction in evictions] for move_id, evictions in moves.items()}
        problem = DrainProblem(cluster, pods, lambda move_id, node: reserved.get(node, move_id) == move_id, reserved)
        rivals = {move_id: problem.totals - problem.count(move_id, pods[move_id]) for move_id in moves}
        return [
            _pods_of(prove(CountingProof(problem), move_id, moves[move_id], rivals[move_id]) or ()) for move_id in moves
        ]


def _already_running(cluster, source):
    """Left to itself the planner joins two sources in one move, so one is given a head start if it has a proof."""
    with tainted(cluster, [source]):
        [waves] = _prove_together(cluster, [Drain([source], [])], find_waves)
    return [Drain([source], waves)] if waves else []


def _drain_of(move):
    states = {state.pod.key: state for node in move.sources for state in node.workloads}
    names = (f"for-{move.sources[0].name}-{n}" for n in range(len(move.launches)))
    replacements = [
        NodeState(name, replace(launch.shape, labels=future_labels(name, launch.shape.labels)))
        for name, launch in zip(names, move.launches, strict=True)
    ]
    return Drain(list(move.sources), [[states[pod.key] for pod in wave] for wave in move.waves], replacements)


@contextmanager
def _routes_noted():
    """Yields a list that gathers the waves of every route. Those are likely, and not claimed as proved."""
    routes, route = [], OrderSearch.route

    def noting(search):
        if waves := route(search):
            routes.append(_pods_of(waves))
        return waves

    with mock.patch.object(OrderSearch, "route", noting):
        yield routes


@contextmanager
def _lifted(cluster, evictions):
    with cluster.trial():
        for pod, source in evictions:
            cluster.lift(pod, source)
        yield


def _search(cluster, evictions):
    nodes = [node for node in cluster.nodes.values() if not node.shape.leaving]
    return OrderSearch(cluster, evictions, nodes, set(nodes))


def _evictions(sources):
    return [Eviction(pod, source) for source in sources for pod in source.workloads]


def _pods_of(waves):
    return [[eviction.pod for eviction in wave.evictions] for wave in waves]
