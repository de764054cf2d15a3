"""What the scheduler and the lifecycle controller would write before anything is decided."""

from collections.abc import Iterator
from datetime import datetime

from nodesmith.analysis.plan import edits
from nodesmith.api.karpenter import CONSOLIDATABLE, INITIALIZED, NodeClaim
from nodesmith.cluster.model import Change, Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.nodes.drift import deleted_for_age_at, expires_at
from nodesmith.planning.placement.demand import not_refused
from nodesmith.planning.rules.consolidatable import consolidatable_at, last_arrival


def bring_up_to_date(model: Cluster) -> None:
    """Afterwards the pods that are about to be tried have been, expired claims are deleted and calm ones say so."""
    model.catch_up([*_tries(model), *_claim_changes(model)], model.now)


def calms_at(cluster: Cluster, node: NodeState, claim: NodeClaim) -> datetime | None:
    """When the pool's `consolidateAfter` is over for the node, if ever."""
    events = (claim.status.last_pod_event_time, last_arrival(state.pod for state in node.pods.values()))
    initialized, recorded = claim.status.condition(INITIALIZED), claim.status.condition(CONSOLIDATABLE)
    since = max(filter(None, events), default=None) or (initialized and initialized.last_transition_time) or cluster.now
    due = consolidatable_at(cluster.pools.get(claim.pool_name), since)
    # An input written by hand has no times to speak of, so there the condition is taken at its word.
    undated = recorded is not None and recorded.last_transition_time in (None, since)
    return since if due and undated and claim.status.is_true(CONSOLIDATABLE) else due


def has_expired(claim: NodeClaim, now: datetime) -> bool:
    return (due := expires_at(claim)) is not None and due <= now


def _tries(model: Cluster) -> Iterator[Change]:
    for state in model.unbound:
        pod = state.pod
        if not (pod.unschedulable or pod.spec.scheduling_gates or pod.deleting or not_refused(state, model.now)):
            yield edits.waiting(pod)


def _claim_changes(model: Cluster) -> Iterator[Change]:
    for node in model.nodes.values():
        claim = node.claim
        if claim is None or claim.deleting or model.catalogues.table(claim.class_ref) is None:
            continue
        end = deleted_for_age_at(claim, model.pools.get(claim.pool_name), model.pause_config_map, model.now)
        if end is not None and end <= model.now:
            yield edits.deleted(claim, model.now)
        elif node.node and node.node.initialized:
            due = calms_at(model, node, claim)
            if (calm := due is not None and due <= model.now) != claim.status.is_true(CONSOLIDATABLE):
                yield edits.calmed(claim, calm)
