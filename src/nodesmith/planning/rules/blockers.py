"""The one table of blockers: the rules that keep a node, wherever its pods might go.

The planner, the running move, `plan` and `explain` all read it. To add a blocker, write a function that yields its
reasons, give it a row in `BLOCKERS`, and add its code to `api/reasons.py`. Budgets and a roll's pace are no rows: they
limit how many nodes go, and not which.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from functools import cache, partial
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.duration import NEVER, format_duration, parse_time_limit
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, NodePool
from nodesmith.api.pool_settings import PoolSettings, pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import DomainCountQuery
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.nodes.drift import grace_ends
from nodesmith.planning.pools import gate_refusal
from nodesmith.planning.rules.budgets import allowance
from nodesmith.planning.rules.candidates import (
    Candidate,
    DisruptionMethod,
    PlanFacts,
    SourceNode,
    deployments_on,
    stopping_or_annotated,
    with_affinity,
    with_claims,
)
from nodesmith.planning.rules.drain import OVERDUE_AFTER, keeps_its_name
from nodesmith.planning.rules.eviction import EvictionVerdict, do_not_disrupt
from nodesmith.planning.rules.lost_work import drift_waits_until
from nodesmith.planning.rules.records import running_backoff
from nodesmith.planning.rules.rollouts import rollout_blockers
from nodesmith.planning.rules.rolls import halt_of
from nodesmith.scheduling.rules import refusal_everywhere

Reasons = Iterable[Reason | None]
Subject = TypeVar("Subject", bound=SourceNode)


class Cancels(Enum):
    """When a blocker that appears later rolls a running move back."""

    AS_A_STOP_ORDER = auto()
    """Before the very next eviction. The move is not at fault, so its nodes get no back-off."""
    AT_ANY_TIME = auto()
    BEFORE_EVICTING = auto()


@dataclass(frozen=True)
class BlockerRule(Generic[Subject]):
    """A row of the table: one rule that keeps nodes."""

    find: Callable[[Subject], Reasons]
    methods: DisruptionMethod
    force_lifts: bool = False
    """Whether a drifted node's `terminationGracePeriod` overrides it."""
    in_depth: bool = False
    """Whether only `plan` and `explain` ask it, since it never keeps a node by itself."""


@dataclass(frozen=True)
class CancellingRule(BlockerRule[SourceNode]):
    """A row that also cancels a running move, and so reads only what a running move knows."""

    cancels: Cancels = Cancels.AT_ANY_TIME
    rollback_message: str = "{message}"


def _node_annotation(source: SourceNode) -> Reasons:
    if is_annotated(node := source.node_object):
        message = f"node {node.name} has the annotation {keys.DO_NOT_DISRUPT}: true"
        yield Reason("DoNotDisrupt", message, f"node/{node.name}", fix="remove the annotation")


def _pause(source: SourceNode) -> Reasons:
    yield source.pause


def _zonal_shift(candidate: Candidate) -> Reasons:
    if (offering := candidate.cluster.offering_of(candidate.node)) and offering.shifted:
        message = f"the cluster is shifted away from {offering.zone}, where nothing is terminated until that ends"
        yield Reason("ZonalShift", message, f"node/{candidate.node.name}")


def _pod_annotations(source: SourceNode) -> Reasons:
    for pod in source.resident_pods:
        yield do_not_disrupt(pod, source.now)


def _protected_pods(candidate: Candidate) -> Reasons:
    """Yields for each pod the first that applies: its annotation, that it is still stopping, and its PDB."""
    pdbs, now = {verdict.pod.key: why for verdict, why in candidate.pdb_verdicts}, candidate.now
    for pod in candidate.resident_pods:
        pdb = pdbs.pop(pod.key, None)
        yield do_not_disrupt(pod, now) or _still_stopping(pod, now) or pdb
    yield from pdbs.values()


def _still_stopping(pod: Pod, now: datetime) -> Reason | None:
    if (due := pod.metadata.deletion_timestamp) and now < due + OVERDUE_AFTER and keeps_its_name(pod):
        message = f"pod {pod.key} is stopping, and its successor may need its place"
        return Reason("PodStopping", message, f"pod/{pod.key}", due if due > now else due + OVERDUE_AFTER)
    return None


def _hidden_pdbs(candidate: Candidate) -> Reasons:
    """Yields each pod's PDB, even behind its annotation, and what each of several PDBs would say alone."""
    for verdict, why in candidate.pdb_verdicts:
        yield why
        for pdb in verdict.pdbs if len(verdict.pdbs) > 1 else ():
            yield EvictionVerdict(verdict.pod, [pdb], verdict.now, verdict.settings).pdb_blocker


