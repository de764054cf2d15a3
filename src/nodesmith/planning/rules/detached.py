"""A detached pod: the patches that take it from its ReplicaSet and put it back, and what becomes of it."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.annotations import BACKOFF, DETACHED, MOVE, DetachRecord
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.pods import TEMPLATE_HASH, Pod
from nodesmith.api.core.workloads import Deployment
from nodesmith.api.karpenter import DRIFTED, NodeClaim
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET
from nodesmith.api.meta import Json, OwnerReference
from nodesmith.planning.rules.eviction import termination_deadline

NEARLY = 0.9  # of its time
TRIES_WITHOUT_A_SUCCESSOR = 4  # in a little over an hour
LONGEST_WAIT_FOR_A_NODE = timedelta(hours=1)  # on a deleted node that has no deadline of its own


class Ending(Enum):
    """What is done with a detached pod."""

    WAIT = auto()
    EVICT = auto()
    PUT_BACK = auto()
    GIVE_UP = auto()
    """Its deadline has passed without an available successor."""


class DetachedStep(NamedTuple):
    """The next step for a detached pod, and why."""

    ending: Ending
    why: str
    failed: bool = False
    """Whether its successor has had its time, which is to be remembered."""


def detaching(pod: Pod, deployment: Deployment, ready: int, now: datetime, timeout: timedelta) -> Json:
    """Returns the metadata to patch. With the Deployment as its owner, the pod goes when that does."""
    owner, since = pod.controller, now.replace(microsecond=0)
    assert owner is not None
    deadline = since + timeout + timedelta(seconds=deployment.spec.min_ready_seconds)
    record = DetachRecord(1, pod.metadata.labels[TEMPLATE_HASH], owner.name, owner.uid, since, deadline, ready)
    # No controller, since a PDB fails on a pod whose controller it cannot scale.
    parent = OwnerReference(DEPLOYMENT.api_version, DEPLOYMENT.name, deployment.name, deployment.metadata.uid)
    owners = [parent, *(ref for ref in pod.metadata.owner_references if not ref.controller)]
    return {"labels": {TEMPLATE_HASH: None}, "annotations": DETACHED.entry(record), "ownerReferences": owners}


def putting_back(pod: Pod) -> Json | None:
    """Returns the metadata that undoes `detaching` in one write, or None if the pod's record cannot be read."""
    if (record := DETACHED.read(pod)) is None:
        return None
    owners = [ref for ref in pod.metadata.owner_references if not _is_parent(ref, record)]
    if pod.controller is None:
        name, uid = record.replica_set, record.replica_set_uid
        owners.insert(0, OwnerReference(REPLICA_SET.api_version, REPLICA_SET.name, name, uid, controller=True))
    return {"labels": {TEMPLATE_HASH: record.hash}, "annotations": {keys.DETACHED: None}, "ownerReferences": owners}


def _is_parent(owner: OwnerReference, record: DetachRecord) -> bool:
    """Whether it is the Deployment after which the ReplicaSet is named, in 253 characters at most."""
    named = record.replica_set == f"{owner.name[: 252 - len(record.hash)]}-{record.hash}"
    return named and owner.kind == DEPLOYMENT.name and not owner.controller


def has_record(pod: Pod) -> bool:
    """Whether the pod is detached, or was until a ReplicaSet adopted it."""
    if keys.DETACHED not in pod.metadata.annotations or pod.deleting:
        return False
    if any(ref.kind == DEPLOYMENT.name and not ref.controller for ref in pod.metadata.owner_references):
        return True
    # `--cascade=orphan` leaves it no owner. A copy of a detached pod has none either, but is younger than its record.
    record, created = DETACHED.read(pod), pod.metadata.creation_timestamp
    return bool(record and created and created < record.since)


def is_rolling(deployment: Deployment) -> bool:
    """Whether it has pods of an older template. Its status lags behind a change to its spec, if only briefly."""
    return deployment.status.updated_replicas < deployment.status.replicas


