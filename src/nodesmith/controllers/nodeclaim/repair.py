"""Replaces nodes that have been unhealthy for too long, whatever protects their pods."""

import re
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import INITIALIZED, NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, PAUSE_CONFIG_MAP
from nodesmith.api.reasons import Reason
from nodesmith.controllers.nodeclaim.writes import end_grace, remove_claim, remove_unusable
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import fetch
from nodesmith.planning.nodes.health import UnhealthyCondition, repair_blocker, unhealthy_condition
from nodesmith.planning.rules.eviction import termination_deadline

TRY_AGAIN_AFTER = timedelta(minutes=1)
BLOCKER_CACHED_FOR = timedelta(seconds=5)


class RepairController:
    """The controller that deletes the claims of unhealthy nodes."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._repair_after = ctx, ctx.provider.class_kind.type.repair_after
        self._queue = WorkQueue(ctx, "node.health", self._reconcile, workers=1)
        self._blockers: dict[str, tuple[datetime, Reason]] = {}

    async def run(self) -> None:
        store = self._ctx.store
        store.subscribe(NODE, lambda old, new: self._enqueue(store.claim_of(new) if new else None))
        store.subscribe(NODE_CLAIM, lambda old, new: self._enqueue(new))
        await self._queue.run()

    def _enqueue(self, claim: NodeClaim | None) -> None:
        if claim and self._unhealthy_node(claim):
            self._queue.add(claim.name)

    def _unhealthy_node(self, claim: NodeClaim) -> tuple[Node, UnhealthyCondition] | None:
        ctx = self._ctx
        node = next(iter(ctx.store.nodes_of(claim)), None) if ctx.manages(claim) else None
        unhealthy = node and unhealthy_condition(self._repair_after, node, ctx.clock.now())
        return (node, unhealthy) if node and unhealthy else None

    async def _reconcile(self, name: str) -> timedelta | None:
        ctx, store, now = self._ctx, self._ctx.store, self._ctx.clock.now()
        if (claim := store.get(NODE_CLAIM, name)) is None or (found := self._unhealthy_node(claim)) is None:
            return None
        node, unhealthy = found
        if now < unhealthy.due:
            return unhealthy.due - now
        if claim.deleting and (deadline := termination_deadline(claim)) and deadline <= now:
            return None
        if blocker := self._blocker(claim):
            ctx.events.warning(NODE, node, "NodeRepairBlocked", blocker.message)
            ctx.events.warning(NODE_CLAIM, claim, "NodeRepairBlocked", blocker.message)
            if pool := store.get(NODE_POOL, claim.pool_name):
                ctx.events.warning(NODE_POOL, pool, "NodeRepairBlocked", blocker.message)
            return TRY_AGAIN_AFTER
        # The node may have recovered while its watch was behind.
        fresh = await fetch(ctx, NODE, node.name)
        if fresh and unhealthy_condition(self._repair_after, fresh, now) == unhealthy:
            await self._replace(claim, unhealthy)
        return TRY_AGAIN_AFTER

    def _blocker(self, claim: NodeClaim) -> Reason | None:
        """Why the claim may not be repaired. That is cached, since in an outage all of a pool asks at once."""
        ctx, store, now, pool = self._ctx, self._ctx.store, self._ctx.clock.now(), claim.pool_name
        self._blockers = {name: cached for name, cached in self._blockers.items() if now < cached[0]}
        if pool in self._blockers:
            return self._blockers[pool][1]
        claims = filter(ctx.manages, store.claims_in(pool) if pool else store.all(NODE_CLAIM))
        fleet = ((own, node) for own in claims for node in store.nodes_of(own))
        pauses = store.get(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only)
        if blocker := repair_blocker(self._repair_after, claim, fleet, pauses, now):
            self._blockers[pool] = now + BLOCKER_CACHED_FOR, blocker
        return blocker

    async def _replace(self, claim: NodeClaim, unhealthy: UnhealthyCondition) -> None:
        ctx = self._ctx
        why = f"the condition {unhealthy.type} of its node has been {unhealthy.status} for too long"
        if not claim.deleting:
            await (remove_claim if claim.status.is_true(INITIALIZED) else remove_unusable)(ctx, claim, "unhealthy", why)
            condition = re.sub("(?<=.)(?=[A-Z])", "_", unhealthy.type).lower()
            capacity_type = claim.metadata.labels.get(keys.CAPACITY_TYPE, "")
            ctx.metrics.counter(
                "karpenter_nodeclaims_unhealthy_disrupted_total",
                "NodeClaims that were deleted because their nodes were unhealthy.",
                ["condition", "nodepool", "capacity_type", "image_id"],
            ).labels(condition, claim.pool_name, capacity_type, claim.status.image_id).inc()
        # Last, or a kill in between would leave a deadline on a node that may yet recover.
        await end_grace(ctx, claim)
