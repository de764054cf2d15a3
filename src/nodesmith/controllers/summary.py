"""A Prometheus summary with quantiles, which prometheus_client's lacks and Karpenter's dashboards read."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from prometheus_client import Metric

from nodesmith.kube.clock import Clock

QUANTILES = ("0", "0.5", "0.9", "0.99", "1")
WINDOW = timedelta(minutes=10)
MOST_KEPT = 10_000


class Series:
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
    def __init__(self, name: str, meaning: str, labels: Sequence[str], clock: Clock) -> None:
        self._name, self._meaning, self._labels, self._clock = name, meaning, labels, clock
        self._series = {} if labels else {tuple[str, ...](): Series(clock)}

    def labels(self, *values: str, **named: str) -> Series:
        values = values or tuple(named[label] for label in self._labels)
        if values not in self._series:
            self._series[values] = Series(self._clock)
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
