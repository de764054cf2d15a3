"""Whether a pod may go on a node. Each rule returns None for yes, and a reason for no."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from nodesmith.api.core.quantity import LARGEST, format_quantity
from nodesmith.api.core.taints import CORDON_TAINT, PREFER_NO_SCHEDULE, Taint, tolerated
from nodesmith.api.reasons import Reason
from nodesmith.cluster.features import FEATURE_OF
from nodesmith.cluster.layout import Topology
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, DomainCountQuery, NodeFilter, PodNeeds, Spread
from nodesmith.cluster.state import NodeShape, NodeState, PodClass, PodState
from nodesmith.cluster.volumes import VOLUME, Attachment


def fixed_refusal(needs: PodNeeds, constraints: Constraints, shape: NodeShape) -> Reason | None:
    """A refusal that no pod's coming or going would change."""
    if shape.cordoned and not tolerated(CORDON_TAINT, needs.tolerations):
        return Reason("Cordoned", "the node is cordoned")
    if refusal := taint_refusal(needs, shape.taints, constraints.heeds_soft_taints):
        return refusal
    return next((filter_refusal(f) for f in constraints.filters if not f.passes(shape.labels)), None)


def taint_refusal(needs: PodNeeds, taints: Iterable[Taint], heeds_soft_taints: bool = False) -> Reason | None:
    for taint in taints:
        if (heeds_soft_taints or taint.effect != PREFER_NO_SCHEDULE) and not tolerated(taint, needs.tolerations):
            return Reason("UntoleratedTaint", f"the pod does not tolerate the taint {taint}")
    return None


@lru_cache(maxsize=1024)
def filter_refusal(node_filter: NodeFilter) -> Reason:
    if feature := FEATURE_OF.get(node_filter):
        return Reason("NodeFeature", f"the pod needs the feature {feature}, which the node does not declare")
    code = "VolumeTopology" if node_filter.source == VOLUME else "NodeAffinity"
    return Reason(code, f"the pod's {node_filter.source} requires {node_filter}")


def resource_refusal(needs: PodNeeds, node: NodeState) -> Reason | None:
    for resource, amount in needs.requests:
        if amount > (free := node.free(resource)):
            wanted, left = format_quantity(amount, resource), format_quantity(max(free, 0), resource)
            return Reason("InsufficientResources", f"the pod requests {wanted} {resource}, and {left} is free")
    return None


