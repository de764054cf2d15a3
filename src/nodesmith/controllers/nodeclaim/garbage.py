"""Garbage collection: claims whose instance is gone, and instances and nodes whose claim is."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Generic, TypeVar

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import LAUNCHED, REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.controllers.nodeclaim.launch import LAUNCH_TIMEOUT
from nodesmith.controllers.nodeclaim.writes import remove_claim, remove_unusable, true_since
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import fetch, remove_finalizer
from nodesmith.kube.port import ApiError, NotFound
from nodesmith.providers.port import Instance, ProviderError

Answer = TypeVar("Answer")

SECONDS_BETWEEN_READS = 1.0
LISTED_WITHIN = timedelta(minutes=1)  # a cloud's listing may not show an instance at once
COLLECT_EVERY = timedelta(minutes=2)
POLL_ORPHAN_EVERY = timedelta(seconds=10)


class SharedRead(Generic[Answer]):
    """One costly read, shared by all who need a fresh answer at about the same time."""

    def __init__(self, read: Callable[[], Awaitable[Answer]]) -> None:
        self._read = read
        self._turn = asyncio.Lock()
        self._rested_at = 0.0
        self._last: tuple[float, asyncio.Future[Answer]] | None = None

    async def get(self, max_age_seconds: float = 0.0) -> Answer:
        """The outcome, answer or error, of a read that began no longer ago than this."""
        loop = asyncio.get_running_loop()
        oldest = loop.time() - max_age_seconds
        async with self._turn:
            if self._last is None or self._last[0] < oldest:
                await asyncio.sleep(max(0.0, self._rested_at - loop.time()))
                self._last = loop.time(), asyncio.ensure_future(self._read())
            try:
                return await self._last[1]
            finally:
                self._rested_at = max(self._rested_at, self._last[0] + SECONDS_BETWEEN_READS)


@dataclass(frozen=True)
class InstanceListing:
    """The provider's instances, with the time at which their listing began."""

    began: datetime
    instances: dict[str, Instance]  # by providerID

    def proves_gone(self, claim: NodeClaim) -> bool:
        launched = true_since(claim, LAUNCHED)
        settled = launched is not None and launched + LISTED_WITHIN <= self.began
        return settled and claim.status.provider_id not in self.instances


async def list_instances(ctx: Context) -> InstanceListing:
    began = ctx.clock.now()
    return InstanceListing(began, {instance.provider_id: instance for instance in await ctx.provider.instances()})


class GarbageCollector:
    """Deletes claims whose instance is gone, and terminates instances that have no claim."""

    def __init__(self, ctx: Context, listings: SharedRead[InstanceListing]) -> None:
        self._ctx, self._listings = ctx, listings
        self._claims = WorkQueue(ctx, "nodeclaim.garbagecollection", self._collect)
        self._orphans = WorkQueue(ctx, "instance.garbagecollection", self._terminate_orphan)
        self.queues = (self._claims, self._orphans)
        self._claims.add("all")

    async def _collect(self, _: str) -> timedelta:
        ctx = self._ctx
        try:
            listing = await self._listings.get()
            # The store may not show a claim yet, so only a read that follows the listing can prove an orphan.
            if _orphans(listing, ctx.store.all(NODE_CLAIM)):
                for instance in _orphans(listing, (await ctx.api.list(NODE_CLAIM)).items):
                    self._orphans.add(instance.provider_id)
        except (ApiError, ProviderError) as error:
            ctx.log.error("skipped garbage collection", error=str(error))
            return COLLECT_EVERY
        for claim in list(ctx.store.all(NODE_CLAIM)):
            if ctx.manages(claim) and not claim.deleting:
                await self._collect_claim(claim, listing)
        return COLLECT_EVERY

    async def _collect_claim(self, claim: NodeClaim, listing: InstanceListing) -> None:
        ctx = self._ctx
        if not listing.proves_gone(claim) or any(node.ready for node in ctx.store.nodes_of(claim)):
            return
        try:
            node = await fetch(ctx, NODE, claim.status.node_name) if claim.status.node_name else None
            if node is None or not node.ready:
                remove = remove_claim if claim.status.is_true(REGISTERED) else remove_unusable
                await remove(ctx, claim, "garbage_collected", f"the instance of nodeclaim {claim.name} is gone")
        except ApiError as error:
            ctx.log.error("failed collecting nodeclaim", NodeClaim={"name": claim.name}, error=str(error))

    async def _terminate_orphan(self, provider_id: str) -> timedelta | None:
        ctx = self._ctx
        if any(claim.status.provider_id == provider_id for claim in ctx.store.all(NODE_CLAIM)):
            return None
        # Nodes first: once the instance is gone, nothing would lead a restarted controller to them.
        for node in [node for node in ctx.store.all(NODE) if node.spec.provider_id == provider_id]:
            if not node.deleting:
                with suppress(NotFound):
                    await ctx.api.delete(NODE, node.key, uid=node.metadata.uid)
        if not await ctx.provider.terminate(provider_id):
            return POLL_ORPHAN_EVERY
        ctx.log.info("garbage collected cloudprovider instance", **{"provider-id": provider_id})
        return None


def _orphans(listing: InstanceListing, claims: Collection[NodeClaim]) -> list[Instance]:
    claimed = {claim.status.provider_id for claim in claims}
    launching = {claim.metadata.uid for claim in claims if not claim.status.provider_id}

    def is_orphan(instance: Instance) -> bool:
        # An instance that names no claim may belong to any launch that is still open.
        grace = LAUNCH_TIMEOUT + LISTED_WITHIN if launching and not instance.claim_uid else LISTED_WITHIN
        unclaimed = instance.provider_id not in claimed and instance.claim_uid not in launching
        return unclaimed and instance.launched_at + grace <= listing.began

    return list(filter(is_orphan, listing.instances.values()))


class OrphanNodeController:
    """Takes our finalizer off nodes whose claim is gone."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._class_label = keys.class_label(ctx.provider.class_kind.group, ctx.provider.class_kind.name)
        self.queue = WorkQueue(ctx, "node.strays", self._reconcile)
        self._fresh_claims = SharedRead(self._read_claims)
        ctx.store.subscribe(NODE, self._on_node)
        ctx.store.subscribe(NODE_CLAIM, self._on_claim)

    def _on_node(self, _: Node | None, node: Node | None) -> None:
        if node and self._is_orphan(node):
            self.queue.add(node.name)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old and (new is None or new.status.provider_id != old.status.provider_id):
            for node in self._ctx.store.nodes_of(old):
                self.queue.add(node.name)

    def _is_orphan(self, node: Node) -> bool:
        # Every controller of Karpenter's kind uses the same finalizer, so it is the label that says whose node it is.
        ours = keys.TERMINATION in node.metadata.finalizers and self._class_label in node.metadata.labels
        return ours and self._ctx.store.claim_of(node) is None

    async def _reconcile(self, name: str) -> None:
        node = self._ctx.store.get(NODE, name)
        if node and self._is_orphan(node) and node.spec.provider_id not in await self._fresh_claims.get():
            await remove_finalizer(self._ctx, NODE, node)
            self._ctx.log.info("released a node whose nodeclaim is gone", Node={"name": name})

    async def _read_claims(self) -> set[str]:
        return {claim.status.provider_id for claim in (await self._ctx.api.list(NODE_CLAIM)).items} - {""}
