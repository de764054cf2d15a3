"""Puts a drain's pods into waves that can be evicted one after another without stranding any."""

from collections.abc import Sequence

import numpy as np

from nodesmith.cluster.offerings import Floats
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.problem import DrainProblem, count_each_other
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER, Eviction, OrderSearch, Wave, eviction_order
from nodesmith.planning.rules.drain import tier

MOST_WAVES = 8  # each wave waits for the last to be bound, so more would make a drain slow


def find_waves(proof: CountingProof, move_id: str, evictions: Sequence[Eviction], rivals: Floats) -> list[Wave] | None:
    """Finds waves by counting, else by search, else with fences. `rivals` counts other pods, placed at any time."""
    if (waves := waves_by_counting(proof, move_id, evictions, rivals)) is not None:
        return waves
    search = search_for(proof.problem, move_id, evictions, rivals) if len(evictions) <= MOST_PODS_TO_STEER else None
    if search is None:
        return None
    order = search.safe_order()
    return search.route() if order is None else [Wave((eviction,)) for eviction in order]


def search_for(
    problem: DrainProblem, move_id: str, evictions: Sequence[Eviction], rivals: Floats
) -> OrderSearch | None:
    """A search for these evictions, or None unless all else that bears on them is at rest, as a search assumes."""
    own = problem.count(move_id, (eviction.pod for eviction in evictions))
    nodes = [problem.nodes[n] for n in np.flatnonzero(problem.within_reach_of(own))]
    stopping = {state.cls for state in problem.cluster.pods.terminating.values() if state.cls.nodes}
    if (
        any(state.pod.deleting for node in nodes for state in node.pods.values())
        or count_each_other({eviction.pod.cls for eviction in evictions}, stopping)
        or problem.are_entangled(own, rivals)
    ):
        return None
    dependable = {node for node in nodes if problem.may_count_on(move_id, node)}
    return OrderSearch(problem.cluster, evictions, nodes, dependable)


def waves_by_counting(
    proof: CountingProof, move_id: str, evictions: Sequence[Eviction], rivals: Floats
) -> list[Wave] | None:
    """Finds waves backwards: whatever is safe against all that remain can go last, and then threatens none of them."""
    problem = proof.problem
    class_of = [problem.index(move_id, eviction.pod) for eviction in evictions]
    left = problem.count(move_id, (eviction.pod for eviction in evictions))
    must_be_last = {k for k, eviction in zip(class_of, evictions, strict=True) if any(tier(eviction.pod.pod))}
    waves: list[Wave] = []
    while left.any():
        candidates = must_be_last or np.flatnonzero(left).tolist()
        safe = {k for k in candidates if proof.is_safe(k, left + rivals)}
        # Critical pods leave last, and a pod that comes straight back is placed last whichever wave it left in.
        if not safe or must_be_last - safe or len(waves) == MOST_WAVES:
            return None
        waves.append(Wave(tuple(eviction for k, eviction in zip(class_of, evictions, strict=True) if k in safe)))
        left[list(safe)] = 0
        must_be_last.clear()
    return waves[::-1]


def largest_safe_wave(
    proof: CountingProof, move_id: str, evictions: Sequence[Eviction], arrivals: Floats, protected: Floats
) -> Wave:
    """As many of the largest pods as can go now, whatever becomes of the rest. It may be none.

    `arrivals` counts the pods that are already looking for a place, of which the `protected` must stay safe too.
    """
    ordered = sorted(evictions, key=eviction_order)
    turn = tier(ordered[0].pod.pod) if ordered else None
    ordered = [eviction for eviction in ordered if tier(eviction.pod.pod) == turn]

    def unsafe(count: int) -> bool:
        wave = proof.problem.count(move_id, (eviction.pod for eviction in ordered[:count]))
        return not proof.all_safe(wave + protected, wave + arrivals)

    low, high, trial = 0, len(ordered), len(ordered)
    while low < high:
        low, high = (low, trial - 1) if unsafe(trial) else (trial, high)
        trial = (low + high + 1) // 2
    return Wave(tuple(ordered[:low]))
