"""Says on each NodeOverlay whether it is applied, and brings overlays to bear on launched claims."""

from collections.abc import Collection, Mapping
from dataclasses import replace as with_changes

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE, Conditions
from nodesmith.api.core.quantity import CPU, MEMORY, PODS
from nodesmith.api.karpenter import VALIDATION_SUCCEEDED, ClaimResources, NodeClaim
from nodesmith.api.kinds import NODE_OVERLAY, NODE_POOL
from nodesmith.api.overlay import NodeOverlay
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.overlays import applying_to, sizes_under
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import all_of
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.port import if_unchanged
from nodesmith.providers.port import Instance


class OverlayController:
    """The controller of NodeOverlays' status."""

    def __init__(self, ctx: Context, model: SharedModel) -> None:
        self._ctx, self._model = ctx, model
        self._queue = WorkQueue(ctx, "nodeoverlay.controller", self._reconcile, workers=1)

    async def run(self) -> None:
        ctx = self._ctx
        for kind in (NODE_OVERLAY, NODE_POOL, ctx.provider.class_kind):
            ctx.store.subscribe(kind, lambda old, new: self._queue.add(""))
        ctx.on_refresh.append(lambda: self._queue.add(""))
        await self._queue.run()

    async def _reconcile(self, _: str) -> None:
        if self._ctx.store.all(NODE_OVERLAY):
            async with self._model.turn:
                verdicts = await self._model.ask(_verdicts)
            await all_of(self._write(overlay, fault) for overlay, fault in verdicts)

    async def _write(self, overlay: NodeOverlay, fault: Reason | None) -> None:
        ctx = self._ctx
        conditions = Conditions(overlay, overlay.status.conditions, (VALIDATION_SUCCEEDED,), ctx.clock.now())
        conditions.set(VALIDATION_SUCCEEDED, *((FALSE, fault.code, fault.message[:8000]) if fault else ()))
        if conditions.changed:
            patch = if_unchanged(overlay, status={"conditions": conditions.to_json()})
            await ctx.api.patch(NODE_OVERLAY, overlay.key, patch, status=True)
            if fault:
                ctx.events.warning(NODE_OVERLAY, overlay, fault.code, fault.message)


def _verdicts(cluster: Cluster) -> list[tuple[NodeOverlay, Reason | None]]:
    return [(overlay, cluster.overlays.faults.get(name)) for name, overlay in cluster.overlays.objects.items()]


def overlays_on(ctx: Context, claim: NodeClaim, labels: Mapping[str, str]) -> list[NodeOverlay]:
    node_class = ctx.store.get(ctx.provider.class_kind, claim.class_ref.name)
    types = ctx.provider.instance_types(node_class) if node_class else ()
    return applying_to(labels, ctx.store.get(NODE_POOL, claim.pool_name), types, _all(ctx))


def without_overlaid_requests(ctx: Context, claim: NodeClaim) -> NodeClaim:
    """The claim without its requests for overlays' resources, which the provider's catalogue lacks."""
    if keys.CAPACITY_OVERLAID not in claim.metadata.annotations:
        return claim
    added = {resource for overlay in _all(ctx) for resource in overlay.spec.capacity} - {CPU, MEMORY, PODS}
    requests = {resource: amount for resource, amount in claim.spec.resources.requests.items() if resource not in added}
    return replace(claim, spec=replace(claim.spec, resources=ClaimResources(requests)))


def with_overlaid_capacity(ctx: Context, claim: NodeClaim, instance: Instance) -> Instance:
    if keys.CAPACITY_OVERLAID not in claim.metadata.annotations:
        return instance
    overlays = overlays_on(ctx, claim, {**instance.labels, **claim.metadata.labels})
    capacity, allocatable = sizes_under(overlays, instance.capacity, instance.allocatable)
    return with_changes(instance, capacity=capacity, allocatable=allocatable)


def _all(ctx: Context) -> Collection[NodeOverlay]:
    return ctx.store.all(NODE_OVERLAY) if ctx.settings.policy.node_overlay else ()
