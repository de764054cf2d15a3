"""A node that stays NotReady goes after an hour, no sooner, and holds up no other meanwhile."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED, NodePool
from nodesmith.sim.checkers.base import SLACK, Checker, Wait
from nodesmith.sim.checkers.history import STALE, History, Unit, node_is_protected
from nodesmith.sim.checkers.lost_work import SAFE_TO_EVICT
from nodesmith.sim.checkers.repairs import fifth_of, is_unhealthy, too_many_unhealthy
from nodesmith.sim.checkers.rules import allowed_disruptions, asks_not_to_be_disrupted, setting, timeout, undisruptable

BORNE_FOR = timedelta(hours=1)
_ROUNDING = timedelta(seconds=2)


def removal_objection(history: History, unit: Unit) -> str:
    """Empty if the unit may be removed now for not being Ready."""
    now, name = history.now, unit.claim.pool_name
    if unit.unready_since is None:
        return "its node is Ready"
    if (due := max(unit.unready_since, history.started_at) + BORNE_FOR) > now + _ROUNDING:
        return f"its hour of being NotReady lasts until {due:%H:%M:%S}"
    if (paused := history.paused_since(name)) and paused < now - STALE:
        return "its pool is paused"
    pools = list(history.pool_versions(name, now - STALE))
    if pools and not any(any(_budgets(history, pool, at)) for pool in pools for at in (now - STALE, now)):
        return "its pool's budget is 0"
    pods = (pod for pod in history.pods_on(unit.node) if undisruptable(pod, now) and history.knows(pod))
    if (node_is_protected(unit.node) and history.knows(unit.node)) or any(pods):
        return "it or a pod on it has do-not-disrupt"
    if claim := _local_volume(history, unit):
        return f"the volume of {claim} is on it"
    for other in history.units_in(name):
        if other is not unit and other.removed_unready and other.node and history.runs(other):
            return f"{other} is still going for the same cause"
    return too_many_unhealthy(history, name)


class UnreadyNodes(Checker):
    promise = "Never stuck"

    def waits(self) -> Iterator[Wait]:
        history = self.history
        sick = [unit for unit in history.units.values() if unit.unready_since and history.runs(unit)]
        for name in dict.fromkeys(unit.claim.pool_name for unit in sick):
            pool = history.pools.get(name)
            if pool and pool.spec.replicas is None and not history.is_held(pool):
                yield from self._overdue(pool, history.units_in(name))
                yield from self._held_up(pool, history.units_in(name))

    def _overdue(self, pool: NodePool, members: list[Unit]) -> Iterator[Wait]:
        history, nodes = self.history, [unit for unit in members if unit.node and unit.node.initialized]
        sick = [unit for unit in members if is_unhealthy(unit)]
        if any(unit.leaving for unit in sick) or len(sick) > fifth_of(len(nodes)):
            return
        for unit in sick if all(_budgets(history, pool, history.now)) else ():
            if unit.unready_since and unit.node and not _is_kept(history, unit):
                key = "hour", unit, unit.node.status.condition("Ready"), len(sick)
                yield Wait(key, BORNE_FOR + SLACK, f"{unit} stays NotReady and is not deleted")

    def _held_up(self, pool: NodePool, members: list[Unit]) -> Iterator[Wait]:
        history, calm = self.history, parse_time_limit(pool.spec.disruption.consolidate_after)
        if calm is None or any(unit.leaving for unit in members) or not _budgets(history, pool, history.now)[0]:
            return
        sick = tuple(unit for unit in members if unit.unready_since)
        for unit in members if not (history.buffers or self.demand.wanting) else ():
            if is_idle(history, unit):
                patience = calm + timeout(pool, "drain-timeout") + SLACK
                yield Wait(("empty", unit, sick), patience, f"{unit} is empty, and stays while {sick[0]} is NotReady")


def is_idle(history: History, unit: Unit) -> bool:
    """Whether its node is Ready and empty, and nothing on it or its claim asks for it to stay."""
    node, pods = unit.node, history.pods_on(unit.node)
    if not (node and node.initialized and node.ready) or unit.leaving or _is_protected(history, unit):
        return False
    backs_off = keys.BACKOFF in unit.claim.metadata.annotations
    return not (backs_off or any(pod.is_workload or history.pdbs_over(pod) for pod in pods))


def _is_protected(history: History, unit: Unit) -> bool:
    pods = history.pods_on(unit.node)
    return node_is_protected(unit.node) or any(asks_not_to_be_disrupted(pod, history.now) for pod in pods)


def _is_kept(history: History, unit: Unit) -> bool:
    """Whether something on a NotReady node keeps it beyond its hour."""
    if _is_protected(history, unit) or _local_volume(history, unit):
        return True
    pods = [pod for pod in history.pods_on(unit.node) if pod.is_workload and not (pod.deleting or pod.finished)]
    if any(_pdb_refuses(history, pod) for pod in pods):
        return True
    if setting(history.pool_of(unit), "consolidate-bare-pods") == "true":
        return False
    at_risk = (pod for pod in pods if pod.metadata.annotations.get(SAFE_TO_EVICT) != "true")
    return any(history.owners.would_lose_work(pod, pods) for pod in at_risk)


def _pdb_refuses(history: History, pod: Pod) -> bool:
    if pod.status.phase == "Pending" or not (pdbs := history.pdbs_over(pod)):
        return False
    spec, status = pdbs[0].spec, pdbs[0].status
    spared = spec.unhealthy_pod_eviction_policy == "AlwaysAllow" or status.current_healthy >= status.desired_healthy > 0
    return len(pdbs) > 1 or (status.disruptions_allowed <= 0 and (pod.ready or not spared))


def _budgets(history: History, pool: NodePool, at: datetime) -> list[float]:
    nodes = max(1, len(history.units_in(pool.name)))
    return [allowed_disruptions(pool, reason, nodes, at) for reason in (EMPTY, DRIFTED, UNDERUTILIZED)]


def _local_volume(history: History, unit: Unit) -> str:
    """A claim that outlives its pod, and whose volume only this node can reach."""
    host = unit.node.metadata.labels.get(keys.HOSTNAME) if unit.node else None
    for key, claim in history.volume_claims.items():
        ephemeral = claim.controller is not None and claim.controller.kind == "Pod"
        if not ephemeral and history.domains_of(key, keys.HOSTNAME) == {host}:
            return f"persistentvolumeclaim {key}"
    return ""
