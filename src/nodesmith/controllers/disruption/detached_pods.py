"""Ends every detached pod: evicts it once its successor is available, or else puts it back."""

from datetime import timedelta

from nodesmith.api import kinds
from nodesmith.api.annotations import DETACHED, MOVE, Owner
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.karpenter import NodeClaim
from nodesmith.controllers.disruption import marks
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback, RunnerState, source_node
from nodesmith.controllers.nodeclaim.draining import Drainer, drainer_of, report_outage
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import edit
from nodesmith.kube.port import DENIED, ApiError
from nodesmith.kube.store import ObjectIndex
from nodesmith.planning.disruption.cancellation import stop_order
from nodesmith.planning.rules.detached import (
    Ending,
    awaited_by,
    has_record,
    is_made_up_for,
    next_for_detached,
    putting_back,
)
from nodesmith.planning.rules.eviction import do_not_disrupt
from nodesmith.planning.rules.successor_first import SUCCESSOR_NOT_READY

LOOK_AGAIN_AFTER = timedelta(seconds=2)  # for minReadySeconds, deadlines and rollbacks, which change no pod


class DetachedPodController:
    """Looks after the detached pods on our nodes, whichever drain or earlier controller detached them."""

    def __init__(self, ctx: Context, registry: MoveRegistry) -> None:
        self._ctx, self._registry, self._replicas = ctx, registry, registry.replicas
        self._queue = WorkQueue(ctx, "disruption.detached", self._reconcile)
        self._by_workload = ObjectIndex[Pod](lambda pod: workload_of(pod) if has_record(pod) else "")
        self._drainers: dict[str, Drainer] = {}  # by the pod's key

    async def run(self) -> None:
        """Call it once the earlier controller's moves are resumed, or their pods would be put back."""
        self._ctx.store.subscribe(kinds.POD, self._on_pod)
        await self._queue.run()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        self._by_workload.update(old, new)
        if new and (has_record(new) or (new.ready and not (old and old.ready))):
            for pod in self._by_workload[workload_of(new)]:
                self._queue.add(pod.key)

    async def _reconcile(self, key: str) -> timedelta | None:
        ctx, pod = self._ctx, self._ctx.store.get(kinds.POD, key)
        # On any other node it is another controller's, such as a canary's.
        if not (pod and has_record(pod) and (claim := marks.managed_claim(ctx, pod.spec.node_name))):
            self._drainers.pop(key, None)
            return LOOK_AGAIN_AFTER * 5 if pod and has_record(pod) else None
        move, now = self._registry.move_of(pod.spec.node_name), ctx.clock.now()
        deployment, siblings = self._replicas.detacher.rules().deployment_of(pod), self._replicas.siblings_of(pod)
        objection = self._objection(pod, claim, move)
        ending, why, failed = next_for_detached(pod, deployment, siblings, now, claim, objection)
        if ending is Ending.EVICT and move and not claim.deleting:  # the move may have yet to notice a pause
            stop = stop_order(move.plan, source_node(ctx, claim, ctx.store.nodes_of(claim)[0]))
            ending, why = (Ending.PUT_BACK, stop.message) if stop else (ending, why)
        if failed and (record := DETACHED.read(pod)):  # first, so that no kill can have it tried again
            await marks.remember_failure(ctx, claim, workload_of(pod), record.hash)
        if failed or ending is Ending.GIVE_UP:
            message = f"It was to go after its successor, but {awaited_by(pod, siblings)}"
            ctx.events.warning(kinds.POD, pod, SUCCESSOR_NOT_READY, message)
        # A deleted node cannot go back into service, so its pod goes all the same.
        if ending is Ending.EVICT or (ending is Ending.GIVE_UP and claim.deleting):
            if not (refusal := await self._evict(pod, claim)):
                if ending is Ending.GIVE_UP:
                    report_outage(ctx, pod, why)
                return LOOK_AGAIN_AFTER
            if (record := DETACHED.read(pod)) and now >= record.deadline:
                ending, why = Ending.GIVE_UP, f"the eviction of pod {pod.key} was refused: {refusal}"
        if ending is Ending.GIVE_UP and move and not claim.deleting:
            self._registry.cancel(move.plan.id, Rollback(SUCCESSOR_NOT_READY, why, node=pod.spec.node_name))
        if ending in (Ending.PUT_BACK, Ending.GIVE_UP) and not await self._put_back(pod, claim, why):
            spare = is_made_up_for(pod, deployment, siblings, now) or await self._is_unwanted(pod)
            if pod.detached_from and spare and not do_not_disrupt(pod, now):
                await self._evict(pod, claim)
            return LOOK_AGAIN_AFTER * 5
        return LOOK_AGAIN_AFTER

    async def _is_unwanted(self, pod: Pod) -> bool:
        """Whether its ReplicaSet wants no pod. That can be read even without the right to watch Deployments."""
        if (record := DETACHED.read(pod)) is None:
            return False
        key = f"{pod.metadata.namespace}/{record.replica_set}"
        owner = Owner(kinds.REPLICA_SET.name, key, record.replica_set_uid, 0)
        return await self._registry.owners.wanted(owner) == range(0)

    def _objection(self, pod: Pod, claim: NodeClaim, move: RunnerState | None) -> str:
        """Returns why no drain wants the pod detached any more."""
        ctx = self._ctx
        if protected := do_not_disrupt(pod, ctx.clock.now()):
            return protected.message
        if claim.deleting or any(node.deleting for node in ctx.store.nodes_of(claim)):
            return ""
        if move is None:
            return "its node is in no move any more"
        return f"its move was rolled back: {move.rollback.message}" if move.rollback else ""

    async def _evict(self, pod: Pod, claim: NodeClaim) -> str:
        """Returns the refusal, if the pod is still there."""
        drainer, uid = self._drainer(pod, claim), pod.metadata.uid
        if uid not in drainer.refusals or drainer.refusals[uid].retry_at <= self._ctx.clock.now():
            await drainer.evict([pod])
        return drainer.refusals[uid].message if uid in drainer.refusals else ""

    async def _put_back(self, pod: Pod, claim: NodeClaim, why: str) -> bool:
        """Returns whether that can be done. The right may have been withdrawn, or the record mangled."""
        ctx, metadata = self._ctx, putting_back(pod)
        problem = "its record cannot be read"
        try:
            if metadata:
                back = await edit(ctx, kinds.POD, pod, **metadata)
                self._drainer(pod, claim).record(back, "put back", why)
                ctx.events.normal(kinds.POD, pod, "PutBack", f"Put back into its ReplicaSet, since {why}")
                return True
        except ApiError as error:
            if error.status not in DENIED:
                raise
            problem = str(error)
        message = f"It cannot be put back, and is evicted once its Deployment can do without it: {problem}"
        ctx.events.warning(kinds.POD, pod, "FailedPutBack", message)
        return False

    def _drainer(self, pod: Pod, claim: NodeClaim) -> Drainer:
        if pod.key not in self._drainers:
            saving = record.saving if (record := MOVE.read(claim)) else None
            self._drainers[pod.key] = drainer_of(self._ctx, claim, saving)
        return self._drainers[pod.key]
