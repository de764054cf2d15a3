"""Which pod succeeds which: the pods that have been displaced, until others take their places."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from nodesmith.api import kinds
from nodesmith.api.annotations import DETACHED
from nodesmith.api.core.pods import Pod, owner_of
from nodesmith.api.core.quantity import Resources
from nodesmith.api.karpenter import DRIFTED, NodeClaim
from nodesmith.cluster.pod_needs import pod_requests
from nodesmith.controllers.disruption.marks import managed_claim
from nodesmith.controllers.disruption.owners import OwnerTracker, stand_in
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue, until_current
from nodesmith.planning.rules.drain import keeps_its_name
from nodesmith.planning.rules.lost_work import job_key
from nodesmith.planning.rules.records import is_marked

UNKNOWN_OWNER_TIMEOUT = timedelta(seconds=60)  # for a successor whose owner is not known to want one
ABSENCE_TIMEOUT = timedelta(minutes=10)  # beyond the owner's back-off, or since its last successor
ROLL_TIMEOUT = timedelta(minutes=15)  # beyond the pod's grace period: time enough to launch a node for its successor
ASK_OWNER_EVERY = timedelta(seconds=10)
FIRST_ASKED_AFTER = timedelta(seconds=1)  # a scale-down must not wait
CLOCKS_DIFFER_BY = timedelta(seconds=2)  # creation times are also rounded down to the second
MOST_REMEMBERED = 10_000


def lineage_of(pod: Pod) -> str:
    """What a pod shares with its successor: its owner, and in a StatefulSet its name too."""
    return f"{owner_of(pod)}/{pod.name}" if keeps_its_name(pod) else owner_of(pod)


@dataclass(eq=False)
class ExpectedSuccessor:
    """The successor that is expected for one displaced pod."""

    predecessor: Pod
    since: datetime
    pod: Pod | None = None
    """The successor, once it has appeared."""
    gone_at: datetime | None = None
    """When the predecessor's object went."""
    asked_at: datetime | None = None
    wanted: bool = False
    """Whether the owner is known to want a successor still, however long that takes."""


class ExpectedSuccessors:
    """A set of expected successors, and the rule that matches a new pod with one of them."""

    def __init__(self) -> None:
        self._by_owner: dict[str, dict[str, ExpectedSuccessor]] = {}  # then by the predecessor's UID

    def __iter__(self) -> Iterator[ExpectedSuccessor]:
        return iter([entry for entries in self._by_owner.values() for entry in entries.values()])

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def add(self, predecessor: Pod, since: datetime) -> ExpectedSuccessor:
        entries = self._by_owner.setdefault(owner_of(predecessor), {})
        return entries.setdefault(predecessor.metadata.uid, ExpectedSuccessor(predecessor, since))

    def discard(self, entry: ExpectedSuccessor) -> None:
        entries = self._by_owner.get(owner := owner_of(entry.predecessor), {})
        if entries.pop(entry.predecessor.metadata.uid, None) and not entries:
            del self._by_owner[owner]

    def get(self, predecessor: Pod) -> ExpectedSuccessor | None:
        return self._by_owner.get(owner_of(predecessor), {}).get(predecessor.metadata.uid)

    def with_owner_of(self, pod: Pod) -> Collection[ExpectedSuccessor]:
        return entries.values() if (entries := self._by_owner.get(owner_of(pod))) else ()

    def with_successor(self, pod: Pod) -> ExpectedSuccessor | None:
        return next((entry for entry in self.with_owner_of(pod) if entry.pod and _same(entry.pod, pod)), None)

    def match(self, pod: Pod, is_open: Callable[[ExpectedSuccessor], bool] | None = None) -> ExpectedSuccessor | None:
        """Returns the oldest entry of the pod's lineage that has no successor yet, among those that are open."""
        free = (entry for entry in self.with_owner_of(pod) if entry.pod is None)
        return next(filter(is_open, (e for e in free if lineage_of(e.predecessor) == lineage_of(pod))), None)


