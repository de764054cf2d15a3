"""What moves leave on NodeClaims."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.annotations import BACKOFF, MOVE, REPACKED, Backoff, Repacked
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.karpenter import DISRUPTION_REASON, NodeClaim
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import workload_requests

FIRST_BACKOFF = timedelta(minutes=5)
LONGEST_BACKOFF = timedelta(hours=6)
STILL_AS_FULL = 0.9  # or a repacked node's pods would move again for a few cents


def repacked_with(requests: Sequence[Resources]) -> Repacked:
    return Repacked(1, len(requests), *(sum(own.get(resource, 0) for own in requests) for resource in (CPU, MEMORY)))


def is_marked(claim: NodeClaim, nodes: Iterable[Node]) -> bool:
    tainted = any(among(DISRUPTED_TAINT, node.spec.taints) for node in nodes)
    return tainted or keys.MOVE in claim.metadata.annotations or claim.status.condition(DISRUPTION_REASON) is not None


def move_id_of(claim: NodeClaim) -> str:
    return record.id if (record := MOVE.read(claim)) else ""


def running_backoff(claim: NodeClaim | None, now: datetime) -> Backoff | None:
    return backoff if (backoff := BACKOFF.read(claim)) and backoff.until > now else None


def is_as_repacked(node: NodeState) -> bool:
    """Whether a repacking filled the node, and it has no fewer pods now, nor much smaller ones."""
    if (then := REPACKED.read(node.claim)) is None:
        return False
    asked = workload_requests(node)
    shrunk = asked.get(CPU, 0) < STILL_AS_FULL * then.cpu or asked.get(MEMORY, 0) < STILL_AS_FULL * then.memory
    return 0 < then.pods <= len(node.workloads) and not shrunk


def next_backoff(claim: NodeClaim, cause: str, now: datetime) -> Backoff:
    failures = last.failures if (last := BACKOFF.read(claim)) else 0
    pause = min(FIRST_BACKOFF * 2 ** min(failures, 16), LONGEST_BACKOFF)
    return Backoff(1, failures + 1, (now + pause).replace(microsecond=0), cause[:512])
