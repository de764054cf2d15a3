"""Whether a claim has drifted from its pool or expired, and the allowances for a pool taken over from Karpenter."""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.annotations import TAKEOVER, HashDispute, Takeover
from nodesmith.api.core.conditions import TRUE
from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import readable_resources
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import DISRUPTION_REASON, DRIFTED, INITIALIZED, NodeClaim, NodePool
from nodesmith.api.meta import Condition
from nodesmith.api.pause import PauseConfigMap, pause_of
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.api.validation import pool_problems
from nodesmith.cluster.catalogue import InstanceType, OfferingKey, canonical
from nodesmith.cluster.pod_index import daemon_set_key
from nodesmith.cluster.pod_needs import pod_requests

EXPIRED = "Expired"
NODE_POOL_DRIFTED = "NodePoolDrifted"
REQUIREMENTS_DRIFTED = "RequirementsDrifted"
INSTANCE_TYPE_NOT_FOUND = "InstanceTypeNotFound"
HASH_DISPUTED = "HashDisputed"
DAEMON_SET_DRIFTED = "DaemonSetDrifted"
CATALOGUE_MAY_LAG = timedelta(hours=1)  # a younger claim's type may be one that the catalogue has yet to list
# A pod made sooner came with the node, and lost a race for room that its replacement could lose too.
NEW_AFTER = timedelta(minutes=2)
PENDING_FOR = timedelta(minutes=1)  # the scheduler may yet make room by preemption


def expires_at(claim: NodeClaim) -> datetime | None:
    lifetime, created = parse_time_limit(claim.spec.expire_after), claim.metadata.creation_timestamp
    return None if lifetime is None or created is None else created + lifetime


def deleted_for_age_at(
    claim: NodeClaim, pool: NodePool | None, switch: PauseConfigMap | None, now: datetime
) -> datetime | None:
    """When an expired claim is deleted, or None during a pause without end.

    Neither a pause nor a grace keeps a node that has never worked.
    """
    due = expires_at(claim)
    if due is None or not claim.status.is_true(INITIALIZED):
        return due
    due += pool_settings(pool).expiry_grace or timedelta(0)
    if paused := pause_of(switch, claim.pool_name, now):
        return paused.until and max(due, paused.until)
    return due


def has_time_for_successors(claim: NodeClaim, now: datetime | None = None) -> bool:
    """Whether the claim goes for its age or in a move, and not because its instance is about to.

    Give `now` for a claim that may not be deleted yet.
    """
    deleted, due = claim.metadata.deletion_timestamp or now, expires_at(claim)
    voluntary = keys.MOVE in claim.metadata.annotations or bool(deleted and due and due <= deleted)
    return voluntary and keys.INTERRUPTED not in claim.metadata.annotations


def expiry_drift(claim: NodeClaim, pool: NodePool, now: datetime) -> Reason | None:
    """The drift of an expired claim whose pool has an `expiry-grace`, and so replaces it as a drifted one."""
    due = expires_at(claim)
    if due is None or now < due or pool_settings(pool).expiry_grace is None:
        return None
    return Reason(EXPIRED, f"it is older than its expireAfter, {claim.spec.expire_after}", f"nodeclaim/{claim.name}")


@dataclass(frozen=True)
class DriftCriteria:
    """What a pool's claims are held to."""

    pool: NodePool
    hash: str
    """Computed, because the pool's annotation lags behind an edit, while a new claim's does not."""
    requirements: tuple[Requirement, ...]
    disputed_hash: str | None = None
    """A claim with this hash is not drifted unless it can be seen to differ from the template."""


def drift_criteria(pool: NodePool) -> DriftCriteria | None:
    """The pool's criteria, or None if it is invalid: nothing that it could launch would meet them."""
    if pool_problems(pool):
        return None
    computed = pool_hash(pool)
    return DriftCriteria(pool, computed, canonical(pool.spec.template.spec.requirements), disputed_hash(pool, computed))


def disputed_hash_warning(pool: NodePool, claims: Iterable[NodeClaim]) -> Reason | None:
    """A warning if some of the pool's claims escape drift only because its hash is disputed."""
    criteria = drift_criteria(pool)
    if criteria is None or not (count := sum(_is_exempt(claim, criteria) for claim in claims)):
        return None
    message = (
        f"Karpenter left the hash {criteria.disputed_hash} on nodepool {pool.name}, but its template hashes to "
        f"{criteria.hash}. The nodeclaims with the first hash that still match the template, {count} in all, "
        "are not treated as drifted"
    )
    fix = f"to replace them, edit the template or remove the annotation {keys.TAKEOVER} from the pool"
    return Reason(HASH_DISPUTED, message, _ref(pool), fix=fix)


