"""What a page draws to compare runs: the bill against the moves, the harm by workload, and nodes' lifetimes."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nodesmith.api.grouping import grouped
from nodesmith.report.html.figures import axis
from nodesmith.report.side_by_side import ComparisonRow
from nodesmith.sim.outcome import Outcome, WorkloadHarm

LIFETIME_HEADS = ("Under 10m", "10m to 1h", "1h to 6h", "6h to 24h", "24h or more")
_LIFETIME_BOUNDS = (600, 3600, 6 * 3600, 24 * 3600)
_NEAR = 3.0  # percent of an axis, within which one mark would hide another
_LEAST_RANGE = 0.02  # of the bill, so that a difference of cents does not fill the chart


class Spot(NamedTuple):
    """The runs that a chart draws at one place. Its coordinates are percentages."""

    left: float
    height: float
    rows: list[ComparisonRow]


class Curve(NamedTuple):
    """The chart of the runs' bills against their moves, in a box of 100 by 100."""

    spots: list[Spot]
    lines: list[str]  # an SVG path through the prices of each variant
    levels: list[tuple[str, float]]
    ticks: list[tuple[str, float]]
    real: float | None  # the height of the recorded bill


def curve(rows: Sequence[ComparisonRow]) -> Curve:
    rows = [row for row in rows if not row.shorter]
    runs = [(row, row.run, row.outcome) for row in rows if row.run and row.outcome]
    bills = [row.bill for row in rows if row.bill is not None]
    upright = axis(min(bills), max(*bills, min(bills) * (1 + _LEAST_RANGE)))
    across = axis(0, max(outcome.harm.moves for _, _, outcome in runs), whole=True)

    def height(bill: float) -> float:
        return 100 * (bill - upright[0]) / (upright[-1] - upright[0])

    def place(outcome: Outcome) -> tuple[float, float]:
        return 100 * outcome.harm.moves / across[-1], height(outcome.cost.total)

    spots: list[Spot] = []
    for row, _, outcome in runs:
        if near := next((spot for spot in spots if math.dist(spot[:2], place(outcome)) < _NEAR), None):
            near.rows.append(row)
        else:
            spots.append(Spot(*place(outcome), [row]))
    swept = [
        (run.variant, run.eviction_price, place(o)) for _, run, o in runs if isinstance(run.eviction_price, int | float)
    ]
    families = (sorted(family) for family in grouped(swept, lambda entry: entry[0]).values() if len(family) > 1)
    decimals = 0 if (step := upright[1] - upright[0]) > 0.99 else max(2, math.ceil(-math.log10(step) - 1e-6))
    return Curve(
        spots=spots,
        lines=["M" + "L".join(f"{x:.2f} {100 - y:.2f}" for _, _, (x, y) in family) for family in families],
        levels=[(f"${level:,.{decimals}f}", height(level)) for level in upright],
        ticks=[(f"{moves:,.0f}", 100 * moves / across[-1]) for moves in across],
        real=height(rows[0].bill) if rows[0].run is None and rows[0].bill is not None else None,
    )


def harm_by_workload(outcomes: Sequence[Outcome]) -> list[tuple[str, list[WorkloadHarm]]]:
    """Each workload that any run harmed, with its harm in every run. The worst comes first."""
    harmed = [{one.workload: one for one in outcome.harm.harmed} for outcome in outcomes]
    names = sorted({name for of_run in harmed for name in of_run})
    rows = [(name, [of_run.get(name) or WorkloadHarm(name) for of_run in harmed]) for name in names]
    return sorted(rows, key=lambda row: max(one.severity for one in row[1]), reverse=True)


def histogram(lifetimes: Iterable[float]) -> list[int]:
    """Counts the lifetimes under each of LIFETIME_HEADS."""
    counts = Counter(bisect_right(_LIFETIME_BOUNDS, seconds) for seconds in lifetimes)
    return [counts[place] for place in range(len(LIFETIME_HEADS))]
