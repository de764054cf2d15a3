"""Ends a deleted claim: drains its node, terminates its instance, and then removes its node, pods and finalizer."""

import asyncio
from contextlib import suppress
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE, UNKNOWN
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import (
    DRAINED,
    INSTANCE_TERMINATING,
    REGISTERED,
    VOLUMES_DETACHED,
    NodeClaim,
)
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, POD, VOLUME_CLAIM
from nodesmith.api.pool_settings import FORCE, PoolSettings, pool_settings
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.controllers.disruption.marks import EXCLUDED_BY_US, is_excluded
from nodesmith.controllers.disruption.replicas import ReplicaTracker
from nodesmith.controllers.metrics.registry import SECONDS_BUCKETS, elapsed
from nodesmith.controllers.nodeclaim.draining import Drainer, delete_pod, drainer_of, record_eviction
from nodesmith.controllers.nodeclaim.garbage import InstanceListing, SharedRead
from nodesmith.controllers.nodeclaim.writes import ClaimStatusUpdate, earliest, log_fields, set_condition, true_since
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import all_of, edit, fetch, remove_finalizer
from nodesmith.kube.port import NotFound
from nodesmith.planning.nodes.drift import has_time_for_successors
from nodesmith.planning.provisioning.static_pools import awaits_its_own_node
from nodesmith.planning.rules.departures import Departure, DrainTerms
from nodesmith.planning.rules.drain import (
    DrainStep,
    awaited_attachments,
    last_call_of,
    tolerates_disruption,
    with_last_call,
)
from nodesmith.planning.rules.eviction import termination_deadline
from nodesmith.providers.port import ProviderError

STALE_BINDS_END_AFTER = timedelta(seconds=5)
CHECK_INSTANCE_EVERY = timedelta(seconds=30)
REPEAT_EVENTS_EVERY = timedelta(minutes=10)
REFRESH_DETAILS_EVERY = timedelta(minutes=1)
REASONS_SHOWN = 3
WATCH_FOR_LATE_PODS = timedelta(seconds=30)
LATE_POD_DELAY = timedelta(seconds=1)
SOONEST_POLL = timedelta(seconds=1)
LONGEST_POLL = timedelta(seconds=5)
_HOURS = (0.25, 0.5, 0.75, 1, 2, 4, 6, 8, 10, 12, 16, 20, 24, 48, 72, 120, 240, 360, 480, 600, 720)
LIFETIME_BUCKETS = tuple(3600 * hours for hours in _HOURS)
ENDING_BUCKETS = sorted({*SECONDS_BUCKETS, *(2**power for power in range(12))})


