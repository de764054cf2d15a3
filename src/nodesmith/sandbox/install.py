"""Installing conda-forge packages into a folder of their own."""

import asyncio
import fcntl
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from nodesmith.sandbox.processes import SandboxError


def install_once(prefix: Path, specs: Sequence[str]) -> None:
    """Installs unless an earlier call finished. Concurrent calls take turns, and an interrupted one is redone."""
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
