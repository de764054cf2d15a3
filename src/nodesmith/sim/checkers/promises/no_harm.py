"""Does no harm: a move loses no work, evicts in a safe order, and changes little for the pods that it leaves."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.core.duration import format_duration, parse_time_limit
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodAffinityTerm
from nodesmith.api.core.quantity import readable_resources
from nodesmith.api.core.taints import DISRUPTED_TAINT, FENCE_TAINT, PREFER_NO_SCHEDULE, among, tolerated
from nodesmith.api.core.workloads import Job, ReplicaSet, StatefulSet
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import DRIFTED, UNDERUTILIZED
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.record import rules
from nodesmith.sim.checkers.record.cluster import LONG_AGO, STALE, TrackedClaim, TrackedMove
from nodesmith.sim.checkers.record.demand import TrackedReplica
from nodesmith.sim.cluster.kubelets import seconds_of
from nodesmith.sim.cluster.workloads.base import is_active
from nodesmith.sim.observer import CONTROLLER, WORKLOADS, ApiChange

DRIFT_WAITS = timedelta(hours=24)  # the longest that the docs let drift wait for work to complete
ONE_WAVE = timedelta(seconds=30)  # evictions that are this close together may belong to one wave
_CRITICAL = ("system-cluster-critical", "system-node-critical")
_EVENTS_ARE_NOTED = timedelta(seconds=15)  # the controller records a pod's coming or going this late at most
ROLLOUT_STALLS_AFTER, ROLLOUT_HOLDS_FOR = timedelta(minutes=10), timedelta(hours=4)  # as the docs say
TOO_MANY_TOGETHER = 3  # replicas in one domain; two can meet by chance


class _Loss(NamedTuple):
    pod: Pod
    at: datetime
    blamed: str
    """The move, if it had no right to lose the pod's work."""


class LostWorkChecker(Checker, promise="Does no harm"):
    """Reports a move that fails a Job, or loses a pod that nothing brings back."""

    def start(self) -> None:
        self._last_loss: dict[str, _Loss] = {}  # by Job, the controller's
        self._other_loss_at: dict[str, datetime] = {}  # by Job, when it last lost a pod to anyone else

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, Pod) and is_active(old) and (new is None or new.deleting):
            job = self.record.owners.of(old)
            if isinstance(job, Job) and change.author not in (CONTROLLER, WORKLOADS):
                self._other_loss_at[job.metadata.uid] = self.record.now

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        if not pod.is_workload:
            return
        blamed = self._move_to_blame(pod)
        if isinstance(job := self.record.owners.of(pod), Job):
            self._last_loss[job.metadata.uid] = _Loss(pod, self.record.now, blamed)
        elif blamed and not rules.comes_back(pod):
            why = "has no controller" if pod.controller is None else "is not made again by its owner"
            self.report(f"pod {pod.key} {why}, and was lost to {blamed}")

    def job_failed(self, job: Job, reason: str) -> None:
        loss = self._last_loss.pop(job.metadata.uid, None)
        if loss is None or not loss.blamed or self._other_loss_at.get(job.metadata.uid, LONG_AGO) >= loss.at - STALE:
            return
        if reason != "DeadlineExceeded" or self._would_have_finished(job, loss):
            self.report(f"Job {job.key} failed with {reason}, after it lost pod {loss.pod.key} to {loss.blamed}")

    def deleted(self, claim: TrackedClaim) -> None:
        record, now = self.record, self.record.now
        forced = claim.latest.status.is_true(DRIFTED) and claim.has_grace_period
        if not (claim.move and claim.move.consolidates and claim.chosen) or forced:
            return
        for pod in record.pods_on(claim.node):
            stopping = pod.metadata.deletion_timestamp is not None and now < pod.metadata.deletion_timestamp
            protected = rules.asks_not_to_be_disrupted(pod, now) and record.knows(pod)
            if stopping and protected and self._was_there(pod, now):
                self.report(f"{claim} was consolidated under pod {pod.key}, which has do-not-disrupt and is stopping")

    def _move_to_blame(self, pod: Pod) -> str:
        """Describes the move that takes the pod, or returns "" if it may lose the pod's work."""
        record = self.record
        claim = record.claim_on(pod.spec.node_name)
        if claim is None or (move := claim.displacing) is None or move.inherited or not record.runs(claim):
            return ""
        if claim.deleted_at and not (claim.chosen and claim.removed and self._was_there(pod, claim.deleted_at)):
            return ""
        pools = record.pool_versions(claim.pool_name, move.began - STALE)
        lifted = any(rules.setting(pool, "consolidate-bare-pods") == "true" for pool in pools)
        if lifted or pod.metadata.annotations.get(rules.SAFE_TO_EVICT) == "true":
            return ""
        if move.consolidates:
            return f"the consolidation {move.id}"
        drifted = claim.latest.status.condition(DRIFTED)
        if pod.spec.restart_policy == "Always" or not (drifted and drifted.last_transition_time):
            return ""
        period = parse_time_limit(claim.latest.spec.termination_grace_period)
        due = drifted.last_transition_time + (DRIFT_WAITS if period is None else min(period, DRIFT_WAITS))
        early = record.now + rules.ROUNDING + rules.grace(pod) < due
        return f"the drift move {move.id}, which should have waited until {due:%Y-%m-%dT%H:%M:%SZ}" if early else ""

    def _was_there(self, pod: Pod, moment: datetime) -> bool:
        return self.record.bound_at(pod) < moment - STALE

    def _would_have_finished(self, job: Job, loss: _Loss) -> bool:
        """Whether the Job had only the lost pod's successors left to run, and that pod would be done by now."""
        started, seconds = loss.pod.status.start_time, seconds_of(loss.pod, keys.RUN_TIME, None)
        if started is None or seconds is None or (job.spec.completions or 0) > job.spec.parallelism:
            return False
        record = self.record
        left = (pod for pod in record.pods.values() if record.owners.of(pod) is job and not pod.finished)
        successors = all((pod.metadata.creation_timestamp or LONG_AGO) > loss.at for pod in left)
        return successors and (record.now - started).total_seconds() > seconds


