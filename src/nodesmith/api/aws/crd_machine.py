"""The fields of an EC2NodeClass that shape the machine: its disks, its network and its kubelet."""

from collections.abc import Sequence

import msgspec

from nodesmith.api.aws import ec2
from nodesmith.api.crds.schema import QUANTITY, array, boolean, choice, integer, mapping, record, ruled, text
from nodesmith.api.meta import Json

_SWITCH = ("enabled", "disabled")
_RESERVABLE = ("cpu", "memory", "ephemeral-storage", "pid")
_SIGNALS = (
    "memory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "pid.available",
)
_PERCENTAGE = r"([0-9]{1,2}(\.[0-9]{1,2})?|100(\.00?)?)%"
# Exactly Karpenter's sizes, with its gaps (18Ti, 19Ti, 28Ti and so on), so that a class can always be handed back.
_SIZES = {
    "Gi": "[1-9][0-9]{0,3}|([1-4][0-9]|5[0-8])[0-9]{3}|59000",
    "G": "[1-9][0-9]{0,3}|([1-5][0-9]|6[0-3])[0-9]{3}|64000",
    "Ti": "[1-9]?|[1-5][0-7]|58",
    "T": "[1-9]?|[1-5][0-9]|6[0-4]",
}


def fields() -> Json:
    nesting = {"nestedVirtualization": choice("Whether the node can run virtual machines.", _SWITCH)}
    return {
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
    }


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
    return ruled(
        disks, {"only one disk can be the rootVolume": "size(self.filter(d, has(d.rootVolume) && d.rootVolume)) < 2"}
    )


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
