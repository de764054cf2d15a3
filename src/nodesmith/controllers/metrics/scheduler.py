"""Metrics on the planning of launches."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client.core import GaugeMetricFamily, Metric

from nodesmith.controllers.metrics.registry import SECONDS_BUCKETS, Metrics

CONTROLLER = "provisioner"


class SchedulerMetrics:
    """The `karpenter_scheduler_*` metrics of the provisioner."""

    def __init__(self, metrics: Metrics, unplaced: Callable[[], int]) -> None:
        self._metrics, self._unplaced = metrics, unplaced
        self._began: float | None = None
        self._now: Callable[[], float] = float  # the loop's time, from the first plan on
        metrics.sources.append(self._gauges)

    @contextmanager
    def planning(self) -> Iterator[None]:
        self._now = asyncio.get_running_loop().time
        began = self._began = self._now()
        try:
            yield
        finally:
            self._began = None
        name, meaning = "karpenter_scheduler_scheduling_duration_seconds", "Time taken to plan a batch."
        self._metrics.observe(name, meaning, self._now() - began, SECONDS_BUCKETS, controller=CONTROLLER)

    def refused(self, pods: int) -> None:
        self._metrics.gauge(
            "karpenter_scheduler_unschedulable_pods_count", "Pods for which no node can be launched.", ["controller"]
        ).labels(CONTROLLER).set(pods)

    def _gauges(self) -> list[Metric]:
        labels = ("controller", "scheduling_id")  # an ID for each plan would make a new series for each
        depth = GaugeMetricFamily("karpenter_scheduler_queue_depth", "Unschedulable pods with no place.", labels=labels)
        depth.add_metric((CONTROLLER, ""), self._unplaced())
        age = GaugeMetricFamily(
            "karpenter_scheduler_unfinished_work_seconds", "The age of the plan that is being made.", labels=labels
        )
        age.add_metric((CONTROLLER, ""), 0 if self._began is None else self._now() - self._began)
        return [depth, age]
