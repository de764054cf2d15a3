"""A stand-in for every storage driver. Like a cloud disk, each volume is tied to the zone of its first node."""

from contextlib import suppress
from dataclasses import replace
from typing import cast

from msgspec import field
from structlog.typing import FilteringBoundLogger

from nodesmith.api import keys, kinds
from nodesmith.api.core.storage import PersistentVolumeClaim
from nodesmith.api.meta import Json, Object
from nodesmith.kube.port import AlreadyExists, KubeApi
from nodesmith.kube.store import Store
from nodesmith.sandbox.chores import Chores

# kube-controller-manager and kube-scheduler set these when a claim is ready for its driver.
_DRIVER = "volume.kubernetes.io/storage-provisioner"
_SELECTED_NODE = "volume.kubernetes.io/selected-node"


class _WholeClaim(Object, frozen=True):
    spec: Json = field(default_factory=dict)


_WHOLE_CLAIM = replace(cast(kinds.Kind[_WholeClaim], kinds.VOLUME_CLAIM), type=_WholeClaim)


class StandInVolumeProvisioner:
    WATCHED = (kinds.VOLUME_CLAIM,)

    def __init__(self, api: KubeApi, store: Store, log: FilteringBoundLogger) -> None:
        self._api = api
        self._claims = Chores(store, kinds.VOLUME_CLAIM, self._provision, log)

    async def run(self) -> None:
        await self._claims.run()

    async def _provision(self, claim: PersistentVolumeClaim) -> None:
        meta = claim.metadata
        if claim.spec.volume_name or claim.deleting or _DRIVER not in meta.annotations:
            return
        name, wanted = f"pvc-{meta.uid}", (await self._api.get(_WHOLE_CLAIM, claim.key)).spec
        spec = {key: wanted[key] for key in ("accessModes", "storageClassName", "volumeMode") if key in wanted} | {
            "capacity": wanted["resources"]["requests"],
            "claimRef": {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid},
            "csi": {"driver": meta.annotations[_DRIVER].replace("/", "."), "volumeHandle": name},
        }
        if zone := await self._zone_of(claim):
            term = {"matchExpressions": [{"key": keys.ZONE, "operator": "In", "values": [zone]}]}
            spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
        with suppress(AlreadyExists):
            await self._api.create(kinds.VOLUME, {"metadata": {"name": name}, "spec": spec})

    async def _zone_of(self, claim: PersistentVolumeClaim) -> str | None:
        node_name = claim.metadata.annotations.get(_SELECTED_NODE)
        if node_name is None or "ReadWriteMany" in claim.spec.access_modes:  # shared file systems span zones
            return None
        return (await self._api.get(kinds.NODE, node_name)).metadata.labels.get(keys.ZONE)
