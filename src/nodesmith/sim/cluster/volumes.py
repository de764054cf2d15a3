"""The simulated controllers that provision, bind, attach and detach volumes."""

from collections.abc import Callable, Iterator, Sequence

from nodesmith.api import keys, kinds
from nodesmith.api.core import storage
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import PersistentVolume, PersistentVolumeClaim, StorageClass, VolumeAttachment
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import owner_reference
from nodesmith.cluster.volumes import PremadeVolumes, place_of
from nodesmith.sim.cluster.context import ReconcileQueue, SimContext
from nodesmith.sim.observer import SYSTEM

_SHARED_MODES = ("ReadWriteMany", "ReadOnlyMany")


class VolumeController:
    """The PersistentVolume and attach-detach controllers and a CSI provisioner, in one."""

    def __init__(self, context: SimContext, zones: Callable[[], Sequence[str]]) -> None:
        self._context, self._server, self._zones = context, context.server, zones
        self._attachments: dict[str, dict[str, str]] = {}  # by volume and node, the attachment's name
        self._users: dict[str, dict[str, str]] = {}  # by claim and pod, the pod's node
        self._local = LocalVolumeProvisioner(context)
        self._detaching: set[str] = set()
        self._claims_by_volume: dict[str, str] = {}
        self._claims = ReconcileQueue(context.timers, "persistentvolumeclaim", self._reconcile_claim)
        self._pods = ReconcileQueue(context.timers, "pod", self._create_ephemeral_claims)
        context.server.subscribe(kinds.POD, self._pod_changed)
        context.server.subscribe(kinds.VOLUME_CLAIM, self._claim_changed)
        context.server.subscribe(kinds.VOLUME_ATTACHMENT, self._attachment_changed)
        context.server.subscribe(kinds.STORAGE_CLASS, lambda old, new: self._revisit_unbound())
        context.server.subscribe(kinds.VOLUME, lambda old, new: self._revisit_volume(new.name) if new else None)

    def attached(self, pod: Pod) -> bool:
        volumes = [claim.spec.volume_name for claim in self._claims_of(pod) if self._driver(claim)]
        return all(pod.spec.node_name in self._attachments.get(volume, ()) for volume in volumes)

    def provision_for(self, pod: Pod, node: Node) -> None:
        """Makes the volumes that were waiting for a first consumer, in the node's zone."""
        for claim in self._claims_of(pod):
            if not claim.spec.volume_name and (storage_class := self._class_of(claim)):
                if storage_class.provisioner != storage.NO_PROVISIONER:
                    self._provision(claim, storage_class, node.metadata.labels.get(keys.ZONE))
                elif volume := self._local.take(claim, node):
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
                self._context.timers.after(0, self._detach_unused, claim.spec.volume_name, [])
                self._context.timers.after(0, self._local.release, claim)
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
        if self._server.get(kinds.VOLUME, volume := claim.spec.volume_name):
            self._bind(claim, volume)
            self._attach(claim)
        elif (node := claim.metadata.annotations.get(storage.SELECTED_NODE)) and not self._server.get(kinds.NODE, node):
            self._server.patch(
                kinds.VOLUME_CLAIM, key, {"metadata": {"annotations": {storage.SELECTED_NODE: None}}}, SYSTEM
            )
        elif not volume and (found := self._class_of(claim)) and found.volume_binding_mode == "Immediate":
            labels = [label for term in found.allowed_topologies for label in term.match_label_expressions]
            zones = [z for label in labels if label.key.endswith("/zone") for z in label.values] or self._zones()
            self._provision(claim, found, self._context.random.choice(zones) if zones else None)

    def _provision(self, claim: PersistentVolumeClaim, storage_class: StorageClass, zone: str | None) -> None:
        name = f"pvc-{claim.metadata.uid}"
        spec: Json = {"csi": {"driver": storage_class.provisioner, "volumeHandle": name}}
        if zone and not _shared(claim):
            spec |= _tied_to(keys.ZONE, zone)
        # The owner stands for the reclaim policy Delete.
        meta = {"name": name, "ownerReferences": [owner_reference(kinds.VOLUME_CLAIM, claim)]}
        self._server.create(kinds.VOLUME, {"metadata": meta, "spec": spec}, SYSTEM)
        self._bind(claim, name)

    def _bind(self, claim: PersistentVolumeClaim, volume: str) -> None:
        if claim.status.phase != "Bound":
            done: Json = {"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}}
            self._server.patch(kinds.VOLUME_CLAIM, claim.key, done | {"spec": {"volumeName": volume}}, SYSTEM)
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
                self._context.timers.after(self._context.timings.volume_detach, self._detach, name)

    def _detach(self, name: str) -> None:
        self._detaching.remove(name)
        if self._server.get(kinds.VOLUME_ATTACHMENT, name):
            self._server.patch(kinds.VOLUME_ATTACHMENT, name, {"metadata": {"finalizers": None}}, SYSTEM)
        if self._server.get(kinds.VOLUME_ATTACHMENT, name):
            self._server.delete(kinds.VOLUME_ATTACHMENT, name, SYSTEM)


def _tied_to(key: str, value: str) -> Json:
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}
    return {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}


