"""For how long a node's unused room has been paid for. A claim's annotation keeps that across restarts."""

from datetime import datetime

from nodesmith.api.annotations import IDLE, IdleRecord
from nodesmith.api.karpenter import NodeClaim

ALWAYS_IDLE = 0.05  # a full node may be of the wrong type, so its time counts too
SAME_SHARE = 0.03  # a smaller change is not worth a write


def idle_record(claim: NodeClaim, share: float, changed_at: datetime) -> IdleRecord:
    """Returns the claim's record for a node that has had this share unused since `changed_at`.

    Room that has just come free has been unused for no time, which shortens the average.
    """
    if (before := IDLE.read(claim)) is None:
        return IdleRecord(1, round(share, 3), changed_at)
    if abs(share - before.share) < SAME_SHARE:
        return before
    kept = min(1, (before.share + ALWAYS_IDLE) / (share + ALWAYS_IDLE))
    since = changed_at - (changed_at - min(before.since, changed_at)) * kept
    return IdleRecord(1, round(share, 3), since.replace(microsecond=0))
