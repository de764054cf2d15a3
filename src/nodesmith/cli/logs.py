"""JSON logs in Karpenter's shape: one object a line, which starts with level, time, logger and message."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import msgspec
import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from nodesmith.files.errors import InputError

_LEVELS = {"warning": "WARN", "exception": "ERROR", "critical": "ERROR"}


@contextmanager
def json_logger(level: str, paths: str, error_paths: str) -> Iterator[FilteringBoundLogger]:
    """A JSON logger, for libraries' warnings too. Paths are `stdout`, `stderr` or files, joined by commas."""
    with ExitStack() as stack:
        outputs = _Outputs(_open(paths, "log-output-paths", stack), _open(error_paths, "log-error-output-paths", stack))
        log: FilteringBoundLogger = structlog.wrap_logger(
            outputs,
            processors=[structlog.processors.format_exc_info, _render],
            wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        ).bind()
        handler = _Forwarder(log)
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        yield log


def _open(paths: str, flag: str, stack: ExitStack) -> list[BinaryIO]:
    # Unbuffered, so that a kill loses no line and a full disk leaves nothing to fail again at exit.
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    files: list[BinaryIO] = []
    for path in filter(None, map(str.strip, paths.split(","))):
        try:
            if path in streams:
                files.append(stack.enter_context(open(streams[path].fileno(), "wb", 0, closefd=False)))  # noqa: SIM115
            else:
                files.append(stack.enter_context(Path(path.removeprefix("file://")).open("ab", 0)))  # noqa: SIM115
        except OSError as error:
            raise InputError(f"--{flag}: cannot write to {path}: {error.strerror}") from None
    return files


def _render(_: object, method: str, event: EventDict) -> bytes:
    line = {
        "level": _LEVELS.get(method, method.upper()),
        "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "logger": event.pop("logger", "controller"),
        "message": event.pop("event", ""),
    }
    # A field named like one of the four must not replace it.
    line |= {"stacktrace" if key == "exception" else f"{key}_" if key in line else key: v for key, v in event.items()}
    try:
        return msgspec.json.encode(line, enc_hook=str) + b"\n"
    except (TypeError, ValueError):  # such as a file name that is not UTF-8
        return msgspec.json.encode({key: str(v).encode(errors="replace").decode() for key, v in line.items()}) + b"\n"


class _Outputs:
    """Writes each line to every file. A log that cannot be written must not stop the controller."""

    def __init__(self, files: list[BinaryIO], error_files: list[BinaryIO]) -> None:
        self._files, self._error_files = files, error_files

    def _write(self, line: bytes) -> None:
        for file in self._files:
            try:
                file.write(line)
            except OSError as error:
                for error_file in self._error_files:
                    with suppress(OSError):
                        error_file.write(_render(None, "error", {"event": "could not log", "error": str(error)}))

    debug = info = warning = error = critical = exception = _write


class _Forwarder(logging.Handler):
    def __init__(self, log: FilteringBoundLogger) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        say = self._log.error if record.levelno >= logging.ERROR else self._log.warning
        say(record.getMessage(), logger=record.name, exc_info=record.exc_info)
