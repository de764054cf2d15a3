"""Ends a deleted claim: drains its node, terminates its instance, and then removes its node, pods and finalizer."""

import asyncio
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRAINED, INSTANCE_TERMINATING, REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM, POD
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.controllers.metrics.registry import SECONDS_BUCKETS, elapsed
from nodesmith.controllers.nodeclaim.draining import delete_pod, record_eviction
from nodesmith.controllers.nodeclaim.evacuation import NodeEvacuator
from nodesmith.controllers.nodeclaim.removal import log_fields
from nodesmith.controllers.nodeclaim.status import ClaimStatusUpdate, true_since
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import fetch, remove_finalizer
from nodesmith.kube.port import NotFound

WATCH_FOR_LATE_PODS = timedelta(seconds=30)
LATE_POD_DELAY = timedelta(seconds=1)
SOONEST_POLL = timedelta(seconds=1)
LONGEST_POLL = timedelta(seconds=5)
_HOURS = (0.25, 0.5, 0.75, 1, 2, 4, 6, 8, 10, 12, 16, 20, 24, 48, 72, 120, 240, 360, 480, 600, 720)
LIFETIME_BUCKETS = tuple(3600 * hours for hours in _HOURS)
ENDING_BUCKETS = sorted({*SECONDS_BUCKETS, *(2**power for power in range(12))})


class OrphanPodCollector:
    """Deletes the pods still bound to a node whose instance is gone. Kubernetes would take 40 to 60 s more."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.queue = WorkQueue(ctx, "node.leftovers", self._sweep)
        self._recent: set[str] = set()
        ctx.store.subscribe(POD, self._on_pod)

    async def sweep(self, node_name: str, provider_id: str) -> None:
        """Deletes a node's pods. Call it only once the provider has confirmed that the instance is gone."""
        await self._sweep(node_name, provider_id)
        # A stale scheduler may yet bind a pod there, and our own watch may be behind.
        self._recent.add(node_name)
        asyncio.get_running_loop().call_later(WATCH_FOR_LATE_PODS.total_seconds(), self._recent.discard, node_name)
        if self._pods(node_name):
            self.queue.add_after(node_name, LATE_POD_DELAY)

    def _on_pod(self, _: Pod | None, pod: Pod | None) -> None:
        if pod and pod.spec.node_name in self._recent:
            self.queue.add_after(pod.spec.node_name, LATE_POD_DELAY)

    async def _sweep(self, node_name: str, provider_id: str | None = None) -> None:
        if not (pods := self._pods(node_name)):
            return
        # Names come from addresses, which are used again: the pods may be on a new node of the same name.
        node = await fetch(self._ctx, NODE, node_name)
        if node is None or node.spec.provider_id == provider_id:
            for pod in pods:
                if await delete_pod(self._ctx, pod, grace_seconds=0) and pod.is_workload and not pod.deleting:
                    record_eviction(self._ctx, pod, "Forceful Termination", "deleted", why="its instance was gone")

    def _pods(self, node_name: str) -> list[Pod]:
        """The pods to delete. Finished ones are their owners' records, and one with no grace awaits finalizers."""
        return [
            pod
            for pod in self._ctx.store.pods_on(node_name)
            if (pod.deleting or not pod.finished) and pod.metadata.deletion_grace_period_seconds != 0
        ]


