"""What can happen after a move was planned that takes away its point or its right."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import NEVER
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, UNDERUTILIZED, NodeClaim
from nodesmith.api.pause import pause_of
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.controllers.disruption.owners import owner_of
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback, RunningMove
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.placement.demand import LEAD_TIME
from nodesmith.planning.rules.budgets import allowance
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.eviction import do_not_disrupt, pdb_refusal, termination_deadline
from nodesmith.planning.rules.lost_work import drift_waits_until, losses, may_be_lost, runs_to_completion
from nodesmith.planning.rules.rolls import halt_of


def stop_order(ctx: Context, move: RunningMove, claim: NodeClaim) -> Reason | None:
    """A pause, a refusal or a halted roll that the source's pool is under. None is the source's fault."""
    pool, switch = (
        ctx.store.get(kinds.NODE_POOL, claim.pool_name),
        ctx.store.get(kinds.PAUSE_CONFIG_MAP, kinds.PAUSE_CONFIG_MAP.only),
    )
    stop = pause_of(switch, claim.pool_name, ctx.clock.now()) or ctx.refusal_of(claim.pool_name)
    return stop or (halt_of(pool) if pool and move.plan.waves else None)


def objection(ctx: Context, move: RunningMove, claim: NodeClaim, node: Node) -> str:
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


def _may_join(move: RunningMove, pod: Pod) -> bool:
    """Whether the move can take the pod, which may have come after it was planned."""
    if not move.plan.waves or pod.spec.resource_claims:
        return False
    return move.plan.reason == DRIFTED or not runs_to_completion(pod) or pod.metadata.uid in move.planned_pods


def work_at_risk(ctx: Context, move: RunningMove) -> Reason | None:
    """A pod that the move would lose after all: a newcomer, or one whose Job has used its retries meanwhile."""
    store, now = ctx.store, ctx.clock.now()
    evicted = {debt.pod.metadata.uid for debt in move.debts.open}  # their Jobs may know of that before the store
    pods = (p for name in move.sources for p in store.pods_on(name) if may_be_lost(p) and p.metadata.uid not in evicted)
    for pod, why in losses((p for p in pods if p.is_workload and not p.deleting), partial(store.get, kinds.JOB)):
        claim = move.sources[pod.spec.node_name]
        waived = pool_settings(store.get(kinds.NODE_POOL, claim.pool_name)).consolidate_bare_pods
        if not waived and (move.plan.reason != DRIFTED or drift_waits_until(claim, pod, now)):
            return why
    return None


def free_to_go(ctx: Context, book: MoveRegistry, move: RunningMove, names: Iterable[str]) -> list[str]:
    """Those of the drained sources that can be deleted now.

    A pod that came back goes down with its node, past the Eviction API. So only one replica goes at a time, and only
    while its PDB has room. Two on one node never can, and that raises Rollback.
    """
    if move.plan.forced or not move.returned:
        return list(names)
    closing = {name for other in book.moves.values() for name in other.closing}
    deleted = (claim for claim in ctx.store.all(kinds.NODE_CLAIM) if claim.deleting)
    closing |= {claim.status.node_name for claim in deleted if not _is_held_up(ctx, claim)}
    going_down = {owner_of(pod) for name in closing for pod in _clinging(ctx, name)}
    free = []
    for name in names:
        pods = _clinging(ctx, name)
        owners = Counter(map(owner_of, pods))
        if twin := next((pod for pod in pods if owners[owner_of(pod)] > 1), None):
            raise Rollback(
                "CameBack", f"pod {twin.key} and its twin both came back, and would go down together", node=name
            )
        if going_down.isdisjoint(owners) and not any(pdb_refusal(pod, ctx.store.all(kinds.PDB)) for pod in pods):
            going_down.update(owners)
            free.append(name)
    return free


def _is_held_up(ctx: Context, claim: NodeClaim) -> bool:
    """Whether a pod keeps the deleted claim's node, and so the pods that cling to it, running for a good while yet."""
    soon, deadline = ctx.clock.now() + LEAD_TIME, termination_deadline(claim)
    pods = (pod for pod in ctx.store.pods_on(claim.status.node_name) if not pod.deleting)
    return (deadline is None or deadline > soon) and any(do_not_disrupt(pod, soon) for pod in pods if pod.is_workload)


def _clinging(ctx: Context, node_name: str) -> list[Pod]:
    pods = ctx.store.pods_on(node_name)
    return [
        pod for pod in pods if pod.is_workload and pod.controller and tolerates_disruption(pod) and not pod.deleting
    ]
