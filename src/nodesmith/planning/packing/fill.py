"""Fills one box of every kind at once."""

import numpy as np

from nodesmith.cluster.market import Floats, Ints
from nodesmith.planning.packing.problem import Problem

SIZE_BIAS = 1.15  # above 1, large items go first and small ones are left to fill the gaps
BARRED = 1e12


def fill(problem: Problem, kinds: Ints, classes: Ints, left: Floats, values: Floats) -> Floats:
    """[kinds, classes] What each box ends up with, when it keeps taking the item that best suits its free room."""
    need = problem.need[classes]
    per_unit = 1 / np.maximum(need, 1e-9)
    appeal = values[classes] ** SIZE_BIAS
    crowding = _crowding_among(problem, classes)
    crowded_out = np.zeros(len(classes)) if crowding is None else crowding.sum(axis=1)
    taken = np.zeros((len(kinds), len(classes)))
    boxes = np.arange(len(kinds))
    # Amounts are whole numbers, so the half keeps an exact fit clear of rounding and a full box clear of zero.
    free = problem.room[kinds] + 0.5
    wanted = np.where(problem.allowed[np.ix_(kinds, classes)], np.minimum(left, problem.most)[classes], 0.0)
    rows, need_by_resource = boxes, np.ascontiguousarray(need.T)
    while True:
        fits = wanted >= 1
        for resource, amounts in enumerate(need_by_resource):
            fits &= free[:, resource, None] >= amounts
        score = (1 / free) @ need_by_resource
        np.divide(appeal, score, out=score)
        score *= fits
        choice = score.argmax(axis=1)
        chosen = rows * len(classes) + choice
        going_on = score.take(chosen) > 0
        if not (still_filling := np.count_nonzero(going_on)):
            return taken
        # Half of what fits, so that the mix can still bend towards whichever resource is left over.
        copies = (free * per_unit.take(choice, axis=0)).min(axis=1)
        added = np.minimum(np.floor((copies + 1) / 2), wanted.take(chosen)) * going_on
        taken[boxes, choice] += added
        free -= added[:, None] * need.take(choice, axis=0)
        wanted[rows, choice] -= added
        if crowding is not None and len(crowded := crowded_out[choice].nonzero()[0]):
            wanted[crowded] -= added[crowded, None] * crowding[choice[crowded]]
        if still_filling < 0.8 * len(boxes):
            boxes, free, wanted, rows = boxes[going_on], free[going_on], wanted[going_on], rows[:still_filling]


def may_share(problem: Problem, items: Floats) -> bool:
    """Whether one box may hold these items, however large it is."""
    crowded = items.copy()
    for cls, effects in problem.crowding.items():
        if items[cls]:
            for other, amount in effects.items():
                crowded[other] += items[cls] * min(amount, BARRED)
    return bool((crowded <= np.minimum(problem.most, BARRED / 2))[items > 0].all())


def _crowding_among(problem: Problem, classes: Ints) -> Floats | None:
    if not problem.crowding:
        return None
    position = {int(cls): i for i, cls in enumerate(classes)}
    matrix = np.zeros((len(classes), len(classes)))
    for cls, i in position.items():
        for other, amount in problem.crowding.get(cls, {}).items():
            if other in position:
                matrix[i, position[other]] = min(amount, BARRED)
    return matrix if matrix.any() else None
