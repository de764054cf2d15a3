"""Launches an instance for a claim, with retries, a deadline and a queue for when the cloud throttles."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE, UNKNOWN
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import format_resources
from nodesmith.api.core.taints import undeclared_taints
from nodesmith.api.karpenter import LAUNCHED, READY, REGISTERED, NodeClaim, NodeClass
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
from nodesmith.api.reasons import Reason
from nodesmith.api.unsupported import refusal
from nodesmith.cluster.catalogue import OfferingKey, offerings_for
from nodesmith.cluster.shapes import startup_deadline
from nodesmith.controllers.nodeclaim.writes import (
    ClaimStatusUpdate,
    created_at,
    log_fields,
    remove_claim,
    set_condition,
    true_since,
)
from nodesmith.controllers.nodepool.overlays import with_overlaid_capacity, without_overlaid_requests
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import edit, fetch
from nodesmith.kube.clock import Clock
from nodesmith.providers.port import Instance, InsufficientCapacity, ProviderError, Throttled

LAUNCH_TIMEOUT = timedelta(minutes=5)
FIRST_RETRY = timedelta(seconds=1)
LONGEST_RETRY = timedelta(minutes=1)
FIRST_POOL_BACKOFF = timedelta(seconds=10)
LAUNCH_FAILED, THROTTLED = "LaunchFailed", "Throttled"
SHORTEST_GAP_SECONDS, LONGEST_GAP_SECONDS = 0.02, 1.0
SLOWER, FASTER = 1.2, 0.95  # they balance when about one try in five is throttled
QUEUE_IDLE_AFTER = timedelta(minutes=1)
TRIES_AT_THE_FRONT = 60  # each call has its own limit, and those behind may not need the throttled one


class LateTaintTracker:
    """Undeclared taints that a pool's young nodes got late. If the next node gets one too, buying more is no help."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._until: dict[str, dict[str, datetime]] = {}
        """By pool and taint key. It outlasts the node, which goes as soon as it is empty."""

    def note(self, claim: NodeClaim, node: Node) -> None:
        """Records the undeclared taints of a node that has had a workload."""
        for taint in undeclared_taints(node.spec.taints, claim.spec.all_taints):
            pool = self._ctx.store.get(NODE_POOL, claim.pool_name)
            if pool and (deadline := startup_deadline(claim, pool)):
                until = self._current(pool.name)
                until[taint.key] = max(deadline, until.get(taint.key, deadline))

    def annotations_for(self, claim: NodeClaim) -> dict[str, str]:
        """The annotation that names the taints which a claim that is being launched must expect."""
        expected = self._current(claim.pool_name)
        return {keys.EXPECTED_TAINTS: ",".join(sorted(expected))} if expected else {}

    def _current(self, pool: str) -> dict[str, datetime]:
        now = self._ctx.clock.now()
        self._until[pool] = {key: until for key, until in self._until.get(pool, {}).items() if now < until}
        return self._until[pool]


