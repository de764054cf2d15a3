"""What a new node must be told, whatever its operating system."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nodesmith.api import keys
from nodesmith.api.aws.ec2 import Kubelet
from nodesmith.api.core.taints import UNREGISTERED_TAINT, Taint
from nodesmith.api.karpenter import NodeClaim

# A kubelet that is told to set one of these refuses to start. The controller adds them when the node has joined.
_RESTRICTED_LABEL = re.compile(r"([^/]*\.)?(kubernetes|k8s)\.io/")


class UserDataError(ValueError):
    """The class's own user data cannot be merged with ours."""


@dataclass(frozen=True)
class ClusterDetails:
    """The name, endpoint, CA and service network of the cluster that a node joins."""

    name: str
    endpoint: str
    ca_bundle: str  # in base64
    service_cidr: str = ""
    dns_address: str = ""

    @property
    def ipv6(self) -> bool:
        return ":" in (self.dns_address or self.service_cidr)


@dataclass(frozen=True)
class BootstrapConfig:
    """Everything that goes into a node's user data."""

    cluster: ClusterDetails
    kubelet: Kubelet
    labels: Mapping[str, str]
    taints: Sequence[Taint]
    own_text: str = ""
    """The class's `userData`."""
    raid0: bool = False
    image_name: str = ""

    @property
    def dns_address(self) -> str:
        """The first DNS address, for the families that take only one."""
        return self.kubelet.cluster_dns[0] if self.kubelet.cluster_dns else ""


def boot_labels(claim: NodeClaim, capacity_type: str) -> dict[str, str]:
    # The node is born with its taints. Were they copied to it later, a startup taint could come back after its removal.
    labels = claim.metadata.labels | {keys.CAPACITY_TYPE: capacity_type, keys.DO_NOT_SYNC_TAINTS: "true"}
    return {key: value for key, value in sorted(labels.items()) if not _RESTRICTED_LABEL.match(key)}


def boot_taints(claim: NodeClaim) -> list[Taint]:
    taints: dict[tuple[str, str], Taint] = {}
    for taint in (*claim.spec.all_taints, UNREGISTERED_TAINT):
        taints.setdefault((taint.key, taint.effect), Taint(taint.key, taint.value, taint.effect))
    return list(taints.values())


def label_flag(bootstrap: BootstrapConfig) -> str:
    return f"--node-labels={_pairs(bootstrap.labels)}"


def kubelet_flags(bootstrap: BootstrapConfig) -> str:
    """The kubelet's settings as flags. The API server has limited the characters of every value."""
    kubelet = bootstrap.kubelet
    values = {
        "register-with-taints": '"' + ",".join(map(str, bootstrap.taints)) + '"',
        "max-pods": kubelet.max_pods,
        "pods-per-core": kubelet.pods_per_core,
        "system-reserved": _pairs(kubelet.system_reserved),
        "kube-reserved": _pairs(kubelet.kube_reserved),
        "eviction-hard": _pairs(kubelet.eviction_hard, "<"),
        "eviction-soft": _pairs(kubelet.eviction_soft, "<"),
        "eviction-soft-grace-period": _pairs(kubelet.eviction_soft_grace_period),
        "eviction-max-pod-grace-period": kubelet.eviction_max_pod_grace_period,
        "image-gc-high-threshold": kubelet.image_gc_high_threshold_percent,
        "image-gc-low-threshold": kubelet.image_gc_low_threshold_percent,
        "cpu-cfs-quota": {True: "true", False: "false", None: None}[kubelet.cpu_cfs_quota],
    }
    return " ".join([label_flag(bootstrap), *(f"--{flag}={v}" for flag, v in values.items() if v is not None)])


def _pairs(entries: Mapping[str, str] | None, sign: str = "=") -> str | None:
    return '"' + ",".join(f"{key}{sign}{value}" for key, value in sorted(entries.items())) + '"' if entries else None
