"""Leads each claim through its life. All work on one claim and its node is done in turn, under the claim's name."""

import asyncio
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import partial

from nodesmith.api import keys
from nodesmith.api.annotations import IDLE
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import Resources, add_resources, parse_resources
from nodesmith.api.core.storage import VolumeAttachment
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import CONSOLIDATABLE, INITIALIZED, REGISTERED, NodeClaim, NodePool
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, PAUSE_CONFIG_MAP, PDB, POD, VOLUME_ATTACHMENT
from nodesmith.cluster.pod_needs import pod_requests
from nodesmith.controllers.disruption.replicas import ReplicaTracker
from nodesmith.controllers.nodeclaim.drift import DriftController
from nodesmith.controllers.nodeclaim.garbage import GarbageCollector, OrphanNodeController, SharedRead, list_instances
from nodesmith.controllers.nodeclaim.launch import ClaimLauncher, LateTaintTracker
from nodesmith.controllers.nodeclaim.startup import (
    NodeRegistrar,
    initialize,
    note_undeclared_taints,
    replace_if_unusable,
)
from nodesmith.controllers.nodeclaim.termination import ClaimTerminator, NodeEvacuator, OrphanPodCollector
from nodesmith.controllers.nodeclaim.writes import ClaimStatusUpdate, class_label, earliest, remove_claim, true_since
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import edit, fetch
from nodesmith.planning.costs import unused_share
from nodesmith.planning.nodes.drift import deleted_for_age_at, expires_at
from nodesmith.planning.rules.consolidatable import consolidatable_at, last_arrival, prices_evictions
from nodesmith.planning.rules.idle_time import idle_record

WORKERS = 500  # most of them wait for the provider
WRITE_AT_MOST_EVERY = timedelta(seconds=10)


