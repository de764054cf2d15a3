"""What a class's selectors match in the account. Terms are alternatives, and all the fields of one must match."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import msgspec

from nodesmith.api.aws import ec2
from nodesmith.api.meta import Json
from nodesmith.providers.aws.classes.discovered import PlacementGroup, UnusableClass
from nodesmith.providers.aws.classes.images import ANY, Variant, alias_parameters, best_images
from nodesmith.providers.aws.client import AwsClient, AwsNotFound

# EC2 starts to terminate a block's instances 30 minutes before its end, and they need time to drain.
BLOCK_EXPIRES_BEFORE_END = timedelta(minutes=40)
PAGE_SIZE = 1000


async def subnets(aws: AwsClient, terms: Sequence[ec2.SubnetTerm]) -> tuple[dict[ec2.Subnet, int], frozenset[str]]:
    """The matching subnets with their free addresses, emptiest first, and the IDs of the public ones."""
    queries = _any("subnet-id", [term.id for term in terms]) + [_tagged(term.tags) for term in terms if not term.id]
    found = await _union(aws, "describe_subnets", "Subnets", "SubnetId", queries)
    if not found:
        raise _no_match("SubnetsNotFound", "subnetSelectorTerms", terms, f"subnet in {aws.region}")
    found.sort(key=lambda subnet: -subnet["AvailableIpAddressCount"])
    free = {
        ec2.Subnet(s["SubnetId"], s["AvailabilityZone"], s.get("AvailabilityZoneId", "")): s["AvailableIpAddressCount"]
        for s in found
    }
    return free, frozenset(subnet["SubnetId"] for subnet in found if subnet.get("MapPublicIpOnLaunch"))


async def security_groups(aws: AwsClient, terms: Sequence[ec2.SecurityGroupTerm]) -> tuple[ec2.SecurityGroup, ...]:
    queries = [
        *_any("group-id", [term.id for term in terms]),
        *_any("group-name", [term.name for term in terms if not term.id]),
        *(_tagged(term.tags) for term in terms if not (term.id or term.name)),
    ]
    found = await _union(aws, "describe_security_groups", "SecurityGroups", "GroupId", queries)
    if not found:
        raise _no_match("SecurityGroupsNotFound", "securityGroupSelectorTerms", terms, f"group in {aws.region}")
    return tuple(ec2.SecurityGroup(group["GroupId"], group["GroupName"]) for group in found)


async def aliased_images(aws: AwsClient, alias: str, kubernetes: str, now: datetime) -> tuple[ec2.Ami, ...]:
    parameters = alias_parameters(alias, kubernetes)
    ids = await asyncio.gather(*(_image_id_in(aws, name) for name in parameters))
    variants: dict[str, list[Variant]] = {}
    for image_id, published in zip(ids, parameters.values(), strict=True):
        variants.setdefault(image_id, []).extend(published)
    found = await _images(aws, _any("image-id", ids))
    if amis := best_images(((image, v) for image in found for v in variants[image["ImageId"]]), now):
        return amis
    tried = f"{next(iter(parameters))} in {aws.region}"
    message = f"the alias {alias} has no image for Kubernetes {kubernetes}, for example at {tried}"
    raise UnusableClass("AMINotFound", message)


async def selected_images(aws: AwsClient, terms: Sequence[ec2.AmiTerm], now: datetime) -> tuple[ec2.Ami, ...]:
    ids = [term.id or await _image_id_in(aws, term.ssm_parameter) for term in terms if term.id or term.ssm_parameter]
    queries = _any("image-id", ids) + [_image_search(term) for term in terms if not (term.id or term.ssm_parameter)]
    if amis := best_images(((image, ANY) for image in await _images(aws, queries)), now):
        return amis
    raise _no_match("AMINotFound", "amiSelectorTerms", terms, f"available x86_64 or arm64 image in {aws.region}")


async def reservations(
    aws: AwsClient, terms: Sequence[ec2.ReservationTerm], now: datetime
) -> dict[ec2.Reservation, int]:
    """The active matching reservations, with their free slots. To find none is no fault: reservations end."""
    found: dict[str, Json] = {}
    for term in terms:
        fields = {"owner-id": term.owner_id, "instance-match-criteria": term.instance_match_criteria}
        query = {"CapacityReservationIds": [term.id]} if term.id else _tagged(term.tags, fields)
        with suppress(AwsNotFound):  # no filter takes an ID, and EC2 forgets one some time after its end
            active = _narrowed(query, "state", "active")
            for each in await aws.items("ec2", "describe_capacity_reservations", "CapacityReservations", **active):
                found[each["CapacityReservationId"]] = each
    known = (each for _, each in sorted(found.items()) if _is_known_type(each))
    return {_reservation(each, now): each["AvailableInstanceCount"] for each in known}


async def placement_group(aws: AwsClient, selector: ec2.PlacementGroupSelector) -> PlacementGroup:
    query = {"GroupIds": [selector.id]} if selector.id else {"GroupNames": [selector.name]}
    with suppress(AwsNotFound):
        available = _narrowed(query, "state", "available")
        for group in await aws.items("ec2", "describe_placement_groups", "PlacementGroups", **available):
            return PlacementGroup(group["GroupId"], group["Strategy"], group.get("PartitionCount", 0))
    raise _no_match("PlacementGroupNotFound", "placementGroupSelector", selector, f"available group in {aws.region}")


def _any(name: str, values: Sequence[str]) -> list[Json]:
    """One query for all these values. With none there is no query, since it would match everything."""
    given = sorted(set(values) - {""})
    return [{"Filters": [{"Name": name, "Values": given}]}] if given else []


def _tagged(tags: Mapping[str, str], fields: Mapping[str, str] | None = None) -> Json:
    pairs = [("tag-key", key) if value == "*" else (f"tag:{key}", value) for key, value in sorted(tags.items())]
    pairs += [(name, value) for name, value in (fields or {}).items() if value]
    return {"Filters": [{"Name": name, "Values": [value]} for name, value in pairs]}


def _narrowed(query: Json, name: str, value: str) -> Json:
    return query | {"Filters": [*query.get("Filters", ()), {"Name": name, "Values": [value]}]}


async def _union(aws: AwsClient, operation: str, key: str, id_field: str, queries: Sequence[Json]) -> list[Any]:
    """Everything that any of the queries finds, in the order of the IDs."""
    found: dict[str, Json] = {}
    for query in queries:
        items = await aws.items("ec2", operation, key, MaxResults=PAGE_SIZE, **query)
        found |= {item[id_field]: item for item in items}
    return [found[id_] for id_ in sorted(found)]


def _image_search(term: ec2.AmiTerm) -> Json:
    # Anyone can publish an image under any name, but tags are private to the account.
    owners = [term.owner] if term.owner else ["self", "amazon"] if term.name else []
    return _tagged(term.tags, {"name": term.name}) | ({"Owners": owners} if owners else {})


async def _images(aws: AwsClient, queries: Sequence[Json]) -> list[Any]:
    # A query that names nothing would match every public image.
    narrow = [query for query in queries if query["Filters"] or "Owners" in query]
    usable = [_narrowed(query, "state", "available") | {"IncludeDeprecated": True} for query in narrow]
    return await _union(aws, "describe_images", "Images", "ImageId", usable)


async def _image_id_in(aws: AwsClient, parameter: str) -> str:
    """The image ID in an SSM parameter, or nothing. Any other value may be a secret, so it is dropped."""
    try:
        value = str((await aws.call("ssm", "get_parameter", Name=parameter))["Parameter"]["Value"])
    except AwsNotFound:
        return ""
    return value if value.startswith("ami-") else ""


def _is_known_type(found: Json) -> bool:
    """Whether the CRD knows a reservation's type. It would refuse the whole status for one that it does not."""
    known = found.get("ReservationType", "default") in ("default", ec2.CAPACITY_BLOCK)
    return known and found["InstanceMatchCriteria"] in ("open", "targeted")


def _reservation(found: Json, now: datetime) -> ec2.Reservation:
    reservation_type, end = found.get("ReservationType", "default"), found.get("EndDate")
    expiring = reservation_type == ec2.CAPACITY_BLOCK and end is not None and now >= end - BLOCK_EXPIRES_BEFORE_END
    return ec2.Reservation(
        id=found["CapacityReservationId"],
        availability_zone=found["AvailabilityZone"],
        instance_type=found["InstanceType"],
        instance_match_criteria=found["InstanceMatchCriteria"],
        owner_id=found["OwnerId"],
        reservation_type=reservation_type,
        state="expiring" if expiring else "active",
        interruptible=found.get("Interruptible", False),
        end_time=end and end.replace(microsecond=0),
    )


def _no_match(reason: str, field: str, selector: object, sought: str) -> UnusableClass:
    return UnusableClass(reason, f"spec.{field} matches no {sought}: {msgspec.json.encode(selector).decode()}")
