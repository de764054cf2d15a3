"""What it is worth to pack one pod of each class, in dollars an hour."""

from typing import Any

import numpy as np

from nodesmith.cluster.offerings import Floats
from nodesmith.planning.packing.problem import PackingProblem

SHADOW_WEIGHT = 0.7  # in a pod's value; the rest is its share of a node, which shows awkward sizes
ABOUT_AS_GOOD = 1.01
TINY = 1e-9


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
