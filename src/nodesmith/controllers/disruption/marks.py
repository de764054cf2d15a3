"""What a move puts on its sources, and takes off again. The claim's annotation comes first and goes last."""

import asyncio
from collections.abc import Awaitable, Callable

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import MoveRecord, encode
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import DISRUPTED_TAINT, Taint, among
from nodesmith.api.karpenter import DISRUPTION_REASON, NodeClaim
from nodesmith.controllers.nodeclaim.status import ClaimStatusUpdate
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import edit
from nodesmith.kube.port import ApiError, NotFound

EXCLUDED_BY_US = "karpenter"
ATTEMPTS = 8
_FALSE = ("0", "f", "F", "false", "False", "FALSE")  # as Go parses a boolean


async def insist(write: Callable[[], Awaitable[object]], attempts: int = ATTEMPTS) -> None:
    """Repeats a write, which must start from the store each time. An object that is gone needs none."""
    for attempt in range(attempts):
        try:
            await write()
        except NotFound:
            return
        except ApiError:
            if attempt == attempts - 1:
                raise
            await asyncio.sleep(min(0.05 * 3**attempt, 10))
        else:
            return


def live_claim(ctx: Context, planned: NodeClaim) -> NodeClaim | None:
    """The claim as it is now, unless it or its node is being deleted."""
    claim = ctx.store.get(kinds.NODE_CLAIM, planned.name)
    if claim is None or claim.deleting or claim.metadata.uid != planned.metadata.uid:
        return None
    return None if any(node.deleting for node in ctx.store.nodes_of(claim)) else claim


async def annotate(ctx: Context, planned: NodeClaim, annotations: dict[str, str]) -> None:
    claim = live_claim(ctx, planned)
    if claim and not annotations.items() <= claim.metadata.annotations.items():
        await ctx.api.patch(kinds.NODE_CLAIM, claim.key, {"metadata": {"annotations": annotations}})


async def mark(ctx: Context, planned: NodeClaim, record: MoveRecord) -> None:
    await annotate(ctx, planned, {keys.MOVE: encode(record)})
    if claim := live_claim(ctx, planned):
        status = ClaimStatusUpdate(ctx, claim)
        status.conditions.set(DISRUPTION_REASON, reason=record.reason)
        await status.save()
        for node in ctx.store.nodes_of(claim):
            await set_taint(ctx, node, DISRUPTED_TAINT, present=True)


def is_excluded(node: Node) -> bool:
    """From load balancers. The service controller reads the label's value."""
    return node.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS, "false") not in _FALSE


async def exclude_from_load_balancers(ctx: Context, node_name: str) -> None:
    node = ctx.store.get(kinds.NODE, node_name)
    if node and not is_excluded(node):
        await edit(ctx, kinds.NODE, node, labels={keys.EXCLUDE_FROM_LOAD_BALANCERS: EXCLUDED_BY_US})


async def unmark(ctx: Context, planned: NodeClaim) -> None:
    for node in ctx.store.nodes_of(planned) if live_claim(ctx, planned) else ():
        ours = node.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS) == EXCLUDED_BY_US
        if ours or among(DISRUPTED_TAINT, node.spec.taints):
            taints = [taint for taint in node.spec.taints if not taint.same_as(DISRUPTED_TAINT)]
            templated = planned.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS)
            labels = {keys.EXCLUDE_FROM_LOAD_BALANCERS: templated} if ours else {}
            await edit(ctx, kinds.NODE, node, spec={"taints": taints}, labels=labels)
    if claim := live_claim(ctx, planned):
        status = ClaimStatusUpdate(ctx, claim)
        status.conditions.remove(DISRUPTION_REASON)
        claim = await status.save()
        if stale := {key: None for key in (keys.MOVE, keys.DRAIN) if key in claim.metadata.annotations}:
            await edit(ctx, kinds.NODE_CLAIM, claim, annotations=stale)


async def set_taint(ctx: Context, node: Node, taint: Taint, *, present: bool) -> None:
    if among(taint, node.spec.taints) != present:
        others = [other for other in node.spec.taints if not other.same_as(taint)]
        await edit(ctx, kinds.NODE, node, spec={"taints": [*others, taint] if present else others})
