"""Writes the records of what the controller did."""

from typing import Any

import msgspec

from nodesmith.api.history import MESSAGE, HistoryRecord
from nodesmith.controllers.runtime.context import BaseContext


def record(ctx: BaseContext, kind: str, cause: str, outcome: str, **facts: Any) -> None:
    """Logs one history record. `facts` are fields of `HistoryRecord`."""
    ctx.log.info(MESSAGE, **msgspec.to_builtins(HistoryRecord(1, kind, cause, outcome, **facts)))
