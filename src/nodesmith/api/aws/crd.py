"""The definition of EC2NodeClass. A changed default would change the drift hash of every class that relies on it."""

from collections.abc import Sequence
from typing import Any

import msgspec

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.crds.schema import (
    QUANTITY,
    age_column,
    array,
    boolean,
    choice,
    column,
    condition_column,
    conditions,
    definition,
    integer,
    mapping,
    record,
    ruled,
    text,
    timestamp,
)
from nodesmith.api.karpenter import READY
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json

_SWITCH = ("enabled", "disabled")
_RESERVABLE = ("cpu", "memory", "ephemeral-storage", "pid")
_DISK_SIGNALS = ("nodefs.available", "nodefs.inodesFree", "imagefs.available", "imagefs.inodesFree")
_SIGNALS = ("memory.available", *_DISK_SIGNALS, "pid.available")
_PERCENTAGE = r"([0-9]{1,2}(\.[0-9]{1,2})?|100(\.00?)?)%"
# Exactly Karpenter's sizes, with its gaps (18Ti, 19Ti, 28Ti and so on), so that a class can always be handed back.
_SIZES = {
    "Gi": "[1-9][0-9]{0,3}|([1-4][0-9]|5[0-8])[0-9]{3}|59000",
    "G": "[1-9][0-9]{0,3}|([1-5][0-9]|6[0-3])[0-9]{3}|64000",
    "Ti": "[1-9]?|[1-5][0-7]|58",
    "T": "[1-9]?|[1-5][0-9]|6[0-4]",
}


def ec2_node_class(kind: Kind[ec2.Ec2NodeClass]) -> Json:
    root = record("How nodes are launched on EC2.", {"spec": _spec(), "status": _status()})
    columns = [condition_column(READY), age_column(), column("Role", ".spec.role", wide=True)]
    return definition(kind, root, columns, short_names=["ec2nc", "ec2ncs"])


