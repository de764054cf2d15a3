"""When pods last came to a node or left it, and so whether it may be consolidated."""

from datetime import datetime, timedelta

from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import CONSOLIDATABLE, INITIALIZED, NodeClaim
from nodesmith.api.kinds import NODE_POOL
from nodesmith.controllers.nodeclaim.status import ClaimStatusUpdate, earliest, true_since
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.rules.consolidatable import consolidatable_at, last_arrival

WRITE_AT_MOST_EVERY = timedelta(seconds=10)


class PodActivity:
    """Tracks the time of the last pod event on each claim's node."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._latest: dict[str, datetime | None] = {}
        """By claim UID. It may be ahead of the claim's status."""

    def forget(self, claim: NodeClaim) -> None:
        self._latest.pop(claim.metadata.uid, None)

    def note(self, claim: NodeClaim, old: Pod | None, new: Pod | None) -> bool:
        """Records a change to a pod on the claim's node, and says whether the time of the last event moved."""
        if _occupies(old) == _occupies(new) or claim.metadata.uid not in self._latest:
            return False
        known, now = self._latest[claim.metadata.uid], self._ctx.clock.now().replace(microsecond=0)
        self._latest[claim.metadata.uid] = now
        return known != now

    def update(self, claim: NodeClaim, node: Node, status: ClaimStatusUpdate) -> datetime | None:
        """Sets `lastPodEventTime` and `Consolidatable`. Returns when either is next due to change."""
        now, written = self._ctx.clock.now(), claim.status.last_pod_event_time
        if claim.metadata.uid not in self._latest:  # pods may have come while nobody was looking
            self._latest[claim.metadata.uid] = last_arrival(self._ctx.store.pods_on(node.name))
        latest = max(filter(None, (written, self._latest[claim.metadata.uid])), default=None)
        pool, since = self._ctx.store.get(NODE_POOL, claim.pool_name), latest or true_since(claim, INITIALIZED) or now
        due = consolidatable_at(pool, since) if node.initialized else None
        if due and due <= now:
            status.conditions.set(CONSOLIDATABLE)
            due = None
        else:
            status.conditions.remove(CONSOLIDATABLE)
        if latest is None or latest == written:
            return due
        if written and now < written + WRITE_AT_MOST_EVERY and not status.conditions.changed:
            return earliest(due, written + WRITE_AT_MOST_EVERY)
        status.fields["lastPodEventTime"] = format_time(latest)
        return due


def _occupies(pod: Pod | None) -> bool:
    return pod is not None and bool(pod.spec.node_name) and pod.is_workload and not pod.deleting
