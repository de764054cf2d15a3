"""Volumes, as far as they tie a pod to a place."""

from msgspec import field

from nodesmith.api.core.pods import EbsSource, NodeSelector, VolumeClaimSpec
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.meta import Object, Record

DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
NO_PROVISIONER = "kubernetes.io/no-provisioner"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"


class VolumeClaimStatus(Record, frozen=True):
    phase: str = ""


class PersistentVolumeClaim(Object, frozen=True):
    spec: VolumeClaimSpec = VolumeClaimSpec()
    status: VolumeClaimStatus = VolumeClaimStatus()

    @property
    def class_name(self) -> str | None:
        return self.metadata.annotations.get("volume.beta.kubernetes.io/storage-class", self.spec.storage_class_name)


class CsiSource(Record, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class ClaimRef(Record, frozen=True):
    namespace: str = ""
    name: str = ""


class VolumeNodeAffinity(Record, frozen=True):
    required: NodeSelector | None = None


class VolumeSpec(Record, frozen=True):
    csi: CsiSource | None = None
    aws_elastic_block_store: EbsSource | None = None
    node_affinity: VolumeNodeAffinity = VolumeNodeAffinity()
    storage_class_name: str = ""
    capacity: dict[str, Quantity] = field(default_factory=dict)
    claim_ref: ClaimRef | None = None


class VolumeStatus(Record, frozen=True):
    phase: str = ""


class PersistentVolume(Object, frozen=True):
    spec: VolumeSpec = VolumeSpec()
    status: VolumeStatus = VolumeStatus()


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
