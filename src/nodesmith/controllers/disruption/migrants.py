"""Knows the successors of the Ready pods that had to leave drifted nodes.

It goes by the pods alone, since a forced drift, an expiry or an interruption evicts outside any move.
"""

from collections import defaultdict, deque
from datetime import datetime, timedelta

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, NodeClaim
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.rules.records import is_marked

LAPSE_AFTER = timedelta(minutes=15)  # beyond the pod's grace period: time enough to launch a node for its successor


class Migrants:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._expected: defaultdict[str, deque[datetime]] = defaultdict(deque)
        """By lineage, until when each successor is expected."""

    def note(self, old: Pod | None, new: Pod | None) -> NodeClaim | None:
        """Takes in a change to a pod. If a successor was just bound to a node that is not drifted, gives its claim."""
        if old and not old.deleting and (new is None or new.deleting or new.metadata.uid != old.metadata.uid):
            self._note_leaving(old, new)
        if new is None or not (self._expected and was_just_bound(old, new) and self._is_expected(new)):
            return None
        claim = self._claim_under(new)
        if claim and self._is_going(claim):  # it came back, and has yet to find its place
            return None
        self._expected[lineage_of(new)].popleft()
        return claim if claim and not claim.status.is_true(DRIFTED) else None

    def forget_the_lapsed(self) -> None:
        now = self._ctx.clock.now()
        for lineage in [lineage for lineage, ends in self._expected.items() if max(ends, default=now) <= now]:
            del self._expected[lineage]

    def _note_leaving(self, pod: Pod, after: Pod | None) -> None:
        claim = self._claim_under(pod) if pod.ready and pod.is_workload and pod.controller else None
        if claim and claim.status.is_true(DRIFTED) and self._is_going(claim):
            gone_at = (after and after.metadata.deletion_timestamp) or self._ctx.clock.now()
            self._expected[lineage_of(pod)].append(gone_at + LAPSE_AFTER)

    def _is_expected(self, pod: Pod) -> bool:
        ends, now = self._expected.get(lineage_of(pod)), self._ctx.clock.now()
        while ends and ends[0] <= now:
            ends.popleft()
        return bool(ends)

    def _claim_under(self, pod: Pod) -> NodeClaim | None:
        node = self._ctx.store.get(kinds.NODE, pod.spec.node_name)
        claim = self._ctx.store.claim_of(node) if node else None
        return claim if claim and self._ctx.manages(claim) else None

    def _is_going(self, claim: NodeClaim) -> bool:
        return claim.deleting or is_marked(claim, self._ctx.store.nodes_of(claim))


def was_just_bound(old: Pod | None, new: Pod) -> bool:
    was_bound = old is not None and old.metadata.uid == new.metadata.uid and old.spec.node_name
    return bool(new.spec.node_name) and not (was_bound or new.deleting)


def lineage_of(pod: Pod) -> str:
    """What a pod shares with its successor."""
    if (owner := pod.controller) is None:
        return ""
    return f"{owner.uid}/{pod.name}" if owner.kind == "StatefulSet" else owner.uid
