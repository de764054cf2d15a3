"""The entry point of `--provider aws`, and its offline part. The catalogue and boto3 are imported only when needed."""

from collections.abc import Mapping
from typing import ClassVar, cast

from msgspec.structs import replace

from nodesmith.api.aws import ec2
from nodesmith.api.aws.drift_hash import class_hash
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json
from nodesmith.files.errors import InputError
from nodesmith.providers.aws import labels
from nodesmith.providers.host import Host, ProviderFactory
from nodesmith.providers.offline import CatalogueRequest, OfflineProvider, ProviderCatalogue
from nodesmith.providers.port import Provider

_GROUP, _TOPOLOGY = f"{ec2.EC2_NODE_CLASS.group}/", "topology.k8s.aws/"
_OF_SUBNETS = ("zone", "zone_id")
_OF_RESERVATIONS = ("availability_zone", "instance_type", "instance_match_criteria", "reservation_type", "state")
_SELECTED = ("ami", "subnet", "securityGroup")
_V1BETA1_FAMILIES = {"AL2", "AL2023", "Bottlerocket", "Windows2019", "Windows2022"}


class AwsOffline(OfflineProvider):
    """EC2's list prices, and the rules of EC2NodeClass."""

    label_prefixes = (_GROUP, _TOPOLOGY, "eks.amazonaws.com/instance-")
    account_labels = labels.OF_ACCOUNTS
    family_labels = frozenset({f"{labels.PREFIX}family"})
    hash_annotations = frozenset({ec2.CLASS_HASH, ec2.CLASS_HASH_VERSION})
    selector_fields = tuple(f"{name}SelectorTerms" for name in (*_SELECTED, "capacityReservation"))
    selector_advice = (
        "Only AWS knows what selectors find, so this is not planned; "
        "to see all of them replaced, add any tag to spec.tags too"
    )
    public_label_prefixes = (labels.PREFIX, f"{_GROUP}capacity-", _TOPOLOGY)
    public_status_fields = frozenset({*_OF_SUBNETS, *_OF_RESERVATIONS})
    id_labels = frozenset({ec2.RESERVATION_ID, ec2.PLACEMENT_GROUP_ID})
    renamed: ClassVar[Mapping[str, str]] = {
        "AWSNodeTemplate": "EC2NodeClass",
        "kubeletConfiguration": "spec.kubelet in the EC2NodeClass",
        **{f"{name}Selector": f"spec.{name}SelectorTerms" for name in _SELECTED},
    }
    value_hints: ClassVar[Mapping[str, str]] = {"volumeSize": "write a size in Gi, G, Ti or T, such as 100Gi"}

    def catalogue(self, request: CatalogueRequest) -> ProviderCatalogue:
        from nodesmith.providers.aws.catalogue.offline import list_price_catalogue

        return list_price_catalogue(request)

    def account_catalogue(self, request: CatalogueRequest) -> ProviderCatalogue:
        from nodesmith.providers.aws.catalogue.account import account_catalogue

        return account_catalogue(request)

    def class_hash(self, node_class: NodeClass) -> str:
        return class_hash(cast(ec2.Ec2NodeClass, node_class).spec, "")

    def for_snapshot(self, node_class: NodeClass) -> NodeClass:
        assert isinstance(node_class, ec2.Ec2NodeClass)
        status = node_class.status
        amis = tuple(replace(ami, name="") for ami in status.amis)
        kept = ec2.Ec2NodeClassStatus(status.conditions, status.subnets, (), amis, status.capacity_reservations)
        return ec2.Ec2NodeClass(node_class.metadata, spec=_class_spec(node_class.spec), status=kept)

    def crd(self, kind: Kind[NodeClass]) -> Json:
        from nodesmith.api.aws.crd import ec2_node_class

        return ec2_node_class(cast("Kind[ec2.Ec2NodeClass]", kind))

    def v1beta1_patch(self, spec: Json) -> Json:
        # Without terms, v1beta1 took the family's latest image.
        if spec.get("amiSelectorTerms") or (family := str(spec.get("amiFamily"))) not in _V1BETA1_FAMILIES:
            return {}
        return {"amiSelectorTerms": [{"alias": f"{family.lower()}@latest"}]}


def _class_spec(spec: ec2.Ec2NodeClassSpec) -> ec2.Ec2NodeClassSpec:
    """Keeps what decides the size and the cost of a node, and the types that the class can launch."""
    if spec == ec2.Ec2NodeClassSpec():
        return spec
    kubelet, disks = spec.kubelet, spec.block_device_mappings
    return ec2.Ec2NodeClassSpec(
        ami_family=spec.family,
        ami_selector_terms=(ec2.AmiTerm(alias=spec.alias),) if spec.alias else (),
        associate_public_ip_address=spec.associate_public_ip_address,
        ip_prefix_count=spec.ip_prefix_count,
        kubelet=_kubelet(kubelet) if kubelet else None,
        block_device_mappings=tuple(map(_disk, disks)) if disks else None,
        instance_store_policy=spec.instance_store_policy,
        network_interfaces=spec.network_interfaces,
        connection_tracking=spec.connection_tracking,
        cpu_options=spec.cpu_options,
        unsupported=spec.unsupported,
    )


def _kubelet(kubelet: ec2.Kubelet) -> ec2.Kubelet:
    sizing = ("max_pods", "pods_per_core", "system_reserved", "kube_reserved", "eviction_hard", "eviction_soft")
    return ec2.Kubelet(**{name: getattr(kubelet, name) for name in sizing})


def _disk(disk: ec2.BlockDevice) -> ec2.BlockDevice:
    priced = ("volume_size", "volume_type", "iops", "throughput")
    return replace(disk, ebs=ec2.Ebs(**{name: getattr(disk.ebs, name) for name in priced}) if disk.ebs else None)


def _build(host: Host) -> Provider:
    from nodesmith.providers.aws.client import connect
    from nodesmith.providers.aws.provider import AwsProvider

    flags = host.flags
    if not flags.cluster_name:
        raise InputError("--provider aws needs the cluster's name: set --cluster-name or CLUSTER_NAME")
    if flags.instance_types is not None:
        raise InputError("--instance-types-file-path: --provider aws reads its instance types from EC2")
    return AwsProvider(host, connect(read_only=flags.dry_run, metrics=host.metrics))


OFFLINE = AwsOffline()
FACTORY = ProviderFactory(
    _build, ec2.EC2_NODE_CLASS, ec2.CANARY_EC2_NODE_CLASS, OFFLINE, ("boto3", "nodesmith.providers.aws.provider")
)
