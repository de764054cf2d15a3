"""What each pool has cost since the dry run began, and what it would have cost as planned."""

import asyncio
from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from nodesmith.analysis.plan.result import PoolCost


class _Meter:
    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = name, meaning
        self._dollars: dict[str, float] = {}
        self._hourly: dict[str, float] = {}
        self._since = 0.0

    def set_rates(self, hourly: dict[str, float]) -> None:
        now = asyncio.get_running_loop().time()
        self._dollars, self._hourly, self._since = dict.fromkeys(hourly, 0.0) | self._at(now), hourly, now

    def family(self) -> Metric:
        family = CounterMetricFamily(self._name, self._meaning, labels=["nodepool"])
        for pool, dollars in self._at(asyncio.get_running_loop().time()).items():
            family.add_metric([pool], dollars)
        return family

    def _at(self, now: float) -> dict[str, float]:
        hours = (now - self._since) / 3600
        return {pool: dollars + self._hourly.get(pool, 0.0) * hours for pool, dollars in self._dollars.items()}


class CostCounters:
    """A plan's prices hold until the next plan."""

    def __init__(self) -> None:
        self._spent = _Meter("nodesmith_dry_run_spent_dollars_total", "What the pool's nodes have cost.")
        self._planned = _Meter("nodesmith_dry_run_planned_dollars_total", "What the planned nodes would have cost.")

    def note(self, pools: Iterable[PoolCost]) -> None:
        pools = list(pools)
        self._spent.set_rates({pool.name: pool.before for pool in pools})
        self._planned.set_rates({pool.name: pool.settled for pool in pools})

    def families(self) -> list[Metric]:
        return [self._spent.family(), self._planned.family()]
