"""Whether a running move must roll back, because a blocker has appeared or its plan no longer applies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, UNDERUTILIZED
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.blockers import CancellingRule, Cancels, rows_for
from nodesmith.planning.rules.budgets import allowance
from nodesmith.planning.rules.candidates import DisruptionMethod, SourceNode
from nodesmith.planning.rules.lost_work import JobLookup, losses, may_be_lost, runs_to_completion

_OBJECTION = "Objection"


class Cancellation(NamedTuple):
    """Why a running move rolls back."""

    code: str
    message: str
    backs_off: bool
    """Whether its sources are then left alone for a while."""


def cancellation(move: Move, sources: Sequence[SourceNode], job_of: JobLookup) -> Cancellation | None:
    """Returns why the move may no longer remove its sources. Give each with all the pods that it has now."""
    lost, when = _lost_work(move, sources, job_of), [Cancels.AT_ANY_TIME]
    when += () if move.evicting else [Cancels.BEFORE_EVICTING]
    for source in sources:
        if stop := stop_order(move, source):
            return Cancellation(stop.code, stop.message, backs_off=False)
        name, pool = source.node_object.name, source.claim.pool_name
        blockers = _blockers(move, replace(source, lost_work=lost[name].copy), when)
        worded = (row.rollback_message.format(message=why.message, node=name, pool=pool) for row, why in blockers)
        if message := next(worded, "") or _outdated(move, source):
            return Cancellation(_OBJECTION, message, backs_off=move.evicting)  # it may be the move's own doing
    return None


def stop_order(move: Move, source: SourceNode) -> Reason | None:
    """Returns the pause or halted roll that the source is under. It is cheap enough to ask before each eviction."""
    return next((why for _, why in _blockers(move, source, [Cancels.AS_A_STOP_ORDER])), None)


def _blockers(move: Move, source: SourceNode, when: Sequence[Cancels]) -> Iterator[tuple[CancellingRule, Reason]]:
    for row in rows_for(_method_of(move, source), move.forced):
        if isinstance(row, CancellingRule) and row.cancels in when:
            yield from ((row, why) for why in row.find(source) if why)


def _method_of(move: Move, source: SourceNode) -> DisruptionMethod:
    """Returns the method that planned the move, or one that the same rows cancel."""
    if source.node_object.name in move.unready_sources:
        return DisruptionMethod.NOT_READY
    if move.reason == UNDERUTILIZED:
        return DisruptionMethod.UNDERUTILIZED
    if not move.waves:
        return DisruptionMethod.EMPTY
    return DisruptionMethod.DRIFTED if move.reason == DRIFTED else DisruptionMethod.NEARLY_EMPTY


def _outdated(move: Move, source: SourceNode) -> str:
    """Returns what has changed about the source that the move was planned on, if anything."""
    node, pool = source.node_object, source.pool
    if node.ready == (node.name in move.unready_sources):
        return f"node {node.name} is {'Ready again' if node.ready else 'not Ready'}"
    if move.reason == DRIFTED and not source.claim.status.is_true(DRIFTED):
        return f"node {node.name} is no longer drifted"
    if pool and not move.evicting and allowance(pool, move.reason, 1, source.now).nodes == 0:
        return f"nodepool {pool.name} no longer lets {move.reason} nodes go"
    stray = next((pod for pod in _workloads(source) if not _may_take(move, pod)), None)
    return f"pod {stray.key} has landed on node {node.name}" if stray else ""


def _lost_work(move: Move, sources: Sequence[SourceNode], job_of: JobLookup) -> dict[str, list[tuple[Pod, Reason]]]:
    """Returns by node the pods that the move would lose: newcomers, and those whose Jobs have used their retries."""
    pods = (pod for source in sources for pod in _workloads(source) if may_be_lost(pod) and _may_take(move, pod))
    waived = {source.node_object.name for source in sources if pool_settings(source.pool).consolidate_bare_pods}
    lost = defaultdict(list)
    evicted = {pod.metadata.uid for pod in move.awaiting_successor}  # their Jobs may know before the watch cache
    for pod, why in losses((pod for pod in pods if pod.metadata.uid not in evicted), job_of):
        if pod.spec.node_name not in waived:
            lost[pod.spec.node_name].append((pod, why))
    return lost


def _workloads(source: SourceNode) -> Iterator[Pod]:
    return (pod for pod in source.resident_pods if pod.is_workload and not pod.deleting)


def _may_take(move: Move, pod: Pod) -> bool:
    """Whether the move can take the pod, which may have come after it was planned."""
    if not move.waves or pod.spec.resource_claims:
        return False
    return move.reason == DRIFTED or not runs_to_completion(pod) or pod.metadata.uid in move.planned_pods