def _pinned_pods(candidate: Candidate) -> Reasons:
    return candidate.pinned


def _pinned_pods_unless_drifted(candidate: Candidate) -> Reasons:
    return () if candidate.drifted else candidate.pinned


def _missing_successor(candidate: Candidate) -> Reasons:
    yield candidate.plan.missing_successors.blocker(candidate.node)


def held_for_pod(candidate: Candidate) -> Reasons:
    """Yields that the node holds a place for a pod, which each move that a plan accepts may bring about."""
    if (pod := candidate.plan.pod_awaited_on(candidate.node)) is None:
        return
    if (owner := pod.controller) is None or pod.key in candidate.cluster.pods.all:
        yield Reason("HeldForPod", f"it holds a place for pod {pod.key}", f"pod/{pod.key}")
    else:
        key = f"{pod.metadata.namespace}/{owner.name}"
        message = f"it holds a place for a pod that {owner.kind} {key} has yet to create"
        yield Reason("HeldForPod", message, f"{owner.kind.lower()}/{key}")


def _observed_backoff(candidate: Candidate) -> Reasons:
    yield candidate.plan.node_backoffs.get(candidate.node.name)


def _static_gate(candidate: Candidate) -> Reasons:
    yield gate_refusal(candidate.pool, candidate.plan.policy)


def _may_recover(candidate: Candidate) -> Reasons:
    return candidate.plan.not_ready.blockers(candidate.node)


def _halted_roll(source: SourceNode) -> Reasons:
    yield halt_of(source.pool) if source.pool else None


def _recorded_backoff(candidate: Candidate) -> Reasons:
    if backoff := running_backoff(candidate.claim, candidate.now):
        message = f"a move was rolled back, because {backoff.cause}"
        fix = f"remove the claim's annotation {keys.BACKOFF} to try again now"
        yield Reason("Backoff", message, f"nodeclaim/{candidate.claim.name}", backoff.until, fix)


def _immovable_pods(candidate: Candidate) -> Reasons:
    for state in with_claims(candidate.node):
        yield immovable(candidate.cluster, state)


def _unknown_price(candidate: Candidate) -> Reasons:
    if (offering := candidate.cluster.offering_of(candidate.node)) is None:
        message = "its type, zone and capacity type are not in the catalogue"
        yield Reason("PriceUnknown", message, f"node/{candidate.node.name}")
    elif offering.guessed:
        message = f"{offering.capacity_type} prices could not be read, so no saving is certain"
        yield Reason("PriceUnknown", message, f"node/{candidate.node.name}", fix="see the controller's log for why")


def _takeover_grace(candidate: Candidate) -> Reasons:
    if until := grace_ends(candidate.pool, candidate.now):
        why = _of_pool(candidate.pool, "TakeoverGrace", "was taken over from Karpenter a short while ago")
        yield replace(why, until=until)


def _rollouts(candidate: Candidate) -> Reasons:
    index = candidate.cluster.pods.replica_sets
    return rollout_blockers(index, deployments_on(candidate.node), candidate.now) if index.mixed else ()


def _failed_successors(candidate: Candidate) -> Reasons:
    return candidate.plan.downtime.failures_on(candidate.node)


def _would_preempt(candidate: Candidate) -> Reasons:
    """Yields the lone pods of self-affine groups. Such a pod may start anywhere, but not while the old one stops."""
    cluster, own, labels = candidate.cluster, candidate.node, candidate.node.shape.labels
    for pod, query, counts in _self_affine_pods(own):
        if sum(counts.values()) == 1 and (key := query.key) in labels and cluster.pods.may_preempt(pod):
            near = (n for n in cluster.nodes.values() if n is not own and n.shape.labels.get(key) == labels[key])
            if any(other.pod.spec.priority < pod.spec.priority for node in near for other in node.workloads):
                message = f"pod {pod.key} would tie its successor to {key}={labels[key]}, where it may preempt"
                fix = "add a replica, or give it a priority class with preemptionPolicy: Never"
                yield Reason("NoSafeOrder", message, f"pod/{pod.key}", fix=fix)


def _lost_work(source: SourceNode) -> Reasons:
    return (why for _, why in source.lost_work())


def _unfinished_work(source: SourceNode) -> Reasons:
    for pod, why in source.lost_work():
        if until := drift_waits_until(source.claim, pod, source.now):
            yield replace(why, until=until)


