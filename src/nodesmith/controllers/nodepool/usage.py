"""Keeps each pool's `status.resources` and `status.nodes` up to date."""

from datetime import timedelta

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
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.kube.store import Store

DEBOUNCE = timedelta(seconds=2)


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
