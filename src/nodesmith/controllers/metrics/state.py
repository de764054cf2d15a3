"""Metrics on nodes, pools and pods. The gauges are read from the store at each scrape, and cost nothing in between."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU, Resources, add_resources, readable_resources
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_OVERLAY, NODE_POOL, POD
from nodesmith.api.overlay import NodeOverlay
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey
from nodesmith.cluster.overlays import applying_to, price_under
from nodesmith.cluster.pod_needs import pod_limits, pod_requests
from nodesmith.controllers.metrics.conditions import condition_gauges, is_measured, measured_kinds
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
ALLOCATABLE = "karpenter_nodes_allocatable"
OVERHEAD = "karpenter_nodes_system_overhead"
POD_REQUESTS = "karpenter_nodes_total_pod_requests"
POD_LIMITS = "karpenter_nodes_total_pod_limits"
DAEMON_REQUESTS = "karpenter_nodes_total_daemon_requests"
DAEMON_LIMITS = "karpenter_nodes_total_daemon_limits"
_NODE_AMOUNTS = {
    ALLOCATABLE: "What the node offers to pods.",
    OVERHEAD: "The node's capacity less its allocatable.",
    POD_REQUESTS: "The requests of all unfinished pods on the node.",
    POD_LIMITS: "The limits of all unfinished pods on the node.",
    DAEMON_REQUESTS: "The requests of the node's DaemonSet pods.",
    DAEMON_LIMITS: "The limits of the node's DaemonSet pods.",
}
_NODE_IDENTITY = ("node_name", "phase", "managed")
_RESOURCE = "resource_type"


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


def register_state_metrics(ctx: Context) -> None:
    pods = PodMetrics(ctx)
    ctx.metrics.sources.append(_ClusterGauges(ctx).read)
    if ctx.settings.object_gauges:
        ctx.metrics.sources.append(lambda: _object_gauges(ctx, pods))


class _ClusterGauges:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._unsynced_since: datetime | None = None

    def read(self) -> list[Metric]:
        ctx, store, now = self._ctx, self._ctx.store, self._ctx.clock.now()
        launched = (claim for claim in store.all(NODE_CLAIM) if claim.status.provider_id and ctx.manages(claim))
        booting = sum(1 for claim in launched if not store.nodes_of(claim))
        self._unsynced_since = None if store.current else self._unsynced_since or now
        nodes, unsynced = len(store.all(NODE)) + booting, (now - (self._unsynced_since or now)).total_seconds()
        gauges = (
            ("karpenter_cluster_state_node_count", "Nodes, and launched claims that have none yet.", nodes),
            ("karpenter_cluster_state_synced", "1 while every watch is up.", store.current),
            (
                "karpenter_cluster_state_unsynced_time_seconds",
                "For how long scrapes have found a watch down.",
                unsynced,
            ),
        )
        return [GaugeMetricFamily(*gauge) for gauge in gauges]


def _object_gauges(ctx: Context, pod_metrics: PodMetrics) -> Iterator[Metric]:
    """The gauges of single objects. Those are immutable, so lists of them are a snapshot."""
    store, now = ctx.store, ctx.clock.now()
    pools = [pool for pool in store.all(NODE_POOL) if ctx.manages(pool)]
    claims = [claim for claim in store.all(NODE_CLAIM) if ctx.manages(claim)]
    hosts = [NodeWithPods(node, store.claim_of(node) is not None, store.pods_on(node.name)) for node in store.all(NODE)]
    pods, starting = list(store.all(POD)), list(pod_metrics.starting.values())
    conditioned = [(m, [obj for obj in store.all(m.kind) if is_measured(ctx, obj)]) for m in measured_kinds(ctx)]
    classes = store.all(ctx.provider.class_kind)
    catalogues = {node_class.name: ctx.provider.instance_types(node_class) for node_class in classes}
    overlays = list(store.all(NODE_OVERLAY)) if NODE_OVERLAY in store.kinds else []
    label_keys = _node_label_keys(catalogues.values())

    def families() -> Iterator[Metric]:
        yield from _nodes(hosts, label_keys, now)
        yield from _pools(pools)
        yield _costs(pools, claims, catalogues, overlays)
        for measured, objects in conditioned:
            yield from condition_gauges(measured, objects, now)
        yield pod_states(pods, hosts)
        yield from pod_waits(starting, now)

    return families()


def _nodes(hosts: Iterable[NodeWithPods], label_keys: Mapping[str, str], now: datetime) -> Iterator[Metric]:
    names = (*_NODE_IDENTITY, *label_keys)
    families = {n: GaugeMetricFamily(n, about, labels=(*names, _RESOURCE)) for n, about in _NODE_AMOUNTS.items()}
    ages = GaugeMetricFamily("karpenter_nodes_current_lifetime_seconds", "The node's age.", labels=names)
    allocatable: Resources = {}
    requested: Resources = {}
    for node, managed, pods in hosts:
        identity = (node.name, node.status.phase, flag(managed))
        labels = (*identity, *(node.metadata.labels.get(key, "") for key in label_keys.values()))
        ages.add_metric(labels, (now - (node.metadata.creation_timestamp or now)).total_seconds())
        amounts = _amounts(node, pods)
        for name, resources in amounts.items():
            _add_amounts(families[name], labels, resources)
        add_resources(allocatable, amounts[ALLOCATABLE])
        add_resources(requested, amounts[POD_REQUESTS])
    yield from (*families.values(), ages, _utilization(requested, allocatable))


def _amounts(node: Node, pods: Iterable[Pod]) -> dict[str, Resources]:
    amounts: dict[str, Resources] = {name: {} for name in _NODE_AMOUNTS}
    amounts[ALLOCATABLE] = readable_resources(node.status.allocatable)
    amounts[OVERHEAD] = readable_resources(node.status.capacity)
    add_resources(amounts[OVERHEAD], amounts[ALLOCATABLE], times=-1)
    for pod in pods:
        if pod.finished:
            continue
        with suppress(ValueError):
            requests, limits = pod_requests(pod.spec, pod.status), pod_limits(pod.spec)
            add_resources(amounts[POD_REQUESTS], requests)
            add_resources(amounts[POD_LIMITS], limits)
            if pod.is_daemon:
                add_resources(amounts[DAEMON_REQUESTS], requests)
                add_resources(amounts[DAEMON_LIMITS], limits)
    return amounts


def _node_label_keys(catalogues: Iterable[Sequence[InstanceType]]) -> dict[str, str]:
    """The well-known labels and the provider's own, each under its name in a metric."""
    sold = {key for types in catalogues for type_ in types for key in type_.labels}
    by_name: dict[str, str] = {}
    for key in (*sorted(keys.WELL_KNOWN_LABELS), *sorted(sold)):
        by_name.setdefault(re.sub(r"\W", "_", key.rpartition("/")[2].lower()), key)
    return by_name


