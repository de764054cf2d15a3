"""A cluster to ask about: from manifests, a dump or a snapshot, or read live."""

from collections.abc import Callable, Sequence
from pathlib import Path

from nodesmith.files.manifests import Manifest
from nodesmith.inputs.model import LoadedCluster, build_model
from nodesmith.inputs.reading import RawInput, read_files


def load(
    paths: Sequence[str | Path] = (),
    *,
    kubeconfig: Path | None = None,
    context: str | None = None,
    catalogue: str | Path | None = None,
    account: bool = False,
    amend: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> LoadedCluster:
    """Without paths, the live cluster. Raises InputError or KubeconfigError.

    With `account`, instance types and prices are read from AWS. `amend` may edit each manifest before it is judged.
    """
    return build_model(read(paths, kubeconfig, context), catalogue, amend, account=account)


def read(paths: Sequence[str | Path], kubeconfig: Path | None, context: str | None) -> RawInput:
    if paths:
        return read_files(paths)
    from nodesmith.inputs.live import read_cluster  # files need no HTTP client, which is slow to import

    return read_cluster(kubeconfig, context)
