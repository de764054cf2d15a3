"""What the controller knows and the cluster does not, as it posts it on each of its pools.

`plan` and `explain` read it, so that their reasons are the controller's. So does the next controller.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Annotated, Literal

import msgspec

from nodesmith.api import keys
from nodesmith.api.annotations import Annotation
from nodesmith.api.core.duration import format_duration, format_time
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.meta import Moment, Record
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.planning.policy import Policy

INTERRUPTION, SHORTAGE = "an interruption", "a shortage"
EVERY_TYPE = EVERY_CAPACITY_TYPE = ""
UNAVAILABLE_FOR = timedelta(minutes=3)
FIRST_WAIT, LONGEST_WAIT = timedelta(minutes=15), timedelta(hours=12)
FORGOTTEN_AFTER = timedelta(hours=12)
ZONE_WAIT = timedelta(hours=1)  # long enough for claims to time out in other zones too
SHORT_LIFE = timedelta(minutes=30)
SCHEDULER_REFUSES = "SchedulerRefuses"
REFUSED_FOR = timedelta(minutes=6)  # kube-scheduler may miss a change, and then tries the pod again after 5.5 minutes
MOST_FAILURES, MOST_REFUSED_PODS = 300, 500  # about 35 and 70 kB, of the 256 that an object's annotations may have


class OfferingFailure(Record, frozen=True):
    """An offering's latest interruption or shortage. With `EVERY_TYPE`, it stands for a zone's spot, or all of it."""

    offering: OfferingKey
    cause: str
    at: Moment
    strikes: Annotated[int, msgspec.Meta(ge=1)]

    @property
    def unavailable_until(self) -> datetime:
        return self.at + UNAVAILABLE_FOR

    @property
    def avoided_until(self) -> datetime:
        if self.offering.capacity_type == EVERY_CAPACITY_TYPE:
            return self.at + ZONE_WAIT
        wait: timedelta = FIRST_WAIT * 2 ** min(self.strikes - 1, 16)
        return self.at + min(wait, LONGEST_WAIT)

    @property
    def forgotten_at(self) -> datetime:
        return self.avoided_until + FORGOTTEN_AFTER

    @property
    def reason(self) -> Reason:
        type_, zone, capacity_type = self.offering
        what = (capacity_type or "a node") if type_ == EVERY_TYPE else f"{type_} as {capacity_type}"
        message = f"{what} in {zone} would be cheaper, but consolidation waits after {self.cause} there"
        ordinal = {2: "second", 3: "third"}.get(self.strikes, f"{self.strikes}th")
        again = f", for the {ordinal} time" if self.strikes > 1 else ""
        return Reason("OfferingShunned", message + again, until=self.avoided_until)


class RefusedPod(Record, frozen=True):
    """A pending pod that the scheduler keeps refusing where it seems to fit, and that is no demand for a while."""

    uid: str
    node: str
    until: Moment
    said: str = ""
    """The scheduler's message at the time."""

    def reason(self, pod: Pod) -> Reason:
        message = (
            f"the scheduler refused pod {pod.key} for {format_duration(REFUSED_FOR)} while it fitted node {self.node} "
            f"by every rule that nodesmith knows, so no node is held or launched for it "
            f"until {format_time(self.until)}"
        ) + (f". The scheduler said: {self.said}" if self.said else "")
        fix = "mend what the scheduler's message names"
        return Reason(SCHEDULER_REFUSES, message, f"pod/{pod.key}", self.until, fix)


class ControllerStatus(Record, frozen=True):
    """The `controller` annotation of one pool."""

    version: Literal[1]
    policy: Policy = Policy()
    setbacks: tuple[OfferingFailure, ...] = ()
    launches_paused: Reason | None = None
    losses: tuple[Moment, ...] = ()
    """When short-lived spot nodes were taken back, each launched after the loss before it."""
    refused_pods: tuple[RefusedPod, ...] = ()
    missing_right: str = ""
    """What the controller may not do, if that keeps it from detaching pods."""


CONTROLLER_STATUS = Annotation(keys.CONTROLLER_STATUS, ControllerStatus)


def whole_zone(zone: str) -> OfferingKey:
    return OfferingKey(EVERY_TYPE, zone, EVERY_CAPACITY_TYPE)


