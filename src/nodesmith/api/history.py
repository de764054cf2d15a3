"""The log records from which `explain --history` answers. Users keep these, so a field may be added but not changed."""

from typing import Literal

from nodesmith.api.meta import Moment, Record

MESSAGE = "history"
LAUNCH, EVICTION, REMOVAL, ROLLBACK, FINISH = "launch", "eviction", "removal", "rollback", "finish"
EXTENSION, RESUMPTION, DOWNTIME = "extension", "resumption", "downtime"


class DownInterval(Record, frozen=True):
    """A time for which a workload had no Ready replica, after the eviction of its last one."""

    workload: str
    pod: str
    seconds: float
    ended: str
    """`ready`, `gone` if it wanted no replica any more, or `limit` if it was followed no longer."""


class HistoryRecord(Record, frozen=True):
    """One entry of the history that the controller writes to its log."""

    history_version: Literal[1]
    record: str
    cause: str
    outcome: str
    time: Moment | None = None
    """The logger adds it."""
    move: str = ""
    saving: float | None = None
    """Dollars an hour: as planned, and for a move's end as realised."""
    why: str = ""
    pod: str = ""
    owner: str = ""
    pods: tuple[str, ...] = ()
    """Those that a launch is for."""
    node: str = ""
    nodes: tuple[str, ...] = ()
    """A move's sources."""
    claim: str = ""
    pool: str = ""
    offering: str = ""
    price: float | None = None
    seconds: float | None = None
    """For which a move left workloads without a Ready replica, summed over them."""
    down: tuple[DownInterval, ...] = ()
