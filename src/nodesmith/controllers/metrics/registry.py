"""Prometheus instruments, created on first use."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from nodesmith.kube.clock import Clock, SystemClock

QUANTILES = ("0", "0.5", "0.9", "0.99", "1")
WINDOW = timedelta(minutes=10)
MOST_KEPT = 10_000


class SummarySeries:
    """The recent observations of a summary, for one set of label values."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._recent = deque[tuple[datetime, float]](maxlen=MOST_KEPT)
        self.totals = 0, 0.0
        """The count and the sum, which a scrape on another thread reads as one."""

    def observe(self, amount: float) -> None:
        now = self._clock.now()
        self._recent.append((now, amount))
        while now - self._recent[0][0] > WINDOW:
            self._recent.popleft()
        self.totals = self.totals[0] + 1, self.totals[1] + amount

    def quantiles(self) -> dict[str, float]:
        since = self._clock.now() - WINDOW
        amounts = sorted(amount for at, amount in self._recent.copy() if at >= since) or [math.nan]
        return {share: amounts[max(0, math.ceil(float(share) * len(amounts)) - 1)] for share in QUANTILES}


class Summary:
    """A Prometheus summary with quantiles, which prometheus_client's own lacks."""

    def __init__(self, name: str, meaning: str, labels: Sequence[str], clock: Clock) -> None:
        self._name, self._meaning, self._labels, self._clock = name, meaning, labels, clock
        self._series = {} if labels else {tuple[str, ...](): SummarySeries(clock)}

    def labels(self, *values: str) -> SummarySeries:
        if values not in self._series:
            self._series[values] = SummarySeries(self._clock)
        return self._series[values]

    def observe(self, amount: float) -> None:
        self.labels().observe(amount)

    def collect(self) -> Iterator[Metric]:
        family = Metric(self._name, self._meaning, "summary")
        for values, series in self._series.copy().items():
            labels, (count, total) = dict(zip(self._labels, values, strict=True)), series.totals
            for share, amount in series.quantiles().items():
                family.add_sample(self._name, labels | {"quantile": share}, amount)
            family.add_sample(f"{self._name}_count", labels, count)
            family.add_sample(f"{self._name}_sum", labels, total)
        yield family


Instrument = TypeVar("Instrument", Counter, Gauge, Histogram, Summary)

# Every bound of Karpenter's is among these, so that a query for one `le` finds it.
SECONDS_BUCKETS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9),
    *(1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8, 9, 10, 15, 20, 25, 30, 40, 50),
    *(60, 120, 150, 300, 450, 600, 1800, 3600),
)


@dataclass(frozen=True)
class MetricsSnapshot:
    """The metrics at one scrape. It may be collected once, on any thread."""

    parts: Sequence[Iterable[Metric]]

    def collect(self) -> Iterator[Metric]:
        for part in self.parts:
            yield from part


class Metrics:
    """The registry of instruments. Their names are given in full, so that a search for one finds it."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.sources: list[Callable[[], Iterable[Metric]]] = []
        """Gauges of state. A call copies the state, quickly. Iterating does the work, from that copy alone."""
        self._instruments: dict[str, Any] = {}

    def snapshot(self) -> MetricsSnapshot:
        """Copies the state for a scrape. Call it on the event loop's thread, which changes that state."""
        return MetricsSnapshot([self.registry.collect(), *(source() for source in self.sources)])

    def counter(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Counter:
        return self._once(name, lambda: Counter(name, meaning, labels, registry=self.registry))

    def gauge(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Gauge:
        return self._once(name, lambda: Gauge(name, meaning, labels, registry=self.registry))

    def summary(self, name: str, meaning: str, labels: Sequence[str] = (), clock: Clock | None = None) -> Summary:
        def create() -> Summary:
            self.registry.register(summary := Summary(name, meaning, labels, clock or SystemClock()))
            return summary

        return self._once(name, create)

    def histogram(
        self, name: str, meaning: str, labels: Sequence[str] = (), buckets: Sequence[float] = SECONDS_BUCKETS
    ) -> Histogram:
        return self._once(name, lambda: Histogram(name, meaning, labels, registry=self.registry, buckets=buckets))

    def count(self, name: str, meaning: str, amount: int = 1, **labels: str) -> None:
        self.counter(name, meaning, list(labels)).labels(**labels).inc(amount)

    def observe(self, name: str, meaning: str, amount: float, buckets: Sequence[float], **labels: str) -> None:
        histogram = self.histogram(name, meaning, list(labels), buckets)
        (histogram.labels(**labels) if labels else histogram).observe(amount)

    def _once(self, name: str, create: Callable[[], Instrument]) -> Instrument:
        if name not in self._instruments:
            self._instruments[name] = create()
        instrument: Instrument = self._instruments[name]
        return instrument


def elapsed(since: datetime | None, until: datetime) -> float:
    """The seconds between two moments. Clocks differ, so it is 0 rather than negative."""
    return max(0.0, (until - since).total_seconds()) if since else 0.0