class ClaimLauncher:
    """Asks the provider for each claim's instance, and records the outcome on the claim."""

    def __init__(self, ctx: Context, late_taints: LateTaintTracker, wake: Callable[[str], None]) -> None:
        self._ctx, self._late_taints = ctx, late_taints
        self.queue = LaunchQueue(ctx.clock, wake)
        self._retries: dict[str, tuple[datetime, datetime]] = {}
        """By UID, when a failed launch is due again, and its deadline."""

    def forget(self, claim: NodeClaim) -> None:
        self._retries.pop(claim.metadata.uid, None)
        self.queue.leave(claim)

    async def launch(self, claim: NodeClaim) -> datetime | None:
        """Tries the launch if it is due. Returns when to try again after a failure."""
        ctx, now, created = self._ctx, self._ctx.clock.now(), created_at(claim)
        due, deadline = self._retries.get(claim.metadata.uid, (min(created, now), created + LAUNCH_TIMEOUT))
        # However old a claim is, it is tried once: the time may have passed with no controller running.
        launched = claim.status.condition(LAUNCHED)
        if now >= deadline and launched and launched.reason == LAUNCH_FAILED:
            await self._time_out(claim, launched.message)
            return None
        if now < due:
            return min(due, deadline)
        if not self.queue.admits(claim):
            await self._note_waiting(claim)
            return None
        if (node_class := await self._usable_class(claim)) is None:
            return None
        try:
            asked = without_overlaid_requests(ctx, claim)
            instance = await ctx.provider.launch(asked, node_class, self._to_avoid(asked, node_class))
        except Throttled as error:
            await self._wait_for_turn(claim, error)
        except InsufficientCapacity as shortage:
            self.queue.answered(claim)
            await self._give_up(claim, shortage)
        except ProviderError as error:
            self.queue.answered(claim, failed=True)
            if is_throttled(claim):  # it has been in the queue since it was due
                deadline += now - due
            return min(await self._note_failure(claim, error, deadline), deadline)
        else:
            self.queue.answered(claim)
            ctx.launch_failures.refused(instance.refused)
            await self._record(claim, with_overlaid_capacity(ctx, claim, instance))
        return None

    def _to_avoid(self, claim: NodeClaim, node_class: NodeClass) -> frozenset[OfferingKey]:
        """The offerings not to launch. A claim lists values key by key, so it may allow what its plan avoided."""
        launch_failures, types = self._ctx.launch_failures, self._ctx.provider.instance_types(node_class)
        unavailable = launch_failures.unavailable()
        if keys.CONSOLIDATES in claim.metadata.annotations:
            return unavailable.union(launch_failures.recently_failed(types))
        if risky := launch_failures.recently_interrupted(types) - unavailable:
            with suppress(ValueError):  # the launch will fail and say so
                allowed = (t.refusal_keys(o) for t, o in offerings_for(claim, types) if o.available)
                if any(map((unavailable | risky).isdisjoint, allowed)):
                    return unavailable | risky
        return unavailable

    async def _usable_class(self, claim: NodeClaim) -> NodeClass | None:
        """The claim's class. Without one that can launch, the claim is deleted."""
        ctx, kind, name = self._ctx, self._ctx.provider.class_kind, claim.class_ref.name
        node_class = ctx.store.get(kind, name)
        if refused := refusal(ctx.store.get(NODE_POOL, claim.pool_name)) or refusal(node_class, kind.name):
            ctx.events.warning(NODE_CLAIM, claim, refused.code, refused.message)
            await remove_claim(ctx, claim, "unsupported_field", refused.message)
            return None
        if _fault(node_class):
            node_class = await fetch(ctx, kind, name)
        if (fault := _fault(node_class)) is None:
            return node_class
        why = f"{kind.name} {name} {fault}"
        ctx.events.warning(NODE_CLAIM, claim, "NodeClassNotReady", why)
        await remove_claim(ctx, claim, "nodeclass_not_ready", why)
        return None

    async def _record(self, claim: NodeClaim, instance: Instance) -> None:
        """Writes the instance onto the claim. If that fails, the next launch or garbage collection finds it."""
        ctx = self._ctx
        if (current := self._current(claim)) is None:
            return
        # Labels first: whoever sees the providerID may rely on them.
        labels = {key: value for key, value in instance.labels.items() if key not in current.metadata.labels}
        annotations = {**instance.annotations, **self._late_taints.annotations_for(claim)}
        additions = {"labels": labels, "annotations": annotations}
        if metadata := {part: entries for part, entries in additions.items() if entries}:
            current = await edit(ctx, NODE_CLAIM, current, spec=None, **metadata)
        status = ClaimStatusUpdate(ctx, current)
        status.conditions.set(LAUNCHED)
        status.conditions.set(REGISTERED, UNKNOWN, "NodeNotFound", "the node has not joined the cluster yet")
        status.fields = {
            "providerID": instance.provider_id,
            "capacity": format_resources(instance.capacity),
            "allocatable": format_resources(instance.allocatable),
        } | ({"imageID": instance.image_id} if instance.image_id else {})
        current = await status.save()
        bought = {"instance-type": keys.INSTANCE_TYPE, "zone": keys.ZONE, "capacity-type": keys.CAPACITY_TYPE}
        details = {field: current.metadata.labels.get(label, "") for field, label in bought.items()}
        ctx.log.info("launched nodeclaim", **log_fields(current), **details, allocatable=current.status.allocatable)

    async def _wait_for_turn(self, claim: NodeClaim, error: Throttled) -> None:
        self._ctx.log.debug("a launch was throttled", **log_fields(claim), error=str(error))
        if (current := self._current(claim)) is None or current.deleting:
            return
        if self.queue.throttled(claim) >= LAUNCH_TIMEOUT:
            await self._time_out(claim, f"no launch got through in that time: {error}")
        else:
            await self._note_waiting(current)

    async def _note_waiting(self, claim: NodeClaim) -> None:
        message = "it waits for its turn, as the cloud limits the rate of launches"
        await set_condition(self._ctx, claim, LAUNCHED, UNKNOWN, THROTTLED, message)

    async def _note_failure(self, claim: NodeClaim, error: ProviderError, deadline: datetime) -> datetime:
        ctx, now = self._ctx, self._ctx.clock.now()
        ctx.log.error("failed launching nodeclaim", **log_fields(claim), error=str(error))
        retry_at = now + max(FIRST_RETRY, min(LAUNCH_TIMEOUT - (deadline - now), LONGEST_RETRY))
        if current := self._current(claim):
            self._retries[claim.metadata.uid] = retry_at, deadline
            await set_condition(ctx, current, LAUNCHED, UNKNOWN, LAUNCH_FAILED, str(error)[:1000])
        return retry_at

    async def _give_up(self, claim: NodeClaim, shortage: InsufficientCapacity) -> None:
        ctx = self._ctx
        ctx.launch_failures.refused(shortage.refused)
        if not shortage.refused:  # there is nothing to steer around, so the next claim would fail in the same way
            self._back_off_pool(claim, f"there was no capacity for nodeclaim {claim.name}: {shortage}")
        ctx.events.warning(NODE_CLAIM, claim, "InsufficientCapacityError", f"nothing could be launched: {shortage}")
        await remove_claim(ctx, claim, "insufficient_capacity", str(shortage))

    async def _time_out(self, claim: NodeClaim, last_error: str) -> None:
        why = f"nodeclaim {claim.name} was not launched within {format_duration(LAUNCH_TIMEOUT)}: {last_error}"
        self._back_off_pool(claim, why)
        self._ctx.events.warning(NODE_CLAIM, claim, "LaunchTimeout", why)
        self._ctx.pool_health.note(claim, Reason(LAUNCH_FAILED, why))
        await remove_claim(self._ctx, claim, "launch_timeout", why)

    def _back_off_pool(self, claim: NodeClaim, cause: str) -> None:
        if claim.pool_name:
            self._ctx.launch_failures.pool_failed(claim.pool_name, cause, FIRST_POOL_BACKOFF)

    def _current(self, claim: NodeClaim) -> NodeClaim | None:
        """The claim as it is now, since it may have changed, or gone, during the provider's call."""
        current = self._ctx.store.get(NODE_CLAIM, claim.key)
        return current if current and current.metadata.uid == claim.metadata.uid else None


