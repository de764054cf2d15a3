"""A progress bar on standard error, for terminals only, once the work has proved to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

QUIET_SECONDS = 2.0


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yields the function that takes the share that is done."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, began = bar.add_task(title, total=1), time.monotonic()

    def show(share: float) -> None:
        bar.update(task, completed=share)
        if not bar.live.is_started and time.monotonic() - began > QUIET_SECONDS:
            bar.start()
            bar.console.show_cursor()  # a signal may end the process with no chance to restore it

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
