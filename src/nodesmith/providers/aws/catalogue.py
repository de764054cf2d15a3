"""EC2's instance types at list prices, from the bundled table. It needs no account."""

import re
import tomllib
from collections.abc import Sequence
from datetime import date
from functools import cache
from importlib.resources import files

import msgspec

from nodesmith.api import keys
from nodesmith.api.quantity import Resources
from nodesmith.cluster.catalogue import InstanceType, Offering
from nodesmith.providers.aws.allocatable import WINDOWS_PODS, allocatable_of, capacity_of, pods_by_network

LABEL_PREFIX = "karpenter.k8s.aws/instance-"
PRICED_REGION = "us-east-1"
DEFAULT_ZONES = tuple(PRICED_REGION + letter for letter in "abc")
SPOT_DISCOUNT = 0.6
"""An assumption: real spot prices differ by type, zone and hour."""

_EBS_ZONE = "topology.ebs.csi.aws.com/zone"  # the EBS driver labels nodes with it, and its volumes select on it
_DISK_GIB = {"linux": 20, "windows": 50}
_DEVICE_RESOURCES = {
    "nvidia": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "habana": "habana.ai/gaudi",
    "aws": "aws.amazon.com/neuron",
}


class _Family(msgspec.Struct, forbid_unknown_fields=True):
    cpu: str
    gib: float
    usd: float
    network: str
    sizes: str
    nvme: float = 0
    device: str = ""
    xen: bool = False


class _Device(msgspec.Struct, forbid_unknown_fields=True):
    maker: str
    name: str = ""
    mib: int = 0
    cores: int = 0


class _Exception(msgspec.Struct, forbid_unknown_fields=True):
    vcpu: int = 0
    mib: int = 0
    usd: float = 0
    network: tuple[int, int] | None = None
    nvme: int | None = None
    devices: int = 1


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    prices_of: date
    networks: dict[str, list[tuple[int, int, int]]]
    devices: dict[str, _Device]
    families: dict[str, _Family]
    exceptions: dict[str, _Exception]


@cache
def _table() -> _Table:
    return msgspec.convert(tomllib.loads(files(__package__).joinpath("ec2_types.toml").read_text("utf-8")), _Table)


def price_date() -> date:
    return _table().prices_of


def ec2_types(zones: Sequence[str] = DEFAULT_ZONES, os: str = "linux") -> tuple[InstanceType, ...]:
    """Every type is sold in every zone. Windows costs the same as Linux, and comes without Arm or devices."""
    places = {zone: {_EBS_ZONE: zone} | _region_label(zone) for zone in zones}
    types = []
    for name, family in _table().families.items():
        if os == "windows" and (family.cpu == "aws" or family.device):
            continue
        sizes = [f"{'' if size == '1' else size}xlarge" if size.isdigit() else size for size in family.sizes.split()]
        largest = max(map(_vcpus, sizes))
        types += [
            _instance_type(name, size, largest if size == "metal" else _vcpus(size), os, places) for size in sizes
        ]
    return tuple(types)


def _region_label(zone: str) -> dict[str, str]:
    region = re.match(r"[a-z]{2}(-[a-z]+)+-[0-9]+", zone)
    return {keys.REGION: region[0] if region else PRICED_REGION}


def _vcpus(size: str) -> int:
    if multiple := re.fullmatch(r"([0-9]*)xlarge|metal-([0-9]+)xl", size):
        return 4 * int(multiple[1] or multiple[2] or 1)
    return 2 if size == "large" else 1


def _instance_type(name: str, size: str, vcpus: int, os: str, places: dict[str, dict[str, str]]) -> InstanceType:
    table = _table()
    family, special = table.families[name], table.exceptions.get(f"{name}.{size}") or _Exception()
    vcpus, arm = special.vcpu or vcpus, family.cpu == "aws"
    mib = special.mib or round(family.gib * 1024 * vcpus)
    steps = table.networks[family.network]
    network = special.network or next((step for step in reversed(steps) if step[0] <= vcpus), steps[0])[1:]
    pods = WINDOWS_PODS if os == "windows" else pods_by_network(*network)
    devices, device_facts = _devices(family.device, special.devices)
    capacity = capacity_of(vcpus, mib, pods, _DISK_GIB[os], arm=arm) | devices
    facts = _name_facts(name, size) | device_facts | {"cpu": vcpus, "memory": mib, "cpu-manufacturer": family.cpu}
    facts["hypervisor"] = "" if size.startswith("metal") else "xen" if family.xen else "nitro"
    if nvme := round(family.nvme * vcpus) if special.nvme is None else special.nvme:
        facts["local-nvme"] = nvme
    labels = {keys.ARCH: "arm64" if arm else "amd64", keys.OS: os}
    labels |= {LABEL_PREFIX + fact: str(value) for fact, value in facts.items()}
    price = special.usd or family.usd * mib / 1024
    prices = {keys.ON_DEMAND: round(price, 6), keys.SPOT: round(price * (1 - SPOT_DISCOUNT), 6)}
    offerings = (Offering(zone, market, prices[market], labels=places[zone]) for market in prices for zone in places)
    return InstanceType(f"{name}.{size}", labels, capacity, allocatable_of(capacity), tuple(offerings))


def _name_facts(family: str, size: str) -> dict[str, str | int]:
    parts = re.match(r"([a-z]+)(?:-[0-9]+tb)?([0-9]+)", family)
    assert parts is not None
    flex = str("-flex" in family).lower()
    return {"family": family, "size": size, "category": parts[1], "generation": parts[2], "capability-flex": flex}


def _devices(name: str, count: int) -> tuple[Resources, dict[str, str | int]]:
    if not name:
        return {}, {}
    device = _table().devices[name]
    resources, sort = {_DEVICE_RESOURCES[device.maker]: count}, "accelerator" if device.cores else "gpu"
    facts: dict[str, str | int] = {f"{sort}-name": device.name or name, f"{sort}-manufacturer": device.maker}
    facts[f"{sort}-count"] = count
    if device.cores:
        return resources | {"aws.amazon.com/neuroncore": count * device.cores}, facts
    return resources, facts | {"gpu-memory": device.mib}
