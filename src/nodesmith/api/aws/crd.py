"""The definition of EC2NodeClass. A changed default would change the drift hash of every class that relies on it."""

from nodesmith.api import keys
from nodesmith.api.aws import crd_machine, crd_selectors, ec2
from nodesmith.api.crds.schema import (
    array,
    boolean,
    choice,
    column,
    condition_path,
    conditions,
    definition,
    mapping,
    record,
    ruled,
    text,
    timestamp,
)
from nodesmith.api.karpenter import READY
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json


def ec2_node_class(kind: Kind[ec2.Ec2NodeClass]) -> Json:
    root = record("How nodes are launched on EC2.", {"spec": _spec(), "status": _status()})
    columns = [
        column("Ready", condition_path(READY)),
        column("Age", ".metadata.creationTimestamp", "date"),
        column("Role", ".spec.role", wide=True),
    ]
    return definition(kind, root, columns, short_names=["ec2nc", "ec2ncs"])


def _spec() -> Json:
    families = sorted([*ec2.FAMILY_BY_ALIAS.values(), ec2.CUSTOM])
    fields = {
        **crd_selectors.fields(),
        **crd_machine.fields(),
        "amiFamily": choice("Decides the form of the user data and the default disks. An alias implies it.", families),
        "userData": text("Merged with the settings that join the node to the cluster. For Custom, used as it is."),
        "role": text("The nodes' IAM role. The controller keeps an instance profile for it.", minLength=1),
        "instanceProfile": text("An instance profile that you keep yourself, in place of a role.", minLength=1),
        "tags": _tags(),
        "context": text("Passed to CreateFleet as its Context, which is reserved by AWS."),
    }
    rules = {
        "set either role or instanceProfile, and not both": "has(self.role) != has(self.instanceProfile)",
        "amiFamily is needed unless amiSelectorTerms has an alias": (
            "has(self.amiFamily) || self.amiSelectorTerms.exists(t, has(t.alias))"
        ),
    }
    for alias, family in ec2.FAMILY_BY_ALIAS.items():
        rules[f"with the alias {alias}, amiFamily can only be {family} or {ec2.CUSTOM}"] = (
            f"!has(self.amiFamily) || self.amiFamily in {[family, ec2.CUSTOM]}"
            f" || !self.amiSelectorTerms.exists(t, has(t.alias) && t.alias.startsWith('{alias}@'))"
        )
    required = ["amiSelectorTerms", "securityGroupSelectorTerms", "subnetSelectorTerms"]
    return ruled(record("The settings for every node of this class.", fields, required), rules)


def _tags() -> Json:
    owner = ec2.OWNER_TAG_PREFIX.rstrip("/")
    reserved = (ec2.CLUSTER_TAG, keys.NODE_POOL, ec2.CLAIM_TAG, ec2.CLASS_KEY)
    rules = {
        "a tag's key cannot be empty": "!('' in self)",
        f"tags that start with {owner} are reserved": f"!self.exists(k, k.startsWith('{owner}'))",
        **{f"the tag {key} is reserved": f"!('{key}' in self)" for key in reserved},
    }
    return ruled(mapping("Tags for the instances and all that is made for them.", {"type": "string"}), rules)


def _status() -> Json:
    subnet = {"id": text("Its ID."), "zone": text("Its zone."), "zoneID": text("The ID of that zone.")}
    group = {"id": text("Its ID."), "name": text("Its name.")}
    fields = {
        "conditions": conditions("Whether nodes can be launched with this class, and if not, why.", keyed=False),
        "subnets": array("The subnets found, the emptiest first.", record("One subnet.", subnet, ["id", "zone"])),
        "securityGroups": array("The security groups found.", record("One security group.", group, ["id"])),
        "amis": array("The images found. An instance type takes the first that suits it.", _ami()),
        "capacityReservations": array("The capacity reservations found.", _reservation()),
        "instanceProfile": text("The instance profile that new nodes get."),
    }
    return record("What the controller has found in the account.", fields)


def _ami() -> Json:
    test = {
        "key": text("The label to test."),
        "operator": text("How the label is compared with the values."),
        "values": array("What it is compared with.", {"type": "string"}),
    }
    fields = {
        "id": text("Its ID."),
        "name": text("Its name."),
        "deprecated": boolean("Whether its owner has deprecated it."),
        "requirements": array(
            "Which instance types it suits.", record("One test of one label.", test, ["key", "operator"])
        ),
    }
    return record("One image.", fields, ["id", "requirements"])


def _reservation() -> Json:
    identity = crd_selectors.reservation_fields()
    fields = identity | {
        "availabilityZone": text("Its zone."),
        "instanceType": text("The instance type that it holds."),
        "reservationType": choice("Its kind.", ["default", ec2.CAPACITY_BLOCK], default="default"),
        "state": choice("Nothing is launched into one that is expiring.", ["active", "expiring"], default="active"),
        "interruptible": boolean("Whether its owner can take the capacity back."),
        "endTime": timestamp("When it ends."),
    }
    return record("One reservation.", fields, [*identity, "availabilityZone", "instanceType"])
