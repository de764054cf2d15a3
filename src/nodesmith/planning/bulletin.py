"""What the controller knows and the cluster does not, as it posts it on each of its pools.

`plan` and `explain` read it, so that their reasons are the controller's. So does the next controller.
"""

from collections.abc import Iterable
from datetime import MAXYEAR, MINYEAR, datetime, timedelta
from typing import Annotated, Literal

import msgspec

from nodesmith.api import keys
from nodesmith.api.karpenter import NodePool
from nodesmith.api.meta import Moment, Record
from nodesmith.api.reason import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.planning.policy import Policy

INTERRUPTION, SHORTAGE = "an interruption", "a shortage"
EVERY_TYPE = ""
UNAVAILABLE_FOR = timedelta(minutes=3)
FIRST_WAIT, LONGEST_WAIT = timedelta(minutes=15), timedelta(hours=12)
FORGIVEN_AFTER = timedelta(hours=12)


class Setback(Record, frozen=True):
    """An offering's latest interruption or shortage. With `EVERY_TYPE`, it stands for all spot in a zone."""

    offering: OfferingKey
    cause: str
    at: Moment
    strikes: Annotated[int, msgspec.Meta(ge=1)]

    @property
    def unavailable_until(self) -> datetime:
        return self.at + UNAVAILABLE_FOR

    @property
    def shunned_until(self) -> datetime:
        wait: timedelta = FIRST_WAIT * 2 ** min(self.strikes - 1, 16)
        return self.at + min(wait, LONGEST_WAIT)

    @property
    def forgiven_at(self) -> datetime:
        return self.shunned_until + FORGIVEN_AFTER

    @property
    def reason(self) -> Reason:
        type_, zone, market = self.offering
        what = market if type_ == EVERY_TYPE else f"{type_} as {market}"
        message = f"{what} in {zone} would be cheaper, but consolidation waits after {self.cause} there"
        again = f", for the {_ordinal(self.strikes)} time" if self.strikes > 1 else ""
        return Reason("OfferingShunned", message + again, until=self.shunned_until)


class Bulletin(Record, frozen=True):
    version: Literal[1]
    policy: Policy = Policy()
    setbacks: tuple[Setback, ...] = ()
    launches_paused: Reason | None = None


def next_setback(last: Setback | None, offering: OfferingKey, cause: str, now: datetime) -> Setback:
    """Whatever happens during a wait is the same trouble, and only starts that wait again."""
    strikes = 1 if last is None or now >= last.forgiven_at else last.strikes + (now >= last.shunned_until)
    if last and cause == SHORTAGE and now < last.shunned_until:
        cause = last.cause  # a shortage must not hide an interruption
    return Setback(offering, cause, now, strikes)


def unavailable(setbacks: Iterable[Setback], now: datetime) -> frozenset[OfferingKey]:
    return frozenset(setback.offering for setback in setbacks if now < setback.unavailable_until)


def shunned(setbacks: Iterable[Setback], now: datetime, types: Iterable[InstanceType]) -> dict[OfferingKey, Reason]:
    """`types` are what `EVERY_TYPE` stands for. Of two reasons, an offering gets the one that lasts longer."""
    current = sorted((setback for setback in setbacks if now < setback.shunned_until), key=lambda s: s.shunned_until)
    for_zones = any(setback.offering.instance_type == EVERY_TYPE for setback in current)
    names = dict.fromkeys(type_.name for type_ in types) if for_zones else {}
    found: dict[OfferingKey, Reason] = {}
    for setback in current:
        (type_name, zone, market), why = setback.offering, setback.reason
        found |= {OfferingKey(name, zone, market): why for name in (names if type_name == EVERY_TYPE else [type_name])}
    return found


def taken_back(setbacks: Iterable[Setback], now: datetime, types: Iterable[InstanceType]) -> frozenset[OfferingKey]:
    """What pending pods avoid of the shunned. To try again after a shortage costs them only seconds."""
    return frozenset(shunned((setback for setback in setbacks if setback.cause != SHORTAGE), now, types))


def bulletin_of(pool: NodePool) -> Bulletin:
    """A pool has none while there is nothing to say. One that cannot be read is none."""
    try:
        bulletin = msgspec.json.decode(pool.metadata.annotations.get(keys.BULLETIN, ""), type=Bulletin)
    except (msgspec.DecodeError, RecursionError):
        return Bulletin(1)
    return bulletin if all(MINYEAR < setback.at.year < MAXYEAR for setback in bulletin.setbacks) else Bulletin(1)


def policy_posted_on(pools: Iterable[NodePool]) -> Policy:
    policies = (bulletin_of(pool).policy for pool in sorted(pools, key=lambda pool: pool.name))
    return next((policy for policy in policies if policy != Policy()), Policy())


def _ordinal(number: int) -> str:
    return {2: "second", 3: "third"}.get(number, f"{number}th")
