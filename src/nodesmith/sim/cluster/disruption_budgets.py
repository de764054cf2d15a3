"""The controller that keeps the status of PodDisruptionBudgets."""

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.api.meta import Json, OwnerReference
from nodesmith.inputs.objects import SYNC_FAILED, pdb_status
from nodesmith.sim.apiserver.eviction import budgets_over, selects
from nodesmith.sim.cluster.context import ReconcileQueue, SimContext
from nodesmith.sim.cluster.workloads.base import controller_of
from nodesmith.sim.cluster.workloads.missing_owners import MissingOwnerController
from nodesmith.sim.observer import SYSTEM

DELETION_SECONDS = 120  # how long an evicted pod counts as unhealthy without being deleted


class PdbStatusController:
    """Kubernetes' disruption controller, which keeps the status of PodDisruptionBudgets."""

    def __init__(self, context: SimContext, stand_ins: MissingOwnerController) -> None:
        self._context, self._server, self._stand_ins = context, context.server, stand_ins
        self._members: dict[str, dict[str, None]] = {}  # pods by budget
        self._over: dict[str, list[str]] = {}  # budgets by pod
        self._queue = ReconcileQueue(context.timers, "pdb", self._reconcile)
        context.server.subscribe(kinds.PDB, self._budget_changed)
        context.server.subscribe(kinds.POD, self._pod_changed)

    def _budget_changed(self, old: PodDisruptionBudget | None, new: PodDisruptionBudget | None) -> None:
        reselects = old is None or new is None or old.spec.selector != new.spec.selector
        if old and reselects:
            for key in self._members.pop(old.key):
                self._over[key].remove(old.key)
        if new and reselects:
            self._members[new.key] = {k: None for k, pod in self._server.all(kinds.POD).items() if selects(new, pod)}
            for key in self._members[new.key]:
                self._over.setdefault(key, []).append(new.key)
        if new and (old is None or old.spec != new.spec or new.status.disrupted_pods):
            self._queue.add(new.key)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and new and old.metadata.labels == new.metadata.labels:
            if (old.ready, old.deleting, old.controller) != (new.ready, new.deleting, new.controller):
                for key in self._over.get(new.key, ()):
                    self._queue.add(key)
            return
        if old:
            for key in self._over.pop(old.key, ()):
                del self._members[key][old.key]
                self._queue.add(key)
        if new:
            for pdb in budgets_over(self._server, new):
                self._over.setdefault(new.key, []).append(pdb.key)
                self._members[pdb.key][new.key] = None
                self._queue.add(pdb.key)

    def _reconcile(self, key: str) -> None:
        if (pdb := self._server.get(kinds.PDB, key)) is None:
            return
        pods = [self._server.all(kinds.POD)[pod_key] for pod_key in self._members[key]]
        staying = {pod.name: pod for pod in pods if not pod.deleting}
        left = {n: DELETION_SECONDS - self._context.seconds_since(t) for n, t in pdb.status.disrupted_pods.items()}
        awaited = [name for name in left if name in staying and left[name] > 0]
        healthy = sum(pod.ready and name not in awaited for name, pod in staying.items())
        new = pdb_status(pdb.spec, pdb.metadata.generation, pods, healthy, self._scale)
        status: Json = {"disruptionsAllowed": new.disruptions_allowed}
        if new.conditions or SYNC_FAILED in pdb.status.conditions:
            status["conditions"] = [{"type": c.type, "status": "False", "reason": c.reason} for c in new.conditions]
        if SYNC_FAILED not in new.conditions:
            status |= {
                "observedGeneration": new.observed_generation,
                "expectedPods": new.expected_pods,
                "desiredHealthy": new.desired_healthy,
                "currentHealthy": new.current_healthy,
                "disruptedPods": {name: None for name in left if name not in awaited} if awaited else None,
            }
            if awaited:
                self._queue.add_after(min(left[name] for name in awaited), key)
        self._server.patch(kinds.PDB, key, {"status": status}, SYSTEM, status=True)

    def _scale(self, owner: OwnerReference, pod: Pod) -> tuple[str, int] | None:
        if replica_set := controller_of(self._server, pod, REPLICA_SET):
            top = controller_of(self._server, replica_set, DEPLOYMENT) or replica_set
            return top.metadata.uid, top.spec.replicas
        if stateful_set := controller_of(self._server, pod, STATEFUL_SET):
            return owner.uid, stateful_set.spec.replicas
        if owner.kind != "Job" and self._stand_ins.serves(pod):
            return owner.uid, self._stand_ins.replicas(owner.uid)
        return None
