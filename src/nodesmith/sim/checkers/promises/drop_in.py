"""Drop-in: a change of controller, in either direction, drifts no node and evicts no pod."""

from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import UNDERUTILIZED, NodeClaim, NodePool
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.record.cluster import STALE, TrackedClaim
from nodesmith.sim.checkers.record.rules import timeout
from nodesmith.sim.observer import CONTROLLER, ApiChange


class TakeoverChecker(Checker, promise="Drop-in"):
    """Reports a hash that either controller would take for drift, and an eviction in the takeover grace."""

    def start(self) -> None:
        self._taken_over: dict[str, datetime] = {}

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(new, NodePool):
            annotations = new.metadata.annotations
            if old is None and keys.POOL_HASH in annotations and keys.TAKEOVER not in annotations:
                self._taken_over[new.name] = self.record.now
            elif old and change.author == CONTROLLER and _hash_on(old) != _hash_on(new):
                self._check_hash(new, new.name, f"nodepool {new.name}")
        elif isinstance(old, NodeClaim) and isinstance(new, NodeClaim) and change.author == CONTROLLER:
            drifts = _drifted_by_hash(new) and not _drifted_by_hash(old)
            if drifts and self._hashes(new.pool_name) == {_hash_on(new)}:
                self.report(f"nodeclaim {new.name} was called drifted, though it has its pool's hash")

    def bought(self, claim: TrackedClaim) -> None:
        self._check_hash(claim.latest, claim.pool_name, str(claim))

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        record, claim = self.record, self.record.claim_on(pod.spec.node_name)
        if claim is None or claim.move is None or claim.move.inherited or claim.move.reason != UNDERUTILIZED:
            return
        if (met_at := self._taken_over.get(claim.pool_name)) is None:
            return
        if record.now + STALE < met_at + timeout(record.pool_of(claim), "takeover-grace"):
            self.report(f"a consolidation evicted pod {pod.key} during the takeover-grace of its pool")

    def _check_hash(self, obj: NodePool | NodeClaim, pool: str, title: str) -> None:
        if (hashes := self._hashes(pool)) and _hash_on(obj) not in hashes:
            self.report(f"{title} was given a hash that Karpenter would take for drift")

    def _hashes(self, pool: str) -> set[tuple[str | None, str | None]]:
        return {(pool_hash(p), HASH_VERSION) for p in self.record.recent_pools(pool)}


def _hash_on(obj: object) -> tuple[str | None, str | None]:
    annotations = obj.metadata.annotations if isinstance(obj, NodePool | NodeClaim) else {}
    return annotations.get(keys.POOL_HASH), annotations.get(keys.POOL_HASH_VERSION)


def _drifted_by_hash(claim: NodeClaim) -> bool:
    condition = claim.status.condition("Drifted")
    return condition is not None and (condition.status, condition.reason) == ("True", "NodePoolDrifted")
