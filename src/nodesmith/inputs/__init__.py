"""The loader: from manifests, a dump, a snapshot or a live cluster to a cluster that can be planned or simulated."""

from collections.abc import Sequence
from pathlib import Path

from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.inputs.model import LoadedCluster, build_model
from nodesmith.inputs.reading import RawInput, read_files


def load(
    paths: Sequence[str | Path] = (),
    *,
    kubeconfig: Path | None = None,
    context: str | None = None,
    catalogue: str | Path | None = None,
    account: str | None = None,
    also: Sequence[Kind[Object]] = (),
) -> LoadedCluster:
    """Loads the files, or without any the live cluster. Raises InputError or KubeconfigError.

    `account` names the provider whose account has the catalogue, and `also` more kinds to list in a live cluster.
    """
    return build_model(read(paths, kubeconfig, context, also), catalogue, account=account)


def read(
    paths: Sequence[str | Path], kubeconfig: Path | None, context: str | None, also: Sequence[Kind[Object]] = ()
) -> RawInput:
    if paths:
        return read_files(paths)
    from nodesmith.inputs.live import read_cluster  # files need no HTTP client, which is slow to import

    return read_cluster(kubeconfig, context, also)
