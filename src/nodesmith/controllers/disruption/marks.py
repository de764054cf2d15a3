"""What a move puts on its sources, and takes off again. The claim's annotation comes first and goes last."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import FAILED_SUCCESSORS, MOVE, MoveRecord
from nodesmith.api.core.conditions import TRUE
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import TEMPLATE_HASH, Pod, workload_of
from nodesmith.api.core.taints import DISRUPTED_TAINT, Taint, among
from nodesmith.api.karpenter import DISRUPTION_REASON, NodeClaim
from nodesmith.api.pool_settings import pool_settings
from nodesmith.controllers.nodeclaim.writes import ClaimStatusUpdate, set_condition
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import edit
from nodesmith.kube.port import DENIED, ApiError, NotFound
from nodesmith.planning.rules.successor_first import after_failure

EXCLUDED_BY_US = "karpenter"
ATTEMPTS = 8
_FALSE = ("0", "f", "F", "false", "False", "FALSE")  # as Go parses a boolean


async def with_retries(write: Callable[[], Awaitable[object]], attempts: int = ATTEMPTS) -> None:
    """Repeats a write, which must start from the store each time. An object that is gone needs none."""
    for attempt in range(attempts):
        try:
            await write()
            return
        except NotFound:
            return
        except ApiError:
            if attempt == attempts - 1:
                raise
            await asyncio.sleep(min(0.05 * 3**attempt, 10))


def live_claim(ctx: Context, planned: NodeClaim) -> NodeClaim | None:
    """The claim as it is now, unless it or its node is being deleted."""
    claim = ctx.store.get(kinds.NODE_CLAIM, planned.name)
    if claim is None or claim.deleting or claim.metadata.uid != planned.metadata.uid:
        return None
    return None if any(node.deleting for node in ctx.store.nodes_of(claim)) else claim


def managed_claim(ctx: Context, node_name: str) -> NodeClaim | None:
    """The node's claim, if it is one of ours."""
    claim = ctx.store.claim_of(node) if (node := ctx.store.get(kinds.NODE, node_name)) else None
    return claim if claim and ctx.manages(claim) else None


async def annotate(ctx: Context, planned: NodeClaim, annotations: dict[str, str]) -> None:
    claim = live_claim(ctx, planned)
    if claim and not annotations.items() <= claim.metadata.annotations.items():
        await ctx.api.patch(kinds.NODE_CLAIM, claim.key, {"metadata": {"annotations": annotations}})


async def mark(ctx: Context, planned: NodeClaim, record: MoveRecord, annotations: dict[str, str]) -> None:
    """Records the move on the claim, in one write with the other annotations, and taints the node."""
    await annotate(ctx, planned, MOVE.entry(record) | annotations)
    if claim := live_claim(ctx, planned):
        await set_condition(ctx, claim, DISRUPTION_REASON, TRUE, record.reason, "")
        for node in ctx.store.nodes_of(claim):
            if not among(DISRUPTED_TAINT, node.spec.taints):
                await edit(ctx, kinds.NODE, node, spec={"taints": [*_other_taints(node), DISRUPTED_TAINT]})


def is_excluded(node: Node) -> bool:
    """Whether load balancers leave the node out. The service controller reads the label's value."""
    return node.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS, "false") not in _FALSE


async def exclude_from_load_balancers(ctx: Context, node_name: str) -> None:
    node = ctx.store.get(kinds.NODE, node_name)
    if node and not is_excluded(node):
        await edit(ctx, kinds.NODE, node, labels={keys.EXCLUDE_FROM_LOAD_BALANCERS: EXCLUDED_BY_US})


async def unmark(ctx: Context, planned: NodeClaim) -> None:
    for node in ctx.store.nodes_of(planned) if live_claim(ctx, planned) else ():
        ours = node.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS) == EXCLUDED_BY_US
        if ours or among(DISRUPTED_TAINT, node.spec.taints):
            templated = planned.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS)
            labels = {keys.EXCLUDE_FROM_LOAD_BALANCERS: templated} if ours else {}
            await edit(ctx, kinds.NODE, node, spec={"taints": _other_taints(node)}, labels=labels)
    if claim := live_claim(ctx, planned):
        status = ClaimStatusUpdate(ctx, claim)
        status.conditions.remove(DISRUPTION_REASON)
        claim = await status.save()
        if stale := {key: None for key in (keys.MOVE, keys.DRAIN) if key in claim.metadata.annotations}:
            await edit(ctx, kinds.NODE_CLAIM, claim, annotations=stale)


async def remember_failure(ctx: Context, claim: NodeClaim, workload: str, hash_: str, timeout_seconds: int = 0) -> None:
    """Records on the claim's pool that a successor did not become Ready. A refusal must not hold up what follows."""
    if pool := ctx.store.get(kinds.NODE_POOL, claim.pool_name):
        failures = after_failure(pool, workload, hash_, ctx.clock.now(), timeout_seconds)
        try:
            await edit(ctx, kinds.NODE_POOL, pool, annotations=FAILED_SUCCESSORS.entry(failures))
        except ApiError as error:
            if error.status not in DENIED:
                raise
            ctx.log.error("could not record that a successor failed", workload=workload, error=str(error))


async def remember_slow_start(ctx: Context, claim: NodeClaim, successor: Pod) -> None:
    """Keeps the next consolidation from moving its siblings, and timing out again."""
    timeout = pool_settings(ctx.store.get(kinds.NODE_POOL, claim.pool_name)).drain_timeout
    hash_ = successor.metadata.labels.get(TEMPLATE_HASH, "")
    await remember_failure(ctx, claim, workload_of(successor), hash_, math.ceil(timeout.total_seconds()))


def _other_taints(node: Node) -> list[Taint]:
    return [taint for taint in node.spec.taints if not taint.same_as(DISRUPTED_TAINT)]
