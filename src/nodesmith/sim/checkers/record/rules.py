"""The user's own rules, read straight from the objects."""

import json
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from math import inf
from zoneinfo import ZoneInfo

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import parse_duration, parse_time_limit
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodSpec
from nodesmith.api.core.quantity import NODES, PODS, readable_resources
from nodesmith.api.core.selectors import satisfied
from nodesmith.api.core.taints import PREFER_NO_SCHEDULE, tolerated
from nodesmith.api.cron import parse_schedule
from nodesmith.api.karpenter import INITIALIZED, Budget, NodeClaim, NodePool

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
ROUNDING = timedelta(seconds=2)  # the API keeps times in whole seconds
_DEFAULT_MINUTES = {"drain-timeout": 10, "initialize-timeout": 15, "takeover-grace": 60}


def setting(pool: NodePool | None, name: str) -> str:
    return pool.metadata.annotations.get(keys.OWN_PREFIX + name, "").strip() if pool else ""


def timeout(pool: NodePool | None, name: str) -> timedelta:
    given = parse_time_limit(setting(pool, name))
    return timedelta(minutes=_DEFAULT_MINUTES[name]) if given is None else given


def node_fee(pool: NodePool | None) -> float:
    return dollars(pool, "node-fee") or 0.0


def node_limit(pool: NodePool) -> float:
    return readable_resources(pool.spec.limits).get(NODES, inf)


def grace(pod: Pod) -> timedelta:
    return timedelta(seconds=pod.spec.termination_grace_period_seconds)


def requests_of(spec: PodSpec) -> Counter[str]:
    """The requests of the pod's containers, and a pod slot."""
    total = Counter({PODS: 1})
    for container in spec.containers:
        total.update(readable_resources(container.resources.requests))
    return total


def tolerates_node(spec: PodSpec, node: Node) -> bool:
    return all(taint.effect == PREFER_NO_SCHEDULE or tolerated(taint, spec.tolerations) for taint in node.spec.taints)


def selects_node(pod: Pod, node: Node) -> bool:
    labels, required = node.metadata.labels, pod.spec.affinity.node_affinity.required
    terms = required.node_selector_terms if required else ()
    by_affinity = not terms or any(satisfied(t.match_expressions, labels) and not t.match_fields for t in terms)
    return by_affinity and pod.spec.node_selector.items() <= labels.items()


def is_plain(pod: Pod) -> bool:
    """Whether nothing but a node's labels, taints and room, and its containers' requests, decide where it may run."""
    spec = pod.spec
    hard = any(spread.when_unsatisfiable == "DoNotSchedule" for spread in spec.topology_spread_constraints)
    ports = any(port.host_port for container in spec.containers for port in container.ports)
    affinities = spec.affinity.pod_affinity.required or spec.affinity.pod_anti_affinity.required
    more = spec.resources or spec.overhead or any(container.resources.requests for container in spec.init_containers)
    return not (hard or ports or affinities or more or spec.resource_claims or pod.claim_keys)


def undisruptable(pod: Pod, now: datetime) -> bool:
    return not pod.deleting and asks_not_to_be_disrupted(pod, now)


def asks_not_to_be_disrupted(pod: Pod, now: datetime) -> bool:
    value = pod.metadata.annotations.get(keys.DO_NOT_DISRUPT)
    if value is None or pod.finished:
        return False
    lasts = parse_time_limit(value)
    return value == "true" or (lasts is not None and now < (pod.status.start_time or now) + lasts)


def pause_end(entry: str) -> datetime:
    try:
        return datetime.fromisoformat(json.loads(entry)["until"])
    except (ValueError, LookupError, TypeError):
        return datetime.max.replace(tzinfo=UTC)


def dollars(pool: NodePool | None, name: str) -> float | None:
    try:
        return amount if 0 <= (amount := float(setting(pool, name))) < inf else None
    except ValueError:
        return None


def overdue(claim: NodeClaim, pool: NodePool | None, now: datetime) -> bool:
    """Whether the claim has expired, and is past any grace."""
    grace = parse_time_limit(setting(pool, "expiry-grace")) if claim.status.is_true(INITIALIZED) else None
    return expired(claim, now - (grace or timedelta()))


def expired(claim: NodeClaim, now: datetime) -> bool:
    life, born = parse_time_limit(claim.spec.expire_after), claim.metadata.creation_timestamp
    return life is not None and born is not None and now >= born + life


def forced_end(claim: NodeClaim) -> datetime | None:
    """When a deleted claim's pods must be gone, whatever protects them."""
    period, deleted = parse_time_limit(claim.spec.termination_grace_period), claim.metadata.deletion_timestamp
    if stamp := claim.metadata.annotations.get(keys.TERMINATION_TIMESTAMP):
        with suppress(ValueError):
            return datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S%z")
    return deleted + period if deleted and period is not None else None


def allowed_disruptions(pool: NodePool, reason: str, nodes: int, now: datetime) -> float:
    try:
        return min((_allows(b, reason, nodes, now, _zone(pool)) for b in pool.spec.disruption.budgets), default=inf)
    except ValueError:
        return 0


def _zone(pool: NodePool) -> tzinfo:
    try:
        return ZoneInfo(name) if (name := setting(pool, "time-zone")) else UTC
    except (LookupError, ValueError, OSError):
        return UTC


def _allows(budget: Budget, reason: str, nodes: int, now: datetime, zone: tzinfo) -> float:
    count = -(-int(budget.nodes[:-1]) * nodes // 100) if budget.nodes.endswith("%") else int(budget.nodes)
    opened = parse_schedule(budget.schedule).last_by(now, zone) if budget.schedule else None
    active = opened is None or now < opened + parse_duration(budget.duration or "")
    return count if active and (budget.reasons is None or reason in budget.reasons) else inf


def node_is_protected(node: Node | None) -> bool:
    return node is not None and node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true"


def comes_back(pod: Pod) -> bool:
    """Whether anything is known to make the pod again. A Job does so only while it can afford the failure."""
    if (owner := pod.controller) is None:
        return pod.detached_from is not None
    is_job = (owner.api_version, owner.kind) == (kinds.JOB.api_version, kinds.JOB.name)
    return is_job or pod.spec.restart_policy != "Never"