class BusyNodeChecker(Checker, promise="Does no harm"):
    """Reports a pod that runs to completion being evicted from a node within its `consolidateAfter`."""

    def start(self) -> None:
        self._events: dict[TrackedClaim, deque[datetime]] = defaultdict(deque)
        self._busy: dict[TrackedClaim, TrackedMove] = {}

    def bound(self, pod: Pod, replica: TrackedReplica | None) -> None:
        self._note(pod)

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        # A controller that is down sees no pod go.
        if isinstance(old, Pod) and self.record.deadlines_apply and not (isinstance(new, Pod) and not new.finished):
            self._note(old)

    def marked(self, claim: TrackedClaim, move: TrackedMove) -> None:
        record, seen_by = self.record, self.record.known_until
        after = (parse_time_limit(p.spec.disruption.consolidate_after) for p in record.recent_pools(claim.pool_name))
        quiet_for = min((span or timedelta() for span in after), default=timedelta())
        lately = (at for at in self._events.get(claim, ()) if at < seen_by)
        if move.consolidates and any(record.now - at < quiet_for - _EVENTS_ARE_NOTED for at in lately):
            self._busy[claim] = move

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        claim = self.record.claim_on(pod.spec.node_name)
        if claim is None or claim.move is None or self._busy.get(claim) is not claim.move or claim.deleted_at:
            return
        if pod.is_workload and pod.spec.restart_policy != "Always":
            self.report(f"pod {pod.key} runs to completion, and was evicted from {claim} although that was busy")

    def _note(self, pod: Pod) -> None:
        if pod.is_workload and not pod.deleting and (claim := self.record.claim_on(pod.spec.node_name)):
            events = self._events[claim]
            events.append(self.record.now)
            while len(events) > 1 and events[1] < self.record.known_until:
                events.popleft()


