"""What an EC2 instance offers pods, by Karpenter's arithmetic."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import BlockDevice, Ec2NodeClassSpec, Kubelet
from nodesmith.api.core.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Resources, parse_quantity
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.bundled import BundledHardwareSpecs, extra_specs
from nodesmith.providers.aws.catalogue.hardware import InstanceHardware

MIB, GIB = 2**20, 2**30
_WINDOWS_PODS = 110
_UNKNOWN_DISK = "20Gi"
_HIDDEN_ON_ARM_MIB = 64
_USUAL_EBS_LIMIT = 27
_EVICTION_SIGNALS = {MEMORY: ("memory.available", "100Mi"), EPHEMERAL_STORAGE: ("nodefs.available", "10%")}
# Ranges of cores, and the millicores reserved of each core in them.
_RESERVED_CPU = ((0, 1, 60), (1, 2, 10), (2, 4, 5), (4, math.inf, 2.5))


class NodeOverheads(NamedTuple):
    """The settings for what a node loses to its hypervisor and to interfaces that hold no pods."""

    vm_memory: float = 0.075
    """The share of the nominal memory that the operating system never sees."""
    reserved_enis: int = 0


class ResourceCalculator:
    """Computes each type's capacity and allocatable under one class. Raises ValueError for an unreadable amount."""

    def __init__(self, spec: Ec2NodeClassSpec, overheads: NodeOverheads) -> None:
        self._spec, self._overheads, self._family = spec, overheads, spec.family
        self._kubelet = kubelet = spec.kubelet or Kubelet()
        self._efa_only = [nic for nic in spec.network_interfaces or () if nic.interface_type == ec2.EFA_ONLY]
        self._disk = _amount("blockDeviceMappings", _pod_disk_size(spec))
        self._for_kubelet = _amounts("kubelet.kubeReserved", kubelet.kube_reserved)
        self._for_system = _amounts("kubelet.systemReserved", kubelet.system_reserved)
        self._thresholds = {
            resource: _threshold(signal, (kubelet.eviction_hard or {}).get(signal, default))
            for resource, (signal, default) in _EVICTION_SIGNALS.items()
        }

    def capacity(self, hardware: InstanceHardware) -> Resources:
        """The type's capacity, apart from its `network_resources`."""
        mib = hardware.mib - (_HIDDEN_ON_ARM_MIB if hardware.arch == "arm64" else 0)
        storage = (hardware.nvme_gb + hardware.disk_gb) * 10**9 if self._spec.instance_store_policy == ec2.RAID0 else 0
        return {
            CPU: 1000 * hardware.vcpus,
            MEMORY: (mib - math.ceil(mib * self._overheads.vm_memory)) * MIB,
            PODS: self._pods(hardware),
            EPHEMERAL_STORAGE: storage or self._disk,
        } | hardware.devices()

    def network_resources(self, hardware: InstanceHardware) -> Resources:
        windows = self._family in ec2.WINDOWS
        amounts = {
            labels.POD_ENI: 0 if windows else hardware.pod_enis,
            labels.EFA: len(self._efa_only) if self._spec.network_interfaces else hardware.efa_interfaces,
            labels.PRIVATE_ADDRESS: hardware.addresses_each - 1 if windows else 0,
        }
        return {resource: amount for resource, amount in amounts.items() if amount}

    def allocatable(self, hardware: InstanceHardware, capacity: Resources) -> Resources:
        # The other families' images reserve memory by the network's limit, whatever maxPods says.
        by_setting = self._family in (ec2.BOTTLEROCKET, *ec2.WINDOWS)
        pods, vcpus = capacity[PODS] if by_setting else self._pods_by_network(hardware, 0), hardware.vcpus
        for_kubelet = {
            CPU: sum(int(rate * (min(vcpus, end) - first)) for first, end, rate in _RESERVED_CPU if vcpus > first),
            MEMORY: (255 + 11 * pods) * MIB,
            EPHEMERAL_STORAGE: GIB,
        } | self._for_kubelet
        for_eviction = {resource: threshold(capacity[resource]) for resource, threshold in self._thresholds.items()}
        kept = (for_kubelet, self._for_system, for_eviction)
        return {name: max(0, amount - sum(part.get(name, 0) for part in kept)) for name, amount in capacity.items()}

    def attach_limits(self, hardware: InstanceHardware) -> dict[str, int]:
        """What the EBS CSI driver will report, if the VPC CNI has added one interface by the time it starts."""
        tabled = extra_specs().get(hardware.name, BundledHardwareSpecs())
        more_interfaces = max(1, len(self._spec.network_interfaces or ()))
        volumes = tabled.ebs_dedicated or (tabled.ebs_shared or _USUAL_EBS_LIMIT) - more_interfaces
        return {labels.EBS_DRIVER: max(1, volumes - max(1, len(self._spec.disks)))}

    def _pods(self, hardware: InstanceHardware) -> int:
        if (pods := self._kubelet.max_pods) is None:
            by_network = self._pods_by_network(hardware, self._overheads.reserved_enis)
            pods = _WINDOWS_PODS if self._family in ec2.WINDOWS else by_network
        if self._kubelet.pods_per_core and self._family != ec2.BOTTLEROCKET:
            return min(pods, self._kubelet.pods_per_core * hardware.vcpus)
        return pods

    def _pods_by_network(self, hardware: InstanceHardware, reserved: int) -> int:
        """The pod limit by addresses. An interface keeps one for itself, and two system pods need none."""
        usable = hardware.interfaces - reserved - sum(nic.network_card_index == 0 for nic in self._efa_only)
        return usable * (hardware.addresses_each - 1) + 2 if usable > 0 else 0


def _pod_disk_size(spec: Ec2NodeClassSpec) -> str:
    mappings, usual = spec.block_device_mappings or (), ec2.default_pod_disk(spec.family)
    disks: list[BlockDevice] = [disk for disk in mappings if disk.root_volume]
    disks += [*(disk for disk in mappings if disk.device_name == usual.device_name), usual] if usual else mappings[-1:]
    return next((disk.ebs.volume_size for disk in disks if disk.ebs and disk.ebs.volume_size), _UNKNOWN_DISK)


def _amount(field: str, text: str, resource: str = "") -> int:
    try:
        return parse_quantity(text, resource)
    except ValueError as error:
        raise ValueError(f"spec.{field}: {error}") from error


def _amounts(field: str, texts: Mapping[str, str] | None) -> Resources:
    return {resource: _amount(f"{field}.{resource}", text, resource) for resource, text in (texts or {}).items()}


def _threshold(signal: str, text: str) -> Callable[[int], int]:
    """A function from capacity to the part that the kubelet keeps free. To the kubelet, 100% means none."""
    field = f"kubelet.evictionHard.{signal}"
    if not text.endswith("%"):
        amount = _amount(field, text)
        return lambda _: amount
    thousandths = _amount(field, text[:-1], CPU)
    return lambda capacity: 0 if thousandths == 100_000 else -(-capacity * thousandths // 100_000)
