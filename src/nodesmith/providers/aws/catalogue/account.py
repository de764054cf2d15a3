"""An account's own catalogue, read once and changing nothing, for the commands that only look."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.karpenter import NodeClaim
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.files.errors import InputError
from nodesmith.providers.aws.catalogue.offerings import (
    CatalogueInputs,
    RegionCatalogue,
    region_of,
    reservation_sizes,
    subnet_zones,
    types_for,
)
from nodesmith.providers.aws.catalogue.offline import asks_for_dedicated, list_price_catalogue
from nodesmith.providers.aws.catalogue.region_reader import RegionReader
from nodesmith.providers.aws.classes import selection
from nodesmith.providers.aws.client import AwsClient, connect
from nodesmith.providers.offline import CatalogueRequest, ProviderCatalogue
from nodesmith.providers.port import ProviderError


@dataclass(frozen=True)
class AccountCatalogue:
    """The instance types that each class can launch in an account."""

    by_class: dict[str, Sequence[InstanceType]]
    """A class that could not be resolved is absent, and a notice says why."""
    source: str
    """Where the prices come from, in words."""
    notices: list[str]


def account_catalogue(request: CatalogueRequest) -> ProviderCatalogue:
    """Returns the account's types, and the bundled ones for a class that it cannot resolve. Raises InputError."""
    if not (classes := [found for found in request.classes if isinstance(found, Ec2NodeClass)]):
        raise InputError("--provider aws: the input has no EC2NodeClass, nor a pool that refers to one")
    account = read_account(classes, asks_for_dedicated(request), request.claims)
    for notice in account.notices:
        request.warn(notice)
    if len(account.by_class) == len(classes):
        return ProviderCatalogue(account.by_class[classes[0].name], account.source, account.by_class)
    bundled = list_price_catalogue(request)
    source = f"{account.source}; for unresolved classes, {bundled.source}"
    return ProviderCatalogue(bundled.types, source, bundled.by_class | account.by_class)


def read_account(
    classes: Sequence[Ec2NodeClass], dedicated: bool = False, claims: Sequence[NodeClaim] = ()
) -> AccountCatalogue:
    """Reads the account with the usual credentials, in the region of the classes' subnets. Raises InputError."""
    zones = (zone for node_class in classes for zone in subnet_zones(node_class))
    aws = connect(next(map(region_of, zones), ""), read_only=True)
    try:
        return asyncio.run(_read(aws, classes, dedicated, claims))
    except ProviderError as error:
        raise InputError(f"cannot read the account's instance types in {aws.region}: {error}") from error


async def _read(
    aws: AwsClient, classes: Sequence[Ec2NodeClass], dedicated: bool, claims: Sequence[NodeClaim]
) -> AccountCatalogue:
    reader = RegionReader(aws)
    notices = [f"some prices could not be read: {problem}" for problem in await reader.refresh(datetime.now(UTC))]
    if reader.unreadable:
        notices.append(f"EC2 describes these instance types only in part: {', '.join(reader.unreadable)}")
    assert reader.regional
    by_class = {}
    for node_class in classes:
        try:
            by_class[node_class.name] = await _types(aws, node_class, reader.regional, dedicated, claims)
        except (ProviderError, ValueError) as error:
            notices.append(f"EC2NodeClass {node_class.name} could not be resolved in the account: {error}")
    return AccountCatalogue(by_class, reader.source, notices)


async def _types(
    aws: AwsClient, node_class: Ec2NodeClass, regional: RegionCatalogue, dedicated: bool, claims: Sequence[NodeClaim]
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
    inputs = CatalogueInputs(
        zones=subnet_zones(node_class) or {zone: "" for zones in regional.zones.values() for zone in zones},
        open_reservations={reservation.id for reservation, free in places.items() if free},
        reservation_sizes=reservation_sizes(places, claims),
        placement_group=await selection.placement_group(aws, selector) if selector else None,
        dedicated=dedicated,
        public_subnets=public,
    )
    return types_for(node_class, regional, inputs)
