"""What can happen after a move was planned that takes away its point or its right."""

from functools import partial

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import NEVER
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, UNDERUTILIZED, NodeClaim
from nodesmith.api.pause import pause_of
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.controllers.disruption.registry import RunnerState
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.rules.budgets import allowance
from nodesmith.planning.rules.eviction import do_not_disrupt
from nodesmith.planning.rules.lost_work import drift_waits_until, losses, may_be_lost, runs_to_completion
from nodesmith.planning.rules.rolls import halt_of


def stop_order(ctx: Context, move: RunnerState, claim: NodeClaim) -> Reason | None:
    """A pause, a refusal or a halted roll that the source's pool is under. None is the source's fault."""
    pool, switch = (
        ctx.store.get(kinds.NODE_POOL, claim.pool_name),
        ctx.store.get(kinds.PAUSE_CONFIG_MAP, kinds.PAUSE_CONFIG_MAP.only),
    )
    stop = pause_of(switch, claim.pool_name, ctx.clock.now()) or ctx.refusal_of(claim.pool_name)
    return stop or (halt_of(pool) if pool and move.plan.waves else None)


def objection(ctx: Context, move: RunnerState, claim: NodeClaim, node: Node) -> str:
    """Why the move may no longer remove this source, if there is a reason."""
    plan, pool, now = move.plan, ctx.store.get(kinds.NODE_POOL, claim.pool_name), ctx.clock.now()
    if node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true":
        return f"node {node.name} now has the annotation {keys.DO_NOT_DISRUPT}"
    if node.ready != move.were_ready[node.name]:
        return f"node {node.name} is {'Ready again' if node.ready else 'not Ready'}"
    if plan.reason == DRIFTED and not claim.status.is_true(DRIFTED):
        return f"node {node.name} is no longer drifted"
    if pool is not None and not move.evicting:
        switched_off = plan.reason == UNDERUTILIZED and pool.spec.disruption.consolidate_after == NEVER
        if switched_off or allowance(pool, plan.reason, 1, now).nodes == 0:
            return f"nodepool {pool.name} no longer lets {plan.reason} nodes go"
    for pod in ctx.store.pods_on(node.name):
        if not plan.forced and (why := do_not_disrupt(pod, now)):
            return why.message
        if pod.is_workload and not pod.deleting and not _may_join(move, pod):
            return f"pod {pod.key} has landed on node {node.name}"
    return ""


def _may_join(move: RunnerState, pod: Pod) -> bool:
    """Whether the move can take the pod, which may have come after it was planned."""
    if not move.plan.waves or pod.spec.resource_claims:
        return False
    return move.plan.reason == DRIFTED or not runs_to_completion(pod) or pod.metadata.uid in move.planned_pods


def work_at_risk(ctx: Context, move: RunnerState) -> Reason | None:
    """A pod that the move would lose after all: a newcomer, or one whose Job has used its retries meanwhile."""
    store, now = ctx.store, ctx.clock.now()
    evicted = {e.predecessor.metadata.uid for e in move.expected}  # their Jobs may know of that before the store
    pods = (p for name in move.sources for p in store.pods_on(name) if may_be_lost(p) and p.metadata.uid not in evicted)
    for pod, why in losses((p for p in pods if p.is_workload and not p.deleting), partial(store.get, kinds.JOB)):
        claim = move.sources[pod.spec.node_name]
        waived = pool_settings(store.get(kinds.NODE_POOL, claim.pool_name)).consolidate_bare_pods
        if not waived and (move.plan.reason != DRIFTED or drift_waits_until(claim, pod, now)):
            return why
    return None