def copies_with_room(needs: PodNeeds, node: NodeState) -> int:
    """How many such pods the node's free resources would hold."""
    allocatable, requested = node.shape.allocatable, node.requested
    copies = LARGEST
    for name, size in needs.requests:  # the hottest loop of all, and most nodes that are asked are full
        if (held := (allocatable.get(name, 0) - requested.get(name, 0)) // size) < copies:
            if held <= 0:
                return 0
            copies = held
    return copies


def port_refusal(needs: PodNeeds, node: NodeState) -> Reason | None:
    for port in needs.ports:
        for taken in filter(port.clashes_with, node.ports):
            what = f"host port {port.port}/{port.protocol}"
            if owner := taken.daemon_set:
                return Reason("HostPortTaken", f"DaemonSet {owner} has {what}", f"daemonset/{owner}")
            return Reason("HostPortTaken", f"another pod has {what}")
    return None


def attach_refusal(attachments: Sequence[Attachment], node: NodeState) -> Reason | None:
    if not attachments:
        return None
    for driver, limit in node.shape.attach_limits.items():
        added = sum(a.driver == driver and a not in node.attachments for a in attachments)
        if added and added + sum(a.driver == driver for a in node.attachments) > limit:
            return Reason("VolumeAttachLimit", f"the node can attach only {limit} volumes of {driver}")
    return None


ReachableDomains = Mapping[str, Collection[str]]
"""By topology key, the domains in which a node could be bought for a pod.

kube-scheduler spreads only over domains that have a node. Given a reach, a spread must hold over these domains too,
and over one more empty host.
"""


def neighbour_refusal(
    topology: Topology,
    cls: PodClass,
    constraints: Constraints,
    labels: Mapping[str, str],
    reach: ReachableDomains | None = None,
    *,
    per_host: bool | None = None,
) -> Reason | None:
    """A refusal by affinity, anti-affinity or spread. `per_host` selects the rules on hosts or on wider domains."""
    for spread in constraints.spreads:
        if per_host in (None, spread.query.per_host) and (why := _spread_refusal(topology, cls, spread, labels, reach)):
            return why
    for group in constraints.affinity:
        if why := _affinity_refusal(topology, cls, [q for q in group if per_host in (None, q.per_host)], labels):
            return why
    for query in constraints.anti_affinity:
        if per_host in (None, query.per_host) and labels.get(query.key) in topology.tallies[query].counts:
            return Reason("PodAntiAffinity", f"the pod's anti-affinity shuns {query} in {_place(query, labels)}")
    for query, tally in cls.counted_by.items():
        repelled = tally.repellers and labels.get(query.key) in tally.repellers
        if repelled and per_host in (None, query.per_host) and query.selects(cls.identity):
            return Reason("PodAntiAffinity", f"a pod in {_place(query, labels)} has an anti-affinity to {query}")
    return None


def spread_floor(topology: Topology, spread: Spread, reach: ReachableDomains | None = None) -> int:
    """The count in the emptiest domain."""
    query = spread.query
    if query.scope is None or (reach is not None and query.per_host):
        return 0
    counts = topology.tallies[query].counts
    domains: Collection[str] = topology.domains[query.scope].sizes[query.key]
    if reach and query.key in reach:
        domains = {*domains, *reach[query.key]}
    if len(domains) < spread.min_domains or len(domains) > len(counts):
        return 0
    return min((counts.get(domain, 0) for domain in domains), default=0)


def _spread_refusal(
    topology: Topology, cls: PodClass, spread: Spread, labels: Mapping[str, str], reach: ReachableDomains | None
) -> Reason | None:
    query = spread.query
    if query.key not in labels:
        return Reason("TopologySpread", f"the pod's topology spread needs a node with the label {query.key}")
    joins = query in cls.counted_by or query.selects(cls.identity)
    count = topology.tallies[query].counts.get(labels[query.key], 0) + joins
    if count <= spread.max_skew or (skew := count - spread_floor(topology, spread, reach)) <= spread.max_skew:
        return None
    where = _place(query, labels)
    return Reason(
        "TopologySpread",
        f"the pod's topology spread allows a skew of {spread.max_skew}, and {where} would make it {skew}",
    )


def _affinity_refusal(
    topology: Topology, cls: PodClass, group: Sequence[DomainCountQuery], labels: Mapping[str, str]
) -> Reason | None:
    for query in group:
        if query.key not in labels:
            return Reason("PodAffinity", f"the pod's affinity needs a node with the label {query.key}")
    unmet = next((query for query in group if labels[query.key] not in topology.tallies[query].counts), None)
    if unmet is None:
        return None
    if unmet in cls.counted_by and not any(topology.tallies[query].counts for query in group):
        return None  # the first of a group that has an affinity to itself may start anywhere
    return Reason("PodAffinity", f"the pod's affinity needs {unmet} in {_place(unmet, labels)}")


def _place(query: DomainCountQuery, labels: Mapping[str, str]) -> str:
    return "that node" if query.per_host else f"{query.key}={labels[query.key]}"


def refusal(cluster: Cluster, pod: PodState, node: NodeState) -> Reason | None:
    """kube-scheduler's verdict."""
    needs = pod.cls.needs
    return (
        refusal_everywhere(cluster, pod)
        or fixed_refusal(needs, needs.required, node.shape)
        or resource_refusal(needs, node)
        or inter_pod_refusal(cluster, pod, needs.required, node)
    )


def refusal_everywhere(cluster: Cluster, pod: PodState) -> Reason | None:
    """A refusal that no node would lift."""
    for claim in pod.volumes.exclusive_claims:
        for other in cluster.pods.by_claim.get(claim, {}).values():
            if other is not pod and other.pod.spec.node_name in cluster.nodes:
                message = f"PersistentVolumeClaim {claim} is ReadWriteOncePod, and pod {other.pod.key} has it"
                return Reason("VolumeInUse", message, f"pod/{other.pod.key}")
    return pod.volumes.problem


def inter_pod_refusal(
    cluster: Cluster, pod: PodState, constraints: Constraints, node: NodeState, reach: ReachableDomains | None = None
) -> Reason | None:
    """A refusal for the sake of other pods, for anything but the resources that they take."""
    return (
        port_refusal(pod.cls.needs, node)
        or attach_refusal(pod.volumes.attachments, node)
        or neighbour_refusal(cluster.topology, pod.cls, constraints, node.shape.labels, reach)
    )
