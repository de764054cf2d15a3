"""Keeps each NodePool's conditions, drift hash and usage current, and warns of settings that cannot be used.

Only metadata and status are patched: rewriting a spec could add or drop an empty list, and so change the hash.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE, TRUE, UNKNOWN, Conditions
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import (
    CPU,
    EPHEMERAL_STORAGE,
    MEMORY,
    NODES,
    PODS,
    Resources,
    add_resources,
    format_resources,
    parse_resources,
    readable_resources,
)
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import (
    DRIFTED,
    NODE_CLASS_READY,
    NODE_REGISTRATION_HEALTHY,
    READY,
    VALIDATION_SUCCEEDED,
    NodeClaim,
    NodeClass,
    NodePool,
)
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL
from nodesmith.api.meta import Object
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.unsupported import refusal
from nodesmith.api.validation import pool_problems
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import edit
from nodesmith.kube.port import NotFound, if_unchanged
from nodesmith.kube.store import Store
from nodesmith.planning.nodes.drift import disputed_hash_warning, takeover_annotation
from nodesmith.planning.rules.budgets import budget_warnings

WARN_AGAIN_AFTER = timedelta(minutes=30)  # the server keeps an event for an hour
LONGEST_MESSAGE = 8000
DEBOUNCE = timedelta(seconds=2)


class NodePoolController:
    """The controller of NodePools' conditions and hashes."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._queue = WorkQueue(ctx, "nodepool", self._reconcile, workers=4)

    async def run(self) -> None:
        self._ctx.store.subscribe(NODE_POOL, self._pool_changed)
        self._ctx.store.subscribe(self._ctx.provider.class_kind, self._class_changed)
        self._ctx.pool_health.listeners.append(self._queue.add)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run())
            tasks.create_task(PoolUsageController(self._ctx).run())

    def _pool_changed(self, old: NodePool | None, new: NodePool | None) -> None:
        before, after = (p and (p.metadata.annotations, p.status.conditions) for p in (old, new))
        if (pool := new or old) and (before != after or _edited(old, new)):
            self._look_again(pool, edited=_edited(old, new))

    def _class_changed(self, old: NodeClass | None, new: NodeClass | None) -> None:
        names = [node_class.name for node_class in (old, new) if node_class]
        for pool in self._ctx.store.all(NODE_POOL):
            if pool.class_ref.name in names:
                self._look_again(pool, edited=_edited(old, new))

    def _look_again(self, pool: NodePool, *, edited: bool) -> None:
        if edited:  # the edit may be the cure for whatever made its launches fail
            self._ctx.launch_failures.pool_recovered(pool.name)
            self._ctx.pool_health.forget(pool.name)
        self._queue.add(pool.name)

    async def _reconcile(self, name: str) -> timedelta | None:
        pool = self._ctx.store.get(NODE_POOL, name)
        if pool is None or not self._ctx.manages(pool):
            return None
        warnings = [("InvalidSetting", problem) for problem in pool_settings(pool).problems]
        warnings += [("InvalidBudget", problem) for problem in budget_warnings(pool)]
        for reason, message in warnings:
            self._ctx.events.warning(NODE_POOL, pool, reason, message)
        why = None if pool.unsupported else disputed_hash_warning(pool, self._ctx.store.claims_in(name))
        if why and self._ctx.events.warning(NODE_POOL, pool, why.code, f"{why.message}: {why.fix}"):
            self._ctx.log.warning("holding off drift", NodePool={"name": name}, why=why.message, fix=why.fix)
        await self._write_conditions(await self._write_hash(pool))
        return WARN_AGAIN_AFTER if warnings or why else None

    async def _write_hash(self, pool: NodePool) -> NodePool:
        if pool.unsupported:  # our hash would be of a part of the template, and Karpenter's of all of it
            return pool
        try:
            stamp = {keys.POOL_HASH: pool_hash(pool), keys.POOL_HASH_VERSION: HASH_VERSION}
        except ValueError:  # the conditions will say what is wrong
            return pool
        # In one patch, or after a kill our own hash would be taken for Karpenter's.
        annotations = stamp | takeover_annotation(pool, self._ctx.clock.now())
        if annotations.items() <= pool.metadata.annotations.items():
            return pool
        # The claims go first, so that a kill half-way leaves the pool's old version as a reminder.
        if pool.metadata.annotations.get(keys.POOL_HASH_VERSION) != HASH_VERSION:
            await self._migrate_claims(pool, stamp)
        return await edit(self._ctx, NODE_POOL, pool, annotations=annotations)

    async def _migrate_claims(self, pool: NodePool, stamp: dict[str, str]) -> None:
        """Moves claims to our hash version. Each counts as current unless it is known to be drifted."""
        for claim in self._ctx.store.claims_in(pool.name):
            if self._ctx.manages(claim) and claim.metadata.annotations.get(keys.POOL_HASH_VERSION) != HASH_VERSION:
                annotations = {keys.POOL_HASH_VERSION: HASH_VERSION} if claim.status.condition(DRIFTED) else stamp
                with suppress(NotFound):
                    await self._ctx.api.patch(NODE_CLAIM, claim.name, {"metadata": {"annotations": annotations}})

    async def _write_conditions(self, pool: NodePool) -> None:
        ctx = self._ctx
        node_class = ctx.store.get(ctx.provider.class_kind, pool.class_ref.name)
        conditions = Conditions(pool, pool.status.conditions, (VALIDATION_SUCCEEDED, NODE_CLASS_READY), ctx.clock.now())
        conditions.set(VALIDATION_SUCCEEDED, *_validity(pool))
        conditions.set(NODE_CLASS_READY, *_readiness(pool, node_class))
        generation = node_class.metadata.generation if node_class else pool.status.node_class_observed_generation
        health, judged = pool.status.condition(NODE_REGISTRATION_HEALTHY), pool.status.node_class_observed_generation
        if verdict := ctx.pool_health.verdict(pool.name):
            conditions.set(NODE_REGISTRATION_HEALTHY, *verdict)
        elif health is None or (health.observed_generation, judged) != (pool.metadata.generation, generation):
            untried = "no launch has ended since the pool or its class was last edited"
            conditions.set(NODE_REGISTRATION_HEALTHY, UNKNOWN, "AwaitingReconciliation", untried)
        if not conditions.changed and generation == pool.status.node_class_observed_generation:
            return
        status = {"conditions": conditions.to_json(), "nodeClassObservedGeneration": generation}
        await ctx.api.patch(NODE_POOL, pool.name, if_unchanged(pool, status=status), status=True)
        for condition in conditions.transitions:
            message = f"{condition.type} is now {condition.status}"
            if condition.status == FALSE:
                ctx.events.warning(NODE_POOL, pool, condition.type, f"{message}: {condition.message}")
            elif condition.status == TRUE or pool.status.condition(condition.type):  # to begin as Unknown is no news
                ctx.events.normal(NODE_POOL, pool, condition.type, message)


