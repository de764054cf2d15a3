"""Releases nodes that carry our finalizer although their claim is gone."""

from nodesmith.api import keys
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.api.nodes import Node
from nodesmith.controllers.context import Context
from nodesmith.controllers.lifecycle.shared_read import SharedRead
from nodesmith.controllers.lifecycle.writes import release
from nodesmith.controllers.queue import WorkQueue


class Strays:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._class_label = keys.class_label(ctx.provider.class_kind.group, ctx.provider.class_kind.name)
        self._queue = WorkQueue(ctx, "node.strays", self._reconcile)
        self._fresh_claims = SharedRead(self._read_claims)
        ctx.store.subscribe(NODE, self._on_node)
        ctx.store.subscribe(NODE_CLAIM, self._on_claim)

    async def run(self) -> None:
        await self._queue.run()

    def _on_node(self, _: Node | None, node: Node | None) -> None:
        if node and self._is_stray(node):
            self._queue.add(node.name)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old and (new is None or new.status.provider_id != old.status.provider_id):
            for node in self._ctx.store.nodes_of(old):
                self._queue.add(node.name)

    def _is_stray(self, node: Node) -> bool:
        # Every controller of Karpenter's kind uses the same finalizer, so it is the label that says whose node it is.
        ours = keys.TERMINATION in node.metadata.finalizers and self._class_label in node.metadata.labels
        return ours and self._ctx.store.claim_of(node) is None

    async def _reconcile(self, name: str) -> None:
        node = self._ctx.store.get(NODE, name)
        if node and self._is_stray(node) and node.spec.provider_id not in await self._fresh_claims.get():
            await release(self._ctx, NODE, node)
            self._ctx.log.info("released a node whose nodeclaim is gone", Node={"name": name})

    async def _read_claims(self) -> set[str]:
        return {claim.status.provider_id for claim in (await self._ctx.api.list(NODE_CLAIM)).items} - {""}
