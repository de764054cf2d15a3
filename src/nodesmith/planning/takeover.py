"""The grace that a pool gets when nodesmith takes it over from Karpenter."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from nodesmith.api import keys
from nodesmith.api.karpenter import NodePool
from nodesmith.api.meta import Record
from nodesmith.api.pool_settings import pool_settings


class _FirstMeeting(Record, frozen=True):
    version: Literal[1]
    taken_over_at: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    """Absent for a pool that was never Karpenter's."""


def first_meeting(pool: NodePool, now: datetime) -> dict[str, str]:
    """The annotation to write along with the hash, the first time. Later on it is already there."""
    annotations = pool.metadata.annotations
    if keys.TAKEOVER in annotations:
        return {}
    taken_over_at = now.replace(microsecond=0) if keys.POOL_HASH in annotations else None
    return {keys.TAKEOVER: msgspec.json.encode(_FirstMeeting(1, taken_over_at)).decode()}


def grace_ends(pool: NodePool, now: datetime) -> datetime | None:
    """Until then no consolidation evicts the pool's pods."""
    annotations = pool.metadata.annotations | first_meeting(pool, now)
    try:
        began = msgspec.json.decode(annotations[keys.TAKEOVER], type=_FirstMeeting).taken_over_at
    except msgspec.DecodeError:
        return None
    ends = began and began + pool_settings(pool).takeover_grace
    return ends if ends and ends > now else None