def offered(types: Iterable[InstanceType]) -> frozenset[OfferingKey]:
    """The keys of all the offerings, available or not, since a shortage is no drift."""
    return frozenset(type_.key(offering) for type_ in types for offering in type_.offerings)


def drift(
    claim: NodeClaim, criteria: DriftCriteria, catalogue: Set[OfferingKey], providers_own: Reason | None, now: datetime
) -> Reason | None:
    """The first reason why the claim has drifted. `catalogue` is empty if it is not known."""
    return (
        _template_drift(claim, criteria)
        or _requirements_drift(claim, criteria)
        or _catalogue_drift(claim, catalogue, now)
        or providers_own
        or expiry_drift(claim, criteria.pool, now)
    )


def recorded_drift(claim: NodeClaim) -> Reason | None:
    """What the claim's condition says."""
    condition = claim.status.condition(DRIFTED)
    return Reason(condition.reason, condition.message) if condition and claim.status.is_true(DRIFTED) else None


def with_drift(claim: NodeClaim, verdict: Reason | None, now: datetime) -> NodeClaim:
    """The claim as it would be once the verdict was recorded."""
    conditions = [condition for condition in claim.status.conditions if condition.type != DRIFTED]
    if verdict:
        recorded = claim.status.condition(DRIFTED)
        since = recorded.last_transition_time if recorded and recorded.status == TRUE else now
        conditions.append(Condition(DRIFTED, TRUE, verdict.code, verdict.message, since))
    return replace(claim, status=replace(claim.status, conditions=tuple(conditions)))


def _template_drift(claim: NodeClaim, criteria: DriftCriteria) -> Reason | None:
    pool, stamp = criteria.pool, claim.metadata.annotations
    if stamp.get(keys.POOL_HASH_VERSION) != HASH_VERSION:
        # The hash is about to be migrated, and the condition is all that keeps that from forgiving the drift.
        migrating = pool.metadata.annotations.get(keys.POOL_HASH_VERSION) != HASH_VERSION
        return recorded_drift(claim) if migrating else None
    if stamp.get(keys.POOL_HASH, criteria.hash) == criteria.hash or _is_exempt(claim, criteria):
        return None
    # A claim does not record which of its labels came from the template.
    what = ", ".join(_differences(claim, pool)) or "its hash differs, as when a label or annotation is removed"
    return Reason(NODE_POOL_DRIFTED, f"the template of nodepool {pool.name} has changed: {what}", _ref(pool))


def _is_exempt(claim: NodeClaim, criteria: DriftCriteria) -> bool:
    stamp = claim.metadata.annotations.get(keys.POOL_HASH, "")
    return stamp == criteria.disputed_hash and not any(_differences(claim, criteria.pool))


def _differences(claim: NodeClaim, pool: NodePool) -> Iterator[str]:
    meta, wanted, had = pool.spec.template.metadata, pool.spec.template.spec, claim.spec
    for noun, entries, present in (
        ("label", meta.labels, claim.metadata.labels),
        ("annotation", meta.annotations, claim.metadata.annotations),
    ):
        yield from (f"{noun} {key}" for key, value in sorted((entries or {}).items()) if present.get(key) != value)
    for noun, new, old in (
        ("taint", wanted.taints, had.taints),
        ("startup taint", wanted.startup_taints, had.startup_taints),
    ):
        yield from (f"{noun} {key}" for key in sorted({taint.key for taint in set(new or ()) ^ set(old or ())}))
    if wanted.node_class_ref != had.node_class_ref:
        yield "nodeClassRef"
    if parse_time_limit(wanted.expire_after) != parse_time_limit(had.expire_after):
        yield "expireAfter"
    if parse_time_limit(wanted.termination_grace_period) != parse_time_limit(had.termination_grace_period):
        yield "terminationGracePeriod"


def _requirements_drift(claim: NodeClaim, criteria: DriftCriteria) -> Reason | None:
    labels = claim.metadata.labels
    for requirement in criteria.requirements:
        key, pool = requirement.key, criteria.pool
        # Karpenter takes the EBS driver's key for the usual one, and leaves it off its claims.
        if not requirement.admits(value := labels.get(key, labels.get(keys.ZONE) if key == keys.EBS_ZONE else None)):
            has = f"no label {key}" if value is None else f"the label {key}={value}"
            message = f"it has {has}, and nodepool {pool.name} requires {requirement}"
            return Reason(REQUIREMENTS_DRIFTED, message, _ref(pool))
    return None


