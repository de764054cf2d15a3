"""Chooses all the boxes together. The greedy packer's last boxes get the items that suited no other, and waste room."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nodesmith.cluster.market import Ints
from nodesmith.planning.packing.greedy import FEWER_BOXES, demerits, pack, packed, price_of
from nodesmith.planning.packing.integer_program import CLOSE_ENOUGH, Variables, shares, solve
from nodesmith.planning.packing.problem import Box, Problem
from nodesmith.planning.packing.values import TINY, shadow_prices

MOST_BOXES, MOST_CLASSES = 24, 60
KINDS = 24
SPARE_ROOM = (0.001, 0.005)
"""The fleet is chosen as if items could be cut. If they do not fit it whole, the rest is chosen with more to spare."""


def pack_thoroughly(problem: Problem) -> list[Box]:
    """Never worse than `pack`, but it may take seconds."""
    greedy = pack(problem)
    small = len(greedy) <= MOST_BOXES and len(problem.count) <= MOST_CLASSES
    price = price_of(problem, greedy)
    if not (small and price) or problem.crowding or packed(greedy) < problem.count.sum():
        return greedy
    kinds, boxes = _promising(problem, greedy), list[Box]()
    cost = problem.price[kinds] / price + FEWER_BOXES / len(greedy)
    for spare in SPARE_ROOM:
        rest = _after(problem, boxes)
        if not rest.count.any():
            break
        nothing = np.zeros((len(kinds), len(rest.count)))
        cramped = replace(rest, room=rest.room * np.where(np.arange(rest.room.shape[1]) < 2, 1 - spare, 1))
        found = solve(cramped, kinds, MOST_BOXES, Variables(cost, nothing), Variables(np.ones(len(kinds)), nothing))
        if found is None:
            break
        fleet = np.repeat(kinds, found.boxes.astype(np.int64))
        cheaper = price_of(problem, boxes) + problem.price[fleet].sum() < (1 - CLOSE_ENOUGH) * price
        if not cheaper or (problem.draw[fleet].sum(axis=0) > rest.budget).any():
            break
        boxes += _filled(rest, fleet[problem.price[fleet].argsort(kind="stable")])
    if not boxes:
        return greedy
    return min(greedy, boxes + pack(_after(problem, boxes)), key=lambda own: demerits(problem, own))


def _promising(problem: Problem, known: Sequence[Box]) -> Ints:
    """The kinds that are the best value for this demand, and those that are known to hold it."""
    rates = shadow_prices(problem.room, problem.price, problem.count @ problem.need)[0]
    markup = problem.price / np.maximum(problem.room @ rates, TINY)
    return np.union1d(markup.argsort(kind="stable")[:KINDS], [box.kind for box in known])


def _filled(problem: Problem, fleet: Ints) -> Iterator[Box]:
    """Each in turn is filled as far as it goes, so long as the later ones could hold the rest if items could be cut."""
    for first, kind in enumerate(fleet.tolist()):
        kinds = fleet[first:]
        free, own = np.zeros(len(kinds)), np.zeros((len(kinds), len(problem.count)))
        own[0] = 1
        fullness = shares(problem, kinds)[:2].sum(axis=0).clip(max=2) * own
        found = solve(problem, kinds, 1, Variables(free, -fullness), Variables(free, own))
        # The solver's tolerance is many bytes wide.
        if found is None or (found.items[0] @ problem.need > problem.room[kind]).any():
            return
        if found.items[0].any():
            yield (box := Box(kind, found.items[0]))
            problem = _after(problem, [box])


def _after(problem: Problem, boxes: Sequence[Box]) -> Problem:
    drawn = problem.draw[[box.kind for box in boxes]].sum(axis=0)
    return replace(problem, count=problem.count - sum(box.items for box in boxes), budget=problem.budget - drawn)
