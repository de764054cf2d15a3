"""The objects that a simulation can go on without, and which it leaves out if they are malformed."""

from collections.abc import Iterator, Sequence

from nodesmith.api import kinds
from nodesmith.files.faults import ManifestError, fault_from
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.assumptions import storage_class_names
from nodesmith.inputs.items import InputObject, Warn
from nodesmith.inputs.loader import Loader
from nodesmith.inputs.stand_ins import StandIn
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver import admission
from nodesmith.sim.cluster.cluster import check_pod_times, complaint

_OF_ADMISSION = kinds.LIMIT_RANGE, kinds.RUNTIME_CLASS, kinds.QUOTA
_DISPENSABLE = {kind.name for kind in (*kinds.AUTOSCALERS, kinds.CRON_JOB, kinds.NETWORK_POLICY, *_OF_ADMISSION)}


def usable_items(loader: Loader, manifests: Sequence[Manifest], warn: Warn) -> Iterator[InputObject]:
    """Yields the objects that bear on nodes. Raises InputError for a malformed one that a run cannot do without."""
    for manifest in manifests:
        if manifest.kind in _DISPENSABLE or isinstance(manifest, StandIn):
            try:
                yield from map(_acceptable, loader.select([manifest]))
            except ManifestError as error:
                warn(f"{error}; it is left out")
        else:
            yield from loader.select([manifest])


def _acceptable(item: InputObject) -> InputObject:
    """Returns it if the API server would take it. Raises ManifestError."""
    meta = item.manifest.body.get("metadata", {})
    name = item.view.name or (f"{meta['generateName']}x" if "generateName" in meta else "")
    try:
        admission.check(item.kind, None, item.manifest.body | {"metadata": meta | {"name": name}})
        check_pod_times(item.kind, item.manifest.body)
    except Refused as error:
        raise fault_from(item.manifest, complaint(error)) from None
    list(storage_class_names(item))  # raises for a malformed volume claim
    return item
