"""Volumes, as far as they tie a pod to a place."""

from msgspec import field

from nodesmith.api.core.pods import EbsSource, NodeSelector, VolumeClaimSpec
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.meta import Object, Record

DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
NO_PROVISIONER = "kubernetes.io/no-provisioner"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"


class VolumeStatus(Record, frozen=True):
    """The status of a PersistentVolume or of its claim."""

    phase: str = ""


class PersistentVolumeClaim(Object, frozen=True):
    """A Kubernetes PersistentVolumeClaim."""

    spec: VolumeClaimSpec = VolumeClaimSpec()
    status: VolumeStatus = VolumeStatus()

    @property
    def class_name(self) -> str | None:
        return self.metadata.annotations.get("volume.beta.kubernetes.io/storage-class", self.spec.storage_class_name)


class CsiSource(Record, frozen=True):
    """The CSI driver and handle of a volume."""

    driver: str = ""
    volume_handle: str = ""


class ClaimRef(Record, frozen=True):
    """The claim that a volume is bound to."""

    namespace: str = ""
    name: str = ""


class VolumeNodeAffinity(Record, frozen=True):
    """The nodes that can reach a volume."""

    required: NodeSelector | None = None


class VolumeSpec(Record, frozen=True):
    """The spec of a PersistentVolume."""

    csi: CsiSource | None = None
    aws_elastic_block_store: EbsSource | None = None
    node_affinity: VolumeNodeAffinity = VolumeNodeAffinity()
    storage_class_name: str = ""
    capacity: dict[str, Quantity] = field(default_factory=dict)
    claim_ref: ClaimRef | None = None


class PersistentVolume(Object, frozen=True):
    """A Kubernetes PersistentVolume."""

    spec: VolumeSpec = VolumeSpec()
    status: VolumeStatus = VolumeStatus()


class TopologyLabel(Record, frozen=True):
    """A label, and the values that a StorageClass allows for it."""

    key: str = ""
    values: tuple[str, ...] = ()


class TopologyTerm(Record, frozen=True):
    """One of a StorageClass's `allowedTopologies`."""

    match_label_expressions: tuple[TopologyLabel, ...] = ()


class StorageClass(Object, frozen=True):
    """A Kubernetes StorageClass."""

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class AttachLimit(Record, frozen=True):
    """The number of volumes that a driver can attach to a node."""

    count: int | None = None


class CsiNodeDriver(Record, frozen=True):
    """A CSI driver on one node."""

    name: str = ""
    allocatable: AttachLimit = AttachLimit()


class CsiNodeSpec(Record, frozen=True):
    """The spec of a CSINode."""

    drivers: tuple[CsiNodeDriver, ...] | None = None


class CsiNode(Object, frozen=True):
    """A Kubernetes CSINode."""

    spec: CsiNodeSpec = CsiNodeSpec()


class AttachmentSource(Record, frozen=True):
    """The volume of a VolumeAttachment."""

    persistent_volume_name: str = ""


class AttachmentSpec(Record, frozen=True):
    """The spec of a VolumeAttachment."""

    attacher: str = ""
    node_name: str = ""
    source: AttachmentSource = AttachmentSource()


class VolumeAttachment(Object, frozen=True):
    """A Kubernetes VolumeAttachment."""

    spec: AttachmentSpec = AttachmentSpec()
