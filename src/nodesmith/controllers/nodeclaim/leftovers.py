"""Deletes the pods still bound to a node whose instance is gone. Kubernetes would take 40 to 60 s more."""

import asyncio
from datetime import timedelta

from nodesmith.api.core.pods import Pod
from nodesmith.api.history import EVICTION
from nodesmith.api.kinds import NODE, POD
from nodesmith.controllers.nodeclaim.draining import delete_pod
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.history import record
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import fetch

WATCH_FOR_STRAGGLERS = timedelta(seconds=30)
STRAGGLER_DELAY = timedelta(seconds=1)


class OrphanPodCollector:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._queue = WorkQueue(ctx, "node.leftovers", self._sweep_stragglers)
        self._recent: set[str] = set()
        ctx.store.subscribe(POD, self._on_pod)

    async def run(self) -> None:
        await self._queue.run()

    async def sweep(self, node_name: str, provider_id: str) -> None:
        """Call only once the provider has confirmed that this instance is gone."""
        await self._sweep(node_name, provider_id)
        # A stale scheduler may yet bind a pod there, and our own watch may be behind.
        self._recent.add(node_name)
        asyncio.get_running_loop().call_later(WATCH_FOR_STRAGGLERS.total_seconds(), self._recent.discard, node_name)
        if self._pods(node_name):
            self._queue.add_after(node_name, STRAGGLER_DELAY)

    def _on_pod(self, _: Pod | None, pod: Pod | None) -> None:
        if pod and pod.spec.node_name in self._recent:
            self._queue.add_after(pod.spec.node_name, STRAGGLER_DELAY)

    async def _sweep_stragglers(self, node_name: str) -> None:
        await self._sweep(node_name, provider_id=None)

    async def _sweep(self, node_name: str, provider_id: str | None) -> None:
        if not (pods := self._pods(node_name)):
            return
        # Names come from addresses, which are used again: the pods may be on a new node of the same name.
        node = await fetch(self._ctx, NODE, node_name)
        if node is None or node.spec.provider_id == provider_id:
            for pod in pods:
                if await delete_pod(self._ctx, pod, grace_seconds=0) and pod.is_workload and not pod.deleting:
                    owner = f"{pod.controller.kind}/{pod.controller.name}" if pod.controller else ""
                    facts = {"pod": pod.key, "owner": owner, "node": node_name, "why": "its instance was gone"}
                    record(self._ctx, EVICTION, "Forceful Termination", "deleted", **facts)

    def _pods(self, node_name: str) -> list[Pod]:
        """Finished pods are their owners' records, and a pod with no grace left waits only for its finalizers."""
        return [
            pod
            for pod in self._ctx.store.pods_on(node_name)
            if (pod.deleting or not pod.finished) and pod.metadata.deletion_grace_period_seconds != 0
        ]
