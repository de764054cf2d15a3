"""Puts a drain's pods into waves that can be evicted one after another without stranding any."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.state import NodeState
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.problem import DrainProblem, minds
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER, Eviction, OrderSearch, eviction_order
from nodesmith.planning.rules.drain import tier

MOST_WAVES = 8


@dataclass(frozen=True)
class Wave:
    evictions: tuple[Eviction, ...]
    fences: tuple[NodeState, ...] = ()
    """With any, here or in a later wave, the drain is likely rather than proved."""


def find_waves(
    counting: CountingProof, move_id: str, evictions: Sequence[Eviction], rivals: Floats
) -> list[Wave] | None:
    """By counting, else by search, else with fences. `rivals` counts the other pods that may land at any time."""
    if (waves := waves_by_counting(counting, move_id, evictions, rivals)) is not None:
        return waves
    if (
        len(evictions) > MOST_PODS_TO_STEER
        or (game := search_for(counting.problem, move_id, evictions, rivals)) is None
    ):
        return None
    if (order := game.safe_order()) is not None:
        return [Wave((eviction,)) for eviction in order]
    route = game.route()
    return None if route is None else [Wave((leg.eviction,), leg.fences) for leg in route]


def search_for(
    problem: DrainProblem, move_id: str, evictions: Sequence[Eviction], rivals: Floats
) -> OrderSearch | None:
    """None unless everything else that bears on these pods is at rest, as the search assumes."""
    own = problem.count(move_id, (eviction.pod for eviction in evictions))
    nodes = [problem.nodes[n] for n in np.flatnonzero(problem.within_reach_of(own))]
    stopping = {state.cls for state in problem.cluster.pods.terminating.values() if state.cls.nodes}
    if (
        any(state.pod.deleting for node in nodes for state in node.pods.values())
        or any(
            minds(eviction.pod.cls, cls) or minds(cls, eviction.pod.cls) for eviction in evictions for cls in stopping
        )
        or problem.are_entangled(own, rivals)
    ):
        return None
    return OrderSearch(
        problem.cluster, evictions, nodes, {node for node in nodes if problem.may_count_on(move_id, node)}
    )


def waves_by_counting(
    counting: CountingProof, move_id: str, evictions: Sequence[Eviction], rivals: Floats
) -> list[Wave] | None:
    """Works backwards: whatever is safe against all that remain can go last, and then threatens none of them."""
    problem = counting.problem
    class_of = [problem.index(move_id, eviction.pod) for eviction in evictions]
    left = problem.count(move_id, (eviction.pod for eviction in evictions))
    must_be_last = {k for k, eviction in zip(class_of, evictions, strict=True) if any(tier(eviction.pod.pod))}
    waves: list[Wave] = []
    while left.any():
        candidates = must_be_last or np.flatnonzero(left).tolist()
        safe = {k for k in candidates if counting.is_safe(k, left + rivals)}
        # Critical pods leave last, and a pod that comes straight back lands last whichever wave it left in.
        if not safe or must_be_last - safe or len(waves) == MOST_WAVES:
            return None
        waves.append(Wave(tuple(eviction for k, eviction in zip(class_of, evictions, strict=True) if k in safe)))
        left[list(safe)] = 0
        must_be_last.clear()
    return waves[::-1]


def largest_safe_wave(
    counting: CountingProof, move_id: str, evictions: Sequence[Eviction], crowd: Floats, protected: Floats
) -> Wave:
    """As many of the largest pods as can go now, whatever becomes of the rest. It may be none.

    `crowd` counts the pods that are already looking for a place, of which the `protected` must stay safe too.
    """
    ordered = sorted(evictions, key=eviction_order)
    turn = tier(ordered[0].pod.pod) if ordered else None
    ordered = [eviction for eviction in ordered if tier(eviction.pod.pod) == turn]

    def unsafe(count: int) -> bool:
        wave = counting.problem.count(move_id, (eviction.pod for eviction in ordered[:count]))
        return not counting.all_safe(wave + protected, wave + crowd)

    low, high, trial = 0, len(ordered), len(ordered)
    while low < high:
        low, high = (low, trial - 1) if unsafe(trial) else (trial, high)
        trial = (low + high + 1) // 2
    return Wave(tuple(ordered[:low]))
