"""From a registered node to one that has proved usable, or has been given up."""

from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE, UNKNOWN
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import undeclared_taints
from nodesmith.api.karpenter import INITIALIZED, REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, POD
from nodesmith.api.pool_settings import pool_settings
from nodesmith.controllers.nodeclaim.launch import started_at
from nodesmith.controllers.nodeclaim.removal import log_fields, remove_unusable
from nodesmith.controllers.nodeclaim.status import (
    CONSISTENT_STATE_FOUND,
    UNDECLARED_TAINTS,
    ClaimStatusUpdate,
    true_since,
)
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import edit
from nodesmith.planning.nodes.startup import initialization_blocker, name_taints, shortfalls, why_unusable

REGISTERED_WITHIN = timedelta(minutes=1)  # of joining, if a controller is running
RECHECK_WAITING_PODS_AFTER = timedelta(minutes=1)


async def initialize(ctx: Context, claim: NodeClaim, node: Node, status: ClaimStatusUpdate) -> Node:
    if not node.initialized:
        if blocker := initialization_blocker(claim, node):
            status.conditions.set(INITIALIZED, UNKNOWN, blocker.code, blocker.message)
            return node
        node = await edit(ctx, NODE, node, labels={keys.INITIALIZED: "true"})
        ctx.log.info("initialized nodeclaim", **log_fields(claim), allocatable=node.status.allocatable)
    status.conditions.set(INITIALIZED)
    _check_consistency(ctx, claim, node, status)
    return node


def note_undeclared_taints(ctx: Context, claim: NodeClaim, node: Node, status: ClaimStatusUpdate) -> None:
    """The condition is what remembers, across restarts, that the node has been tainted since it was new."""
    taints = undeclared_taints(node.spec.taints, claim.spec.all_taints)
    if not taints or claim.status.last_pod_event_time:
        status.conditions.remove(UNDECLARED_TAINTS)
    elif _is_unproven(claim) or ctx.clock.now() < _counted_from(claim, node) + _timeout(ctx, claim):
        status.conditions.set(UNDECLARED_TAINTS, message=f"node {node.name} has the undeclared {name_taints(taints)}")


async def replace_if_unusable(ctx: Context, claim: NodeClaim, node: Node) -> datetime | None:
    """Returns when to look again, if the node is still in doubt."""
    protected = node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true"
    if protected or not _is_unproven(claim) or _has_run_pods(ctx, claim, node):
        return None
    now, timeout = ctx.clock.now(), _timeout(ctx, claim)
    if now < (deadline := _counted_from(claim, node) + timeout):
        return deadline
    if (reason := why_unusable(claim, node, ctx.store.all(POD))) is None:
        return now + RECHECK_WAITING_PODS_AFTER
    why = f"{reason.message}, and is not usable after {format_duration(timeout)}"
    advice = f"{why}: {reason.fix}" if reason.fix else why
    ctx.events.warning(NODE_CLAIM, claim, "InitializationTimeout", advice)
    if pool := ctx.store.get(NODE_POOL, claim.pool_name):  # the claim is about to go, and its events out of sight
        ctx.events.warning(NODE_POOL, pool, "InitializationTimeout", advice)
    await remove_unusable(ctx, claim, "initialization_timeout", why)
    return None


def _has_run_pods(ctx: Context, claim: NodeClaim, node: Node) -> bool:
    pods = [pod for pod in ctx.store.pods_on(node.name) if pod.is_workload]
    if not node.ready:  # a pod that tolerates everything is bound even there, and never starts
        return any(pod.status.phase != "Pending" for pod in pods)
    return bool(pods or claim.status.last_pod_event_time)


def _is_unproven(claim: NodeClaim) -> bool:
    return not claim.status.is_true(INITIALIZED) or claim.status.is_true(UNDECLARED_TAINTS)


def _counted_from(claim: NodeClaim, node: Node) -> datetime:
    """A node that had to wait for a controller to register it has had no chance until then."""
    joined, registered = node.metadata.creation_timestamp, true_since(claim, REGISTERED)
    if joined and registered and registered - joined > REGISTERED_WITHIN:
        return registered
    return started_at(claim)


def _timeout(ctx: Context, claim: NodeClaim) -> timedelta:
    return pool_settings(ctx.store.get(NODE_POOL, claim.pool_name)).initialize_timeout


def _check_consistency(ctx: Context, claim: NodeClaim, node: Node, status: ClaimStatusUpdate) -> None:
    if not (found := shortfalls(claim, node)):
        status.conditions.set(CONSISTENT_STATE_FOUND)
        return
    message = f"node {node.name} is smaller than predicted: {'; '.join(found)}"
    status.conditions.set(CONSISTENT_STATE_FOUND, FALSE, "ConsistencyCheckFailed", message)
    known = claim.status.condition(CONSISTENT_STATE_FOUND)
    if known is None or known.message != message:
        ctx.events.warning(NODE_CLAIM, claim, "FailedConsistencyCheck", message)
