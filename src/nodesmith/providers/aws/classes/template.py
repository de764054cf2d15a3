"""Builds the data of a launch template from a class, a claim and a variant."""

import base64
import ipaddress
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.core.quantity import parse_quantity
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import Json
from nodesmith.providers.aws.classes import user_data
from nodesmith.providers.aws.classes.discovered import PlacementGroup, UnusableClass
from nodesmith.providers.aws.client import tag_specifications

LARGEST_USER_DATA = 16384
ENCLAVE_SLOTS = "eks.amazonaws.com/nip-slots"
_NO_IPV6_METADATA = "us-iso"  # in these regions EC2 does not know the option, whatever its value


@dataclass(frozen=True)
class TemplateVariant:
    """What differs between one claim's launch templates: the image, pod limit, capacity type and placement."""

    image_id: str
    max_pods: int
    capacity_type: str
    tags: Mapping[str, str] = field(hash=False)
    efa_interfaces: int = 0
    tenancy: str = "default"
    reservation: ec2.Reservation | None = None
    partition: int = 0


@dataclass(frozen=True)
class TemplateEnvironment:
    """What a launch template takes from outside the class."""

    cluster: user_data.ClusterDetails
    placement_group: PlacementGroup | None = None
    reserved_capacity: bool = True
    """The feature gate. Without it, EC2 puts instances into open reservations as it likes."""
    region: str = ""


def template_data(
    node_class: ec2.Ec2NodeClass, claim: NodeClaim, variant: TemplateVariant, environment: TemplateEnvironment
) -> Json:
    """A launch template's data, equal for equal arguments. Raises UnusableClass."""
    spec, group, metadata = node_class.spec, environment.placement_group, node_class.spec.metadata_options
    tagged = ["network-interface", *(["spot-instances-request"] if variant.capacity_type == keys.SPOT else [])]
    return _set(
        ImageId=variant.image_id,
        UserData=base64.b64encode(_user_data(node_class, claim, variant, environment.cluster)).decode() or None,
        IamInstanceProfile={"Name": node_class.status.instance_profile},
        BlockDeviceMappings=[_disk(disk) for disk in spec.disks],
        NetworkInterfaces=_interfaces(node_class, variant, environment.cluster.ipv6),
        MetadataOptions=_set(
            HttpEndpoint=metadata.http_endpoint,
            HttpProtocolIpv6=None if environment.region.startswith(_NO_IPV6_METADATA) else metadata.http_protocol_ipv6,
            HttpPutResponseHopLimit=metadata.http_put_response_hop_limit,
            HttpTokens=metadata.http_tokens,
            # An account's default may enable it, and EC2 then refuses tag keys that hold a slash, as ours do.
            InstanceMetadataTags="disabled",
        ),
        Monitoring={"Enabled": bool(spec.detailed_monitoring)},
        EnclaveOptions={"Enabled": ENCLAVE_SLOTS in claim.spec.resources.requests},
        CpuOptions=spec.cpu_options and _set(NestedVirtualization=spec.cpu_options.nested_virtualization),
        Placement=_set(Tenancy=variant.tenancy, GroupId=group and group.id, PartitionNumber=variant.partition or None),
        TagSpecifications=tag_specifications(variant.tags, *tagged),
        **(_reservation(variant.reservation) if environment.reserved_capacity else {}),
    )


def _set(**fields: object) -> Json:
    """The fields that have a value. boto3 refuses None, and EC2 refuses some empty lists."""
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _user_data(
    node_class: ec2.Ec2NodeClass, claim: NodeClaim, variant: TemplateVariant, cluster: user_data.ClusterDetails
) -> bytes:
    spec = node_class.spec
    bootstrap = user_data.BootstrapConfig(
        cluster,
        _kubelet(spec.kubelet or ec2.Kubelet(), variant, cluster),
        user_data.boot_labels(claim, variant.capacity_type),
        user_data.boot_taints(claim),
        own_text=spec.user_data or "",
        raid0=spec.instance_store_policy == ec2.RAID0,
        image_name=next((ami.name for ami in node_class.status.amis if ami.id == variant.image_id), ""),
    )
    try:
        data = user_data.for_family(spec.family, bootstrap)
    except user_data.UserDataError as error:
        raise UnusableClass("UserDataInvalid", f"spec.userData cannot be used: {error}") from error
    if len(data) > LARGEST_USER_DATA:
        sizes = f"{len(data)} bytes with the node's own settings, and EC2 allows {LARGEST_USER_DATA}"
        raise UnusableClass("UserDataSizeLimitExceeded", f"spec.userData is too large: the user data comes to {sizes}")
    return data


