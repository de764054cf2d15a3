"""Decisions about a new node: the taints it starts with, whether it is initialized, and whether it ever will be."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import format_quantity, parse_resources
from nodesmith.api.core.taints import UNREGISTERED_TAINT, Taint, among, is_ephemeral, tolerated, undeclared_taints
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.reasons import Reason
from nodesmith.cluster.needs import NODE_NAME, tolerates_all
from nodesmith.cluster.pod_needs import NeedsReader

LEAST_SHARE_OF_PREDICTED = 0.9  # a prediction is an estimate, so a small shortfall is no fault


@dataclass(frozen=True)
class TaintHistory:
    """Every taint that a node has been seen to carry."""

    taints: tuple[Taint, ...] = ()
    complete: bool = False
    """Whether it goes back to the node's creation."""


def taints_at_registration(claim: NodeClaim, node: Node, history: TaintHistory, pods: Iterable[Pod]) -> list[Taint]:
    """The node's taints once it is registered. A startup taint is added only if the node cannot have had it before."""
    taints = [taint for taint in node.spec.taints if not taint.same_as(UNREGISTERED_TAINT)]
    if node.metadata.labels.get(keys.DO_NOT_SYNC_TAINTS) == "true":
        return taints
    wanted = list(claim.spec.taints or ())
    seen = (*history.taints, *node.spec.taints)
    joined_with_its_taints = any(among(taint, seen) for taint in claim.spec.all_taints)
    agent_may_have_run = any(pod.status.phase != "Pending" or pod.status.start_time for pod in pods)
    if history.complete or not (joined_with_its_taints or agent_may_have_run):
        wanted += [taint for taint in claim.spec.startup_taints or () if not among(taint, seen)]
    for taint in wanted:
        if not among(taint, taints):
            taints.append(taint)
    return taints


def initialization_blocker(claim: NodeClaim, node: Node) -> Reason | None:
    """The first thing that the node still lacks. Its code is the reason of the `Initialized` condition."""
    where = f"node/{node.name}"
    if not node.ready:
        return Reason("NodeNotReady", f"node {node.name} is not Ready", where)
    if taints := [taint for taint in node.spec.taints if among(taint, claim.spec.startup_taints or ())]:
        message = f"node {node.name} still has the startup {name_taints(taints)}"
        return Reason("StartupTaintsExist", message, where, fix="check the agent that should remove it")
    if taints := [taint for taint in node.spec.taints if is_ephemeral(taint)]:
        return Reason("KnownEphemeralTaintsExist", f"node {node.name} still has the {name_taints(taints)}", where)
    allocatable = parse_resources(node.status.allocatable)
    for resource, amount in sorted(parse_resources(claim.spec.resources.requests).items()):
        if amount and not allocatable.get(resource):
            message = f"node {node.name} has no allocatable {resource}, which its claim requests"
            return Reason("ResourceNotRegistered", message, where, fix="check the device plugin")
    return None


def why_unusable(claim: NodeClaim, node: Node, pods: Iterable[Pod]) -> Reason | None:
    """Why a node that has run only DaemonSets is of no use. `pods` are the cluster's."""
    # Even if waiting pods tolerate its startup taints: they may never come, and no consolidation would take it.
    if blocker := None if node.initialized else initialization_blocker(claim, node):
        return blocker
    waiting = _waiting_for(claim, node, pods)

    def bars_pods(taint: Taint) -> bool:
        return not waiting or not all(tolerated(taint, pod.spec.tolerations) for pod in waiting)

    in_the_way = list(filter(bars_pods, undeclared_taints(node.spec.taints, claim.spec.all_taints)))
    if not in_the_way:
        return None
    message = f"node {node.name} has had the undeclared {name_taints(in_the_way)} since it was new"
    fix = "check the agent that should remove it, or declare it in the pool's taints"
    return Reason("UndeclaredTaint", message, f"node/{node.name}", fix=fix)


def shortfalls(claim: NodeClaim, node: Node) -> list[str]:
    """One line for each requested resource of which the node has much less than the provider predicted."""
    predicted, real = parse_resources(claim.status.capacity), parse_resources(node.status.capacity)
    return [
        f"expected {format_quantity(predicted[resource], resource)} of {resource}, "
        f"found {format_quantity(real.get(resource, 0), resource)}"
        for resource, amount in sorted(parse_resources(claim.spec.resources.requests).items())
        if amount and real.get(resource, 0) < LEAST_SHARE_OF_PREDICTED * predicted.get(resource, 0)
    ]


def name_taints(taints: Sequence[Taint]) -> str:
    return f"taint{'s' if len(taints) > 1 else ''} {', '.join(map(str, taints))}"


def _waiting_for(claim: NodeClaim, node: Node, pods: Iterable[Pod]) -> list[Pod]:
    """The unbound pods that the node would suit by its size, its labels and the taints that it is meant to keep."""
    reader, room = NeedsReader(), parse_resources(node.status.allocatable)
    labels = node.metadata.labels | {NODE_NAME: node.name}

    def suits(pod: Pod) -> bool:
        needs = reader.read(pod.metadata, pod.spec, pod.status)
        return (
            all(amount <= room.get(resource, 0) for resource, amount in needs.requests)
            and all(node_filter.passes(labels) for node_filter in needs.required.filters)
            and tolerates_all(pod.spec.tolerations, claim.spec.taints or ())
        )

    return [pod for pod in pods if not pod.spec.node_name and pod.is_workload and suits(pod)]
