"""Finding the Kubernetes programs: on PATH, or else in the user's cache."""

import os
import platform
import re
import shutil
from pathlib import Path

import platformdirs

from nodesmith.files.errors import InputError
from nodesmith.sandbox.processes import UnsupportedPlatform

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
    from nodesmith.sandbox.install import install_once  # needs fcntl, which not every platform has

    prefix = platformdirs.user_cache_path("nodesmith") / f"kubernetes-{version}"
    install_once(prefix, [f"kubernetes-{part} {version}.*" for part in ("server", "client")] + ["etcd 3.*"])
    return {name: prefix / "bin" / name for name in NAMES}
