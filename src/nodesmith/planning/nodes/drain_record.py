"""The part of a drain that must survive a restart, kept in an annotation on the claim."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from nodesmith.api import keys
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import Record

ANNOTATION = keys.DRAIN


class _DrainRecord(Record, frozen=True):
    version: Literal[1]
    last_call: Annotated[datetime, msgspec.Meta(tz=True)]


def last_call(claim: NodeClaim) -> datetime | None:
    try:
        return msgspec.json.decode(claim.metadata.annotations.get(ANNOTATION, ""), type=_DrainRecord).last_call
    except msgspec.DecodeError:
        return None  # at worst a pod is evicted once more


def with_last_call(moment: datetime) -> dict[str, str]:
    # In whole seconds, like the creation times that it is compared with.
    return {ANNOTATION: msgspec.json.encode(_DrainRecord(1, moment.replace(microsecond=0))).decode()}
