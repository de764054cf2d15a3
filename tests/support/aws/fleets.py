"""Fleets and instances as AWS documents them, on top of moto's. A method named after an operation answers it."""

import base64
import math
import uuid
import warnings

from botocore.exceptions import ClientError

from tests.support.aws.filters import filtered, named, page, tag_list, tags_of
from tests.support.aws.limits import THROTTLED, Limits
from tests.support.aws.region import ZONES, RegionStub
from tests.support.aws.server import OWNER, moto
from tests.support.aws.wire import Failure

_LIFECYCLES = {"reserved-capacity": "interruptible-capacity-reservation"}
_SPREAD_GROUP_FULL = {
    "ErrorCode": "InsufficientInstanceCapacity",
    "ErrorMessage": "You've reached the limit of instances in this spread placement group. "
    "A spread placement group can have up to seven instances per Availability Zone.",
}
_INSTANCE_FILTERS = {"instance-id": "InstanceId", "instance-state-name": lambda instance: [instance["State"]["Name"]]}
_STATUS_FILTERS = {
    "instance-status.status": lambda status: [status.get("InstanceStatus", {}).get("Status", "ok")],
    "system-status.status": lambda status: [status.get("SystemStatus", {}).get("Status", "ok")],
    "event.code": lambda status: [event["Code"] for event in status.get("Events", ())],
}


