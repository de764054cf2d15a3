"""Launches a move's replacements, and waits until its pods could use them."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.quantity import add_resources
from nodesmith.api.core.taints import tolerated, undeclared_taints
from nodesmith.api.karpenter import INITIALIZED, NodeClaim
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.node_sizes import reported_limits
from nodesmith.cluster.overlays import price_under
from nodesmith.controllers.disruption.registry import Rollback, RunnerState
from nodesmith.controllers.nodeclaim.launch import is_throttled
from nodesmith.controllers.nodeclaim.writes import true_since
from nodesmith.controllers.nodepool.overlays import overlays_on
from nodesmith.controllers.provisioning.claims import create_claim, name_claims, pool_is_unchanged
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import all_of
from nodesmith.kube.port import ApiError
from nodesmith.planning.disruption.pool_limits import surge_record
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.moves.going_on import total_requests

READY_WITHIN = timedelta(minutes=10)
DRIVERS_WITHIN = timedelta(minutes=1)
LOOK_FOR_DRIVERS_SECONDS = 2  # no change to a CSINode wakes the runner
MOST_TOP_UPS = 5  # or pods that keep taking the new room would have a move buy without end


class ReplacementLauncher:
    """Creates one move's replacements, and knows when its pods could use them."""

    def __init__(self, ctx: Context, state: RunnerState) -> None:
        self._ctx, self._state = ctx, state
        self.top_ups = 0
        self.usable_at = ctx.clock.now()
        """When the latest replacements became usable."""
        self._late: NodeClaim | None = None
        self._name(state.plan.launches)
        self.restart_deadline()

    def _name(self, launches: Sequence[Launch]) -> None:
        self._launches = name_claims(self._ctx, launches)
        self._state.launched += self._launches

    async def launch(self) -> Rollback | None:
        """Creates the claims. The caller must hold the planner's turn."""
        ctx, plan, launches = self._ctx, self._state.plan, self._launches
        marks = {keys.REPLACES: plan.id} | ({keys.CONSOLIDATES: "true"} if plan.consolidates else {})
        failures: dict[str, Rollback] = {}

        async def create(name: str, launch: Launch) -> None:
            own = marks | surge_record(launch.pool, self._state.sources)
            try:
                await create_claim(ctx, launch, name, plan.reason.lower(), own, round(plan.saving, 6))
            except ApiError as error:
                if ctx.store.get(kinds.NODE_CLAIM, name) is None:
                    failures[name] = Rollback("LaunchFailed", f"its replacement could not be created: {error}")
            if claim := ctx.store.get(kinds.NODE_CLAIM, name):
                ctx.events.normal(kinds.NODE_CLAIM, claim, "DisruptionLaunching", f"Launching: {plan.reason}")

        if not all(pool_is_unchanged(ctx, launch) for launch in launches.values()):
            return Rollback("Outdated", "a pool was edited meanwhile", backs_off=False)
        await all_of(map(create, launches, launches.values()))
        return next(filter(None, map(failures.get, launches)), None)

    async def top_up(self, launches: Sequence[Launch]) -> Rollback | None:
        """Launches the further room that the move has turned out to need."""
        self.top_ups += 1
        if self.top_ups > MOST_TOP_UPS:
            return Rollback("NoRoom", "other pods kept taking the room that was bought for its own")
        self._name(launches)
        add_resources(self._state.extended, total_requests(state for launch in launches for state in launch.pods))
        return await self.launch()

    def restart_deadline(self, since: datetime | None = None) -> None:
        self._since = since or self._ctx.clock.now()
        self._deadline, self._throttled = self._since + READY_WITHIN, False

    def time_waited(self) -> timedelta:
        """For how much of the latest wait a replacement had yet to be initialized."""
        claims = filter(None, (self._ctx.store.get(kinds.NODE_CLAIM, name) for name in self._state.replacements))
        return max([self._since, *filter(None, (true_since(claim, INITIALIZED) for claim in claims))]) - self._since

    def poll(self) -> tuple[str, float] | Rollback | None:
        """Returns None once all are usable. Until then it gives the message for a timeout, and the seconds to wait."""
        ctx, state, claims, driver = self._ctx, self._state, [], ""
        for name in state.replacements:
            if (claim := ctx.store.get(kinds.NODE_CLAIM, name)) is None or claim.deleting:
                return Rollback("LaunchFailed", f"its replacement, nodeclaim {name}, was deleted before it was used")
            claims.append(claim)
        if self._throttled:  # that wait has its own end, and a claim made anew would only join the back of the queue
            self._deadline = ctx.clock.now() + READY_WITHIN
        self._throttled = any(map(is_throttled, claims))
        late = next((claim for claim in claims if not _is_usable(ctx, state, claim)), None)
        if late is None:
            late, driver = next(_awaited_drivers(ctx, state, claims), (None, ""))
        if late is None:
            self.usable_at = ctx.clock.now()
            return None
        self._late, left = late, (self._deadline - ctx.clock.now()).total_seconds()
        if left > 0:
            ctx.events.normal(kinds.NODE_CLAIM, late, "DisruptionWaitingReadiness", "A move waits for this node")
        why = f"nodeclaim {late.name} was not usable after {format_duration(READY_WITHIN)}"
        if driver:
            return f"{why}: its CSINode does not list {driver}", min(left + 0.01, LOOK_FOR_DRIVERS_SECONDS)
        return why, left + 0.01

    def enforce_deadline(self, why: str) -> Rollback | None:
        if self._ctx.clock.now() < self._deadline:
            return None
        late = self._late
        return Rollback("LaunchFailed", why, unusable=late if late and late.status.provider_id else None)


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


def _awaited_drivers(ctx: Context, state: RunnerState, claims: Sequence[NodeClaim]) -> Iterator[tuple[NodeClaim, str]]:
    """Yields the CSI drivers that have yet to register on the claims' nodes.

    Until one has, the scheduler puts any number of its volumes there.
    A node that was bought for none of those volumes may never run the driver, so it gets only a short time.
    """
    limited = {driver for name in state.sources for driver in reported_limits(ctx.store.get(kinds.CSI_NODE, name))}
    attached = {attachment.spec.attacher for name in state.sources for attachment in ctx.store.attachments_on(name)}
    bought_for = {name: launch.pods for name, launch in zip(state.launched, state.plan.launches, strict=False)}
    for claim in claims if limited else ():
        wanted = {a.driver for pod in bought_for.get(claim.name, ()) for a in pod.volumes.attachments}
        initialized = claim.status.condition(INITIALIZED) if claim.status.is_true(INITIALIZED) else None
        since = initialized and initialized.last_transition_time
        if not since or ctx.clock.now() < since + DRIVERS_WITHIN:
            wanted |= attached
        csi_node = ctx.store.get(kinds.CSI_NODE, ctx.store.nodes_of(claim)[0].name)
        listed = {driver.name for driver in csi_node.spec.drivers or ()} if csi_node else set()
        yield from ((claim, driver) for driver in sorted((wanted & limited) - listed))


def _is_usable(ctx: Context, state: RunnerState, claim: NodeClaim) -> bool:
    nodes = ctx.store.nodes_of(claim)
    if not nodes or not nodes[0].initialized:
        return False
    taints = undeclared_taints(nodes[0].spec.taints, claim.spec.all_taints)
    pods = (pod for source in state.sources for pod in ctx.store.pods_on(source) if pod.is_workload)
    return not taints or all(tolerated(taint, pod.spec.tolerations) for pod in pods for taint in taints)
