"""EC2NodeClasses, with the defaults of their CRD.

An optional part of the spec is None when absent, because the drift hash tells that from empty, false and zero.
Text that nodesmith interprets is limited to the values that it knows. Text that it only hands to AWS is not.
"""

import dataclasses
from datetime import datetime, timedelta
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from nodesmith.api.aws.bottlerocket import OF_NEWER_KARPENTERS, dropped_settings
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.karpenter import VALIDATION_SUCCEEDED, NodeClass, PoolOrClassSpec, RepairAfter
from nodesmith.api.kinds import CANARY_GROUP, Kind
from nodesmith.api.meta import ConditionedStatus, Record

# Labels, tags and annotations
CLASS_KEY = "karpenter.k8s.aws/ec2nodeclass"
CLASS_HASH = "karpenter.k8s.aws/ec2nodeclass-hash"
CLASS_HASH_VERSION = "karpenter.k8s.aws/ec2nodeclass-hash-version"
PROFILE_NAME = "karpenter.k8s.aws/instance-profile-name"
GPU_COUNT = "karpenter.k8s.aws/instance-gpu-count"
ACCELERATOR_COUNT = "karpenter.k8s.aws/instance-accelerator-count"
RESERVATION_ID = "karpenter.k8s.aws/capacity-reservation-id"
PLACEMENT_GROUP_ID = "karpenter.k8s.aws/placement-group-id"
CLUSTER_TAG = "eks:eks-cluster-name"
OWNER_TAG_PREFIX = "kubernetes.io/cluster/"
CLAIM_TAG = "karpenter.sh/nodeclaim"

# Condition types
AMIS_READY = "AMIsReady"
SUBNETS_READY = "SubnetsReady"
SECURITY_GROUPS_READY = "SecurityGroupsReady"
INSTANCE_PROFILE_READY = "InstanceProfileReady"
RESERVATIONS_READY = "CapacityReservationsReady"
PLACEMENT_GROUP_READY = "PlacementGroupReady"
READY_NEEDS = (
    AMIS_READY,
    SUBNETS_READY,
    SECURITY_GROUPS_READY,
    INSTANCE_PROFILE_READY,
    RESERVATIONS_READY,
    PLACEMENT_GROUP_READY,
    VALIDATION_SUCCEEDED,
)

# AMI families
AL2 = "AL2"
AL2023 = "AL2023"
BOTTLEROCKET = "Bottlerocket"
CUSTOM = "Custom"
WINDOWS = ("Windows2019", "Windows2022", "Windows2025")
FAMILY_BY_ALIAS = {family.lower(): family for family in (AL2, AL2023, BOTTLEROCKET, *WINDOWS)}
LATEST = "latest"

RAID0 = "RAID0"
EFA_ONLY = "efa-only"
CAPACITY_BLOCK = "capacity-block"

_Family = Annotated[str, Meta(pattern=f"^({'|'.join((*FAMILY_BY_ALIAS.values(), CUSTOM))})$")]
_Alias = Annotated[str, Meta(pattern=f"^({'|'.join(FAMILY_BY_ALIAS)})@|^$")]
_Amount = Annotated[str, Meta(pattern=r"^[+-]?[0-9.]+([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9.]+)?$")]  # not an expression


class SubnetTerm(Record, frozen=True):
    """A term that selects subnets."""

    id: str = ""
    tags: dict[str, str] = field(default_factory=dict)


class SecurityGroupTerm(SubnetTerm, frozen=True):
    """A term that selects security groups."""

    name: str = ""


class AmiTerm(SecurityGroupTerm, frozen=True):
    """A term that selects AMIs."""

    alias: _Alias = ""
    owner: str = ""
    ssm_parameter: str = ""


class ReservationTerm(SubnetTerm, frozen=True):
    """A term that selects capacity reservations."""

    owner_id: str = field(default="", name="ownerID")
    instance_match_criteria: str = ""


class PlacementGroupSelector(Record, frozen=True):
    """The name or ID of a placement group."""

    name: str | None = None
    id: str | None = None


class Kubelet(Record, frozen=True):
    """The fields have the names of the kubelet's own configuration file."""

    cluster_dns: tuple[str, ...] | None = field(default=None, name="clusterDNS")
    max_pods: int | None = None
    pods_per_core: int | None = None
    system_reserved: dict[str, _Amount] | None = None
    kube_reserved: dict[str, _Amount] | None = None
    eviction_hard: dict[str, str] | None = None
    eviction_soft: dict[str, str] | None = None
    eviction_soft_grace_period: dict[str, str] | None = None
    eviction_max_pod_grace_period: int | None = None
    image_gc_high_threshold_percent: int | None = field(default=None, name="imageGCHighThresholdPercent")
    image_gc_low_threshold_percent: int | None = field(default=None, name="imageGCLowThresholdPercent")
    cpu_cfs_quota: bool | None = field(default=None, name="cpuCFSQuota")


class Ebs(Record, frozen=True):
    """The settings of an EBS volume."""

    delete_on_termination: bool | None = None
    encrypted: bool | None = None
    iops: int | None = None
    kms_key_id: str | None = field(default=None, name="kmsKeyID")
    snapshot_id: str | None = field(default=None, name="snapshotID")
    throughput: int | None = None
    volume_initialization_rate: int | None = None
    volume_size: str | None = None
    volume_type: str | None = None


class BlockDevice(Record, frozen=True):
    """A disk that each instance gets."""

    device_name: str | None = None
    ebs: Ebs | None = None
    root_volume: bool = False


class NetworkInterface(Record, frozen=True):
    """A network interface that each instance gets."""

    network_card_index: int
    device_index: int
    interface_type: str