class RolloutChecker(Checker, promise="Does no harm"):
    """Reports a consolidation that starts on a node with a pod of a Deployment in mid-rollout.

    It follows the ReplicaSets' owner references, and not their names as the controller does.
    """

    def start(self) -> None:
        self._pods: dict[str, dict[str, Pod]] = defaultdict(dict)  # by the Deployment's UID, and their own

    def changed(self, change: ApiChange) -> None:
        if isinstance(old := change.old, Pod) and (deployment := self._deployment_of(old)):
            self._pods[deployment].pop(old.metadata.uid, None)
        if isinstance(new := change.new, Pod) and not new.finished and (deployment := self._deployment_of(new)):
            self._pods[deployment][new.metadata.uid] = new

    def marked(self, claim: TrackedClaim, move: TrackedMove) -> None:
        record = self.record
        if move.reason != UNDERUTILIZED or move.inherited:
            return
        seen_by = min(record.known_until, move.began - STALE)
        pods = (pod for pod in record.pods_on(claim.node) if is_active(pod) and record.bound_at(pod) < seen_by)
        for deployment, pod in {self._deployment_of(pod): pod for pod in pods}.items():
            if deployment and self._is_rolling(self._pods[deployment].values(), seen_by):
                self.report(f"the consolidation {move.id} took {claim} in the middle of the rollout of pod {pod.key}")

    def _deployment_of(self, pod: Pod) -> str:
        replica_set = self.record.owners.of(pod)
        return owner.uid if isinstance(replica_set, ReplicaSet) and (owner := replica_set.controller) else ""

    def _is_rolling(self, pods: Iterable[Pod], seen_by: datetime) -> bool:
        """Whether several ReplicaSets have pods, and the newest was created or got a Ready pod a short while ago."""
        seen = (pod for pod in pods if (pod.metadata.creation_timestamp or LONG_AGO) < seen_by)
        owned = ((owner, pod) for pod in seen if (owner := self.record.owners.of(pod)))
        by_age = grouped(owned, lambda pair: pair[0].metadata.creation_timestamp or LONG_AGO)
        if len(by_age) < 2 or self.record.now >= sorted(by_age)[1] + ROLLOUT_HOLDS_FOR:
            return False
        conditions = (pod.status.condition("Ready") for _, pod in by_age[max(by_age)] if pod.ready)
        ready = (at for condition in conditions if condition and (at := condition.last_transition_time))
        return self.record.now < max([max(by_age), *(at for at in ready if at < seen_by)]) + ROLLOUT_STALLS_AFTER


class DrainOrderChecker(Checker, promise="Does no harm"):
    """Reports a critical pod that leaves early, and a wave that starts before the last has successors."""

    def start(self) -> None:
        self._evicted: dict[TrackedMove, deque[tuple[datetime, Pod]]] = defaultdict(deque)

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        record = self.record
        claim = record.claim_on(pod.spec.node_name)
        if claim is None or not pod.is_workload or not record.runs(claim):
            return
        end = rules.forced_end(claim.latest)
        forced = end and record.now >= end - rules.grace(pod) - rules.ROUNDING
        if pod.spec.priority_class_name in _CRITICAL and not forced:
            self._check_tier(pod, claim)
        if claim.move and claim.deleted_at is None and not pod.detached_from:
            self._check_wave(pod, claim, claim.move)

    def _check_tier(self, critical: Pod, claim: TrackedClaim) -> None:
        record, now = self.record, self.record.now
        began = min(claim.move.began if claim.move else claim.deleted_at or now, now - STALE)
        for pod in record.pods_on(claim.node):
            ordinary = pod.is_workload and pod.spec.priority_class_name not in _CRITICAL
            stays = pod.pinned_node or tolerated(DISRUPTED_TAINT, pod.spec.tolerations)
            goes_with_the_node = not (pod.controller or pod.detached_from) and claim.deleted_at is None
            overdue = pod.metadata.deletion_timestamp is not None and pod.metadata.deletion_timestamp <= now
            if ordinary and not (stays or goes_with_the_node or overdue) and record.bound_at(pod) < began:
                self.report(f"the critical pod {critical.key} was evicted before pod {pod.key} had stopped")
                return

    def _check_wave(self, pod: Pod, claim: TrackedClaim, move: TrackedMove) -> None:
        record, earlier = self.record, self._evicted[move]
        forced = not move.consolidates and claim.has_grace_period
        if forced or rules.setting(record.pool_of(claim), "on-drain-timeout") == "Force":
            return
        earlier.append((record.now, pod))
        while earlier and earlier[0][0] < record.now - ONE_WAVE:
            lost = earlier.popleft()[1]
            if lost.metadata.uid in self.demand.wanting and self._is_missed(lost, [later for _, later in earlier]):
                self.report(f"move {move.id} evicted pod {pod.key} while pod {lost.key} had no successor")
                earlier.clear()

    def _is_missed(self, lost: Pod, later: list[Pod]) -> bool:
        owners = self.record.owners
        if not isinstance(owner := owners.of(lost), ReplicaSet | StatefulSet):
            return False
        unchanged = owners.edited_at.get(owner.metadata.uid, LONG_AGO) < self.record.known_until
        return unchanged and owners.want_back(lost, sum(owners.of(pod) is owner for pod in later))


