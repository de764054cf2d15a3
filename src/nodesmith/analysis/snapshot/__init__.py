"""A dump that holds only what planning needs, and that this and every later release can read."""

from collections.abc import Iterator

import msgspec

from nodesmith.analysis.snapshot.allowed import allowed_objects
from nodesmith.analysis.snapshot.anonymous import anonymized
from nodesmith.inputs.model import LoadedCluster
from nodesmith.inputs.snapshots import SnapshotHeader, stored_catalogue


def snapshot_lines(source: LoadedCluster, *, with_catalogue: bool = False, anonymize: bool = False) -> Iterator[bytes]:
    """Yields one JSON List, with an object on each line. Any catalogue but a built-in one is always included."""
    objects = allowed_objects(source)
    catalogue = source.catalogue.original if with_catalogue or not source.catalogue.built_in else None
    if anonymize:
        objects, catalogue = anonymized(objects, catalogue, source)
    stored = stored_catalogue(catalogue) if catalogue else None
    header = SnapshotHeader(
        source.now, tuple(source.listed), tuple(source.assumed), stored, source.has_restart_policies
    )
    encode = msgspec.json.Encoder().encode
    yield b'{"apiVersion":"v1","kind":"List","items":[\n' + encode(header.as_object())
    for kind in objects.tables:
        for obj in objects.all(kind):
            yield b",\n" + encode({"apiVersion": kind.api_version, "kind": kind.name} | msgspec.to_builtins(obj))
    yield b"\n]}\n"
