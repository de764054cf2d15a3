"""The bundled catalogue, sized for a class. The figures are worked by hand."""

import subprocess
import sys

import pytest

from nodesmith.api import keys
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.allocatable import NodeOverheads
from nodesmith.providers.aws.catalogue.bundled import bundled_hardware, list_prices
from nodesmith.providers.aws.catalogue.offerings import CatalogueInputs, RegionCatalogue, types_for
from nodesmith.providers.aws.catalogue.offline import class_types
from nodesmith.providers.aws.launch.fleet import choose
from tests.support.aws.ec2_classes import ec2_class
from tests.support.manifests import among, typed

MIB, GIB = 2**20, 2**30
ROCKET, WINDOWS = ({"amiSelectorTerms": [{"alias": f"{name}@latest"}]} for name in ("bottlerocket", "windows2022"))
FIRST_CARD = {"networkCardIndex": 0, "deviceIndex": 0, "interfaceType": "interface"}
EFA_ONLY = [FIRST_CARD, FIRST_CARD | {"deviceIndex": 1, "interfaceType": "efa-only"}]


def sized(name, spec, overheads=None):
    regional = RegionCatalogue([h for h in bundled_hardware() if h.name == name], {name: ["us-east-1a"]}, list_prices())
    inputs = CatalogueInputs({"us-east-1a": ""}, overheads=overheads or NodeOverheads())
    return next(iter(types_for(typed(EC2_NODE_CLASS, ec2_class(**spec)), regional, inputs)), None)


def disks(*mappings, **spec):
    return spec | {
        "blockDeviceMappings": [{"deviceName": d, "ebs": {"volumeSize": size}} | m for d, size, m in mappings]
    }


@pytest.mark.parametrize(
    ("name", "spec", "expected"),
    [
        ("c6g.medium", ROCKET, {"cpu": 940, "memory": 1392 * MIB, "pods": 8, "ephemeral-storage": 17 * GIB}),
        ("c6g.medium", {}, {labels.POD_ENI: 4, labels.PRIVATE_ADDRESS: None}),
        # 8192 MiB less 615 hidden, 100 for eviction and 255, and 11 for each of 29 pods or of 110.
        ("m5.large", {"kubelet": {"maxPods": 110}}, {"pods": 110, "memory": 6903 * MIB}),
        ("m5.large", ROCKET | {"kubelet": {"maxPods": 110, "podsPerCore": 2}}, {"pods": 110, "memory": 6012 * MIB}),
        ("m5.large", {"kubelet": {"podsPerCore": 2}}, {"pods": 4}),
        ("m5.large", WINDOWS, {"memory": 6012 * MIB, "ephemeral-storage": 44 * GIB, labels.PRIVATE_ADDRESS: 9}),
        ("m5.large", {"kubelet": {"kubeReserved": {"cpu": "200m"}, "systemReserved": {"cpu": "1"}}}, {"cpu": 800}),
        ("m5.large", {"kubelet": {"kubeReserved": {"memory": "9Gi"}}}, {"memory": 0}),
        ("m5.large", {"kubelet": {"evictionHard": {"memory.available": "12.5%"}}}, {"memory": 6055.875 * MIB}),
        ("m5.large", {"kubelet": {"evictionHard": {"nodefs.available": "100%"}}}, {"ephemeral-storage": 19 * GIB}),
        ("m5.large", {"kubelet": {"evictionSoft": {"memory.available": "1Gi"}}}, {"memory": 6903 * MIB}),
        ("m5d.large", {"instanceStorePolicy": "RAID0"}, {"ephemeral-storage": 67_500_000_000 - GIB}),
        ("d2.xlarge", {"instanceStorePolicy": "RAID0"}, {"ephemeral-storage": 5_529_600_000_000 - GIB}),
        ("m5.large", {"instanceStorePolicy": "RAID0"}, {"ephemeral-storage": 17 * GIB}),
        ("m5.large", disks(("/dev/xvda", "50Gi", {}), ("/dev/xvdb", "100Gi", {})), {"ephemeral-storage": 44 * GIB}),
        ("m5.large", disks(("/dev/xvda", "50Gi", {}), **ROCKET), {"ephemeral-storage": 17 * GIB}),
        (
            "m5.large",
            disks(("/dev/xvda", "50Gi", {}), ("b", "100Gi", {"rootVolume": True})),
            {"ephemeral-storage": 89 * GIB},
        ),
        ("m5.large", disks(("a", "50Gi", {}), ("b", "100Gi", {}), amiFamily="Custom"), {"ephemeral-storage": 89 * GIB}),
        ("c5n.9xlarge", {"networkInterfaces": EFA_ONLY}, {"pods": 7 * 29 + 2, labels.EFA: 1}),
    ],
)
def test_sizes(name, spec, expected):
    allocatable = sized(name, spec).allocatable
    assert {resource: allocatable.get(resource) for resource in expected} == expected


