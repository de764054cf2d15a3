"""Finding the Kubernetes programs: on PATH, or else in the user's cache."""

import platform
import shutil
from pathlib import Path

import platformdirs

from nodesmith.sandbox.errors import UnsupportedPlatform

KUBERNETES_VERSION = "1.34"
NAMES = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl")
_BUILT_FOR = (("Linux", "x86_64"), ("Darwin", "arm64"))


def find_programs() -> dict[str, Path]:
    """Each program's path. PATH is used only if it has them all, since a mixture of versions may not work."""
    on_path = {name: Path(path) for name in NAMES if (path := shutil.which(name))}
    if len(on_path) == len(NAMES):
        return on_path
    system, machine = platform.system(), platform.machine()
    if (system, machine) not in _BUILT_FOR:
        missing = ", ".join(name for name in NAMES if name not in on_path)
        raise UnsupportedPlatform(
            f"conda-forge has no build of the Kubernetes {KUBERNETES_VERSION} control plane for {system} on {machine}; "
            f"put these programs on PATH: {missing}"
        )
    from nodesmith.sandbox.install import install_once  # needs fcntl, which not every platform has

    prefix = platformdirs.user_cache_path("nodesmith") / f"kubernetes-{KUBERNETES_VERSION}"
    install_once(prefix, [f"kubernetes-{part} {KUBERNETES_VERSION}.*" for part in ("server", "client")] + ["etcd 3.*"])
    return {name: prefix / "bin" / name for name in NAMES}
