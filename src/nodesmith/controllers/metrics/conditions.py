"""The `operator_*` metrics on objects' conditions and ends, and the events for those that others write."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial

from prometheus_client.core import GaugeMetricFamily, Metric

from nodesmith.api import keys
from nodesmith.api.buffer import CapacityBuffer
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import NodeClaim, NodeClass, NodePool
from nodesmith.api.kinds import CAPACITY_BUFFER, NODE, NODE_CLAIM, NODE_POOL, Kind
from nodesmith.api.meta import Condition
from nodesmith.controllers.metrics.registry import elapsed
from nodesmith.controllers.runtime.context import Context

Conditioned = NodePool | NodeClaim | Node | NodeClass | CapacityBuffer

BUCKETS = tuple(2.0**power for power in range(-1, 14))
_IDENTITY = ("name", "namespace")
_AS_METRIC_LABEL = str.maketrans("./-", "___")


class MeasuredKind:
    """A kind of object whose conditions are measured, with those of its labels that its series carry."""

    def __init__(self, kind: Kind[Conditioned], *label_keys: str) -> None:
        self.kind, self.prefix, self._keys = kind, f"operator_{kind.name.lower()}", label_keys
        self.labels = tuple(key.translate(_AS_METRIC_LABEL) for key in label_keys)

    def labels_of(self, obj: Conditioned) -> dict[str, str]:
        return {label: obj.metadata.labels.get(key, "") for label, key in zip(self.labels, self._keys, strict=True)}


def measured_kinds(ctx: Context) -> list[MeasuredKind]:
    of_claims = _class_key(ctx), keys.NODE_POOL
    return [
        MeasuredKind(NODE_POOL),
        MeasuredKind(NODE_CLAIM, *of_claims),
        MeasuredKind(NODE, *of_claims, keys.INITIALIZED),
        MeasuredKind(ctx.provider.class_kind),
        *([MeasuredKind(CAPACITY_BUFFER)] if CAPACITY_BUFFER in ctx.store.kinds else []),
    ]


def is_measured(ctx: Context, obj: Conditioned) -> bool:
    return not isinstance(obj, NodePool | NodeClaim) or ctx.manages(obj)


def condition_gauges(measured: MeasuredKind, objects: Iterable[Conditioned], now: datetime) -> Iterator[Metric]:
    prefix, labels = measured.prefix, (*_IDENTITY, *measured.labels)
    each = (*labels, "type", "status", "reason")
    counts = GaugeMetricFamily(f"{prefix}_status_condition_count", "1 for each condition of each object.", labels=each)
    ages = GaugeMetricFamily(
        f"{prefix}_status_condition_current_status_seconds", "For how long it has had that status.", labels=each
    )
    ending = GaugeMetricFamily(
        f"{prefix}_termination_current_time_seconds", "Time since the deletion of an object that stays.", labels=labels
    )
    for obj in objects:
        own = (obj.name, obj.metadata.namespace, *measured.labels_of(obj).values())
        for condition in obj.status.conditions:
            values = (*own, condition.type, condition.status, condition.reason)
            counts.add_metric(values, 1)
            ages.add_metric(values, elapsed(condition.last_transition_time, now))
        if deleted := obj.metadata.deletion_timestamp:
            ending.add_metric(own, elapsed(deleted, now))
    yield from (counts, ages, ending)


class TransitionRecorder:
    """Counts and times the changes of objects' conditions, and their terminations."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        for measured in measured_kinds(ctx):
            ctx.store.subscribe(measured.kind, partial(self._changed, measured))

    def _changed(self, measured: MeasuredKind, old: Conditioned | None, new: Conditioned | None) -> None:
        if old and new and old.metadata.uid != new.metadata.uid:
            self._changed(measured, old, None)
            old = None
        # What the first list finds has not changed, or every restart would count as a burst of transitions.
        if not (obj := new or old) or not is_measured(self._ctx, obj) or not (old or self._ctx.store.listed):
            return
        if new and (old is None or old.status.conditions != new.status.conditions):
            for condition in new.status.conditions:
                before = old.status.condition(condition.type) if old else None
                if before is None or before.status != condition.status:
                    self._transition(measured, new, before, condition)
        if old and old.metadata.finalizers:
            for finalizer in old.metadata.finalizers:
                if new is None or finalizer not in new.metadata.finalizers:
                    self._say(measured, old, "Finalized", f"Finalized {finalizer}")
        if old and new is None and (deleted := old.metadata.deletion_timestamp):
            name, meaning = f"{measured.prefix}_termination_duration_seconds", "From an object's deletion to its end."
            self._ctx.metrics.observe(
                name, meaning, elapsed(deleted, self._ctx.clock.now()), BUCKETS, **measured.labels_of(old)
            )

    def _transition(self, measured: MeasuredKind, obj: Conditioned, before: Condition | None, after: Condition) -> None:
        metrics, prefix, own = self._ctx.metrics, f"{measured.prefix}_status_condition", measured.labels_of(obj)
        labels = own | {"type": after.type, "status": after.status}
        metrics.count(f"{prefix}_transitions_total", "Changes of status.", 1, **labels, reason=after.reason)
        if before is None:
            return
        if before.last_transition_time:
            lasted = elapsed(before.last_transition_time, after.last_transition_time or self._ctx.clock.now())
            labels["status"] = before.status
            metrics.observe(f"{prefix}_transition_seconds", "How long a status lasted.", lasted, BUCKETS, **labels)
        if isinstance(obj, Node | CapacityBuffer):  # whoever writes the other kinds' conditions announces them
            detail = f": {after.message}" if after.message else ""
            self._say(measured, obj, after.type, f"{after.type} is now {after.status}{detail}")

    def _say(self, measured: MeasuredKind, obj: Conditioned, reason: str, message: str) -> None:
        ctx = self._ctx
        if ctx.settings.object_gauges and (not isinstance(obj, Node) or _class_key(ctx) in obj.metadata.labels):
            ctx.events.normal(measured.kind, obj, reason, message)


def _class_key(ctx: Context) -> str:
    return keys.class_label(ctx.provider.class_kind.group, ctx.provider.class_kind.name)
