"""What an EC2 instance offers pods, by Karpenter's arithmetic with the kubelet's settings at their defaults."""

import math

from nodesmith.api.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Resources

MIB, GIB = 2**20, 2**30
WINDOWS_PODS = 110
_HIDDEN_BY_VM = 0.075
_HIDDEN_ON_ARM_MIB = 64
_EVICTION_MIB = 100
# Ranges of cores, and the millicores reserved of each core in them.
_RESERVED_CPU = ((0, 1, 60), (1, 2, 10), (2, 4, 5), (4, math.inf, 2.5))


def pods_by_network(interfaces: int, addresses_each: int) -> int:
    """An interface keeps one address for itself, and two pods of the system need none."""
    return interfaces * (addresses_each - 1) + 2


def capacity_of(vcpus: int, nominal_mib: int, pods: int, disk_gib: int, *, arm: bool) -> Resources:
    mib = nominal_mib - (_HIDDEN_ON_ARM_MIB if arm else 0)
    memory = (mib - math.ceil(mib * _HIDDEN_BY_VM)) * MIB
    return {CPU: 1000 * vcpus, MEMORY: memory, PODS: pods, EPHEMERAL_STORAGE: disk_gib * GIB}


def allocatable_of(capacity: Resources) -> Resources:
    vcpus = capacity[CPU] // 1000
    reserved = {
        CPU: sum(int(rate * (min(vcpus, end) - first)) for first, end, rate in _RESERVED_CPU if vcpus > first),
        MEMORY: (255 + 11 * capacity[PODS] + _EVICTION_MIB) * MIB,
        EPHEMERAL_STORAGE: GIB + math.ceil(capacity[EPHEMERAL_STORAGE] / 10),
    }
    return {resource: max(0, amount - reserved.get(resource, 0)) for resource, amount in capacity.items()}
