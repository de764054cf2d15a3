"""Launches nodes for the CapacityBuffers, and says in their status how they stand."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec

from nodesmith.api import kinds
from nodesmith.api.buffer import PROVISIONING, READY_FOR_PROVISIONING, CapacityBuffer
from nodesmith.api.core.conditions import FALSE, TRUE, Conditions
from nodesmith.api.kinds import CAPACITY_BUFFER, Kind
from nodesmith.api.meta import Json, Object
from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import BufferRequest, source_of
from nodesmith.cluster.model import Cluster
from nodesmith.controllers.provisioning.claims import launch_claims
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.port import ApiError, Conflict, NotFound
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import BufferPlan, plan_buffers

LONGEST_MESSAGE = 8000
_Resolved = tuple[CapacityBuffer, BufferRequest | Reason]


class BufferController:
    """Launches nodes for the CapacityBuffers' room, and writes their status."""

    def __init__(self, ctx: Context, model: SharedModel, trigger: Callable[[], None]) -> None:
        """`trigger` asks for a call of `refill`."""
        self._ctx, self._model, self._trigger = ctx, model, trigger

    @property
    def exist(self) -> bool:
        return self._ctx.settings.policy.capacity_buffer and bool(self._ctx.store.all(CAPACITY_BUFFER))

    def subscribe(self) -> None:
        for kind in kinds.FOR_BUFFERS if self._ctx.settings.policy.capacity_buffer else ():
            self._ctx.store.subscribe(kind, partial(self._on_change, kind))

    async def refill(self) -> None:
        """Launches for the buffers. Call it while holding the model's turn, after the real pods' claims."""
        if not self.exist:
            return
        ctx = self._ctx

        def planner(cluster: Cluster, policy: Policy, observed: ObservedState) -> tuple[BufferPlan, list[_Resolved]]:
            buffers, objects = cluster.buffers, cluster.buffers.objects[CAPACITY_BUFFER]
            judged = [(objects[key], own) for key, own in (buffers.requests | buffers.faults).items()]
            return plan_buffers(cluster, policy, observed), judged

        plan, judged = await self._model.plan(planner)
        await launch_claims(ctx, plan.launches)
        if not ctx.settings.policy.canary:  # the status is Karpenter's to write
            await asyncio.gather(*(self._report(buffer, request, plan) for buffer, request in judged))

    def _on_change(self, kind: Kind[Object], old: Object | None, new: Object | None) -> None:
        before, after = (obj and (obj.metadata.uid, obj.metadata.generation) for obj in (old, new))
        named = [source_of(buffer) for buffer in self._ctx.store.all(CAPACITY_BUFFER)]
        if before != after and (obj := new or old) and (kind is CAPACITY_BUFFER or (kind, obj.key) in named):
            self._trigger()

    async def _report(self, buffer: CapacityBuffer, request: BufferRequest | Reason, plan: BufferPlan) -> None:
        ctx = self._ctx
        conditions = Conditions(buffer, buffer.status.conditions, (), ctx.clock.now())
        if isinstance(request, Reason):
            conditions.set(READY_FOR_PROVISIONING, FALSE, request.code, request.message[:LONGEST_MESSAGE])
        else:
            conditions.set(READY_FOR_PROVISIONING, TRUE, "Resolved")
        conditions.set(PROVISIONING, *_provisioning_condition(buffer, request, plan))
        fields, written = self._fields(buffer, request), msgspec.to_builtins(buffer.status)
        if conditions.changed or any(written.get(name) != value for name, value in fields.items()):
            meta = {"resourceVersion": buffer.metadata.resource_version}
            patch = {"metadata": meta, "status": fields | {"conditions": conditions.to_json()}}
            try:
                await ctx.api.patch(CAPACITY_BUFFER, buffer.key, patch, status=True)
            except (Conflict, NotFound):
                self._trigger()
            except ApiError as error:
                named = {"name": buffer.key}
                ctx.log.error("could not write a buffer's status", CapacityBuffer=named, error=str(error))

    def _fields(self, buffer: CapacityBuffer, request: BufferRequest | Reason) -> Json:
        ref, namespace = buffer.spec.pod_template_ref, buffer.metadata.namespace
        template = self._ctx.store.get(kinds.POD_TEMPLATE, f"{namespace}/{ref.name}") if ref else None
        return {
            "replicas": request.places if isinstance(request, BufferRequest) else None,
            "provisioningStrategy": buffer.spec.provisioning_strategy,
            "podTemplateRef": template and {"name": template.name},
            "podTemplateGeneration": template and template.metadata.generation,
        }


def _provisioning_condition(
    buffer: CapacityBuffer, request: BufferRequest | Reason, plan: BufferPlan
) -> tuple[str, str, str]:
    """Returns the status, reason and message of the buffer's Provisioning condition."""
    if isinstance(request, Reason):
        return FALSE, "NotReadyForProvisioning", "the shape of its pods is not known"
    if not request.places:
        return FALSE, "BufferEmpty", "it asks for no pods"
    if buffer.key not in plan.awaited:
        return TRUE, "FitsExistingCapacity", "all of its room is on nodes that are ready"
    refusals = "; ".join(why.message for why in plan.refusals.get(buffer.key, ()))
    why = f"no node can be launched: {refusals}"[:LONGEST_MESSAGE] if refusals else "some of its room is on its way"
    return FALSE, "RequiresNewCapacity", why