def spot_of(zone: str) -> OfferingKey:
    return OfferingKey(EVERY_TYPE, zone, keys.SPOT)


def next_failure(last: OfferingFailure | None, offering: OfferingKey, cause: str, now: datetime) -> OfferingFailure:
    """Returns the offering's record after one more failure. One during a wait only starts that wait again."""
    strikes = 1 if last is None or now >= last.forgotten_at else last.strikes + (now >= last.avoided_until)
    if last and cause == SHORTAGE and now < last.avoided_until:
        cause = last.cause  # a shortage must not hide an interruption
    return OfferingFailure(offering, cause, now, strikes)


def unavailable(failures: Iterable[OfferingFailure], now: datetime) -> frozenset[OfferingKey]:
    return frozenset(failure.offering for failure in failures if now < failure.unavailable_until)


def recently_failed(
    failures: Iterable[OfferingFailure], now: datetime, types: Iterable[InstanceType], claims: Iterable[NodeClaim] = ()
) -> dict[OfferingKey, Reason]:
    """Returns the offerings that consolidation avoids, each with its longest reason. `EVERY_TYPE` stands for `types`.

    With `claims`, it includes spot that is on trial.
    """
    failures = list(failures)
    current = [(failure.offering, failure.reason) for failure in failures if now < failure.avoided_until]
    current += _on_probation(failures, now, claims)
    by_zone: dict[str, list[OfferingKey]] = {}
    for type_ in types if any(key.instance_type == EVERY_TYPE for key, _ in current) else ():
        for offering in (offering for offering in type_.offerings if offering.available):
            by_zone.setdefault(offering.zone, []).append(type_.key(offering))
    if set(map(whole_zone, by_zone)) <= {key for key, _ in current}:  # then the fault is no zone's
        current = [(key, why) for key, why in current if key.capacity_type != EVERY_CAPACITY_TYPE]
    found: dict[OfferingKey, Reason] = {}
    for key, why in sorted(current, key=lambda pair: pair[1].until or now):
        meant = by_zone.get(key.zone, ()) if key.instance_type == EVERY_TYPE else [key]
        found |= {one: why for one in meant if key.capacity_type in (EVERY_CAPACITY_TYPE, one.capacity_type)}
    return found


def _on_probation(
    failures: Iterable[OfferingFailure], now: datetime, claims: Iterable[NodeClaim]
) -> Iterator[tuple[OfferingKey, Reason]]:
    """Yields the zones whose spot was left, and whose first node since has yet to last."""
    left = {s.offering.zone: s.at for s in failures if s.offering == spot_of(s.offering.zone) and now < s.forgotten_at}
    ends: dict[str, tuple[datetime, str]] = {}
    for claim in claims if left else ():
        (_, zone, capacity_type), launched = OfferingKey.of(claim.metadata.labels), claim.metadata.creation_timestamp
        if capacity_type == keys.SPOT and zone in left and launched and launched >= left[zone] and not claim.deleting:
            end = launched + SHORT_LIFE, claim.name
            ends[zone] = min(end, ends.get(zone, end))
    if running := [end for end in ends.values() if now < end[0]]:
        until, name = min(running)
        for zone in left:
            if zone not in ends or now < ends[zone][0]:
                message = f"spot in {zone} would be cheaper, but consolidation waits to see if nodeclaim {name} lasts"
                yield spot_of(zone), Reason("OfferingShunned", message, f"nodeclaim/{name}", until)


def recently_interrupted(
    failures: Iterable[OfferingFailure], now: datetime, types: Iterable[InstanceType]
) -> frozenset[OfferingKey]:
    """Returns the offerings that pending pods avoid. To try again after a shortage costs them only seconds."""
    return frozenset(recently_failed((failure for failure in failures if failure.cause != SHORTAGE), now, types))


def status_of(pool: NodePool) -> ControllerStatus:
    """Returns the status on the pool, or an empty one if there is none that can be read."""
    return CONTROLLER_STATUS.read(pool) or ControllerStatus(1)


def policy_posted_on(pools: Iterable[NodePool]) -> Policy:
    policies = (status_of(pool).policy for pool in sorted(pools, key=lambda pool: pool.name))
    return next((policy for policy in policies if policy != Policy()), Policy())
