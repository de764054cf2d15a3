"""What a node offers pods, given its Node, its NodeClaim or both."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import Resources, parse_resources, raise_resources, readable_resources
from nodesmith.api.core.storage import CsiNode
from nodesmith.api.core.taints import DISRUPTED_TAINT, among, is_ephemeral, undeclared_taints
from nodesmith.api.karpenter import REGISTERED, NodeClaim, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.catalogue import offerings_for
from nodesmith.cluster.needs import NODE_NAME
from nodesmith.cluster.node_sizes import reported_limits
from nodesmith.cluster.offerings import Catalogues
from nodesmith.cluster.state import NodeShape


def future_labels(name: str, labels: Mapping[str, str]) -> dict[str, str]:
    """The labels of a node that has not joined yet, with those that its kubelet will add."""
    milestones = {keys.REGISTERED: "true", keys.INITIALIZED: "true"}
    return {**keys.with_aliases(labels), **milestones, keys.HOSTNAME: name, NODE_NAME: name}


def startup_deadline(claim: NodeClaim, pool: NodePool | None) -> datetime | None:
    """Until when an undeclared taint counts as a startup taint, if it is expected or precedes any workload."""
    created = claim.metadata.creation_timestamp
    return created and created + pool_settings(pool).initialize_timeout


def shape_of_node(node: Node, csi_node: CsiNode | None) -> NodeShape:
    """The node exactly as kube-scheduler sees it."""
    return NodeShape(
        labels={**node.metadata.labels, NODE_NAME: node.name},
        taints=node.spec.taints,
        allocatable=parse_resources(node.status.allocatable),
        capacity=parse_resources(node.status.capacity),
        cordoned=node.spec.unschedulable,
        leaving=node.deleting,
        attach_limits=reported_limits(csi_node),
    )


def shape_of_joined(seen: NodeShape, node: Node, claim: NodeClaim, young: bool, used: bool) -> NodeShape:
    """A claim's node as it will be once it has finished starting. `used` is whether it has had a workload."""
    passing = undeclared_taints(seen.taints, claim.spec.all_taints) if young else []
    if passing and used and node.initialized:
        expected = claim.metadata.annotations.get(keys.EXPECTED_TAINTS, "").split(",")
        passing = [taint for taint in passing if taint.key in expected]
    # One that is overdue may be kept by a pod that tolerates its taints. The others must not wait for it for ever.
    booting = not node.initialized and (young or not node.registered)
    shape = replace(seen, leaving=seen.leaving or claim.deleting, starting=bool(passing) or booting)
    taints = [taint for taint in seen.taints if taint not in passing]
    if booting:
        taints = [t for t in taints if not (is_ephemeral(t) or among(t, claim.spec.startup_taints or ()))]
        shape = replace(
            shape,
            labels=future_labels(node.name, claim.metadata.labels) | dict(seen.labels),
            allocatable=_filled(seen.allocatable, readable_resources(claim.status.allocatable)),
            capacity=_filled(seen.capacity, readable_resources(claim.status.capacity)),
        )
    if not node.registered:
        taints += [taint for taint in claim.spec.taints or () if not among(taint, taints)]
    if shape.leaving and not among(DISRUPTED_TAINT, taints):
        taints.append(DISRUPTED_TAINT)
    return replace(shape, taints=tuple(taints))


def shape_of_claim(claim: NodeClaim, catalogues: Catalogues) -> NodeShape:
    """The node that a claim is waiting for."""
    labels = claim.metadata.labels
    allocatable, capacity = readable_resources(claim.status.allocatable), readable_resources(claim.status.capacity)
    if not claim.status.provider_id:
        labels, allocatable, capacity = _likely_launch(claim, catalogues)
    leaving = claim.deleting or claim.status.is_true(REGISTERED)  # a registered claim has lost its node
    taints = claim.spec.taints or ()
    shape = NodeShape(future_labels(claim.name, labels), taints, allocatable, capacity, starting=True, leaving=leaving)
    return catalogues.as_expected(shape, claim)


def _likely_launch(claim: NodeClaim, catalogues: Catalogues) -> tuple[dict[str, str], Resources, Resources]:
    """The cheapest offering's labels and size. For limits, the largest capacity that the launch could bring."""
    table = catalogues.table(claim.class_ref, claim.pool_name)
    try:
        requests = parse_resources(claim.spec.resources.requests)
    except ValueError:  # its launch will fail and say so
        return claim.metadata.labels, {}, {}
    offerings = offerings_for(claim, table.types) if table else []
    if table is None or not offerings:
        return claim.metadata.labels, requests, requests
    capacity: Resources = {}
    for type_ in dict.fromkeys(type_ for type_, _ in offerings):
        raise_resources(capacity, table.most_capacity(type_))
    usable = ((t, o) for t, o in offerings if o.available and catalogues.unavailable.isdisjoint(t.refusal_keys(o)))
    type_, offering = next(usable, offerings[0])
    return type_.node_labels(offering) | claim.metadata.labels, table.size(type_), capacity


def _filled(reported: Resources, promised: Resources) -> Resources:
    return promised | {resource: amount for resource, amount in reported.items() if amount}
