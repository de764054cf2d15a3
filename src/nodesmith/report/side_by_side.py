"""The rows that put simulated runs beside each other and beside what really happened, for text and HTML alike."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase

from nodesmith.report import harm
from nodesmith.report.sections import span, spent
from nodesmith.report.text import counted
from nodesmith.sim.outcome import ComparedRun, Comparison, Outcome, RecordedSummary

REAL = "what really happened"
UNKNOWN = "not recorded"


@dataclass(frozen=True)
class ComparisonRow:
    """The figures of one run, or of the record. None is a figure that is not known."""

    name: str
    letter: str = ""  # its mark in a chart
    run: ComparedRun | None = None
    bill: float | None = None
    change: float | None = None  # as a share of the first bill in the table
    evictions: int | None = None
    launches: int | None = None
    lifetimes: Sequence[float] | None = None  # of the nodes that were deleted
    caveats: list[str] = field(default_factory=list)  # why its bill is not the whole story
    undone: str = ""  # a few words on work that its bill did not pay for
    shorter: bool = False  # it is a record that ends before the runs do

    @property
    def outcome(self) -> Outcome | None:
        return self.run.outcome if self.run else None


def of_one(outcome: Outcome) -> Comparison:
    """A single run as a comparison with its record."""
    return Comparison([ComparedRun("simulated", "simulated", outcome=outcome)], outcome.recorded)


def rows_of(comparison: Comparison) -> list[ComparisonRow]:
    """The record's row, if there is one, and then the runs'."""
    rows = [_recorded_row(comparison.recorded, comparison.outcomes[0].seconds)] if comparison.recorded else []
    rows += (_run_row(run, _letter(number), comparison) for number, run in enumerate(comparison.runs))
    first = reference(rows)
    others = (row for row in rows if row is not first and not row.shorter)
    changes = {id(row): row.bill / first.bill - 1 for row in others if first.bill and row.bill is not None}
    return [replace(row, change=changes.get(id(row))) for row in rows]


def reference(rows: Sequence[ComparisonRow]) -> ComparisonRow:
    """The row with whose bill the others are compared."""
    return next(row for row in rows if row.bill is not None and not row.shorter)


def _letter(number: int) -> str:
    rounds, place = divmod(number, len(ascii_uppercase))
    return ascii_uppercase[place] + str(rounds or "")


def _recorded_row(real: RecordedSummary, seconds: float) -> ComparisonRow:
    bill, lifetimes = real.cost.total if real.cost else None, None if real.deletions is None else real.node_lifetimes
    row = ComparisonRow(REAL, bill=bill, evictions=real.evictions, launches=real.launches, lifetimes=lifetimes)
    return replace(row, name=f"{REAL} in {span(real.seconds)}", shorter=True) if real.seconds < seconds else row


def real_cost_over_time(comparison: Comparison) -> Sequence[tuple[float, float]]:
    """The record's line for a chart, if it lasts as long as the runs."""
    real = comparison.recorded
    return real.cost_over_time if real and real.seconds >= comparison.outcomes[0].seconds else ()


def _run_row(run: ComparedRun, letter: str, comparison: Comparison) -> ComparisonRow:
    if (outcome := run.outcome) is None:
        return ComparisonRow(run.name, letter, run, caveats=[f"it could not be run: {run.error}"])
    caveats = harm.work_undone(outcome.harm)
    if len(outcome.pending_pods) > min(len(other.pending_pods) for other in comparison.outcomes):
        caveats.append(f"{counted(len(outcome.pending_pods), 'pod')} had no node at the end")
    if found := outcome.violations:
        caveats.append(f"{counted(len(found), 'broken promise')}, such as {found[0].promise}: {found[0].message}")
    lifetimes = [node.seconds for node in outcome.node_lifetimes.nodes if node.removed]
    figures = outcome.cost.total, None, outcome.evictions, outcome.launches, lifetimes
    # A pod that can run under no setting makes no run cheaper than another, though perhaps than the real cluster.
    usual_waits = 0 if comparison.recorded else min(other.harm.long_waits for other in comparison.outcomes)
    undone = "Jobs failed" if outcome.harm.failed_jobs else "pods waited" * (outcome.harm.long_waits > usual_waits)
    return ComparisonRow(run.name, letter, run, *figures, caveats, undone)


