"""Fewer and larger boxes, where they cost no more, or next to nothing more."""

from collections import defaultdict

import numpy as np

from nodesmith.planning.packing.fill import may_share
from nodesmith.planning.packing.problem import PackedNode, PackingProblem, budget_left, cheapest_holding
from nodesmith.planning.packing.values import TINY

MERGE_CANDIDATES = 24


def merged(problem: PackingProblem, nodes: list[PackedNode]) -> list[PackedNode]:
    """Small boxes are the easier to fill exactly. Within a family, twice the size costs just twice as much."""
    before = np.inf
    while MERGE_CANDIDATES < len(nodes) < before:
        before = len(nodes)
        nodes = _alike_merged(problem, _alike_merged(problem, nodes, 3), 2)
    return _last_merged(problem, nodes)


def enlarged(problem: PackingProblem, nodes: list[PackedNode], worth_of_fewer: float) -> list[PackedNode]:
    """A box that replaces n others may cost n to the power `worth_of_fewer` times as much as they do."""
    for at_once in (4, 3, 2) if len(nodes) > MERGE_CANDIDATES else ():
        nodes = _alike_merged(problem, nodes, at_once, at_once**worth_of_fewer)
    return nodes


def _alike_merged(
    problem: PackingProblem, nodes: list[PackedNode], at_once: int, markup: float = 1
) -> list[PackedNode]:
    """Boxes of one kind, so many at once. Each new box takes the place of its last part."""
    places = defaultdict[int, list[int]](list)
    for place, node in enumerate(nodes):
        places[node.offering].append(place)
    groups = [group for alike in places.values() for group in zip(*[iter(alike)] * at_once, strict=False)]
    if not groups:
        return nodes
    joint = np.array([sum(nodes[place].items for place in group) for group in groups])
    prices = cheapest_holding(problem, joint, np.full(len(problem.budget), np.inf))
    offerings = np.array([nodes[group[0]].offering for group in groups])
    affordable = prices.min(axis=1) < markup * at_once * problem.price[offerings] + TINY
    worthwhile = affordable & (joint <= problem.most).all(axis=1)
    spare = budget_left(problem, nodes)
    kept = dict(enumerate(nodes))
    for i in np.flatnonzero(worthwhile):
        node = PackedNode(int(prices[i].argmin()), joint[i])
        extra_draw = problem.draw[node.offering] - at_once * problem.draw[offerings[i]]
        if (extra_draw <= spare).all() and may_share(problem, node.items):
            spare -= extra_draw
            *others, last = groups[i]
            kept[last] = node
            for place in others:
                del kept[place]
    return list(kept.values())


def _last_merged(problem: PackingProblem, nodes: list[PackedNode]) -> list[PackedNode]:
    """Joins pairs of the last boxes, which are the worst filled, for as long as that costs no more."""
    settled, last = nodes[:-MERGE_CANDIDATES], nodes[-MERGE_CANDIDATES:]
    while len(last) > 1:
        first, second = np.triu_indices(len(last), 1)
        items, offerings = np.array([node.items for node in last]), np.array([node.offering for node in last])
        classes = np.flatnonzero(items.any(axis=0))
        joint = items[:, classes][first] + items[:, classes][second]
        prices = cheapest_holding(problem, joint, np.full(len(problem.budget), np.inf), classes)
        saving = problem.price[offerings[first]] + problem.price[offerings[second]] - prices.min(axis=1)
        saving[(joint > problem.most[classes]).any(axis=1)] = -np.inf
        spare = budget_left(problem, settled + last)
        for pair in np.argsort(-saving, kind="stable")[: np.count_nonzero(saving > -TINY)]:
            a, b = first[pair], second[pair]
            node = PackedNode(int(prices[pair].argmin()), items[a] + items[b])
            extra_draw = problem.draw[node.offering] - problem.draw[offerings[a]] - problem.draw[offerings[b]]
            if (extra_draw <= spare).all() and may_share(problem, node.items):
                last = [*(other for i, other in enumerate(last) if i not in (a, b)), node]
                break
        else:
            break
    return settled + last
