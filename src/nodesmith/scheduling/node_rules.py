"""The rules that look at one node alone."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from nodesmith.api.core.quantity import LARGEST, format_quantity
from nodesmith.api.core.taints import CORDON_TAINT, PREFER_NO_SCHEDULE, Taint, tolerated
from nodesmith.api.reasons import Reason
from nodesmith.cluster.features import FEATURE_OF
from nodesmith.cluster.needs import Constraints, Needs, NodeFilter
from nodesmith.cluster.state import NodeShape, NodeState
from nodesmith.cluster.volumes import VOLUME, Attachment


def fixed_refusal(needs: Needs, constraints: Constraints, shape: NodeShape) -> Reason | None:
    """A refusal that no pod's coming or going would change."""
    if shape.cordoned and not tolerated(CORDON_TAINT, needs.tolerations):
        return Reason("Cordoned", "the node is cordoned")
    if refusal := taint_refusal(needs, shape.taints, constraints.heeds_soft_taints):
        return refusal
    return next((filter_refusal(f) for f in constraints.filters if not f.passes(shape.labels)), None)


def taint_refusal(needs: Needs, taints: Iterable[Taint], heeds_soft_taints: bool = False) -> Reason | None:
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


def resource_refusal(needs: Needs, node: NodeState) -> Reason | None:
    for resource, amount in needs.requests:
        if amount > (free := node.free(resource)):
            wanted, left = format_quantity(amount, resource), format_quantity(max(free, 0), resource)
            return Reason("InsufficientResources", f"the pod requests {wanted} {resource}, and {left} is free")
    return None


def copies_with_room(needs: Needs, node: NodeState) -> int:
    """How many such pods the node's free resources would hold."""
    allocatable, requested = node.shape.allocatable, node.requested
    copies = LARGEST
    for name, size in needs.requests:  # the hottest loop of all, and most nodes that are asked are full
        if (held := (allocatable.get(name, 0) - requested.get(name, 0)) // size) < copies:
            if held <= 0:
                return 0
            copies = held
    return copies


def port_refusal(needs: Needs, node: NodeState) -> Reason | None:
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
