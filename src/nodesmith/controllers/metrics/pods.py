"""Metrics on pods: their state at each scrape, and how long they take to be bound and to start."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import POD
from nodesmith.controllers.metrics.registry import elapsed
from nodesmith.controllers.runtime.context import Context

_FROM_NODE = {
    "nodepool": keys.NODE_POOL,
    "zone": keys.ZONE,
    "arch": keys.ARCH,
    "capacity_type": keys.CAPACITY_TYPE,
    "instance_type": keys.INSTANCE_TYPE,
}
_IDENTITY = ("name", "namespace")
_STATE_LABELS = (*_IDENTITY, "owner", "phase", "ready", "scheduled", "node", "managed", *_FROM_NODE)


class NodeWithPods(NamedTuple):
    """A node, whether we manage it, and its pods, as a scrape found them."""

    node: Node
    managed: bool
    pods: list[Pod]


def flag(value: object) -> str:
    return "true" if value else "false"


class PodMetrics:
    """Measures how long pods take to be bound and to become ready."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        # Only pods that were seen waiting count, so neither a restart nor a readiness probe that flaps adds a sample.
        self.starting: dict[str, Pod] = {}
        meaning = "Time from a pod's creation until it is first ready."
        self._startups = ctx.metrics.summary("karpenter_pods_startup_duration_seconds", meaning, (), ctx.clock)
        self._bindings = ctx.metrics.histogram(
            "karpenter_pods_bound_duration_seconds", "Time from a pod's creation until it is bound to a node."
        )
        ctx.store.subscribe(POD, self._pod_changed)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        waiting = self.starting.pop(old.key, None) if old else None
        if new is None:
            return
        if waiting and waiting.metadata.uid != new.metadata.uid:
            waiting = None
        if waiting and new.spec.node_name and not waiting.spec.node_name:
            self._bindings.observe(self._age_at(new, "PodScheduled"))
        if waiting and new.ready:
            self._startups.observe(self._age_at(new, "Ready"))
        elif (waiting or new.status.phase == "Pending") and not (new.finished or new.ready):
            self.starting[new.key] = new

    def _age_at(self, pod: Pod, condition_type: str) -> float:
        condition = pod.status.condition(condition_type)
        since = condition.last_transition_time if condition and condition.status == "True" else None
        return elapsed(pod.metadata.creation_timestamp, since or self._ctx.clock.now())


def pod_waits(starting: Iterable[Pod], now: datetime) -> Iterator[Metric]:
    unstarted = GaugeMetricFamily(
        "karpenter_pods_unstarted_time_seconds", "The age of a pod that has yet to be ready.", labels=_IDENTITY
    )
    unbound = GaugeMetricFamily(
        "karpenter_pods_unbound_time_seconds", "The age of a pod that has no node.", labels=_IDENTITY
    )
    for pod in starting:
        for family in (unstarted,) if pod.spec.node_name else (unstarted, unbound):
            family.add_metric((pod.name, pod.metadata.namespace), elapsed(pod.metadata.creation_timestamp, now))
    yield from (unstarted, unbound)


def pod_states(pods: Iterable[Pod], hosts: Iterable[NodeWithPods]) -> Metric:
    family = GaugeMetricFamily("karpenter_pods_state", "1 for each pod, with its state.", labels=_STATE_LABELS)
    by_node = {host.node.name: _node_labels(host.managed, host.node.metadata.labels) for host in hosts}
    nowhere = _node_labels(False, {})
    for pod in pods:
        state = (pod.name, pod.metadata.namespace, _owner_path(pod), pod.status.phase, flag(pod.ready))
        node_name = pod.spec.node_name
        family.add_metric((*state, flag(node_name), node_name, *by_node.get(node_name, nowhere)), 1)
    return family


def _node_labels(managed: bool, labels: Mapping[str, str]) -> tuple[str, ...]:
    return (flag(managed), *(labels.get(key, "") for key in _FROM_NODE.values()))


def _owner_path(pod: Pod) -> str:
    if not pod.metadata.owner_references:
        return ""
    owner = pod.controller or pod.metadata.owner_references[0]
    return f"/apis/{owner.api_version}/namespaces/{pod.metadata.namespace}/{owner.kind.lower()}s/{owner.name}"
