"""Removes claims whose instance is gone, and instances whose claim is."""

from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta

from nodesmith.api.karpenter import REGISTERED, NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.controllers.context import Context
from nodesmith.controllers.lifecycle.census import LISTED_WITHIN, Census
from nodesmith.controllers.lifecycle.launch import LAUNCH_TIMEOUT
from nodesmith.controllers.lifecycle.removal import remove_claim, remove_unusable
from nodesmith.controllers.lifecycle.shared_read import SharedRead
from nodesmith.controllers.lifecycle.writes import fetch
from nodesmith.controllers.queue import WorkQueue
from nodesmith.kube.port import ApiError, NotFound
from nodesmith.providers.port import Instance, ProviderError

COLLECT_EVERY = timedelta(minutes=2)
POLL_ORPHAN_EVERY = timedelta(seconds=10)


class GarbageCollector:
    def __init__(self, ctx: Context, census: SharedRead[Census]) -> None:
        self._ctx, self._census = ctx, census
        self._rounds = WorkQueue(ctx, "nodeclaim.garbagecollection", self._collect)
        self._orphans = WorkQueue(ctx, "instance.garbagecollection", self._terminate_orphan)
        self.queues = (self._rounds, self._orphans)
        self._rounds.add("all")

    async def _collect(self, _: str) -> timedelta:
        ctx = self._ctx
        try:
            census = await self._census.get()
            # The store may not show a claim yet, so only a read that follows the listing can prove an orphan.
            if _orphans(census, ctx.store.all(NODE_CLAIM)):
                for instance in _orphans(census, (await ctx.api.list(NODE_CLAIM)).items):
                    self._orphans.add(instance.provider_id)
        except (ApiError, ProviderError) as error:
            ctx.log.error("skipped garbage collection", error=str(error))
            return COLLECT_EVERY
        for claim in list(ctx.store.all(NODE_CLAIM)):
            if ctx.manages(claim) and not claim.deleting:
                await self._collect_claim(claim, census)
        return COLLECT_EVERY

    async def _collect_claim(self, claim: NodeClaim, census: Census) -> None:
        ctx = self._ctx
        if not census.proves_gone(claim) or any(node.ready for node in ctx.store.nodes_of(claim)):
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


def _orphans(census: Census, claims: Collection[NodeClaim]) -> list[Instance]:
    claimed = {claim.status.provider_id for claim in claims}
    launching = {claim.metadata.uid for claim in claims if not claim.status.provider_id}

    def is_orphan(instance: Instance) -> bool:
        # An instance that names no claim may belong to any launch that is still open.
        patience = LAUNCH_TIMEOUT + LISTED_WITHIN if launching and not instance.claim_uid else LISTED_WITHIN
        unclaimed = instance.provider_id not in claimed and instance.claim_uid not in launching
        return unclaimed and instance.launched_at + patience <= census.began

    return list(filter(is_orphan, census.instances.values()))
