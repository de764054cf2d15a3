"""Never stuck: every wait ends, unless the user's own rule prolongs it."""

from collections.abc import Iterator
from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import INITIALIZED, LAUNCHED, REGISTERED
from nodesmith.sim.checkers.base import SLACK, Checker, Wait
from nodesmith.sim.checkers.history import Unit, node_is_protected
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.rules import forced_end, grace, overdue, timeout, undisruptable

TO_LAUNCH = timedelta(minutes=5)
TO_REGISTER = timedelta(minutes=15)
FOR_REPLACEMENTS = timedelta(minutes=10)


class NeverStuck(Checker):
    promise = "Never stuck"

    def waits(self) -> Iterator[Wait]:
        history = self.history
        moves: dict[Move, list[Unit]] = {}
        for unit in history.units.values():
            # A node that goes before it is registered may never have been seen. Its claim waits for it to join.
            if unit.deleted_at and (unit.claim.deleting or unit.claim.status.is_true(REGISTERED)):
                yield from self._ending(unit)
                continue
            if unit.move:
                moves.setdefault(unit.move, []).append(unit)
            elif not unit.claim.status.is_true(INITIALIZED):
                yield from self._starting(unit)
            if overdue(unit.claim, history.pool_of(unit), history.now) and not history.paused_since(
                unit.claim.pool_name
            ):
                yield Wait(("expiry", unit), SLACK, f"{unit} has expired and is not deleted")
        for move, sources in moves.items():
            patience = FOR_REPLACEMENTS + max(map(self._time_to_drain, sources))
            message = f"move {move.id} on {sources[0]} neither goes on nor rolls back"
            yield Wait((move, move.progress), patience, message)
        for replica in self.demand.wanting.values():
            if replica.pod.unschedulable and replica.word and (place := replica.word.place):
                holder = history.place_named_by(replica.word)
                pool = history.pool_of(holder) if holder else None
                patience = TO_REGISTER + timeout(pool, "initialize-timeout") + SLACK
                yield Wait((replica, place), patience, f"pod {replica.pod.key} holds {place} and is not bound there")

    def _starting(self, unit: Unit) -> Iterator[Wait]:
        status, node = unit.claim.status, unit.node
        if not status.is_true(LAUNCHED):
            yield Wait(("launch", unit), TO_LAUNCH + SLACK, f"{unit} is neither launched nor deleted")
        elif not status.is_true(REGISTERED):
            yield Wait(("join", unit), TO_REGISTER + SLACK, f"{unit} is neither registered nor deleted")
        elif node and not (unit.used or node.spec.unschedulable or node_is_protected(node)):
            patience = timeout(self.history.pool_of(unit), "initialize-timeout") + SLACK
            yield Wait(("initialize", unit), patience, f"{unit} is neither initialized nor deleted")

    def _ending(self, unit: Unit) -> Iterator[Wait]:
        history, pods = self.history, self.history.pods_on(unit.node)
        finalizers = {*unit.claim.metadata.finalizers, *(unit.node.metadata.finalizers if unit.node else ())}
        if finalizers - {keys.TERMINATION}:
            return
        end = forced_end(unit.claim)
        if end and end < history.now:
            yield Wait(("force", unit), 2 * SLACK, f"{unit} has outlived its terminationGracePeriod")
        elif not (history.runs(unit) and any(map(self._held, pods))):
            key = "end", unit, tuple(pod.metadata.uid for pod in pods if pod.is_workload)
            yield Wait(key, self._time_to_drain(unit), f"{unit} is deleted and stays, though no rule holds it")

    def _time_to_drain(self, unit: Unit) -> timedelta:
        longest = max(map(grace, self.history.pods_on(unit.node)), default=timedelta())
        return timeout(self.history.pool_of(unit), "drain-timeout") + longest + SLACK

    def _held(self, pod: Pod) -> bool:
        if pod.finished or pod.deleting:
            return False
        pdbs = self.history.pdbs_over(pod)
        blocked = len(pdbs) > 1 or any(pdb.status.disruptions_allowed <= 0 for pdb in pdbs)
        return undisruptable(pod, self.history.now) or (blocked and pod.status.phase != "Pending")