def _pools(pools: Iterable[NodePool]) -> Iterator[Metric]:
    labels = ("nodepool", _RESOURCE)
    usage = GaugeMetricFamily("karpenter_nodepools_usage", "The capacity of the pool's nodes.", labels=labels)
    limit = GaugeMetricFamily("karpenter_nodepools_limit", "The pool's limits.", labels=labels)
    for pool in pools:
        _add_amounts(usage, (pool.name,), readable_resources(pool.status.resources))
        _add_amounts(limit, (pool.name,), readable_resources(pool.spec.limits))
    yield from (usage, limit)


def _costs(
    pools: Iterable[NodePool],
    claims: Iterable[NodeClaim],
    catalogues: Mapping[str, Sequence[InstanceType]],
    overlays: Sequence[NodeOverlay],
) -> Metric:
    types = {(class_name, type_.name): type_ for class_name, own in catalogues.items() for type_ in own}
    by_name = {pool.name: pool for pool in pools}
    bills = dict.fromkeys(by_name, 0.0)
    for claim in claims:
        key = OfferingKey.of(claim.metadata.labels)
        type_ = types.get((claim.class_ref.name, key.instance_type))
        if type_ and claim.status.provider_id and claim.pool_name in bills:
            sold = next((offering for offering in type_.offerings if type_.key(offering) == key), Offering("", "", 0))
            own = applying_to(claim.metadata.labels, by_name[claim.pool_name], [type_], overlays)
            bills[claim.pool_name] += price_under(own, sold.price) + sum(sold.extras)
    family = GaugeMetricFamily("karpenter_nodepools_cost_total", "An hour of the pool's nodes.", labels=("nodepool",))
    for name, bill in bills.items():
        family.add_metric((name,), bill)
    return family


def _utilization(requested: Resources, allocatable: Resources) -> Metric:
    family = GaugeMetricFamily(
        "karpenter_cluster_utilization_percent", "Pods' requests as a share of all allocatable.", labels=(_RESOURCE,)
    )
    for resource, amount in allocatable.items():
        if amount:
            family.add_metric((_resource_type(resource),), 100 * requested.get(resource, 0) / amount)
    return family


def _add_amounts(family: GaugeMetricFamily, labels: Sequence[str], resources: Resources) -> None:
    for resource, amount in resources.items():
        family.add_metric((*labels, _resource_type(resource)), amount / 1000 if resource == CPU else amount)


def _resource_type(resource: str) -> str:
    return resource.lower().replace("-", "_")
