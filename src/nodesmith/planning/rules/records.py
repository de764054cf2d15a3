"""What moves leave on NodeClaims: marks, back-offs, and owners that have yet to replace a pod."""

from collections import Counter
from collections.abc import Container, Iterable
from datetime import datetime, timedelta
from functools import cached_property

from nodesmith.api import keys
from nodesmith.api.annotations import (
    BACKOFF,
    MOVE,
    OWNERS,
    Backoff,
    Owner,
    OwnersRecord,
    encode,
)
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.karpenter import DISRUPTION_REASON, NodeClaim
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.rules.not_ready import is_not_ready

FIRST_BACKOFF = timedelta(minutes=5)
LONGEST_BACKOFF = timedelta(hours=6)
AFTER_WASTED_EVICTIONS = timedelta(minutes=30)  # or a busy cluster would half drain the same node again and again


def is_marked(claim: NodeClaim, nodes: Iterable[Node]) -> bool:
    tainted = any(among(DISRUPTED_TAINT, node.spec.taints) for node in nodes)
    return tainted or keys.MOVE in claim.metadata.annotations or claim.status.condition(DISRUPTION_REASON) is not None


def move_id_of(claim: NodeClaim) -> str:
    return record.id if (record := MOVE.read(claim)) else ""


def running_backoff(claim: NodeClaim | None, now: datetime) -> Backoff | None:
    return backoff if (backoff := BACKOFF.read(claim)) and backoff.until > now else None


def next_backoff(claim: NodeClaim, cause: str, now: datetime, *, wasted_evictions: bool = False) -> Backoff:
    failures = last.failures if (last := BACKOFF.read(claim)) else 0
    pause = min(FIRST_BACKOFF * 2 ** min(failures, 16), LONGEST_BACKOFF)
    pause = max(pause, AFTER_WASTED_EVICTIONS * wasted_evictions)
    return Backoff(1, failures + 1, (now + pause).replace(microsecond=0), cause[:512])


def owners_text(owners: Iterable[Owner]) -> str | None:
    """The value of the claim's annotation, if it needs one."""
    listed = tuple(owners)
    return encode(OwnersRecord(1, listed)) if listed else None


def owners_on(claim: NodeClaim) -> tuple[Owner, ...]:
    return record.owners if keys.OWNERS in claim.metadata.annotations and (record := OWNERS.read(claim)) else ()


class MissingSuccessors:
    """The owners that have yet to replace an evicted pod. Its source keeps its room, and its siblings stay."""

    def __init__(self, cluster: Cluster, sources: Container[str]) -> None:
        """`sources` names the nodes of running moves, which wait for their own successors."""
        self._cluster, self._sources = cluster, sources

    def keeps_room(self, node: NodeState) -> bool:
        return node in self._by_node

    def blocker(self, node: NodeState) -> Reason | None:
        if not self._by_node or is_not_ready(node):
            return None
        # A pod that is not Ready has nothing to lose, and a StatefulSet may be waiting for just that one.
        serving = (state.pod for state in node.workloads if state.pod.ready and not state.pod.deleting)
        siblings = (self._by_uid.get(ref.uid) for pod in serving if (ref := pod.controller))
        if (owner := next(filter(None, (*self._by_node.get(node, ()), *siblings)), None)) is None:
            return None
        message = f"{owner.kind} {owner.key} has yet to replace a pod that a move evicted"
        return Reason("SuccessorMissing", message, f"{owner.kind.lower()}/{owner.key}", fix="see its events for why")

    @cached_property
    def _by_node(self) -> dict[NodeState, list[Owner]]:
        claims = ((node, node.claim) for node in self._cluster.nodes.values() if node.name not in self._sources)
        recorded = {node: owners for node, c in claims if c and not c.deleting and (owners := owners_on(c))}
        pods = (state.pod for state in self._cluster.pods.all.values()) if recorded else ()
        active = Counter(ref.uid for pod in pods if not pod.deleting and (ref := pod.controller))
        short = {node: [o for o in owners if active[o.uid] < o.pods] for node, owners in recorded.items()}
        return {node: owners for node, owners in short.items() if owners}

    @cached_property
    def _by_uid(self) -> dict[str, Owner]:
        return {owner.uid: owner for owners in self._by_node.values() for owner in owners}
