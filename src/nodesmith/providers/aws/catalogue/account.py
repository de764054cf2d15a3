"""An account's own catalogue, read once and changing nothing, for the commands that only look."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.files.errors import InputError
from nodesmith.providers.aws.catalogue import offerings
from nodesmith.providers.aws.catalogue.offline import asks_for_dedicated, list_price_catalogue
from nodesmith.providers.aws.catalogue.region_reader import RegionReader
from nodesmith.providers.aws.classes import selection
from nodesmith.providers.aws.client import AwsClient, connect
from nodesmith.providers.offline import CatalogueRequest, ProviderCatalogue
from nodesmith.providers.port import ProviderError


def account_catalogue(request: CatalogueRequest) -> ProviderCatalogue:
    """Returns the account's types, and the bundled ones for a class that it cannot resolve. Raises InputError."""
    if not (classes := [found for found in request.classes if isinstance(found, Ec2NodeClass)]):
        raise InputError("--provider aws: the input has no EC2NodeClass, nor a pool that refers to one")
    zones = (zone for node_class in classes for zone in offerings.subnet_zones(node_class))
    aws = connect(next(map(offerings.region_of, zones), ""), read_only=True)
    reader = RegionReader(aws)
    try:
        by_class = asyncio.run(_read(aws, reader, classes, request))
    except ProviderError as error:
        raise InputError(f"cannot read the account's instance types in {aws.region}: {error}") from error
    if len(by_class) == len(classes):
        return ProviderCatalogue(by_class[classes[0].name], reader.source, by_class)
    bundled = list_price_catalogue(request)
    source = f"{reader.source}; for unresolved classes, {bundled.source}"
    return ProviderCatalogue(bundled.types, source, bundled.by_class | by_class)


async def _read(
    aws: AwsClient, reader: RegionReader, classes: Sequence[Ec2NodeClass], request: CatalogueRequest
) -> dict[str, Sequence[InstanceType]]:
    for problem in await reader.refresh(datetime.now(UTC)):
        request.warn(f"some prices could not be read: {problem}")
    if reader.unreadable:
        request.warn(f"EC2 describes these instance types only in part: {', '.join(reader.unreadable)}")
    assert reader.regional
    by_class = {}
    for node_class in classes:
        try:
            by_class[node_class.name] = await _types(aws, node_class, reader.regional, request)
        except (ProviderError, ValueError) as error:
            request.warn(f"EC2NodeClass {node_class.name} could not be resolved in the account: {error}")
    return by_class


async def _types(
    aws: AwsClient, node_class: Ec2NodeClass, regional: offerings.RegionCatalogue, request: CatalogueRequest
) -> Sequence[InstanceType]:
    """Returns a class's types. Its selectors are resolved afresh, since the status may not have seen an edit."""
    spec, selector = node_class.spec, node_class.spec.placement_group_selector
    terms = spec.subnet_selector_terms
    subnets, public = await selection.subnets(aws, terms) if terms else ({}, frozenset[str]())
    places = await selection.reservations(aws, spec.capacity_reservation_selector_terms, datetime.now(UTC))
    status = replace(
        node_class.status, subnets=tuple(subnets or node_class.status.subnets), capacity_reservations=tuple(places)
    )
    node_class = replace(node_class, status=status)
    inputs = offerings.CatalogueInputs(
        zones=offerings.subnet_zones(node_class) or {zone: "" for zones in regional.zones.values() for zone in zones},
        open_reservations={reservation.id for reservation, free in places.items() if free},
        reservation_sizes=offerings.reservation_sizes(places, request.claims),
        placement_group=await selection.placement_group(aws, selector) if selector else None,
        dedicated=asks_for_dedicated(request),
        public_subnets=public,
    )
    return offerings.types_for(node_class, regional, inputs)
