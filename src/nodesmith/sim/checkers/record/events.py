"""The controller's events, as far as the checkers read them."""

import re
from datetime import datetime
from typing import NamedTuple

_WAIT = re.compile(
    r"(?P<move>\w+ it (?P<others>and \d+ more )?would save (?P<bound>at most )?\$(?P<saving>[\d.]+) an hour)"
    r"[^;]*?(?:\(until (?P<until>\S+Z)\))?(?:;|$)"
)


class AnnouncedWait(NamedTuple):
    """What a node's event says of a move that does not pay yet."""

    move: str
    saving: float
    alone: bool
    exact: bool  # or else the saving is an upper bound
    until: datetime | None


class ExplanationEvent(NamedTuple):
    """An event in which the controller explains why an object waits or stays."""

    reason: str
    message: str
    said_at: datetime  # events may be written late, and out of order

    @property
    def place(self) -> str:
        """`nodeclaim/NAME` or `node/NAME`, for a nomination."""
        return self.message.rpartition(" ")[2] if self.reason == "Nominated" else ""

    @property
    def wait(self) -> AnnouncedWait | None:
        if (said := _WAIT.search(self.message)) is None:
            return None
        until = datetime.fromisoformat(said["until"]) if said["until"] else None
        return AnnouncedWait(said["move"], float(said["saving"]), not said["others"], not said["bound"], until)
