"""Puts a drain's pods into waves that can be evicted one after another without stranding any."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.state import NodeState
from nodesmith.planning.nodes.drain import tier
from nodesmith.planning.proof.counting import Counting
from nodesmith.planning.proof.problem import DrainProblem, minds
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER, Eviction, OrderSearch, eviction_order

MOST_WAVES = 8


@dataclass(frozen=True)
class Wave:
    trips: tuple[Eviction, ...]
    fences: tuple[NodeState, ...] = ()
    """With any, here or in a later wave, the drain is likely rather than proved."""


def find_waves(counting: Counting, party: str, trips: Sequence[Eviction], rivals: Floats) -> list[Wave] | None:
    """By counting, else by search, else with fences. `rivals` counts the other pods that may land at any time."""
    if (waves := waves_by_counting(counting, party, trips, rivals)) is not None:
        return waves
    if len(trips) > MOST_PODS_TO_STEER or (game := game_for(counting.board, party, trips, rivals)) is None:
        return None
    if (order := game.safe_order()) is not None:
        return [Wave((trip,)) for trip in order]
    route = game.route()
    return None if route is None else [Wave((leg.trip,), leg.fences) for leg in route]


def game_for(board: DrainProblem, party: str, trips: Sequence[Eviction], rivals: Floats) -> OrderSearch | None:
    """None unless everything else that bears on these pods is at rest, as the search assumes."""
    own = board.count(party, (trip.pod for trip in trips))
    nodes = [board.nodes[n] for n in np.flatnonzero(board.within_reach_of(own))]
    stopping = {state.cls for state in board.cluster.pods.terminating.values() if state.cls.nodes}
    if (
        any(state.pod.deleting for node in nodes for state in node.pods.values())
        or any(minds(trip.pod.cls, cls) or minds(cls, trip.pod.cls) for trip in trips for cls in stopping)
        or board.are_entangled(own, rivals)
    ):
        return None
    return OrderSearch(board.cluster, trips, nodes, {node for node in nodes if board.may_count_on(party, node)})


def waves_by_counting(counting: Counting, party: str, trips: Sequence[Eviction], rivals: Floats) -> list[Wave] | None:
    """Works backwards: whatever is safe against all that remain can go last, and then threatens none of them."""
    board = counting.board
    kind_of = [board.index(party, trip.pod) for trip in trips]
    left = board.count(party, (trip.pod for trip in trips))
    must_be_last = {k for k, trip in zip(kind_of, trips, strict=True) if any(tier(trip.pod.pod))}
    waves: list[Wave] = []
    while left.any():
        candidates = must_be_last or np.flatnonzero(left).tolist()
        safe = {k for k in candidates if counting.is_safe(k, left + rivals)}
        # Critical pods leave last, and a pod that comes straight back lands last whichever wave it left in.
        if not safe or must_be_last - safe or len(waves) == MOST_WAVES:
            return None
        waves.append(Wave(tuple(trip for k, trip in zip(kind_of, trips, strict=True) if k in safe)))
        left[list(safe)] = 0
        must_be_last.clear()
    return waves[::-1]


def largest_safe_wave(
    counting: Counting, party: str, trips: Sequence[Eviction], crowd: Floats, protected: Floats
) -> Wave:
    """As many of the largest pods as can go now, whatever becomes of the rest. It may be none.

    `crowd` counts the pods that are already looking for a place, of which the `protected` must stay safe too.
    """
    ordered = sorted(trips, key=eviction_order)
    turn = tier(ordered[0].pod.pod) if ordered else None
    ordered = [trip for trip in ordered if tier(trip.pod.pod) == turn]

    def unsafe(count: int) -> bool:
        wave = counting.board.count(party, (trip.pod for trip in ordered[:count]))
        return not counting.all_safe(wave + protected, wave + crowd)

    low, high, trial = 0, len(ordered), len(ordered)
    while low < high:
        low, high = (low, trial - 1) if unsafe(trial) else (trial, high)
        trial = (low + high + 1) // 2
    return Wave(tuple(ordered[:low]))