def _edited(old: Object | None, new: Object | None) -> bool:
    before, after = (obj and (obj.metadata.uid, obj.metadata.generation) for obj in (old, new))
    return before != after


def _validity(pool: NodePool) -> tuple[str, str, str]:
    """The status, reason and message of the pool's ValidationSucceeded condition."""
    if why := refusal(pool):
        return FALSE, why.code, why.message
    if problems := pool_problems(pool):
        return FALSE, "NodePoolValidationFailed", "; ".join(problems)[:LONGEST_MESSAGE]
    return TRUE, "", ""


def _readiness(pool: NodePool, node_class: NodeClass | None) -> tuple[str, str, str]:
    name = f"{pool.class_ref.kind} {pool.class_ref.name}"[:LONGEST_MESSAGE]
    if node_class is None:
        return FALSE, "NodeClassNotFound", f"{name} does not exist"
    if node_class.deleting:
        return FALSE, "NodeClassTerminating", f"{name} is being deleted"
    if why := refusal(node_class, pool.class_ref.kind):
        return FALSE, why.code, why.message
    ready = node_class.status.condition(READY)
    if ready is None or ready.status not in (TRUE, FALSE):
        return FALSE, "NodeClassReadinessUnknown", f"{name} has not said whether it is ready"
    if ready.status == FALSE:
        return FALSE, ready.reason or "NodeClassNotReady", f"{name} is not ready: {ready.message}"[:LONGEST_MESSAGE]
    return TRUE, "", ""


def pool_usage(store: Store, pool_name: str) -> Resources:
    """The capacity and number of the pool's launched nodes, apart from those being deleted."""
    total = dict.fromkeys((CPU, MEMORY, PODS, EPHEMERAL_STORAGE, NODES), 0)
    for claim in store.claims_in(pool_name):
        node = next(iter(store.nodes_of(claim)), None)
        if claim.status.provider_id and not claim.deleting and not (node and node.deleting):
            add_resources(total, _capacity(claim, node) | {NODES: 1})
    return total


def _capacity(claim: NodeClaim, node: Node | None) -> Resources:
    reported = parse_resources(node.status.capacity) if node else {}
    if node and node.initialized:
        return reported
    # A booting node has not reported everything yet: a GPU reads 0 until its plugin runs.
    return readable_resources(claim.status.capacity) | {name: amount for name, amount in reported.items() if amount}


class PoolUsageController:
    """The controller that adds up each NodePool's nodes and resources."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._queue = WorkQueue(ctx, "nodepool.counter", self._reconcile, workers=2)

    async def run(self) -> None:
        self._ctx.store.subscribe(NODE_POOL, self._pool_changed)
        self._ctx.store.subscribe(NODE_CLAIM, self._claim_changed)
        self._ctx.store.subscribe(NODE, self._node_changed)
        await self._queue.run()

    def _pool_changed(self, old: NodePool | None, new: NodePool | None) -> None:
        if new:
            self._queue.add_after(new.name, DEBOUNCE)

    def _claim_changed(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        before, after = (c and (c.pool_name, c.deleting, c.status.provider_id, c.status.capacity) for c in (old, new))
        if before != after:
            self._recount(old)
            self._recount(new)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        before, after = (n and (n.deleting, n.initialized, n.spec.provider_id, n.status.capacity) for n in (old, new))
        if before != after and (node := new or old):
            self._recount(self._ctx.store.claim_of(node))

    def _recount(self, claim: NodeClaim | None) -> None:
        if claim and claim.pool_name:
            self._queue.add_after(claim.pool_name, DEBOUNCE)

    async def _reconcile(self, name: str) -> None:
        pool = self._ctx.store.get(NODE_POOL, name)
        if pool is None or not self._ctx.manages(pool):
            return
        usage = pool_usage(self._ctx.store, name)
        if (readable_resources(pool.status.resources), pool.status.nodes) != (usage, usage[NODES]):
            resources = dict.fromkeys(pool.status.resources) | format_resources(usage)  # null removes a key
            patch = {"status": {"resources": resources, "nodes": usage[NODES]}}
            await self._ctx.api.patch(NODE_POOL, name, patch, status=True)
