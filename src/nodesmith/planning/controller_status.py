"""What the controller knows and the cluster does not, as it posts it on each of its pools.

`plan` and `explain` read it, so that their reasons are the controller's. So does the next controller.
"""

from collections.abc import Iterable, Iterator
from datetime import MAXYEAR, MINYEAR, datetime, timedelta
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
EVERY_TYPE = EVERY_MARKET = ""
UNAVAILABLE_FOR = timedelta(minutes=3)
FIRST_WAIT, LONGEST_WAIT = timedelta(minutes=15), timedelta(hours=12)
FORGIVEN_AFTER = timedelta(hours=12)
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
    def shunned_until(self) -> datetime:
        if self.offering.capacity_type == EVERY_MARKET:
            return self.at + ZONE_WAIT
        wait: timedelta = FIRST_WAIT * 2 ** min(self.strikes - 1, 16)
        return self.at + min(wait, LONGEST_WAIT)

    @property
    def forgiven_at(self) -> datetime:
        return self.shunned_until + FORGIVEN_AFTER

    @property
    def reason(self) -> Reason:
        type_, zone, market = self.offering
        what = (market or "a node") if type_ == EVERY_TYPE else f"{type_} as {market}"
        message = f"{what} in {zone} would be cheaper, but consolidation waits after {self.cause} there"
        again = f", for the {_ordinal(self.strikes)} time" if self.strikes > 1 else ""
        return Reason("OfferingShunned", message + again, until=self.shunned_until)


class RefusedPod(Record, frozen=True):
    """A pending pod that the scheduler keeps refusing where it seems to fit, and that is no demand for a while."""

    uid: str
    node: str
    until: Moment

    def reason(self, pod: Pod) -> Reason:
        message = (
            f"the scheduler refused pod {pod.key} for {format_duration(REFUSED_FOR)} while it fitted node {self.node} "
            f"by every rule that nodesmith knows, so no node is held or launched for it "
            f"until {format_time(self.until)}. The scheduler said: {scheduler_message(pod)}"
        )
        return Reason(
            SCHEDULER_REFUSES, message, f"pod/{pod.key}", self.until, "mend what the scheduler's message names"
        )


def scheduler_message(pod: Pod) -> str:
    return scheduled.message if (scheduled := pod.status.condition("PodScheduled")) else ""


class ControllerStatus(Record, frozen=True):
    """The `controller` annotation of one pool."""

    version: Literal[1]
    policy: Policy = Policy()
    setbacks: tuple[OfferingFailure, ...] = ()
    launches_paused: Reason | None = None
    losses: tuple[Moment, ...] = ()
    """When short-lived spot nodes were taken back, each launched after the loss before it."""
    refused_pods: tuple[RefusedPod, ...] = ()


CONTROLLER_STATUS = Annotation(keys.CONTROLLER_STATUS, ControllerStatus)


def whole_zone(zone: str) -> OfferingKey:
    return OfferingKey(EVERY_TYPE, zone, EVERY_MARKET)


def spot_of(zone: str) -> OfferingKey:
    return OfferingKey(EVERY_TYPE, zone, keys.SPOT)


def next_failure(last: OfferingFailure | None, offering: OfferingKey, cause: str, now: datetime) -> OfferingFailure:
    """Whatever happens during a wait is the same trouble, and only starts that wait again."""
    strikes = 1 if last is None or now >= last.forgiven_at else last.strikes + (now >= last.shunned_until)
    if last and cause == SHORTAGE and now < last.shunned_until:
        cause = last.cause  # a shortage must not hide an interruption
    return OfferingFailure(offering, cause, now, strikes)


def unavailable(setbacks: Iterable[OfferingFailure], now: datetime) -> frozenset[OfferingKey]:
    return frozenset(setback.offering for setback in setbacks if now < setback.unavailable_until)


def shunned(
    setbacks: Iterable[OfferingFailure], now: datetime, types: Iterable[InstanceType], claims: Iterable[NodeClaim] = ()
) -> dict[OfferingKey, Reason]:
    """`types` are what `EVERY_TYPE` stands for. Of two reasons, an offering gets the one that lasts longer.

    With `claims`, it includes spot that is on trial.
    """
    setbacks = list(setbacks)
    current = [(setback.offering, setback.reason) for setback in setbacks if now < setback.shunned_until]
    current += _on_trial(setbacks, now, claims)
    by_zone: dict[str, list[OfferingKey]] = {}
    for type_ in types if any(key.instance_type == EVERY_TYPE for key, _ in current) else ():
        for offering in (offering for offering in type_.offerings if offering.available):
            by_zone.setdefault(offering.zone, []).append(type_.key(offering))
    if set(map(whole_zone, by_zone)) <= {key for key, _ in current}:  # then the fault is no zone's
        current = [(key, why) for key, why in current if key.capacity_type != EVERY_MARKET]
    found: dict[OfferingKey, Reason] = {}
    for key, why in sorted(current, key=lambda pair: pair[1].until or now):
        meant = by_zone.get(key.zone, ()) if key.instance_type == EVERY_TYPE else [key]
        found |= {one: why for one in meant if key.capacity_type in (EVERY_MARKET, one.capacity_type)}
    return found


def _on_trial(
    setbacks: Iterable[OfferingFailure], now: datetime, claims: Iterable[NodeClaim]
) -> Iterator[tuple[OfferingKey, Reason]]:
    """After all spot in some zones was left, the first node that goes back has to last before others follow."""
    left = {s.offering.zone: s.at for s in setbacks if s.offering == spot_of(s.offering.zone) and now < s.forgiven_at}
    ends: dict[str, tuple[datetime, str]] = {}
    for claim in claims if left else ():
        (_, zone, market), launched = OfferingKey.of(claim.metadata.labels), claim.metadata.creation_timestamp
        if market == keys.SPOT and zone in left and launched and launched >= left[zone] and not claim.deleting:
            end = launched + SHORT_LIFE, claim.name
            ends[zone] = min(end, ends.get(zone, end))
    if running := [end for end in ends.values() if now < end[0]]:
        until, name = min(running)
        for zone in left:
            if zone not in ends or now < ends[zone][0]:
                message = f"spot in {zone} would be cheaper, but consolidation waits to see if nodeclaim {name} lasts"
                yield spot_of(zone), Reason("OfferingShunned", message, f"nodeclaim/{name}", until)


def taken_back(
    setbacks: Iterable[OfferingFailure], now: datetime, types: Iterable[InstanceType]
) -> frozenset[OfferingKey]:
    """What pending pods avoid of the shunned. To try again after a shortage costs them only seconds."""
    return frozenset(shunned((setback for setback in setbacks if setback.cause != SHORTAGE), now, types))


def status_of(pool: NodePool) -> ControllerStatus:
    """A pool has none while there is nothing to say. One that cannot be read is none."""
    bulletin = CONTROLLER_STATUS.read(pool) or ControllerStatus(1)
    moments = (*bulletin.losses, *(f.at for f in bulletin.setbacks), *(pod.until for pod in bulletin.refused_pods))
    return bulletin if all(MINYEAR < moment.year < MAXYEAR for moment in moments) else ControllerStatus(1)


def policy_posted_on(pools: Iterable[NodePool]) -> Policy:
    policies = (status_of(pool).policy for pool in sorted(pools, key=lambda pool: pool.name))
    return next((policy for policy in policies if policy != Policy()), Policy())


def _ordinal(number: int) -> str:
    return {2: "second", 3: "third"}.get(number, f"{number}th")
