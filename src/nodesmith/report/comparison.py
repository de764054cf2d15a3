"""A comparison of simulations as text for people."""

from collections.abc import Sequence

from nodesmith.api.core.duration import format_time
from nodesmith.report import harm, sections, side_by_side
from nodesmith.report.sections import span, spent
from nodesmith.report.side_by_side import ComparisonRow
from nodesmith.report.text import printable, table
from nodesmith.sim.outcome import Comparison

WORST_SHOWN = 3
COLUMNS, LINES = 60, 12


def as_text(comparison: Comparison) -> str:
    rows, first = side_by_side.rows_of(comparison), comparison.outcomes[0]
    title, figures = side_by_side.headline(rows)
    swept = any(run.eviction_price is not None for run in comparison.runs)
    basis = f"{span(first.seconds)} from {format_time(first.start)}, seed {first.seed}, at {first.prices}."
    return sections.document(
        (title, [printable(figures)]),
        ("Side by side", side_by_side_table(comparison, rows, lettered=swept)),
        ("The bill against the moves", _curve(rows) if swept else []),
        ("The worst hit workloads", _worst_hit(rows)),
        ("Warnings of single runs", [printable(": ".join(pair)) for pair in side_by_side.own_warnings(comparison)]),
        ("Simulated", [printable(basis)]),
    )


def side_by_side_table(comparison: Comparison, rows: Sequence[ComparisonRow], *, lettered: bool = False) -> list[str]:
    columns = {
        **({"": [row.letter for row in rows]} if lettered else {}),
        "Run": [row.name for row in rows],
        "Bill": list(map(side_by_side.bill_cell, rows)),
        "Change": list(map(side_by_side.change_cell, rows)),
        **side_by_side.figures(rows),
    }
    lines = table([list(map(str.upper, columns)), *zip(*columns.values(), strict=True)], range(1 + lettered, 99))
    notes = [f"{side_by_side.REAL}: {note}" for note in side_by_side.record_notes(comparison)]
    notes += (f"{row.name}: {caveat}" for row in rows for caveat in row.caveats)
    return [*lines, *(f"! {printable(note)}" for note in notes)]


def _curve(rows: Sequence[ComparisonRow]) -> list[str]:
    """Plots each run's letter. Runs that fall on one spot stand next to each other."""
    rows = [row for row in rows if not row.shorter]
    points = [(row, row.outcome.harm.moves, row.outcome.cost.total) for row in rows if row.outcome]
    bills = [row.bill for row in rows if row.bill is not None]
    low, high, most = min(bills), max(bills), max(moves for _, moves, _ in points)

    def line_of(bill: float) -> int:
        return round((LINES - 1) * (high - bill) / (high - low)) if high > low else 0

    grid = [""] * (line_of(low) + 1)
    for row, moves, bill in sorted(points, key=lambda point: point[1]):
        line = line_of(bill)
        grid[line] = grid[line].ljust(round(COLUMNS * moves / (most or 1))) + row.letter + "!" * bool(row.undone)
    if rows[0].run is None and rows[0].bill is not None:
        line = line_of(rows[0].bill)
        grid[line] = f"{grid[line].ljust(COLUMNS + 1).replace(' ', '.')} {side_by_side.REAL}"
    labels = {0: spent(high), line_of(low): spent(low)}
    width = max(map(len, labels.values()))
    plotted = [f"{labels.get(number, ''):>{width}} |{line}" for number, line in enumerate(grid)]
    return [*plotted, f"{'':{width}} +{'-' * (COLUMNS + 1)}", f"{'':{width}}  0{f'{most:,} moves':>{COLUMNS}}"]


def _worst_hit(rows: Sequence[ComparisonRow]) -> list[str]:
    lines = []
    for row in rows:
        for place, workload in enumerate(row.outcome.harm.harmed[:WORST_SHOWN] if row.outcome else ()):
            words = ", ".join((*harm.outages(workload), *harm.restarts(workload)))
            lines.append(("" if place else row.name, workload.workload, words))
    return [*table(lines), "-o html and -o json have every workload."] if lines else []