class Fleets(RegionStub):
    def __init__(self):
        super().__init__()
        self.shortage = lambda instance_type, zone, capacity_type: None
        """Gives the error code with which a fleet's override fails."""
        self.full_subnets = set()
        self.limits = Limits()
        self.lagging = False
        """While it is true, new instances are invisible to every call, until `catch_up`."""
        self.statuses = {}
        """By instance ID, as DescribeInstanceStatus gives them."""
        self.launched_with = {}
        """By instance ID, the data of its launch template."""
        self._template_data, self._tokens, self._extras, self._unseen = {}, {}, {}, set()

    def catch_up(self):
        self.lagging = False
        self._unseen.clear()

    def instances(self):
        """Every instance that is not terminated, seen yet or not."""
        return [instance for instance in self._all() if instance["State"]["Name"] != "terminated"]

    def templates(self):
        return moto("ec2").describe_launch_templates(MaxResults=200)["LaunchTemplates"]

    def edit_instance(self, instance_id, **fields):
        """Changes what DescribeInstances says of it. None removes a field."""
        self._extras.setdefault(instance_id, {}).update(fields)

    def add_instance(self, tags, **fields):
        """One that no fleet launched. Returns its ID."""
        return self._run({"InstanceType": "m5.large", "ImageId": "ami-0"}, tags, fields)

    def create_launch_template(self, params):
        data = params["LaunchTemplateData"]
        if len(base64.b64decode(data.get("UserData", ""))) > 16384:
            raise Failure("InvalidUserData.Malformed", "User data is limited to 16384 bytes.")
        if not params.get("DryRun"):
            self._template_data[params["LaunchTemplateName"]] = data

    def create_fleet(self, params):
        if params.get("DryRun"):
            raise Failure("DryRunOperation", status=412)
        token = params["ClientToken"]
        if len(token) > 64:
            raise Failure("InvalidParameterValue", "The client token is too long.")
        if token not in self._tokens:
            self._tokens[token] = params, self._fulfil(params)
        first, reply = self._tokens[token]
        if first != params:
            raise Failure("IdempotentParameterMismatch")
        return reply

    def run_instances(self, params):
        if params.get("DryRun"):
            raise Failure("DryRunOperation", status=412)

    def describe_instances(self, params):
        seen = named(self._seen(), params.get("InstanceIds"), "InstanceId", "InvalidInstanceID.NotFound")
        found = [{"OwnerId": OWNER, "Instances": [one]} for one in filtered(seen, params, _INSTANCE_FILTERS)]
        return page("Reservations", found, params, self.page_size)

    def describe_instance_status(self, params):
        running = [instance["InstanceId"] for instance in self._seen() if instance["State"]["Name"] == "running"]
        statuses = [{"InstanceId": id_} | self.statuses.get(id_, {}) for id_ in running]
        return page("InstanceStatuses", filtered(statuses, params, _STATUS_FILTERS), params, self.page_size)

    def create_tags(self, params):
        ids = [id_ for id_ in params["Resources"] if id_.startswith("i-")]
        named(self._seen(), ids, "InstanceId", "InvalidInstanceID.NotFound")

    def terminate_instances(self, params):
        named(self._seen(), params["InstanceIds"], "InstanceId", "InvalidInstanceID.NotFound")

    def _all(self):
        found = [one for group in moto("ec2").describe_instances()["Reservations"] for one in group["Instances"]]
        whole = [instance | self._extras.get(instance["InstanceId"], {}) for instance in found]
        return [{key: value for key, value in instance.items() if value is not None} for instance in whole]

    def _seen(self):
        return [instance for instance in self._all() if instance["InstanceId"] not in self._unseen]

    def _fulfil(self, params):
        """One instance, from the best override that has capacity. EC2 promises no order among equals."""
        target, existing = params["TargetCapacitySpecification"], {t["LaunchTemplateName"] for t in self.templates()}
        assert (params["Type"], target["TotalTargetCapacity"]) == ("instant", 1)
        capacity_type = target["DefaultTargetCapacityType"]
        choices = [
            (c["LaunchTemplateSpecification"], o) for c in params["LaunchTemplateConfigs"] for o in c["Overrides"]
        ]
        if any(template["LaunchTemplateName"] not in existing for template, _ in choices):
            raise Failure("InvalidLaunchTemplateName.NotFoundException")
        if len({(o["InstanceType"], o["SubnetId"]) for _, o in choices}) < len(choices):
            raise Failure("InvalidFleetConfig", "The fleet configuration contains duplicate instance pools.")
        reply = {"FleetId": f"fleet-{uuid.uuid4()}", "Errors": [], "Instances": []}
        throttled = not self.limits.admit_instances("RunInstances", 1)
        choices.reverse()
        for template, override in sorted(choices, key=lambda choice: self._rank(choice[1], params)):
            data = self._template_data[template["LaunchTemplateName"]]
            tried = {
                "LaunchTemplateAndOverrides": {"LaunchTemplateSpecification": template, "Overrides": override},
                "Lifecycle": _LIFECYCLES.get(capacity_type, capacity_type),
            }
            if self._spread_group_is_full(data, override["AvailabilityZone"]):
                reply["Errors"].append(tried | _SPREAD_GROUP_FULL)
                continue
            if code := THROTTLED if throttled else self._launch_error(override, data, capacity_type):
                reply["Errors"].append(tried | {"ErrorCode": code, "ErrorMessage": f"{code}."})
                continue
            tags = next(tags_of(spec) for spec in params["TagSpecifications"] if spec["ResourceType"] == "instance")
            instance_id = self._launch(override, data, capacity_type, tags)
            reply["Instances"].append(tried | {"InstanceIds": [instance_id], "InstanceType": override["InstanceType"]})
            break
        return reply

    def _rank(self, override, params):
        name = override["InstanceType"]
        if params["TargetCapacitySpecification"]["DefaultTargetCapacityType"] == "spot":
            return self.spot_prices[name, override["AvailabilityZone"]]
        if params.get("OnDemandOptions", {}).get("AllocationStrategy") == "prioritized":
            return override.get("Priority", math.inf)
        return self.prices.get(name, 99)

    def _spread_group_is_full(self, data, zone):
        group = data.get("Placement", {}).get("GroupId")
        if not any((one["GroupId"], one["Strategy"]) == (group, "spread") for one in self.placement_groups):
            return False
        places = (instance["Placement"] for instance in self.instances())
        return sum((place.get("GroupId"), place["AvailabilityZone"]) == (group, zone) for place in places) >= 7

    def _reservation(self, data):
        target = data.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget", {})
        return next((r for r in self.reservations if r["CapacityReservationId"] in target.values()), None)

    def _launch_error(self, override, data, capacity_type):
        name, zone, reservation = override["InstanceType"], override["AvailabilityZone"], self._reservation(data)
        if name not in self.types or (name, zone) in self.unsold:
            return "Unsupported"
        if override["SubnetId"] in self.full_subnets:
            return "InsufficientFreeAddressesInSubnet"
        if reservation and not reservation["AvailableInstanceCount"]:
            return "ReservationCapacityExceeded"
        return self.shortage(name, zone, capacity_type)

    def _launch(self, override, data, capacity_type, tags):
        zone, nics = override["AvailabilityZone"], data.get("NetworkInterfaces", ())
        groups = data.get("SecurityGroupIds") or nics[0]["Groups"]
        placement = {"AvailabilityZone": zone, "AvailabilityZoneId": ZONES[zone], "Tenancy": "default"}
        extras = {"Placement": placement | data.get("Placement", {})}
        if capacity_type != "on-demand":
            extras["InstanceLifecycle"] = _LIFECYCLES.get(capacity_type, capacity_type)
        if capacity_type == "spot":
            extras["SpotInstanceRequestId"] = f"sir-{uuid.uuid4().hex[:8]}"
        if reservation := self._reservation(data):
            reservation["AvailableInstanceCount"] -= 1
            extras["CapacityReservationId"] = reservation["CapacityReservationId"]
            extras["CapacityReservationSpecification"] = data["CapacityReservationSpecification"]
        wanted = {"ImageId": data.get("ImageId")} | {
            key: override[key] for key in ("InstanceType", "SubnetId", "ImageId") if key in override
        }
        instance_id = self._run(wanted | {"SecurityGroupIds": groups}, tags, extras)
        self.launched_with[instance_id] = data
        return instance_id

    def _run(self, wanted, tags, extras):
        warnings.filterwarnings("ignore", "Could not find AMI")  # images are in the layer
        tagging = {"TagSpecifications": [{"ResourceType": "instance", "Tags": tag_list(tags)}]} if tags else {}
        try:
            instance_id = moto("ec2").run_instances(MinCount=1, MaxCount=1, **wanted, **tagging)["Instances"][0][
                "InstanceId"
            ]
        except ClientError as error:
            raise Failure(error.response["Error"]["Code"], error.response["Error"]["Message"]) from error
        self._extras[instance_id] = extras
        if self.lagging:
            self._unseen.add(instance_id)
        return instance_id