def is_throttled(claim: NodeClaim) -> bool:
    """Whether the claim waits for its turn to launch."""
    launched = claim.status.condition(LAUNCHED)
    return launched is not None and launched.reason == THROTTLED


def started_at(claim: NodeClaim) -> datetime:
    """When the claim's later deadlines count from: its launch, which may have waited for a turn or a controller."""
    return true_since(claim, LAUNCHED) or created_at(claim)


def _fault(node_class: NodeClass | None) -> str | None:
    if node_class is None:
        return "does not exist"
    if node_class.deleting:
        return "is being deleted"
    ready = node_class.status.condition(READY)
    return f"is not ready: {ready.message or ready.reason}" if ready and ready.status == FALSE else None


class LaunchQueue:
    """The queue of throttled launches. Its pace follows the cloud's answers, since others share the limits."""

    def __init__(self, clock: Clock, wake: Callable[[str], None]) -> None:
        """Starts empty. `wake` is called with the name of a claim whose turn has come."""
        self._clock, self._wake = clock, wake
        self._has_turn: dict[str, bool] = {}  # by the claim's name, in the queue's order
        self._throttles = Counter[str]()
        self._joined = asyncio.Event()
        self._gap = SHORTEST_GAP_SECONDS
        self._moved_at = self._throttled_at = clock.now()

    async def run(self) -> None:
        while True:
            await self._joined.wait()
            await asyncio.sleep(self._gap)
            if name := next((name for name, has_turn in self._has_turn.items() if not has_turn), None):
                self._has_turn[name] = True
                self._wake(name)
            else:
                self._joined.clear()

    def admits(self, claim: NodeClaim) -> bool:
        """Whether the claim may try now. If not, it is in the queue."""
        if self._has_turn and claim.name not in self._has_turn:
            self._wait(claim)
        return self._has_turn.get(claim.name, True)

    def throttled(self, claim: NodeClaim) -> timedelta:
        """Requeues a claim, in its old place at first. Returns how long it has waited with no try let through."""
        now = self._clock.now()
        if now - self._throttled_at > QUEUE_IDLE_AFTER:  # nothing was tried, as in an outage of the API server
            self._moved_at = now
        self._gap, self._throttled_at = min(SLOWER * self._gap, LONGEST_GAP_SECONDS), now
        self._throttles[claim.name] += 1
        if self._throttles[claim.name] >= TRIES_AT_THE_FRONT:
            self.leave(claim)
        self._wait(claim)
        return now - max(self._moved_at, created_at(claim))

    def answered(self, claim: NodeClaim, *, failed: bool = False) -> None:
        """Records a try that was not throttled. After a failure the claim must join at the back."""
        self._gap = max(FASTER * self._gap, SHORTEST_GAP_SECONDS)
        if failed:
            self.leave(claim)
        else:
            self._moved_at = self._clock.now()

    def leave(self, claim: NodeClaim) -> None:
        self._has_turn.pop(claim.name, None)
        self._throttles.pop(claim.name, None)

    def _wait(self, claim: NodeClaim) -> None:
        self._has_turn[claim.name] = False
        self._joined.set()
