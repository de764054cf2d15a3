"""Reads a region's instance types, their zones and their prices. Whatever cannot be read again stays as it was."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.meta import Json
from nodesmith.providers.aws.catalogue import bundled
from nodesmith.providers.aws.catalogue.hardware import AcceleratorDevice, InstanceHardware
from nodesmith.providers.aws.catalogue.offerings import RegionCatalogue
from nodesmith.providers.aws.client import AwsClient, filters
from nodesmith.providers.aws.labels import ARCHITECTURES
from nodesmith.providers.port import ProviderError

PRICE_LIST_PATIENCE_SECONDS = 1
_LINUX = {"operatingSystem": "Linux", "preInstalledSw": "NA", "capacitystatus": "Used", "marketoption": "OnDemand"}
_TENANCY_BY_FAMILY = {"Compute Instance": "Shared", "Compute Instance (bare metal)": "Dedicated"}


class RegionReader:
    """Keeps a region's catalogue, read from EC2 and the price list."""

    def __init__(self, aws: AwsClient, *, isolated: bool = False) -> None:
        self._aws = aws
        self._has_price_list = not (isolated or aws.region.startswith("us-gov-"))
        self._on_demand: Mapping[str, float] | None = None
        self._spot: Mapping[tuple[str, str], float] | None = None
        self.regional: RegionCatalogue | None = None
        self.unreadable: Sequence[str] = ()
        """Types that EC2 describes only in part."""

    @property
    def source(self) -> str:
        """Where the prices come from, in words."""
        region = self._aws.region
        listed = f"EC2 list prices in {bundled.priced_as(region)} on {bundled.price_date(region)}"
        on_demand = f"today's on-demand prices in {region}" if self._on_demand else listed
        spot = "the latest spot prices" if self._spot else "spot taken to cost the same"
        return f"{on_demand}, with {spot}"

    async def refresh(
        self, now: datetime, meanwhile: Callable[[], Awaitable[None]] | None = None
    ) -> list[ProviderError]:
        """Reads the region, and returns the errors in reading prices. Raises ProviderError for the types.

        The price list is slow, and from a private network it may be out of reach. If the first catalogue waits for
        nothing else, it is made with the bundled prices, and `meanwhile` is called.
        """
        on_demand, spot = asyncio.create_task(self._read_on_demand()), asyncio.create_task(self._read_spot(now))
        try:
            hardware, zones, self.unreadable = await read_types(self._aws)
            await spot
            if meanwhile and self.regional is None:
                await asyncio.wait([on_demand], timeout=PRICE_LIST_PATIENCE_SECONDS)
                if not on_demand.done():
                    self._put_together(hardware, zones)
                    await meanwhile()
            problems = await asyncio.gather(on_demand, spot)
        finally:
            on_demand.cancel()
            spot.cancel()
        self._put_together(hardware, zones)
        return [problem for problem in problems if problem]

    def _put_together(self, hardware: Sequence[InstanceHardware], zones: Mapping[str, Sequence[str]]) -> None:
        on_demand = bundled.completed(self._on_demand or {}, bundled.list_prices(self._aws.region))
        regional = RegionCatalogue(hardware, zones, on_demand, self._spot)
        if regional != self.regional:
            self.regional = regional

    async def _read_on_demand(self) -> ProviderError | None:
        try:
            self._on_demand = await read_on_demand(self._aws) if self._has_price_list else None
        except ProviderError as problem:
            return problem
        return None

    async def _read_spot(self, now: datetime) -> ProviderError | None:
        try:
            self._spot = await read_spot(self._aws, now)
        except ProviderError as problem:
            return problem
        return None


async def read_on_demand(aws: AwsClient) -> dict[str, float]:
    prices: dict[str, float] = {}
    for family, tenancy in _TENANCY_BY_FAMILY.items():
        wanted = _LINUX | {"regionCode": aws.region, "productFamily": family, "tenancy": tenancy}
        terms = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
        for text in await aws.items("pricing", "get_products", "PriceList", ServiceCode="AmazonEC2", Filters=terms):
            try:
                prices |= _hourly(json.loads(text))
            except (ValueError, LookupError, AttributeError) as error:
                raise ProviderError(f"the price list has an entry that cannot be read: {error!r}") from error
    if not prices:
        raise ProviderError(f"the price list has nothing for {aws.region}")
    return prices


