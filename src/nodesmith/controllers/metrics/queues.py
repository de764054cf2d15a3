"""Metrics on the controllers' loops and queues, under the names that Karpenter and controller-runtime give them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client.core import GaugeMetricFamily, Metric

from nodesmith.controllers.metrics.registry import SECONDS_BUCKETS, Metrics

BUCKETS = tuple(10.0**power for power in range(-8, 4))
CONTROLLER = "provisioner"


class ReconcileMetrics:
    """The reconciliation metrics of one controller. Gauges are read at each scrape, on another thread."""

    def __init__(self, metrics: Metrics, name: str, workers: int = 1) -> None:
        self._name, by = name, ["controller"]
        self._began: dict[str, float] = {}
        self._outcomes = metrics.counter(
            "controller_runtime_reconcile_total", "Reconciliations by outcome.", [*by, "result"]
        )
        errors = metrics.counter("controller_runtime_reconcile_errors_total", "Reconciliations that failed.", by)
        crashes = metrics.counter(
            "controller_runtime_reconcile_panics_total", "Reconciliations that met a fault in nodesmith.", by
        )
        times = metrics.histogram("controller_runtime_reconcile_time_seconds", "How long reconciliations took.", by)
        self._errors, self._crashes, self._durations = errors.labels(name), crashes.labels(name), [times.labels(name)]
        metrics.count(
            "controller_runtime_terminal_reconcile_errors_total",
            "Always 0: every failure is retried.",
            0,
            controller=name,
        )
        most = metrics.gauge("controller_runtime_max_concurrent_reconciles", "Reconciliations allowed at once.", by)
        most.labels(name).set(workers)
        active = metrics.gauge("controller_runtime_active_workers", "Reconciliations under way.", by)
        active.labels(name).set_function(lambda: len(self._began))

    @contextmanager
    def working_on(self, key: str = "") -> Iterator[None]:
        now = asyncio.get_running_loop().time
        self._began[key] = now()
        try:
            yield
        finally:
            seconds = now() - self._began.pop(key)
            for histogram in self._durations:
                histogram.observe(seconds)

    def succeeded(self, *, again: bool) -> None:
        self._outcomes.labels(self._name, "requeue_after" if again else "success").inc()

    def failed(self, *, crashed: bool) -> None:
        self._outcomes.labels(self._name, "error").inc()
        self._errors.inc()
        self._crashes.inc(crashed)


class QueueMetrics(ReconcileMetrics):
    """The metrics of one work queue and its controller."""

    def __init__(self, metrics: Metrics, name: str, workers: int, depth: Callable[[], int]) -> None:
        super().__init__(metrics, name, workers)
        by, own = ["name", "controller"], (name, name)
        self._now: Callable[[], float] = float  # the loop's time, from the first key on
        self.adds = metrics.counter("workqueue_adds_total", "Keys put on the queue.", by).labels(*own)
        self.retries = metrics.counter("workqueue_retries_total", "Keys put off until later.", by).labels(*own)
        waits = metrics.histogram("workqueue_queue_duration_seconds", "How long keys waited for a worker.", by, BUCKETS)
        work = metrics.histogram("workqueue_work_duration_seconds", "How long the work on a key took.", by, BUCKETS)
        self._waits = waits.labels(*own)
        self._durations.append(work.labels(*own))
        waiting = metrics.gauge("workqueue_depth", "Keys that wait for a worker.", [*by, "priority"])
        waiting.labels(*own, "").set_function(depth)
        unfinished = metrics.gauge("workqueue_unfinished_work_seconds", "The summed age of the work under way.", by)
        unfinished.labels(*own).set_function(lambda: sum(self._ages()))
        longest = metrics.gauge("workqueue_longest_running_processor_seconds", "The age of the oldest such work.", by)
        longest.labels(*own).set_function(lambda: max(self._ages(), default=0))

    def waited(self, since: float) -> None:
        self._now = asyncio.get_running_loop().time
        self._waits.observe(self._now() - since)

    def _ages(self) -> list[float]:
        return [self._now() - began for began in self._began.copy().values()]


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
