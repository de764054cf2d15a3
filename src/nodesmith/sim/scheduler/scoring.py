"""The scores of kube-scheduler's default profile, each from 0 to 100 before its weight. Images are not scored."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from nodesmith.api import keys
from nodesmith.api.core.pods import NodeSelectorTerm, Pod
from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.api.core.selectors import satisfied
from nodesmith.api.core.taints import PREFER_NO_SCHEDULE, tolerated
from nodesmith.api.kinds import SERVICE
from nodesmith.cluster.needs import PodNeeds
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.sim.scheduler.state import SchedulerCache, preferred_affinities, spread_owner_of

TAINT_WEIGHT, NODE_AFFINITY_WEIGHT, SPREAD_WEIGHT, POD_AFFINITY_WEIGHT = 3, 2, 2, 2
DEFAULT_HOST_SKEW, DEFAULT_ZONE_SKEW = 3, 5

Scores = Sequence[int]


def resource_score(
    cache: SchedulerCache, needs: PodNeeds, assumed: tuple[int, int], node: NodeState, packs: bool
) -> int:
    """The node's least-allocated score, or most-allocated if `packs`, plus its balanced-allocation score."""
    requests, fits, shares = dict(needs.requests), [], []
    for resource, extra in zip((CPU, MEMORY), assumed, strict=True):
        if size := node.shape.allocatable.get(resource):
            used = node.requested.get(resource, 0) + requests.get(resource, 0)
            shares.append(min(used / size, 1))
            used = min(size, used + extra + cache.assumed[resource].get(node.name, 0))
            fits.append((used if packs else size - used) * 100 // size)
    if not fits:
        return 0
    balance = int((1 - abs(shares[0] - shares[-1]) / 2) * 100) if CPU in requests or MEMORY in requests else 0
    return sum(fits) // len(fits) + balance


def soft_taints(pod: Pod, node: NodeState) -> int:
    return sum(t.effect == PREFER_NO_SCHEDULE and not tolerated(t, pod.spec.tolerations) for t in node.shape.taints)


def relative_scores(cache: SchedulerCache, state: PodState, nodes: Sequence[NodeState]) -> Iterator[tuple[int, Scores]]:
    """The weighted scores that compare the nodes with one another. One that is the same for all may be left out."""
    pod = state.pod
    taints = [soft_taints(pod, node) if node.shape.taints else 0 for node in nodes]
    if any(taints):
        yield TAINT_WEIGHT, [100 - score for score in _scaled(taints)]
    if terms := pod.spec.affinity.node_affinity.preferred:
        weights = [sum(term.weight for term in terms if _selects(term.preference, node)) for node in nodes]
        yield NODE_AFFINITY_WEIGHT, _scaled(weights)
    spread = _own_spread if pod.spec.topology_spread_constraints else _default_spread
    if crowding := spread(cache, state, nodes):
        yield SPREAD_WEIGHT, _emptiest_first(crowding)
    if inter_pod := _pod_affinity_scores(cache, state, nodes):
        low, high = min(inter_pod), max(inter_pod)
        yield POD_AFFINITY_WEIGHT, [100 * (total - low) // (high - low or 1) for total in inter_pod]


def _selects(term: NodeSelectorTerm, node: NodeState) -> bool:
    if not (term.match_expressions or term.match_fields):
        return False
    return satisfied(term.match_expressions, node.shape.labels) and all(f.admits(node.name) for f in term.match_fields)


def _scaled(values: Scores) -> Scores:
    highest = max(values) or 1
    return [100 * value // highest for value in values]


def _emptiest_first(crowding: Sequence[float | None]) -> Scores:
    """Scores the least crowded node highest. None stands for a node that lacks a topology key."""
    rounded = [None if value is None else int(value + 0.5) for value in crowding]
    known = [value for value in rounded if value is not None] or [0]
    low, high = min(known), max(known)
    return [0 if value is None else 100 * (high + low - value) // high if high else 100 for value in rounded]


def _own_spread(cache: SchedulerCache, state: PodState, nodes: Sequence[NodeState]) -> Sequence[float | None]:
    spreads = [spread for preference in state.cls.needs.preferences for spread in preference.spreads]
    if not spreads:
        return []
    totals = {node: 0.0 for node in nodes if all(spread.query.key in node.shape.labels for spread in spreads)}
    for spread in spreads:
        key, counts = spread.query.key, cache.model.topology.tallies[spread.query].counts
        weight = math.log(len({node.shape.labels[key] for node in totals}) + 2)
        for node in totals:
            totals[node] += counts.get(node.shape.labels[key], 0) * weight + spread.max_skew - 1
    return [totals.get(node) for node in nodes]


def _default_spread(cache: SchedulerCache, state: PodState, nodes: Sequence[NodeState]) -> Sequence[float | None]:
    """How crowded each node's host and zone are with the peers of a pod that has no constraints."""
    peers = _peers(cache, state.pod)
    if peers is None:
        return []
    filters = state.cls.needs.required.filters
    by_zone: dict[str | None, int] = {}
    for name, count in peers.items():
        if (node := cache.model.nodes.get(name)) and (not filters or all(f.passes(node.shape.labels) for f in filters)):
            zone = node.shape.labels.get(keys.ZONE)
            by_zone[zone] = by_zone.get(zone, 0) + count
    zones = [node.shape.labels.get(keys.ZONE) for node in nodes]
    host_weight, zone_weight = math.log(len(nodes) + 2), math.log(len(set(zones)) + 2)
    for_zone = {z: 0 if z is None else by_zone.get(z, 0) * zone_weight + DEFAULT_ZONE_SKEW - 1 for z in set(zones)}
    return [
        peers.get(node.name, 0) * host_weight + DEFAULT_HOST_SKEW - 1 + for_zone[zone]
        for node, zone in zip(nodes, zones, strict=True)
    ]


def _peers(cache: SchedulerCache, pod: Pod) -> Mapping[str, int] | None:
    """By node, the pods of the same owner or, failing one, of the same Services."""
    if owner := spread_owner_of(pod):
        return cache.pods_by_owner.get(owner, {})
    namespace, labels = pod.metadata.namespace, pod.metadata.labels.items()
    services = cache.server.all(SERVICE).values()
    selectors = (service.spec.selector.items() for service in services if service.metadata.namespace == namespace)
    if not (selected := {label for selector in selectors if selector <= labels for label in selector}):
        return None
    others = (state.pod for state in cache.model.pods.all.values() if state.cls.identity.namespace == namespace)
    return Counter(p.spec.node_name for p in others if not p.deleting and selected <= p.metadata.labels.items())


def _pod_affinity_scores(cache: SchedulerCache, state: PodState, nodes: Sequence[NodeState]) -> Scores:
    """For each node, the weights of the pod's affinities for the pods there, and of theirs for it."""
    weights: Counter[tuple[str, str | None]] = Counter()
    for query, weight in preferred_affinities(state):
        for domain, count in cache.model.topology.tallies[query].counts.items():
            weights[query.key, domain] += weight * count
    for query in state.cls.counted_by:
        for name, weight in cache.affinity_weights.get(query, {}).items():
            if (node := cache.model.nodes.get(name)) and query.key in node.shape.labels:
                weights[query.key, node.shape.labels[query.key]] += weight
    topology_keys = {key for key, _ in weights}
    return [sum(weights[key, n.shape.labels.get(key)] for key in topology_keys) for n in nodes] if weights else []
