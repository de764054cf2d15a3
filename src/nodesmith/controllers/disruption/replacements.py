"""Launches a move's replacements, and waits until its pods could use them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import encode
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.taints import tolerated, undeclared_taints
from nodesmith.api.karpenter import DRIFTED, INITIALIZED, NodeClaim
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.node_sizes import reported_limits
from nodesmith.cluster.overlays import price_under
from nodesmith.cluster.requests import pod_requests
from nodesmith.controllers.disruption.marks import annotate, insist
from nodesmith.controllers.disruption.registry import Rollback, RunningMove
from nodesmith.controllers.nodeclaim.launch import is_throttled
from nodesmith.controllers.nodepool.overlays import overlays_on
from nodesmith.controllers.provisioning.claims import create_claim, name_claims, pool_is_unchanged
from nodesmith.controllers.runtime.batch import wait_for
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import all_of
from nodesmith.kube.port import ApiError
from nodesmith.planning.disruption.surges import surge_record
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.rules.records import repacked_with

READY_WITHIN = timedelta(minutes=10)
DRIVERS_WITHIN = timedelta(minutes=1)
LOOK_FOR_DRIVERS_SECONDS = 2


def name_launches(ctx: Context, move: RunningMove, launches: Sequence[Launch]) -> dict[str, Launch]:
    named = name_claims(ctx, launches)
    move.replacements += named
    return named


async def launch_all(ctx: Context, move: RunningMove, launches: dict[str, Launch]) -> None:
    """Call it while holding the planner's turn."""
    marks = {keys.REPLACES: move.id} | ({} if move.plan.reason == DRIFTED else {keys.CONSOLIDATES: "true"})

    async def create(name: str, launch: Launch) -> None:
        own = marks | surge_record(launch.pool, move.sources)
        try:
            await create_claim(ctx, launch, name, move.plan.reason.lower(), own, round(move.plan.saving, 6))
        except ApiError as error:
            if ctx.store.get(kinds.NODE_CLAIM, name) is None:
                raise Rollback("LaunchFailed", f"its replacement could not be created: {error}") from error
        if claim := ctx.store.get(kinds.NODE_CLAIM, name):
            ctx.events.normal(kinds.NODE_CLAIM, claim, "DisruptionLaunching", f"Launching: {move.plan.reason}")

    if not all(pool_is_unchanged(ctx, launch) for launch in launches.values()):
        raise Rollback("Outdated", "a pool was edited meanwhile", backs_off=False)
    await all_of(map(create, launches, launches.values()))


async def await_all(ctx: Context, move: RunningMove, check: Callable[[], None]) -> None:
    """`check` raises Rollback if the move has lost its point meanwhile."""
    deadline, throttled = ctx.clock.now() + READY_WITHIN, False
    while True:
        check()
        claims, driver = _claims(ctx, move), ""
        if throttled:  # that wait has its own end, and a claim made anew would only join the back of the queue
            deadline = ctx.clock.now() + READY_WITHIN
        throttled = any(map(is_throttled, claims))
        late = next((claim for claim in claims if not _is_usable(ctx, move, claim)), None)
        if late is None:
            late, driver = next(_awaited_drivers(ctx, move, claims), (None, ""))
        if late is None:
            return
        if ctx.clock.now() >= deadline:
            why = f"nodeclaim {late.name} was not usable after {format_duration(READY_WITHIN)}"
            why += f": its CSINode does not list {driver}" if driver else ""
            raise Rollback("LaunchFailed", why, unusable=late if late.status.provider_id else None)
        ctx.events.normal(kinds.NODE_CLAIM, late, "DisruptionWaitingReadiness", "A move waits for this node")
        left = (deadline - ctx.clock.now()).total_seconds() + 0.01
        await wait_for(move.news, min(left, LOOK_FOR_DRIVERS_SECONDS) if driver else left)


async def note_repacked(ctx: Context, move: RunningMove) -> None:
    """After a rollback the note counts only on the nodes that got all their pods. It is a hint, and may be lost."""

    async def note(name: str, launch: Launch) -> None:
        if claim := ctx.store.get(kinds.NODE_CLAIM, name):
            pods = [state.pod for state in launch.pods] if move.cancelled else ctx.store.pods_on(claim.status.node_name)
            text = encode(repacked_with([pod_requests(pod.spec, pod.status) for pod in pods if pod.is_workload]))
            with suppress(ApiError):
                await insist(partial(annotate, ctx, claim, {keys.REPACKED: text}), 4)

    if move.plan.steered and move.evicting:
        await all_of(map(note, move.replacements, move.plan.launches))


def real_cost(ctx: Context, claim: NodeClaim) -> float | None:
    """Dollars an hour for what was launched, with its disks, its address and the pool's node fee."""
    node_class, labels = ctx.store.get(ctx.provider.class_kind, claim.class_ref.name), claim.metadata.labels
    key = OfferingKey.of(labels)
    types = (t for t in (ctx.provider.instance_types(node_class) if node_class else ()) if t.name == key.instance_type)
    offering = next((offering for t in types for offering in t.offerings if t.key(offering) == key), None)
    if offering is None:
        return None
    fee = pool_settings(ctx.store.get(kinds.NODE_POOL, claim.pool_name)).node_fee
    return price_under(overlays_on(ctx, claim, labels), offering.price) + sum(offering.extras) + fee


def _claims(ctx: Context, move: RunningMove) -> list[NodeClaim]:
    claims = []
    for name in move.awaited:
        claim = ctx.store.get(kinds.NODE_CLAIM, name)
        if claim is None or claim.deleting:
            raise Rollback("LaunchFailed", f"its replacement, nodeclaim {name}, was deleted before it was used")
        claims.append(claim)
    return claims


def _awaited_drivers(ctx: Context, move: RunningMove, claims: Sequence[NodeClaim]) -> Iterator[tuple[NodeClaim, str]]:
    """Until a CSI driver has registered on a node, the scheduler puts any number of its volumes there.

    A node that was bought for none of those volumes may never run the driver, so it gets only a short time.
    """
    limited = {driver for name in move.sources for driver in reported_limits(ctx.store.get(kinds.CSI_NODE, name))}
    attached = {attachment.spec.attacher for name in move.sources for attachment in ctx.store.attachments_on(name)}
    bought_for = {name: launch.pods for name, launch in zip(move.replacements, move.plan.launches, strict=False)}
    for claim in claims if limited else ():
        wanted = {a.driver for state in bought_for.get(claim.name, ()) for a in state.volumes.attachments}
        initialized = claim.status.condition(INITIALIZED) if claim.status.is_true(INITIALIZED) else None
        since = initialized and initialized.last_transition_time
        if not since or ctx.clock.now() < since + DRIVERS_WITHIN:
            wanted |= attached
        csi_node = ctx.store.get(kinds.CSI_NODE, ctx.store.nodes_of(claim)[0].name)
        listed = {driver.name for driver in csi_node.spec.drivers or ()} if csi_node else set()
        yield from ((claim, driver) for driver in sorted((wanted & limited) - listed))


def _is_usable(ctx: Context, move: RunningMove, claim: NodeClaim) -> bool:
    nodes = ctx.store.nodes_of(claim)
    if not nodes or not nodes[0].initialized:
        return False
    taints = undeclared_taints(nodes[0].spec.taints, claim.spec.all_taints)
    pods = (pod for source in move.sources for pod in ctx.store.pods_on(source) if pod.is_workload)
    return not taints or all(tolerated(taint, pod.spec.tolerations) for pod in pods for taint in taints)
