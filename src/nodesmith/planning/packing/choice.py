"""Of several packings, the one that costs least once the scheduler has had its way.

What kube-scheduler would make of a packing. It knows nothing of the plan, and sends each pod to the emptiest box.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nodesmith.cluster.offerings import Floats
from nodesmith.planning.packing.coarse import pack_coarsely
from nodesmith.planning.packing.first_fit import first_fit
from nodesmith.planning.packing.greedy import FEWER_BOXES, pack, packed, price_of
from nodesmith.planning.packing.merging import enlarged
from nodesmith.planning.packing.problem import PackedNode, PackingProblem, allowance, budget_left
from nodesmith.planning.packing.values import TINY, best_suited

REPLAYED = range(30, 10_001)
"""Numbers of items. With fewer, one replay says little about the next."""
SAME_SHAPE = 1.2
CLEARLY_FEWER = 0.9


def pack_for_the_scheduler(problem: PackingProblem) -> list[PackedNode]:
    """A tight mix of shapes is the cheapest on paper. Filled blindly it strands pods, and those need more boxes."""
    coarse = pack_coarsely(problem, pack_for_the_scheduler)
    tight = pack(problem) if coarse is None else coarse
    if len(tight) < 2:
        return tight

    def will_do(nodes: Sequence[PackedNode]) -> bool:
        return packed(nodes) >= packed(tight) and bool((budget_left(problem, nodes) >= 0).all())

    plain = [nodes for nodes in [first_fit(problem)] if will_do(nodes)]
    if coarse or int(packed(tight)) not in REPLAYED:
        return min([tight, *plain], key=lambda nodes: round(price_of(problem, nodes), 9))
    candidates = [tight, *filter(will_do, _of_one_shape(problem)), *plain]
    limit = min((price_of(problem, nodes) for nodes in plain), default=np.inf) + TINY
    candidates = [nodes for nodes in candidates if price_of(problem, nodes) <= limit]
    best = min(candidates, key=lambda nodes: _price_after_replay(problem, nodes)) if candidates[1:] else candidates[0]
    fewer = enlarged(problem, best, FEWER_BOXES)
    if len(fewer) > CLEARLY_FEWER * len(best) or price_of(problem, fewer) > limit:
        return best
    return min(best, fewer, key=lambda nodes: _price_after_replay(problem, nodes) * len(nodes) ** FEWER_BOXES)


def _of_one_shape(problem: PackingProblem) -> Iterator[list[PackedNode]]:
    """With the same memory for each CPU in every box, it matters little which items get which."""
    room = np.maximum(problem.room, TINY)
    shape = np.log(room[:, 1] / room[:, 0])
    alike = np.abs(shape - shape[best_suited(problem, problem.count)]) < np.log(SAME_SHAPE)
    offerings = np.flatnonzero(alike | problem.allowed[:, ~problem.allowed[alike].any(axis=0)].any(axis=1))
    if len(offerings) < len(room):
        parts = {name: getattr(problem, name)[offerings] for name in ("room", "price", "allowed", "draw")}
        yield [PackedNode(int(offerings[node.offering]), node.items) for node in pack(replace(problem, **parts))]


def _price_after_replay(problem: PackingProblem, nodes: Sequence[PackedNode]) -> float:
    rest = replace(problem, count=left_pending(problem, nodes), draw=problem.draw[:, :0], budget=problem.budget[:0])
    return price_of(problem, [*nodes, *pack(rest)])


STEPS = 500
SPREAD_WEIGHT, SPREAD_BASE = 2, 6


def left_pending(problem: PackingProblem, nodes: Sequence[PackedNode]) -> Floats:
    """[C] Classes arrive one after another, in an order that is arbitrary but always the same.

    The scores are the default profile's for room, balance and spreading, with CPU and memory as the first resources.
    """
    offerings = np.array([node.offering for node in nodes])
    free = problem.room[offerings].T.copy()
    per_unit, allowed = 1 / np.maximum(free[:2], 1), problem.allowed[offerings].T
    taken = np.zeros((len(problem.count), len(nodes)))
    left = np.sum([node.items for node in nodes], axis=0)
    at_once, host_weight = max(1, int(left.sum() // STEPS)), math.log(len(nodes) + 2)
    for cls in np.random.default_rng(0).permutation(len(left)).tolist():
        need, fellows, placed = problem.need[cls][:, None], taken[cls], 0
        most = np.where(allowed[cls], allowance(problem, taken.T, cls), 0)
        while left[cls]:
            after = free - need
            open_ = ((after >= 0).all(axis=0) & (fellows + 1 <= most)).nonzero()[0]
            if not len(open_):
                break
            # Least allocated plus balanced allocation comes to the free share of the scarcer resource.
            score = (after[:2] * per_unit).min(axis=0)[open_]
            score -= crowding_penalty(fellows[open_] * host_weight, placed)
            chosen = open_[(-score).argsort(kind="stable")[: int(min(at_once, left[cls]))]]
            free[:, chosen] = after[:, chosen]
            fellows[chosen] += 1
            left[cls] -= len(chosen)
            placed += len(chosen)
    return np.asarray(left)


def crowding_penalty(crowd: Floats, placed: int) -> Floats:
    """What default spreading takes off each box's score, given the weight of the fellows there and their number."""
    return np.asarray(SPREAD_WEIGHT * crowd / (crowd.max() + placed + SPREAD_BASE))
