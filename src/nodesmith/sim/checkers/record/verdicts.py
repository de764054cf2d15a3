"""Judgements of nodes' health and pools' sizes, which the checkers of several promises share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import MEMORY, NODES, parse_resources
from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED, NodePool
from nodesmith.sim.checkers.record.cluster import STALE, ClusterHistory, TrackedClaim
from nodesmith.sim.checkers.record.rules import ROUNDING, allowed_disruptions, dollars, is_plain, node_fee

NOT_READY_FOR = timedelta(hours=1)  # the hour that the docs promise
MICRODOLLARS = "microdollars an hour"
_LAUNCH_FAILURES_LAST = timedelta(hours=1)  # for this long, a failed launch may explain another choice of pool


def repair_blocker(record: ClusterHistory, claim: TrackedClaim) -> str:
    """Says why the claim may not be repaired now, or returns ""."""
    now, pool = record.now, claim.pool_name
    bad = list(_bad_conditions(claim))
    if not record.gates.node_repair:
        return "the gate NodeRepair is off"
    if not bad:
        return "its node is healthy"
    if (due := min(since + limit for since, limit in bad)) > now:
        return f"its repair is not due until {due:%H:%M:%S}"
    if record.known_paused(pool):
        return "its pool is paused"
    return too_many_unhealthy(record, pool)


def removal_blocker(record: ClusterHistory, claim: TrackedClaim) -> str:
    """Says why the claim may not be removed now for being NotReady, or returns ""."""
    now, name = record.now, claim.pool_name
    if claim.unready_since is None:
        return "its node is Ready"
    if (due := max(claim.unready_since, record.started_at) + NOT_READY_FOR) > now + ROUNDING:
        return f"its hour of being NotReady lasts until {due:%H:%M:%S}"
    if record.known_paused(name):
        return "its pool is paused"
    pools = record.recent_pools(name)
    if pools and not any(any(budgets_at(record, pool, at)) for pool in pools for at in (now - STALE, now)):
        return "its pool's budget is 0"
    if record.node_known_protected(claim.node) or any(map(record.pod_known_protected, record.pods_on(claim.node))):
        return "it or a pod on it has do-not-disrupt"
    if volume_claim := local_volume_on(record, claim):
        return f"the volume of {volume_claim} is on it"
    for other in record.claims_in(name):
        if other is not claim and other.removed_unready and other.node and record.runs(other):
            return f"{other} is still going for the same cause"
    return too_many_unhealthy(record, name)


def too_many_unhealthy(record: ClusterHistory, pool: str) -> str:
    """Says so if over a fifth of the pool has been unhealthy for long enough for the controller to know."""
    peers = [other for other in record.by_uid.values() if pool in ("", other.pool_name)]
    nodes = sum(other.node is not None or other.node_gone_at >= record.known_until for other in peers)
    # The controller does not know of a node whose launch went unreported.
    known = (other for other in peers if other.latest.status.provider_id and record.exists(other))
    unhealthy = sum(any(since < record.known_until for since, _ in _bad_conditions(o)) for o in known)
    return f"{unhealthy} of the {nodes} nodes of its pool are unhealthy" if unhealthy > fifth_of(nodes) else ""


def is_unhealthy(claim: TrackedClaim) -> bool:
    return any(_bad_conditions(claim))


def fifth_of(nodes: int) -> int:
    return -(-nodes // 5)


def _bad_conditions(claim: TrackedClaim) -> Iterator[tuple[datetime, timedelta]]:
    """Yields when each bad condition of the node began, and for how long it is tolerated."""
    for condition in claim.node.status.conditions if claim.node else ():
        if (period := claim.repair_after.get((condition.type, condition.status))) is not None:
            yield condition.last_transition_time or claim.seen_at, period


def budgets_at(record: ClusterHistory, pool: NodePool, at: datetime) -> list[float]:
    nodes = max(1, len(record.claims_in(pool.name)))
    return [allowed_disruptions(pool, reason, nodes, at) for reason in (EMPTY, DRIFTED, UNDERUTILIZED)]


def local_volume_on(record: ClusterHistory, claim: TrackedClaim) -> str:
    """Names a volume claim that outlives its pod, and whose volume only this node can reach."""
    host = claim.node.metadata.labels.get(keys.HOSTNAME) if claim.node else None
    for key, pvc in record.volume_claims.items():
        ephemeral = pvc.controller is not None and pvc.controller.kind == "Pod"
        if not ephemeral and record.domains_of(key, keys.HOSTNAME) == {host}:
            return f"persistentvolumeclaim {key}"
    return ""


def limits_of(pool: NodePool) -> dict[str, int]:
    most = dollars(pool, "hourly-limit")
    try:
        return parse_resources(pool.spec.limits) | ({} if most is None else {MICRODOLLARS: round(most * 1e6)})
    except ValueError:
        return {}


def usage_of(record: ClusterHistory, claims: Iterable[TrackedClaim]) -> Counter[str]:
    usage: Counter[str] = Counter()
    for claim in claims:
        machine = record.machines[claim.uid]
        price = machine.price + node_fee(record.pool_of(claim))
        real = {MEMORY: machine.memory.capacity} if machine.memory else {}
        usage.update({**machine.instance.capacity, **real, NODES: 1, MICRODOLLARS: round(price * 1e6)})
    return usage


def running_claims(record: ClusterHistory, pool: str) -> list[TrackedClaim]:
    return [claim for claim in record.claims_in(pool) if claim.deleted_at is None and record.runs(claim)]


def is_over_limit(record: ClusterHistory, pool: NodePool) -> bool:
    usage = usage_of(record, running_claims(record, pool.name))
    return any(usage[resource] > most for resource, most in limits_of(pool).items())


def same_type_would_do(record: ClusterHistory, pool: NodePool, claim: TrackedClaim) -> bool:
    """Whether a node like this one would do in its place, as far as can be told without a planner."""
    node, template = claim.node, pool.spec.template.spec
    pods = [pod for pod in record.pods_on(node) if pod.is_workload]
    if node is None or not pods or is_over_limit(record, pool) or record.needs_changed_at > claim.seen_at:
        return False
    same_taints = (template.taints or ()) == (claim.latest.spec.taints or ())
    if not same_taints or record.launch_failed_at > record.now - _LAUNCH_FAILURES_LAST:
        return False
    labels = node.metadata.labels
    in_catalogue = labels.get(keys.CAPACITY_TYPE) != keys.RESERVED and record.machines[claim.uid].list_price
    allowed = all(r.admits(labels.get(r.key)) and not r.min_values for r in template.requirements)
    free = all(is_plain(pod) and not _has_preferences(pod) for pod in pods)
    return bool(in_catalogue and allowed and free)


def _has_preferences(pod: Pod) -> bool:
    affinity = pod.spec.affinity
    preferred = affinity.node_affinity.preferred, affinity.pod_affinity.preferred, affinity.pod_anti_affinity.preferred
    return any(preferred) or bool(pod.spec.topology_spread_constraints)


def recent_replicas(record: ClusterHistory, claim: TrackedClaim) -> list[int]:
    return [pool.spec.replicas for pool in record.recent_pools(claim.pool_name) if pool.spec.replicas is not None]


def static_members(record: ClusterHistory, pool: str) -> list[TrackedClaim]:
    """The claims that count as a static pool's replicas. A replacement counts once its source has gone."""
    claims = [claim for claim in record.claims_in(pool) if claim.deleted_at is None]
    running = {claim.move.id for claim in claims if claim.move}
    return [claim for claim in claims if claim.replaces not in running]
