"""Launches nodes for the pods that need a place."""

import asyncio
import itertools
import math
from collections.abc import Iterable
from datetime import timedelta

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.meta import Object
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import PodState
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback
from nodesmith.controllers.metrics.queues import CONTROLLER, ReconcileMetrics, SchedulerMetrics
from nodesmith.controllers.provisioning.buffers import BufferController
from nodesmith.controllers.provisioning.claims import launch_claim, name_claims, pool_is_unchanged
from nodesmith.controllers.provisioning.launch_order import LaunchOrder
from nodesmith.controllers.provisioning.static_pools import StaticPoolController
from nodesmith.controllers.runtime.batch import BatchWindow
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.planning.controller_status import SCHEDULER_REFUSES
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.launch.options import NO_TYPES
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.canary import LEFT_TO_KARPENTER
from nodesmith.planning.provisioning.pending_pods import OpenPlace, ProvisioningPlan, open_places, plan_provisioning

RECHECK_SECONDS = 10.0
RECHECK_UNCHANGED = timedelta(seconds=30)  # time alone ends shortages, back-offs and protections
APPLIED_TOGETHER_SECONDS = 0.3  # the pods have had their batch, and only the rest of a file of pools is waited for
# Pods that lost their places wait until the scheduler pauses in filling nodes, but not for ever.
SCHEDULER_BUSY_SECONDS, LONGEST_WAIT_SECONDS = 3.0, 30.0


