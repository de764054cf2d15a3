"""Takes a launched claim through registration and initialization, and gives up on a node that never works."""

from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE, UNKNOWN
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import UNREGISTERED_TAINT, among, undeclared_taints
from nodesmith.api.karpenter import INITIALIZED, REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, POD
from nodesmith.api.meta import OwnerReference
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.controllers.nodeclaim.launch import started_at
from nodesmith.controllers.nodeclaim.writes import (
    CONSISTENT_STATE_FOUND,
    UNDECLARED_TAINTS,
    ClaimStatusUpdate,
    log_fields,
    remove_unusable,
    set_condition,
    true_since,
)
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import edit
from nodesmith.kube.port import DENIED, ApiError
from nodesmith.planning.nodes.startup import (
    TaintHistory,
    initialization_blocker,
    name_taints,
    shortfalls,
    taints_at_registration,
    why_unusable,
)

REGISTRATION_TIMEOUT = timedelta(minutes=15)
REGISTERED_WITHIN = timedelta(minutes=1)  # of joining, if a controller is running
RECHECK_WAITING_PODS_AFTER = timedelta(minutes=1)


class NodeRegistrar:
    """Registers a claim's node once it has joined, by giving it the claim's labels, taints and finalizer."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._histories: dict[str, TaintHistory] = {}
        self._created = ctx.metrics.counter(
            "karpenter_nodes_created_total", "Nodes that were registered.", ["nodepool", "zone"]
        )
        ctx.store.subscribe(NODE, self._note_taints)

    async def register(self, claim: NodeClaim, node: Node, status: ClaimStatusUpdate) -> Node:
        """Registers the node, in one write. If it has changed meanwhile, all is decided anew."""
        if not node.registered:
            try:
                node = await self._adopt(claim, node)
            except ApiError as error:
                # A webhook that is down makes the server fail rather than refuse.
                if (error.status in DENIED or error.status == 500) and not claim.status.is_true(REGISTERED):
                    problem = f"the API server refused the update of node {node.name}: {error}"[:1000]
                    claim = await set_condition(self._ctx, claim, REGISTERED, FALSE, "RegistrationRefused", problem)
                    await self._keep_deadline(claim, problem)
                raise
        status.conditions.set(REGISTERED)
        status.fields["nodeName"] = node.name
        return node

    async def await_node(self, claim: NodeClaim, nodes: list[Node]) -> datetime | None:
        """Handles a claim that has no node, or several, and returns its deadline."""
        problem = f"no node with providerID {claim.status.provider_id} joined"
        if nodes:
            problem = f"nodes {', '.join(sorted(node.name for node in nodes))} have the same providerID"
            claim = await set_condition(self._ctx, claim, REGISTERED, FALSE, "MultipleNodesFound", problem)
        return await self._keep_deadline(claim, problem)

    async def _keep_deadline(self, claim: NodeClaim, problem: str) -> datetime | None:
        """Returns the deadline, or deletes the claim if it has passed."""
        ctx = self._ctx
        if ctx.clock.now() < (deadline := started_at(claim) + REGISTRATION_TIMEOUT):
            return deadline
        why = f"nodeclaim {claim.name} was not registered within {format_duration(REGISTRATION_TIMEOUT)}: {problem}"
        ctx.events.warning(NODE_CLAIM, claim, "RegistrationTimeout", why)
        ctx.pool_health.note(claim, Reason("RegistrationFailed", why))
        if (registered := claim.status.condition(REGISTERED)) is None or registered.status != FALSE:
            ctx.launch_failures.never_joined(claim, ctx.store.all(NODE_CLAIM))
        await remove_unusable(ctx, claim, "registration_timeout", why)
        return None

    async def _adopt(self, claim: NodeClaim, node: Node) -> Node:
        ctx, meta = self._ctx, node.metadata
        if not among(UNREGISTERED_TAINT, node.spec.taints):
            message = f"node {node.name} joined without {UNREGISTERED_TAINT}, so pods could land on it too early"
            ctx.events.warning(NODE_CLAIM, claim, "UnregisteredTaintMissing", message)
        history = self._histories.get(meta.uid, TaintHistory())
        api_version, kind = NODE_CLAIM.api_version, NODE_CLAIM.name
        owner = OwnerReference(api_version, kind, claim.name, claim.metadata.uid, block_owner_deletion=True)
        node = await edit(
            ctx,
            NODE,
            node,
            spec={"taints": taints_at_registration(claim, node, history, ctx.store.pods_on(node.name))},
            labels=claim.metadata.labels | {keys.REGISTERED: "true"},
            annotations={k: v for k, v in claim.metadata.annotations.items() if not k.startswith(keys.OWN_PREFIX)},
            finalizers=list(dict.fromkeys((*meta.finalizers, keys.TERMINATION))),
            ownerReferences=[*(other for other in meta.owner_references if other.uid != owner.uid), owner],
        )
        ctx.log.info("registered nodeclaim", **log_fields(claim) | {"Node": {"name": node.name}})
        self._created.labels(claim.pool_name, node.metadata.labels.get(keys.ZONE, "")).inc()
        ctx.pool_health.note(claim, None)
        ctx.launch_failures.joined_in(node.metadata.labels.get(keys.ZONE, ""))
        return node

    def _note_taints(self, old: Node | None, new: Node | None) -> None:
        history = self._histories.pop(old.metadata.uid, None) if old else None
        if new is None or new.registered:
            return
        # While every watch is up, a node arrives as it was created. One from a list has a past that we missed.
        if history is None or (old and old.metadata.uid != new.metadata.uid):
            history = TaintHistory(complete=old is None and self._ctx.store.current)
        unseen = [taint for taint in new.spec.taints if not among(taint, history.taints)]
        self._histories[new.metadata.uid] = TaintHistory((*history.taints, *unseen), history.complete)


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
    """Sets the condition that remembers, across restarts, that the node has been tainted since it was new."""
    taints = undeclared_taints(node.spec.taints, claim.spec.all_taints)
    if not taints or claim.status.last_pod_event_time:
        status.conditions.remove(UNDECLARED_TAINTS)
    elif _is_unproven(claim) or ctx.clock.now() < _counted_from(claim, node) + _timeout(ctx, claim):
        status.conditions.set(UNDECLARED_TAINTS, message=f"node {node.name} has the undeclared {name_taints(taints)}")


async def replace_if_unusable(ctx: Context, claim: NodeClaim, node: Node) -> datetime | None:
    """Deletes a claim whose node is unusable at its deadline. Until then, returns when to look again."""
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
    """When the initialization timeout starts. A node that waited for a controller counts from its registration."""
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
