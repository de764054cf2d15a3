"""What it is worth to pack one item of each class, in dollars an hour."""

import numpy as np

from nodesmith.cluster.offerings import Floats
from nodesmith.planning.packing.problem import PackingProblem

SHADOW_WEIGHT = 0.7
ABOUT_AS_GOOD = 1.01
TINY = 1e-9


def class_values(problem: PackingProblem, left: Floats) -> Floats:
    """A blend of an item's resources at their shadow prices and of its share of the box that suits it best."""
    need, room, price = problem.need, problem.room, np.maximum(problem.price, TINY)
    boxes_forced = left / problem.most
    rates, per_box = shadow_prices(room, price, left @ need, boxes_forced.max())
    # A class that is confined to dearer boxes is worth more in proportion.
    markup = price / np.maximum(room @ rates + per_box, TINY)
    at_rates = need @ rates * np.where(problem.allowed, markup[:, None], markup.max()).min(axis=0)

    share = np.zeros(problem.allowed.shape)
    for resource in range(need.shape[1]):
        np.maximum(share, need[:, resource] / np.maximum(room[:, resource, None], TINY), out=share)
    at_share = np.where(problem.allowed & (share <= 1), share * price[:, None], price.max()).min(axis=0)

    values = SHADOW_WEIGHT * at_rates + (1 - SHADOW_WEIGHT) * at_share
    return np.asarray(values + _urgency(problem, boxes_forced, max(per_box, price.min() / 2)))


def best_suited(problem: PackingProblem, left: Floats) -> int:
    """The kind that would hold the items most cheaply if they could be poured."""
    return int(_cost_if_poured(problem, left).argmin())


def dearest_well_suited(problem: PackingProblem, left: Floats) -> float:
    """The price of the largest kind that is about as good. Within a family, the best size is a matter of chance."""
    cost = _cost_if_poured(problem, left)
    return float(problem.price[cost <= ABOUT_AS_GOOD * cost.min()].max())


def _cost_if_poured(problem: PackingProblem, left: Floats) -> Floats:
    return np.asarray((left @ problem.need / np.maximum(problem.room, TINY)).max(axis=1) * problem.price)


def shadow_prices(room: Floats, price: Floats, demand: Floats, least_boxes: float = 0) -> tuple[Floats, float]:
    """Prices for each resource, and for a box as such, at which no box is a bargain and the demand is worth most.

    That worth is what the cheapest fractional fleet costs, and so a lower bound on any real one.
    """
    import highspy  # slow to import, and a quiet cluster never needs it

    scale = np.maximum(np.append(room.max(axis=0), 1), TINY)
    matrix = np.column_stack([room, np.ones(len(room))]) / scale
    rows, columns = matrix.shape
    worth = np.append(demand, least_boxes) / scale
    worth[:-1][room.max(axis=0) <= 0] = 0  # no box has any, so no price would be too high
    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    for option, setting in (("output_flag", False), ("presolve", "off"), ("threads", 1)):
        solver.setOptionValue(option, setting)
    solver.addVars(columns, np.zeros(columns), np.full(columns, highspy.kHighsInf))
    solver.changeColsCost(columns, np.arange(columns), -worth / max(worth.max(), TINY))
    starts, indices = np.arange(rows) * columns, np.tile(np.arange(columns), rows)
    solver.addRows(rows, np.full(rows, -highspy.kHighsInf), price, matrix.size, starts, indices, matrix.ravel())
    solver.run()
    solution = np.maximum(np.array(solver.getSolution().col_value), 0) / scale
    return solution[:-1], float(solution[-1])


def _urgency(problem: PackingProblem, boxes_forced: Floats, box_price: float) -> Floats:
    """A bonus for the classes that need the most boxes. Leaving one out of a box costs another box at the end."""
    if not boxes_forced.any():
        return boxes_forced
    weight = (boxes_forced / boxes_forced.max()) ** 4
    return np.asarray(box_price * weight / weight.sum() / problem.most)
