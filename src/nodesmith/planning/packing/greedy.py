"""The greedy packer: it keeps buying the node that holds the most value for its price, and then joins small nodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.planning.packing.problem import (
    BARRED,
    TINY,
    PackedNode,
    PackingProblem,
    best_suited,
    budget_left,
    cheapest_holding,
    class_values,
    largest_well_suited,
    may_share,
)

SHORTLIST = 48  # classes tried at a step, to bound its time
REVALUE_BELOW = 0.65  # the values are worked out again once this share of the worth is left
NEARLY_AS_GOOD = 0.995  # nodes this close to the best are bought in the same step
CONTENDERS = 24  # offerings filled at a step, to bound its time
NODES_PER_REPEAT = 3
LEAST_SHARE = 0.75  # of an even share of the pods, where rules force a number of nodes
FEWER_NODES = 0.01  # so half as many are worth 0.7% of the price, since each claim costs API writes
FEW_PODS = 3000  # with these, small nodes are sometimes cheaper after all, and quick to try
# Larger offerings may be poor value, so these shares are always large enough. With more, 100,000 pods cost more.
OF_THE_BEST, OF_THE_LARGEST_GOOD = 0.25, 0.17
SIZE_BIAS = 1.15  # above 1, large pods go first and small ones are left to fill the gaps
MERGE_CANDIDATES = 24  # every pair of these is tried


def pack(problem: PackingProblem) -> list[PackedNode]:
    """Packs the pods cheaply, leaving out those that no node can hold or that the budgets do not stretch to."""
    if problem.count.any() and may_share(problem, problem.count):
        prices = cheapest_holding(problem, problem.count[None], problem.budget)[0]
        if prices.min() <= 2 * problem.price.min():  # so no two nodes are cheaper
            return [PackedNode(int(prices.argmin()), problem.count.copy())]
    greedy = _Greedy(problem, LEAST_SHARE)
    rivals = [greedy.run()]
    if greedy.passed_over_offerings and problem.count.sum() <= FEW_PODS:
        rivals.append(_Greedy(problem).run())
    if len(problem.budget) and any(_left_in_need(problem, nodes) for nodes in rivals):
        # The budgets ran out, so they and not dollars are what to be thrifty with.
        share = (problem.draw / np.maximum(problem.budget, 1)).max(axis=1)
        dollars = 1e-3 * share.max() * problem.price / max(problem.price.max(), TINY)
        rivals.append(_Greedy(replace(problem, price=share + dollars)).run())
    return min((merged(problem, nodes) for nodes in rivals), key=partial(badness, problem))


def badness(problem: PackingProblem, nodes: Sequence[PackedNode]) -> tuple[float, float, float]:
    """A key that sorts packings, the best first."""
    return _left_in_need(problem, nodes), -packed(nodes), price_of(problem, nodes) * len(nodes) ** FEWER_NODES


def _left_in_need(problem: PackingProblem, nodes: Sequence[PackedNode]) -> float:
    left = problem.count - sum(node.pods for node in nodes)
    return float(np.delete(left, list(problem.welcome_elsewhere)).sum())


def price_of(problem: PackingProblem, nodes: Sequence[PackedNode]) -> float:
    return float(sum(problem.price[node.offering] for node in nodes))


def packed(nodes: Sequence[PackedNode]) -> float:
    return sum(node.pods.sum() for node in nodes)


class _Greedy:
    """One run of the greedy packer."""

    def __init__(self, problem: PackingProblem, least_share: float = 0) -> None:
        self._problem, self._least_share = problem, least_share
        self.passed_over_offerings = False
        self._left = problem.count.copy()
        self._budget = problem.budget.copy()
        self._nodes: list[PackedNode] = []
        self._spent = 0.0
        self._merit = np.full(len(problem.price), np.inf)
        """For each offering, its value for its price when it was last filled. That falls as the best pods run out."""
        self._best_ending: tuple[float, int, PackedNode] | None = None

    def run(self) -> list[PackedNode]:
        values, worth = self._left, np.inf
        while self._left.any():
            if values @ self._left < REVALUE_BELOW * worth:
                values = class_values(self._problem, self._left)
                worth = float(values @ self._left)
                self._merit[:] = np.inf
            self._consider_ending()
            if not self._buy_best(values, thorough=False) and not self._buy_best(values, thorough=True):
                break
        if self._best_ending is not None:
            cost, bought, last = self._best_ending
            if cost <= self._spent + TINY or _left_in_need(self._problem, self._nodes):
                return [*self._nodes[:bought], last]
        return self._nodes

    def _consider_ending(self) -> None:
        """Notes one node for all that is left, which may be poor value and still cheaper than going on."""
        problem = self._problem
        if (self._left @ problem.need > problem.room.max(axis=0)).any() or not may_share(problem, self._left):
            return
        prices = cheapest_holding(problem, self._left[None], self._budget)[0]
        cost = self._spent + prices.min()
        if cost < (self._best_ending[0] - TINY if self._best_ending else np.inf):
            self._best_ending = cost, len(self._nodes), PackedNode(int(prices.argmin()), self._left.copy())

    def _buy_best(self, values: Floats, *, thorough: bool) -> bool:
        problem = self._problem
        offerings = np.flatnonzero((problem.draw <= self._budget).all(axis=1))
        live = np.flatnonzero((self._left > 0) & problem.allowed[offerings].any(axis=0))
        if not len(live):
            return False
        classes = self._shortlist(live, values)
        offerings = offerings[problem.allowed[np.ix_(offerings, classes)].any(axis=1)]
        if not thorough:
            offerings = self._large_enough(offerings, values)
            contenders = max(CONTENDERS, np.count_nonzero(self._merit[offerings] == np.inf))
            offerings = offerings[np.argsort(-self._merit[offerings], kind="stable")[:contenders]]
        portion = self._left if thorough else self._left // self._repeats(offerings, classes)
        loads = fill(problem, offerings, classes, portion, values)
        self._merit[offerings] = loads @ values[classes] / (problem.price[offerings] + TINY)
        loads = loads[np.argsort(-self._merit[offerings], kind="stable")[:CONTENDERS]]
        prices = cheapest_holding(problem, loads, self._budget, classes)
        worth = loads @ values[classes]
        merit = worth / (prices.min(axis=1) + TINY)
        good = np.flatnonzero((merit >= NEARLY_AS_GOOD * merit.max()) & (worth > 0))
        # At equal value for the price the fuller node wins, which makes for fewer nodes.
        for i in good[np.lexsort((-worth[good], -np.round(merit[good] / max(merit.max(), TINY), 4)))]:
            pods = np.zeros(len(self._left))
            pods[classes] = loads[i]
            self._repeat(PackedNode(int(prices[i].argmin()), pods))
        return len(good) > 0

    def _large_enough(self, offerings: Ints, values: Floats) -> Ints:
        """The offerings that can carry an even share of what is left, where pods that keep apart force many nodes.

        Else they get the smallest nodes to themselves, and the other pods need as many again.
        """
        problem = self._problem
        if not (self._least_share and (forced := np.ceil(self._left / problem.most).max())):
            return offerings
        best, largest = problem.price[best_suited(problem, self._left)], largest_well_suited(problem, self._left)
        enough = max(OF_THE_BEST * best, OF_THE_LARGEST_GOOD * largest)
        large: Mask = problem.price[offerings] >= min(self._least_share * (values @ self._left) / forced, enough)
        if large.all() or not large.any():
            return offerings
        self.passed_over_offerings = True
        return offerings[large]

    def _repeats(self, offerings: Ints, classes: Ints) -> int:
        """How many times a node should be repeatable. While much is left, it takes only that portion of each class."""
        problem = self._problem
        nodes = (self._left[classes] @ problem.need[classes] / np.maximum(problem.room[offerings].max(axis=0), 1)).max()
        return max(1, int(nodes / NODES_PER_REPEAT))

    def _shortlist(self, live: Ints, values: Floats) -> Ints:
        """The classes with most value in all, the largest, the smallest, and those that need the most nodes."""
        if len(live) <= SHORTLIST:
            return live
        value, left = values[live], self._left[live]
        forced = left / self._problem.most[live]
        by_size = np.argsort(value, kind="stable")
        picks = (
            np.argsort(-value * left, kind="stable")[: SHORTLIST // 2],
            by_size[: SHORTLIST // 4],
            by_size[-SHORTLIST // 4 :],
            np.argsort(-forced, kind="stable")[: min(SHORTLIST, np.count_nonzero(forced))],
        )
        return live[np.unique(np.concatenate(picks))]

    def _repeat(self, node: PackedNode) -> None:
        present, draw = node.pods > 0, self._problem.draw[node.offering]
        affordable = (self._budget[draw > 0] // draw[draw > 0]).min(initial=np.inf)
        times = int(min((self._left[present] // node.pods[present]).min(), affordable))
        if times > 1:  # the last copy may be where one larger node should have ended it
            self._buy(node, times - 1)
            self._consider_ending()
        if times:
            self._buy(node, 1)

    def _buy(self, node: PackedNode, times: int) -> None:
        self._left -= times * node.pods
        self._budget -= times * self._problem.draw[node.offering]
        self._spent += times * self._problem.price[node.offering]
        self._nodes += [node] * times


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
