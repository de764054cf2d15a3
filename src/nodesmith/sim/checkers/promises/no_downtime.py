"""Does no harm: a voluntary drain leaves no workload without a Ready replica, if that can be avoided."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.annotations import DETACHED
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.workloads import Deployment, PodDisruptionBudget, ReplicaSet, StatefulSet
from nodesmith.sim.checkers.base import SLACK, Checker
from nodesmith.sim.checkers.record import detaching, rules
from nodesmith.sim.checkers.record.cluster import LONG_AGO, STALE, TrackedClaim
from nodesmith.sim.checkers.record.events import ExplanationEvent
from nodesmith.sim.checkers.record.workloads import is_replica, rolls_out, workload_key
from nodesmith.sim.observer import CONTROLLER, USER, ApiChange

ONE_IN = 4  # of a workload without a PDB, the docs let one replica in so many be on its way
SUCCESSOR_APPEARS_WITHIN = timedelta(seconds=50)  # after a minute, the controller takes its owner to want none
WENT_DOWN = "EvictedWithoutSuccessor"


@dataclass(eq=False)
class _OnItsWay:
    """A Ready replica that a voluntary drain has displaced, until its successor is Ready."""

    pod: Pod
    since: datetime
    timeout: timedelta
    successor: Pod | None = None


class DowntimeChecker(Checker, promise="Does no harm"):
    """Reports a voluntary drain that takes too many replicas at once, or a last one before its successor is there."""

    def start(self) -> None:
        self._on_their_way: dict[str, list[_OnItsWay]] = defaultdict(list)  # by workload
        self._disturbed_at: dict[str, datetime] = {}  # likewise, when it was edited, or lost a replica otherwise
        self._unexplained: dict[str, tuple[datetime, Pod]] = {}  # by UID
        self._allowed_at: dict[str, datetime] = {}  # by PDB, when it last allowed an eviction
        self._ready_at: dict[str, datetime] = {}  # by UID, for the pods that became Ready during the run
        self._set_out_last = ""  # a UID

    def changed(self, change: ApiChange) -> None:
        old, new, now = change.old, change.new, self.record.now
        if isinstance(pod := new or old, Pod):
            self._follow(old if isinstance(old, Pod) else None, pod if new else None, change.author)
        elif isinstance(old, Deployment):
            if not isinstance(new, Deployment) or (old.spec, rolls_out(old)) != (new.spec, rolls_out(new)):
                self._disturbed_at[workload_key(old)] = now
        elif isinstance(old, PodDisruptionBudget) and old.status.disruptions_allowed > 0:
            self._allowed_at[old.key] = now

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        if not (claim := self._voluntary_source(pod)):
            return
        if pod.detached_from:
            self._check_ending(pod, claim)
            return
        last = not any(other.ready for other in self.record.workloads.siblings_of(pod))
        if self._is_settled(pod) and not self._goes_too_soon(pod, claim, "evicted") and last and evicted:
            if detaching.surely_detachable(self.record, pod, claim):
                self.report(f"pod {pod.key} was a last Ready replica, and was evicted although it could be detached")
            else:
                self._unexplained[pod.metadata.uid] = self.record.now, pod
        self._sets_out(pod, claim)

    def detached(self, pod: Pod) -> None:
        record, claim = self.record, self.record.claim_on(pod.spec.node_name)
        if claim and self._is_settled(pod):
            if hazard := detaching.hazard_of(record, pod, claim):
                self.report(f"pod {pod.key} was detached, though {hazard}")
            for pdb in record.pdbs_over(pod):
                self._check_opt_in(pod, pdb, claim)
        if claim := self._voluntary_source(pod):
            if self._is_settled(pod):
                self._goes_too_soon(pod, claim, "detached")
            self._sets_out(pod, claim)

    def said(self, uid: str, event: ExplanationEvent) -> None:
        if event.reason == WENT_DOWN:
            self._unexplained.pop(uid, None)

    def review(self) -> None:
        record = self.record
        for uid, (at, pod) in list(self._unexplained.items()):
            if not record.deadlines_apply or record.resumed_at > at:  # a kill loses the events that are queued
                del self._unexplained[uid]
            elif record.now - at > SLACK:
                del self._unexplained[uid]
                self.report(f"pod {pod.key} was a last Ready replica, and was evicted with no event that says why", at)

    def _voluntary_source(self, pod: Pod) -> TrackedClaim | None:
        """The claim of a Ready replica, if it goes in a move or for its age, and its drain still has time."""
        record, claim = self.record, self.record.claim_on(pod.spec.node_name)
        if claim is None or not (pod.ready and is_replica(pod) and record.runs(claim)):
            return None
        end = rules.forced_end(claim.latest)
        if end and record.now >= end - rules.grace(pod) - rules.ROUNDING:
            return None
        if claim.deleted_at is None:
            return claim if claim.move else None
        pools = record.recent_pools(claim.pool_name)
        capped = any(pool.spec.replicas is not None and pool.spec.limits for pool in pools)
        if capped and any(other.unschedulable for other in record.pods.values()):
            return None  # a static pool's limit counts this node, so a successor may be waiting for it to go
        chosen = claim.move or rules.expired(claim.latest, claim.latest.metadata.deletion_timestamp or LONG_AGO)
        return claim if chosen and claim.removed and keys.INTERRUPTED not in claim.latest.metadata.annotations else None

    def _is_settled(self, pod: Pod) -> bool:
        """Whether the controller has had time to see all that others did to the pod's workload."""
        record = self.record
        if record.now - self._ready_at.get(pod.metadata.uid, LONG_AGO) < rules.ROUNDING:
            return False  # it took the pod for one that is not Ready
        return max(self._disturbed_at.get(workload_of(pod), LONG_AGO), record.rules_changed_at) < record.known_until

    def _goes_too_soon(self, pod: Pod, claim: TrackedClaim, verb: str) -> bool:
        record, pools = self.record, self.record.recent_pools(claim.pool_name)
        if any(rules.setting(pool, "on-drain-timeout") == "Force" for pool in pools) and self._may_be_forced(claim):
            return False
        timeout = min((rules.timeout(pool, "drain-timeout") for pool in pools), default=timedelta())
        ahead = list(self._still_on_their_way(workload_of(pod), timeout))
        siblings = record.workloads.siblings_of(pod)
        replicas = 1 + sum(bool(other.controller) for other in siblings) + sum(not way.successor for way in ahead)
        if isinstance(owner := record.owners.of(pod), ReplicaSet | StatefulSet):  # unready ones may just have gone too
            replicas = max(replicas, owner.spec.replicas)
        if ahead and verb == "evicted" and not any(other.ready for other in siblings):
            self.report(f"pod {pod.key} was the last Ready replica, and was evicted before {ahead[0].pod.key} was back")
        elif len(ahead) >= max(1, replicas // ONE_IN) and not record.pdbs_over(pod):
            self.report(
                f"pod {pod.key} has no PDB, and was {verb} with {len(ahead)} of {replicas} replicas on their way"
            )
        else:
            return False
        return True

    def _may_be_forced(self, claim: TrackedClaim) -> bool:
        pools, began = self.record.recent_pools(claim.pool_name), claim.move.began if claim.move else claim.deleted_at
        waited = self.record.now - (began or LONG_AGO) + rules.ROUNDING
        return any(
            rules.setting(p, "max-eviction-attempts") or waited >= rules.timeout(p, "drain-timeout") for p in pools
        )

    def _still_on_their_way(self, workload: str, timeout: timedelta) -> Iterator[_OnItsWay]:
        for way in self._on_their_way[workload]:
            in_turn = way.pod.controller is not None and way.pod.controller.kind == "StatefulSet"
            limit = min(way.timeout, timeout) - rules.ROUNDING if way.successor or in_turn else SUCCESSOR_APPEARS_WITHIN
            if self.record.now - way.since < limit:
                yield way

    def _check_ending(self, pod: Pod, claim: TrackedClaim) -> None:
        record, written = self.record, DETACHED.read(pod)
        deployment, available = record.workloads.deployment_of(pod), record.workloads.available_since(pod)
        wanted = deployment is not None and deployment.spec.replicas > 0
        may_give_up = claim.deleted_at and (written is None or record.now >= written.deadline)
        early = available is None or record.now + rules.ROUNDING < available
        if wanted and early and not may_give_up and self._is_settled(pod):
            self.report(f"the detached pod {pod.key} was evicted before a successor was available")

    def _check_opt_in(self, pod: Pod, pdb: PodDisruptionBudget, claim: TrackedClaim) -> None:
        """Reports a pod that is detached past its PDB, which the successor then unlocks, without the right choice."""
        record, deployment = self.record, self.record.workloads.deployment_of(pod)
        just_allowed = record.now - self._allowed_at.get(pdb.key, LONG_AGO) < rules.ROUNDING
        if pdb.status.disruptions_allowed > 0 or just_allowed or "true" in map(detaching.choice_on, (pod, pdb)):
            return
        single = deployment and deployment.spec.replicas == 1 and pdb.spec.min_available not in (None, "100%")
        if not (single and "true" in map(detaching.choice_on, record.recent_pools(claim.pool_name))):
            self.report(f"pod {pod.key} was detached past PodDisruptionBudget {pdb.key}, with no opt-in that counts")

    def _sets_out(self, pod: Pod, claim: TrackedClaim) -> None:
        timeout = rules.timeout(self.record.pool_of(claim), "drain-timeout")
        if self.record.owners.want_back(pod):
            self._on_their_way[workload_of(pod)].append(_OnItsWay(pod, self.record.now, timeout))
        self._set_out_last = pod.metadata.uid

    def _follow(self, old: Pod | None, new: Pod | None, author: str) -> None:
        pod, now = new or old, self.record.now
        assert pod is not None
        ways, stays = self._on_their_way.get(workload := workload_of(pod), []), new is not None and is_replica(new)
        if old is None:
            ways[:] = [way for way in ways if way.successor or now - way.since < rules.grace(way.pod) + STALE]
            if way := next((way for way in ways if way.successor is None and _may_succeed(pod, way.pod)), None):
                way.successor, way.since = pod, now
            return
        if new is None:
            self._ready_at.pop(old.metadata.uid, None)
        elif new.ready and not old.ready:
            self._ready_at[new.metadata.uid] = now
        for way in list(ways):
            put_back = way.pod.metadata.uid == pod.metadata.uid and old.detached_from and pod.controller
            if put_back or (way.successor and way.successor.key == pod.key and (pod.ready or not stays)):
                ways.remove(way)
        lost = old.ready and is_replica(old) and not (stays and pod.ready)
        ours = author == CONTROLLER and (old.detached_from or old.metadata.uid == self._set_out_last)
        if author == USER or (lost and not ours):
            self._disturbed_at[workload] = now


def _may_succeed(pod: Pod, lost: Pod) -> bool:
    owner, other = pod.controller, lost.controller
    return bool(owner and other and owner.uid == other.uid and (owner.kind != "StatefulSet" or pod.key == lost.key))
