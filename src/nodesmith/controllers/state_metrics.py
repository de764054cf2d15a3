"""Gauges of the cluster's state. They are read from the store at each scrape, and cost nothing in between."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from prometheus_client.core import GaugeMetricFamily, Metric

from nodesmith.api import keys
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL
from nodesmith.api.nodes import Node
from nodesmith.api.quantity import CPU, Quantity, Resources, add_resources, parse_quantity
from nodesmith.cluster.requests import pod_limits, pod_requests
from nodesmith.controllers.context import Context
from nodesmith.controllers.pod_metrics import PodMetrics, flag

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


def register_state_metrics(ctx: Context) -> None:
    """The registry must then be scraped on the event loop's thread, which is the one that changes the store."""
    ctx.metrics.registry.register(_StateMetrics(ctx))
    ctx.metrics.registry.register(PodMetrics(ctx))


class _StateMetrics:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._unsynced_since: datetime | None = None

    def collect(self) -> Iterator[Metric]:
        ctx, now = self._ctx, self._ctx.clock.now()
        pools = [pool for pool in ctx.store.all(NODE_POOL) if ctx.manages(pool)]
        claims = [claim for claim in ctx.store.all(NODE_CLAIM) if ctx.manages(claim)]
        yield from self._cluster(claims, now)
        yield from self._nodes(now)
        yield from _pools(pools)
        yield _conditions("operator_nodepool_status_condition_count", pools)
        yield _conditions("operator_nodeclaim_status_condition_count", claims)
        yield _conditions("operator_node_status_condition_count", ctx.store.all(NODE))

    def _cluster(self, claims: Iterable[NodeClaim], now: datetime) -> Iterator[Metric]:
        store = self._ctx.store
        booting = sum(1 for claim in claims if claim.status.provider_id and not store.nodes_of(claim))
        self._unsynced_since = None if store.current else self._unsynced_since or now
        yield GaugeMetricFamily(
            "karpenter_cluster_state_node_count",
            "Nodes, and launched claims that have none yet.",
            len(store.all(NODE)) + booting,
        )
        yield GaugeMetricFamily("karpenter_cluster_state_synced", "1 while every watch is up.", store.current)
        yield GaugeMetricFamily(
            "karpenter_cluster_state_unsynced_time_seconds",
            "For how long scrapes have found a watch down.",
            (now - (self._unsynced_since or now)).total_seconds(),
        )

    def _nodes(self, now: datetime) -> Iterator[Metric]:
        label_keys = self._node_label_keys()
        names = (*_NODE_IDENTITY, *label_keys)
        families = {n: GaugeMetricFamily(n, about, labels=(*names, _RESOURCE)) for n, about in _NODE_AMOUNTS.items()}
        ages = GaugeMetricFamily("karpenter_nodes_current_lifetime_seconds", "The node's age.", labels=names)
        allocatable: Resources = {}
        requested: Resources = {}
        for node in self._ctx.store.all(NODE):
            identity = (node.name, node.status.phase, flag(self._ctx.store.claim_of(node)))
            labels = (*identity, *(node.metadata.labels.get(key, "") for key in label_keys.values()))
            ages.add_metric(labels, (now - (node.metadata.creation_timestamp or now)).total_seconds())
            amounts = self._amounts(node)
            for name, resources in amounts.items():
                _add_amounts(families[name], labels, resources)
            add_resources(allocatable, amounts[ALLOCATABLE])
            add_resources(requested, amounts[POD_REQUESTS])
        yield from (*families.values(), ages, _utilization(requested, allocatable))

    def _amounts(self, node: Node) -> dict[str, Resources]:
        amounts: dict[str, Resources] = {name: {} for name in _NODE_AMOUNTS}
        amounts[ALLOCATABLE], amounts[OVERHEAD] = _readable(node.status.allocatable), _readable(node.status.capacity)
        add_resources(amounts[OVERHEAD], amounts[ALLOCATABLE], times=-1)
        for pod in self._ctx.store.pods_on(node.name):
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

    def _node_label_keys(self) -> dict[str, str]:
        """The well-known labels and the provider's own, each under its name in a metric."""
        provider = self._ctx.provider
        classes = self._ctx.store.all(provider.class_kind)
        sold = {key for node_class in classes for type_ in provider.instance_types(node_class) for key in type_.labels}
        by_name: dict[str, str] = {}
        for key in (*sorted(keys.WELL_KNOWN_LABELS), *sorted(sold)):
            by_name.setdefault(re.sub(r"\W", "_", key.rpartition("/")[2].lower()), key)
        return by_name


def _pools(pools: Iterable[NodePool]) -> Iterator[Metric]:
    labels = ("nodepool", _RESOURCE)
    usage = GaugeMetricFamily("karpenter_nodepools_usage", "The capacity of the pool's nodes.", labels=labels)
    limit = GaugeMetricFamily("karpenter_nodepools_limit", "The pool's limits.", labels=labels)
    for pool in pools:
        _add_amounts(usage, (pool.name,), _readable(pool.status.resources))
        _add_amounts(limit, (pool.name,), _readable(pool.spec.limits))
    yield from (usage, limit)


def _conditions(name: str, objects: Iterable[NodePool | NodeClaim | Node]) -> Metric:
    labels = ("name", "namespace", "type", "status", "reason")
    family = GaugeMetricFamily(name, "1 for each condition of each object.", labels=labels)
    for obj in objects:
        for condition in obj.status.conditions:
            family.add_metric((obj.name, "", condition.type, condition.status, condition.reason), 1)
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


def _readable(quantities: Mapping[str, Quantity]) -> Resources:
    """One bad quantity must not fail the whole scrape."""
    amounts = {}
    for resource, quantity in quantities.items():
        with suppress(ValueError):
            amounts[resource] = parse_quantity(quantity, resource)
    return amounts
