"""What every checker has in common."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import ClassVar, NamedTuple

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import Job
from nodesmith.sim.checkers.demand import Demand, Replica
from nodesmith.sim.checkers.history import History, Unit
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.observer import ApiChange, VirtualMachine

SLACK = timedelta(minutes=5)
"""Added to each of the controller's own deadlines."""
EVENTS_ARRIVE = timedelta(seconds=30)


@dataclass(frozen=True)
class Violation:
    promise: str
    message: str
    time: datetime


class Wait(NamedTuple):
    """A state that is fine for a while. A new key starts the clock again."""

    key: Hashable
    patience: timedelta
    message: str


class Checker:
    """Override what you need. Each call comes after the history has taken the news in."""

    promise: ClassVar[str]

    def __init__(self, history: History, demand: Demand, report: Callable[[Violation], None]) -> None:
        self.history, self.demand, self._report = history, demand, report
        self.start()

    def start(self) -> None:
        """Sets up the checker's own memory."""

    def broken(self, message: str, time: datetime | None = None) -> None:
        self._report(Violation(self.promise, message, time or self.history.now))

    def changed(self, change: ApiChange) -> None:
        """Any write."""

    def bought(self, unit: Unit) -> None:
        """The controller has created a claim."""

    def marked(self, unit: Unit, move: Move) -> None:
        """The controller has made the claim a source of the move."""

    def deleted(self, unit: Unit) -> None:
        """The controller has deleted the claim or its node."""

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        """The controller has evicted or deleted a pod."""

    def landed(self, pod: Pod, replica: Replica | None) -> None:
        """A scheduler has bound the pod. `replica` is what it was while it wanted a place, if it did."""

    def job_failed(self, job: Job, reason: str) -> None:
        """A Job, or one of its indexes, has failed for good."""

    def launched(self, machine: VirtualMachine) -> None:
        """An instance has started."""

    def terminating(self, machine: VirtualMachine) -> None:
        """The controller has told an instance to shut down."""

    def review(self) -> None:
        """Called now and then, for verdicts that had to wait for more evidence."""

    def waits(self) -> Iterator[Wait]:
        """Everything that now waits for the controller."""
        return iter(())
