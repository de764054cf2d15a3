"""Buys, again and again, the box that holds the most value for its price."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.planning.packing.fill import fill, may_share
from nodesmith.planning.packing.holding import cheapest_holding
from nodesmith.planning.packing.merging import merged
from nodesmith.planning.packing.problem import Box, Problem
from nodesmith.planning.packing.values import TINY, best_suited, class_values, dearest_well_suited

SHORTLIST = 48
REVALUE_BELOW = 0.65
NEARLY_AS_GOOD = 0.995
CONTENDERS = 24
BOXES_PER_REPEAT = 3
LEAST_SHARE = 0.75
FEWER_BOXES = 0.01  # so half as many are worth 0.7% of the price
FEW_ITEMS = 3000  # with these, small boxes are sometimes cheaper after all, and quick to try
# Larger kinds may be poor value, so these shares are always large enough. With more, 100,000 items cost more.
OF_THE_BEST_KIND, OF_THE_LARGEST_GOOD_KIND = 0.25, 0.17


def pack(problem: Problem) -> list[Box]:
    """Items that no box can hold, or that the budgets do not stretch to, are left out."""
    if problem.count.any() and may_share(problem, problem.count):
        prices = cheapest_holding(problem, problem.count[None], problem.budget)[0]
        if prices.min() <= 2 * problem.price.min():  # so no two boxes are cheaper
            return [Box(int(prices.argmin()), problem.count.copy())]
    greedy = _Greedy(problem, LEAST_SHARE)
    rivals = [greedy.run()]
    if greedy.passed_over_kinds and problem.count.sum() <= FEW_ITEMS:
        rivals.append(_Greedy(problem).run())
    if len(problem.budget) and any(_left_in_need(problem, boxes) for boxes in rivals):
        # The budgets ran out, so they and not dollars are what to be thrifty with.
        share = (problem.draw / np.maximum(problem.budget, 1)).max(axis=1)
        dollars = 1e-3 * share.max() * problem.price / max(problem.price.max(), TINY)
        rivals.append(_Greedy(replace(problem, price=share + dollars)).run())
    return min((merged(problem, boxes) for boxes in rivals), key=partial(demerits, problem))


def demerits(problem: Problem, boxes: Sequence[Box]) -> tuple[float, float, float]:
    return _left_in_need(problem, boxes), -packed(boxes), price_of(problem, boxes) * len(boxes) ** FEWER_BOXES


def _left_in_need(problem: Problem, boxes: Sequence[Box]) -> float:
    left = problem.count - sum(box.items for box in boxes)
    return float(np.delete(left, list(problem.welcome_elsewhere)).sum())


def price_of(problem: Problem, boxes: Sequence[Box]) -> float:
    return float(sum(problem.price[box.kind] for box in boxes))


def packed(boxes: Sequence[Box]) -> float:
    return sum(box.items.sum() for box in boxes)


class _Greedy:
    def __init__(self, problem: Problem, least_share: float = 0) -> None:
        self._problem, self._least_share = problem, least_share
        self.passed_over_kinds = False
        self._left = problem.count.copy()
        self._budget = problem.budget.copy()
        self._boxes: list[Box] = []
        self._spent = 0.0
        self._merit = np.full(len(problem.price), np.inf)
        """For each kind, its value for its price when it was last filled. That falls as the best items run out."""
        self._best_ending: tuple[float, int, Box] | None = None

    def run(self) -> list[Box]:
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
            if cost <= self._spent + TINY or _left_in_need(self._problem, self._boxes):
                return [*self._boxes[:bought], last]
        return self._boxes

    def _consider_ending(self) -> None:
        """One box for all that is left may be poor value, and still cheaper than going on."""
        problem = self._problem
        if (self._left @ problem.need > problem.room.max(axis=0)).any() or not may_share(problem, self._left):
            return
        prices = cheapest_holding(problem, self._left[None], self._budget)[0]
        cost = self._spent + prices.min()
        if cost < (self._best_ending[0] - TINY if self._best_ending else np.inf):
            self._best_ending = cost, len(self._boxes), Box(int(prices.argmin()), self._left.copy())

    def _buy_best(self, values: Floats, *, thorough: bool) -> bool:
        problem = self._problem
        kinds = np.flatnonzero((problem.draw <= self._budget).all(axis=1))
        live = np.flatnonzero((self._left > 0) & problem.allowed[kinds].any(axis=0))
        if not len(live):
            return False
        classes = self._shortlist(live, values)
        kinds = kinds[problem.allowed[np.ix_(kinds, classes)].any(axis=1)]
        if not thorough:
            kinds = self._large_enough(kinds, values)
            contenders = max(CONTENDERS, np.count_nonzero(self._merit[kinds] == np.inf))
            kinds = kinds[np.argsort(-self._merit[kinds], kind="stable")[:contenders]]
        portion = self._left if thorough else self._left // self._repeats(kinds, classes)
        loads = fill(problem, kinds, classes, portion, values)
        self._merit[kinds] = loads @ values[classes] / (problem.price[kinds] + TINY)
        loads = loads[np.argsort(-self._merit[kinds], kind="stable")[:CONTENDERS]]
        prices = cheapest_holding(problem, loads, self._budget, classes)
        worth = loads @ values[classes]
        merit = worth / (prices.min(axis=1) + TINY)
        good = np.flatnonzero((merit >= NEARLY_AS_GOOD * merit.max()) & (worth > 0))
        # Between equal bargains the fuller box wins, which makes for fewer nodes.
        for i in good[np.lexsort((-worth[good], -np.round(merit[good] / max(merit.max(), TINY), 4)))]:
            items = np.zeros(len(self._left))
            items[classes] = loads[i]
            self._repeat(Box(int(prices[i].argmin()), items))
        return len(good) > 0

    def _large_enough(self, kinds: Ints, values: Floats) -> Ints:
        """Where pods that keep apart force a number of boxes, each should carry about its share of all that is left.

        Else they get the smallest boxes to themselves, and the other pods need as many again.
        """
        problem = self._problem
        if not (self._least_share and (forced := np.ceil(self._left / problem.most).max())):
            return kinds
        best, largest = problem.price[best_suited(problem, self._left)], dearest_well_suited(problem, self._left)
        enough = max(OF_THE_BEST_KIND * best, OF_THE_LARGEST_GOOD_KIND * largest)
        large: Mask = problem.price[kinds] >= min(self._least_share * (values @ self._left) / forced, enough)
        if large.all() or not large.any():
            return kinds
        self.passed_over_kinds = True
        return kinds[large]

    def _repeats(self, kinds: Ints, classes: Ints) -> int:
        """While much is left, a box takes only a portion of each class, so that it can be bought several times."""
        problem = self._problem
        boxes = (self._left[classes] @ problem.need[classes] / np.maximum(problem.room[kinds].max(axis=0), 1)).max()
        return max(1, int(boxes / BOXES_PER_REPEAT))

    def _shortlist(self, live: Ints, values: Floats) -> Ints:
        """The classes with most value in all, the largest, the smallest, and those that need the most boxes."""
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

    def _repeat(self, box: Box) -> None:
        present, draw = box.items > 0, self._problem.draw[box.kind]
        affordable = (self._budget[draw > 0] // draw[draw > 0]).min(initial=np.inf)
        times = int(min((self._left[present] // box.items[present]).min(), affordable))
        if times > 1:  # the last copy may be where one larger box should have ended it
            self._buy(box, times - 1)
            self._consider_ending()
        if times:
            self._buy(box, 1)

    def _buy(self, box: Box, times: int) -> None:
        self._left -= times * box.items
        self._budget -= times * self._problem.draw[box.kind]
        self._spent += times * self._problem.price[box.kind]
        self._boxes += [box] * times