class TaintChecker(Checker, promise="Does no harm"):
    """Reports a NoSchedule taint on a node that stays, and a fence with no evicted pod to steer."""

    def start(self) -> None:
        self._fenced_at: dict[str, datetime] = {}
        self._uncertain: set[str] = set()  # by UID, evicted pods whose owners may or may not run them again
        self._uncertain_until = LONG_AGO

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, Pod) and new is None and old.metadata.uid in self._uncertain:
            self._uncertain.remove(old.metadata.uid)
            self._uncertain_until = self.record.now + STALE
        if not isinstance(old, Node) or (isinstance(new, Node) and new.spec.taints == old.spec.taints):
            return
        if not (isinstance(new, Node) and among(FENCE_TAINT, new.spec.taints)):
            if old.name in self._fenced_at and not self.demand.displaced:
                self._report_idle([old.name])
            self._fenced_at.pop(old.name, None)
        elif not among(FENCE_TAINT, old.spec.taints) and change.author == CONTROLLER:
            self._fenced_at[old.name] = self.record.now
        if isinstance(new, Node) and change.author == CONTROLLER:
            self._check_closing(old, new)

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        if len(self.demand.displaced) == 1 and self.demand.wanting.get(pod.metadata.uid) in self.demand.displaced:
            self._report_idle(self._fenced_at)  # they have stood idle until this eviction
        claim = self.record.claim_on(pod.spec.node_name)
        if claim and claim.move and pod.is_workload and pod.controller and not rules.comes_back(pod):
            self.review()
            if pod.key in self.record.pods:
                self._uncertain.add(pod.metadata.uid)
            else:
                self._uncertain_until = self.record.now + STALE

    def review(self) -> None:
        if not self.demand.displaced:
            self._report_idle(self._fenced_at)

    def _check_closing(self, old: Node, new: Node) -> None:
        claim = self.record.claim_on(new.name)
        if claim and (claim.leaving or claim.rolled_back_at >= self.record.known_until):
            return
        declared = claim.latest.spec.all_taints if claim else ()
        for taint in new.spec.taints:
            ours = taint.key.startswith(keys.OWN_PREFIX) or (claim and taint.key == keys.DISRUPTED)
            if ours and taint.effect != PREFER_NO_SCHEDULE and not among(taint, (*old.spec.taints, *declared)):
                self.report(f"node {new.name} is not going, and was given the taint {taint}")

    def _is_idle(self, name: str) -> bool:
        record = self.record
        since = max(self._fenced_at[name], self.demand.all_bound_at, record.resumed_at, self._uncertain_until)
        return record.deadlines_apply and not self._uncertain and record.now - since > STALE

    def _report_idle(self, names: Iterable[str]) -> None:
        """Reports an idle fence among these, once for all the fences that stand together."""
        if name := next(filter(self._is_idle, names), None):
            self._fenced_at.clear()
            self.report(f"node {name} stayed fenced for over {format_duration(STALE)} with no evicted pod to steer")


class ReplicaSpreadChecker(Checker, promise="Does no harm"):
    """Reports fences that crowd a workload's new replicas onto one node, or into one zone."""

    def start(self) -> None:
        self._fenced: dict[str, datetime] = {}  # since when
        self._crowded: dict[tuple[str, str, str], list[Pod]] = defaultdict(list)  # by owner, topology key and domain

    def changed(self, change: ApiChange) -> None:
        if isinstance(node := change.new or change.old, Node):
            if change.new is not None and among(FENCE_TAINT, node.spec.taints):
                self._fenced.setdefault(node.name, self.record.now)
            else:
                self._fenced.pop(node.name, None)

    def bound(self, pod: Pod, replica: TrackedReplica | None) -> None:
        record = self.record
        if not self._fenced or pod.spec.node_name in self._fenced or (replica and replica.move):
            return
        if max(self._fenced.values()) < record.resumed_at > record.known_until:
            return  # a controller that was killed has left them, and the next has had no time to take them down
        owner, host = pod.controller, record.nodes.get(pod.spec.node_name)
        steered = pod.is_workload and rules.is_plain(pod) and not tolerated(FENCE_TAINT, pod.spec.tolerations)
        if not (owner and host and steered):
            return
        for key, what in ((keys.HOSTNAME, "node"), (keys.ZONE, "zone")):
            domain = host.metadata.labels.get(key, "")
            others = [node for node in record.nodes.values() if node.metadata.labels.get(key, domain) != domain]
            if any(self._fits(pod, node) for node in others if node.name not in self._fenced):
                continue
            if any(self._fits(pod, node) and not self._hosts(node, owner.uid) for node in others):
                crowd = self._crowded[owner.uid, key, domain]
                crowd[:] = [*(other for other in crowd if other.key in record.pods), pod]
                if len(crowd) == TOO_MANY_TOGETHER:
                    replicas = f"{TOO_MANY_TOGETHER} replicas of {owner.kind} {pod.metadata.namespace}/{owner.name}"
                    self.report(f"{replicas} went to {what} {domain}, since every other with room was fenced")
                return

    def _hosts(self, node: Node, owner_uid: str) -> bool:
        return any(pod.controller and pod.controller.uid == owner_uid for pod in self.record.pods_on(node))

    def _fits(self, pod: Pod, node: Node) -> bool:
        if not rules.selects_node(pod, node) or not rules.tolerates_node(pod.spec, node):
            return False
        load = Counter(asked := rules.requests_of(pod.spec))
        for other in self.record.pods_on(node):
            if any(_matches(term, other, pod) for term in other.spec.affinity.pod_anti_affinity.required):
                return False
            load.update({} if other.finished else rules.requests_of(other.spec))
        room = readable_resources(node.status.allocatable)
        return all(load[resource] <= room.get(resource, 0) for resource in asked)


