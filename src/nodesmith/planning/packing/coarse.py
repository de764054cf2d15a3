"""Packs thousands of sizes as a few hundred average ones, and then puts right the nodes that overflow."""

from collections import deque
from dataclasses import replace

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints, numbered
from nodesmith.planning.packing.problem import PackedNode, Packer, PackingProblem, budget_left

MANY_CLASSES = 1000  # with more, packing each size by itself is slow
ENOUGH_GROUPS = 300
STEPS = (1.02, 1.05, 1.1, 1.2, 1.35)
"""By how much the sizes in a group may differ. The first that leaves few enough groups is taken."""


def pack_coarsely(problem: PackingProblem, packer: Packer) -> list[PackedNode] | None:
    """Packs similar sizes as one. Returns None if the classes are few or have little in common, or if nothing fits."""
    if len(problem.count) <= MANY_CLASSES:
        return None
    group_of = _groups(problem)
    if group_of.max() >= len(group_of) / 2:
        return None
    queues = [deque[int]() for _ in range(group_of.max() + 1)]
    # In any order but that of size, so that a node gets about the average.
    for cls in np.random.default_rng(0).permutation(len(group_of)).tolist():
        queues[group_of[cls]].extend([cls] * int(problem.count[cls]))
    nodes, left = [], problem.count.copy()
    for node in packer(_averaged(problem, group_of)):
        groups = np.repeat(np.arange(len(queues)), node.pods.astype(np.int64))
        pods = _trimmed(problem, np.array([queues[group].popleft() for group in groups]), problem.room[node.offering])
        nodes.append(PackedNode(node.offering, np.bincount(pods, minlength=len(left)).astype(np.float64)))
        left -= nodes[-1].pods
    budget = budget_left(problem, nodes)
    return nodes + _pack_the_rest(replace(problem, count=left, budget=budget), packer) if nodes else None


def _groups(problem: PackingProblem) -> Ints:
    """A number for each class, shared by those of about one size that have no host rules and the same offerings."""
    particular = problem.most < np.inf
    particular[list(problem.crowding)] = True
    barred = ~problem.allowed
    for resource in range(problem.need.shape[1]):
        barred &= problem.need[:, resource] <= problem.room[:, resource, None]
    sorts = _numbered(np.packbits(barred, axis=0).T)
    sorts[particular] = -1 - np.flatnonzero(particular)
    for step in STEPS:
        groups = _numbered(np.column_stack([sorts, np.ceil(np.log1p(problem.need) / np.log(step))]))
        if groups.max() < ENOUGH_GROUPS + particular.sum():
            break
    return groups


def _numbered(rows: np.typing.NDArray[np.generic]) -> Ints:
    return numbered(row.tobytes() for row in rows)[0]


def _averaged(problem: PackingProblem, group_of: Ints) -> PackingProblem:
    order = np.argsort(group_of, kind="stable")
    starts = np.flatnonzero(np.diff(group_of[order], prepend=-1))
    count = np.add.reduceat(problem.count[order], starts)
    asked = np.add.reduceat((problem.need * problem.count[:, None])[order], starts)
    return replace(
        problem,
        need=np.where(count[:, None] > 0, np.ceil(asked / np.maximum(count[:, None], 1)), problem.need[order[starts]]),
        count=count,
        most=problem.most[order[starts]],
        allowed=np.logical_and.reduceat(problem.allowed[:, order], starts, axis=1),
        crowding={
            int(group_of[cls]): {int(group_of[other]): amount for other, amount in effects.items()}
            for cls, effects in problem.crowding.items()
        },
        welcome_elsewhere=frozenset(group_of.tolist()).difference(np.delete(group_of, list(problem.welcome_elsewhere))),
    )


def _trimmed(problem: PackingProblem, pods: Ints, room: Floats) -> Ints:
    """Takes out the smallest pod that ends the overflow or, while none would, the one that does most about it."""
    while (over := problem.need[pods].sum(axis=0) - room).max() > 0:
        relief = (problem.need[pods][:, over > 0] / over[over > 0]).min(axis=1)
        size = (problem.need[pods] / np.maximum(room, 1)).max(axis=1)
        pods = np.delete(pods, np.where(relief >= 1, size, np.inf).argmin() if relief.max() >= 1 else relief.argmax())
    return pods


def _pack_the_rest(problem: PackingProblem, packer: Packer) -> list[PackedNode]:
    live = np.flatnonzero(problem.count)
    column = {cls: number for number, cls in enumerate(live.tolist())}
    crowding = {
        column[cls]: {column[other]: amount for other, amount in effects.items() if other in column}
        for cls, effects in problem.crowding.items()
        if cls in column
    }
    parts = {name: getattr(problem, name)[live] for name in ("need", "count", "most")}
    welcome = frozenset(column[cls] for cls in problem.welcome_elsewhere if cls in column)
    rest = replace(problem, allowed=problem.allowed[:, live], crowding=crowding, welcome_elsewhere=welcome, **parts)
    nodes = packer(rest) if len(live) else []
    classes = len(problem.count)
    return [PackedNode(node.offering, np.bincount(live, node.pods, classes).astype(np.float64)) for node in nodes]
