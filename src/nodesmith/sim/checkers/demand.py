"""Which replicas want a place, followed from each displaced pod to its successor."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.sim.checkers.history import STALE, History, Unit, Word
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.owners import comes_back
from nodesmith.sim.checkers.rules import requests_of
from nodesmith.sim.observer import GARBAGE_COLLECTOR, USER, WORKLOADS

_OWE_NOTHING = (USER, WORKLOADS, GARBAGE_COLLECTOR)
_SAME_DECISION = timedelta(seconds=1)


@dataclass(eq=False)
class Replica:
    """A pod and, if it is displaced, its successors until one of them has a place."""

    pod: Pod
    since: datetime
    move: Move | None = None
    """The move that displaced it, or whose successor preempted it."""
    word: Word | None = None
    caused: Unit | None = None
    """The claim that it is nominated for, if that was bought for it."""
    nominations: set[Unit] = field(default_factory=set)
    """Every claim that it has been told to wait for."""
    gone_at: datetime | None = None
    """When its pod went, while no successor has appeared."""
    left: Node | None = None
    """The node that it was last taken from."""


class Demand:
    def __init__(self, history: History) -> None:
        self._history = history
        self.wanting: dict[str, Replica] = {}
        """By the UID of the newest pod: unschedulable, on a node that is leaving, or owed a successor."""
        self.displaced: set[Replica] = set()
        """Those that a move has evicted, and whose successors are not bound."""
        self.changed_at = self.all_bound_at = history.now
        self._owed: dict[str, deque[Replica]] = defaultdict(deque)  # by owner
        self._met: deque[tuple[datetime, Replica]] = deque(maxlen=50_000)
        self._ended: deque[tuple[datetime, Pod]] = deque()  # bound pods that lately finished or began to stop

    def since(self, moment: datetime) -> list[Replica]:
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
        if old is None:
            self._inherit(pod)
        elif old.spec.node_name and _runs(old) and not (new and _runs(new)) and old.metadata.uid not in self.wanting:
            self._lately_ended().append((self._history.now, old))
        if replica := self.wanting.get(pod.metadata.uid):
            replica.pod = pod
        if old and not old.deleting and (new is None or new.deleting):
            self._leaves(old, author)
        if new is None:
            if replica := self.wanting.get(pod.metadata.uid):
                replica.gone_at = self._history.now
        elif new.finished:
            self._history.disturb(upsets=False)
            self._satisfy(new)
        elif new.spec.node_name and not (old and old.spec.node_name):
            self._lands(new)
        elif new.unschedulable and not new.deleting:
            self._want(new)

    def note_unit(self, unit: Unit) -> None:
        """Call it when the unit starts or ceases to leave."""
        for pod in self._history.pods_on(unit.node):
            if pod.is_workload and unit.leaving:
                self._want(pod).move = unit.displacing
            elif not pod.deleting:
                self._satisfy(pod)
        now = self._history.now
        for _, pod in self._lately_ended() if unit.leaving else ():
            # A watch that is behind still shows it running there.
            if unit.node and pod.spec.node_name == unit.node.name and pod.metadata.uid not in self.wanting:
                self._met.append((now, Replica(pod, now)))

    def note_preemption(self, victim: Pod, preemptor: Pod) -> None:
        if victim.is_workload and (culprit := self.wanting.get(preemptor.metadata.uid)):
            self._want(victim).move = culprit.move
        elif replica := self.wanting.get(victim.metadata.uid):
            replica.move = None  # it goes for a newcomer, even if its node is a source

    def note_word(self, uid: str, word: Word) -> None:
        if (replica := self.wanting.get(uid)) is None:
            return
        unit, replica.word = self._history.place_named_by(word), word
        if unit:
            replica.nominations.add(unit)
        if unit is not replica.caused:
            replica.caused = unit if unit and word.said_at - unit.seen_at < _SAME_DECISION else None

    def lapse(self) -> None:
        """Forgets the debts that their owners no longer want."""
        for replica in [r for r in self.wanting.values() if r.gone_at and self._history.now - r.gone_at > STALE]:
            if not self._history.owners.want_back(replica.pod):
                self._satisfy(replica.pod)

    def _lately_ended(self) -> deque[tuple[datetime, Pod]]:
        while self._ended and self._ended[0][0] < self._history.now - STALE:
            self._ended.popleft()
        return self._ended

    def _want(self, pod: Pod) -> Replica:
        if pod.metadata.uid not in self.wanting:
            self.wanting[pod.metadata.uid] = Replica(pod, self._history.now)
            self.changed_at = self._history.now
        return self.wanting[pod.metadata.uid]

    def _satisfy(self, pod: Pod) -> None:
        if replica := self.wanting.pop(pod.metadata.uid, None):
            self.changed_at = self._history.now
            self._met.append((self._history.now, replica))
            self._settle(replica)

    def _settle(self, replica: Replica) -> None:
        if replica in self.displaced:
            self.displaced.remove(replica)
            self.all_bound_at = self._history.now

    def _leaves(self, pod: Pod, author: str) -> None:
        if (unit := self._history.unit_on(pod.spec.node_name)) and unit.move:
            unit.move.progress += 1
        if pod.controller and comes_back(pod) and author not in _OWE_NOTHING and not pod.finished:
            self._owed[pod.controller.uid].append(replica := self._want(pod))
            replica.left = self._history.nodes.get(pod.spec.node_name)
            if replica.move:
                self.displaced.add(replica)
        else:
            self._satisfy(pod)

    def _inherit(self, pod: Pod) -> None:
        replica = self._debt_for(pod)
        if replica is None or requests_of(pod) - requests_of(replica.pod):  # nobody could foresee a larger successor
            self._history.disturb()
        if replica:
            del self.wanting[replica.pod.metadata.uid]
            replica.pod, replica.gone_at = pod, None
            self.wanting[pod.metadata.uid] = replica

    def _debt_for(self, pod: Pod) -> Replica | None:
        """Takes the oldest of its owner's debts that the new pod pays. A StatefulSet's pays only its namesake's."""
        if (owner := pod.controller) is None or not (debts := self._owed.get(owner.uid)):
            return None
        while debts and debts[0].pod.metadata.uid not in self.wanting:
            debts.popleft()
        for replica in debts:
            if replica.pod.metadata.uid in self.wanting and (owner.kind != "StatefulSet" or replica.pod.key == pod.key):
                debts.remove(replica)
                return replica
        return None

    def _lands(self, pod: Pod) -> None:
        replica, unit = self.wanting.get(pod.metadata.uid), self._history.unit_on(pod.spec.node_name)
        if replica is None or replica.move is None:
            self._history.newcomer_at = self._history.now
        if replica:
            self._settle(replica)
        if unit and unit.leaving:
            self._want(pod).move = unit.displacing
        else:
            self._satisfy(pod)


def _runs(pod: Pod) -> bool:
    return not (pod.deleting or pod.finished)
