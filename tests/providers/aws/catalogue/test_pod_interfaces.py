"""The branch interfaces that the VPC resource controller gives a node, for pods with security groups."""

import pytest

from nodesmith.api.aws.ec2 import Ec2NodeClassSpec
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.allocatable import NodeOverheads, ResourceCalculator
from nodesmith.providers.aws.catalogue.region_reader import hardware_of
from tests.support.aws.region import described


@pytest.mark.parametrize(
    ("name", "family", "count"),
    [
        ("m5.large", "AL2023", 9),
        ("m5.large", "Windows2022", None),
        ("t3.large", "AL2023", None),
        ("c9g.2xlarge", "Bottlerocket", 38),
        ("r8in.metal-48xl", "AL2023", 98),
        ("i3.metal", "AL2023", 120),
    ],
)
def test_only_linux_nodes_of_types_with_a_trunk_have_them(name, family, count):
    hardware = hardware_of(described(["m5.large"])[0] | {"InstanceType": name})  # EC2 does not give the figure
    sizer = ResourceCalculator(Ec2NodeClassSpec(ami_family=family), NodeOverheads())
    assert sizer.network_resources(hardware).get(labels.POD_ENI) == count
