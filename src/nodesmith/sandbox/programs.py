"""The sandbox's programs: found on PATH or installed in the user's cache, and run as children that die with us."""

import asyncio
import contextlib
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

from nodesmith.files.errors import InputError

KUBERNETES_VERSION = "1.34"
VERSION_VARIABLE = "NODESMITH_KUBERNETES_VERSION"
NAMES = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl")
_BUILT_FOR = (("Linux", "x86_64"), ("Darwin", "arm64"))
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


def find_programs(version: str | None = None) -> dict[str, Path]:
    """Each program's path, for the version given here or in the environment. Raises InputError and SandboxError.

    With no version, PATH is used if it has them all, since a mixture of versions may not work.
    """
    asked = os.environ.get(VERSION_VARIABLE) or None if version is None else version
    on_path = {name: Path(path) for name in NAMES if (path := shutil.which(name))}
    if asked is None and len(on_path) == len(NAMES):
        return on_path
    version = KUBERNETES_VERSION if asked is None else asked.removeprefix("v")
    if not re.fullmatch(r"1(\.[0-9]{1,3}){1,2}", version):
        raise InputError(f"{asked!r} is not a version of Kubernetes, such as {KUBERNETES_VERSION}")
    system, machine = platform.system(), platform.machine()
    if (system, machine) not in _BUILT_FOR:
        missing = ", ".join(name for name in NAMES if name not in on_path)
        raise UnsupportedPlatform(
            f"conda-forge has no build of the Kubernetes {version} control plane for {system} on {machine}; "
            + (f"put these programs on PATH: {missing}" if missing else "ask for no version, to use the one on PATH")
        )

    prefix = platformdirs.user_cache_path("nodesmith") / f"kubernetes-{version}"
    install_once(prefix, [f"kubernetes-{part} {version}.*" for part in ("server", "client")] + ["etcd 3.*"])
    return {name: prefix / "bin" / name for name in NAMES}


def install_once(prefix: Path, specs: Sequence[str]) -> None:
    """Installs unless an earlier call finished. Concurrent calls take turns, and an interrupted one is redone."""
    import fcntl  # not every platform has it

    if (finished := prefix / ".finished").exists():
        return
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (prefix.parent / "install.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not finished.exists():
                print(f"Installing {', '.join(specs)} from conda-forge into {prefix}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                try:
                    asyncio.run(_download_and_link(prefix, specs))
                except Exception:
                    shutil.rmtree(prefix, ignore_errors=True)
                    raise
                finished.touch()
    except Exception as error:  # py-rattler's exceptions have no common base
        cause = " ".join(str(error).split())
        raise SandboxError(f"could not install Kubernetes from conda-forge into {prefix}: {cause}") from error


async def _download_and_link(prefix: Path, specs: Sequence[str]) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = prefix / ".downloads"
    gateway = Gateway(cache_dir=downloads / "index", show_progress=True)
    records = await solve(["conda-forge"], specs, gateway=gateway, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=True)
    shutil.rmtree(downloads, ignore_errors=True)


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
