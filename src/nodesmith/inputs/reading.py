"""The objects as they were read, before anything is judged or assumed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from nodesmith.api.core.pods import Pod
from nodesmith.files.manifests import Manifest, manifest_of_pod, read_objects
from nodesmith.inputs.catalogue import InputCatalogue
from nodesmith.inputs.crowd import Crowd
from nodesmith.inputs.snapshots import without_header


@dataclass
class RawInput:
    manifests: list[Manifest]
    pods: dict[str, Pod] = field(default_factory=dict)
    """By key, a cluster's pods where they are too many to keep as manifests. A manifest overrides one."""
    taken_at: datetime | None = None
    listed: Sequence[str] = ()
    """The kinds that are known to be here in full."""
    stock: InputCatalogue | None = None
    assumed: Sequence[str] = ()
    """The kinds of which a snapshot holds made-up objects."""
    has_restart_policies: bool = True
    notices: list[str] = field(default_factory=list)


def read_files(paths: Sequence[str | Path]) -> RawInput:
    """Raises InputError."""
    crowd, manifests, written = Crowd(), [], set()
    for file, found in read_objects(paths):
        if isinstance(found, Manifest):
            manifests.append(found)
            if found.kind == "Pod":
                written.add(f"{found.namespace or 'default'}/{found.name}")
        elif found.key in written or not crowd.add(found):
            manifests.append(manifest_of_pod(found, file))
    header, manifests = without_header(manifests)
    if header is None:
        return RawInput(manifests, crowd.pods)
    return RawInput(
        manifests, crowd.pods, header.taken_at, header.listed, header.stock, header.assumed, header.has_restart_policies
    )
