"""Reads which instance types a region sells, and in which zones."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from nodesmith.api import keys
from nodesmith.api.meta import Json
from nodesmith.providers.aws.catalogue.bundled import ExtraSpecs, bundled_hardware, extra_specs
from nodesmith.providers.aws.catalogue.hardware import AcceleratorDevice, InstanceHardware
from nodesmith.providers.aws.client.calls import AwsClient, filters
from nodesmith.providers.aws.labels import ARCHITECTURES
from nodesmith.providers.port import ProviderError


async def read_types(aws: AwsClient) -> tuple[list[InstanceHardware], dict[str, list[str]], list[str]]:
    """Each type, its zones, and the names of those whose descriptions could not be read.

    An empty answer is an error, since it would make every node look obsolete.
    """
    wanted = filters({"supported-virtualization-type": ["hvm"], "processor-info.supported-architecture": ARCHITECTURES})
    described, offered = await asyncio.gather(
        aws.items("ec2", "describe_instance_types", "InstanceTypes", Filters=wanted, MaxResults=100),
        aws.items("ec2", "describe_instance_type_offerings", "InstanceTypeOfferings", LocationType="availability-zone"),
    )
    hardware, unreadable = _readable(described)
    if not (hardware and offered):
        raise ProviderError(f"EC2 lists no instance types in {aws.region}")
    zones = defaultdict(list)
    for name, zone in sorted({(offering["InstanceType"], offering["Location"]) for offering in offered}):
        zones[name].append(zone)
    return sorted(hardware, key=lambda one: one.name), dict(zones), unreadable


def _readable(described: Sequence[Json]) -> tuple[list[InstanceHardware], list[str]]:
    """Parses the descriptions that are whole. One odd type must not stop all launches, so the tables fill in."""
    hardware, unreadable = [], []
    for entry in described:
        try:
            hardware.append(hardware_of(entry))
        except (LookupError, StopIteration):
            unreadable.append(entry.get("InstanceType", ""))
    if unreadable:
        hardware += (one for one in bundled_hardware() if one.name in unreadable)
    return hardware, sorted(unreadable)


def hardware_of(described: Json) -> InstanceHardware:
    """Parses an entry of DescribeInstanceTypes."""
    name, cpu, network = described["InstanceType"], described["ProcessorInfo"], described["NetworkInfo"]
    cards = {card["NetworkCardIndex"]: card for card in network["NetworkCards"]}
    default_card, tabled = cards[network["DefaultNetworkCardIndex"]], extra_specs().get(name)
    storage, ebs = described.get("InstanceStorageInfo", {}), described.get("EbsInfo", {})
    storage_gb, is_nvme = storage.get("TotalSizeInGB", 0), storage.get("NvmeSupport") != "unsupported"
    ebs_limits = ebs.get("EbsOptimizedInfo", {}) if ebs.get("EbsOptimizedSupport") == "default" else {}
    # For a type that is newer than the table, EC2's baseline is the nearest figure.
    tabled = tabled or ExtraSpecs(network_mbps=round(1000 * default_card.get("BaselineBandwidthInGbps", 0)))
    return InstanceHardware(
        name=name,
        arch=next(ARCHITECTURES[arch] for arch in cpu["SupportedArchitectures"] if arch in ARCHITECTURES),
        vcpus=described["VCpuInfo"]["DefaultVCpus"],
        mib=described["MemoryInfo"]["SizeInMiB"],
        cpu_maker=_as_label(cpu.get("Manufacturer", "")),
        hypervisor=described.get("Hypervisor", ""),
        interfaces=default_card["MaximumNetworkInterfaces"],
        addresses_each=network["Ipv4AddressesPerInterface"],
        cards=tuple(cards[index]["MaximumNetworkInterfaces"] for index in sorted(cards)),
        mhz=round(1000 * cpu.get("SustainedClockSpeedInGhz", 0)),
        nvme_gb=storage_gb if is_nvme else 0,
        disk_gb=0 if is_nvme else storage_gb,
        ebs_mbps=ebs_limits.get("MaximumBandwidthInMbps", 0),
        network_mbps=tabled.network_mbps,
        pod_enis=tabled.pod_enis,
        efa_interfaces=network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0),
        encrypts=network.get("EncryptionInTransitSupported", False),
        nests="nested-virtualization" in cpu.get("SupportedFeatures", ()),
        ena=network.get("EnaSupport") != "unsupported",
        gpu=next(map(_gpu, described.get("GpuInfo", {}).get("Gpus", ())), None),
        accelerator=_accelerator(described),
        capacity_types=tuple(
            capacity_type
            for capacity_type in (keys.ON_DEMAND, keys.SPOT)
            if capacity_type in described["SupportedUsageClasses"]
        ),
        placement_strategies=tuple(described.get("PlacementGroupInfo", {}).get("SupportedStrategies", ())),
    )


def _gpu(gpu: Json) -> AcceleratorDevice:
    mib = gpu.get("MemoryInfo", {}).get("SizeInMiB", 0)
    return AcceleratorDevice(_as_label(gpu["Name"]), _as_label(gpu["Manufacturer"]), gpu.get("Count", 0), mib)


def _accelerator(described: Json) -> AcceleratorDevice | None:
    for neuron in described.get("NeuronInfo", {}).get("NeuronDevices", ()):
        return AcceleratorDevice(_as_label(neuron["Name"]), "aws", neuron["Count"], cores=neuron["CoreInfo"]["Count"])
    for other in described.get("InferenceAcceleratorInfo", {}).get("Accelerators", ()):
        return AcceleratorDevice(_as_label(other["Name"]), _as_label(other["Manufacturer"]), other["Count"])
    return None


def _as_label(name: str) -> str:
    return name.lower().replace(" ", "-")
