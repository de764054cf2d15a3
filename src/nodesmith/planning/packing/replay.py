"""What kube-scheduler would make of a packing. It knows nothing of the plan, and sends each pod to the emptiest box."""

import math
from collections.abc import Sequence

import numpy as np

from nodesmith.cluster.offerings import Floats
from nodesmith.planning.packing.problem import Box, Problem, allowance

STEPS = 500
SPREAD_WEIGHT, SPREAD_BASE = 2, 6


def left_pending(problem: Problem, boxes: Sequence[Box]) -> Floats:
    """[C] Classes arrive one after another, in an order that is arbitrary but always the same.

    The scores are the default profile's for room, balance and spreading, with CPU and memory as the first resources.
    """
    kinds = np.array([box.kind for box in boxes])
    free = problem.room[kinds].T.copy()
    per_unit, allowed = 1 / np.maximum(free[:2], 1), problem.allowed[kinds].T
    taken = np.zeros((len(problem.count), len(boxes)))
    left = np.sum([box.items for box in boxes], axis=0)
    at_once, host_weight = max(1, int(left.sum() // STEPS)), math.log(len(boxes) + 2)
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
