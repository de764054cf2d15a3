"""Totals of cost and resources, as the JSON results of `plan`, `explain` and `simulate` give them."""

import math
from collections.abc import Iterable

from msgspec import Struct

from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.cluster.catalogue import InstanceSurcharges


class DiskAndAddressCost(Struct, frozen=True):
    """The part of a price or a bill that is not for instances."""

    disks: float = 0
    addresses: float = 0

    @classmethod
    def of(cls, extras: Iterable[InstanceSurcharges]) -> "DiskAndAddressCost":
        return cls(*(round(math.fsum(part), 8) for part in zip(*extras, strict=True)))


class CpuAndMemory(Struct, frozen=True):
    """An amount of CPU and memory."""

    cpu: float = 0
    """Cores."""
    memory: int = 0
    """Bytes."""

    @classmethod
    def of(cls, resources: Resources) -> "CpuAndMemory":
        return cls(resources.get(CPU, 0) / 1000, resources.get(MEMORY, 0))