class PodAffinityChecker(Checker, promise="Does no harm"):
    """Reports a move that takes the last pod that another requires out of a domain it cannot leave."""

    def start(self) -> None:
        self._dependants: dict[str, Pod] = {}

    def changed(self, change: ApiChange) -> None:
        if isinstance(pod := change.new or change.old, Pod) and pod.spec.affinity.pod_affinity.required:
            self._dependants.pop(pod.key, None)
            if change.new and pod.spec.node_name and not (pod.deleting or pod.finished):
                self._dependants[pod.key] = pod

    def bound(self, pod: Pod, replica: TrackedReplica | None) -> None:
        record = self.record
        if not (self._dependants and replica and (move := replica.move) and (left := replica.left)):
            return
        forced = not move.consolidates and any(record.by_uid[uid].has_grace_period for uid in move.sources)
        if forced or record.input_at >= move.began:
            return
        for dependant in self._dependants.values():
            for term, domain in self._pinned_terms(dependant):
                was_here = left.metadata.labels.get(term.topology_key) == domain
                if was_here and _matches(term, dependant, pod) and not self._is_met(dependant, term, domain):
                    requires = f"pod {dependant.key} requires it there and cannot follow"
                    self.report(f"move {move.id} took pod {pod.key} out of {domain}, though {requires}")

    def _pinned_terms(self, pod: Pod) -> Iterator[tuple[PodAffinityTerm, str]]:
        """Yields the pod's affinity terms whose domain a selector or a volume keeps it in."""
        record, node = self.record, self.record.nodes.get(pod.spec.node_name)
        for term in pod.spec.affinity.pod_affinity.required:
            key = term.topology_key
            if node and (domain := node.metadata.labels.get(key)) and not _matches(term, pod, pod):
                claims = (volume.persistent_volume_claim for volume in pod.spec.volumes)
                names = (f"{pod.metadata.namespace}/{claim.claim_name}" for claim in claims if claim)
                if key in pod.spec.node_selector or any(record.domains_of(name, key) == {domain} for name in names):
                    yield term, domain

    def _is_met(self, dependant: Pod, term: PodAffinityTerm, domain: str) -> bool:
        """Whether the term is met in the domain, or may yet be by a pod that has no node."""
        record = self.record
        if any(_matches(term, dependant, replica.pod) for replica in self.demand.displaced):
            return True
        required = (pod for pod in record.pods.values() if not pod.finished and _matches(term, dependant, pod))
        hosts = (record.nodes.get(pod.spec.node_name) for pod in required if not (pod.deleting or pod.detached_from))
        return any(node is None or node.metadata.labels.get(term.topology_key) == domain for node in hosts)


def _matches(term: PodAffinityTerm, subject: Pod, other: Pod) -> bool:
    """Whether the subject's term selects the other pod. A namespace selector is taken to select all."""
    namespaces = term.namespaces or (subject.metadata.namespace,)
    within = term.namespace_selector is not None or other.metadata.namespace in namespaces
    return within and term.label_selector is not None and term.label_selector.matches(other.metadata.labels)
