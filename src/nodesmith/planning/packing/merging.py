"""Fewer and larger boxes, where they cost no more, or next to nothing more."""

from collections import defaultdict

import numpy as np

from nodesmith.planning.packing.fill import may_share
from nodesmith.planning.packing.holding import cheapest_holding
from nodesmith.planning.packing.problem import Box, Problem, budget_left
from nodesmith.planning.packing.values import TINY

MERGE_CANDIDATES = 24


def merged(problem: Problem, boxes: list[Box]) -> list[Box]:
    """Small boxes are the easier to fill exactly. Within a family, twice the size costs just twice as much."""
    before = np.inf
    while MERGE_CANDIDATES < len(boxes) < before:
        before = len(boxes)
        boxes = _alike_merged(problem, _alike_merged(problem, boxes, 3), 2)
    return _last_merged(problem, boxes)


def enlarged(problem: Problem, boxes: list[Box], worth_of_fewer: float) -> list[Box]:
    """A box that replaces n others may cost n to the power `worth_of_fewer` times as much as they do."""
    for at_once in (4, 3, 2) if len(boxes) > MERGE_CANDIDATES else ():
        boxes = _alike_merged(problem, boxes, at_once, at_once**worth_of_fewer)
    return boxes


def _alike_merged(problem: Problem, boxes: list[Box], at_once: int, markup: float = 1) -> list[Box]:
    """Boxes of one kind, so many at once. Each new box takes the place of its last part."""
    places = defaultdict[int, list[int]](list)
    for place, box in enumerate(boxes):
        places[box.kind].append(place)
    groups = [group for alike in places.values() for group in zip(*[iter(alike)] * at_once, strict=False)]
    if not groups:
        return boxes
    joint = np.array([sum(boxes[place].items for place in group) for group in groups])
    prices = cheapest_holding(problem, joint, np.full(len(problem.budget), np.inf))
    kinds = np.array([boxes[group[0]].kind for group in groups])
    affordable = prices.min(axis=1) < markup * at_once * problem.price[kinds] + TINY
    worthwhile = affordable & (joint <= problem.most).all(axis=1)
    spare = budget_left(problem, boxes)
    kept = dict(enumerate(boxes))
    for i in np.flatnonzero(worthwhile):
        box = Box(int(prices[i].argmin()), joint[i])
        extra_draw = problem.draw[box.kind] - at_once * problem.draw[kinds[i]]
        if (extra_draw <= spare).all() and may_share(problem, box.items):
            spare -= extra_draw
            *others, last = groups[i]
            kept[last] = box
            for place in others:
                del kept[place]
    return list(kept.values())


def _last_merged(problem: Problem, boxes: list[Box]) -> list[Box]:
    """Joins pairs of the last boxes, which are the worst filled, for as long as that costs no more."""
    settled, last = boxes[:-MERGE_CANDIDATES], boxes[-MERGE_CANDIDATES:]
    while len(last) > 1:
        first, second = np.triu_indices(len(last), 1)
        items, kinds = np.array([box.items for box in last]), np.array([box.kind for box in last])
        classes = np.flatnonzero(items.any(axis=0))
        joint = items[:, classes][first] + items[:, classes][second]
        prices = cheapest_holding(problem, joint, np.full(len(problem.budget), np.inf), classes)
        saving = problem.price[kinds[first]] + problem.price[kinds[second]] - prices.min(axis=1)
        saving[(joint > problem.most[classes]).any(axis=1)] = -np.inf
        spare = budget_left(problem, settled + last)
        for pair in np.argsort(-saving, kind="stable")[: np.count_nonzero(saving > -TINY)]:
            a, b = first[pair], second[pair]
            box = Box(int(prices[pair].argmin()), items[a] + items[b])
            extra_draw = problem.draw[box.kind] - problem.draw[kinds[a]] - problem.draw[kinds[b]]
            if (extra_draw <= spare).all() and may_share(problem, box.items):
                last = [*(other for i, other in enumerate(last) if i not in (a, b)), box]
                break
        else:
            break
    return settled + last
