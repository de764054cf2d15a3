"""The pause ConfigMap, with one entry for the whole cluster and one for each pool that is paused alone."""

from datetime import datetime
from typing import Literal

import msgspec

from nodesmith.api.annotations import decode, encode
from nodesmith.api.core.duration import format_time
from nodesmith.api.meta import Json, Moment, Object, ObjectMeta, Record
from nodesmith.api.reasons import Reason

NAMESPACE, NAME = "kube-system", "nodesmith-pause"
KEY = f"{NAMESPACE}/{NAME}"
WHOLE_CLUSTER, ONE_POOL = "cluster", "nodepool."
PAUSED, UNREADABLE = "Paused", "PauseUnreadable"
_LONGEST_MESSAGE = 1000
_DENIED = "(denied)"  # no ConfigMap can have this key


class PauseConfigMap(Object, frozen=True):
    """The ConfigMap that pauses voluntary disruption."""

    data: dict[str, str] = msgspec.field(default_factory=dict)


class Pause(Record, frozen=True):
    """One entry of the pause ConfigMap: who paused, why, and until when."""

    version: Literal[1]
    by: str
    since: Moment
    until: Moment | None = None
    note: str = ""


def scope_of(pool: str) -> str:
    """Returns the entry's key. No pool means all of them."""
    return ONE_POOL + pool if pool else WHOLE_CLUSTER


def with_entry(pool: str, pause: Pause | None) -> Json:
    """Returns a merge patch that sets or removes one entry. With a pause, it is also a whole manifest."""
    entry = pause and encode(pause)
    return {"metadata": {"namespace": NAMESPACE, "name": NAME}, "data": {scope_of(pool): entry}}


def denied(error: str) -> PauseConfigMap:
    """Returns a stand-in for a pause ConfigMap that may not be read."""
    return PauseConfigMap(ObjectMeta(name=NAME, namespace=NAMESPACE, resource_version="0"), {_DENIED: error})


def read_entry(text: str) -> Pause | None:
    pause = decode(text, Pause)
    try:
        for moment in filter(None, (pause.since, pause.until)) if pause else ():
            format_time(moment)  # in UTC it may lie outside the calendar
    except OverflowError:
        return None
    return pause


def pause_of(pauses: PauseConfigMap | None, pool: str, now: datetime) -> Reason | None:
    """Returns the pause that holds the pool longest. An entry that cannot be read is one without end."""
    if pauses is None:
        return None
    bearing = (key for key in pauses.data if key == scope_of(pool) or not key.startswith(ONE_POOL))
    holding = (why for key in bearing if (why := entry_reason(key, pauses.data[key], now)))
    return max(holding, key=lambda why: (why.until is None, why.until or now), default=None)


def in_words(why: Reason) -> str:
    """Says who paused, why and until when, as a pool's condition has it."""
    return f"{why.message[:_LONGEST_MESSAGE]}{f' (until {format_time(why.until)})' if why.until else ''}"


def entry_reason(key: str, text: str, now: datetime) -> Reason | None:
    """Returns the reason that an entry gives, or None once it has run out."""
    ref, pool = f"configmap/{KEY}", key.removeprefix(ONE_POOL) if key.startswith(ONE_POOL) else ""
    resume = f"nodesmith resume --pool {pool}" if pool else "nodesmith resume"
    if key == _DENIED:
        fix = f"grant get, list and watch on the ConfigMap {KEY}, whether or not it exists"
        return Reason(UNREADABLE, f"the pause switch may not be read, which counts as paused: {text}", ref, fix=fix)
    if key != scope_of(pool) or (pause := read_entry(text)) is None:
        message = f"the entry {key} of the pause switch cannot be read, which counts as paused"
        return Reason(UNREADABLE, message, ref, fix=resume)
    if pause.until and pause.until <= now:
        return None
    what, note = f"nodepool {pool}" if pool else "the cluster", f": {pause.note}" if pause.note else ""
    lasts = "" if pause.until else ", until it is resumed"
    message = f"{pause.by} paused {what} at {format_time(pause.since)}{lasts}{note}"
    return Reason(PAUSED, message, ref, pause.until, resume)