class NodeEvacuator:
    """Taints and drains the nodes of deleted claims, and waits for their volumes to detach."""

    def __init__(self, ctx: Context, listings: SharedRead[InstanceListing], replicas: ReplicaTracker) -> None:
        self._ctx, self._listings, self._replicas = ctx, listings, replicas
        self._drainers: dict[str, Drainer] = {}
        self._reported: dict[str, tuple[object, datetime]] = {}

    def forget(self, claim: NodeClaim) -> None:
        self._drainers.pop(claim.name, None)
        self._reported.pop(claim.name, None)

    def freed_by(self, pdb: PodDisruptionBudget, allowed: int | None) -> list[str]:
        """The claims that should try again now that the PDB allows this many evictions, or any number."""
        names = []
        for name, drainer in self._drainers.items():
            if allowed != 0 and (freed := drainer.reconsider(pdb, allowed)):
                names.append(name)
                allowed = allowed and allowed - freed
        return names

    async def proceed(self, claim: NodeClaim, nodes: list[Node]) -> datetime | ClaimStatusUpdate:
        """Returns when to look again or, once the instance may go, the status that is yet to be saved."""
        ctx = self._ctx
        claim = await self._stamp_deadline(claim, nodes)
        await self._cordon(claim, nodes)
        if claim.name not in self._drainers:
            self._drainers[claim.name] = drainer_of(ctx, claim)
        unready = not any(node.ready for node in nodes)
        if unready and await self._instance_is_gone(claim):
            return ClaimStatusUpdate(ctx, claim)
        if isinstance(outcome := await self._drain(claim, nodes, self._drainers[claim.name]), ClaimStatusUpdate):
            return outcome
        return min(outcome, ctx.clock.now() + (CHECK_INSTANCE_EVERY if unready else REPEAT_EVENTS_EVERY))

    async def _drain(self, claim: NodeClaim, nodes: list[Node], drainer: Drainer) -> datetime | ClaimStatusUpdate:
        ctx, deadline, last_call = self._ctx, termination_deadline(claim), last_call_of(claim)
        settings = pool_settings(ctx.store.get(NODE_POOL, claim.pool_name))
        step = drainer.plan(nodes, deadline, last_call, settings)
        departures = self._departures(claim, step, drainer, settings)
        if pods := [*step.leaving, *(departure.pod for departure in departures)]:
            with self._replicas.asking([*map(Departure, step.leaving), *departures]):
                if last_call is None and any(map(tolerates_disruption, pods)):
                    await edit(ctx, NODE_CLAIM, claim, annotations=with_last_call(ctx.clock.now()))
                await all_of([drainer.carry_out(step), *(drainer.send_off(d, self._replicas) for d in departures)])
            return ctx.clock.now()
        if not step.done:
            await self._report(claim, nodes, step)
            return step.look_again or ctx.clock.now() + REPEAT_EVENTS_EVERY
        if ctx.clock.now() < (settled := drainer.tainted_at + STALE_BINDS_END_AFTER):
            return settled
        self._reported.pop(claim.name, None)
        status = ClaimStatusUpdate(ctx, claim)
        status.conditions.set(DRAINED)
        if wait_until := self._await_volumes(claim, nodes, status):
            await status.save()
            return wait_until
        for node in nodes:  # the Pod watch may be behind, and a pod that it has not shown would die with the instance
            await ctx.api.pods_on(node.name)
        return status if drainer.plan(nodes, deadline, last_call, settings).done else ctx.clock.now()

    def _departures(
        self, claim: NodeClaim, step: DrainStep, drainer: Drainer, settings: PoolSettings
    ) -> list[Departure]:
        """Takes over the step's evictions, if the drain has time to keep workloads up."""
        if not (step.evict and has_time_for_successors(claim)):
            return []
        now, forced = self._ctx.clock.now(), step.timed_out and settings.on_drain_timeout == FORCE
        store, patient = self._ctx.store, 2 * (now - drainer.tainted_at) < settings.drain_timeout
        siblings = (other for pod in step.evict for other in self._replicas.siblings_of(pod))
        pool = store.get(NODE_POOL, claim.pool_name)
        stuck = pool and awaits_its_own_node(pool, store.all(NODE_CLAIM), siblings, now)
        obstacle = "its static pool is at its limit, and can launch no node until this one has gone" if stuck else ""
        departures = self._replicas.departures(DrainTerms(patient=patient, obstacle=obstacle))
        return departures.pace(step, now, may_wait=not forced)

    async def _stamp_deadline(self, claim: NodeClaim, nodes: list[Node]) -> NodeClaim:
        ctx, deadline = self._ctx, termination_deadline(claim)
        if deadline is None or keys.TERMINATION_TIMESTAMP in claim.metadata.annotations:
            return claim
        claim = await edit(ctx, NODE_CLAIM, claim, annotations={keys.TERMINATION_TIMESTAMP: format_time(deadline)})
        message = f"All pods will be deleted by {format_time(deadline)}"
        ctx.events.warning(NODE_CLAIM, claim, "TerminationGracePeriodExpiring", message)
        for node in nodes:
            ctx.events.warning(NODE, node, "TerminationGracePeriodExpiring", message)
        return claim

    async def _cordon(self, claim: NodeClaim, nodes: list[Node]) -> None:
        """Keeps new pods and traffic away, and deletes the nodes that our finalizer will hold."""
        ctx = self._ctx
        for node in nodes:
            tainted = among(DISRUPTED_TAINT, node.spec.taints)
            settled = is_excluded(node) or (
                has_time_for_successors(claim) and self._replicas.needs_load_balancers(node.name)
            )
            if not (tainted and settled):
                taints = node.spec.taints if tainted else (*node.spec.taints, DISRUPTED_TAINT)
                labels = {} if settled else {keys.EXCLUDE_FROM_LOAD_BALANCERS: EXCLUDED_BY_US}
                await edit(ctx, NODE, node, spec={"taints": taints}, labels=labels)
                ctx.log.info("tainted node", Node={"name": node.name}, NodeClaim={"name": claim.name})
            if not node.deleting and keys.TERMINATION in node.metadata.finalizers:
                await ctx.api.delete(NODE, node.key, uid=node.metadata.uid)

    async def _instance_is_gone(self, claim: NodeClaim) -> bool:
        with suppress(ProviderError):  # not knowing, we drain
            return (await self._listings.get(CHECK_INSTANCE_EVERY.total_seconds())).proves_gone(claim)
        return False

    async def _report(self, claim: NodeClaim, nodes: list[Node], step: DrainStep) -> None:
        reasons, now = step.reasons, self._ctx.clock.now()
        # A PDB's counts change with each of its pods, which is not worth a write on every node that it holds.
        summary = step.timed_out, [(reason.code, reason.object) for reason in reasons]
        last_summary, reported_at = self._reported.get(claim.name, (None, now))
        if summary == last_summary and now < reported_at + REFRESH_DETAILS_EVERY:
            return
        message = "; ".join(reason.message for reason in reasons[:REASONS_SHOWN])
        if len(reasons) > REASONS_SHOWN:
            message += f"; and {len(reasons) - REASONS_SHOWN} more"
        if step.timed_out and step.held:
            message += f". The drain has timed out ({step.timed_out}), and waits: a deleted claim cannot roll back"
        await set_condition(self._ctx, claim, DRAINED, UNKNOWN, "Draining", message)
        self._reported[claim.name] = summary, now
        if step.held:
            self._ctx.events.warning(NODE, nodes[0], "FailedDraining", f"Failed to drain node: {message}")

    def _await_volumes(self, claim: NodeClaim, nodes: list[Node], status: ClaimStatusUpdate) -> datetime | None:
        """Sets VolumesDetached, and returns until when to wait if volumes have yet to detach."""
        ctx, now = self._ctx, self._ctx.clock.now()
        attached = sorted(name for node in nodes for name in self._attached_volumes(node))
        if not attached:
            status.conditions.set(VOLUMES_DETACHED)
            return None
        message = f"volumes are still attached: {', '.join(attached)}"
        timeout = pool_settings(ctx.store.get(NODE_POOL, claim.pool_name)).drain_timeout
        deadline = termination_deadline(claim)
        wait_until = earliest(deadline, (true_since(claim, DRAINED) or now) + timeout)
        if wait_until and now < wait_until:
            status.conditions.set(VOLUMES_DETACHED, UNKNOWN, "AwaitingVolumeDetachment", message)
            ctx.events.normal(NODE, nodes[0], "AwaitingVolumeDetachment", message)
            return wait_until
        reason = "TerminationGracePeriodElapsed" if wait_until == deadline else "DrainTimeoutElapsed"
        status.conditions.set(VOLUMES_DETACHED, FALSE, reason, message)
        return None

    def _attached_volumes(self, node: Node) -> list[str]:
        store = self._ctx.store
        mounted = (key for pod in store.pods_on(node.name) if not pod.finished for key in pod.claim_keys)
        in_use = {found.spec.volume_name for key in mounted if (found := store.get(VOLUME_CLAIM, key))}
        awaited = awaited_attachments(store.attachments_on(node.name), in_use)
        return [attachment.spec.source.persistent_volume_name for attachment in awaited]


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
        pods = (pod for pod in self._ctx.store.pods_on(node_name) if pod.deleting or not pod.finished)
        return [pod for pod in pods if pod.metadata.deletion_grace_period_seconds != 0]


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
        nodes = ctx.store.nodes_of(claim)
        nodes = [n for n in nodes if n.registered or any(pod.is_workload for pod in ctx.store.pods_on(n.name))]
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
