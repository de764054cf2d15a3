"""A packing problem as an integer program: how many boxes of each kind to take, and what they hold between them."""

from typing import NamedTuple

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints
from nodesmith.planning.packing.problem import Problem
from nodesmith.planning.packing.values import TINY

CLOSE_ENOUGH = 0.002
OPTIONS = {
    "output_flag": False,
    "threads": 1,
    "mip_max_nodes": 200,  # a limit on time would make plans differ from run to run
    "mip_rel_gap": CLOSE_ENOUGH,
}


class Variables(NamedTuple):
    """One figure for each variable of a program over K kinds."""

    boxes: Floats
    """[K]"""
    items: Floats
    """[K, C]"""

    @property
    def flat(self) -> Floats:
        return np.append(self.boxes, self.items)


def shares(problem: Problem, kinds: Ints) -> Floats:
    """[R, K, C] How much of a box one item takes."""
    return problem.need.T[:, None] / np.maximum(problem.room[kinds].T[:, :, None], TINY)


def solve(problem: Problem, kinds: Ints, most_boxes: int, cost: Variables, whole: Variables) -> Variables | None:
    """Holds all the items at the least cost, with whole numbers where `whole` is not zero. It ignores crowding."""
    import highspy  # slow to import, and a quiet cluster never needs it

    share = shares(problem, kinds)
    fits = problem.allowed[kinds] & (share <= 1).all(axis=0)
    matrix, most = _rows(problem, kinds, share * fits)
    least = np.append(problem.count, np.full(len(matrix) - len(problem.count), -np.inf))
    upper = Variables(np.full(len(kinds), float(most_boxes)), fits * problem.count).flat
    columns, (row_of, column_of) = np.arange(len(upper)), matrix.nonzero()
    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    for option, setting in OPTIONS.items():
        solver.setOptionValue(option, setting)
    solver.addVars(len(columns), np.zeros(len(columns)), upper)
    solver.changeColsCost(len(columns), columns, cost.flat)
    solver.changeColsIntegrality(len(columns), columns, whole.flat.astype(np.uint8))
    starts = row_of.searchsorted(np.arange(len(matrix)))
    solver.addRows(len(matrix), least, most, len(row_of), starts, column_of, matrix[row_of, column_of])
    solver.run()
    if not (solution := solver.getSolution()).value_valid:
        return None
    values = np.round(solution.col_value)
    return Variables(values[: len(kinds)], values[len(kinds) :].reshape(fits.shape))


def _rows(problem: Problem, kinds: Ints, share: Floats) -> tuple[Floats, Floats]:
    """The matrix and its upper bounds: first every class's count, then the budgets, then each kind's room and caps."""
    classes, own = np.eye(len(problem.count)), np.eye(len(kinds))
    capped = (classes / problem.most)[problem.most < np.inf]
    measures = [*share, *(np.tile(cap, (len(kinds), 1)) for cap in capped)]
    draws = problem.draw[kinds].T / np.maximum(problem.budget, 1)[:, None]
    matrix = np.vstack(
        [
            np.hstack([np.zeros((len(classes), len(kinds))), np.tile(classes, len(kinds))]),
            np.hstack([draws, np.zeros((len(draws), len(kinds) * len(classes)))]),
            *(np.hstack([-own, (own[:, :, None] * taken).reshape(len(kinds), -1)]) for taken in measures),
        ]
    )
    return matrix, np.concatenate([problem.count, np.minimum(problem.budget, 1), np.zeros(len(measures) * len(kinds))])