class NodeClaimController:
    """The controller that launches, registers, initializes and terminates NodeClaims."""

    def __init__(self, ctx: Context, replicas: ReplicaTracker) -> None:
        self._ctx = ctx
        listings = SharedRead(partial(list_instances, ctx))
        orphan_pods = OrphanPodCollector(ctx)
        self._late_taints = LateTaintTracker(ctx)
        self._registrar = NodeRegistrar(ctx)
        self._activity = PodActivity(ctx)
        self._evacuation = NodeEvacuator(ctx, listings, replicas)
        self._terminator = ClaimTerminator(ctx, self._evacuation, orphan_pods)
        self._queue = WorkQueue(ctx, "nodeclaim.lifecycle", self._reconcile, WORKERS)
        self._launcher = ClaimLauncher(ctx, self._late_taints, self._queue.add)
        self._drift = DriftController(ctx, self._queue)
        collectors = (orphan_pods.queue, OrphanNodeController(ctx).queue, *GarbageCollector(ctx, listings).queues)
        self._loops = (self._queue, self._drift, *collectors, self._launcher.queue)
        ctx.store.subscribe(NODE_CLAIM, self._on_claim)
        ctx.store.subscribe(NODE, self._on_node)
        ctx.store.subscribe(NODE, ctx.launch_failures.outages.note)
        ctx.store.subscribe(POD, self._on_pod)
        ctx.store.subscribe(NODE_POOL, self._on_pool)
        ctx.store.subscribe(PAUSE_CONFIG_MAP, lambda old, new: self._enqueue(ctx.store.all(NODE_CLAIM)))
        ctx.store.subscribe(PDB, self._on_pdb)
        ctx.store.subscribe(VOLUME_ATTACHMENT, self._on_attachment)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for loop in self._loops:
                tasks.create_task(loop.run())

    async def _reconcile(self, name: str) -> timedelta | None:
        claim = self._ctx.store.get(NODE_CLAIM, name)
        if claim is None or not self._ctx.manages(claim):
            return None
        if not claim.deleting:
            look_again = await self._reconcile_live(claim)
        elif keys.TERMINATION in claim.metadata.finalizers:
            look_again = await self._terminator.terminate(claim)
        else:
            return None
        return look_again - self._ctx.clock.now() if look_again else None

    async def _reconcile_live(self, claim: NodeClaim) -> datetime | None:
        ctx, meta = self._ctx, claim.metadata
        if keys.TERMINATION not in meta.finalizers or not class_label(claim).items() <= meta.labels.items():
            finalizers = list(dict.fromkeys((*meta.finalizers, keys.TERMINATION)))
            claim = await edit(ctx, NODE_CLAIM, claim, finalizers=finalizers, labels=class_label(claim))
        pool, now = ctx.store.get(NODE_POOL, claim.pool_name), ctx.clock.now()
        expires = deleted_for_age_at(claim, pool, ctx.store.get(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only), now)
        if expires and expires <= now:
            await remove_claim(ctx, claim, "expired", f"it is older than its expireAfter, {claim.spec.expire_after}")
            return None
        if (aged := expires_at(claim)) and aged > now:
            expires = aged
        if not claim.status.provider_id:
            return earliest(expires, await self._launcher.launch(claim))
        return earliest(expires, await self._launched(await self._drift.update(claim)))

    async def _launched(self, claim: NodeClaim) -> datetime | None:
        ctx, nodes = self._ctx, self._ctx.store.nodes_of(claim)
        if deleted := [node for node in nodes if node.deleting and (len(nodes) == 1 or node.registered)]:
            await remove_claim(ctx, claim, "node_deleted", f"node {deleted[0].name} was deleted")
            return None
        if not claim.status.is_true(REGISTERED):
            if len(nodes) == 1:
                return await self._advance(claim, nodes[0])
            return await self._registrar.await_node(claim, nodes)
        name = claim.status.node_name
        node = next((node for node in nodes if node.name == name), None) or await fetch(ctx, NODE, name)
        if node is None or node.spec.provider_id != claim.status.provider_id:
            await remove_claim(ctx, claim, "node_deleted", f"node {name} is gone")
            return None
        return await self._advance(claim, node)

    async def _advance(self, claim: NodeClaim, node: Node) -> datetime | None:
        """Takes the node as far as it can go now, with one write to the claim's status."""
        ctx, status = self._ctx, ClaimStatusUpdate(self._ctx, claim)
        if not (claim.status.is_true(REGISTERED) and node.registered):
            node = await self._registrar.register(claim, node, status)
        if not class_label(claim).items() <= node.metadata.labels.items():
            node = await edit(ctx, NODE, node, labels=class_label(claim))
        node = await initialize(ctx, claim, node, status)
        note_undeclared_taints(ctx, claim, node, status)
        next_change = self._activity.update(claim, node, status)
        saved = await status.save()
        if saved.status.last_pod_event_time != claim.status.last_pod_event_time:
            saved = await _note_idle_room(ctx, saved, node)
        if _has_proved_usable(saved):
            self._late_taints.note(saved, node)
            if not _has_proved_usable(claim):
                ctx.launch_failures.pool_recovered(claim.pool_name)
        return earliest(next_change, await replace_if_unusable(ctx, saved, node))

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old and (new is None or new.metadata.uid != old.metadata.uid):
            for part in (self._launcher, self._activity, self._terminator):
                part.forget(old)
        if new and (new.deleting or new.status.provider_id):
            self._launcher.forget(new)
        if claim := new or old:
            self._queue.add(claim.name)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        for node in filter(None, (old, new)):
            if claim := self._ctx.store.claim_of(node):
                self._queue.add(claim.name)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and new and old.metadata.uid != new.metadata.uid:  # a list can show a namesake in a pod's place
            self._on_pod(old, None)
            old = None
        pod = new or old
        claim = self._claim_on(pod.spec.node_name) if pod else None
        if claim and (claim.deleting or self._activity.note(claim, old, new)):
            self._queue.add(claim.name)

    def _on_pool(self, old: NodePool | None, new: NodePool | None) -> None:
        if (pool := new or old) and not (old and new and _claim_inputs(old) == _claim_inputs(new)):
            self._enqueue(self._ctx.store.claims_in(pool.name))

    def _enqueue(self, claims: Iterable[NodeClaim]) -> None:
        for claim in claims:
            self._queue.add(claim.name)

    def _on_pdb(self, old: PodDisruptionBudget | None, new: PodDisruptionBudget | None) -> None:
        allowed = new.status.disruptions_allowed if old and new and new.spec == old.spec else None
        if old and allowed != 0:
            for name in self._evacuation.freed_by(old, allowed):
                self._queue.add(name)

    def _on_attachment(self, old: VolumeAttachment | None, new: VolumeAttachment | None) -> None:
        if old and new is None and (claim := self._claim_on(old.spec.node_name)) and claim.deleting:
            self._queue.add(claim.name)

    def _claim_on(self, node_name: str) -> NodeClaim | None:
        node = self._ctx.store.get(NODE, node_name)
        return self._ctx.store.claim_of(node) if node else None