def _inseparable_pods(candidate: Candidate) -> Reasons:
    """Yields one of the pods that require each other on a host and have no company elsewhere, so none can go first."""
    for pod, query, counts in _self_affine_pods(candidate.node):
        if query.per_host and len(counts) == 1 and sum(counts.values()) > 1:
            message = f"pod {pod.key} requires {query} on its host, so none of them can go first"
            return [Reason("NoSafeOrder", message, f"pod/{pod.key}", fix="set a terminationGracePeriod")]
    return ()


def _consolidation_off(source: SourceNode) -> Reasons:
    if (pool := source.pool) and pool.spec.replicas is not None:
        yield _of_pool(pool, "NodePoolStatic", "has replicas, and keeps its nodes")
    elif pool and pool.spec.disruption.consolidate_after == NEVER:
        yield _of_pool(pool, "ConsolidationOff", "has consolidateAfter: Never")


def _consolidation_policy(source: SourceNode) -> Reasons:
    yield from _consolidation_off(source)
    if (pool := source.pool) and pool.spec.disruption.consolidation_policy == "WhenEmpty":
        load = "has pods" if source.has_workloads else "keeps a buffer's room"
        yield _of_pool(pool, "OnlyWhenEmpty", f"has consolidationPolicy: WhenEmpty, and the node {load}")


def _consolidate_after(candidate: Candidate) -> Reasons:
    if not (candidate.consolidatable or candidate.consolidation_off):
        written = candidate.pool.spec.disruption.consolidate_after
        wait = written if (after := parse_time_limit(written)) is None else format_duration(after)
        what = f"waits until no pod has come to the node or left it for {wait}"
        yield _of_pool(candidate.pool, CONSOLIDATE_AFTER, what)


def _emptiness_settings(candidate: Candidate) -> Reasons:
    return () if candidate.drifted else (*_consolidation_off(candidate), *_consolidate_after(candidate))


CONSOLIDATE_AFTER = "ConsolidateAfter"
_EMPTY, _NOT_READY, _DRIFTED = DisruptionMethod.EMPTY, DisruptionMethod.NOT_READY, DisruptionMethod.DRIFTED
_CONSOLIDATION = DisruptionMethod.UNDERUTILIZED | DisruptionMethod.NEARLY_EMPTY
_DRAINS = _DRIFTED | _CONSOLIDATION | DisruptionMethod.EXCESS_REPLACEMENT
_MOVES = ~DisruptionMethod.SCALE_DOWN
_ALL = _MOVES | DisruptionMethod.SCALE_DOWN
_FORCEABLE = _EMPTY | _NOT_READY | _DRIFTED
_NOW_ANNOTATED = f"node {{node}} now has the annotation {keys.DO_NOT_DISRUPT}"
_NOW_OFF = "nodepool {pool} no longer lets Underutilized nodes go"

BLOCKERS: tuple[BlockerRule[Any], ...] = (
    BlockerRule(_consolidation_off, DisruptionMethod.SCALE_DOWN),
    CancellingRule(_node_annotation, _ALL, rollback_message=_NOW_ANNOTATED),
    CancellingRule(_pause, _MOVES, cancels=Cancels.AS_A_STOP_ORDER),
    BlockerRule(_zonal_shift, _MOVES),
    BlockerRule(_protected_pods, _MOVES, force_lifts=True),
    CancellingRule(_pod_annotations, _ALL, force_lifts=True),  # a running move waits for the other two
    BlockerRule(_pinned_pods_unless_drifted, _MOVES),
    BlockerRule(_missing_successor, _MOVES, force_lifts=True),
    BlockerRule(_hidden_pdbs, _ALL, force_lifts=True, in_depth=True),
    BlockerRule(held_for_pod, _MOVES),
    BlockerRule(_observed_backoff, _MOVES),
    BlockerRule(_static_gate, _NOT_READY),
    BlockerRule(_may_recover, _NOT_READY),
    CancellingRule(_halted_roll, _DRAINS, cancels=Cancels.AS_A_STOP_ORDER),
    BlockerRule(_recorded_backoff, _DRAINS),
    BlockerRule(_immovable_pods, _DRAINS),
    BlockerRule(_unknown_price, _CONSOLIDATION),
    BlockerRule(_takeover_grace, _CONSOLIDATION),
    BlockerRule(_rollouts, _CONSOLIDATION),
    BlockerRule(_pinned_pods, _CONSOLIDATION),
    BlockerRule(_failed_successors, _CONSOLIDATION),
    BlockerRule(_would_preempt, _CONSOLIDATION),
    CancellingRule(_lost_work, _CONSOLIDATION | _NOT_READY | DisruptionMethod.EXCESS_REPLACEMENT),
    CancellingRule(_unfinished_work, _DRIFTED),
    BlockerRule(_inseparable_pods, _DRIFTED, force_lifts=True),
    BlockerRule(_emptiness_settings, _EMPTY),
    BlockerRule(_consolidation_off, DisruptionMethod.NEARLY_EMPTY),
    CancellingRule(
        _consolidation_policy,
        DisruptionMethod.UNDERUTILIZED,
        cancels=Cancels.BEFORE_EVICTING,
        rollback_message=_NOW_OFF,
    ),
    BlockerRule(_consolidate_after, _CONSOLIDATION),
)
"""A node's reasons are given in this order, and each only once."""


