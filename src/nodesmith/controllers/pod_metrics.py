"""Metrics on pods: their state at each scrape, and how long they take to be bound and to start."""

from collections.abc import Iterator
from datetime import datetime

from prometheus_client.core import GaugeMetricFamily, Metric

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, POD
from nodesmith.api.pods import Pod
from nodesmith.controllers.context import Context

_FROM_NODE = {
    "nodepool": keys.NODE_POOL,
    "zone": keys.ZONE,
    "arch": keys.ARCH,
    "capacity_type": keys.CAPACITY_TYPE,
    "instance_type": keys.INSTANCE_TYPE,
}
_IDENTITY = ("name", "namespace")
_STATE_LABELS = (*_IDENTITY, "owner", "phase", "ready", "scheduled", "node", "managed", *_FROM_NODE)


def flag(value: object) -> str:
    return "true" if value else "false"


class PodMetrics:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        # Only pods that were seen waiting count, so neither a restart nor a readiness probe that flaps adds a sample.
        self._starting: dict[str, Pod] = {}
        self._startups = ctx.metrics.summary(
            "karpenter_pods_startup_duration_seconds", "Time from a pod's creation until it is first ready."
        )
        self._bindings = ctx.metrics.histogram(
            "karpenter_pods_bound_duration_seconds", "Time from a pod's creation until it is bound to a node."
        )
        ctx.store.subscribe(POD, self._pod_changed)

    def collect(self) -> Iterator[Metric]:
        yield self._states()
        unstarted = GaugeMetricFamily(
            "karpenter_pods_unstarted_time_seconds", "The age of a pod that has yet to be ready.", labels=_IDENTITY
        )
        unbound = GaugeMetricFamily(
            "karpenter_pods_unbound_time_seconds", "The age of a pod that has no node.", labels=_IDENTITY
        )
        now = self._ctx.clock.now()
        for pod in self._starting.values():
            for family in (unstarted,) if pod.spec.node_name else (unstarted, unbound):
                family.add_metric((pod.name, pod.metadata.namespace), _age(pod, now))
        yield from (unstarted, unbound)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        waiting = self._starting.pop(old.key, None) if old else None
        if new is None:
            return
        if waiting and waiting.metadata.uid != new.metadata.uid:
            waiting = None
        if waiting and new.spec.node_name and not waiting.spec.node_name:
            self._bindings.observe(self._age_at(new, "PodScheduled"))
        if waiting and new.ready:
            self._startups.observe(self._age_at(new, "Ready"))
        elif (waiting or new.status.phase == "Pending") and not (new.finished or new.ready):
            self._starting[new.key] = new

    def _age_at(self, pod: Pod, condition_type: str) -> float:
        condition = pod.status.condition(condition_type)
        since = condition.last_transition_time if condition and condition.status == "True" else None
        return _age(pod, since or self._ctx.clock.now())

    def _states(self) -> Metric:
        family = GaugeMetricFamily("karpenter_pods_state", "1 for each pod, with its state.", labels=_STATE_LABELS)
        places: dict[str, tuple[str, ...]] = {}
        for pod in self._ctx.store.all(POD):
            if (node_name := pod.spec.node_name) not in places:
                places[node_name] = self._place(node_name)
            state = (pod.name, pod.metadata.namespace, _owner_path(pod), pod.status.phase, flag(pod.ready))
            family.add_metric(state + places[node_name], 1)
        return family

    def _place(self, node_name: str) -> tuple[str, ...]:
        node = self._ctx.store.get(NODE, node_name)
        labels = node.metadata.labels if node else {}
        managed = node and self._ctx.store.claim_of(node)
        return (flag(node_name), node_name, flag(managed), *(labels.get(key, "") for key in _FROM_NODE.values()))


def _age(pod: Pod, moment: datetime) -> float:
    return max(0.0, (moment - (pod.metadata.creation_timestamp or moment)).total_seconds())


def _owner_path(pod: Pod) -> str:
    if not pod.metadata.owner_references:
        return ""
    owner = pod.controller or pod.metadata.owner_references[0]
    return f"/apis/{owner.api_version}/namespaces/{pod.metadata.namespace}/{owner.kind.lower()}s/{owner.name}"
