"""First-fit decreasing: a box grows for as long as any kind would hold it. No plan may cost more than this one."""

from functools import reduce

import numpy as np

from nodesmith.cluster.offerings import Ints
from nodesmith.planning.packing.problem import PackedNode, PackingProblem, allowance, cheapest_holding, undominated


def first_fit(problem: PackingProblem) -> list[PackedNode]:
    """By the first resource, and then the second. It ignores the budgets, and leaves out what no box can hold."""
    offerings = _largest(problem)
    allowed, empty = problem.allowed[offerings], problem.room[offerings]
    taken = np.zeros((0, len(problem.count)))
    free = np.zeros((0, *empty.shape))  # [boxes, kinds, resources]
    possible = np.zeros((0, len(offerings)), dtype=np.bool_)
    for cls in np.lexsort(-problem.need.T[::-1]).tolist():
        need, left = problem.need[cls], problem.count[cls]
        if not (left and allowed[:, cls].any()):
            continue
        asked = need > 0
        fitting = reduce(np.minimum, (free[:, :, resource] / need[resource] for resource in asked.nonzero()[0]))
        copies = np.floor((fitting * (possible & allowed[:, cls])).max(axis=1))  # many times faster than //
        copies = np.minimum(copies, allowance(problem, taken, cls))
        if (short := left - copies.sum()) > 0:
            each = min((empty[allowed[:, cls]][:, asked] // need[asked]).min(axis=1).max(), problem.most[cls])
            more = int(-(-short // each))
            copies = np.append(copies, np.full(more, each))
            taken = np.vstack([taken, np.zeros((more, taken.shape[1]))])
            free = np.concatenate([free, np.broadcast_to(empty, (more, *empty.shape))])
            possible = np.vstack([possible, np.ones((more, len(offerings)), dtype=np.bool_)])
        added = np.minimum(copies, np.maximum(left - (copies.cumsum() - copies), 0))
        nodes = added.nonzero()[0]
        taken[nodes, cls] = added[nodes]
        free[nodes] -= added[nodes, None, None] * need
        possible[nodes] &= allowed[:, cls] & (free[nodes] >= 0).all(axis=2)
    prices = cheapest_holding(problem, taken, np.full(len(problem.budget), np.inf))
    return [PackedNode(int(own.argmin()), items) for own, items in zip(prices, taken, strict=True)]


def _largest(problem: PackingProblem) -> Ints:
    """The kinds that no other matches both in room and in the classes that it allows."""
    _, columns = np.unique(np.packbits(problem.allowed, axis=0), axis=1, return_index=True)
    merits = np.column_stack([problem.room, problem.allowed[:, columns]])
    return undominated(-(problem.room / np.maximum(problem.room.max(axis=0), 1)).sum(axis=1), merits)
