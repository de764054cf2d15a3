"""Chooses, of several packings, the one that costs least once kube-scheduler has placed the pods in its own way."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints, numbered
from nodesmith.planning.packing.greedy import FEWER_NODES, enlarged, pack, packed, price_of
from nodesmith.planning.packing.problem import (
    TINY,
    PackedNode,
    Packer,
    PackingProblem,
    allowance,
    best_suited,
    budget_left,
    cheapest_holding,
    undominated,
)

REPLAYED = range(30, 10_001)
"""Numbers of pods. With fewer, one replay says little about the next."""
SAME_SHAPE = 1.2  # the ratio within which memory for each CPU counts as the same
CLEARLY_FEWER = 0.9
MANY_UNUSED = 5  # fewer are not worth another round of launches
STEPS = 500  # with more pods than this, a replay places several at a step
SPREAD_WEIGHT, SPREAD_BASE = 2, 6  # for kube-scheduler's default topology spread
MANY_CLASSES = 1000  # with more, packing each size by itself is slow
ENOUGH_GROUPS = 300
SIZE_RATIOS = (1.02, 1.05, 1.1, 1.2, 1.35)
"""By how much the sizes in a group may differ. The first that leaves few enough groups is taken."""


def pack_for_the_scheduler(problem: PackingProblem) -> list[PackedNode]:
    """Packs for pods that nothing steers. A tight mix of shapes, filled blindly, leaves some needing more nodes."""
    coarse = pack_coarsely(problem, pack_for_the_scheduler)
    tight = pack(problem) if coarse is None else coarse
    if len(tight) < 2:
        return tight

    def will_do(nodes: Sequence[PackedNode]) -> bool:
        return packed(nodes) >= packed(tight) and bool((budget_left(problem, nodes) >= 0).all())

    plain = [nodes for nodes in [first_fit(problem)] if will_do(nodes)]
    if coarse or int(packed(tight)) not in REPLAYED:
        return min([tight, *plain], key=lambda nodes: round(price_of(problem, nodes), 9))
    candidates = [tight, *filter(will_do, _of_one_shape(problem)), *plain]
    limit = min((price_of(problem, nodes) for nodes in plain), default=np.inf) + TINY
    candidates = [nodes for nodes in candidates if price_of(problem, nodes) <= limit]
    best = min(candidates, key=lambda nodes: _price_after_replay(problem, nodes)) if candidates[1:] else candidates[0]
    fewer = enlarged(problem, best, FEWER_NODES)
    if len(fewer) <= CLEARLY_FEWER * len(best) and price_of(problem, fewer) <= limit:
        best = min(best, fewer, key=lambda nodes: _price_after_replay(problem, nodes) * len(nodes) ** FEWER_NODES)
    return _unused_first(problem, best)


def _unused_first(problem: PackingProblem, nodes: list[PackedNode]) -> list[PackedNode]:
    """Marks the nodes that would stay empty if all joined together and small pods came first, where those are many.

    The scheduler sends small pods to large nodes, which it finds emptier. The large pods then fit none of the rest.
    """
    if len(nodes) <= MANY_UNUSED:
        return nodes
    unused = replay(problem, nodes, np.lexsort(problem.need.T[::-1])).sum(axis=1) == 0
    if unused.sum() < max(MANY_UNUSED, (1 - CLEARLY_FEWER) * len(nodes)):
        return nodes
    return [replace(node, goes_first=first) for node, first in zip(nodes, unused.tolist(), strict=True)]


def _of_one_shape(problem: PackingProblem) -> Iterator[list[PackedNode]]:
    """A packing with the same memory for each CPU in every node, where it matters little which pods get which."""
    room = np.maximum(problem.room, TINY)
    shape = np.log(room[:, 1] / room[:, 0])
    alike = np.abs(shape - shape[best_suited(problem, problem.count)]) < np.log(SAME_SHAPE)
    offerings = np.flatnonzero(alike | problem.allowed[:, ~problem.allowed[alike].any(axis=0)].any(axis=1))
    if len(offerings) < len(room):
        parts = {name: getattr(problem, name)[offerings] for name in ("room", "price", "allowed", "draw")}
        yield [PackedNode(int(offerings[node.offering]), node.pods) for node in pack(replace(problem, **parts))]


def _price_after_replay(problem: PackingProblem, nodes: Sequence[PackedNode]) -> float:
    rest = replace(problem, count=left_pending(problem, nodes), draw=problem.draw[:, :0], budget=problem.budget[:0])
    return price_of(problem, [*nodes, *pack(rest)])


def left_pending(problem: PackingProblem, nodes: Sequence[PackedNode]) -> Floats:
    """How many of each class kube-scheduler would leave pending, in an order that is arbitrary but always the same."""
    taken = replay(problem, nodes, np.random.default_rng(0).permutation(len(problem.count)))
    return np.asarray(np.sum([node.pods for node in nodes], axis=0) - taken.sum(axis=0))


def replay(problem: PackingProblem, nodes: Sequence[PackedNode], order: Ints) -> Floats:
    """The pods, as [nodes, C], that kube-scheduler would give each node, by sending each pod to the emptiest.

    Classes arrive one after another, in the order given. The scores are the default profile's for room, balance and
    spreading, with CPU and memory as the first resources.
    """
    offerings = np.array([node.offering for node in nodes])
    free = problem.room[offerings].T.copy()
    per_unit, allowed = 1 / np.maximum(free[:2], 1), problem.allowed[offerings].T
    taken = np.zeros((len(problem.count), len(nodes)))
    left = np.sum([node.pods for node in nodes], axis=0)
    at_once, host_weight = max(1, int(left.sum() // STEPS)), math.log(len(nodes) + 2)
    for cls in order.tolist():
        need, siblings, placed = problem.need[cls][:, None], taken[cls], 0
        most = np.where(allowed[cls], allowance(problem, taken.T, cls), 0)
        while left[cls]:
            after = free - need
            open_ = ((after >= 0).all(axis=0) & (siblings + 1 <= most)).nonzero()[0]
            if not len(open_):
                break
            # Least allocated plus balanced allocation comes to the free share of the scarcer resource.
            score = (after[:2] * per_unit).min(axis=0)[open_]
            score -= crowding_penalty(siblings[open_] * host_weight, placed)
            chosen = open_[(-score).argsort(kind="stable")[: int(min(at_once, left[cls]))]]
            free[:, chosen] = after[:, chosen]
            siblings[chosen] += 1
            left[cls] -= len(chosen)
            placed += len(chosen)
    return taken.T


def crowding_penalty(weights: Floats, placed: int) -> Floats:
    """What default spreading takes off each node's score, given the weight of the siblings there and their number."""
    return np.asarray(SPREAD_WEIGHT * weights / (weights.max() + placed + SPREAD_BASE))


def first_fit(problem: PackingProblem) -> list[PackedNode]:
    """Packs by first-fit decreasing, where a node grows while any offering would hold it. No plan may cost more.

    It sorts by the first resource and then the second, ignores the budgets, and leaves out what no node can hold.
    """
    offerings = _largest(problem)
    allowed, empty = problem.allowed[offerings], problem.room[offerings]
    taken = np.zeros((0, len(problem.count)))
    free = np.zeros((0, *empty.shape))  # [nodes, offerings, resources]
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
    prices = cheapest_holding(problem, taken, np.inf)
    return [PackedNode(int(own.argmin()), pods) for own, pods in zip(prices, taken, strict=True)]


def _largest(problem: PackingProblem) -> Ints:
    """The offerings that no other matches both in room and in the classes that it allows."""
    _, columns = np.unique(np.packbits(problem.allowed, axis=0), axis=1, return_index=True)
    merits = np.column_stack([problem.room, problem.allowed[:, columns]])
    return undominated(-(problem.room / np.maximum(problem.room.max(axis=0), 1)).sum(axis=1), merits)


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
    for ratio in SIZE_RATIOS:
        groups = _numbered(np.column_stack([sorts, np.ceil(np.log1p(problem.need) / np.log(ratio))]))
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
