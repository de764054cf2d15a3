"""Recent failures that the next launches should steer around. Losing them costs one more attempt, no more."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.karpenter import REGISTERED, NodeClaim
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.kube.clock import Clock
from nodesmith.planning.controller_status import (
    INTERRUPTION,
    SHORT_LIFE,
    SHORTAGE,
    ControllerStatus,
    OfferingFailure,
    next_failure,
    recently_failed,
    recently_interrupted,
    spot_of,
    unavailable,
    whole_zone,
)
from nodesmith.planning.nodes.health import ZoneOutages

LONGEST_PAUSE = timedelta(hours=1)
FIRST_PAUSE_AFTER_BAD_NODES = timedelta(minutes=1)
LOSSES_TO_LEAVE_SPOT = 3
ONE_BATCH = timedelta(minutes=1)  # nodes that were launched this close together may be taken back in any order


class LaunchFailures:
    """The offerings that have lately failed, and the pools that back off from launching."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.listeners: list[Callable[[], None]] = []
        self.outages = ZoneOutages()
        self._offerings: dict[OfferingKey, OfferingFailure] = {}
        self._losses: list[datetime] = []
        """When short-lived spot nodes were taken back, each launched after the loss before it."""
        self._zones_of_losses: set[str] = set()
        self._pauses: dict[str, Reason] = {}
        self._next_pause: dict[str, timedelta] = {}
        self._last_bad_node: dict[str, datetime] = {}

    def refused(self, offerings: Iterable[OfferingKey], cause: str = SHORTAGE) -> None:
        for offering in offerings:
            self._offerings[offering] = next_failure(self._offerings.get(offering), offering, cause, self._clock.now())
            self._announce()

    def interrupted(self, claim: NodeClaim, others: Iterable[NodeClaim]) -> None:
        """Notes a spot node's interruption. If one new node after another is hit, all spot in their zones has failed.

        Otherwise pods would try each of hundreds of offerings in turn.
        """
        now, offering = self._clock.now(), OfferingKey.of(claim.metadata.labels)
        self.refused([offering], INTERRUPTION)
        if (launched := claim.metadata.creation_timestamp or now) < now - SHORT_LIFE:
            return
        left = {s.offering.zone: s.at for s in self.of_offerings() if s.offering == spot_of(s.offering.zone)}
        zones = {offering.zone, *self._zones_of_losses, *left}
        since = left.get(offering.zone) or min(self._losses, default=now)
        lapsed = offering.zone not in left and max(self._losses, default=now) < launched - SHORT_LIFE
        if lapsed or any(_has_lasted(other, zones, since, launched) for other in others):
            self._losses, self._zones_of_losses, left = [], set(), {}
        self._zones_of_losses.add(offering.zone)
        if not self._losses or launched >= self._losses[-1]:
            self._losses = [*self._losses, now.replace(microsecond=0)][-LOSSES_TO_LEAVE_SPOT:]  # as a creation time
        if len(self._losses) == LOSSES_TO_LEAVE_SPOT or offering.zone in left:
            self.refused(map(spot_of, sorted({*self._zones_of_losses, *left})), "interruptions of new nodes")

    def never_joined(self, claim: NodeClaim, others: Iterable[NodeClaim]) -> None:
        """Counts the claim's zone as failed, unless a node of its class launched there no earlier has joined."""
        zone, launched = claim.metadata.labels.get(keys.ZONE), claim.metadata.creation_timestamp or self._clock.now()
        joined = (c for c in others if c.class_ref == claim.class_ref and c.status.is_true(REGISTERED))
        since = (c for c in joined if (created := c.metadata.creation_timestamp) and created >= launched)
        if zone and not any(other.metadata.labels.get(keys.ZONE) == zone for other in since):
            self.refused([whole_zone(zone)], "a node that never joined")

    def joined_in(self, zone: str) -> None:
        if self._offerings.pop(whole_zone(zone), None):
            self._announce()

    def recall(self, status: ControllerStatus) -> None:
        """Takes in what an earlier controller has posted."""
        self._offerings = {failure.offering: failure for failure in status.setbacks} | self._offerings
        if status.losses and not self._losses:
            self._losses = list(status.losses)
            since = (failure for failure in status.setbacks if failure.at >= self._losses[0])
            self._zones_of_losses = {failure.offering.zone for failure in since if failure.cause == INTERRUPTION}

    def losses(self) -> tuple[datetime, ...]:
        return tuple(self._losses) if self.of_offerings() else ()

    def of_offerings(self) -> list[OfferingFailure]:
        now = self._clock.now()
        self._offerings = {key: failure for key, failure in self._offerings.items() if now < failure.forgotten_at}
        return list(self._offerings.values())

    def unavailable(self) -> frozenset[OfferingKey]:
        return unavailable(self._offerings.values(), self._clock.now())

    def recently_failed(self, types: Iterable[InstanceType]) -> dict[OfferingKey, Reason]:
        return recently_failed((*self.of_offerings(), *self.outages.failures()), self._clock.now(), types)

    def recently_interrupted(self, types: Iterable[InstanceType]) -> frozenset[OfferingKey]:
        return recently_interrupted((*self._offerings.values(), *self.outages.failures()), self._clock.now(), types)

    def pool_failed(self, pool: str, cause: str, first_pause: timedelta) -> None:
        """Pauses the pool's launches, twice as long each time. Failures during a pause count as the same one."""
        if pool in self.launch_backoffs():
            return
        pause = max(first_pause, self._next_pause.get(pool, first_pause))
        self._next_pause[pool] = min(2 * pause, LONGEST_PAUSE)
        message = f"nodepool {pool} waits before it launches again, because {cause}"
        self._pauses[pool] = Reason("LaunchBackoff", message, f"nodepool/{pool}", until=self._clock.now() + pause)
        self._announce()

    def node_failed(self, pool: str, created: datetime, cause: str) -> None:
        """Notes a node that never became usable. The pool backs off if it was itself bought after such a failure."""
        last = self._last_bad_node.get(pool)
        if last is not None and created < last:
            return
        self._last_bad_node[pool] = self._clock.now().replace(microsecond=0)  # as coarse as a creation time
        if last is not None:
            self.pool_failed(pool, cause, FIRST_PAUSE_AFTER_BAD_NODES)

    def pool_recovered(self, pool: str) -> None:
        """Ends the pool's back-off, because one of its nodes works or it was edited."""
        if self._pauses.pop(pool, None):
            self._announce()
        self._next_pause.pop(pool, None)
        self._last_bad_node.pop(pool, None)

    def launch_backoffs(self) -> dict[str, Reason]:
        now = self._clock.now()
        self._pauses = {pool: why for pool, why in self._pauses.items() if why.until and why.until > now}
        return dict(self._pauses)

    def _announce(self) -> None:
        for listener in self.listeners:
            listener()


def _has_lasted(claim: NodeClaim, zones: set[str], since: datetime, before: datetime) -> bool:
    """Whether it is a spot node in one of the zones that was launched in that span and still runs."""
    _, zone, capacity_type = OfferingKey.of(claim.metadata.labels)
    launched = claim.metadata.creation_timestamp or before
    in_span = since <= launched < before - ONE_BATCH
    return capacity_type == keys.SPOT and zone in zones and not claim.deleting and in_span
