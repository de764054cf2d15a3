"""Of several packings, the one that costs least once the scheduler has had its way."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nodesmith.planning.packing.coarse import pack_coarsely
from nodesmith.planning.packing.first_fit import first_fit
from nodesmith.planning.packing.greedy import FEWER_BOXES, pack, packed, price_of
from nodesmith.planning.packing.merging import enlarged
from nodesmith.planning.packing.problem import Box, Problem, budget_left
from nodesmith.planning.packing.replay import left_pending
from nodesmith.planning.packing.values import TINY, best_suited

REPLAYED = range(30, 10_001)
"""Numbers of items. With fewer, one replay says little about the next."""
SAME_SHAPE = 1.2
CLEARLY_FEWER = 0.9


def pack_for_the_scheduler(problem: Problem) -> list[Box]:
    """A tight mix of shapes is the cheapest on paper. Filled blindly it strands pods, and those need more boxes."""
    coarse = pack_coarsely(problem, pack_for_the_scheduler)
    tight = pack(problem) if coarse is None else coarse
    if len(tight) < 2:
        return tight

    def will_do(boxes: Sequence[Box]) -> bool:
        return packed(boxes) >= packed(tight) and bool((budget_left(problem, boxes) >= 0).all())

    plain = [boxes for boxes in [first_fit(problem)] if will_do(boxes)]
    if coarse or int(packed(tight)) not in REPLAYED:
        return min([tight, *plain], key=lambda boxes: round(price_of(problem, boxes), 9))
    candidates = [tight, *filter(will_do, _of_one_shape(problem)), *plain]
    limit = min((price_of(problem, boxes) for boxes in plain), default=np.inf) + TINY
    candidates = [boxes for boxes in candidates if price_of(problem, boxes) <= limit]
    best = min(candidates, key=lambda boxes: _price_after_replay(problem, boxes)) if candidates[1:] else candidates[0]
    fewer = enlarged(problem, best, FEWER_BOXES)
    if len(fewer) > CLEARLY_FEWER * len(best) or price_of(problem, fewer) > limit:
        return best
    return min(best, fewer, key=lambda boxes: _price_after_replay(problem, boxes) * len(boxes) ** FEWER_BOXES)


def _of_one_shape(problem: Problem) -> Iterator[list[Box]]:
    """With the same memory for each CPU in every box, it matters little which items get which."""
    room = np.maximum(problem.room, TINY)
    shape = np.log(room[:, 1] / room[:, 0])
    alike = np.abs(shape - shape[best_suited(problem, problem.count)]) < np.log(SAME_SHAPE)
    kinds = np.flatnonzero(alike | problem.allowed[:, ~problem.allowed[alike].any(axis=0)].any(axis=1))
    if len(kinds) < len(room):
        parts = {name: getattr(problem, name)[kinds] for name in ("room", "price", "allowed", "draw")}
        yield [Box(int(kinds[box.kind]), box.items) for box in pack(replace(problem, **parts))]


def _price_after_replay(problem: Problem, boxes: Sequence[Box]) -> float:
    rest = replace(problem, count=left_pending(problem, boxes), draw=problem.draw[:, :0], budget=problem.budget[:0])
    return price_of(problem, [*boxes, *pack(rest)])
