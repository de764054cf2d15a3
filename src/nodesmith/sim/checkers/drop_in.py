"""Drop-in: a change of controller, in either direction, drifts no node and evicts no pod."""

from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import UNDERUTILIZED, NodeClaim, NodePool
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.history import STALE, Unit
from nodesmith.sim.checkers.rules import timeout
from nodesmith.sim.observer import CONTROLLER, ApiChange


class DropIn(Checker):
    promise = "Drop-in"

    def start(self) -> None:
        self._taken_over: dict[str, datetime] = {}

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(new, NodePool):
            annotations = new.metadata.annotations
            if old is None and keys.POOL_HASH in annotations and keys.TAKEOVER not in annotations:
                self._taken_over[new.name] = self.history.now
            elif old and change.author == CONTROLLER and _hash_on(old) != _hash_on(new):
                self._check_hash(new, new.name, f"nodepool {new.name}")
        elif isinstance(old, NodeClaim) and isinstance(new, NodeClaim) and change.author == CONTROLLER:
            drifts = _drifted_by_hash(new) and not _drifted_by_hash(old)
            if drifts and self._hashes(new.pool_name) == {_hash_on(new)}:
                self.broken(f"nodeclaim {new.name} was called drifted, though it has its pool's hash")

    def bought(self, unit: Unit) -> None:
        self._check_hash(unit.claim, unit.claim.pool_name, str(unit))

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        history, unit = self.history, self.history.unit_on(pod.spec.node_name)
        if unit is None or unit.move is None or unit.move.inherited or unit.move.reason != UNDERUTILIZED:
            return
        if (met_at := self._taken_over.get(unit.claim.pool_name)) is None:
            return
        if history.now + STALE < met_at + timeout(history.pool_of(unit), "takeover-grace"):
            self.broken(f"a consolidation evicted pod {pod.key} during the takeover-grace of its pool")

    def _check_hash(self, obj: NodePool | NodeClaim, pool: str, title: str) -> None:
        if (hashes := self._hashes(pool)) and _hash_on(obj) not in hashes:
            self.broken(f"{title} was given a hash that Karpenter would take for drift")

    def _hashes(self, pool: str) -> set[tuple[str | None, str | None]]:
        return {(pool_hash(p), HASH_VERSION) for p in self.history.pool_versions(pool, self.history.now - STALE)}


def _hash_on(obj: object) -> tuple[str | None, str | None]:
    annotations = obj.metadata.annotations if isinstance(obj, NodePool | NodeClaim) else {}
    return annotations.get(keys.POOL_HASH), annotations.get(keys.POOL_HASH_VERSION)


def _drifted_by_hash(claim: NodeClaim) -> bool:
    condition = claim.status.condition("Drifted")
    return condition is not None and (condition.status, condition.reason) == ("True", "NodePoolDrifted")
