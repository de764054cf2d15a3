"""Volumes, as far as they tie a pod to a place."""

from msgspec import field

from nodesmith.api.meta import Object, Record
from nodesmith.api.pods import NodeSelector


class VolumeClaimSpec(Record, frozen=True):
    volume_name: str = ""
    storage_class_name: str | None = None
    access_modes: tuple[str, ...] = ()


class VolumeClaimStatus(Record, frozen=True):
    phase: str = ""


class PersistentVolumeClaim(Object, frozen=True):
    spec: VolumeClaimSpec = VolumeClaimSpec()
    status: VolumeClaimStatus = VolumeClaimStatus()


class CsiSource(Record, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class EbsSource(Record, frozen=True):
    volume_id: str = field(default="", name="volumeID")


class VolumeNodeAffinity(Record, frozen=True):
    required: NodeSelector | None = None


class VolumeSpec(Record, frozen=True):
    csi: CsiSource | None = None
    aws_elastic_block_store: EbsSource | None = None
    node_affinity: VolumeNodeAffinity = VolumeNodeAffinity()


class PersistentVolume(Object, frozen=True):
    spec: VolumeSpec = VolumeSpec()


class TopologyLabel(Record, frozen=True):
    key: str = ""
    values: tuple[str, ...] = ()


class TopologyTerm(Record, frozen=True):
    match_label_expressions: tuple[TopologyLabel, ...] = ()


class StorageClass(Object, frozen=True):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class AttachLimit(Record, frozen=True):
    count: int | None = None


class CsiNodeDriver(Record, frozen=True):
    name: str = ""
    allocatable: AttachLimit = AttachLimit()


class CsiNodeSpec(Record, frozen=True):
    drivers: tuple[CsiNodeDriver, ...] | None = None


class CsiNode(Object, frozen=True):
    spec: CsiNodeSpec = CsiNodeSpec()


class AttachmentSource(Record, frozen=True):
    persistent_volume_name: str = ""


class AttachmentSpec(Record, frozen=True):
    attacher: str = ""
    node_name: str = ""
    source: AttachmentSource = AttachmentSource()


class VolumeAttachment(Object, frozen=True):
    spec: AttachmentSpec = AttachmentSpec()
