"""Pods that tolerate the disruption taint and came back to a source. They go down with it, past the Eviction API."""

from collections import Counter

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import NodeClaim
from nodesmith.controllers.disruption.owners import owner_of
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback, RunnerState
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.placement.demand import LEAD_TIME
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.eviction import EvictionVerdict, do_not_disrupt, termination_deadline


def deletable_sources(
    ctx: Context, registry: MoveRegistry, state: RunnerState, names: list[str]
) -> list[str] | Rollback:
    """Returns the sources that can go now: only one replica goes down at a time, and only while its PDB has room."""
    if state.plan.forced or not state.returned:
        return names
    deleting = {name for other in registry.running.values() for name in other.deleting}
    deleted = (claim for claim in ctx.store.all(kinds.NODE_CLAIM) if claim.deleting)
    deleting |= {claim.status.node_name for claim in deleted if not _keeps_running(ctx, claim)}
    going_down = {owner_of(pod) for name in deleting for pod in _tolerating_pods(ctx, name)}
    free = []
    for name in names:
        pods = _tolerating_pods(ctx, name)
        owners = Counter(map(owner_of, pods))
        if twin := next((pod for pod in pods if owners[owner_of(pod)] > 1), None):
            message = f"pod {twin.key} and its twin both came back, and would go down together"
            return Rollback("CameBack", message, node=name)
        verdicts = (EvictionVerdict(pod, ctx.store.all(kinds.PDB), ctx.clock.now()) for pod in pods)
        if going_down.isdisjoint(owners) and not any(verdict.pdb_refusal for verdict in verdicts):
            going_down.update(owners)
            free.append(name)
    return free


def _keeps_running(ctx: Context, claim: NodeClaim) -> bool:
    """Whether a protected pod keeps the deleted claim's node running for a good while yet."""
    soon, deadline = ctx.clock.now() + LEAD_TIME, termination_deadline(claim)
    pods = (pod for pod in ctx.store.pods_on(claim.status.node_name) if not pod.deleting)
    return (deadline is None or deadline > soon) and any(do_not_disrupt(pod, soon) for pod in pods if pod.is_workload)


def _tolerating_pods(ctx: Context, node_name: str) -> list[Pod]:
    pods = (pod for pod in ctx.store.pods_on(node_name) if pod.is_workload and pod.controller and not pod.deleting)
    return list(filter(tolerates_disruption, pods))
