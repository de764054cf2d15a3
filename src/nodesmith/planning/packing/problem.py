"""The packers' input and output, and the arithmetic that they share, such as what it is worth to pack a pod."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.planning.packing.memo import by_content

BARRED = 1e12  # stands for infinite crowding, where infinity would be multiplied by zero
SHADOW_WEIGHT = 0.7  # in a pod's value; the rest is its share of a node, which shows awkward sizes
ABOUT_AS_GOOD = 1.01
TINY = 1e-9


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
    goes_first: bool = False
    """Whether it gets its pods only if it joins before the other nodes."""


Packer = Callable[[PackingProblem], list[PackedNode]]


def budget_left(problem: PackingProblem, nodes: Sequence[PackedNode]) -> Floats:
    return np.asarray(problem.budget - problem.draw[[node.offering for node in nodes]].sum(axis=0))


def allowance(problem: PackingProblem, taken: Floats, cls: int) -> Floats:
    """How many of the class each node may get beside what it has `taken`, [nodes, C], of the other classes."""
    left = np.full(len(taken), problem.most[cls])
    for other, amount in problem.crowding.get(cls, {}).items():
        left = np.where(taken[:, other] > 0, 0, left) if amount == np.inf else left - amount * taken[:, other]
    return np.asarray(np.maximum(left, 0))


@by_content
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


def class_values(problem: PackingProblem, left: Floats) -> Floats:
    """A blend of a pod's resources at their shadow prices and of its share of the node that suits it best."""
    need, room, price = problem.need, problem.room, np.maximum(problem.price, TINY)
    nodes_forced = left / problem.most
    rates, per_node = shadow_prices(room, price, left @ need, nodes_forced.max())
    # A class that is confined to costlier nodes is worth more in proportion.
    markup = price / np.maximum(room @ rates + per_node, TINY)
    at_rates = need @ rates * np.where(problem.allowed, markup[:, None], markup.max()).min(axis=0)

    share = np.zeros(problem.allowed.shape)
    for resource in range(need.shape[1]):
        np.maximum(share, need[:, resource] / np.maximum(room[:, resource, None], TINY), out=share)
    at_share = np.where(problem.allowed & (share <= 1), share * price[:, None], price.max()).min(axis=0)

    values = SHADOW_WEIGHT * at_rates + (1 - SHADOW_WEIGHT) * at_share
    return np.asarray(values + _urgency(problem, nodes_forced, max(per_node, price.min() / 2)))


def best_suited(problem: PackingProblem, left: Floats) -> int:
    """The offering that would hold the pods most cheaply if they could be divided freely."""
    return int(_fractional_cost(problem, left).argmin())


def largest_well_suited(problem: PackingProblem, left: Floats) -> float:
    """The price of the largest offering that is about as good. Within a family, the best size is a matter of chance."""
    cost = _fractional_cost(problem, left)
    return float(problem.price[cost <= ABOUT_AS_GOOD * cost.min()].max())


def _fractional_cost(problem: PackingProblem, left: Floats) -> Floats:
    return np.asarray((left @ problem.need / np.maximum(problem.room, TINY)).max(axis=1) * problem.price)


def new_solver(**options: str | float) -> Any:
    """A silent HiGHS solver on one thread."""
    import highspy  # slow to import, and a quiet cluster never needs it

    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    for option, setting in ({"output_flag": False, "threads": 1} | options).items():
        solver.setOptionValue(option, setting)
    return solver


@by_content
def shadow_prices(room: Floats, price: Floats, demand: Floats, least_nodes: float = 0) -> tuple[Floats, float]:
    """Prices for each resource, and for a node as such, that value the demand highest and no node above its price.

    That worth is what the cheapest fractional fleet costs, and so a lower bound on any real one.
    """
    scale = np.maximum(np.append(room.max(axis=0), 1), TINY)
    matrix = np.column_stack([room, np.ones(len(room))]) / scale
    rows, columns = matrix.shape
    worth = np.append(demand, least_nodes) / scale
    worth[:-1][room.max(axis=0) <= 0] = 0  # no node has any, so no price would be too high
    solver = new_solver(presolve="off")
    solver.addVars(columns, np.zeros(columns), np.full(columns, np.inf))
    solver.changeColsCost(columns, np.arange(columns), -worth / max(worth.max(), TINY))
    starts, indices = np.arange(rows) * columns, np.tile(np.arange(columns), rows)
    solver.addRows(rows, np.full(rows, -np.inf), price, matrix.size, starts, indices, matrix.ravel())
    solver.run()
    solution = np.maximum(np.array(solver.getSolution().col_value), 0) / scale
    return solution[:-1], float(solution[-1])


def _urgency(problem: PackingProblem, nodes_forced: Floats, node_price: float) -> Floats:
    """A bonus for the classes that need the most nodes. Leaving one out of a node costs another node at the end."""
    if not nodes_forced.any():
        return nodes_forced
    weight = (nodes_forced / nodes_forced.max()) ** 4
    return np.asarray(node_price * weight / weight.sum() / problem.most)