def figures(rows: Sequence[ComparisonRow]) -> dict[str, list[str]]:
    """By heading, each row's cell in the columns that follow the bill and its change."""
    harms = [row.outcome.harm if row.outcome else None for row in rows]
    columns: dict[str, list[str | None]] = {"Moves": [f"{one.moves:,}" if one else None for one in harms]}
    if rows[0].run is None and rows[0].evictions is not None:  # the record does not tell DaemonSets' pods apart
        columns["All evictions"] = [_number(row.evictions) for row in rows]
    columns["No Ready replica"] = [span(one.seconds_down) if one else None for one in harms]
    columns["Failed Jobs"] = [f"{one.failed_jobs:,}" if one else None for one in harms]
    columns["Launches"] = [_number(row.launches) for row in rows]
    columns["Median node life"] = [None if row.lifetimes is None else _median(row.lifetimes) for row in rows]
    blanks = ["-" if row.run else UNKNOWN for row in rows]
    return {head: [cell or blank for cell, blank in zip(cells, blanks, strict=True)] for head, cells in columns.items()}


def _number(count: int | None) -> str | None:
    return None if count is None else f"{count:,}"


def _median(lifetimes: Sequence[float]) -> str:
    return harm.age(statistics.median_low(lifetimes)) if lifetimes else "-"


def bill_cell(row: ComparisonRow) -> str:
    return spent(row.bill) if row.bill is not None else "failed" if row.run else UNKNOWN


def change_cell(row: ComparisonRow) -> str:
    change = "" if row.change is None else f"{row.change:+.1%}" if round(row.change, 3) else "0.0%"
    return ", but ".join(filter(None, (change, row.undone)))


def headline(rows: Sequence[ComparisonRow]) -> tuple[str, str]:
    """Names the cheapest run among those that leave the least work undone, and tells of it and of the calmest."""
    done = [(row, row.outcome) for row in rows if row.outcome]
    least = min(_undone(outcome) for _, outcome in done)
    fair = [(row, outcome) for row, outcome in done if _undone(outcome) == least]
    best, outcome = min(fair, key=lambda pair: (pair[1].cost.total, pair[1].harm.moves))
    calmest, calm = min(fair, key=lambda pair: (pair[1].harm.moves, pair[1].cost.total))
    bill, first = outcome.cost.total, reference(rows)
    cheapest = bill <= min(other.cost.total for _, other in done)
    title = ("" if cheapest else "Of the runs that do the most work, ") + f'"{best.name}" costs least'
    words = f"It spends {spent(bill)} in {span(outcome.seconds)}"
    if best.change is not None and round(best.change, 3):
        name = f'"{first.name}"' if first.run else first.name
        words += f", {abs(best.change):.1%} {'less' if best.change < 0 else 'more'} than {name}"
    words += f", with {counted(outcome.harm.moves, 'move')}."
    if calmest is not best:
        words += f' "{calmest.name}" has {counted(calm.harm.moves, "move")}, for {spent(calm.cost.total - bill)} more.'
    return title, words + "".join(f" {undone}." for undone in harm.work_undone(outcome.harm))


def _undone(outcome: Outcome) -> tuple[int, int]:
    return outcome.harm.failed_jobs, outcome.harm.long_waits


def record_notes(comparison: Comparison) -> Iterator[str]:
    """Yields what a reader should know before trusting the record's row."""
    if (real := comparison.recorded) is None:
        return
    if real.seconds < (seconds := comparison.outcomes[0].seconds):
        yield f"it ends after {span(real.seconds)} of the {span(seconds)} simulated, so no bill is compared with it"
    if real.gap_seconds:
        yield f"the metrics have gaps of {span(real.gap_seconds)} in all, in which changes were not seen"
    if real.cost and real.prices and real.prices != (own := comparison.outcomes[0].prices):
        yield f"its bill is at {real.prices}, but the simulated ones are at {own}"
    yield from real.notes


def own_warnings(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Yields the warnings that not every run gave, each after the names of the runs that did."""
    runs = [(run.name, run.outcome.warnings) for run in comparison.runs if run.outcome]
    for warning in dict.fromkeys(warning for _, warnings in runs for warning in warnings):
        if len(names := [name for name, warnings in runs if warning in warnings]) < len(runs):
            yield "; ".join(names), warning
