"""Launch template data, checked against botocore's model of EC2."""

from functools import cache

import botocore.session
import pytest
from botocore.validate import validate_parameters

from nodesmith.api.aws.ec2 import EC2_NODE_CLASS, Reservation
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.providers.aws.classes.discovered import PlacementGroup
from nodesmith.providers.aws.classes.template import ENCLAVE_SLOTS, TemplateEnvironment, TemplateVariant, template_data
from nodesmith.providers.aws.classes.user_data import ClusterDetails
from tests.support.aws.ec2_classes import EVERY_FIELD, ec2_class
from tests.support.manifests import typed

STATUS = {"instanceProfile": "profile", "securityGroups": [{"id": "sg-1"}, {"id": "sg-2"}]}
GROUPS = {"Groups": ["sg-1", "sg-2"]}


@cache
def shape():
    return botocore.session.Session().get_service_model("ec2").shape_for("RequestLaunchTemplateData")


def data(
    spec=None,
    *,
    capacity_type="on-demand",
    dns="10.0.0.10",
    group=None,
    gate=True,
    region="us-east-1",
    requests=None,
    **variant,
):
    node_class = typed(EC2_NODE_CLASS, ec2_class(**spec or {}) | {"status": STATUS})
    claim = typed(NODE_CLAIM, {"spec": {"resources": {"requests": requests or {}}}})
    environment = TemplateEnvironment(
        ClusterDetails("shop", "https://shop.invalid", "Y2E=", "10.0.0.0/16", dns), group, gate, region
    )
    made = template_data(
        node_class, claim, TemplateVariant("ami-1", 29, capacity_type, {"a": "b"}, **variant), environment
    )
    validate_parameters(made, shape())
    return made


def test_every_field_reaches_the_template():
    group = PlacementGroup("pg-1", "partition", 3)
    made = data(
        EVERY_FIELD, capacity_type="spot", group=group, partition=2, tenancy="dedicated", requests={ENCLAVE_SLOTS: 1}
    )
    volume = {"VolumeSize": 94, "VolumeType": "gp3", "Iops": 4000, "Throughput": 200, "Encrypted": True}
    volume |= {"KmsKeyId": "key", "SnapshotId": "snap-1", "VolumeInitializationRate": 100, "DeleteOnTermination": False}
    tracking = {"TcpEstablishedTimeout": 60, "UdpStreamTimeout": 120, "UdpTimeout": 30}
    addressed = {"AssociatePublicIpAddress": False, "Ipv4PrefixCount": 1, "ConnectionTrackingSpecification": tracking}
    assert made.pop("UserData")
    assert made == {
        "ImageId": "ami-1",
        "IamInstanceProfile": {"Name": "profile"},
        "BlockDeviceMappings": [{"DeviceName": "/dev/xvda", "Ebs": volume}],
        "NetworkInterfaces": [
            {"NetworkCardIndex": 0, "DeviceIndex": 0, "InterfaceType": "interface"} | GROUPS | addressed,
            {"NetworkCardIndex": 0, "DeviceIndex": 1, "InterfaceType": "efa-only"} | GROUPS,
        ],
        "MetadataOptions": {
            "HttpEndpoint": "disabled",
            "HttpProtocolIpv6": "enabled",
            "HttpPutResponseHopLimit": 2,
            "HttpTokens": "optional",
            "InstanceMetadataTags": "disabled",
        },
        "Monitoring": {"Enabled": True},
        "EnclaveOptions": {"Enabled": True},
        "CpuOptions": {"NestedVirtualization": "enabled"},
        "Placement": {"Tenancy": "dedicated", "GroupId": "pg-1", "PartitionNumber": 2},
        "TagSpecifications": [
            {"ResourceType": resource, "Tags": [{"Key": "a", "Value": "b"}]}
            for resource in ("network-interface", "spot-instances-request")
        ],
        "CapacityReservationSpecification": {"CapacityReservationPreference": "none"},
    }


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("AL2023", {"/dev/xvda": 20}),
        ("AL2", {"/dev/xvda": 20}),
        ("Bottlerocket", {"/dev/xvda": 4, "/dev/xvdb": 20}),
        ("Windows2022", {"/dev/sda1": 50}),
        ("Custom", {}),
    ],
)
def test_each_family_has_its_own_default_disks(family, sizes):
    assert data({"amiFamily": family}).get("BlockDeviceMappings", []) == [
        {"DeviceName": name, "Ebs": {"VolumeSize": size, "VolumeType": "gp3", "Encrypted": True}}
        for name, size in sizes.items()
    ]


def test_interfaces_follow_the_cluster_and_the_pods():
    assert data()["NetworkInterfaces"] == [{"DeviceIndex": 0} | GROUPS]
    assert data({"ipPrefixCount": 1}, dns="fd00::a")["NetworkInterfaces"] == [
        {"DeviceIndex": 0, "Ipv6PrefixCount": 1, "Ipv6AddressCount": 1, "PrimaryIpv6": True} | GROUPS
    ]
    assert data(efa_interfaces=3)["NetworkInterfaces"] == [
        {"NetworkCardIndex": card, "DeviceIndex": device, "InterfaceType": "efa"} | GROUPS
        for card, device in ((0, 0), (1, 1), (2, 1))
    ]


@pytest.mark.parametrize(
    ("sort", "market_type"),
    [
        ({}, None),
        ({"reservation_type": "capacity-block"}, "capacity-block"),
        ({"interruptible": True}, "interruptible-capacity-reservation"),
    ],
)
def test_a_reserved_instance_can_go_only_into_its_reservation(sort, market_type):
    made = data(capacity_type="reserved", reservation=Reservation("cr-1", "za", "m5.large", "open", "1" * 12, **sort))
    assert made["CapacityReservationSpecification"] == {
        "CapacityReservationPreference": "capacity-reservations-only",
        "CapacityReservationTarget": {"CapacityReservationId": "cr-1"},
    }
    assert made.get("InstanceMarketOptions", {}).get("MarketType") == market_type


def test_without_the_gate_ec2_may_use_open_reservations():
    assert "CapacityReservationSpecification" not in data(gate=False)


@pytest.mark.parametrize(
    ("region", "sent"),
    [("us-iso-east-1", False), ("us-isob-west-1", False), ("us-isof-south-1", False), ("us-gov-west-1", True)],
)
def test_the_ipv6_metadata_option_is_sent_only_where_ec2_knows_it(region, sent):
    options = data(region=region)["MetadataOptions"]
    assert ("HttpProtocolIpv6" in options, options["HttpTokens"]) == (sent, "required")
