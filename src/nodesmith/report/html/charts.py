"""A quantity that changes in steps, laid out in a box of 1,000 by 100."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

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


def step_chart(points: Sequence[tuple[float, float]], seconds: float, *, whole: bool = False) -> StepChart:
    """Draws `points`, which are seconds and values in order from second 0. With `whole`, no level is a fraction."""
    peak = max(value for _, value in points)
    step = _round_up(max(peak / 4, 1) if whole else peak / 4 or 1)
    levels = [step * n for n in range(max(math.ceil(peak / step), 1) + 1)]
    line = [f"M0 {HEIGHT * (1 - points[0][1] / levels[-1]):.1f}"]
    for x, column in groupby(points[1:], lambda point: round(WIDTH * point[0] / seconds)):
        # However many changes fall in one column, their extremes and the last of them draw the same picture.
        values = [value for _, value in column]
        kept = values if len(values) == 1 else (min(values), max(values), values[-1])
        line.append(f"H{x}" + "".join(f"V{HEIGHT * (1 - value / levels[-1]):.1f}" for value in kept))
    heights = [(level, 100 * level / levels[-1]) for level in levels]
    return StepChart("".join(line) + f"H{WIDTH}", heights, _times(seconds), points[0][1], peak, points[-1][1])


def _round_up(amount: float) -> float:
    unit = 10.0 ** math.floor(math.log10(amount))
    return next(unit * n for n in (1, 2, 5, 10) if unit * n >= amount)


def _times(seconds: float) -> list[tuple[str, float]]:
    step = next((step for step in _TIME_STEPS if 6 * step >= seconds), _DAY * math.ceil(seconds / 6 / _DAY))
    unit, letter = next(pair for pair in ((_DAY, "d"), (3600, "h"), (60, "m"), (1, "s")) if step % pair[0] == 0)
    return [(f"{at // unit}{letter}" if at else "0", 100 * at / seconds) for at in range(0, int(seconds) + 1, step)]
