"""The first half of a termination: getting the pods and volumes off a deleted claim's node."""

from contextlib import suppress
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE, UNKNOWN
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import DISRUPTION_REASON, DRAINED, VOLUMES_DETACHED, NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, VOLUME_CLAIM
from nodesmith.api.pool_settings import pool_settings
from nodesmith.controllers.disruption.marks import EXCLUDED_BY_US, is_excluded
from nodesmith.controllers.nodeclaim.draining import Drainer
from nodesmith.controllers.nodeclaim.garbage import InstanceListing, SharedRead
from nodesmith.controllers.nodeclaim.status import ClaimStatusUpdate, earliest, set_condition, true_since
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import edit
from nodesmith.planning.rules.drain import DrainStep, awaited_attachments, last_call_of, with_last_call
from nodesmith.planning.rules.eviction import termination_deadline
from nodesmith.planning.rules.records import move_id_of
from nodesmith.providers.port import ProviderError

STALE_BINDS_END_AFTER = timedelta(seconds=5)
CHECK_INSTANCE_EVERY = timedelta(seconds=30)
REPEAT_EVENTS_EVERY = timedelta(minutes=10)
REFRESH_DETAILS_EVERY = timedelta(minutes=1)
REASONS_SHOWN = 3


class NodeEvacuator:
    """Taints and drains the nodes of deleted claims, and waits for their volumes to detach."""

    def __init__(self, ctx: Context, listings: SharedRead[InstanceListing]) -> None:
        self._ctx, self._listings = ctx, listings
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
            cause = claim.status.condition(DISRUPTION_REASON)
            reason = cause.reason if cause else "Forceful Termination"
            self._drainers[claim.name] = Drainer(ctx, reason, move_id_of(claim))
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
        if step.leaving:
            if step.is_last_call and last_call is None:
                await edit(ctx, NODE_CLAIM, claim, annotations=with_last_call(ctx.clock.now()))
            await drainer.carry_out(step)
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
            excluded = is_excluded(node)
            if not (tainted and excluded):
                taints = node.spec.taints if tainted else (*node.spec.taints, DISRUPTED_TAINT)
                labels = {} if excluded else {keys.EXCLUDE_FROM_LOAD_BALANCERS: EXCLUDED_BY_US}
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