class SuccessorTracker:
    """Follows displaced pods to their successors: those of moves, those that went outside a move, and those of rolls.

    A pod can be in all three groups, since each wait has its own end.
    """

    def __init__(self, ctx: Context, owners: OwnerTracker) -> None:
        self._ctx, self._store, self._now, self._owners = ctx, ctx.store, ctx.clock.now, owners
        self.sizes: dict[str, Resources] = {}
        """By the UID of an owner, what its latest successor requested, if one was larger than its predecessor."""
        self.on_timeout: Callable[[], None] = lambda: None
        """Called when an absent pod's room is no longer kept."""
        self._stranded: dict[str, None] = {}
        self._absent, self._rolled = ExpectedSuccessors(), ExpectedSuccessors()
        self._gone: dict[str, ExpectedSuccessor] = {}  # the absent pods whose objects have gone, by UID
        self._queue = WorkQueue(ctx, "disruption.successor", self._review_absence)
        ctx.store.subscribe(kinds.POD, self._observe_absence)

    async def run(self) -> None:
        await self._queue.run()

    # A move expects a successor from just before each eviction, until that successor is bound.

    def observe(self, expected: ExpectedSuccessors, old: Pod | None, new: Pod | None) -> Pod | None:
        """Takes in a change to a pod, and returns the pod if it is one of the expected successors."""
        if old is not None and (new is None or not _same(old, new)):
            if entry := expected.with_successor(old):
                expected.discard(entry)
            if entry := expected.get(old):
                entry.gone_at = self._now()
            old = None
        if new is None:
            return None
        if old and new.detached_from and (entry := expected.get(old)):
            entry.gone_at = self._now()  # for its ReplicaSet
        entry = expected.with_successor(new) if old else expected.match(new, lambda e: self._can_follow(new, e))
        if entry is None:
            return None
        entry.pod = new
        if old is None:
            self._note_size(entry.predecessor, new)
        if new.spec.node_name or new.deleting or new.finished:
            expected.discard(entry)
        return new

    def drop_unevicted(self, expected: ExpectedSuccessors) -> None:
        for entry in expected:
            if not self._is_evicted(entry.predecessor):
                expected.discard(entry)

    async def drop_unwanted(self, expected: ExpectedSuccessors) -> None:
        """Stops expecting the successors that will not come."""
        now, answers = self._now(), dict[str, bool | None]()
        for entry in (entry for entry in expected if entry.pod is None):
            if not entry.wanted and entry.gone_at and now >= entry.gone_at + UNKNOWN_OWNER_TIMEOUT:
                expected.discard(entry)
            elif now >= (entry.asked_at or entry.since) + ASK_OWNER_EVERY:
                entry.asked_at = now
                if (lineage := lineage_of(entry.predecessor)) not in answers:
                    answers[lineage] = await self._owners.is_wanted(entry.predecessor)
                if (wanted := answers[lineage]) is False and entry.pod is None:
                    expected.discard(entry)
                entry.wanted = entry.wanted if wanted is None else wanted

    def due_at(self, entry: ExpectedSuccessor) -> datetime | None:
        """When a successor that has not appeared is to be created at the latest."""
        if entry.gone_at is None or entry.pod:
            return None
        return entry.gone_at + self._owners.longest_backoff(entry.predecessor)

    def is_overdue(self, entry: ExpectedSuccessor) -> bool:
        """Whether the owner wants a successor, and should have created it by now."""
        return entry.wanted and (due := self.due_at(entry)) is not None and self._now() >= due + ASK_OWNER_EVERY

    def note_stranded(self, expected: ExpectedSuccessors) -> None:
        """Remembers the unbound successors of a consolidation that has ended."""
        self._stranded |= {entry.pod.metadata.uid: None for entry in expected if entry.pod}
        while len(self._stranded) > MOST_REMEMBERED:
            del self._stranded[next(iter(self._stranded))]

    def was_left_stranded(self, pod: Pod) -> bool:
        """Whether a consolidation ended without this successor having a place. A launch for it is a rebuy."""
        return pod.metadata.uid in self._stranded

    def _can_follow(self, pod: Pod, entry: ExpectedSuccessor) -> bool:
        # A watch that is behind shows pods that were created before the eviction.
        is_later = (pod.metadata.creation_timestamp or entry.since) > entry.since - CLOCKS_DIFFER_BY
        return (is_later or keeps_its_name(pod)) and self._is_evicted(entry.predecessor)

    def _is_evicted(self, pod: Pod) -> bool:
        return _has_left(pod, self._store.get(kinds.POD, pod.key))

    def _note_size(self, evicted: Pod, successor: Pod) -> None:
        # Admission may make a pod larger than its predecessor is, which may also have been shrunk in place since.
        before, size = pod_requests(evicted.spec, evicted.status), pod_requests(successor.spec)
        if self.sizes.pop(owner_of(evicted), None) or any(size[name] > before.get(name, 0) for name in size):
            self.sizes[owner_of(evicted)] = size
        if len(self.sizes) > MOST_REMEMBERED:
            del self.sizes[next(iter(self.sizes))]

    # A pod that goes outside a move is absent until its successor is created, which may be late: a StatefulSet's
    # comes in its turn, and a Job's after a back-off.

    def absent_pods(self) -> tuple[Pod, ...]:
        """The pods that have gone, and whose room is to be kept for their successors."""
        return tuple(e.predecessor for e in self._absent if self._store.get(kinds.POD, e.predecessor.key) is None)

    async def recall_absent_pods(self) -> None:
        """Takes up the pods that were in a Job's back-off when the last controller stopped."""
        await until_current(self._ctx)
        active = Counter(job_key(pod) for pod in self._store.all(kinds.POD) if not (pod.deleting or pod.finished))
        for job in self._store.all(kinds.JOB):
            if job.failures or job.spec.pod_failure_policy:
                for number in range(active[job.key], job.pods_wanted):
                    pod = stand_in(kinds.JOB, job, f"{job.name}-(successor {number})")
                    self._note_gone(self._absent.add(pod, self._now()))

    def _observe_absence(self, old: Pod | None, new: Pod | None) -> None:
        if old is None:
            if new and self._absent and (entry := self._absent.match(new)):
                self._end_absence(entry)
                # If it has had to wait its turn, the turn of the others is coming.
                if entry.gone_at and self._now() - entry.gone_at > FIRST_ASKED_AFTER:
                    for other in self._absent.with_owner_of(new):
                        other.gone_at = other.gone_at and self._now()
            return
        if _calls_for_a_successor(old, new) and (keeps_its_name(old) or self._loses_its_node(old)):
            self._absent.add(old, self._now())
        if new is None and (entry := self._absent.get(old)):
            self._note_gone(entry)

    def _loses_its_node(self, pod: Pod) -> bool:
        node = self._store.get(kinds.NODE, pod.spec.node_name)
        return bool(pod.spec.node_name) and (node is None or node.deleting)

    def _note_gone(self, entry: ExpectedSuccessor) -> None:
        entry.gone_at = self._now()
        self._gone[entry.predecessor.metadata.uid] = entry
        self._queue.add_after(entry.predecessor.metadata.uid, FIRST_ASKED_AFTER)

    def _end_absence(self, entry: ExpectedSuccessor) -> None:
        self._gone.pop(entry.predecessor.metadata.uid, None)
        self._absent.discard(entry)

    async def _review_absence(self, uid: str) -> timedelta | None:
        if (entry := self._gone.get(uid)) is None or (gone_at := entry.gone_at) is None:
            return None
        wanted = await self._owners.is_wanted(entry.predecessor)
        timeout = self._owners.longest_backoff(entry.predecessor) + ABSENCE_TIMEOUT if wanted else UNKNOWN_OWNER_TIMEOUT
        if wanted is not False and self._now() < gone_at + timeout:
            return UNKNOWN_OWNER_TIMEOUT
        if uid in self._gone:
            self._end_absence(entry)
            self.on_timeout()
        return None

    # A roll expects a successor for each Ready pod that leaves a drifted node, until it is bound to a node that stays.
    # That goes by the pods alone, since a forced drift, an expiry or an interruption evicts outside any move.

    def observe_roll(self, old: Pod | None, new: Pod | None) -> tuple[NodeClaim, datetime] | None:
        """Takes in a change to a pod, which may bind a successor to a node that is not drifted.

        Returns that node's claim, and from when the node is to blame if the successor is not Ready.
        """
        if old and not old.deleting and _has_left(old, new):
            serves = old.ready and old.is_workload and old.controller
            claim = managed_claim(self._ctx, old.spec.node_name) if serves else None
            if claim and claim.status.is_true(DRIFTED) and self._is_going(claim):
                self._rolled.add(old, (new and new.metadata.deletion_timestamp) or self._now())
        if not (new and self._rolled and was_just_bound(old, new)):
            return None
        if (entry := self._rolled.match(new, self._is_awaited_by_roll)) is None:
            return None
        claim = managed_claim(self._ctx, new.spec.node_name)
        if claim and self._is_going(claim):  # it came back, and has yet to find its place
            return None
        self._rolled.discard(entry)
        # It may be waiting for a lock that a detached pod holds, which must not halt a roll.
        record = DETACHED.read(self._store.get(kinds.POD, entry.predecessor.key))
        since = max(record.deadline, self._now()) if record else self._now()
        return (claim, since) if claim and not claim.status.is_true(DRIFTED) else None

    def prune_rolls(self) -> None:
        for entry in self._rolled:
            if not self._is_awaited_by_roll(entry):
                self._rolled.discard(entry)

    def _is_awaited_by_roll(self, entry: ExpectedSuccessor) -> bool:
        return self._now() < entry.since + ROLL_TIMEOUT

    def _is_going(self, claim: NodeClaim) -> bool:
        return claim.deleting or is_marked(claim, self._store.nodes_of(claim))


def was_just_bound(old: Pod | None, new: Pod) -> bool:
    was_bound = old is not None and _same(old, new) and old.spec.node_name
    return bool(new.spec.node_name) and not (was_bound or new.deleting)


def _same(pod: Pod, other: Pod) -> bool:
    return pod.metadata.uid == other.metadata.uid


def _has_left(pod: Pod, current: Pod | None) -> bool:
    """Whether the pod's owner has lost it."""
    return current is None or current.deleting or not _same(pod, current) or current.detached_from is not None


def _calls_for_a_successor(old: Pod, new: Pod | None) -> bool:
    if keeps_its_name(old):
        return new is None
    # A Job may replace a pod while it stops. Its phase counts only until then, since a kubelet finishes every pod.
    return not (old.deleting or old.finished) and (new is None or new.deleting) and bool(job_key(old))
