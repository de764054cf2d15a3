"""Fewer and larger nodes, where they cost no more, or next to nothing more."""

from collections import defaultdict

import numpy as np

from nodesmith.planning.packing.problem import PackedNode, PackingProblem, budget_left, cheapest_holding, may_share
from nodesmith.planning.packing.values import TINY

MERGE_CANDIDATES = 24  # every pair of these is tried


def merged(problem: PackingProblem, nodes: list[PackedNode]) -> list[PackedNode]:
    """Joins nodes where that costs no more. Within a family, twice the size costs just twice as much."""
    before = np.inf
    while MERGE_CANDIDATES < len(nodes) < before:
        before = len(nodes)
        nodes = _alike_merged(problem, _alike_merged(problem, nodes, 3), 2)
    return _last_merged(problem, nodes)


def enlarged(problem: PackingProblem, nodes: list[PackedNode], worth_of_fewer: float) -> list[PackedNode]:
    """Joins nodes at a premium: one that replaces n may cost n to the power `worth_of_fewer` times their price."""
    for at_once in (4, 3, 2) if len(nodes) > MERGE_CANDIDATES else ():
        nodes = _alike_merged(problem, nodes, at_once, at_once**worth_of_fewer)
    return nodes


def _alike_merged(
    problem: PackingProblem, nodes: list[PackedNode], at_once: int, markup: float = 1
) -> list[PackedNode]:
    """Joins nodes of one offering, so many at once. Each new node takes the place of its last part."""
    places = defaultdict[int, list[int]](list)
    for place, node in enumerate(nodes):
        places[node.offering].append(place)
    groups = [group for alike in places.values() for group in zip(*[iter(alike)] * at_once, strict=False)]
    if not groups:
        return nodes
    joint = np.array([sum(nodes[place].pods for place in group) for group in groups])
    prices = cheapest_holding(problem, joint, np.inf)
    offerings = np.array([nodes[group[0]].offering for group in groups])
    affordable = prices.min(axis=1) < markup * at_once * problem.price[offerings] + TINY
    worthwhile = affordable & (joint <= problem.most).all(axis=1)
    left = budget_left(problem, nodes)
    kept = dict(enumerate(nodes))
    for i in np.flatnonzero(worthwhile):
        node = PackedNode(int(prices[i].argmin()), joint[i])
        extra_draw = problem.draw[node.offering] - at_once * problem.draw[offerings[i]]
        if (extra_draw <= left).all() and may_share(problem, node.pods):
            left -= extra_draw
            *others, last = groups[i]
            kept[last] = node
            for place in others:
                del kept[place]
    return list(kept.values())


def _last_merged(problem: PackingProblem, nodes: list[PackedNode]) -> list[PackedNode]:
    """Joins pairs of the last nodes, which are the worst filled, for as long as that costs no more."""
    settled, last = nodes[:-MERGE_CANDIDATES], nodes[-MERGE_CANDIDATES:]
    while len(last) > 1:
        first, second = np.triu_indices(len(last), 1)
        pods, offerings = np.array([node.pods for node in last]), np.array([node.offering for node in last])
        classes = np.flatnonzero(pods.any(axis=0))
        joint = pods[:, classes][first] + pods[:, classes][second]
        prices = cheapest_holding(problem, joint, np.inf, classes)
        saving = problem.price[offerings[first]] + problem.price[offerings[second]] - prices.min(axis=1)
        saving[(joint > problem.most[classes]).any(axis=1)] = -np.inf
        left = budget_left(problem, settled + last)
        for pair in np.argsort(-saving, kind="stable")[: np.count_nonzero(saving > -TINY)]:
            a, b = first[pair], second[pair]
            node = PackedNode(int(prices[pair].argmin()), pods[a] + pods[b])
            extra_draw = problem.draw[node.offering] - problem.draw[offerings[a]] - problem.draw[offerings[b]]
            if (extra_draw <= left).all() and may_share(problem, node.pods):
                last = [*(other for i, other in enumerate(last) if i not in (a, b)), node]
                break
        else:
            break
    return settled + last
