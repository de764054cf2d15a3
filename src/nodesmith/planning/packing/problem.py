"""A packing problem: put items of C classes into the cheapest boxes, of O kinds, measured in R resources.

Which kinds of box would hold a load.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints, Mask


@dataclass(frozen=True)
class PackingProblem:
    need: Floats
    """[C, R]"""
    count: Floats
    """[C]"""
    most: Floats
    """[C] The most of a class that one box may hold."""
    room: Floats
    """[O, R]"""
    price: Floats
    """[O]"""
    allowed: Mask
    """[O, C]"""
    draw: Floats
    """[O, L] What one box takes out of each of L limited budgets."""
    budget: Floats
    """[L]"""
    crowding: dict[int, dict[int, float]] = field(default_factory=dict)
    """One item of the first class leaves room in its box for this many fewer of the second. Infinity bars it."""
    welcome_elsewhere: frozenset[int] = frozenset()
    """Classes that get other boxes if the budgets leave them out, so nothing extra is paid to fit them in."""


@dataclass(frozen=True)
class PackedNode:
    offering: int
    items: Floats
    """[C]"""


Packer = Callable[[PackingProblem], list[PackedNode]]


def budget_left(problem: PackingProblem, nodes: Sequence[PackedNode]) -> Floats:
    return np.asarray(problem.budget - problem.draw[[node.offering for node in nodes]].sum(axis=0))


def allowance(problem: PackingProblem, taken: Floats, cls: int) -> Floats:
    """[boxes] How many of the class each may get beside what it has `taken`, [boxes, C], of the other classes."""
    left = np.full(len(taken), problem.most[cls])
    for other, amount in problem.crowding.get(cls, {}).items():
        left = np.where(taken[:, other] > 0, 0, left) if amount == np.inf else left - amount * taken[:, other]
    return np.asarray(np.maximum(left, 0))


def undominated(price: Floats, merits: Floats) -> Ints:
    """The rows that no row as cheap matches in every merit, cheapest first. Of equal rows, the first."""
    order = np.lexsort((-merits.sum(axis=1), price))
    by_merit = np.ascontiguousarray(merits[order].T)  # many times faster to compare
    kept, unmatched = [], np.ones(len(order), dtype=np.bool_)
    while unmatched.any():
        kept.append(first := unmatched.argmax())
        unmatched &= (by_merit > by_merit[:, first, None]).any(axis=0)
    return order[kept]


def cheapest_holding(
    problem: PackingProblem, items: Floats, budget: Floats, classes: Ints | slice = slice(None)
) -> Floats:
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
