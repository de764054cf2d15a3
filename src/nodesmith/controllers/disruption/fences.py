"""Taints that steer a wave's pods away from nodes, until they are bound."""

import asyncio
from collections.abc import Iterable
from datetime import timedelta
from functools import partial

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import FENCE_TAINT, Taint
from nodesmith.controllers.disruption.marks import with_retries
from nodesmith.controllers.disruption.registry import MoveRegistry
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import edit

REVIEW_EVERY = timedelta(minutes=1)


class FenceController:
    """Keeps each node's fence taint as the running moves want it."""

    def __init__(self, ctx: Context, registry: MoveRegistry) -> None:
        self._ctx, self._registry = ctx, registry
        self._queue = WorkQueue(ctx, "disruption.fence", self._reconcile)

    async def run(self) -> None:
        """Takes down every fence that no move wants, which at start is all of them."""
        self._ctx.store.subscribe(kinds.NODE, self._on_node)
        await self._queue.run()

    async def put_up(self, names: Iterable[str]) -> bool:
        """Puts up fences that a move already names. Returns whether any node had to be written."""
        missing = list(filter(self._is_wrong, names))
        await asyncio.gather(*(with_retries(partial(self._set, name)) for name in missing))
        return bool(missing)

    async def review(self, names: Iterable[str]) -> None:
        """Takes down those of the fences that are no longer wanted."""
        unwanted = [name for name in names if self._standing(name) and self._is_wrong(name)]
        for name in unwanted:
            self._queue.add(name)  # in case the writes below fail
        await asyncio.gather(*(with_retries(partial(self._set, name)) for name in unwanted), return_exceptions=True)

    async def take_all_down(self) -> None:
        """Removes every fence at a clean stop, since Karpenter would read a leftover one as a ban."""
        for move in self._registry.running.values():
            move.fences = frozenset()
        await self.review([node.name for node in self._ctx.store.all(kinds.NODE)])

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new is not None and _fences_on(new):
            self._queue.add(new.name)

    async def _reconcile(self, name: str) -> timedelta | None:
        if self._standing(name) and self._is_wrong(name):
            await self._set(name)
        return REVIEW_EVERY if self._standing(name) else None

    def _standing(self, name: str) -> list[Taint]:
        node = self._ctx.store.get(kinds.NODE, name)
        return _fences_on(node) if node else []

    def _is_wrong(self, name: str) -> bool:
        return self._standing(name) != self._wanted(name)

    def _wanted(self, name: str) -> list[Taint]:
        store, moves = self._ctx.store, self._registry.running.values()
        claim = (node := store.get(kinds.NODE, name)) and store.claim_of(node)
        if claim and not self._ctx.manages(claim):
            return []  # Karpenter reads a fence on its node as a ban, and would buy another
        fenced_by = [move for move in moves if name in move.fences]
        # Another move's fence around a replacement falls once its own move begins to fill it.
        owner = next((move for move in moves if claim and move.evicting and claim.name in move.replacements), None)
        return [FENCE_TAINT] if (owner in fenced_by if owner else fenced_by) else []

    async def _set(self, name: str) -> None:
        if (node := self._ctx.store.get(kinds.NODE, name)) and self._is_wrong(name):
            others = [taint for taint in node.spec.taints if taint.key != keys.FENCE]
            await edit(self._ctx, kinds.NODE, node, spec={"taints": [*others, *self._wanted(name)]})


def _fences_on(node: Node) -> list[Taint]:
    return [taint for taint in node.spec.taints if taint.key == keys.FENCE]
