"""What an EC2 instance type is made of, whatever runs on it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.core.quantity import Resources
from nodesmith.providers.aws import labels

_FAMILY = re.compile(r"([a-z]+)(?:-[0-9]+tb)?([0-9]+)")


class AcceleratorDevice(NamedTuple):
    """The GPUs or other accelerators of an instance type."""

    name: str
    maker: str
    number: int
    mib: int = 0  # of each GPU
    cores: int = 0  # of each Neuron device


@dataclass(frozen=True, slots=True)
class InstanceHardware:
    """An instance type's CPUs, memory, disks, network and devices. A figure of 0 means none, or none published."""

    name: str
    arch: str
    vcpus: int
    mib: int
    cpu_maker: str
    hypervisor: str
    interfaces: int  # on the default network card, the only one that pods get addresses from
    addresses_each: int
    cards: tuple[int, ...]
    """The interfaces of each network card."""
    mhz: int = 0
    nvme_gb: int = 0
    disk_gb: int = 0
    """Instance storage that is not NVMe."""
    ebs_mbps: int = 0
    network_mbps: int = 0
    pod_enis: int = 0
    efa_interfaces: int = 0
    encrypts: bool = False
    nests: bool = False
    ena: bool = True
    gpu: AcceleratorDevice | None = None
    accelerator: AcceleratorDevice | None = None
    capacity_types: tuple[str, ...] = (keys.ON_DEMAND, keys.SPOT)
    placement_strategies: tuple[str, ...] = ("cluster", "partition", "spread")

    def labels(self) -> dict[str, str]:
        family, _, size = self.name.partition(".")
        facts: dict[str, str | int] = {
            "family": family,
            "size": size,
            "cpu": self.vcpus,
            "memory": self.mib,
            "cpu-manufacturer": self.cpu_maker,
            "cpu-sustained-clock-speed-mhz": self.mhz,
            "hypervisor": self.hypervisor,
            "capability-flex": str("-flex" in family).lower(),
            "encryption-in-transit-supported": str(self.encrypts).lower(),
            "tenancy": labels.SHARED,
        }
        if parts := _FAMILY.match(family):
            facts |= {"category": parts[1], "generation": parts[2]}
        if_any = {"local-nvme": self.nvme_gb, "ebs-bandwidth": self.ebs_mbps, "network-bandwidth": self.network_mbps}
        facts |= {fact: figure for fact, figure in if_any.items() if figure}
        for device_kind, device in (("gpu", self.gpu), ("accelerator", self.accelerator)):
            if device:
                facts |= {f"{device_kind}-name": device.name, f"{device_kind}-manufacturer": device.maker}
                facts[f"{device_kind}-count"] = device.number
        if self.gpu:
            facts["gpu-memory"] = self.gpu.mib
        return {keys.ARCH: self.arch} | {labels.PREFIX + fact: str(value) for fact, value in facts.items()}

    def devices(self) -> Resources:
        found = {}
        if (gpu := self.gpu) and gpu.number and gpu.maker in labels.GPU_BY_MAKER:
            found[labels.GPU_BY_MAKER[gpu.maker]] = gpu.number
        if (neuron := self.accelerator) and neuron.cores:
            found |= {labels.NEURON: neuron.number, labels.NEURON_CORE: neuron.number * neuron.cores}
        return found