def _kubelet(kubelet: ec2.Kubelet, variant: TemplateVariant, cluster: user_data.ClusterDetails) -> ec2.Kubelet:
    for address in kubelet.cluster_dns or ():  # the CRD takes any text, and the images paste it into commands
        try:
            ipaddress.ip_address(address.replace("%", " "))  # a scope after % could hold anything
        except ValueError as error:
            raise UnusableClass("SpecInvalid", f"spec.kubelet.clusterDNS: {address!r} is not an IP address") from error
    return replace(
        kubelet,
        max_pods=variant.max_pods if kubelet.max_pods is None else kubelet.max_pods,
        cluster_dns=kubelet.cluster_dns or ((cluster.dns_address,) if cluster.dns_address else None),
    )


def _disk(disk: ec2.BlockDevice) -> Json:
    ebs = disk.ebs or ec2.Ebs()
    volume = _set(
        VolumeSize=ebs.volume_size and math.ceil(parse_quantity(ebs.volume_size) / 2**30),
        VolumeType=ebs.volume_type,
        Iops=ebs.iops or None,
        Throughput=ebs.throughput or None,
        Encrypted=ebs.encrypted,
        KmsKeyId=ebs.kms_key_id,
        SnapshotId=ebs.snapshot_id,
        VolumeInitializationRate=ebs.volume_initialization_rate,
        DeleteOnTermination=ebs.delete_on_termination,
    )
    return _set(DeviceName=disk.device_name, Ebs=volume)


def _interfaces(node_class: ec2.Ec2NodeClass, variant: TemplateVariant, ipv6: bool) -> list[Json]:
    spec = node_class.spec
    # Device 0 on the first card alone, so that the node's default route is there.
    fabric = [ec2.NetworkInterface(card, min(card, 1), "efa") for card in range(variant.efa_interfaces)]
    layout = [
        {"NetworkCardIndex": i.network_card_index, "DeviceIndex": i.device_index, "InterfaceType": i.interface_type}
        for i in spec.network_interfaces or fabric
    ]
    groups = {"Groups": [group.id for group in node_class.status.security_groups]}
    return [
        place | groups | ({} if place.get("InterfaceType") == ec2.EFA_ONLY else _addressing(spec, ipv6))
        for place in layout or [{"DeviceIndex": 0}]
    ]


def _addressing(spec: ec2.Ec2NodeClassSpec, ipv6: bool) -> Json:
    tracking = spec.connection_tracking or ec2.ConnectionTracking()
    timeouts = _set(
        TcpEstablishedTimeout=tracking.tcp_established_timeout,
        UdpStreamTimeout=tracking.udp_stream_timeout,
        UdpTimeout=tracking.udp_timeout,
    )
    either = _set(AssociatePublicIpAddress=spec.associate_public_ip_address, ConnectionTrackingSpecification=timeouts)
    if ipv6:
        return either | _set(Ipv6PrefixCount=spec.ip_prefix_count, Ipv6AddressCount=1, PrimaryIpv6=True)
    return either | _set(Ipv4PrefixCount=spec.ip_prefix_count)


def _reservation(reservation: ec2.Reservation | None) -> Json:
    if reservation is None:
        return {"CapacityReservationSpecification": {"CapacityReservationPreference": "none"}}
    target = {
        "CapacityReservationPreference": "capacity-reservations-only",
        "CapacityReservationTarget": {"CapacityReservationId": reservation.id},
    }
    market_type = "interruptible-capacity-reservation" if reservation.interruptible else None
    if reservation.reservation_type == ec2.CAPACITY_BLOCK:
        market_type = ec2.CAPACITY_BLOCK
    return _set(CapacityReservationSpecification=target, InstanceMarketOptions=_set(MarketType=market_type))