@cache
def rows_for(method: DisruptionMethod, forced: bool, in_depth: bool = False) -> tuple[BlockerRule[Any], ...]:
    rows = (row for row in BLOCKERS if method in row.methods and (in_depth or not row.in_depth))
    return tuple(row for row in rows if not (forced and row.force_lifts))


def blockers_of(candidate: Candidate, method: DisruptionMethod, *, in_depth: bool = False) -> list[Reason]:
    """Returns every reason that keeps the method from taking the node."""
    rows = rows_for(method, candidate.forced and method in _FORCEABLE, in_depth)
    return [why for row in rows for why in row.find(candidate) if why]


def consolidation_switched_off(candidate: Candidate, method: DisruptionMethod) -> Reason | None:
    """Returns the pool's setting that rules the method out. The planner then spares itself the other rows."""
    find = _consolidation_policy if method is DisruptionMethod.UNDERUTILIZED else _consolidation_off
    return next(iter(find(candidate)), None)


def is_blocked_while_empty(candidate: Candidate) -> bool:
    """Whether an empty node has a blocker that is more than a wait for some pod or move."""
    reasons = blockers_of(candidate, DisruptionMethod.UNUSED_REPLACEMENT)
    return any(why.code not in ("HeldForPod", "SuccessorMissing", "Backoff") for why in reasons)


def outlasts_its_drift(plan: PlanFacts, node: NodeState) -> bool:
    """Whether a rule of the user's keeps a drifted node for the foreseeable future, so that pods may be sent to it."""
    cluster, coverage, claim, now = plan.cluster, plan.pdb_coverage, node.claim, plan.cluster.now
    pool, offering = cluster.pools.get(node.pool_name), cluster.offering_of(node)
    if pool is None or claim is None or allowance(pool, DRIFTED, 1, now).nodes == 0 or (offering and offering.shifted):
        return True
    forced = claim.spec.termination_grace_period is not None
    covered = () if forced else (state.pod for state in coverage.covered_on(node) if state.pod.is_workload)
    choice = PoolSettings(successor_first=pool_settings(pool).successor_first)
    verdicts = (EvictionVerdict(pod, coverage.of(pod), now, choice) for pod in covered)
    if any(verdict.is_lasting and not plan.successor_first.frees(verdict) for verdict in verdicts):
        return True
    # The rest is whatever would cancel its drift, were that the only move. Its Node may have yet to join.
    pods = [pod for pod in stopping_or_annotated(node) if pod.is_workload]
    lost_work = partial(plan.work_at_risk.losses, [node], alone=True)
    source = SourceNode(node.node or Node(), claim, pool, cluster.pause_of(pool.name), now, pods, lost_work=lost_work)
    return any(why for row in rows_for(_DRIFTED, forced) if isinstance(row, CancellingRule) for why in row.find(source))


def is_annotated(node: Node | None) -> bool:
    """Whether the node has the do-not-disrupt annotation."""
    return node is not None and node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true"


def immovable(cluster: Cluster, state: PodState) -> Reason | None:
    """Returns why no other node can be relied on to run the pod. A guess about devices must not cost it its place."""
    if (pod := state.pod).spec.resource_claims:
        message = f"pod {pod.key} claims devices through Dynamic Resource Allocation, which nodesmith does not plan for"
        return Reason("DynamicResources", message, f"pod/{pod.key}")
    return refusal_everywhere(cluster, state)


def _self_affine_pods(node: NodeState) -> Iterator[tuple[Pod, DomainCountQuery, dict[str, int]]]:
    """Yields the pods that their own affinity selects, each with how many such pods each domain has."""
    for state in with_affinity(node):
        for query in itertools.chain(*state.cls.needs.required.affinity):
            if tally := state.cls.counted_by.get(query):
                yield state.pod, query, tally.counts


def _of_pool(pool: NodePool, code: str, what: str) -> Reason:
    return Reason(code, f"nodepool {pool.name} {what}", f"nodepool/{pool.name}")
