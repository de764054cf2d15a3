"""The hash of an EC2NodeClass by which Karpenter notices drift. It must equal v1.14's bit for bit."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from nodesmith.api.aws import ec2
from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.quantity import MEMORY, format_quantity, parse_quantity
from nodesmith.api.go_hash import mapping, number, record, span, text, text_map, texts, unordered

HASH_VERSION = "v5"

T = TypeVar("T")


def class_hash(spec: ec2.Ec2NodeClassSpec, ca_bundle: str) -> str:
    """Leaves out the selectors. `ca_bundle` is in base64. Raises ValueError if a size or duration is unusable."""
    spec_hash = record(
        "EC2NodeClassSpec",
        PlacementGroupSelector=_placement_group(spec.placement_group_selector),
        AssociatePublicIPAddress=_flag(spec.associate_public_ip_address),
        UserData=_text(spec.user_data),
        Role=_text(spec.role or None),
        InstanceProfile=_text(spec.instance_profile),
        Tags=text_map(spec.tags),
        Kubelet=_kubelet(spec.kubelet),
        BlockDeviceMappings=unordered(spec.block_device_mappings, _disk),
        InstanceStorePolicy=_text(spec.instance_store_policy),
        NetworkInterfaces=unordered(spec.network_interfaces, _interface),
        DetailedMonitoring=_flag(spec.detailed_monitoring),
        MetadataOptions=_metadata_options(spec.metadata_options),
        ConnectionTracking=_connection_tracking(spec.connection_tracking),
        Context=_text(spec.context),
        CPUOptions=_cpu_options(spec.cpu_options),
    )
    return str(spec_hash ^ text(spec.family) ^ text(ca_bundle))


def _optional(hash_of: Callable[[T], int]) -> Callable[[T | None], int | None]:
    return lambda value: None if value is None else hash_of(value)


_text = _optional(text)
_flag, _int32, _int64 = (_optional(partial(number, width=width)) for width in (1, 4, 8))


@_optional
def _placement_group(selector: ec2.PlacementGroupSelector) -> int:
    return record("PlacementGroupSelector", Name=_text(selector.name), ID=_text(selector.id))


@_optional
def _kubelet(kubelet: ec2.Kubelet) -> int:
    return record(
        "KubeletConfiguration",
        ClusterDNS=unordered(kubelet.cluster_dns, text),
        MaxPods=_int32(kubelet.max_pods),
        PodsPerCore=_int32(kubelet.pods_per_core),
        SystemReserved=text_map(kubelet.system_reserved),
        KubeReserved=text_map(kubelet.kube_reserved),
        EvictionHard=text_map(kubelet.eviction_hard),
        EvictionSoft=text_map(kubelet.eviction_soft),
        EvictionSoftGracePeriod=mapping(kubelet.eviction_soft_grace_period, _duration),
        EvictionMaxPodGracePeriod=_int32(kubelet.eviction_max_pod_grace_period),
        ImageGCHighThresholdPercent=_int32(kubelet.image_gc_high_threshold_percent),
        ImageGCLowThresholdPercent=_int32(kubelet.image_gc_low_threshold_percent),
        CPUCFSQuota=_flag(kubelet.cpu_cfs_quota),
    )


def _duration(written: str) -> int:
    duration = parse_duration(written)
    return record("Duration", Duration=span(duration) if duration else None)


def _disk(disk: ec2.BlockDevice) -> int:
    root = _flag(disk.root_volume or None)
    return record("BlockDeviceMapping", DeviceName=_text(disk.device_name), EBS=_volume(disk.ebs), RootVolume=root)


@_optional
def _volume(ebs: ec2.Ebs) -> int:
    return record(
        "BlockDevice",
        DeleteOnTermination=_flag(ebs.delete_on_termination),
        Encrypted=_flag(ebs.encrypted),
        IOPS=_int64(ebs.iops),
        KMSKeyID=_text(ebs.kms_key_id),
        SnapshotID=_text(ebs.snapshot_id),
        Throughput=_int64(ebs.throughput),
        VolumeInitializationRate=_int32(ebs.volume_initialization_rate),
        VolumeSize=_size(ebs.volume_size),
        VolumeType=_text(ebs.volume_type),
    )


@_optional
def _size(written: str) -> int:
    """Hashes a size in the largest unit of its own sort that keeps it whole, so 1024Gi is 1Ti and 2000G is 2T."""
    amount = parse_quantity(written)
    if written.endswith("i"):
        return text(format_quantity(amount, MEMORY))
    return text(f"{amount // 10**9}G" if amount % 10**12 else f"{amount // 10**12}T")


def _interface(interface: ec2.NetworkInterface) -> int:
    return record(
        "NetworkInterface",
        NetworkCardIndex=_int32(interface.network_card_index or None),
        DeviceIndex=_int32(interface.device_index or None),
        **texts(InterfaceType=interface.interface_type),
    )


def _metadata_options(options: ec2.MetadataOptions) -> int:
    return record(
        "MetadataOptions",
        HTTPEndpoint=text(options.http_endpoint),
        HTTPProtocolIPv6=text(options.http_protocol_ipv6),
        HTTPPutResponseHopLimit=_int64(options.http_put_response_hop_limit),
        HTTPTokens=text(options.http_tokens),
    )


@_optional
def _connection_tracking(tracking: ec2.ConnectionTracking) -> int:
    return record(
        "ConnectionTracking",
        TCPEstablishedTimeout=_int32(tracking.tcp_established_timeout),
        UDPStreamTimeout=_int32(tracking.udp_stream_timeout),
        UDPTimeout=_int32(tracking.udp_timeout),
    )


@_optional
def _cpu_options(options: ec2.CpuOptions) -> int:
    return record("CPUOptions", NestedVirtualization=_text(options.nested_virtualization))
