"""The pods of a large dump, each sharing its equal parts with the last pod of the same owner.

A dump is read once and its pods are ours alone, so this can edit them in place. That is several times quicker than the
pool that watches use.
"""

from datetime import UTC, datetime
from sys import intern

from msgspec.structs import force_setattr

from nodesmith.api.core.pods import Pod
from nodesmith.api.meta import Record
from nodesmith.inputs.validation import first_problem
from nodesmith.kube.sharing import LAST_APPLIED

_META_PARTS = ("namespace", "labels", "annotations", "owner_references")
_SPEC_PARTS = ("node_selector", "affinity", "tolerations", "topology_spread_constraints")
_SIZES = ("containers", "init_containers", "resources", "overhead")
_GRANTED = ("container_statuses", "init_container_statuses", "resources", "allocated_resources")
_EARLIEST, _LATEST = datetime(2, 1, 2, tzinfo=UTC), datetime(8999, 1, 1, tzinfo=UTC)


class Crowd:
    def __init__(self) -> None:
        self.pods: dict[str, Pod] = {}
        self._last: dict[str, Pod] = {}

    def add(self, pod: Pod) -> bool:
        """False if something is wrong with the pod, which is then not added."""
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
    """Says whether all were equal."""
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