def next_for_detached(
    pod: Pod,
    deployment: Deployment | None,
    siblings: Sequence[Pod],
    now: datetime,
    claim: NodeClaim | None = None,
    objection: str = "",
) -> DetachedStep:
    """Decides on a pod that `has_record`. An `objection` says why its drain no longer wants it detached."""
    parent, record = pod.detached_from, DETACHED.read(pod)
    if pod.controller or pod.finished:
        return DetachedStep(Ending.PUT_BACK, "a controller has adopted it" if pod.controller else "it has ended")
    if parent is None or deployment is None or deployment.deleting or deployment.metadata.uid != parent.uid:
        return DetachedStep(Ending.PUT_BACK, "its Deployment is gone")
    made_up_for = is_made_up_for(pod, deployment, siblings, now)
    failed = record is not None and not made_up_for and _has_failed(record, _successor(pod, siblings), claim, now)
    if objection or not deployment.spec.replicas:
        return DetachedStep(Ending.PUT_BACK, objection or "its Deployment was scaled to 0", failed)
    if made_up_for:
        return DetachedStep(Ending.EVICT, "its successor is available")
    if is_rolling(deployment) and not deployment.spec.paused:
        return DetachedStep(Ending.PUT_BACK, "its Deployment began a rollout")
    if record is None or (due := deadline_of(pod, siblings, claim)) is None or now < due:
        return DetachedStep(Ending.WAIT, awaited_by(pod, siblings))
    waited = format_duration(due - record.since)
    return DetachedStep(Ending.GIVE_UP, f"{awaited_by(pod, siblings)}, after {waited}", failed)


def deadline_of(pod: Pod, siblings: Iterable[Pod], claim: NodeClaim | None) -> datetime | None:
    """Returns when a detached pod is given up.

    On a deleted node that means an outage, so its successor's wait for a node does not count there.
    """
    record, successor = DETACHED.read(pod), _successor(pod, siblings)
    # A node that keeps its pool above its limit goes with no replacement, so there may be none to wait for.
    replaced = (move := MOVE.read(claim)) is None or move.reason == DRIFTED
    if not (record and successor and claim and claim.deleting and replaced):
        return record.deadline if record else None
    if bound := _bound_at(successor):
        return record.deadline + max(bound - record.since, timedelta(0))
    return max(record.deadline, termination_deadline(claim) or record.since + LONGEST_WAIT_FOR_A_NODE)


def _has_failed(record: DetachRecord, successor: Pod | None, claim: NodeClaim | None, now: datetime) -> bool:
    """Whether the old pod may be what keeps the successor from starting. A want of nodes says nothing of that."""
    span = record.deadline - record.since
    # The first of a wave to pass its deadline rolls the move back. Each of the others would cost another try.
    if now < record.since + NEARLY * span:
        return False
    if successor is None:  # most likely admission refuses every pod, and then an eviction would be an outage
        return (backoff := BACKOFF.read(claim)) is not None and backoff.failures + 1 >= TRIES_WITHOUT_A_SUCCESSOR
    return (bound := _bound_at(successor)) is not None and now >= bound + span / 2


def _bound_at(pod: Pod) -> datetime | None:
    scheduled = pod.status.condition("PodScheduled")
    since = (scheduled and scheduled.last_transition_time) or pod.metadata.creation_timestamp
    return since if pod.spec.node_name else None


def _successor(pod: Pod, siblings: Iterable[Pod]) -> Pod | None:
    since = record.since - timedelta(seconds=2) if (record := DETACHED.read(pod)) else None
    young = (other for other in siblings if not since or (other.metadata.creation_timestamp or since) >= since)
    return min(young, key=lambda other: (other.ready, other.age_order), default=None)


def is_made_up_for(pod: Pod, deployment: Deployment | None, siblings: Iterable[Pod], now: datetime) -> bool:
    """Whether the Deployment has as many available replicas without the pod as it had Ready with it, or wants."""
    if deployment is None:
        return any(other.ready for other in siblings)
    record, warm_by = DETACHED.read(pod), now - timedelta(seconds=deployment.spec.min_ready_seconds)
    conditions = (other.status.condition("Ready") for other in siblings if other.ready and other.controller)
    # A kubelet's clock may be ahead, which must not count against a Deployment that asks for no such wait.
    available = sum(warm_by == now or (c.last_transition_time or warm_by) <= warm_by for c in conditions if c)
    return available >= min(record.ready if record else 1, deployment.spec.replicas)


def awaited_by(pod: Pod, siblings: Iterable[Pod]) -> str:
    """Returns what a detached pod waits for, naming its successor if there is one."""
    if (successor := _successor(pod, siblings)) is None:
        return f"the ReplicaSet of pod {pod.key} has made no successor"
    state = "has not been Ready for minReadySeconds" if successor.ready else "is not Ready"
    state = state if successor.spec.node_name else "has no node"
    return f"pod {successor.key}, the successor of pod {pod.key}, {state}"
