"""The Eviction API. It shares no logic with the planners, which it is there to test."""

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.kube.port import Conflict, EvictionBlocked
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.observer import EvictionCause

_REASONS = {
    "eviction": "EvictionByEvictionAPI",
    "preemption": "PreemptionByScheduler",
    "taint": "DeletionByTaintManager",
}


def evict(server: ApiServer, key: str, author: str, *, uid: str = "", dry_run: bool = False) -> None:
    server.body(kinds.POD, key)
    pod = server.all(kinds.POD)[key]
    if not (pod.finished or pod.deleting or pod.status.phase == "Pending"):
        budgets = budgets_over(server, pod)
        if len(budgets) > 1:
            raise EvictionBlocked(f"pod {key} has more than one PodDisruptionBudget, so it cannot be evicted", 500)
        if budgets and not _goes_free(pod, budgets[0]):
            _spend(server, budgets[0], pod, author, dry_run)
    if uid and uid != pod.metadata.uid:
        raise Conflict(f"precondition failed: the UID of {key} is {pod.metadata.uid}, not {uid}", 409)
    if not dry_run:
        disrupt(server, pod, "eviction", author)


def disrupt(server: ApiServer, pod: Pod, cause: EvictionCause, author: str, preemptor: Pod | None = None) -> None:
    """Marks the pod with the cause and deletes it gracefully."""
    if pod.deleting:
        return
    for observer in server.observers:
        observer.evicted(pod, cause, author, preemptor)
    target = {"type": "DisruptionTarget", "status": "True", "reason": _REASONS[cause]}
    server.set_conditions(kinds.POD, pod.key, [target], author)
    server.delete(kinds.POD, pod.key, author)


def budgets_over(server: ApiServer, pod: Pod) -> list[PodDisruptionBudget]:
    return [pdb for pdb in server.all(kinds.PDB).values() if selects(pdb, pod)]


def selects(pdb: PodDisruptionBudget, pod: Pod) -> bool:
    selector = pdb.spec.selector
    same_namespace = pdb.metadata.namespace == pod.metadata.namespace
    return same_namespace and selector is not None and selector.matches(pod.metadata.labels)


def _goes_free(pod: Pod, pdb: PodDisruptionBudget) -> bool:
    if pod.ready:
        return False
    always = pdb.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
    return always or 0 < pdb.status.desired_healthy <= pdb.status.current_healthy


def _spend(server: ApiServer, pdb: PodDisruptionBudget, pod: Pod, author: str, dry_run: bool) -> None:
    status = pdb.status
    if status.observed_generation < pdb.metadata.generation or status.disruptions_allowed <= 0:
        for observer in () if dry_run else server.observers:
            observer.refused_eviction(pod)
        raise EvictionBlocked(f"cannot evict pod {pod.key}, as that would violate disruption budget {pdb.name}", 429)
    if not dry_run:
        spent = {"disruptionsAllowed": status.disruptions_allowed - 1, "disruptedPods": {pod.name: server.timestamp()}}
        server.patch(kinds.PDB, pdb.key, {"status": spent}, author, status=True)
