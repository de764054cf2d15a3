"""The base class of the checkers, and the waits that they report."""

from collections.abc import Callable, Hashable, Iterator
from datetime import datetime, timedelta
from typing import ClassVar, NamedTuple

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import Job
from nodesmith.sim.checkers.record.cluster import ClusterHistory, TrackedClaim, TrackedMove
from nodesmith.sim.checkers.record.demand import DemandTracker, TrackedReplica
from nodesmith.sim.checkers.record.events import ExplanationEvent
from nodesmith.sim.observer import ApiChange, VirtualMachine
from nodesmith.sim.outcome import Violation

SLACK = timedelta(minutes=5)  # added to each of the controller's own deadlines
EVENTS_ARRIVE = timedelta(seconds=30)  # by then the events that tell what a launch was for have been written


class BoundedWait(NamedTuple):
    """A state that is a violation only once it has lasted for `limit`. A new key starts the clock again."""

    key: Hashable
    limit: timedelta
    message: str


class Checker:
    """A watcher of one part of a promise. Each hook is called after the record has taken the change in."""

    promise: ClassVar[str]

    def __init_subclass__(cls, promise: str) -> None:
        cls.promise = promise

    def __init__(
        self, record: ClusterHistory, demand: DemandTracker, on_violation: Callable[[Violation], None]
    ) -> None:
        self.record, self.demand, self._on_violation = record, demand, on_violation
        self.start()

    def start(self) -> None:
        """Sets up the checker's own memory."""

    def report(self, message: str, time: datetime | None = None) -> None:
        self._on_violation(Violation(self.promise, message, time or self.record.now))

    def changed(self, change: ApiChange) -> None:
        """An object has been written."""

    def bought(self, claim: TrackedClaim) -> None:
        """The controller has created a claim."""

    def marked(self, claim: TrackedClaim, move: TrackedMove) -> None:
        """The controller has made the claim a source of the move."""

    def deleted(self, claim: TrackedClaim) -> None:
        """The controller has deleted the claim or its node."""

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        """The controller has evicted or deleted a pod, which may have been detached."""

    def detached(self, pod: Pod) -> None:
        """The controller has detached the pod, which is given as it was. Most rules take that for its eviction."""
        self.removed_pod(pod, evicted=True)

    def bound(self, pod: Pod, replica: TrackedReplica | None) -> None:
        """A scheduler has bound the pod. `replica` is what it was while it wanted a place, if it did."""

    def said(self, uid: str, event: ExplanationEvent) -> None:
        """The controller has written an event about the object."""

    def denied(self) -> None:
        """RBAC or admission has refused the controller something."""

    def job_failed(self, job: Job, reason: str) -> None:
        """A Job, or one of its indexes, has failed for good."""

    def launched(self, machine: VirtualMachine) -> None:
        """An instance has started."""

    def terminating(self, machine: VirtualMachine) -> None:
        """The controller has told an instance to shut down."""

    def review(self) -> None:
        """Gives the verdicts that had to wait for more evidence. It is called every few minutes."""

    def waits(self) -> Iterator[BoundedWait]:
        """Yields everything that now waits for the controller."""
        return iter(())
