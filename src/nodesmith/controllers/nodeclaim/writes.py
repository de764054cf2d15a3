"""The writes to a claim that several controllers make: its status, and its deletion for a stated reason."""

from contextlib import suppress
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.conditions import TRUE, UNKNOWN, Conditions
from nodesmith.api.core.duration import format_time
from nodesmith.api.history import REMOVAL
from nodesmith.api.karpenter import CONSOLIDATABLE, INITIALIZED, LAUNCHED, REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.controllers.runtime.context import BaseContext, Context
from nodesmith.kube.port import Conflict, NotFound, if_unchanged
from nodesmith.planning.nodes.drift import has_time_for_successors
from nodesmith.planning.rules.eviction import termination_deadline

CONSISTENT_STATE_FOUND = "ConsistentStateFound"
UNDECLARED_TAINTS = "UndeclaredTaints"
_READY_NEEDS = (LAUNCHED, REGISTERED, INITIALIZED)
_NOT_WORTH_AN_EVENT = (CONSOLIDATABLE, CONSISTENT_STATE_FOUND)
_TAKEN_AWAY = ("spot_interrupted", "garbage_collected")  # with no queue of warnings, an instance is just found gone


class ClaimStatusUpdate:
    """Changes to a claim's conditions and status, which are saved in one write."""

    def __init__(self, ctx: Context, claim: NodeClaim) -> None:
        self._ctx, self._claim = ctx, claim
        self.conditions = Conditions(claim, claim.status.conditions, _READY_NEEDS, ctx.clock.now())
        self.fields: Json = {}

    async def save(self) -> NodeClaim:
        ctx, claim = self._ctx, self._claim
        if not (self.fields or self.conditions.changed):
            return claim
        patch = if_unchanged(claim, status=self.fields | {"conditions": self.conditions.to_json()})
        claim = await ctx.api.patch(NODE_CLAIM, claim.key, patch, status=True)
        for condition in self.conditions.transitions:
            if condition.status != UNKNOWN and condition.type not in _NOT_WORTH_AN_EVENT:
                say = ctx.events.normal if condition.status == TRUE else ctx.events.warning
                detail = f": {condition.message}" if condition.message else ""
                say(NODE_CLAIM, claim, condition.type, f"{condition.type} is now {condition.status}{detail}")
        return claim


async def set_condition(
    ctx: Context, claim: NodeClaim, type_: str, status: str, reason: str, message: str
) -> NodeClaim:
    update = ClaimStatusUpdate(ctx, claim)
    update.conditions.set(type_, status, reason, message)
    return await update.save()


def true_since(claim: NodeClaim, type_: str) -> datetime | None:
    condition = claim.status.condition(type_)
    return condition.last_transition_time if condition and condition.status == TRUE else None


def created_at(claim: NodeClaim) -> datetime:
    assert claim.metadata.creation_timestamp, "the server dates every object"
    return claim.metadata.creation_timestamp


def earliest(*moments: datetime | None) -> datetime | None:
    return min(filter(None, moments), default=None)


def class_label(claim: NodeClaim) -> dict[str, str]:
    ref = claim.class_ref
    return {keys.class_label(ref.group, ref.kind): ref.name}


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


async def note_interruption(ctx: BaseContext, claim: NodeClaim) -> None:
    """Keeps the claim's drain from waiting for successors, which its instance would not live to see."""
    if has_time_for_successors(claim, ctx.clock.now()):
        metadata = {"uid": claim.metadata.uid, "annotations": {keys.INTERRUPTED: "true"}}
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
