"""From an instance to a node that pods may use."""

from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import UNREGISTERED_TAINT, among
from nodesmith.api.karpenter import REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.api.meta import OwnerReference
from nodesmith.api.reasons import Reason
from nodesmith.controllers.nodeclaim.launch import started_at
from nodesmith.controllers.nodeclaim.removal import log_fields, remove_unusable
from nodesmith.controllers.nodeclaim.status import ClaimStatusUpdate
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import edit
from nodesmith.kube.port import DENIED, ApiError
from nodesmith.planning.nodes.startup import TaintHistory, taints_at_registration

REGISTRATION_TIMEOUT = timedelta(minutes=15)


class NodeRegistrar:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._histories: dict[str, TaintHistory] = {}
        self._created = ctx.metrics.counter(
            "karpenter_nodes_created_total", "Nodes that were registered.", ["nodepool", "zone"]
        )
        ctx.store.subscribe(NODE, self._note_taints)

    async def register(self, claim: NodeClaim, node: Node, status: ClaimStatusUpdate) -> Node:
        """The node is edited once, in one write. If it has changed meanwhile, all is decided anew."""
        if not node.registered:
            try:
                node = await self._adopt(claim, node)
            except ApiError as error:
                # A webhook that is down makes the server fail rather than refuse.
                if (error.status in DENIED or error.status == 500) and not claim.status.is_true(REGISTERED):
                    problem = f"the API server refused the update of node {node.name}: {error}"[:1000]
                    await self._keep_deadline(await self._fail(claim, "RegistrationRefused", problem), problem)
                raise
        status.conditions.set(REGISTERED)
        status.fields["nodeName"] = node.name
        return node

    async def await_node(self, claim: NodeClaim, nodes: list[Node]) -> datetime | None:
        """For a claim that has no node, or several. Returns its deadline."""
        problem = f"no node with providerID {claim.status.provider_id} joined"
        if nodes:
            problem = f"nodes {', '.join(sorted(node.name for node in nodes))} have the same providerID"
            claim = await self._fail(claim, "MultipleNodesFound", problem)
        return await self._keep_deadline(claim, problem)

    async def _fail(self, claim: NodeClaim, reason: str, problem: str) -> NodeClaim:
        status = ClaimStatusUpdate(self._ctx, claim)
        status.conditions.set(REGISTERED, FALSE, reason, problem)
        return await status.save()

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
        owner = OwnerReference(
            NODE_CLAIM.api_version, NODE_CLAIM.name, claim.name, claim.metadata.uid, block_owner_deletion=True
        )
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
