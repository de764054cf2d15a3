"""Fills one node of every offering at once."""

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints
from nodesmith.planning.packing.problem import PackingProblem

SIZE_BIAS = 1.15  # above 1, large pods go first and small ones are left to fill the gaps
BARRED = 1e12


def fill(problem: PackingProblem, offerings: Ints, classes: Ints, left: Floats, values: Floats) -> Floats:
    """Fills a node of each offering with the pods that best suit its free room. Returns [offerings, classes]."""
    need = np.ascontiguousarray(problem.need[classes].T)  # resources first, which is faster to compare
    per_unit = 1 / np.maximum(need, 1e-9)
    appeal = values[classes] ** SIZE_BIAS
    crowding = _crowding_among(problem, classes)
    crowded_out = np.zeros(len(classes)) if crowding is None else crowding.sum(axis=1)
    wanted = np.where(problem.allowed[offerings][:, classes], np.minimum(left, problem.most)[classes], 0.0)
    must_choose = np.asarray((wanted @ need.T > problem.room[offerings]).any(axis=1)) | (crowding is not None)
    taken, nodes = np.where(must_choose[:, None], 0.0, wanted), np.flatnonzero(must_choose)
    # Amounts are whole numbers, so the half keeps an exact fit clear of rounding and a full node clear of zero.
    free, wanted = np.ascontiguousarray(problem.room[offerings[nodes]].T) + 0.5, wanted[nodes]
    rows = np.arange(len(nodes)) * len(classes)
    while True:
        fits = wanted >= 1
        for room, amounts in zip(free[:, :, None], need, strict=True):
            fits &= room >= amounts
        score = (1 / free).T @ need
        np.divide(appeal, score, out=score)
        score *= fits
        choice = score.argmax(axis=1)
        chosen = rows + choice
        going_on = score.take(chosen) > 0
        if not (still_filling := np.count_nonzero(going_on)):
            return taken
        # Half of what fits, so that the mix can still bend towards whichever resource is left over.
        copies, most = np.minimum.reduce(free * per_unit.take(choice, axis=1)), wanted.take(chosen)
        added = np.minimum(np.floor((copies + 1) / 2), most) * going_on
        taken[nodes, choice] += added
        free -= added * need.take(choice, axis=1)
        wanted.put(chosen, most - added)
        if crowding is not None and len(crowded := crowded_out[choice].nonzero()[0]):
            wanted[crowded] -= added[crowded, None] * crowding[choice[crowded]]
        if still_filling < 0.8 * len(nodes):
            nodes, wanted, rows = nodes[going_on], wanted[going_on], rows[:still_filling]
            free = free.compress(going_on, axis=1)


def may_share(problem: PackingProblem, pods: Floats) -> bool:
    """Whether one node may hold these pods, however large it is."""
    crowded = pods.copy()
    for cls, effects in problem.crowding.items():
        if pods[cls]:
            for other, amount in effects.items():
                crowded[other] += pods[cls] * min(amount, BARRED)
    return bool((crowded <= np.minimum(problem.most, BARRED / 2))[pods > 0].all())


def _crowding_among(problem: PackingProblem, classes: Ints) -> Floats | None:
    if not problem.crowding:
        return None
    position = {int(cls): i for i, cls in enumerate(classes)}
    matrix = np.zeros((len(classes), len(classes)))
    for cls, i in position.items():
        for other, amount in problem.crowding.get(cls, {}).items():
            if other in position:
                matrix[i, position[other]] = min(amount, BARRED)
    return matrix if matrix.any() else None
