"""What a page draws: charts over time in a box of 1,000 by 100, and the nodes before and after."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import Reason
from nodesmith.cluster.totals import CpuAndMemory

WIDTH, HEIGHT = 1000, 100
_TIME_STEPS = (1, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY = 86400


class StepChart(NamedTuple):
    """The line and the axes of a chart over time."""

    line: str  # an SVG path
    levels: list[tuple[float, float]]  # each value on the upright axis, with its height as a percentage
    times: list[tuple[str, float]]  # each label on the time axis, with its distance from the left as a percentage
    first: float
    peak: float
    last: float
    other: str = ""  # the path of a line to compare it with


Points = Sequence[tuple[float, float]]


def step_chart(points: Points, seconds: float, *, whole: bool = False, other: Points = (), top: float = 0) -> StepChart:
    """Draws `points`, which are seconds and values in order from second 0, and `other` behind them.

    The axis reaches at least `top`. With `whole`, no level is a fraction.
    """
    peak = max(value for _, value in points)
    levels = axis(0, max(peak, top, *(value for _, value in other)), whole=whole)
    heights = [(level, 100 * level / levels[-1]) for level in levels]
    line, behind = (_steps(one, seconds, levels[-1]) if one else "" for one in (points, other))
    return StepChart(line, heights, _times(seconds), points[0][1], peak, points[-1][1], behind)


def axis(low: float, high: float, *, whole: bool = False) -> list[float]:
    """Two to six round values that span the range."""
    step = _round_up(max((high - low) / 4, 1) if whole else (high - low) / 4 or 1)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _steps(points: Points, seconds: float, top: float) -> str:
    line = [f"M0 {HEIGHT * (1 - points[0][1] / top):.1f}"]
    for x, column in groupby(points[1:], lambda point: round(WIDTH * point[0] / seconds)):
        # However many changes fall in one column, their extremes and the last of them draw the same picture.
        values = [value for _, value in column]
        kept = values if len(values) == 1 else (min(values), max(values), values[-1])
        line.append(f"H{x}" + "".join(f"V{HEIGHT * (1 - value / top):.1f}" for value in kept))
    return "".join(line) + f"H{WIDTH}"


def _round_up(amount: float) -> float:
    unit = 10.0 ** math.floor(math.log10(amount))
    return next(unit * n for n in (1, 2, 5, 10) if unit * n >= amount)


def _times(seconds: float) -> list[tuple[str, float]]:
    step = next((step for step in _TIME_STEPS if 6 * step >= seconds), _DAY * math.ceil(seconds / 6 / _DAY))
    unit, letter = next(pair for pair in ((_DAY, "d"), (3600, "h"), (60, "m"), (1, "s")) if step % pair[0] == 0)
    return [(f"{at // unit}{letter}" if at else "0", 100 * at / seconds) for at in range(0, int(seconds) + 1, step)]


Side = Literal["before", "after"]
SIDES: tuple[Side, ...] = ("before", "after")
MOST_SEPARATE_BARS = 200


class NodeUtilization(NamedTuple):
    """A node's pods, and how much of it they request."""

    pods: int
    requested: CpuAndMemory
    allocatable: CpuAndMemory

    @property
    def cpu(self) -> int:
        return _percent(self.requested.cpu, self.allocatable.cpu)

    @property
    def memory(self) -> int:
        return _percent(self.requested.memory, self.allocatable.memory)

    @property
    def fullest(self) -> int:
        return max(self.cpu, self.memory)


@dataclass(frozen=True)
class NodeTableRow:
    """A node in a page's table, before and after."""

    name: str
    pool: str
    instance_type: str
    zone: str
    capacity_type: str
    price: float | None
    before: NodeUtilization | None
    after: NodeUtilization | None
    reasons: Sequence[Reason]

    @property
    def fate(self) -> str:
        return "launched" if self.before is None else "removed" if self.after is None else "kept"


class CostBar(NamedTuple):
    """A bar for one node or many alike, as wide as their price. `left`, `width` and `full` are percentages."""

    left: float
    width: float
    full: int
    fate: str
    title: str


class CostGroup(NamedTuple):
    """The nodes and the cost of one pool or instance type, before and after."""

    name: str
    nodes_before: int
    nodes_after: int
    cost_before: float
    cost_after: float


class FleetComparison:
    """The nodes before and after a plan or a simulation, with their totals, bars and groups."""

    def __init__(self, nodes: Sequence[NodeTableRow]) -> None:
        self.nodes = sorted(nodes, key=lambda node: (-(node.price or 0), node.name))
        priced = [(node, node.price) for node in self.nodes if node.price is not None]
        self._billed = {
            "before": [(node, price, node.before) for node, price in priced if node.before],
            "after": [(node, price, node.after) for node, price in priced if node.after],
        }
        self.separate = max(map(self.count, SIDES)) <= MOST_SEPARATE_BARS

    def count(self, side: Side) -> int:
        return len(self._billed[side])

    def cost(self, side: Side) -> float:
        return sum(price for _, price, _ in self._billed[side])

    def total(self, side: Side) -> NodeUtilization:
        fills = [fill for _, _, fill in self._billed[side]]
        requested = CpuAndMemory(sum(f.requested.cpu for f in fills), sum(f.requested.memory for f in fills))
        allocatable = CpuAndMemory(sum(f.allocatable.cpu for f in fills), sum(f.allocatable.memory for f in fills))
        return NodeUtilization(sum(fill.pods for fill in fills), requested, allocatable)

    def bars(self, side: Side) -> Iterator[CostBar]:
        """Yields one side's bars, on one scale for both sides, so that empty area is money spent on nothing."""
        scale, left = 100 / (max(map(self.cost, SIDES)) or 1), 0.0

        def place(entry: tuple[NodeTableRow, float, NodeUtilization]) -> tuple[bool, int]:
            node, _, fill = entry  # where single nodes can be made out, each keeps its place
            return node.fate != "kept", -(node.before or fill if self.separate else fill).fullest

        ordered = sorted(self._billed[side], key=place)
        for _, run in groupby(ordered, lambda e: e[0].name if self.separate else (e[0].fate, e[2].fullest)):
            entries = list(run)
            (node, _, fill), width = entries[0], scale * sum(price for _, price, _ in entries)
            who = f"{node.name}, {node.instance_type}" if len(entries) == 1 else f"{len(entries):,} nodes"
            yield CostBar(left, width, fill.fullest, node.fate, f"{who}: {fill.fullest}% full, {node.fate}")
            left += width

    def by_pool(self) -> list[CostGroup]:
        return self._groups(lambda node: node.pool or "no pool")

    def by_type(self) -> list[CostGroup]:
        return self._groups(lambda node: f"{node.instance_type} {node.capacity_type}")

    def _groups(self, name_of: Callable[[NodeTableRow], str]) -> list[CostGroup]:
        before, after = (grouped(self._billed[side], lambda entry: name_of(entry[0])) for side in SIDES)
        groups = []
        for name in before | after:
            old, new = ([price for _, price, _ in side.get(name, ())] for side in (before, after))
            groups.append(CostGroup(name, len(old), len(new), sum(old, 0.0), sum(new, 0.0)))
        return sorted(groups, key=lambda group: (-max(group.cost_before, group.cost_after), group.name))


def _percent(part: float, whole: float) -> int:
    return min(100, round(100 * part / whole)) if whole else 0