class Provisioner:
    """The controller that launches nodes: for static pools, then for pending pods, then for buffers."""

    def __init__(self, ctx: Context, model: SharedModel, registry: MoveRegistry) -> None:
        self._ctx, self._model, self._registry = ctx, model, registry
        self._batch = BatchWindow(ctx.settings.batch_idle, ctx.settings.batch_max)
        self._static = StaticPoolController(ctx, model, self._batch.trigger)
        self._buffers = BufferController(ctx, model, self._batch.trigger)
        self._order = LaunchOrder(ctx)
        self._waiting: set[str] = set()  # UIDs of unschedulable pods
        self._leaving: set[str] = set()  # UIDs of nodes and claims that are being deleted
        self._nominated: dict[str, str] = {}
        self._bound_at = -math.inf
        self._waits_until: float | None = None
        self._rebuys = ctx.metrics.counter("nodesmith_rebuys_total", "Launches for pods that a consolidation stranded.")
        self._metrics = SchedulerMetrics(ctx.metrics, lambda: len(self._waiting.difference(self._nominated)))
        self._rounds = ReconcileMetrics(ctx.metrics, CONTROLLER)

    @property
    def _has_demand(self) -> bool:
        return bool(self._waiting or self._leaving)

    async def run(self) -> None:
        ctx = self._ctx
        ctx.store.subscribe(kinds.POD, self._on_pod)
        ctx.store.subscribe(kinds.NODE, self._on_capacity)
        ctx.store.subscribe(kinds.NODE_CLAIM, self._on_capacity)
        overlays = [kinds.NODE_OVERLAY] if ctx.settings.policy.node_overlay else []
        for kind in (kinds.NODE_POOL, ctx.provider.class_kind, *overlays):
            ctx.store.subscribe(kind, self._on_offer)
        ctx.on_refresh.append(self._trigger_if_waiting)
        self._model.refused_pods.subscribe(self._batch.trigger)
        self._static.subscribe()
        self._buffers.subscribe()
        planned_at, revision, outstanding = ctx.clock.now(), -1, False
        while True:
            unsettled = self._has_demand or outstanding or self._static.unsettled or self._buffers.exist
            triggered = await self._batch.closed(RECHECK_SECONDS if unsettled else None)
            if triggered or revision != self._model.revision or ctx.clock.now() - planned_at >= RECHECK_UNCHANGED:
                planned_at, revision, outstanding = ctx.clock.now(), self._model.revision, self._has_demand
                try:
                    with self._rounds.working_on():
                        await self._provision()
                except Exception:
                    ctx.log.exception("provisioning crashed", controller=CONTROLLER)
                    self._rounds.failed(crashed=True)
                else:
                    self._rounds.succeeded(again=True)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        def waits(pod: Pod | None) -> str:
            return pod.metadata.uid if pod and pod.unschedulable and pod.is_workload and not pod.deleting else ""

        was, is_ = waits(old), waits(new)
        if was and was != is_:
            self._waiting.discard(was)
            if new is not None and new.spec.node_name:
                self._bound_at = asyncio.get_running_loop().time()
            self._batch.prolong()  # the scheduler is at work, and what is left over is not yet known
        if is_ and was != is_:
            self._waiting.add(is_)
            self._batch.trigger()

    def _on_capacity(self, old: Node | NodeClaim | None, new: Node | NodeClaim | None) -> None:
        if old is not None and (new is None or new.metadata.uid != old.metadata.uid):
            self._leaving.discard(old.metadata.uid)
            self._trigger_if_waiting()
        if new is not None and new.deleting and new.metadata.uid not in self._leaving:
            self._leaving.add(new.metadata.uid)
            self._batch.trigger()

    def _on_offer(self, old: Object | None, new: Object | None) -> None:
        if self._waiting and not (isinstance(old, NodePool) and isinstance(new, NodePool) and old.spec == new.spec):
            self._batch.trigger_within(APPLIED_TOGETHER_SECONDS)

    def _trigger_if_waiting(self) -> None:
        if self._has_demand:
            self._batch.trigger()

    async def _provision(self) -> None:
        ctx = self._ctx
        async with self._model.turn:
            await self._static.resize()  # first, since waiting pods can use those nodes
            with self._metrics.planning():
                plan, open_now = await self._model.plan(_plan_with_open_places)
                self._model.refused_pods.observe(open_now)
            for move_id, state in plan.roll_back.items():
                why = f"pod {state.pod.key} has no other place"
                self._registry.cancel(move_id, Rollback("Needed", why, backs_off=False))
            early = self._too_early(plan)
            named = self._order.due(name_claims(ctx, plan.launches)) if not early else {}
            made = await asyncio.gather(*map(self._launch, named, named.values()))
            if not early:
                await self._buffers.refill()
        places = [(f"nodeclaim/{name}", named[name].pods) for name in itertools.compress(named, made)]
        places += (
            (f"nodeclaim/{node.claim.name}" if node.claim else f"node/{node.name}", tuple(pods))
            for node, pods in plan.held.items()
        )
        if early:
            self._batch.trigger()
        else:
            self._report_places(places)
        self._report_refusals(plan)

    def _too_early(self, plan: ProvisioningPlan) -> bool:
        """Whether the scheduler is still filling new nodes, so that the pods left over are not yet known."""
        now = asyncio.get_running_loop().time()
        filling = now - self._bound_at < SCHEDULER_BUSY_SECONDS and any(not n.shape.starting for n in plan.held)
        pods = [state.pod for launch in plan.launches for state in launch.pods]
        if not (filling and pods and all(pod.metadata.uid in self._nominated for pod in pods)):
            self._waits_until = None
            return False
        self._waits_until = self._waits_until or now + LONGEST_WAIT_SECONDS
        return now < self._waits_until

    async def _launch(self, name: str, launch: Launch) -> bool:
        """Returns whether the claim was made."""
        ctx = self._ctx
        if not (ctx.store.current and pool_is_unchanged(ctx, launch) and any(map(self._still_wants, launch.pods))):
            self._batch.trigger()
            return False
        if not await launch_claim(ctx, name, launch):
            return False
        self._rebuys.inc(any(self._registry.successors.was_left_stranded(state.pod) for state in launch.pods))
        return True

    def _still_wants(self, state: PodState) -> bool:
        planned, pod = state.pod, self._ctx.store.get(kinds.POD, state.pod.key)
        if planned.spec.node_name:
            return True  # displaced: its successor will want the place
        return pod is not None and not pod.spec.node_name and not pod.deleting

    def _report_places(self, places: Iterable[tuple[str, Iterable[PodState]]]) -> None:
        nominated = {}
        for place, pods in places:
            for state in pods:
                uid = state.pod.metadata.uid
                nominated[uid] = place
                if self._nominated.get(uid) != place:
                    self._ctx.events.normal(kinds.POD, state.pod, "Nominated", f"Pod should schedule on: {place}")
        self._nominated = nominated

    def _report_refusals(self, plan: ProvisioningPlan) -> None:
        ctx = self._ctx
        refused = [item for item in plan.unschedulable if item.reasons[0].code != LEFT_TO_KARPENTER]
        for item in refused:
            message = "; ".join(why.message for why in item.reasons)
            gist = "No node is launched" if item.reasons[0].code == SCHEDULER_REFUSES else "No node can be launched"
            if ctx.events.warning(kinds.POD, item.pod, "FailedScheduling", f"{gist}: {message}"):
                named = {"name": item.pod.name, "namespace": item.pod.metadata.namespace}
                ctx.log.info("could not schedule pod", Pod=named, why=message)
        for item in plan.unschedulable:
            if (why := item.reasons[0]).code == LEFT_TO_KARPENTER:
                ctx.log.debug("left a pod to Karpenter", pod=item.pod.key, why=why.message)
        for why in dict.fromkeys(why for item in plan.unschedulable for why in item.reasons if why.code == NO_TYPES):
            if pool := ctx.store.get(kinds.NODE_POOL, (why.object or "").removeprefix("nodepool/")):
                ctx.events.warning(kinds.NODE_POOL, pool, NO_TYPES, why.message)
        self._metrics.refused(len(refused))


def _plan_with_open_places(
    cluster: Cluster, policy: Policy, observed: ObservedState
) -> tuple[ProvisioningPlan, list[OpenPlace]]:
    plan = plan_provisioning(cluster, policy, observed)
    return plan, open_places(cluster, plan)