def _hourly(product: Json) -> dict[str, float]:
    name = product["product"]["attributes"].get("instanceType")
    terms = product["terms"].get("OnDemand", {}).values()
    rates = (rate for term in terms for rate in term["priceDimensions"].values())
    amounts = (float(rate["pricePerUnit"].get("USD") or rate["pricePerUnit"].get("CNY") or 0) for rate in rates)
    price = max(amounts, default=0)
    return {name: price} if name and price else {}


async def read_spot(aws: AwsClient, now: datetime) -> dict[tuple[str, str], float]:
    """The latest spot prices, by type and zone."""
    products = ["Linux/UNIX", "Linux/UNIX (Amazon VPC)"]
    history = await aws.items(
        "ec2", "describe_spot_price_history", "SpotPriceHistory", ProductDescriptions=products, StartTime=now
    )
    if not history:
        raise ProviderError(f"EC2 lists no spot prices in {aws.region}")
    history.sort(key=lambda entry: entry["Timestamp"])
    return {(entry["InstanceType"], entry["AvailabilityZone"]): float(entry["SpotPrice"]) for entry in history}


async def read_types(aws: AwsClient) -> tuple[list[InstanceHardware], dict[str, list[str]], list[str]]:
    """Each type, its zones, and the names of those whose descriptions could not be read.

    An empty answer is an error, since it would make every node look obsolete.
    """
    wanted = filters({"supported-virtualization-type": ["hvm"], "processor-info.supported-architecture": ARCHITECTURES})
    described, offered = await asyncio.gather(
        aws.items("ec2", "describe_instance_types", "InstanceTypes", Filters=wanted, MaxResults=100),
        aws.items("ec2", "describe_instance_type_offerings", "InstanceTypeOfferings", LocationType="availability-zone"),
    )
    hardware, unreadable = [], []
    for entry in described:
        try:
            hardware.append(hardware_of(entry))
        except (LookupError, StopIteration):
            unreadable.append(entry.get("InstanceType", ""))
    if unreadable:  # one odd type must not stop all launches, so the tables fill in
        hardware += (one for one in bundled.bundled_hardware() if one.name in unreadable)
    if not (hardware and offered):
        raise ProviderError(f"EC2 lists no instance types in {aws.region}")
    zones = defaultdict(list)
    for name, zone in sorted({(offering["InstanceType"], offering["Location"]) for offering in offered}):
        zones[name].append(zone)
    return sorted(hardware, key=lambda one: one.name), dict(zones), sorted(unreadable)


def hardware_of(described: Json) -> InstanceHardware:
    """Parses an entry of DescribeInstanceTypes."""
    name, cpu, network = described["InstanceType"], described["ProcessorInfo"], described["NetworkInfo"]
    cards = {card["NetworkCardIndex"]: card for card in network["NetworkCards"]}
    default_card, tabled = cards[network["DefaultNetworkCardIndex"]], bundled.extra_specs().get(name)
    storage, ebs = described.get("InstanceStorageInfo", {}), described.get("EbsInfo", {})
    storage_gb, is_nvme = storage.get("TotalSizeInGB", 0), storage.get("NvmeSupport") != "unsupported"
    ebs_limits = ebs.get("EbsOptimizedInfo", {}) if ebs.get("EbsOptimizedSupport") == "default" else {}
    # For a type that is newer than the table, EC2's baseline is the nearest figure.
    tabled = tabled or bundled.BundledHardwareSpecs(
        network_mbps=round(1000 * default_card.get("BaselineBandwidthInGbps", 0))
    )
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
        capacity_types=tuple(one for one in (keys.ON_DEMAND, keys.SPOT) if one in described["SupportedUsageClasses"]),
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
