"""Running simulations side by side, each in a process of its own, so that one can fail without harm to the others."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from threading import Event

from nodesmith.sim.outcome import Outcome

Message = float | str | Outcome | Exception
"""The share of a run that is done, a warning, or what the run ended with."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_parallel(calls: Sequence[Mapping[str, object]], jobs: int) -> Generator[tuple[int, Message], None, None]:
    """Calls `simulate` with each set of arguments, and yields the runs' indexes and messages as they come.

    Each run ends with an Outcome or an exception. Closing the generator ends the processes.
    """
    messages: SimpleQueue[tuple[int, Message]] = SimpleQueue()
    started: list[subprocess.Popen[bytes]] = []
    stopping = Event()

    def run(index: int) -> None:
        try:
            with tempfile.TemporaryFile() as errors, _start_worker(errors.fileno()) as process:
                started.append(process)
                if stopping.is_set():
                    return
                for message in _messages(process, calls[index]):
                    messages.put((index, message))
                    if isinstance(message, Outcome | Exception):
                        return
                status = process.wait()
                errors.seek(0)
                raise ChildProcessError(_cause_of_death(status, errors.read().decode(errors="replace")))
        except Exception as error:  # whatever it is, the run must be seen to end
            messages.put((index, error))

    pool, unfinished = ThreadPoolExecutor(jobs), set(range(len(calls)))
    try:
        for index in range(len(calls)):
            pool.submit(run, index)
        while unfinished:
            index, message = messages.get()
            if index in unfinished:
                yield index, message
            if isinstance(message, Outcome | Exception):
                unfinished.discard(index)
    finally:
        stopping.set()
        for process in started:
            process.kill()
        pool.shutdown(cancel_futures=True)


def _start_worker(errors: int) -> subprocess.Popen[bytes]:
    # -P keeps the working folder off the path. In a session of its own, the worker gets no Ctrl-C to print a trace of.
    command = [sys.executable, "-P", "-m", "nodesmith.sim.worker"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True)


def _messages(process: subprocess.Popen[bytes], call: Mapping[str, object]) -> Generator[Message, None, None]:
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):  # it has died
        pickle.dump(call, process.stdin)
        process.stdin.flush()
        while True:
            yield pickle.load(process.stdout)


def _cause_of_death(status: int, errors: str) -> str:
    if status < 0:
        hint = "; if memory ran out, lower --jobs" if -status == signal.SIGKILL else ""
        return f"its process was ended by a signal ({signal.strsignal(-status)}){hint}"
    lines = filter(None, (line.strip(" |+-") for line in reversed(errors.splitlines())))  # a group's frame is no cause
    return f"a fault in nodesmith itself: {next(lines, f'exit status {status}')}"
