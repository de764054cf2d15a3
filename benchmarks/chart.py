"""Draws the bill against the moves, from the first table in a page that has the columns of moving_cluster.py.

python benchmarks/chart.py                      # docs/reference/performance.md to moves.svg beside it
python benchmarks/chart.py table.md out.svg
"""

import argparse
import math
from html import escape
from itertools import count, dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parent.parent / "docs" / "reference"
COLUMNS = ["Controller", "Eviction price", "Bill ÷ bound", "Moves"]
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 400, 56, 700, 44, 350
LETTER, LINE = 7.4, 15  # the room that text takes
# The page's theme cannot be known, so each of these has a contrast of about 4 on both white and near-black.
OURS, OTHERS, GREY = "#2f7de1", "#c8621a", "#737c87"


class Run(NamedTuple):
    """One row of the table."""

    controller: str
    price: str
    bill: float
    moves: float

    @property
    def ours(self):
        return self.controller == "nodesmith"

    @property
    def label(self):
        if not self.ours:
            return self.controller if self.price in ("default", "") else f"{self.controller}, {self.price}"
        return {"default": "nodesmith's default", "WhenEmpty": "WhenEmpty"}.get(self.price, f"${self.price}")


def read_runs(page):
    rows = ([cell.strip(" `$") for cell in line.strip().split("|")[1:-1]] for line in page.splitlines())
    table = list(takewhile(bool, dropwhile(lambda cells: cells[:4] != COLUMNS, rows)))
    if len(table) < 3:
        raise ValueError(f"it has no table whose columns begin with {', '.join(COLUMNS)}")
    return [Run(name, price, float(bill), float(moves.replace(",", ""))) for name, price, bill, moves, *_ in table[2:]]


def ticks(low, high, finest):
    """At most seven round values, from `low` or below to beyond `high`."""
    steps = (finest * digit * 10**power for power in count() for digit in (1, 2, 5))
    step = next(step for step in steps if (high - low) / step < 6)
    return [step * n for n in range(math.floor(low / step + 1e-9), math.floor(high / step + 1e-9) + 2)]


def text(x, y, words, anchor="start", colour=GREY, weight="normal"):
    style = f'text-anchor="{anchor}" fill="{colour}" font-weight="{weight}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def line(points, colour, style):
    path = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" {style}/>'


def place_label(x, y, words, taken):
    """The left end of a label beside the point, at the nearest place that is free. It is added to `taken`."""
    width = LETTER * len(words)
    sides = [(x + 9, y - 8), (x - width / 2, y + 22), (x + 9, y + 20), (x - 9 - width, y - 8)]
    places = sides + [(left, base + math.copysign(LINE, base - y)) for left, base in sides]

    def clashes(place):
        left, base = place
        outside = left < LEFT or left + width > WIDTH or base > BOTTOM
        return 9 * outside + sum(left < b and a < left + width and abs(base - at) < LINE for a, b, at in taken)

    left, base = min(places, key=clashes)
    taken.append((left, left + width, base))
    return left, base


def shapes(runs):
    across = ticks(0, max(run.moves for run in runs), 1)
    up = ticks(min(1, *(run.bill for run in runs)), max(run.bill for run in runs), 0.01)

    def at(moves, bill):
        return LEFT + (RIGHT - LEFT) * moves / across[-1], BOTTOM - (BOTTOM - TOP) * (bill - up[0]) / (up[-1] - up[0])

    for bill in up:
        yield line([at(0, bill), at(across[-1], bill)], GREY, 'stroke-opacity="0.3"')
        yield text(LEFT - 12, at(0, bill)[1] + 4, f"{bill:.2f}", "end")
    for moves in across:
        yield text(at(moves, up[0])[0], BOTTOM + 18, f"{moves:,}", "middle")
    yield text(14, 20, "Bill ÷ lower bound")
    yield text(RIGHT, 20, "nodesmith, by the price of an eviction", "end", OURS)
    yield text((LEFT + RIGHT) / 2, HEIGHT - 10, "Pods moved", "middle")

    points = {run: at(run.moves, run.bill) for run in runs}
    curve = sorted(point for run, point in points.items() if run.ours and run.price != "WhenEmpty")
    yield line(curve, OURS, 'stroke-width="2"')
    far_end = [point for run, point in points.items() if run.ours and run.price == "WhenEmpty"]
    yield line(far_end + curve[:1], OURS, 'stroke-width="2" stroke-dasharray="2 5"')
    taken = [(x - 6, x + 6, y + 5) for x, y in points.values()]
    for run in sorted(runs, key=lambda run: run.price != "default"):  # the defaults get the best places
        (x, y), colour, marked = points[run], OURS if run.ours else OTHERS, run.price == "default"
        if run.ours:
            yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{7 if marked else 4}" fill="{colour}"/>'
        else:
            yield f'<path d="M{x:.0f} {y - 8:.0f}l8 8-8 8-8-8z" fill="{colour}"/>'
        yield text(*place_label(x, y, run.label, taken), run.label, "start", colour, "bold" if marked else "normal")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", nargs="?", type=Path, default=DOCS / "performance.md")
    parser.add_argument("svg", nargs="?", type=Path, default=DOCS / "moves.svg")
    options = parser.parse_args()
    try:
        runs = read_runs(options.page.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        parser.error(f"{options.page}: {error}")
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    options.svg.write_text("\n".join([head, *shapes(runs), "</svg>\n"]), encoding="utf-8")


if __name__ == "__main__":
    main()
