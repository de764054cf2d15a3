"""Launches and deletes claims until each static pool has its replicas."""

from collections.abc import Callable

from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
from nodesmith.controllers.nodeclaim.writes import log_fields, remove_claim
from nodesmith.controllers.provisioning.claims import launch_claims
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.port import ApiError
from nodesmith.planning.provisioning.static_pools import plan_static_pools


class StaticPoolController:
    """Keeps each static pool at its replicas."""

    def __init__(self, ctx: Context, model: SharedModel, trigger: Callable[[], None]) -> None:
        """`trigger` asks for a call of `resize`."""
        self._ctx, self._model, self._trigger = ctx, model, trigger

    @property
    def unsettled(self) -> bool:
        """Whether some pool has more or fewer claims than replicas."""
        store = self._ctx.store
        pools = (pool for pool in store.all(NODE_POOL) if self._is_static(pool) and not pool.deleting)
        return any(pool.spec.replicas != sum(not c.deleting for c in store.claims_in(pool.name)) for pool in pools)

    def subscribe(self) -> None:
        self._ctx.store.subscribe(NODE_POOL, self._on_pool)
        self._ctx.store.subscribe(NODE_CLAIM, self._on_claim)

    async def resize(self) -> None:
        """Launches and deletes claims. Call it while holding the model's turn."""
        if not self.unsettled:
            return
        ctx = self._ctx
        planned = {pool.name: pool.spec for pool in ctx.store.all(NODE_POOL)}
        plan = await self._model.plan(plan_static_pools)
        await launch_claims(ctx, plan.launches)
        for claim in (node.claim for node in plan.surplus if node.claim):
            pool = ctx.store.get(NODE_POOL, claim.pool_name)
            if ctx.store.current and pool and pool.spec == planned.get(pool.name):
                await self._remove(claim, pool)
        for name, why in plan.shortfalls.items():
            if (pool := ctx.store.get(NODE_POOL, name)) and ctx.events.warning(NODE_POOL, pool, why.code, why.message):
                message = "a static pool is not at its replicas"
                ctx.log.warning(message, NodePool={"name": name}, why=why.message, fix=why.fix)

    async def _remove(self, claim: NodeClaim, pool: NodePool) -> None:
        try:
            why = f"nodepool {pool.name} has replicas: {pool.spec.replicas}"
            await remove_claim(self._ctx, claim, "scaled_down", why)
        except ApiError as error:
            self._ctx.log.error("could not delete a nodeclaim", **log_fields(claim), error=str(error))

    def _is_static(self, pool: NodePool | None) -> bool:
        return pool is not None and pool.spec.replicas is not None and self._ctx.manages(pool)

    def _on_pool(self, old: NodePool | None, new: NodePool | None) -> None:
        if new and self._is_static(new) and (old is None or old.spec != new.spec):
            self._trigger()

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        before, after = (claim and claim.deleting for claim in (old, new))
        claim = new or old
        if claim and before != after and self._is_static(self._ctx.store.get(NODE_POOL, claim.pool_name)):
            self._trigger()
