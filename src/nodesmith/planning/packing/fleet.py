"""Chooses all the boxes together. The greedy packer's last boxes get the items that suited no other, and waste room."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints
from nodesmith.planning.packing.greedy import FEWER_BOXES, demerits, pack, packed, price_of
from nodesmith.planning.packing.holding import cheapest_holding
from nodesmith.planning.packing.integer_program import CLOSE_ENOUGH, Variables, shares, solve
from nodesmith.planning.packing.problem import Box, Problem, budget_left
from nodesmith.planning.packing.values import TINY, shadow_prices

MOST_BOXES, MOST_CLASSES, MOST_BOXES_TIMES_CLASSES = 24, 60, 800  # of the greedy packing, to bound the time
KINDS = 24
SPARE_ROOM = (0.001, 0.005)  # shares of CPU and memory, at the first try and the second
CPU_AND_MEMORY = slice(2)


def pack_thoroughly(problem: Problem) -> list[Box]:
    """It may take seconds, and has no more `demerits` than `pack`.

    The fleet is chosen as if items could be cut. If they do not fit it whole, the rest is chosen with more to spare.
    """
    greedy = pack(problem)
    classes, price = len(problem.count), price_of(problem, greedy)
    small = len(greedy) <= MOST_BOXES and classes <= MOST_CLASSES and len(greedy) * classes <= MOST_BOXES_TIMES_CLASSES
    if not (small and price) or problem.crowding or packed(greedy) < problem.count.sum():
        return greedy
    kinds, boxes = _promising(problem, greedy), list[Box]()
    cost = problem.price[kinds] / price + FEWER_BOXES / len(greedy)
    for spare in SPARE_ROOM:
        rest = _after(problem, boxes)
        if not rest.count.any():
            break
        fleet = _cheapest_fleet(rest, kinds, cost, spare)
        if fleet is None or price_of(problem, boxes) + problem.price[fleet].sum() >= (1 - CLOSE_ENOUGH) * price:
            break
        boxes += _filled(rest, fleet)
    if not boxes:
        return greedy
    return min(greedy, boxes + pack(_after(problem, boxes)), key=lambda own: demerits(problem, own))


def _promising(problem: Problem, known: Sequence[Box]) -> Ints:
    """The kinds that are the best value for this demand, and those that are known to hold it."""
    rates = shadow_prices(problem.room, problem.price, problem.count @ problem.need)[0]
    markup = problem.price / np.maximum(problem.room @ rates, TINY)
    return np.union1d(markup.argsort(kind="stable")[:KINDS], [box.kind for box in known])


def _cheapest_fleet(problem: Problem, kinds: Ints, cost: Floats, spare: float) -> Ints | None:
    """The kind of each box, cheapest first."""
    room, nothing = problem.room.copy(), np.zeros((len(kinds), len(problem.count)))
    room[:, CPU_AND_MEMORY] *= 1 - spare
    whole = Variables(np.ones(len(kinds)), nothing)
    if (found := solve(replace(problem, room=room), kinds, MOST_BOXES, Variables(cost, nothing), whole)) is None:
        return None
    fleet = np.repeat(kinds, found.boxes.astype(np.int64))
    return fleet[problem.price[fleet].argsort(kind="stable")]


def _filled(problem: Problem, fleet: Ints) -> Iterator[Box]:
    """Each in turn is filled as far as it goes, so long as the later ones could hold the rest if items could be cut."""
    for first, kind in enumerate(fleet.tolist()):
        kinds = fleet[first:]
        free, own = np.zeros(len(kinds)), np.zeros((len(kinds), len(problem.count)))
        own[0] = 1
        fullness = shares(problem, kinds)[CPU_AND_MEMORY].clip(max=1).sum(axis=0) * own
        found = solve(problem, kinds, 1, Variables(free, -fullness), Variables(free, own))
        if found is None or not _holds(problem, box := Box(kind, found.items[0])):
            return
        if box.items.any():
            yield box
            problem = _after(problem, [box])


def _holds(problem: Problem, box: Box) -> bool:
    """The solver's tolerance is many bytes wide."""
    return bool(cheapest_holding(problem, box.items[None], problem.budget)[0, box.kind] < np.inf)


def _after(problem: Problem, boxes: Sequence[Box]) -> Problem:
    return replace(problem, count=problem.count - sum(box.items for box in boxes), budget=budget_left(problem, boxes))
