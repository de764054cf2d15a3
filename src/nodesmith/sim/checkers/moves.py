"""Moves, as the marks on their claims show them."""

from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from nodesmith.api import keys
from nodesmith.api.karpenter import DISRUPTION_REASON, DRIFTED, NodeClaim


class Mark(msgspec.Struct, frozen=True):
    id: str | int
    reason: str
    replacements: tuple[str, ...] | None = None


@dataclass(eq=False)
class Move:
    id: str
    reason: str
    began: datetime
    inherited: bool
    """It was under way in the dump that the run started from."""
    planned: tuple[str, ...] | None = None
    """The names of the replacements that it began with, if its marks say."""
    sources: list[str] = field(default_factory=list)
    """The UIDs of their claims."""
    undecided: int = 0
    """How many sources are still marked and not deleted."""
    rolled_back: bool = False
    progress: int = 0
    """Rises whenever a pod leaves a source."""

    @property
    def consolidates(self) -> bool:
        return self.reason != DRIFTED


def mark_on(claim: NodeClaim) -> Mark | None:
    """Either of the two marks is enough, because a kill can come between them."""
    if text := claim.metadata.annotations.get(keys.MOVE):
        try:
            return msgspec.json.decode(text, type=Mark)
        except msgspec.DecodeError:
            pass
    condition = claim.status.condition(DISRUPTION_REASON)
    if condition and condition.status == "True":
        return Mark(f"{claim.name}@{claim.metadata.resource_version}", condition.reason)
    return None
