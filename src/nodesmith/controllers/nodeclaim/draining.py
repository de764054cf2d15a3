"""Carries out the steps of one node's drain."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from nodesmith.api.annotations import DETACHED
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.history import EVICTION
from nodesmith.api.karpenter import DISRUPTION_REASON, NodeClaim
from nodesmith.api.kinds import PDB, POD, REPLICA_SET
from nodesmith.api.pool_settings import PoolSettings
from nodesmith.controllers.disruption.replicas import ReplicaTracker
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import all_of, fetch
from nodesmith.kube.port import ApiError, Conflict, EvictionBlocked, NotFound, Refused
from nodesmith.planning.rules.departures import Departure
from nodesmith.planning.rules.drain import DrainState, DrainStep, EvictionRefusal, next_step, work_left
from nodesmith.planning.rules.eviction import covering
from nodesmith.planning.rules.records import move_id_of

FIRST_RETRY = timedelta(seconds=1)
LONGEST_RETRY = timedelta(minutes=1)  # a change to the PDB brings the retry forward


class Drainer:
    """Evicts and deletes the pods of a tainted node. Losing its state costs only some requests and time."""

    def __init__(self, ctx: Context, cause: str, move: str = "", saving: float | None = None) -> None:
        self._ctx, self._cause, self._move, self._saving = ctx, cause, move, saving
        self.tainted_at = self._progress_at = ctx.clock.now()
        self._work_left = 0
        self.refusals: dict[str, EvictionRefusal] = {}  # by pod UID, for the pods whose last eviction failed
        self._failures = Counter[str]()
        self._refused: dict[str, Pod] = {}
        self._requests = ctx.metrics.counter(
            "karpenter_pods_eviction_requests_total", "Requests to the Eviction API, by status code.", ["code"]
        )
        self._drained = ctx.metrics.counter("karpenter_pods_drained_total", "Pods drained from nodes.", ["reason"])

    def plan(
        self, nodes: Iterable[Node], deadline: datetime | None, last_call: datetime | None, settings: PoolSettings
    ) -> DrainStep:
        store, now = self._ctx.store, self._ctx.clock.now()
        pods = [pod for node in nodes for pod in store.pods_on(node.name)]
        before, self._work_left = self._work_left, work_left(pods, self.tainted_at)
        if self._work_left < before:
            self._progress_at = now
        drain = DrainState(self.tainted_at, deadline, last_call, self.refusals, settings, self._progress_at)
        return next_step(drain, pods, store.all(PDB), now)

    async def carry_out(self, step: DrainStep) -> None:
        by_deadline = (self._delete_by_deadline(pod, grace) for pod, grace in step.delete)
        by_settings = (self.delete(pods, why) for why, pods in step.bypass.items())
        await all_of([self.evict(step.evict), *by_deadline, *by_settings])

    async def evict(self, pods: Iterable[Pod]) -> None:
        """Evicts the pods at once. A failure goes into `refusals`, and the caller must await its `retry_at`."""
        await all_of(map(self._evict, pods))

    async def send_off(self, departure: Departure, replicas: ReplicaTracker) -> None:
        """Evicts or detaches one pod, as decided. A failure goes into `refusals`."""
        pod = departure.pod
        if departure.dry_run:
            if await self._may_evict(pod):
                self._back_off(pod, ApiError("a sibling is still starting"))
        elif not departure.detaches:
            await self._evict(pod)
        elif departure.past_pdb or await self._may_evict(pod):  # only its owner may have a successor unlock a PDB
            await self._detach(departure, replicas)
        if departure.goes_down and pod.metadata.uid not in self.refusals:
            report_outage(self._ctx, pod, departure.goes_down)

    async def delete(self, pods: Iterable[Pod], why: str) -> None:
        """Deletes past the PDBs, with each pod's full grace period. `why` ends the sentence in the pod's event."""
        await all_of(self._delete(pod, None, f"Deleted despite PDBs: {why}") for pod in pods)

    def reconsider(self, pdb: PodDisruptionBudget, most: int | None) -> int:
        """Ends the back-off of so many pods under a PDB that may now let them go. Returns how many there were."""
        freed = [uid for uid, pod in self._refused.items() if covering(pod, [pdb])][:most]
        for uid in freed:
            del self._refused[uid]
            self.refusals[uid] = replace(self.refusals[uid], retry_at=self._ctx.clock.now())
        return len(freed)

    async def _evict(self, pod: Pod) -> None:
        ctx = self._ctx
        self._refused.pop(pod.metadata.uid, None)
        try:
            await ctx.api.evict(pod)
        except ApiError as error:
            self._requests.labels(str(error.status)).inc()
            if isinstance(error, NotFound) and await fetch(ctx, POD, pod.key) is None:
                ctx.store.forget(POD, pod)
                self._clear(pod)
            else:
                self._back_off(pod, error)
        else:
            self._clear(pod)
            self._requests.labels("200").inc()
            self._drained.labels(self._cause).inc()
            self.record(pod, "evicted")
            ctx.events.normal(POD, pod, "Evicted", f"Evicted pod: {self._cause}")

    async def _may_evict(self, pod: Pod) -> bool:
        try:
            await self._ctx.api.evict(pod, dry_run=True)
        except ApiError as error:
            self._back_off(pod, error)
            return False
        return True

    async def _detach(self, departure: Departure, replicas: ReplicaTracker) -> None:
        ctx, pod = self._ctx, departure.pod
        try:
            await replicas.detacher.detach(departure, replicas.settings_of(pod))
        except ApiError as error:
            if not ((seen := ctx.store.get(POD, pod.key)) and seen.detached_from):  # or only the reply was lost
                self._back_off(pod, ApiError(f"it could not be detached: {error}"))
                return
        self._clear(pod)
        self.record(pod, "detached")
        ctx.events.normal(POD, pod, "Detached", f"It runs on until its successor is available: {self._cause}")

    def _back_off(self, pod: Pod, error: ApiError) -> None:
        uid = pod.metadata.uid
        says_no = isinstance(error, EvictionBlocked) or (isinstance(error, Refused) and error.status not in (401, 429))
        attempts = (self.refusals[uid].attempts if uid in self.refusals else 0) + says_no
        retry_at = self._ctx.clock.now() + min(FIRST_RETRY * 2 ** min(self._failures[uid], 16), LONGEST_RETRY)
        self._failures[uid] += 1
        if attempts == 1 and says_no:
            self.record(pod, "refused", str(error))
        self.refusals[uid], self._refused[uid] = EvictionRefusal(str(error), attempts, retry_at), pod

    def record(self, pod: Pod, outcome: str, why: str = "") -> None:
        record_eviction(self._ctx, pod, self._cause, outcome, why=why, move=self._move, saving=self._saving)

    def _clear(self, pod: Pod) -> None:
        for memory in (self.refusals, self._refused, self._failures):
            memory.pop(pod.metadata.uid, None)

    async def _delete_by_deadline(self, pod: Pod, grace_seconds: int) -> None:
        until = format_time(self._ctx.clock.now() + timedelta(seconds=grace_seconds))
        message = f"Deleted despite PDBs and do-not-disrupt: its node's terminationGracePeriod leaves it until {until}"
        await self._delete(pod, grace_seconds, message)

    async def _delete(self, pod: Pod, grace_seconds: int | None, message: str) -> None:
        was_there = await delete_pod(self._ctx, pod, grace_seconds)
        self._clear(pod)
        if was_there:
            if not pod.deleting:
                self._drained.labels(self._cause).inc()
            self.record(pod, "deleted", message)
            self._ctx.events.normal(POD, pod, "Disrupted", message)


def report_outage(ctx: Context, pod: Pod, why: str) -> None:
    message = f"Its workload's last Ready replica went before a successor started, since {why}"
    ctx.events.warning(POD, pod, "EvictedWithoutSuccessor", message)


def drainer_of(ctx: Context, claim: NodeClaim, saving: float | None = None) -> Drainer:
    """Returns a drainer under the cause and the move that the claim records."""
    cause = claim.status.condition(DISRUPTION_REASON)
    return Drainer(ctx, cause.reason if cause else "Forceful Termination", move_id_of(claim), saving)


def record_eviction(ctx: Context, pod: Pod, cause: str, outcome: str, **facts: object) -> None:
    owner = f"{pod.controller.kind}/{pod.controller.name}" if pod.controller else ""
    if pod.detached_from and (record := DETACHED.read(pod)):
        owner = f"{REPLICA_SET.name}/{record.replica_set}"
    ctx.record(EVICTION, cause, outcome, pod=pod.key, owner=owner, node=pod.spec.node_name, **facts)


async def delete_pod(ctx: Context, pod: Pod, grace_seconds: int | None) -> bool:
    """Deletes this very pod, and says whether it was still there."""
    try:
        await ctx.api.delete(POD, pod.key, uid=pod.metadata.uid, grace_seconds=grace_seconds)
    except (NotFound, Conflict):
        ctx.store.forget(POD, pod)
        return False
    return True
