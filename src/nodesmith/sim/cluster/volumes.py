"""Provisioning, binding, attaching and detaching volumes."""

from collections.abc import Callable, Iterator, Sequence

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import (
    NO_PROVISIONER,
    SELECTED_NODE,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
from nodesmith.api.meta import Json
from nodesmith.sim.apiserver.documents import owner_reference
from nodesmith.sim.cluster.agenda import Chores
from nodesmith.sim.cluster.local_volumes import Disks
from nodesmith.sim.cluster.world import World
from nodesmith.sim.observer import SYSTEM

_SHARED_MODES = ("ReadWriteMany", "ReadOnlyMany")


class Volumes:
    def __init__(self, world: World, zones: Callable[[], Sequence[str]]) -> None:
        self._world, self._server, self._zones = world, world.server, zones
        self._attachments: dict[str, dict[str, str]] = {}  # by volume and node, the attachment's name
        self._users: dict[str, dict[str, str]] = {}  # by claim and pod, the pod's node
        self._disks = Disks(world)
        self._detaching: set[str] = set()
        self._claims_by_volume: dict[str, str] = {}
        self._claims = Chores(world.agenda, "persistentvolumeclaim", self._reconcile_claim)
        self._pods = Chores(world.agenda, "pod", self._create_ephemeral_claims)
        world.server.subscribe(kinds.POD, self._pod_changed)
        world.server.subscribe(kinds.VOLUME_CLAIM, self._claim_changed)
        world.server.subscribe(kinds.VOLUME_ATTACHMENT, self._attachment_changed)
        world.server.subscribe(kinds.STORAGE_CLASS, lambda old, new: self._revisit_unbound())
        world.server.subscribe(kinds.VOLUME, lambda old, new: self._revisit_volume(new.name) if new else None)

    def attached(self, pod: Pod) -> bool:
        volumes = [claim.spec.volume_name for claim in self._claims_of(pod) if self._driver(claim)]
        return all(pod.spec.node_name in self._attachments.get(volume, ()) for volume in volumes)

    def provision_for(self, pod: Pod, node: Node) -> None:
        """Makes the volumes that were waiting for a first consumer, in the node's zone."""
        for claim in self._claims_of(pod):
            if not claim.spec.volume_name and (storage_class := self._class_of(claim)):
                if storage_class.provisioner != NO_PROVISIONER:
                    self._provision(claim, storage_class, node.metadata.labels.get(keys.ZONE))
                elif volume := self._disks.take(claim, node):
                    self._bind(claim, volume)

    def _claims_of(self, pod: Pod) -> Iterator[PersistentVolumeClaim]:
        return filter(None, (self._server.get(kinds.VOLUME_CLAIM, key) for key in pod.claim_keys))

    def _class_of(self, claim: PersistentVolumeClaim) -> StorageClass | None:
        return self._server.get(kinds.STORAGE_CLASS, claim.spec.storage_class_name or "")

    def _driver(self, claim: PersistentVolumeClaim) -> str:
        volume = self._server.get(kinds.VOLUME, claim.spec.volume_name)
        return volume.spec.csi.driver if volume and volume.spec.csi else ""

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod is None or not pod.spec.volumes:
            return
        if old is None and any(volume.ephemeral for volume in pod.spec.volumes):
            self._pods.add(pod.key)
        node_name = new.spec.node_name if new and not new.finished else ""
        for key in pod.claim_keys:
            users = self._users.setdefault(key, {})
            if users.get(pod.key, "") != node_name:
                self._claims.add(key)
            if node_name:
                users[pod.key] = node_name
            else:
                users.pop(pod.key, None)

    def _claim_changed(self, old: PersistentVolumeClaim | None, new: PersistentVolumeClaim | None) -> None:
        if claim := new or old:
            self._claims_by_volume[claim.spec.volume_name] = claim.key
            self._claims.add(claim.key)
            if new is None:
                self._world.agenda.after(0, self._detach_unused, claim.spec.volume_name, [])
                self._world.agenda.after(0, self._disks.release, claim)
                if (owner := claim.controller) and owner.kind == kinds.POD.name:  # a successor may have its name
                    self._pods.add(f"{claim.metadata.namespace}/{owner.name}")

    def _attachment_changed(self, old: VolumeAttachment | None, new: VolumeAttachment | None) -> None:
        if attachment := new or old:
            volume = attachment.spec.source.persistent_volume_name
            if new:
                self._attachments.setdefault(volume, {})[new.spec.node_name] = new.name
            else:
                self._attachments[volume].pop(attachment.spec.node_name, None)
            self._revisit_volume(volume)

    def _revisit_volume(self, name: str) -> None:
        if key := self._claims_by_volume.get(name):
            self._claims.add(key)

    def _revisit_unbound(self) -> None:
        for key, claim in self._server.all(kinds.VOLUME_CLAIM).items():
            if not claim.spec.volume_name:
                self._claims.add(key)

    def _create_ephemeral_claims(self, key: str) -> None:
        if (pod := self._server.get(kinds.POD, key)) is None or pod.deleting:
            return
        for volume in self._server.body(kinds.POD, key)["spec"].get("volumes", ()):
            if "ephemeral" in volume and not self._server.get(kinds.VOLUME_CLAIM, f"{key}-{volume['name']}"):
                meta = {"name": f"{pod.name}-{volume['name']}", "namespace": pod.metadata.namespace}
                owned = {"ownerReferences": [owner_reference(kinds.POD, pod)]}
                spec = volume["ephemeral"].get("volumeClaimTemplate", {}).get("spec", {})
                self._server.create(kinds.VOLUME_CLAIM, {"metadata": meta | owned, "spec": spec}, SYSTEM)

    def _reconcile_claim(self, key: str) -> None:
        if (claim := self._server.get(kinds.VOLUME_CLAIM, key)) is None:
            return
        if self._server.get(kinds.VOLUME, claim.spec.volume_name):
            self._bind(claim, claim.spec.volume_name)
            self._attach(claim)
        elif (node := claim.metadata.annotations.get(SELECTED_NODE)) and not self._server.get(kinds.NODE, node):
            self._server.patch(kinds.VOLUME_CLAIM, key, {"metadata": {"annotations": {SELECTED_NODE: None}}}, SYSTEM)
        elif (
            not claim.spec.volume_name and (found := self._class_of(claim)) and found.volume_binding_mode == "Immediate"
        ):
            labels = [label for term in found.allowed_topologies for label in term.match_label_expressions]
            zones = [z for label in labels if label.key.endswith("/zone") for z in label.values] or self._zones()
            self._provision(claim, found, self._world.random.choice(zones) if zones else None)

    def _provision(self, claim: PersistentVolumeClaim, storage_class: StorageClass, zone: str | None) -> None:
        name = f"pvc-{claim.metadata.uid}"
        spec: Json = {"csi": {"driver": storage_class.provisioner, "volumeHandle": name}}
        if zone and not _shared(claim):
            term = {"matchExpressions": [{"key": keys.ZONE, "operator": "In", "values": [zone]}]}
            spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
        # The owner stands for the reclaim policy Delete.
        meta = {"name": name, "ownerReferences": [owner_reference(kinds.VOLUME_CLAIM, claim)]}
        self._server.create(kinds.VOLUME, {"metadata": meta, "spec": spec}, SYSTEM)
        self._bind(claim, name)

    def _bind(self, claim: PersistentVolumeClaim, volume: str) -> None:
        if claim.status.phase != "Bound":
            done = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
            self._server.patch(
                kinds.VOLUME_CLAIM, claim.key, {"metadata": done, "spec": {"volumeName": volume}}, SYSTEM
            )
            self._server.patch(kinds.VOLUME_CLAIM, claim.key, {"status": {"phase": "Bound"}}, SYSTEM, status=True)

    def _attach(self, claim: PersistentVolumeClaim) -> None:
        volume, wanted = claim.spec.volume_name, list(self._users.get(claim.key, {}).values())
        self._detach_unused(volume, wanted)
        for node_name in wanted if (driver := self._driver(claim)) else ():
            attached = self._attachments.get(volume, {})
            if node_name not in attached and (_shared(claim) or not attached):
                spec = {"attacher": driver, "nodeName": node_name, "source": {"persistentVolumeName": volume}}
                body = {"metadata": {"generateName": "csi-"}, "spec": spec}
                self._server.create(kinds.VOLUME_ATTACHMENT, body, SYSTEM)

    def _detach_unused(self, volume: str, wanted: Sequence[str]) -> None:
        for node_name, name in self._attachments.get(volume, {}).items():
            if node_name not in wanted and name not in self._detaching:
                self._detaching.add(name)
                self._world.agenda.after(self._world.timings.volume_detach, self._detach, name)

    def _detach(self, name: str) -> None:
        self._detaching.remove(name)
        if self._server.get(kinds.VOLUME_ATTACHMENT, name):
            self._server.patch(kinds.VOLUME_ATTACHMENT, name, {"metadata": {"finalizers": None}}, SYSTEM)
        if self._server.get(kinds.VOLUME_ATTACHMENT, name):
            self._server.delete(kinds.VOLUME_ATTACHMENT, name, SYSTEM)


def _shared(claim: PersistentVolumeClaim) -> bool:
    return any(mode in _SHARED_MODES for mode in claim.spec.access_modes)