class ClaimTerminator:
    """Takes a deleted claim through its drain and its instance's termination."""

    def __init__(self, ctx: Context, evacuation: NodeEvacuator, orphan_pods: OrphanPodCollector) -> None:
        self._ctx, self._evacuation, self._orphan_pods = ctx, evacuation, orphan_pods
        self._instance_gone: set[str] = set()

    def forget(self, claim: NodeClaim) -> None:
        self._instance_gone.discard(claim.metadata.uid)
        self._evacuation.forget(claim)

    async def terminate(self, claim: NodeClaim) -> datetime | None:
        """Takes the next step, and returns when to look again. With no providerID, garbage collection cleans up."""
        ctx = self._ctx
        if claim.status.provider_id:
            if not claim.status.is_true(INSTANCE_TERMINATING):
                status = await self._evacuate(claim)
                if isinstance(status, datetime):
                    return status
                claim = await self._mark_terminating(claim, status)
            newly_gone = claim.metadata.uid not in self._instance_gone
            if newly_gone and not await ctx.provider.terminate(claim.status.provider_id):
                now = ctx.clock.now()
                waited = now - (true_since(claim, INSTANCE_TERMINATING) or now)
                return now + max(SOONEST_POLL, min(waited, LONGEST_POLL))
            if not await self._remove_nodes(claim, newly_gone):
                return None
        await remove_finalizer(ctx, NODE_CLAIM, claim)
        self._claim_ended(claim)
        return None

    async def _evacuate(self, claim: NodeClaim) -> datetime | ClaimStatusUpdate:
        ctx = self._ctx
        if claim.status.is_true(REGISTERED) and not ctx.store.nodes_of(claim) and claim.status.node_name:
            await fetch(ctx, NODE, claim.status.node_name)  # into the store, if its watch is only behind
        nodes = [
            node
            for node in ctx.store.nodes_of(claim)
            if node.registered or any(pod.is_workload for pod in ctx.store.pods_on(node.name))
        ]
        return await self._evacuation.proceed(claim, nodes) if nodes else ClaimStatusUpdate(ctx, claim)

    async def _mark_terminating(self, claim: NodeClaim, status: ClaimStatusUpdate) -> NodeClaim:
        status.conditions.set(INSTANCE_TERMINATING)
        if not claim.status.node_name and (nodes := self._ctx.store.nodes_of(claim)):
            status.fields["nodeName"] = nodes[0].name  # its pods outlive it, and must be found after a restart
        claim = await status.save()
        if claim.status.is_true(DRAINED):
            self._ctx.metrics.count("karpenter_nodes_drained_total", "Nodes drained.", nodepool=claim.pool_name)
        return claim

    async def _remove_nodes(self, claim: NodeClaim, newly_gone: bool) -> bool:
        """Removes what the instance left behind, and says whether its nodes are gone."""
        ctx = self._ctx
        nodes = ctx.store.nodes_of(claim)
        # Nodes first, or the successors of their pods could be bound to them again.
        for node in nodes:
            await self._remove_node(claim, node)
        lingering = bool(ctx.store.nodes_of(claim))  # on someone else's finalizer
        if newly_gone or not lingering:
            for name in sorted({claim.status.node_name, *(node.name for node in nodes)} - {""}):
                await self._orphan_pods.sweep(name, claim.status.provider_id)
        if lingering:
            self._instance_gone.add(claim.metadata.uid)
        return not lingering

    async def _remove_node(self, claim: NodeClaim, node: Node) -> None:
        ctx = self._ctx
        try:
            if not node.deleting:
                await ctx.api.delete(NODE, node.key, uid=node.metadata.uid)
            held = ctx.store.get(NODE, node.key)
            if held and held.metadata.uid == node.metadata.uid and keys.TERMINATION in held.metadata.finalizers:
                await remove_finalizer(ctx, NODE, held)
                self._node_ended(claim, held)
        except NotFound:
            ctx.store.forget(NODE, node)

    def _node_ended(self, claim: NodeClaim, node: Node) -> None:
        ctx, pool, meta, now = self._ctx, claim.pool_name, node.metadata, self._ctx.clock.now()
        ctx.log.info("deleted node", **log_fields(claim))
        zone = meta.labels.get(keys.ZONE, "")
        ctx.metrics.count("karpenter_nodes_terminated_total", "Nodes terminated.", nodepool=pool, zone=zone)
        name, meaning = "karpenter_nodes_termination_duration_seconds", "From a node's deletion to its end."
        endings = ctx.metrics.summary(name, meaning, ["nodepool"], ctx.clock)
        endings.labels(pool).observe(elapsed(meta.deletion_timestamp, now))
        name, meaning = "karpenter_nodes_lifetime_duration_seconds", "How long nodes lived."
        ctx.metrics.observe(name, meaning, elapsed(meta.creation_timestamp, now), LIFETIME_BUCKETS, nodepool=pool)

    def _claim_ended(self, claim: NodeClaim) -> None:
        ctx, pool, meta, now = self._ctx, claim.pool_name, claim.metadata, self._ctx.clock.now()
        ctx.log.info("deleted nodeclaim", **log_fields(claim))
        _, zone, capacity_type = OfferingKey.of(meta.labels)
        name, meaning = "karpenter_nodeclaims_terminated_total", "NodeClaims terminated."
        ctx.metrics.count(name, meaning, nodepool=pool, capacity_type=capacity_type, zone=zone)
        name, meaning = "karpenter_nodeclaims_termination_duration_seconds", "From a claim's deletion to its end."
        ctx.metrics.observe(name, meaning, elapsed(meta.deletion_timestamp, now), ENDING_BUCKETS, nodepool=pool)
        if asked := true_since(claim, INSTANCE_TERMINATING):
            name = "karpenter_nodeclaims_instance_termination_duration_seconds"
            meaning = "How long the provider took to terminate an instance."
            ctx.metrics.observe(name, meaning, elapsed(asked, now), ENDING_BUCKETS, nodepool=pool)