def _catalogue_drift(claim: NodeClaim, catalogue: Set[OfferingKey], now: datetime) -> Reason | None:
    labels, created = claim.metadata.labels, claim.metadata.creation_timestamp
    own = OfferingKey.of(labels)
    if own in catalogue or not (catalogue and all(own) and created and now - created > CATALOGUE_MAY_LAG):
        return None
    if own.capacity_type == keys.RESERVED and own._replace(capacity_type=keys.ON_DEMAND) in catalogue:
        return None  # when its reservation ends, an instance runs on as on-demand
    ref = claim.class_ref
    message = f"{ref.kind} {ref.name} no longer offers {own.instance_type} as {own.capacity_type} in {own.zone}"
    return Reason(INSTANCE_TYPE_NOT_FOUND, message, f"{ref.kind.lower()}/{ref.name}")


def _ref(pool: NodePool) -> str:
    return f"nodepool/{pool.name}"


def refusing_node(pod: Pod) -> str:
    """The name of the node that has refused this DaemonSet pod, if it is one."""
    waits = pod.unschedulable and daemon_set_key(pod) and not (pod.deleting or pod.status.nominated_node_name)
    return pod.pinned_node if waits else ""


def daemon_set_drift(
    claim: NodeClaim, pool: NodePool, node: Node, residents: Sequence[Pod], waiting: Iterable[Pod], now: datetime
) -> Reason | None:
    """The drift of a node that is too small for a new DaemonSet pod. `waiting` are those that it has refused."""
    initialized, recorded = claim.status.condition(INITIALIZED), recorded_drift(claim)
    if not (pool_settings(pool).drift_on_daemonsets and initialized and claim.status.is_true(INITIALIZED)):
        return None
    if recorded and recorded.code == DAEMON_SET_DRIFTED and claim.status.condition(DISRUPTION_REASON):
        return recorded  # its own drain makes room, which is no reason to stop halfway
    since, allocatable = initialized.last_transition_time or now, readable_resources(node.status.allocatable)
    for pod in sorted(waiting, key=lambda pod: pod.key):
        if since + NEW_AFTER <= (pod.metadata.creation_timestamp or now) <= now - PENDING_FOR:
            wanted = pod_requests(pod.spec, pod.status)
            used = [pod_requests(own.spec, own.status) for own in residents if not (own.finished or own.deleting)]
            total = {r: amount + sum(requests.get(r, 0) for requests in used) for r, amount in wanted.items()}
            # A device that the node lacks altogether would be no reason to buy another type.
            short = [r for r in wanted if 0 < allocatable.get(r, 0) < total[r]]
            if short and (owner := pod.controller):
                name = f"{pod.metadata.namespace}/{owner.name}"
                message = f"it has too little {short[0]} for DaemonSet {name}"
                return Reason(DAEMON_SET_DRIFTED, message, f"daemonset/{name}")
    return None


def takeover_annotation(pool: NodePool, now: datetime) -> dict[str, str]:
    """The annotation to write along with the hash, the first time. Later on it is already there."""
    if keys.TAKEOVER in pool.metadata.annotations:
        return {}
    return TAKEOVER.entry(Takeover(1, _taken_over_at(pool, now), _dispute(pool)))


def grace_ends(pool: NodePool, now: datetime) -> datetime | None:
    """The end of the takeover's grace, until which no consolidation evicts the pool's pods."""
    began = record.taken_over_at if (record := _record(pool)) else _taken_over_at(pool, now)
    ends = began and began + pool_settings(pool).takeover_grace
    return ends if ends and ends > now else None


def disputed_hash(pool: NodePool, computed: str) -> str | None:
    """Karpenter's hash of the pool, if it differed from ours at the takeover and the template has not changed since.

    Either the template was edited while no controller ran, or the two hash it differently.
    """
    dispute = record.disputed_hash if (record := _record(pool)) else _dispute(pool)
    return dispute.found if dispute and dispute.computed == computed else None


def _record(pool: NodePool) -> Takeover | None:
    return (TAKEOVER.read(pool) or Takeover(1)) if TAKEOVER.key in pool.metadata.annotations else None


def _taken_over_at(pool: NodePool, now: datetime) -> datetime | None:
    return now.replace(microsecond=0) if keys.POOL_HASH in pool.metadata.annotations else None


def _dispute(pool: NodePool) -> HashDispute | None:
    stamp = pool.metadata.annotations
    if stamp.get(keys.POOL_HASH_VERSION) == HASH_VERSION and (found := stamp.get(keys.POOL_HASH)):
        with suppress(ValueError):  # a template that cannot be hashed drifts nothing
            if (computed := pool_hash(pool)) != found:
                return HashDispute(found, computed)
    return None
