"""What a region sells, where moto has nothing or differs from AWS. A method named after an operation answers it."""

import json
import zlib
from datetime import UTC, datetime

from nodesmith.providers.aws.catalogue.bundled import list_prices
from tests.support.aws.filters import filtered, named, page, tag_list
from tests.support.aws.server import OWNER, REGION
from tests.support.aws.wire import Failure

ZONES = {"us-east-1a": "use1-az6", "us-east-1b": "use1-az1", "us-east-1c": "use1-az2"}
AMAZON = "602401143452"
TYPES = (
    *(f"{family}.{size}" for family in ("c5", "m5", "r5", "c6g", "m6g") for size in ("large", "xlarge", "2xlarge")),
    *("t3.medium", "c6g.medium", "c5d.large", "m5.metal", "g4dn.xlarge", "inf2.xlarge", "c5n.9xlarge", "i3.large"),
)


def described(names):
    """From moto's data, since its server takes seconds to answer this."""
    from moto.ec2.models.instance_types import INSTANCE_TYPES

    return [INSTANCE_TYPES[name] for name in names]


def _spot_share(name, zone):
    """Of the on-demand price: made up, from 25% to 65%, and more apart between types than between one type's zones."""
    return 0.25 + zlib.crc32(name.encode()) % 300 / 1000 + zlib.crc32(f"{name} {zone}".encode()) % 100 / 1000


class RegionStub:
    def __init__(self):
        self.page_size = 20
        self.types = TYPES
        self.unsold = set()
        """Pairs of type and zone."""
        self.prices = {name: round(list_prices().get(name, 0.156), 6) for name in TYPES}
        self.spot_prices = {
            (name, zone): round(_spot_share(name, zone) * usd, 6) for name, usd in self.prices.items() for zone in ZONES
        }
        self.parameters = {}
        """SSM's public ones."""
        self.images, self.reservations, self.placement_groups = [], [], []
        self.shifts = {"zonalShifts": [], "autoshifts": []}

    def add_image(self, name, arch="x86_64", *, owner=OWNER, created="2026-01-01", tags=None, **fields):
        """Returns its ID. `fields` are as DescribeImages gives them, such as DeprecationTime."""
        image = {"ImageId": f"ami-{len(self.images) + 1:017x}", "Name": name, "Architecture": arch, "OwnerId": owner}
        image |= {"CreationDate": f"{created}T00:00:00.000Z", "State": "available", "Tags": tag_list(tags)}
        self.images.append(image | ({"ImageOwnerAlias": "amazon"} if owner == AMAZON else {}) | fields)
        return image["ImageId"]

    def add_reservation(self, instance_type, zone, count=1, *, tags=None, **fields):
        reservation = {
            "CapacityReservationId": f"cr-{len(self.reservations) + 1:017x}",
            "InstanceType": instance_type,
            "AvailabilityZone": zone,
            "TotalInstanceCount": count,
            "AvailableInstanceCount": count,
            "InstanceMatchCriteria": "targeted",
            "ReservationType": "default",
            "State": "active",
            "OwnerId": OWNER,
            "Tags": tag_list(tags),
        }
        self.reservations.append(reservation | fields)
        return reservation["CapacityReservationId"]

    def add_placement_group(self, name, strategy="cluster", **fields):
        group = {"GroupId": f"pg-{len(self.placement_groups) + 1:017x}", "GroupName": name, "Strategy": strategy}
        self.placement_groups.append(group | {"State": "available"} | fields)
        return group["GroupId"]

    def describe_instance_types(self, params):
        fields = {
            "supported-virtualization-type": lambda type_: type_["SupportedVirtualizationTypes"],
            "processor-info.supported-architecture": lambda type_: type_["ProcessorInfo"]["SupportedArchitectures"],
        }
        types = filtered(described(self.types), params, fields)
        return page("InstanceTypes", types, params, self.page_size)

    def describe_instance_type_offerings(self, params):
        sold = [(name, zone) for name in self.types for zone in ZONES if (name, zone) not in self.unsold]
        offerings = [{"InstanceType": n, "Location": zone, "LocationType": "availability-zone"} for n, zone in sold]
        assert params["LocationType"] == "availability-zone"
        return page("InstanceTypeOfferings", offerings, params, self.page_size)

    def describe_spot_price_history(self, params):
        now = datetime.now(UTC)
        history = [
            {"InstanceType": name, "AvailabilityZone": zone, "SpotPrice": f"{usd:.6f}", "Timestamp": now}
            for (name, zone), usd in self.spot_prices.items()
        ]
        return {"NextToken": ""} | page("SpotPriceHistory", history, params, self.page_size)

    def get_products(self, params):
        wishes = {f["Field"]: f["Value"] for f in params["Filters"]}
        metal = wishes["productFamily"] == "Compute Instance (bare metal)"
        products = [
            {
                "product": {"attributes": {"instanceType": name, "regionCode": REGION}},
                "terms": {
                    "OnDemand": {"A.B": {"priceDimensions": {"A.B.C": {"pricePerUnit": {"USD": f"{usd:.10f}"}}}}}
                },
            }
            for name, usd in self.prices.items()
            if (".metal" in name) == metal and wishes["regionCode"] == REGION
        ]
        return page("PriceList", list(map(json.dumps, products)), params, self.page_size)

    def describe_images(self, params):
        owners = {OWNER if owner == "self" else owner for owner in params.get("Owners", ())}
        now = datetime.now(UTC).isoformat()
        images = [
            image
            for image in named(self.images, params.get("ImageIds"), "ImageId", "InvalidAMIID.NotFound")
            if not owners or owners & {image["OwnerId"], image.get("ImageOwnerAlias")}
            if params.get("IncludeDeprecated") or image["OwnerId"] == OWNER or image.get("DeprecationTime", "9") > now
        ]
        fields = {"image-id": "ImageId", "name": "Name", "state": "State", "architecture": "Architecture"}
        return page("Images", filtered(images, params, fields | {"owner-id": "OwnerId"}), params, self.page_size)

    def describe_capacity_reservations(self, params):
        ids, code = params.get("CapacityReservationIds"), "InvalidCapacityReservationId.NotFound"
        fields = {"state": "State", "owner-id": "OwnerId", "instance-match-criteria": "InstanceMatchCriteria"}
        found = filtered(named(self.reservations, ids, "CapacityReservationId", code), params, fields)
        return page("CapacityReservations", found, params, self.page_size)

    def describe_placement_groups(self, params):
        groups = named(self.placement_groups, params.get("GroupIds"), "GroupId", "InvalidPlacementGroup.Unknown")
        groups = named(groups, params.get("GroupNames"), "GroupName", "InvalidPlacementGroup.Unknown")
        return {"PlacementGroups": filtered(groups, params, {"state": "State", "group-name": "GroupName"})}

    def get_parameter(self, params):
        name = params["Name"]
        if name in self.parameters:
            return {"Parameter": {"Name": name, "Type": "String", "Value": self.parameters[name]}}
        if name.startswith("/aws/"):
            raise Failure("ParameterNotFound")
        return None

    def get_managed_resource(self, params):
        return {"arn": params["resourceIdentifier"]} | self.shifts
