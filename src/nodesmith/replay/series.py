"""Metrics as series of runs: one series for each object, whichever replicas and restarts reported it."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

from nodesmith.files.errors import InputError
from nodesmith.replay.client import Prometheus, Result

COARSE = 600
"""The seconds between readings of values that carry their own time, such as a Job's start."""
SPARSE = 6 * 3600
"""The seconds between readings of what never changes, such as a pod's owner."""
_NAMES_PER_QUERY = 200
_USUAL_READS = 26  # of the whole time, for the progress bar
_MATCHER = re.compile(
    r"""\s*([a-zA-Z_][a-zA-Z0-9_]*)\s*(=~|!~|!=|=)\s*("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[^\s,"'{}]+)\s*(?:,|$)"""
)


@dataclass(slots=True)
class Run:
    """Consecutive readings of one value. Times are seconds since 1970."""

    first: int
    last: int
    value: float


Series = dict[tuple[str, ...], list[Run]]
"""By the values of the labels that were asked for."""


def parse_selector(text: str) -> list[str]:
    """Reads label matchers, with or without braces and quotes, and returns them in PromQL. Raises InputError."""
    rest, matchers = text.strip().removeprefix("{").removesuffix("}").strip(), []
    while rest:
        if not (found := _MATCHER.match(rest)):
            raise InputError(f'--selector: {text!r} is not a list of label matchers, such as cluster="prod"')
        name, operator, value = found.groups()
        matchers.append(name + operator + (value if value[0] in "\"'" else json.dumps(value, ensure_ascii=False)))
        rest = rest[found.end() :]
    return matchers


@dataclass
class SeriesReader:
    """Reads the metrics of one cluster between two times, which are multiples of the step."""

    prometheus: Prometheus
    matchers: Sequence[str]
    start: int
    end: int
    step: int
    on_progress: Callable[[float], None] = lambda share: None
    found: dict[str, bool] = field(default_factory=dict)
    """For each metric that was read, whether it had any series."""
    _done: float = 0

    def selector(self, metric: str, *more: str) -> str:
        return f"{metric}{{{','.join(filter(None, (*self.matchers, *more)))}}}"

    async def read(
        self,
        metric: str,
        *labels: str,
        every: int = 0,
        where: str = "",
        positive: bool = False,
        named: tuple[str, Iterable[str]] | None = None,
        span: tuple[int, int] | None = None,
    ) -> Series:
        """Reads the last value in each step, or with `every` the greatest in that many seconds.

        A step without a sample has no reading: Prometheus' five minutes of lookback would prolong every node's life.
        `named` is a label and the values to read.
        """
        function, every = ("max_over_time", every) if every else ("last_over_time", self.step)
        filters: list[tuple[str, ...]] = [("",)]
        if named:
            label, names = named[0], sorted(set(named[1]))
            batches = (names[at : at + _NAMES_PER_QUERY] for at in range(0, len(names), _NAMES_PER_QUERY))
            patterns = (json.dumps("|".join(map(_escaped, batch))) for batch in batches)
            filters = [(f"{label}=~{pattern}", f"exported_{label}=~{pattern}") for pattern in patterns]
        series: Series = {}
        grouping = ",".join(f"{label},exported_{label}" for label in labels)
        for either in filters:
            windows = (f"{function}({self.selector(metric, where, one)}[{every}s])" for one in either)
            query = f"max by ({grouping}) ({' or '.join(window + ' > 0' * positive for window in windows)})"
            series |= await self._read(query, labels, every, span or (self.start, self.end))
        self.found[metric] = self.found.get(metric) or bool(series)
        return series

    async def has(self, metric: str) -> bool:
        """Whether the metric has any series, even one that the reads so far have filtered out."""
        return self.found.get(metric) or bool(await self.read(metric, every=SPARSE))

    async def _read(self, query: str, labels: Sequence[str], every: int, span: tuple[int, int]) -> Series:
        series: Series = {}
        # Query front ends round a range's times to its step, so the last part of a longer step is asked apart.
        first, last = -(-span[0] // every) * every, span[1] // every * every
        before = first
        async for reached, results in self.prometheus.range(query, first, last, every):
            _extend(series, results, labels, every)
            self._done += (reached - before) / (self.end - self.start + every)
            self.on_progress(min(1, self._done / _USUAL_READS))
            before = reached
        if last < span[1]:
            _extend(series, await self.prometheus.instant(query, span[1]), labels, every)
        return series


def _escaped(name: str) -> str:
    return re.sub(r"[^-\w:]", r"\\\g<0>", name)


def own_label(labels: Mapping[str, str], name: str) -> str:
    """The object's own label. Prometheus renames it if the scraped target has one of the same name."""
    return labels.get(f"exported_{name}") or labels.get(name, "")


def _extend(series: Series, results: Iterable[Result], labels: Sequence[str], every: int) -> None:
    points: dict[tuple[str, ...], list[tuple[float, str]]] = {}
    for result in results:
        key = tuple(own_label(result.metric, name) for name in labels)
        points[key] = _greatest(points[key], result.values) if key in points else result.values
    for key, values in points.items():
        runs = series.get(key, [])
        for text, alike in groupby(values, itemgetter(1)):
            if math.isfinite(value := float(text)):
                _add_readings(runs, list(alike), value, every)
        if runs:
            series[key] = runs


def _add_readings(runs: list[Run], points: Sequence[tuple[float, str]], value: float, every: int) -> None:
    unbroken = points[-1][0] - points[0][0] == (len(points) - 1) * every
    for first, last in [(points[0][0], points[-1][0])] if unbroken else ((time, time) for time, _ in points):
        if runs and runs[-1].value == value and first - runs[-1].last <= every:
            runs[-1].last = int(last)
        else:
            runs.append(Run(int(first), int(last), value))


def _greatest(one: Iterable[tuple[float, str]], other: Iterable[tuple[float, str]]) -> list[tuple[float, str]]:
    merged = dict(one)
    for time, text in other:
        if (known := merged.setdefault(time, text)) != text and not float(known) > float(text):
            merged[time] = text
    return sorted(merged.items())


def values_of(runs: Collection[Run]) -> list[float]:
    """The distinct values, in order of size."""
    return sorted({run.value for run in runs})
