"""Carries out the steps of one node's drain."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from nodesmith.api.duration import format_time
from nodesmith.api.kinds import PDB, POD
from nodesmith.api.nodes import Node
from nodesmith.api.pods import Pod
from nodesmith.api.workloads import PodDisruptionBudget
from nodesmith.controllers.context import Context
from nodesmith.controllers.lifecycle.writes import fetch
from nodesmith.kube.port import ApiError, Conflict, NotFound
from nodesmith.planning.drain import Drain, DrainStep, Refusal, next_step
from nodesmith.planning.eviction import covering

FIRST_RETRY = timedelta(seconds=1)
LONGEST_RETRY = timedelta(minutes=1)  # a change to the PDB brings the retry forward


class Drainer:
    """Made once the node is tainted. All that it remembers may be lost at the cost of a few more requests."""

    def __init__(self, ctx: Context, cause: str) -> None:
        self._ctx, self._cause = ctx, cause
        self.tainted_at = ctx.clock.now()
        self._refusals: dict[str, Refusal] = {}
        self._refused: dict[str, Pod] = {}
        self._requests = ctx.metrics.counter(
            "karpenter_pods_eviction_requests_total", "Requests to the Eviction API, by status code.", ["code"]
        )
        self._drained = ctx.metrics.counter("karpenter_pods_drained_total", "Pods drained from nodes.", ["reason"])

    def plan(self, nodes: Iterable[Node], deadline: datetime | None, last_call: datetime | None) -> DrainStep:
        store = self._ctx.store
        pods = [pod for node in nodes for pod in store.pods_on(node.name)]
        drain = Drain(self.tainted_at, deadline, last_call, self._refusals)
        return next_step(drain, pods, store.all(PDB), self._ctx.clock.now())

    async def carry_out(self, step: DrainStep) -> None:
        requests = [*map(self._evict, step.evict), *(self._delete(pod, grace) for pod, grace in step.delete)]
        for outcome in await asyncio.gather(*requests, return_exceptions=True):
            if outcome is not None:
                raise outcome

    def reconsider(self, pdb: PodDisruptionBudget, most: int | None) -> int:
        """Ends the back-off of so many pods under a PDB that may now let them go. Returns how many there were."""
        freed = [uid for uid, pod in self._refused.items() if covering(pod, [pdb])][:most]
        for uid in freed:
            del self._refused[uid]
            self._refusals[uid] = replace(self._refusals[uid], retry_at=self._ctx.clock.now())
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
            else:
                self._back_off(pod, error)
        else:
            self._requests.labels("200").inc()
            self._drained.labels(self._cause).inc()
            ctx.events.normal(POD, pod, "Evicted", f"Evicted pod: {self._cause}")

    def _back_off(self, pod: Pod, error: ApiError) -> None:
        last = self._refusals.get(pod.metadata.uid)
        attempts = last.attempts if last else 0
        retry_at = self._ctx.clock.now() + min(FIRST_RETRY * 2 ** min(attempts, 16), LONGEST_RETRY)
        self._refusals[pod.metadata.uid] = Refusal(str(error), attempts + 1, retry_at)
        self._refused[pod.metadata.uid] = pod

    async def _delete(self, pod: Pod, grace_seconds: int) -> None:
        ctx = self._ctx
        if not await delete_pod(ctx, pod, grace_seconds):
            return
        if not pod.deleting:
            self._drained.labels(self._cause).inc()
        until = format_time(ctx.clock.now() + timedelta(seconds=grace_seconds))
        message = f"Deleted despite PDBs and do-not-disrupt: its node's terminationGracePeriod leaves it until {until}"
        ctx.events.normal(POD, pod, "Disrupted", message)


async def delete_pod(ctx: Context, pod: Pod, grace_seconds: int) -> bool:
    """Deletes this very pod, and says whether it was still there."""
    try:
        await ctx.api.delete(POD, pod.key, uid=pod.metadata.uid, grace_seconds=grace_seconds)
    except (NotFound, Conflict):
        ctx.store.forget(POD, pod)
        return False
    return True
