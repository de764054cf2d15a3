"""Reading files into raw input, before anything is checked or assumed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from sys import intern

from msgspec.structs import force_setattr

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.meta import Record
from nodesmith.api.reasons import some
from nodesmith.files.manifests import Manifest, manifest_of_pod, read_objects
from nodesmith.files.streams import FoundFile, files_of
from nodesmith.inputs.items import first_problem, pod_spec_path
from nodesmith.inputs.snapshots import without_header
from nodesmith.kube.sharing import LAST_APPLIED
from nodesmith.providers.offline import ProviderCatalogue


@dataclass
class RawInput:
    """The objects as they were read, and what a snapshot or a live cluster says of them."""

    manifests: list[Manifest]
    pods: dict[str, Pod] = field(default_factory=dict)
    """By key, a cluster's pods where they are too many to keep as manifests. A manifest overrides one."""
    taken_at: datetime | None = None
    listed: Sequence[str] = ()
    """The kinds that are known to be here in full."""
    catalogue: ProviderCatalogue | None = None
    assumed: Sequence[str] = ()
    """The kinds of which a snapshot holds made-up objects."""
    has_restart_policies: bool = True
    notices: list[str] = field(default_factory=list)
    omissions: Sequence[str] = ()
    """The warnings about what the files have, and the manifests lack."""


def read_files(paths: Sequence[str | Path], *, share_pods: bool = True) -> RawInput:
    """Reads the files. With `share_pods`, the pods of a large dump get no manifests. Raises InputError."""
    shared, manifests, written = _SharedPods(), [], set()
    skipped: dict[str, list[str]] = {}
    for file, found in read_objects(paths, lambda file, why: skipped.setdefault(why, []).append(file)):
        if isinstance(found, Manifest):
            manifests.append(found)
            if found.kind == "Pod":
                written.add(f"{found.namespace or 'default'}/{found.name}")
        elif not share_pods or found.key in written or not shared.add(found):
            manifests.append(manifest_of_pod(found, file))
    header, manifests = without_header(manifests)
    omissions = [*(f"{why}: {some(files)}" for why, files in skipped.items()), *_repeats(paths, manifests)]
    if header is None:
        return RawInput(manifests, shared.pods, omissions=omissions)
    facts = header.taken_at, header.listed, header.read_catalogue(), header.assumed, header.has_restart_policies
    return RawInput(manifests, shared.pods, *facts, omissions=omissions)


def _repeats(paths: Sequence[str | Path], manifests: Sequence[Manifest]) -> Iterator[str]:
    """Warns of workloads and pools that one folder has twice, as it does if it is for several clusters."""
    folders = {str(file): file.folder for file in files_of(paths) if isinstance(file, FoundFile)}
    counts = Counter(
        (folders[m.file], m.kind, "/".join(filter(None, (m.namespace, m.name))))
        for m in manifests
        if m.file in folders and m.name and (m.kind == kinds.NODE_POOL.name or pod_spec_path(m.body))
    )
    if repeated := ", ".join(f"{kind} {key}" for (_, kind, key), count in counts.items() if count > 1):
        yield f"these are in the folder more than once, and only the last of each counts: {repeated}"


_META_PARTS = ("namespace", "labels", "annotations", "owner_references")
_SPEC_PARTS = ("node_selector", "affinity", "tolerations", "topology_spread_constraints")
_SIZES = ("containers", "init_containers", "resources", "overhead")
_GRANTED = ("container_statuses", "init_container_statuses", "resources", "allocated_resources")
_EARLIEST, _LATEST = datetime(2, 1, 2, tzinfo=UTC), datetime(8999, 1, 1, tzinfo=UTC)


class _SharedPods:
    """The pods of a large dump, each sharing its equal parts with the last pod of the same owner.

    Nothing else has these pods yet, so they are edited in place: several times quicker than the watches' sharing.
    """

    def __init__(self) -> None:
        self.pods: dict[str, Pod] = {}
        self._last: dict[str, Pod] = {}

    def add(self, pod: Pod) -> bool:
        """Adds the pod, unless something is wrong with it. Returns whether it did."""
        meta, spec, status = pod.metadata, pod.spec, pod.status
        meta.annotations.pop(LAST_APPLIED, None)
        family = meta.owner_references[0].uid if meta.owner_references else meta.namespace
        checked = False
        if sibling := self._last.get(family):
            _share(meta, sibling.metadata, _META_PARTS)
            _share(spec, sibling.spec, _SPEC_PARTS)
            checked = _share(spec, sibling.spec, _SIZES) & _share(status, sibling.status, _GRANTED)
        if not (meta.name and meta.namespace) or (not (checked and _plausible_times(pod)) and first_problem(pod)):
            return False
        claimed = [v for v in spec.volumes if v.bears_on_scheduling]
        force_setattr(spec, "volumes", tuple(claimed))
        force_setattr(spec, "node_name", intern(spec.node_name))
        self._last[family] = self.pods[pod.key] = pod
        return True


def _share(own: Record, other: Record, parts: tuple[str, ...]) -> bool:
    """Gives `own` those of the other's parts that equal its own. Returns whether all did."""
    equal = True
    for name in parts:
        mine, theirs = getattr(own, name), getattr(other, name)
        if mine is not theirs:
            if mine == theirs:
                force_setattr(own, name, theirs)
            else:
                equal = False
    return equal


def _plausible_times(pod: Pod) -> bool:
    moments = [condition.last_transition_time for condition in pod.status.conditions]
    moments += pod.metadata.creation_timestamp, pod.metadata.deletion_timestamp, pod.status.start_time
    known = [moment for moment in moments if moment]
    try:
        return not known or _EARLIEST < min(known) <= max(known) < _LATEST
    except TypeError:  # one has no time zone
        return False
