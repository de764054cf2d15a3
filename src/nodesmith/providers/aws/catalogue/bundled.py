"""The bundled tables of EC2's instance types and list prices."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from datetime import date
from functools import cache
from importlib.resources import files
from statistics import median
from typing import Any, NamedTuple

import msgspec

from nodesmith.providers.aws.catalogue.hardware import AcceleratorDevice, InstanceHardware

PRICED_REGION = "us-east-1"


class BundledHardwareSpecs(NamedTuple):
    """An instance type's entry in the bundled table of network, storage and CPU figures."""

    network_mbps: int = 0
    pod_enis: int = 0
    mhz: int = 0
    ebs_mbps: int = 0
    encrypts: int = 0
    efa: int = 0
    more_cards: int = 0
    disk_gb: int = 0
    nests: int = 0
    ebs_dedicated: int = 0
    ebs_shared: int = 0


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


class _Override(msgspec.Struct, forbid_unknown_fields=True):
    vcpu: int = 0
    mib: int = 0
    usd: float = 0
    network: tuple[int, int] | None = None
    nvme: int | None = None
    devices: int = 1
    device_mib: int = 0  # for a share of a GPU, which EC2 counts as none


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    networks: dict[str, list[tuple[int, int, int]]]
    devices: dict[str, _Device]
    families: dict[str, _Family]
    exceptions: dict[str, _Override]


def priced_as(region: str) -> str:
    """The region whose bundled prices serve for this one. They are always in its own currency."""
    if region.startswith("cn-"):
        return "cn-north-1"
    return region if region in _read("ec2_prices.toml") else PRICED_REGION


def price_date(region: str = PRICED_REGION) -> date:
    day: date = _read("ec2_prices.toml")[priced_as(region)]["prices_of"]
    return day


@cache
def bundled_hardware() -> tuple[InstanceHardware, ...]:
    return tuple(hardware for name, family in _table().families.items() for hardware in _members(name, family))


@cache
def list_prices(region: str = PRICED_REGION) -> Mapping[str, float]:
    """Hourly on-demand Linux prices by type, in dollars (in China, yuan), for more than `bundled_hardware`."""
    listed = {name: row["price"] for name, row in _rows(_read("ec2_prices.toml")[priced_as(region)])}
    if priced_as(region) != PRICED_REGION:
        return completed(listed, list_prices())
    table = _table()
    by_rate = {h.name: table.families[h.name.partition(".")[0]].usd * h.mib / 1024 for h in bundled_hardware()}
    return by_rate | {name: special.usd for name, special in table.exceptions.items() if special.usd} | listed


def completed(prices: Mapping[str, float], fallback: Mapping[str, float]) -> dict[str, float]:
    """The prices, and those that only `fallback` has. These are brought to the same level, so as not to look cheap."""
    level = price_ratio(prices, fallback)
    return {name: price * level for name, price in fallback.items()} | dict(prices)


def price_ratio(prices: Mapping[str, float], others: Mapping[str, float]) -> float:
    """The usual ratio between the two prices of a type. 1 if no type has both."""
    return median([price / others[name] for name, price in prices.items() if name in others] or [1.0])


@cache
def extra_specs() -> Mapping[str, BundledHardwareSpecs]:
    """The bundled figures by type, for some types beyond `bundled_hardware` too."""
    return {name: BundledHardwareSpecs(**row) for name, row in _rows(_read("ec2_figures.toml"))}


def _rows(families: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each type's name and figures, from a table that has a list or a single figure for all of a family's sizes."""
    for family, columns in families.items():
        for i, size in enumerate(_sizes(columns["sizes"]) if isinstance(columns, dict) else ()):
            row = {name: each[i] if isinstance(each, list) else each for name, each in columns.items()}
            del row["sizes"]
            yield f"{family}.{size}", row


@cache
def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(name).read_text("utf-8"))


@cache
def _table() -> _Table:
    return msgspec.convert(_read("ec2_types.toml"), _Table)


def _sizes(text: str) -> list[str]:
    return [f"{'' if size == '1' else size}xlarge" if size.isdigit() else size for size in text.split()]


def _vcpus(size: str) -> int:
    if multiple := re.fullmatch(r"([0-9]*)xlarge|metal-([0-9]+)xl", size):
        return 4 * int(multiple[1] or multiple[2] or 1)
    return 2 if size == "large" else 1


def _members(name: str, family: _Family) -> Iterator[InstanceHardware]:
    sizes = _sizes(family.sizes)
    largest = max(map(_vcpus, sizes))
    for size in sizes:
        yield _hardware(f"{name}.{size}", family, largest if size == "metal" else _vcpus(size))


def _hardware(name: str, family: _Family, usual_vcpus: int) -> InstanceHardware:
    table, more = _table(), extra_specs()[name]
    special = table.exceptions.get(name) or _Override()
    vcpus = special.vcpu or usual_vcpus
    steps = table.networks[family.network]
    interfaces, addresses = special.network or next((s for s in reversed(steps) if s[0] <= vcpus), steps[0])[1:]
    device = None
    if model := table.devices.get(family.device):
        device_mib = special.device_mib or model.mib
        device = AcceleratorDevice(model.name or family.device, model.maker, special.devices, device_mib, model.cores)
    return InstanceHardware(
        name=name,
        arch="arm64" if family.cpu == "aws" else "amd64",
        vcpus=vcpus,
        mib=special.mib or round(family.gib * 1024 * vcpus),
        cpu_maker=family.cpu,
        hypervisor="" if ".metal" in name else "xen" if family.xen else "nitro",
        interfaces=interfaces,
        addresses_each=addresses,
        cards=(interfaces,) * (1 + more.more_cards),
        mhz=more.mhz,
        nvme_gb=round(family.nvme * vcpus) if special.nvme is None else special.nvme,
        disk_gb=more.disk_gb,
        ebs_mbps=more.ebs_mbps,
        network_mbps=more.network_mbps,
        pod_enis=more.pod_enis,
        efa_interfaces=more.efa,
        encrypts=bool(more.encrypts),
        nests=bool(more.nests),
        gpu=device if device and not device.cores else None,
        accelerator=device if device and device.cores else None,
    )