def _claim_inputs(pool: NodePool) -> object:
    unread = keys.CONTROLLER_STATUS, keys.ROLL, keys.RECENT_MOVES, keys.FAILED_SUCCESSORS
    return pool.spec, pool.metadata.annotations | dict.fromkeys(unread)


async def _note_idle_room(ctx: Context, claim: NodeClaim, node: Node) -> NodeClaim:
    """Records how much of the node is unused after a pod event, if its pool weighs that against evictions."""
    pool, changed_at = ctx.store.get(NODE_POOL, claim.pool_name), claim.status.last_pod_event_time
    if not (changed_at and pool and prices_evictions(pool)):
        return claim
    requests: Resources = {}
    for pod in filter(_occupies, ctx.store.pods_on(node.name)):
        add_resources(requests, pod_requests(pod.spec, pod.status))
    record = idle_record(claim, unused_share(requests, parse_resources(node.status.allocatable)), changed_at)
    return claim if record == IDLE.read(claim) else await edit(ctx, NODE_CLAIM, claim, annotations=IDLE.entry(record))


def _has_proved_usable(claim: NodeClaim) -> bool:
    return claim.status.is_true(INITIALIZED) and claim.status.last_pod_event_time is not None


class PodActivity:
    """Tracks the time of the last pod event on each claim's node."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._latest: dict[str, datetime | None] = {}
        """By claim UID. It may be ahead of the claim's status."""

    def forget(self, claim: NodeClaim) -> None:
        self._latest.pop(claim.metadata.uid, None)

    def note(self, claim: NodeClaim, old: Pod | None, new: Pod | None) -> bool:
        """Records a change to a pod on the claim's node, and says whether the time of the last event moved."""
        if _occupies(old) == _occupies(new) or claim.metadata.uid not in self._latest:
            return False
        known, now = self._latest[claim.metadata.uid], self._ctx.clock.now().replace(microsecond=0)
        self._latest[claim.metadata.uid] = now
        return known != now

    def update(self, claim: NodeClaim, node: Node, status: ClaimStatusUpdate) -> datetime | None:
        """Sets `lastPodEventTime` and `Consolidatable`. Returns when either is next due to change."""
        now, written = self._ctx.clock.now(), claim.status.last_pod_event_time
        if claim.metadata.uid not in self._latest:  # pods may have come while nobody was looking
            self._latest[claim.metadata.uid] = last_arrival(self._ctx.store.pods_on(node.name))
        latest = max(filter(None, (written, self._latest[claim.metadata.uid])), default=None)
        pool, since = self._ctx.store.get(NODE_POOL, claim.pool_name), latest or true_since(claim, INITIALIZED) or now
        due = consolidatable_at(pool, since) if node.initialized else None
        if due and due <= now:
            status.conditions.set(CONSOLIDATABLE)
            due = None
        else:
            status.conditions.remove(CONSOLIDATABLE)
        if latest is None or latest == written:
            return due
        if written and now < written + WRITE_AT_MOST_EVERY and not status.conditions.changed:
            return earliest(due, written + WRITE_AT_MOST_EVERY)
        status.fields["lastPodEventTime"] = format_time(latest)
        return due


def _occupies(pod: Pod | None) -> bool:
    return pod is not None and bool(pod.spec.node_name) and pod.is_workload and not pod.deleting
