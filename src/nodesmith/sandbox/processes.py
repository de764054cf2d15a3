"""The sandbox's child processes and their private folder, none of which outlives this process, and how they fail."""

import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

# The watchdog leads the children's process group and reads a pipe that only we hold. The pipe closes even if we are
# killed outright, and the watchdog then removes the folder and kills its group.
_WATCHDOG = 'read -r _; command -p rm -rf -- "$1"; kill -s KILL 0'
_LOG_TAIL_LINES = 8


class SandboxError(Exception):
    """A program could not be installed, did not start or has stopped. The message is for the user."""


class UnsupportedPlatform(SandboxError):
    """The programs are not on PATH, and there is no build of them to install."""


class KubectlError(SandboxError):
    """A failure of kubectl. The message is what it wrote to stderr."""


class ChildProcesses:
    """Child processes in a process group of their own, so that Ctrl-C reaches only us, and we end them."""

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="nodesmith-"))
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "nodesmith-keeper", self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._children: dict[str, tuple[subprocess.Popen[bytes], Path]] = {}

    def start(self, name: str, argv: Sequence[str | Path], env: Mapping[str, str], log: Path | None = None) -> None:
        log = log or self.directory / f"{name}.log"
        try:
            with log.open("ab") as output:
                child = subprocess.Popen(
                    argv,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._watchdog.pid,
                )
        except OSError as error:
            raise SandboxError(f"could not start {name}: {error}") from error
        self._children[name] = (child, log)

    def check(self) -> None:
        """Raises SandboxError if a child has ended."""
        for name, (child, _) in self._children.items():
            if child.poll() is not None:
                raise self.failure(name, f"ended with status {child.returncode}")

    def failure(self, name: str, what: str) -> SandboxError:
        _, log = self._children[name]
        tail = log.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
        return SandboxError("\n".join([f"{name} {what}. The end of its log:", *tail]))

    def close(self) -> None:
        # Their state is thrown away, so there is nothing to gain from a graceful stop.
        try:
            for child, _ in reversed(self._children.values()):
                child.kill()
                child.wait()
        finally:
            self._watchdog.communicate()


def free_ports(count: int) -> list[int]:
    """Distinct loopback ports that were free a moment ago."""
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