def _shared(claim: PersistentVolumeClaim) -> bool:
    return any(mode in _SHARED_MODES for mode in claim.spec.access_modes)


_AGENT = "simulated.nodesmith.dev"


class LocalVolumeProvisioner:
    """An agent that publishes nodes' disks as volumes of the StorageClasses with no provisioner."""

    def __init__(self, context: SimContext) -> None:
        self._server, self._began = context.server, context.server.clock.now()
        self._nodes = ReconcileQueue(context.timers, "node", self._publish)
        context.server.subscribe(kinds.NODE, lambda old, new: self._nodes.add(new.name) if new and not old else None)

    def take(self, claim: PersistentVolumeClaim, node: Node) -> str | None:
        """Reserves for the claim a free volume that the node can reach, and returns its name."""
        self._publish(node.name)
        for volume in self._premade(claim.class_name or "").free_for(claim):
            if all(node_filter.passes(node.metadata.labels) for node_filter in place_of(volume)):
                self._mark(volume.name, claim)
                return volume.name
        return None

    def release(self, claim: PersistentVolumeClaim) -> None:
        """Offers the disk of a deleted claim again."""
        name = claim.class_name or ""
        volume = self._server.get(kinds.VOLUME, claim.spec.volume_name) if name in self._classes() else None
        if volume and self._premade(name).come_with_nodes:
            self._mark(volume.name, None)

    def _mark(self, name: str, claim: PersistentVolumeClaim | None) -> None:
        ref = {"namespace": claim.metadata.namespace, "name": claim.name} if claim else None
        self._server.patch(kinds.VOLUME, name, {"spec": {"claimRef": ref}}, SYSTEM)
        phase = "Bound" if claim else "Available"
        self._server.patch(kinds.VOLUME, name, {"status": {"phase": phase}}, SYSTEM, status=True)

    def _classes(self) -> list[str]:
        return [
            c.name for c in self._server.all(kinds.STORAGE_CLASS).values() if c.provisioner == storage.NO_PROVISIONER
        ]

    def _volumes(self, name: str) -> list[PersistentVolume]:
        return [v for v in self._server.all(kinds.VOLUME).values() if v.spec.storage_class_name == name]

    def _premade(self, name: str) -> PremadeVolumes:
        return PremadeVolumes(name, self._volumes(name))

    def _publish(self, node_name: str) -> None:
        """Gives a node as many disks as the best-equipped one has, or one. The input's nodes keep what it gave them."""
        if (node := self._server.get(kinds.NODE, node_name)) is None:
            return
        host, is_new = node.metadata.labels.get(keys.HOSTNAME, ""), node.age_order[0] > self._began.timestamp()
        for name in self._classes():
            premade = self._premade(name)
            given = any(v.metadata.annotations.get(storage.PROVISIONED_BY) != _AGENT for v in self._volumes(name))
            if not premade.come_with_nodes or host in premade.by_host or (given and not is_new):
                continue
            spec = {"storageClassName": name, **_tied_to(keys.HOSTNAME, host)}
            meta = {
                "annotations": {storage.PROVISIONED_BY: _AGENT},
                "ownerReferences": [owner_reference(kinds.NODE, node)],
            }
            for _ in range(max(premade.by_host.values(), default=1)):
                self._server.create(kinds.VOLUME, {"metadata": meta | {"generateName": "disk-"}, "spec": spec}, SYSTEM)
