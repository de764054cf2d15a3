"""Reading a region's prices, in dollars an hour (in China, yuan)."""

import json
from datetime import datetime

from nodesmith.api.meta import Json
from nodesmith.providers.aws.client.calls import AwsClient
from nodesmith.providers.port import ProviderError

_LINUX = {"operatingSystem": "Linux", "preInstalledSw": "NA", "capacitystatus": "Used", "marketoption": "OnDemand"}
_TENANCY_BY_FAMILY = {"Compute Instance": "Shared", "Compute Instance (bare metal)": "Dedicated"}


def has_price_list(region: str) -> bool:
    return not region.startswith("us-gov-")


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
    rates = (
        rate for term in product["terms"].get("OnDemand", {}).values() for rate in term["priceDimensions"].values()
    )
    amounts = (float(rate["pricePerUnit"].get("USD") or rate["pricePerUnit"].get("CNY") or 0) for rate in rates)
    price = max(amounts, default=0)
    return {name: price} if name and price else {}


async def read_spot(aws: AwsClient, now: datetime) -> dict[tuple[str, str], float]:
    """By type and zone."""
    products = ["Linux/UNIX", "Linux/UNIX (Amazon VPC)"]
    history = await aws.items(
        "ec2", "describe_spot_price_history", "SpotPriceHistory", ProductDescriptions=products, StartTime=now
    )
    if not history:
        raise ProviderError(f"EC2 lists no spot prices in {aws.region}")
    history.sort(key=lambda entry: entry["Timestamp"])
    return {(entry["InstanceType"], entry["AvailabilityZone"]): float(entry["SpotPrice"]) for entry in history}
