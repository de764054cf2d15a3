"""Deleting a claim for a stated reason."""

from contextlib import suppress

from nodesmith.api import keys
from nodesmith.api.core.duration import format_time
from nodesmith.api.history import REMOVAL
from nodesmith.api.karpenter import REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.controllers.nodeclaim.status import created_at
from nodesmith.controllers.runtime.context import BaseContext
from nodesmith.kube.port import Conflict, NotFound
from nodesmith.planning.rules.eviction import termination_deadline

_TAKEN_AWAY = ("spot_interrupted", "garbage_collected")  # with no queue of warnings, an instance is just found gone


async def remove_claim(ctx: BaseContext, claim: NodeClaim, reason: str, why: str) -> None:
    """Deletes this very claim, unless it is already going. Its node is then drained and its instance terminated.

    `reason` is the metric's label, such as `empty` or `expired`, and `why` is for people.
    """
    if claim.deleting:
        return
    try:
        await ctx.api.delete(NODE_CLAIM, claim.key, uid=claim.metadata.uid)
    except (NotFound, Conflict):
        return
    ctx.log.info("deleting nodeclaim", **log_fields(claim), reason=reason, why=why)
    ctx.record(REMOVAL, reason, "deleted", why=why, node=claim.status.node_name, claim=claim.name, pool=claim.pool_name)
    offering = OfferingKey.of(claim.metadata.labels)
    if reason in _TAKEN_AWAY and offering.capacity_type == keys.SPOT and claim.status.is_true(REGISTERED):
        ctx.launch_failures.interrupted(claim, ctx.store.all(NODE_CLAIM))
    name, meaning = "karpenter_nodeclaims_disrupted_total", "NodeClaims that the controller deleted."
    ctx.metrics.count(name, meaning, reason=reason, nodepool=claim.pool_name, capacity_type=offering.capacity_type)


async def end_grace(ctx: BaseContext, claim: NodeClaim) -> None:
    """Makes the deadline of the claim's drain now, so that nothing protects its pods."""
    now, deadline = ctx.clock.now(), termination_deadline(claim)
    if deadline is None or deadline > now:
        metadata = {"uid": claim.metadata.uid, "annotations": {keys.TERMINATION_TIMESTAMP: format_time(now)}}
        with suppress(NotFound, Conflict):
            await ctx.api.patch(NODE_CLAIM, claim.key, {"metadata": metadata})


async def remove_unusable(ctx: BaseContext, claim: NodeClaim, reason: str, why: str) -> None:
    """Deletes a claim whose node never worked. If that keeps happening, its pool backs off."""
    if claim.pool_name:
        ctx.launch_failures.node_failed(claim.pool_name, created_at(claim), why)
    await remove_claim(ctx, claim, reason, why)


def log_fields(claim: NodeClaim) -> dict[str, object]:
    """The fields by which Karpenter's log lines name a claim."""
    names = {"NodeClaim": claim.name, "NodePool": claim.pool_name, "Node": claim.status.node_name}
    fields: dict[str, object] = {kind: {"name": name} for kind, name in names.items() if name}
    return fields | ({"provider-id": claim.status.provider_id} if claim.status.provider_id else {})
