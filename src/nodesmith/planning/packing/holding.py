"""Which kinds of box would hold a load."""

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.planning.packing.problem import Problem


def cheapest_holding(problem: Problem, items: Floats, budget: Floats, classes: Ints | slice = slice(None)) -> Floats:
    """[loads, O] The price of each kind of box for each load, or infinity where it would not do."""
    used = items @ problem.need[classes]
    barred = _refused(items, problem.allowed[:, classes])
    barred |= (problem.draw > budget).any(axis=1)
    for resource in range(used.shape[1]):
        barred |= used[:, resource, None] > problem.room[:, resource]
    return np.where(barred, np.inf, problem.price)


def _refused(items: Floats, allowed: Mask) -> Mask:
    """[loads, O] Whether the load has a class that the kind does not allow. A load has few, so it goes by bits."""
    loads, classes = items.nonzero()
    refusals = np.packbits(~allowed, axis=0).T
    bits = np.zeros((len(items), refusals.shape[1]), dtype=np.uint8)
    filled, starts = np.unique(loads, return_index=True)
    bits[filled] = np.bitwise_or.reduceat(refusals[classes], starts)
    return np.unpackbits(bits, axis=1, count=len(allowed)).view(np.bool_)
