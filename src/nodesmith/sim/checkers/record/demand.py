"""The replicas that want a place, followed from each displaced pod to its successor."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.sim.checkers.record.cluster import STALE, ClusterHistory, TrackedClaim, TrackedMove
from nodesmith.sim.checkers.record.events import ExplanationEvent
from nodesmith.sim.checkers.record.rules import comes_back, requests_of
from nodesmith.sim.cluster.workloads.base import is_active
from nodesmith.sim.observer import GARBAGE_COLLECTOR, USER, WORKLOADS

_NO_SUCCESSOR_EXPECTED = (USER, WORKLOADS, GARBAGE_COLLECTOR)  # when these delete a pod
_SAME_DECISION = timedelta(seconds=1)  # between a claim and a nomination that the same plan made


@dataclass(eq=False)
class TrackedReplica:
    """A pod that wants a place and, if it is displaced, its successors until one of them has one."""

    pod: Pod
    move: TrackedMove | None = None  # the move that displaced it, or whose successor preempted it
    event: ExplanationEvent | None = None
    caused: TrackedClaim | None = None  # the claim that it is nominated for, if that was bought for it
    nominations: set[TrackedClaim] = field(default_factory=set)  # every claim that it has been told to wait for
    gone_at: datetime | None = None  # when its pod went, while no successor has appeared
    left: Node | None = None  # the node that it was last taken from


class DemandTracker:
    """The replicas that want a place now, and those that lately did."""

    def __init__(self, record: ClusterHistory) -> None:
        self._record = record
        self.wanting: dict[str, TrackedReplica] = {}
        """By the UID of the newest pod: unschedulable, on a node that is leaving, or awaiting a successor."""
        self.displaced: set[TrackedReplica] = set()  # those that a move has evicted, and whose successors are not bound
        self.changed_at = self.all_bound_at = record.now
        self._awaiting_successor: dict[str, deque[TrackedReplica]] = defaultdict(deque)  # by owner
        self._met: deque[tuple[datetime, TrackedReplica]] = deque(maxlen=50_000)
        self._ended: deque[tuple[datetime, Pod]] = deque()  # bound pods that lately finished or began to stop

    def since(self, moment: datetime) -> list[TrackedReplica]:
        """Every replica that has wanted a place at any time since then."""
        replicas = list(self.wanting.values())
        for met_at, replica in reversed(self._met):
            if met_at < moment:
                break
            replicas.append(replica)
        return replicas

    def note_pod(self, old: Pod | None, new: Pod | None, author: str) -> None:
        pod = new or old
        if pod is None or pod.is_daemon or pod.is_static:
            return
        if pod.detached_from or (old and old.detached_from):
            self._note_detached(old, new, author)
            return
        uid = pod.metadata.uid
        if old is None:
            self._follow_successor(pod)
        elif old.spec.node_name and is_active(old) and not (new and is_active(new)) and uid not in self.wanting:
            self._lately_ended().append((self._record.now, old))
        if replica := self.wanting.get(uid):
            replica.pod = pod
        if old and not old.deleting and (new is None or new.deleting):
            self._leaves(old, author)
        if new is None:
            if replica := self.wanting.get(uid):
                replica.gone_at = self._record.now
        elif new.finished:
            self._record.note_input(affects_room=False)
            self._satisfy(new)
        elif new.spec.node_name and not (old and old.spec.node_name):
            self._bound(new)
        elif new.unschedulable and not new.deleting:
            self._want(new)

    def note_leaving(self, claim: TrackedClaim) -> None:
        """Updates the claim's pods when it starts or ceases to leave."""
        for pod in self._record.pods_on(claim.node):
            if pod.detached_from:
                continue
            if pod.is_workload and claim.leaving:
                self._want(pod).move = claim.displacing
            elif not pod.deleting:
                self._satisfy(pod)
        now = self._record.now
        for _, pod in self._lately_ended() if claim.leaving else ():
            # A watch that is behind still shows it running there.
            if claim.node and pod.spec.node_name == claim.node.name and pod.metadata.uid not in self.wanting:
                self._met.append((now, TrackedReplica(pod)))

    def note_preemption(self, victim: Pod, preemptor: Pod) -> None:
        if victim.is_workload and (blamed := self.wanting.get(preemptor.metadata.uid)):
            self._want(victim).move = blamed.move
        elif replica := self.wanting.get(victim.metadata.uid):
            replica.move = None  # it goes for a newcomer, even if its node is a source

    def note_event(self, uid: str, event: ExplanationEvent) -> None:
        if (replica := self.wanting.get(uid)) is None:
            return
        claim, replica.event = self._record.place_named_by(event), event
        if claim:
            replica.nominations.add(claim)
        if claim is not replica.caused:
            replica.caused = claim if claim and event.said_at - claim.seen_at < _SAME_DECISION else None

    def forget_unwanted(self) -> None:
        """Forgets the lost pods that their owners no longer want."""
        for replica in [r for r in self.wanting.values() if r.gone_at and self._record.now - r.gone_at > STALE]:
            if not self._record.owners.want_back(replica.pod):
                self._satisfy(replica.pod)

    def _note_detached(self, old: Pod | None, new: Pod | None, author: str) -> None:
        """A pod is displaced when it is detached. From then on only its successor wants a place."""
        if old is None:
            return
        claim = self._record.claim_on(old.spec.node_name)
        if not old.detached_from:
            self._leaves(old, author)
            if replica := self.wanting.get(old.metadata.uid):
                replica.gone_at = self._record.now
        elif new and new.controller:
            awaiting = self._awaiting_successor[new.controller.uid]
            if (replica := self.wanting.get(new.metadata.uid)) and replica in awaiting:
                awaiting.remove(replica)
            self._satisfy(new)
            if claim and claim.leaving:
                self._want(new).move = claim.displacing
        elif claim and claim.move and not old.deleting and (new is None or new.deleting):
            claim.move.progress += 1

    def _lately_ended(self) -> deque[tuple[datetime, Pod]]:
        while self._ended and self._ended[0][0] < self._record.now - STALE:
            self._ended.popleft()
        return self._ended

    def _want(self, pod: Pod) -> TrackedReplica:
        if pod.metadata.uid not in self.wanting:
            self.wanting[pod.metadata.uid] = TrackedReplica(pod)
            self.changed_at = self._record.now
        return self.wanting[pod.metadata.uid]

    def _satisfy(self, pod: Pod) -> None:
        if replica := self.wanting.pop(pod.metadata.uid, None):
            self.changed_at = self._record.now
            self._met.append((self._record.now, replica))
            self._settle(replica)

    def _settle(self, replica: TrackedReplica) -> None:
        if replica in self.displaced:
            self.displaced.remove(replica)
            self.all_bound_at = self._record.now

    def _leaves(self, pod: Pod, author: str) -> None:
        if (claim := self._record.claim_on(pod.spec.node_name)) and claim.move:
            claim.move.progress += 1
        if pod.controller and comes_back(pod) and author not in _NO_SUCCESSOR_EXPECTED and not pod.finished:
            self._awaiting_successor[pod.controller.uid].append(replica := self._want(pod))
            replica.left = self._record.nodes.get(pod.spec.node_name)
            if replica.move:
                self.displaced.add(replica)
        else:
            self._satisfy(pod)

    def _follow_successor(self, pod: Pod) -> None:
        replica = self._predecessor_of(pod)
        if replica is None or requests_of(pod.spec) - requests_of(replica.pod.spec):  # nobody foresees a larger one
            self._record.note_input()
            self._record.needs_changed_at = self._record.now if replica else self._record.needs_changed_at
        if replica:
            del self.wanting[replica.pod.metadata.uid]
            replica.pod, replica.gone_at = pod, None
            self.wanting[pod.metadata.uid] = replica

    def _predecessor_of(self, pod: Pod) -> TrackedReplica | None:
        """Takes the oldest lost pod that the new one succeeds. A StatefulSet's succeeds only its namesake."""
        if (owner := pod.controller) is None or not (awaiting := self._awaiting_successor.get(owner.uid)):
            return None
        while awaiting and awaiting[0].pod.metadata.uid not in self.wanting:
            awaiting.popleft()
        for replica in awaiting:
            if replica.pod.metadata.uid in self.wanting and (owner.kind != "StatefulSet" or replica.pod.key == pod.key):
                awaiting.remove(replica)
                return replica
        return None

    def _bound(self, pod: Pod) -> None:
        replica, claim = self.wanting.get(pod.metadata.uid), self._record.claim_on(pod.spec.node_name)
        if replica is None or replica.move is None:
            self._record.newcomer_at = self._record.now
        if replica:
            self._settle(replica)
        if claim and claim.leaving:
            self._want(pod).move = claim.displacing
        else:
            self._satisfy(pod)
