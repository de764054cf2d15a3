"""The packers' input and output, and the arithmetic that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints, Mask

BARRED = 1e12  # stands for infinite crowding, where infinity would be multiplied by zero


@dataclass(frozen=True)
class PackingProblem:
    """Pods of C classes to put on the cheapest nodes, of O offerings, measured in R resources."""

    need: Floats  # [C, R]
    count: Floats  # [C]
    most: Floats
    """[C] The most of a class that one node may hold."""
    room: Floats  # [O, R]
    price: Floats  # [O]
    allowed: Mask  # [O, C]
    draw: Floats
    """[O, L] What one node takes out of each of L limited budgets."""
    budget: Floats  # [L]
    crowding: dict[int, dict[int, float]] = field(default_factory=dict)
    """One pod of the first class leaves room in its node for this many fewer of the second. Infinity bars it."""
    welcome_elsewhere: frozenset[int] = frozenset()
    """Classes that get other nodes if the budgets leave them out, so nothing extra is paid to fit them in."""


@dataclass(frozen=True)
class PackedNode:
    """A node of one offering, and how many pods of each class the packer has put on it."""

    offering: int
    pods: Floats  # [C]


Packer = Callable[[PackingProblem], list[PackedNode]]


def budget_left(problem: PackingProblem, nodes: Sequence[PackedNode]) -> Floats:
    return np.asarray(problem.budget - problem.draw[[node.offering for node in nodes]].sum(axis=0))


def allowance(problem: PackingProblem, taken: Floats, cls: int) -> Floats:
    """How many of the class each node may get beside what it has `taken`, [nodes, C], of the other classes."""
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
    problem: PackingProblem, pods: Floats, budget: Floats | float, classes: Ints | slice = slice(None)
) -> Floats:
    """The price of each offering for each load, as [loads, O], or infinity where it would not do."""
    used = pods @ problem.need[classes]
    barred = _refused(pods, problem.allowed[:, classes])
    barred |= (problem.draw > budget).any(axis=1)
    for resource in range(used.shape[1]):
        barred |= used[:, resource, None] > problem.room[:, resource]
    return np.where(barred, np.inf, problem.price)


def _refused(pods: Floats, allowed: Mask) -> Mask:
    """Whether a load has a class that an offering does not allow, as [loads, O]. A load has few, so it goes by bits."""
    loads, classes = pods.nonzero()
    refusals = np.packbits(~allowed, axis=0).T
    bits = np.zeros((len(pods), refusals.shape[1]), dtype=np.uint8)
    filled, starts = np.unique(loads, return_index=True)
    bits[filled] = np.bitwise_or.reduceat(refusals[classes], starts)
    return np.unpackbits(bits, axis=1, count=len(allowed)).view(np.bool_)


def may_share(problem: PackingProblem, pods: Floats) -> bool:
    """Whether one node may hold these pods, however large it is."""
    crowded = pods.copy()
    for cls, effects in problem.crowding.items():
        if pods[cls]:
            for other, amount in effects.items():
                crowded[other] += pods[cls] * min(amount, BARRED)
    return bool((crowded <= np.minimum(problem.most, BARRED / 2))[pods > 0].all())
