"""The autoscalers of pods: HorizontalPodAutoscalers and KEDA's ScaledObjects.

No load is modelled. The replicas that a workload is given stand for its load, and its autoscaler bounds them.
"""

from abc import abstractmethod
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec import field

from nodesmith.api.core.selectors import label_integer
from nodesmith.api.cron import ZonedSchedule, parse_zoned
from nodesmith.api.meta import Object, Record

PAUSED, PAUSED_REPLICAS = "autoscaling.keda.sh/paused", "autoscaling.keda.sh/paused-replicas"


class ScaleTarget(Record, frozen=True):
    """The workload that an autoscaler scales, in its own namespace."""

    name: str = ""
    kind: str = "Deployment"


class AutoscalerSpec(Record, frozen=True):
    """What the specs of autoscalers share."""

    scale_target_ref: ScaleTarget = ScaleTarget()


class Autoscaler(Object, frozen=True):
    """An object that sets a workload's replicas."""

    spec: AutoscalerSpec = AutoscalerSpec()

    @property
    def target(self) -> str:
        """Its workload, as `kind/namespace/name` in lower case."""
        ref = self.spec.scale_target_ref
        return f"{ref.kind.lower()}/{self.metadata.namespace or 'default'}/{ref.name}"

    @property
    @abstractmethod
    def bounds(self) -> tuple[int, int]: ...

    @abstractmethod
    def replicas(self, asked: int, now: datetime) -> int:
        """Returns the replicas that it leaves a workload whose load calls for so many."""

    def next_change(self, now: datetime) -> datetime | None:
        """Returns when time alone may next change its answer."""
        return None


class HpaSpec(AutoscalerSpec, frozen=True):
    """The spec of a HorizontalPodAutoscaler."""

    min_replicas: int = 1
    max_replicas: int = 2**31 - 1


class HorizontalPodAutoscaler(Autoscaler, frozen=True):
    """A Kubernetes HorizontalPodAutoscaler."""

    spec: HpaSpec = HpaSpec()

    @property
    def bounds(self) -> tuple[int, int]:
        return self.spec.min_replicas, self.spec.max_replicas

    def replicas(self, asked: int, now: datetime) -> int:
        least, most = self.bounds
        return asked and min(max(asked, least), most)  # scaling a workload to 0 turns its autoscaler off


class CronWindow(NamedTuple):
    """The hours in which a `cron` trigger asks for replicas."""

    start: ZonedSchedule
    end: ZonedSchedule
    replicas: int


class Trigger(Record, frozen=True):
    """One of a ScaledObject's triggers."""

    type: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)

    def window(self) -> CronWindow:
        """Reads a `cron` trigger. Raises ValueError."""
        start, end, zone, wanted = (
            str(self.metadata.get(name, "")) for name in ("start", "end", "timezone", "desiredReplicas")
        )
        if (replicas := label_integer(wanted)) is None or replicas < 0:
            raise ValueError(f"desiredReplicas is {wanted!r}, which is no number of replicas")
        return CronWindow(parse_zoned(start, zone), parse_zoned(end, zone), replicas)


class ScaledObjectSpec(AutoscalerSpec, frozen=True):
    """The spec of a ScaledObject."""

    min_replica_count: int = 0
    max_replica_count: int = 100
    idle_replica_count: int | None = None
    cooldown_period: int = 300
    triggers: tuple[Trigger, ...] = ()


class ScaledObject(Autoscaler, frozen=True):
    """A KEDA ScaledObject. Of its triggers, only those of the type `cron` can be worked out."""

    spec: ScaledObjectSpec = ScaledObjectSpec()

    @property
    def bounds(self) -> tuple[int, int]:
        return self.spec.min_replica_count, self.spec.max_replica_count

    @property
    def windows(self) -> list[CronWindow]:
        return [trigger.window() for trigger in self.spec.triggers if trigger.type == "cron"]

    @property
    def follows_only_the_clock(self) -> bool:
        return {trigger.type for trigger in self.spec.triggers} == {"cron"}

    def replicas(self, asked: int, now: datetime) -> int:
        marks, (least, most) = self.metadata.annotations, self.bounds
        if (fixed := label_integer(marks.get(PAUSED_REPLICAS))) is not None:
            return max(fixed, 0)
        if marks.get(PAUSED, "false").lower() not in ("false", "f", "0"):
            return asked
        scheduled = (window.replicas for window in self.windows if self._is_open(window, now))
        if wanted := max((0 if self.follows_only_the_clock else asked, *scheduled)):
            return min(max(wanted, least), most)
        return least if self.spec.idle_replica_count is None else self.spec.idle_replica_count

    def next_change(self, now: datetime) -> datetime | None:
        cooldown = timedelta(seconds=self.spec.cooldown_period)
        starts = (window.start.next_after(now) for window in self.windows)
        ends = (end + cooldown for window in self.windows if (end := window.end.next_after(now - cooldown)))
        return min(filter(None, (*starts, *ends)), default=None)

    def _is_open(self, window: CronWindow, now: datetime) -> bool:
        began = window.start.last_by(now)
        ends = began and window.end.next_after(began)
        return began is not None and (ends is None or now < ends + timedelta(seconds=self.spec.cooldown_period))