def test_overheads():
    allocatable = sized("m5.large", {}, NodeOverheads(vm_memory=0, reserved_enis=1)).allocatable
    assert (allocatable["pods"], allocatable["memory"]) == (20, (8192 - 100 - 574) * MIB)


@pytest.mark.parametrize(
    ("spec", "barred", "allowed"),
    [
        ({}, "a1.large", "m6g.large"),
        (WINDOWS, "g4dn.xlarge", "m5.large"),
        ({"connectionTracking": {"udpTimeout": 30}}, "m4.large", "m5.large"),
        ({"cpuOptions": {"nestedVirtualization": "enabled"}}, "m5.large", "m8i.large"),
        ({"networkInterfaces": EFA_ONLY}, "m5.large", "c5n.9xlarge"),
        ({"networkInterfaces": [FIRST_CARD | {"networkCardIndex": 1}]}, "m5.24xlarge", "c6in.32xlarge"),
        ({"ipPrefixCount": 10}, "m5.large", "m5.xlarge"),
    ],
)
def test_what_a_class_cannot_launch_is_listed_as_unavailable(spec, barred, allowed):
    assert [{o.available for o in sized(name, spec).offerings} for name in (barred, allowed)] == [{False}, {True}]


def test_windows():
    assert sized("m6g.large", WINDOWS) is None
    assert {keys.OS: "windows", keys.WINDOWS_BUILD: "10.0.20348"}.items() <= sized("m5.large", WINDOWS).labels.items()


def test_an_unreadable_amount_names_its_field():
    with pytest.raises(ValueError, match=r"spec\.kubelet\.evictionHard\.memory\.available"):
        sized("m5.large", {"kubelet": {"evictionHard": {"memory.available": "some%"}}})


def test_it_needs_no_boto3():
    code = "import sys, nodesmith.providers.aws.catalogue; sys.exit('botocore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.fixture(scope="module")
def options_for():
    types = class_types(typed(EC2_NODE_CLASS, ec2_class()))

    def options(*requirements, cpu="1"):
        spec = {"requirements": requirements, "resources": {"requests": {"cpu": cpu}}}
        return choose(typed(NODE_CLAIM, {"spec": spec}), types, set(), {"us-east-1a", "us-east-1b"})

    return options


def test_a_fleet_holds_no_fallback_that_is_dearer_than_on_demand_or_of_another_sort(options_for):
    def names(*wanted, **more):
        return {option.type.name for option in options_for(among(keys.INSTANCE_TYPE, *wanted, **more))}

    assert names("m5.large", "m5.xlarge", "m5.2xlarge") == {"m5.large", "m5.xlarge"}
    assert names("m5.large", "m5.xlarge", "m5.2xlarge", minValues=3) == {"m5.large", "m5.xlarge", "m5.2xlarge"}
    assert names("m5.2xlarge", "g4dn.xlarge") == {"m5.2xlarge"}
    assert names("m5.4xlarge", "g4dn.xlarge") == {"m5.4xlarge"}  # though the GPU type is cheaper
    assert names("g4dn.xlarge") == {"g4dn.xlarge"}
    assert names("c6a.metal", "c6a.48xlarge") == {"c6a.48xlarge"}
    options = options_for(among(keys.CAPACITY_TYPE, "on-demand"))
    assert len({option.type for option in options}) == 60
    assert {(o.offering.capacity_type, o.offering.zone[-1]) for o in options} == {("on-demand", z) for z in "ab"}


@pytest.mark.parametrize(("key", "least", "types"), [("family", 3, 60), ("family", 70, 70), ("cpu", 12, 60)])
def test_a_fleet_with_min_values_has_sixty_types_unless_it_needs_more(options_for, key, least, types):
    options = options_for({"key": labels.PREFIX + key, "operator": "Exists", "minValues": least})
    assert len({option.type for option in options}) == types
    assert len({option.label(labels.PREFIX + key) for option in options}) >= least
