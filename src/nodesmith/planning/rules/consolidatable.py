"""When a node has gone without pods coming or leaving for long enough to be consolidated."""

from collections.abc import Iterable
from datetime import datetime

from nodesmith.api.core.duration import NEVER, parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import CONSOLIDATABLE, INITIALIZED, NodeClaim, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState


def last_arrival(pods: Iterable[Pod]) -> datetime | None:
    """Returns when the last of these pods was bound, leaving out those that come with a node."""
    return max(filter(None, (_bound_at(pod) for pod in pods if pod.is_workload or _was_workload(pod))), default=None)


def consolidatable_at(pool: NodePool | None, since: datetime) -> datetime | None:
    """Returns when `consolidateAfter` ends, if ever, for a node whose last pod came or left at `since`."""
    if pool is None or pool.spec.replicas is not None:
        return None
    after = parse_time_limit(pool.spec.disruption.consolidate_after)
    return None if after is None else since + after


def prices_evictions(pool: NodePool) -> bool:
    """Whether the pool consolidates nodes that have pods, and only once that pays for their evictions."""
    disruption = pool.spec.disruption
    off = pool.spec.replicas is not None or disruption.consolidate_after == NEVER
    return not (off or disruption.consolidation_policy == "WhenEmpty" or pool_settings(pool).eviction_price == 0)


def consolidatable_from(cluster: Cluster, node: NodeState, claim: NodeClaim) -> datetime | None:
    """Returns when the pool's `consolidateAfter` is over for the node, if ever."""
    events = (claim.status.last_pod_event_time, last_arrival(state.pod for state in node.pods.values()))
    initialized, recorded = claim.status.condition(INITIALIZED), claim.status.condition(CONSOLIDATABLE)
    since = max(filter(None, events), default=None) or (initialized and initialized.last_transition_time) or cluster.now
    due = consolidatable_at(cluster.pools.get(claim.pool_name), since)
    # An input written by hand has no times to speak of, so there the condition is taken at its word.
    undated = recorded is not None and recorded.last_transition_time in (None, since)
    return since if due and undated and claim.status.is_true(CONSOLIDATABLE) else due


def _was_workload(pod: Pod) -> bool:
    return pod.finished and not (pod.is_daemon or pod.is_static)


def _bound_at(pod: Pod) -> datetime | None:
    scheduled = pod.status.condition("PodScheduled")
    return (scheduled and scheduled.last_transition_time) or pod.metadata.creation_timestamp
