"""A region's supply: its types and their prices. Whatever cannot be read again stays as it was."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime

from nodesmith.providers.aws.catalogue import prices
from nodesmith.providers.aws.catalogue.bundled import completed, list_prices, price_date, priced_as
from nodesmith.providers.aws.catalogue.describe import read_types
from nodesmith.providers.aws.catalogue.hardware import InstanceHardware
from nodesmith.providers.aws.catalogue.offerings import RegionCatalogue
from nodesmith.providers.aws.client.calls import AwsClient
from nodesmith.providers.port import ProviderError

PRICE_LIST_PATIENCE_SECONDS = 1


class RegionReader:
    def __init__(self, aws: AwsClient, *, isolated: bool = False) -> None:
        self._aws = aws
        self._has_price_list = prices.has_price_list(aws.region) and not isolated
        self._on_demand: Mapping[str, float] | None = None
        self._spot: Mapping[tuple[str, str], float] | None = None
        self.regional: RegionCatalogue | None = None
        self.unreadable: Sequence[str] = ()
        """Types that EC2 describes only in part."""

    @property
    def source(self) -> str:
        """Where the prices come from, in words."""
        region = self._aws.region
        bundled = f"EC2 list prices in {priced_as(region)} on {price_date(region)}"
        on_demand = f"today's on-demand prices in {region}" if self._on_demand else bundled
        spot = "the latest spot prices" if self._spot else "spot taken to cost the same"
        return f"{on_demand}, with {spot}"

    async def refresh(
        self, now: datetime, meanwhile: Callable[[], Awaitable[None]] | None = None
    ) -> list[ProviderError]:
        """Returns what kept prices from being read. Raises ProviderError if the types could not be.

        The price list is slow, and from a private network it may be out of reach. If the first supply waits for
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
        regional = RegionCatalogue(
            hardware, zones, completed(self._on_demand or {}, list_prices(self._aws.region)), self._spot
        )
        if regional != self.regional:
            self.regional = regional

    async def _read_on_demand(self) -> ProviderError | None:
        try:
            self._on_demand = await prices.read_on_demand(self._aws) if self._has_price_list else None
        except ProviderError as problem:
            return problem
        return None

    async def _read_spot(self, now: datetime) -> ProviderError | None:
        try:
            self._spot = await prices.read_spot(self._aws, now)
        except ProviderError as problem:
            return problem
        return None
