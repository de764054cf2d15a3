"""Safe, for pods and nodes: PDBs and do-not-disrupt hold, and what is not ours is left alone."""

from datetime import timedelta

from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import DISRUPTED_TAINT, among, tolerated, undeclared_taints
from nodesmith.api.karpenter import DRIFTED, EMPTY, INITIALIZED, NodeClaim
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.history import STALE, Unit, node_is_protected
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.repairs import is_unhealthy, repair_objection
from nodesmith.sim.checkers.rules import forced_end, grace, has_an_operator, overdue, setting, undisruptable
from nodesmith.sim.checkers.static_pools import is_surplus
from nodesmith.sim.checkers.unready import removal_objection
from nodesmith.sim.observer import CONTROLLER, WORKLOADS, ApiChange, VirtualMachine

_ROUNDING = timedelta(seconds=2)


class Protections(Checker):
    promise = "Safe"

    def start(self) -> None:
        self._repaired: set[Unit] = set()
        self._pinned: set[str] = set()  # pods whose template names the node, and so come back whatever its taints

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, NodeClaim) and isinstance(new, NodeClaim) and change.author == CONTROLLER:
            self._check_deadline(old, new)
        elif old is None and isinstance(new, Pod) and new.spec.node_name and change.author == WORKLOADS:
            self._pinned.add(new.metadata.uid)

    def marked(self, unit: Unit, move: Move) -> None:
        if self._paused(unit):
            self.broken(f"{unit} was chosen for disruption during a pause")
        if unit.node and node_is_protected(unit.node) and self.history.knows(unit.node):
            self.broken(f"{unit} was chosen for disruption despite its do-not-disrupt")
        if unit.removed_unready:
            if self.history.runs(unit) and (objection := removal_objection(self.history, unit)):
                self.broken(f"{unit} is NotReady and was chosen for disruption, though {objection}")
            return
        if move.consolidates and self.history.is_static(unit):
            self.broken(f"{unit} belongs to a static pool, and was chosen for consolidation")
        for pod in self.history.pods_on(unit.node) if move.consolidates else ():
            if pod.spec.resource_claims and pod.is_workload and not pod.deleting and self._settled(pod):
                self.broken(f"{unit} was chosen for consolidation, though pod {pod.key} claims devices")
        drifted = move.reason == DRIFTED or (move.reason == EMPTY and unit.claim.status.is_true(DRIFTED))
        if drifted and unit.claim.spec.termination_grace_period is not None:
            return
        for pod in self.history.pods_on(unit.node):
            if self._undisruptable(pod) and self._settled(pod):
                self.broken(f"{unit} was chosen for disruption despite do-not-disrupt on pod {pod.key}")

    def deleted(self, unit: Unit) -> None:
        history, node = self.history, unit.node
        wanted = unit.used or history.is_static(unit) or is_unhealthy(unit) or history.buffers
        works = node and wanted and unit.claim.status.is_true(INITIALIZED) and history.runs(unit)
        if node and undeclared_taints(node.spec.taints, unit.claim.spec.all_taints):
            started = (pod for pod in history.pods_on(node) if node.ready or pod.status.phase != "Pending")
            works = works and any(pod.is_workload for pod in started)
        if not works or unit.move or self._may_expire(unit) or is_surplus(history, unit):
            return
        if not is_unhealthy(unit):
            self.broken(f"{unit} was deleted in working order, in no move and so under no budget")
        elif not (objection := repair_objection(history, unit)):
            self._repaired.add(unit)
        elif not (other_objection := removal_objection(history, unit)):
            unit.removed_unready = True
        else:
            self.broken(f"{unit} was deleted as unhealthy, though {objection}, and {other_objection}")

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        unit = self.history.unit_on(pod.spec.node_name)
        if unit is None or not self.history.runs(unit) or pod.finished or self._forced(unit, grace(pod)):
            return
        verb = "evicted" if evicted else "deleted"
        if self._undisruptable(pod):
            self.broken(f"pod {pod.key} was {verb} despite its do-not-disrupt")
        elif not evicted and not self._may_override_pdbs(unit, pod) and (pdb := self._blocking_pdb(pod)):
            self.broken(f"pod {pod.key} was deleted despite PodDisruptionBudget {pdb}")
        elif unit.move and unit.deleted_at is None and self._paused(unit):
            self.broken(f"pod {pod.key} was {verb} by a move during a pause")
        elif not unit.leaving and unit.back_at < self.history.now - _ROUNDING:
            self.broken(f"pod {pod.key} was {verb} from {unit}, which is not leaving")

    def terminating(self, machine: VirtualMachine) -> None:
        unit = self.history.by_uid.get(machine.instance.claim_uid)
        if unit is None or not self.history.exists(unit):
            return  # nobody vouches for it any more, so garbage collection takes it
        if unit.deleted_at is None:
            self.broken(f"the instance of {unit} was terminated, though the claim is not deleted")
        elif not self._forced(unit, timedelta()):
            for pod in self.history.pods_on(unit.node):
                if pod.is_workload and not pod.deleting and self._deserved_eviction(pod):
                    self.broken(f"the instance of {unit} was terminated under pod {pod.key}")
                    return

    def _check_deadline(self, old: NodeClaim, new: NodeClaim) -> None:
        """The deadline of a drain licenses force, so the controller may bring it forward only for a repair."""
        before, after, unit = forced_end(old), forced_end(new), self.history.by_uid.get(new.metadata.uid)
        if not (after and unit and old.deleting == new.deleting) or (before and before <= after + _ROUNDING):
            return
        works = self.history.runs(unit) and unit.node and unit not in self._repaired
        if works and (objection := repair_objection(self.history, unit)):
            self.broken(f"{unit} lost its grace period, though {objection}")

    def _may_expire(self, unit: Unit) -> bool:
        history = self.history
        pools = tuple(history.pool_versions(unit.claim.pool_name, history.now - STALE))
        return any(overdue(unit.claim, pool, history.now) for pool in pools or (None,)) and not self._paused(unit)

    def _paused(self, unit: Unit) -> bool:
        since = self.history.paused_since(unit.claim.pool_name)
        return since is not None and since < self.history.now - STALE

    def _deserved_eviction(self, pod: Pod) -> bool:
        """One that can come back to a tainted node is evicted only once, unless it is protected."""
        if tolerated(DISRUPTED_TAINT, pod.spec.tolerations) or pod.metadata.uid in self._pinned:
            return self._undisruptable(pod) and self._settled(pod)
        return True

    def _forced(self, unit: Unit, notice: timedelta) -> bool:
        end = forced_end(unit.claim)
        return end is not None and self.history.now >= end - notice - _ROUNDING

    def _may_override_pdbs(self, unit: Unit, pod: Pod) -> bool:
        if has_an_operator((pod, *self.history.pdbs_over(pod))):
            return False
        for pool in self.history.pool_versions(unit.claim.pool_name, self.history.now - STALE):
            unready_goes = not pod.ready and parse_time_limit(setting(pool, "delete-unready-after")) is not None
            if unready_goes or setting(pool, "on-drain-timeout") == "Force":
                return True
        return False

    def _blocking_pdb(self, pod: Pod) -> str:
        pdbs = self.history.pdbs_over(pod) if pod.ready else []
        return next((pdb.key for pdb in pdbs if pdb.status.disruptions_allowed <= 0), "")

    def _undisruptable(self, pod: Pod) -> bool:
        return undisruptable(pod, self.history.now) and self.history.knows(pod)

    def _settled(self, pod: Pod) -> bool:
        return pod.status.start_time is not None and pod.status.start_time < self.history.now - STALE


class Strangers(Checker):
    promise = "Safe"

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if change.author != CONTROLLER or old is None:
            return
        if isinstance(old, NodeClaim) and old.metadata.uid not in self.history.by_uid:
            self.broken(f"nodeclaim {old.name} belongs to another provider, and was changed")
        elif isinstance(old, Node) and old.spec.provider_id not in self.history.by_provider_id:
            if not old.deleting and (new is None or new.deleting):
                self.broken(f"node {old.name} is not ours, and was deleted")
            elif isinstance(new, Node) and among(DISRUPTED_TAINT, set(new.spec.taints) - set(old.spec.taints)):
                self.broken(f"node {old.name} is not ours, and was tainted for disruption")

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        name = pod.spec.node_name
        if name in self.history.nodes and self.history.unit_on(name) is None:
            self.broken(f"pod {pod.key} was removed from node {name}, which is not ours")
