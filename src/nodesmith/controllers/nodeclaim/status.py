"""Reading and writing a claim and its status."""

from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.conditions import TRUE, UNKNOWN, Conditions
from nodesmith.api.karpenter import CONSOLIDATABLE, INITIALIZED, LAUNCHED, REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.controllers.runtime.context import Context
from nodesmith.kube.port import if_unchanged

CONSISTENT_STATE_FOUND = "ConsistentStateFound"
UNDECLARED_TAINTS = "UndeclaredTaints"
_READY_NEEDS = (LAUNCHED, REGISTERED, INITIALIZED)
_NOT_WORTH_AN_EVENT = (CONSOLIDATABLE, CONSISTENT_STATE_FOUND)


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