class MetadataOptions(Record, frozen=True):
    """The settings of the instance metadata service."""

    http_endpoint: str = "enabled"
    http_protocol_ipv6: str = field(default="disabled", name="httpProtocolIPv6")
    http_put_response_hop_limit: int = 1
    http_tokens: str = "required"


class ConnectionTracking(Record, frozen=True):
    """The idle timeouts of an interface's tracked connections."""

    tcp_established_timeout: int | None = None
    udp_stream_timeout: int | None = None
    udp_timeout: int | None = None


class CpuOptions(Record, frozen=True):
    """The processor settings of an instance."""

    nested_virtualization: str | None = None


class Ec2NodeClassSpec(PoolOrClassSpec, frozen=True):
    """The spec of an EC2NodeClass."""

    subnet_selector_terms: tuple[SubnetTerm, ...] = ()
    security_group_selector_terms: tuple[SecurityGroupTerm, ...] = ()
    ami_selector_terms: tuple[AmiTerm, ...] = ()
    ami_family: _Family | None = None
    capacity_reservation_selector_terms: tuple[ReservationTerm, ...] = ()
    placement_group_selector: PlacementGroupSelector | None = None
    associate_public_ip_address: bool | None = field(default=None, name="associatePublicIPAddress")
    ip_prefix_count: int | None = None
    user_data: str | None = None
    role: str = ""
    instance_profile: str | None = None
    tags: dict[str, str] | None = None
    kubelet: Kubelet | None = None
    block_device_mappings: tuple[BlockDevice, ...] | None = None
    instance_store_policy: Literal["RAID0"] | None = None
    network_interfaces: tuple[NetworkInterface, ...] | None = None
    detailed_monitoring: bool | None = None
    metadata_options: MetadataOptions = MetadataOptions()
    connection_tracking: ConnectionTracking | None = None
    context: str | None = None
    cpu_options: CpuOptions | None = None

    @property
    def alias(self) -> str:
        """The AMI alias, such as `al2023@latest`, or empty."""
        return next((term.alias for term in self.ami_selector_terms if term.alias), "")

    @property
    def family(self) -> str:
        """The family that decides the form of the user data and the default disks."""
        return self.ami_family or FAMILY_BY_ALIAS.get(self.alias.partition("@")[0], CUSTOM)

    @property
    def disks(self) -> tuple[BlockDevice, ...]:
        """The mappings, or else the family's. With none, the image's own apply."""
        return self.block_device_mappings or _DEFAULT_DISKS.get(self.family, ())

    def unapplied(self) -> dict[str, str]:
        names = dropped_settings(self.user_data or "") if self.family == BOTTLEROCKET else []
        names = [name for name in names if name in OF_NEWER_KARPENTERS]
        return {f"spec.userData[{name}]": "unknown setting" for name in names}


def _disk(device: str, size: str) -> BlockDevice:
    return BlockDevice(device, Ebs(encrypted=True, volume_size=size, volume_type="gp3"))


# In each family, pods use the last.
_DEFAULT_DISKS = {
    **dict.fromkeys((AL2, AL2023), (_disk("/dev/xvda", "20Gi"),)),
    **dict.fromkeys(WINDOWS, (_disk("/dev/sda1", "50Gi"),)),
    BOTTLEROCKET: (_disk("/dev/xvda", "4Gi"), _disk("/dev/xvdb", "20Gi")),
}


def default_pod_disk(family: str) -> BlockDevice | None:
    """Returns the disk on which this family keeps pods' files. A custom image's is not known."""
    return _DEFAULT_DISKS[family][-1] if family in _DEFAULT_DISKS else None


class Subnet(Record, frozen=True):
    """A subnet that a class has resolved."""

    id: str
    zone: str
    zone_id: str = field(default="", name="zoneID")


class SecurityGroup(Record, frozen=True):
    """A security group that a class has resolved."""

    id: str
    name: str = ""


class Ami(Record, frozen=True):
    """An AMI that a class has resolved."""

    id: str
    requirements: tuple[Requirement, ...]
    name: str = ""
    deprecated: bool = False


class Reservation(Record, frozen=True):
    """A capacity reservation that a class has resolved."""

    id: str
    availability_zone: str
    instance_type: str
    instance_match_criteria: str
    owner_id: str = field(name="ownerID")
    reservation_type: str = "default"
    state: str = "active"
    interruptible: bool = False
    end_time: datetime | None = None


class Ec2NodeClassStatus(ConditionedStatus, frozen=True):
    """What the selectors of an EC2NodeClass have found."""

    subnets: tuple[Subnet, ...] = ()
    security_groups: tuple[SecurityGroup, ...] = ()
    amis: tuple[Ami, ...] = ()
    capacity_reservations: tuple[Reservation, ...] = ()
    instance_profile: str = ""


_OF_THE_EKS_AGENT = ("StorageReady", "NetworkingReady", "KernelReady", "ContainerRuntimeReady")


class Ec2NodeClass(NodeClass, frozen=True):
    """Karpenter's EC2NodeClass: how nodes are launched on EC2."""

    spec: Ec2NodeClassSpec = Ec2NodeClassSpec()
    status: Ec2NodeClassStatus = Ec2NodeClassStatus()
    repair_after: ClassVar[RepairAfter] = {
        **NodeClass.repair_after,
        **{(type_, "False"): timedelta(minutes=30) for type_ in _OF_THE_EKS_AGENT},
        ("AcceleratedHardwareReady", "False"): timedelta(minutes=10),
    }


EC2_NODE_CLASS = Kind("karpenter.k8s.aws/v1", "EC2NodeClass", "ec2nodeclasses", Ec2NodeClass)
CANARY_EC2_NODE_CLASS = dataclasses.replace(EC2_NODE_CLASS, api_version=f"{CANARY_GROUP}/v1")