def _spec() -> Json:
    nesting = {"nestedVirtualization": choice("Whether the node can run virtual machines.", _SWITCH)}
    families = sorted([*ec2.FAMILY_BY_ALIAS.values(), ec2.CUSTOM])
    fields = {
        "subnetSelectorTerms": _subnets(),
        "securityGroupSelectorTerms": _security_groups(),
        "amiSelectorTerms": _amis(),
        "capacityReservationSelectorTerms": _reservations(),
        "placementGroupSelector": _placement_group(),
        "blockDeviceMappings": _disks(),
        "instanceStorePolicy": choice("RAID0 gives pods the instance's local disks, as one array.", [ec2.RAID0]),
        "networkInterfaces": _interfaces(),
        "associatePublicIPAddress": boolean("Whether nodes get a public address. Unset, the subnet decides."),
        "ipPrefixCount": _count("How many address prefixes the first network interface starts with."),
        "connectionTracking": _connection_tracking(),
        "metadataOptions": _metadata_options(),
        "detailedMonitoring": boolean("Whether CloudWatch gets the instance's metrics each minute."),
        "cpuOptions": record("Settings of the processor.", nesting),
        "kubelet": _kubelet(),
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
    identity = _reservation_identity()
    fields = identity | {
        "availabilityZone": text("Its zone."),
        "instanceType": text("The instance type that it holds."),
        "reservationType": choice("Its kind.", ["default", ec2.CAPACITY_BLOCK], default="default"),
        "state": choice("Nothing is launched into one that is expiring.", ["active", "expiring"], default="active"),
        "interruptible": boolean("Whether its owner can take the capacity back."),
        "endTime": timestamp("When it ends."),
    }
    return record("One reservation.", fields, [*identity, "availabilityZone", "instanceType"])


def _reservation_identity() -> Json:
    return {
        "id": text("The reservation's ID.", pattern="^cr-[0-9a-z]+$"),
        "ownerID": text("The account that owns it.", pattern="^[0-9]{12}$"),
        "instanceMatchCriteria": choice("Whether instances use it without naming it.", ["open", "targeted"]),
    }


def _subnets() -> Json:
    term = {"id": text("A subnet's ID.", pattern="subnet-[0-9a-z]+"), "tags": _term_tags()}
    terms = _terms("The subnets in which nodes may be launched.", term, list(term), minItems=1)
    return ruled(terms, _alone("exists", "id", ["tags"]))


def _security_groups() -> Json:
    term = {"id": text("A group's ID.", pattern="sg-[0-9a-z]+"), "name": text("A group's name."), "tags": _term_tags()}
    terms = _terms("The security groups. A node gets all that match.", term, list(term), minItems=1)
    return ruled(terms, _alone("exists", "id", ["name", "tags"]) | _alone("exists", "name", ["id", "tags"]))


def _amis() -> Json:
    term = {
        "alias": _alias(),
        "id": text("An image's ID.", pattern="ami-[0-9a-z]+"),
        "name": text("An image's name, in which * is a wildcard."),
        "owner": text("An account, self or amazon. Unset, it is self and amazon for a name, and anyone for tags."),
        "ssmParameter": text("The name or ARN of an SSM parameter that holds an image's ID."),
        "tags": _term_tags(),
    }
    enough = [name for name in term if name != "owner"]
    rules = {
        **_alone("all", "id", ["alias", "name", "owner", "tags"]),
        **_alone("all", "alias", ["id", "name", "owner", "tags"]),
        "an alias must be the only term": "size(self) == 1 || self.all(t, !has(t.alias))",
    }
    return ruled(_terms("The images. The newest that suits an instance type is used.", term, enough, minItems=1), rules)


def _alias() -> Json:
    families, windows = list(ec2.FAMILY_BY_ALIAS), [family.lower() for family in ec2.WINDOWS]
    rules = {
        f"an alias is family@version, where the family is one of {', '.join(families)}": (
            f"self.matches('^({'|'.join(families)})@.+$')"
        ),
        "the only version of a Windows alias is latest": (
            f"!self.matches('^({'|'.join(windows)})@') || self.matches('^[^@]*@latest(@|$)')"
        ),
    }
    return ruled(text("An image made for EKS, such as al2023@v20250915 or bottlerocket@latest.", maxLength=30), rules)


def _reservations() -> Json:
    term = _reservation_identity() | {"tags": _term_tags()}
    terms = _terms("The capacity reservations that nodes may use.", term, ["id", "instanceMatchCriteria", "tags"])
    return ruled(terms, _alone("exists", "id", ["instanceMatchCriteria", "ownerID", "tags"]))


def _placement_group() -> Json:
    by = {"id": text("Its ID.", pattern="^pg-[0-9a-z]+$"), "name": text("Its name.", minLength=1)}
    rules = {"set either name or id, and not both": "has(self.name) != has(self.id)"}
    return ruled(record("The placement group in which nodes are launched.", by), rules)


def _terms(description: str, term: Json, enough: Sequence[str], **keywords: Any) -> Json:
    terms = array(description, record("One term. All its fields must match.", term), maxItems=30, **keywords)
    return ruled(terms, {f"each term needs one of {', '.join(enough)}": f"self.all(t, {_any_of(enough)})"})


def _alone(macro: str, name: str, others: Sequence[str]) -> dict[str, str]:
    """With `exists`, one good term is enough: Karpenter is that lenient, and its classes must all be accepted."""
    message = f"a term with {name} cannot also have {' or '.join(others)}"
    return {message: f"self.{macro}(t, !has(t.{name}) || !({_any_of(others)}))"}


def _any_of(names: Sequence[str]) -> str:
    return " || ".join(f"has(t.{name})" for name in names)


def _term_tags() -> Json:
    tags = mapping("Tags that must all be there. The value * stands for any.", {"type": "string"}, maxProperties=20)
    return ruled(tags, {"a tag's key and value cannot be empty": "!self.exists(k, k == '' || self[k] == '')"})


def _count(description: str, least: int = 0, **keywords: int) -> Json:
    return integer(description, format="int32", minimum=least, **keywords)


def _disks() -> Json:
    size = "|".join(f"({numbers}){unit}" for unit, numbers in _SIZES.items())
    volume = {
        "volumeSize": text("Its size in Gi, G, Ti or T. It is rounded up to whole Gi.", pattern=f"^({size})$"),
        "volumeType": choice("Its type.", ["standard", "io1", "io2", "gp2", "sc1", "st1", "gp3"]),
        "iops": integer("Operations a second.", format="int64"),
        "throughput": integer("MiB a second, for gp3.", format="int64"),
        "encrypted": boolean("Whether it is encrypted."),
        "kmsKeyID": text("The key to encrypt it with."),
        "snapshotID": text("The snapshot that it starts from."),
        "volumeInitializationRate": _count("MiB a second at which the snapshot is read.", 100, maximum=300),
        "deleteOnTermination": boolean("Whether it goes with the instance."),
    }
    volume_rules = {
        "a volume needs a volumeSize or a snapshotID": "has(self.volumeSize) || has(self.snapshotID)",
        "volumeInitializationRate needs a snapshotID": (
            "(has(self.snapshotID) && self.snapshotID != '') || !has(self.volumeInitializationRate)"
        ),
    }
    disk = {
        "deviceName": text("The device, such as /dev/xvda."),
        "ebs": ruled(record("The EBS volume.", volume), volume_rules),
        "rootVolume": boolean("Whether the kubelet keeps its files here."),
    }
    disks = array("The disks, in place of the family's default ones.", record("One disk.", disk), maxItems=50)
    rules = {"only one disk can be the rootVolume": "size(self.filter(d, has(d.rootVolume) && d.rootVolume)) < 2"}
    return ruled(disks, rules)


def _interfaces() -> Json:
    interface = {
        "networkCardIndex": _count("The network card."),
        "deviceIndex": _count("The position on that card."),
        "interfaceType": choice("An efa-only interface has no address.", ["interface", ec2.EFA_ONLY]),
    }
    same_card = "b.networkCardIndex == a.networkCardIndex"
    rules = {
        "card 0, device 0 must be listed, with the type interface": (
            "size(self) == 0"
            " || self.exists(a, a.networkCardIndex == 0 && a.deviceIndex == 0 && a.interfaceType == 'interface')"
        ),
        "two interfaces cannot share a card and a device index": (
            f"self.all(a, self.exists_one(b, {same_card} && b.deviceIndex == a.deviceIndex))"
        ),
        "a card can have only one efa-only interface": (
            "self.all(a, a.interfaceType != 'efa-only'"
            f" || self.exists_one(b, {same_card} && b.interfaceType == 'efa-only'))"
        ),
    }
    one = record("One interface.", interface, list(interface))
    return ruled(array("The network interfaces that a node starts with.", one, maxItems=150), rules)


def _connection_tracking() -> Json:
    timeouts = {
        "tcpEstablishedTimeout": _count("Seconds, for an established TCP connection.", 60, maximum=432000),
        "udpStreamTimeout": _count("Seconds, for a UDP flow with several exchanges.", 60, maximum=180),
        "udpTimeout": _count("Seconds, for any other UDP flow.", 30, maximum=60),
    }
    rules = {"set at least one timeout": " || ".join(f"has(self.{name})" for name in timeouts)}
    return ruled(record("How long idle connections are remembered. Only Nitro types can be used.", timeouts), rules)


def _metadata_options() -> Json:
    options = {
        "httpEndpoint": choice("Whether the service answers.", _SWITCH),
        "httpProtocolIPv6": choice("Whether it answers on IPv6.", _SWITCH),
        "httpPutResponseHopLimit": integer(
            "With 1, pods outside the host's network cannot use it.", format="int64", minimum=1, maximum=64
        ),
        "httpTokens": choice("Required allows only IMDSv2.", ["required", "optional"]),
    }
    defaults = {field.encode_name: field.default for field in msgspec.structs.fields(ec2.MetadataOptions)}
    options = {name: schema | {"default": defaults[name]} for name, schema in options.items()}
    return record("Settings of the instance metadata service.", options, default=defaults)


def _kubelet() -> Json:
    threshold = f"^({_PERCENTAGE}|{QUANTITY})?$"
    settings = {
        "clusterDNS": array("The DNS servers of pods. Unset, it is the kube-dns Service.", {"type": "string"}),
        "maxPods": _count("The most pods on a node. Unset, it follows from the type's addresses."),
        "podsPerCore": _count("The most pods for each vCPU. 0 sets no limit."),
        "systemReserved": _reserved("Room kept for the operating system."),
        "kubeReserved": _reserved("Room kept for the kubelet and the container runtime."),
        "evictionHard": _keyed("The levels at which pods are evicted at once.", _SIGNALS, pattern=threshold),
        "evictionSoft": _keyed("The levels at which pods are evicted after a while.", _SIGNALS, pattern=threshold),
        "evictionSoftGracePeriod": _keyed("That while, for each signal.", _SIGNALS),
        "evictionMaxPodGracePeriod": integer("Seconds that a pod gets in a soft eviction.", format="int32"),
        "imageGCHighThresholdPercent": _count("The disk use at which unused images are removed.", maximum=100),
        "imageGCLowThresholdPercent": _count("The disk use at which their removal stops.", maximum=100),
        "cpuCFSQuota": boolean("Whether CPU limits are enforced."),
    }
    high, low = "imageGCHighThresholdPercent", "imageGCLowThresholdPercent"
    rules = {f"{low} must be below {high}": f"!has(self.{low}) || !has(self.{high}) || self.{low} < self.{high}"}
    for one, other in (("evictionSoft", "evictionSoftGracePeriod"), ("evictionSoftGracePeriod", "evictionSoft")):
        rules[f"each signal in {one} must also be in {other}"] = (
            f"!has(self.{one}) || self.{one}.all(k, has(self.{other}) && k in self.{other})"
        )
    return ruled(record("Settings of the kubelet, which also change how much a node can hold.", settings), rules)


def _reserved(description: str) -> Json:
    amounts = _keyed(description, _RESERVABLE, pattern=f"^{QUANTITY}$")
    return ruled(amounts, {"an amount cannot be negative": "!self.exists(k, self[k].startsWith('-'))"})


def _keyed(description: str, allowed: Sequence[str], **keywords: str) -> Json:
    rules = {f"the only keys are {', '.join(allowed)}": f"self.all(k, k in {list(allowed)})"}
    return ruled(mapping(description, {"type": "string", **keywords}), rules)
