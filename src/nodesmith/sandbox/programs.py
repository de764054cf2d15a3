"""Finding the Kubernetes programs: on PATH, or else in the user's cache, where they are installed from conda-forge."""

import asyncio
import os
import platform
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from nodesmith.files.errors import InputError
from nodesmith.sandbox.processes import SandboxError, UnsupportedPlatform

KUBERNETES_VERSION = "1.34"
VERSION_VARIABLE = "NODESMITH_KUBERNETES_VERSION"
NAMES = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl")
_BUILT_FOR = (("Linux", "x86_64"), ("Darwin", "arm64"))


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

    finished = prefix / ".finished"
    if finished.exists():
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
