"""The user data by which an instance joins the cluster, in each AMI family's own form.

Amazon Linux gets a MIME archive of the user's parts and then ours, so that ours takes precedence. Bottlerocket gets the
user's TOML with our settings written over it. Windows gets one PowerShell block, with the user's text first.
"""

import email
import email.encoders
import re
import shlex
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from email.generator import BytesGenerator
from email.message import Message
from functools import lru_cache
from io import BytesIO

import msgspec
import tomli_w
import yaml

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.bottlerocket import KUBERNETES_SETTINGS
from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.taints import UNREGISTERED_TAINT, Taint
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import Json
from nodesmith.files.yaml_documents import dump_documents

# A kubelet that is told to set one of these refuses to start. The controller adds them when the node has joined.
_RESTRICTED_LABEL = re.compile(r"([^/]*\.)?(kubernetes|k8s)\.io/")

NODE_CONFIG = "application/node.eks.aws"
SHELL_SCRIPT = "text/x-shellscript"
_MIME_START = re.compile(r"\s*(mime-version|content-type):", re.IGNORECASE)
_NODE_CONFIG_KIND = re.compile(r"^kind: *.?NodeConfig", re.MULTILINE)

_RELEASE = re.compile(r"bottlerocket-.*-v([0-9]+)\.([0-9]+)\.")
_KNOWS_WHAT_TO_BIND = (1, 46)

_WRAPPED = re.compile(r"\s*<powershell>(.*)</powershell>\s*", re.DOTALL | re.IGNORECASE)
_SINGLE_QUOTE = re.compile("['\u2018\u2019\u201a\u201b]")  # PowerShell takes the typographic ones for it, too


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
    kubelet: ec2.Kubelet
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


def al2023(bootstrap: BootstrapConfig) -> bytes:
    cluster = bootstrap.cluster
    access = {
        "name": cluster.name,
        "apiServerEndpoint": cluster.endpoint,
        "certificateAuthority": cluster.ca_bundle,
        "cidr": cluster.service_cidr,
    }
    config = msgspec.to_builtins(bootstrap.kubelet) | {"registerWithTaints": msgspec.to_builtins(bootstrap.taints)}
    # An empty list or map would wipe out the image's own defaults.
    config = {name: value for name, value in config.items() if value not in ({}, ())}
    spec: Json = {"cluster": access, "kubelet": {"config": config, "flags": [label_flag(bootstrap)]}}
    if bootstrap.raid0:
        spec["instance"] = {"localStorage": {"strategy": ec2.RAID0}}
    ours = dump_documents([{"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": spec}])
    return _archive([*_own_parts(bootstrap.own_text), _part(NODE_CONFIG, ours)])


def al2(bootstrap: BootstrapConfig) -> bytes:
    cluster = bootstrap.cluster
    options = {
        "--apiserver-endpoint": cluster.endpoint,
        "--b64-cluster-ca": cluster.ca_bundle,
        "--ip-family": "ipv6" if ":" in bootstrap.dns_address else "",
        "--dns-cluster-ip": bootstrap.dns_address,
        "--use-max-pods": "false",
        "--kubelet-extra-args": kubelet_flags(bootstrap),
        "--local-disks": "raid0" if bootstrap.raid0 else "",
    }
    arguments = [word for option, value in options.items() if value for word in (option, value)]
    lines = [
        "#!/bin/bash -xe",
        "exec > >(tee /var/log/user-data.log /dev/console) 2>&1",
        shlex.join(["/etc/eks/bootstrap.sh", cluster.name, *arguments]),
    ]
    return _archive([*_own_parts(bootstrap.own_text), _part(SHELL_SCRIPT, "\n".join(lines) + "\n")])


def _own_parts(text: str) -> list[Message]:
    text = text.replace("\r\n", "\n")  # a shell would take the CR for part of each line's last word
    if not text.strip():
        return []
    if not _MIME_START.match(text):
        return [_part(_content_type(text), text)]
    message = email.message_from_bytes(text.lstrip().encode())
    if message.get_content_maintype() != "multipart":
        return [message]
    if not message.is_multipart():
        raise UserDataError("it is a MIME archive with no parts: no line has the boundary that its Content-Type names")
    return [part for part in message.get_payload() if isinstance(part, Message) and part.get_payload()]


@lru_cache(maxsize=64)
def _content_type(text: str) -> str:
    if text.lstrip().startswith("#cloud-config"):
        return "text/cloud-config"
    if text.lstrip().startswith("#!"):
        return SHELL_SCRIPT
    try:
        documents = list(yaml.compose_all(text, yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        if _NODE_CONFIG_KIND.search(text):
            raise UserDataError(f"its NodeConfig is not valid YAML: {error}") from error
        return SHELL_SCRIPT
    fields = [key.value for root in documents if isinstance(root, yaml.MappingNode) for key, _ in root.value]
    return NODE_CONFIG if "spec" in fields or "kind" in fields else SHELL_SCRIPT


def _part(content_type: str, text: str) -> Message:
    part = Message()
    part["Content-Type"] = content_type
    part.set_payload(text.encode())
    # cloud-init garbles what is not ASCII unless it is encoded, while nodeadm reads its parts as they are.
    if content_type != NODE_CONFIG and not text.isascii():
        part.set_param("charset", "utf-8")
        email.encoders.encode_base64(part)
    return part


def _archive(parts: Sequence[Message]) -> bytes:
    # A random boundary would make a new launch template for each launch.
    boundary, content = "//", b"".join(map(_flatten, parts))
    while f"--{boundary}".encode() in content:
        boundary += "/"
    archive = Message()
    archive["MIME-Version"] = "1.0"
    archive.add_header("Content-Type", "multipart/mixed", boundary=boundary)
    for part in parts:
        archive.attach(part)
    return _flatten(archive)


def _flatten(message: Message) -> bytes:
    written = BytesIO()
    BytesGenerator(written, mangle_from_=False, maxheaderlen=0).flatten(message)
    return written.getvalue()


def bottlerocket(bootstrap: BootstrapConfig) -> bytes:
    try:
        settings = _table(tomllib.loads(bootstrap.own_text), "settings")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserDataError(f"Bottlerocket needs TOML: {error}") from error
    own = {key: value for key, value in _table(settings, "kubernetes").items() if key in KUBERNETES_SETTINGS}
    labels = _table(own, "node-labels") | dict(bootstrap.labels)
    settings["kubernetes"] = own | _our_settings(bootstrap) | {"node-labels": labels}
    for name, value in settings["kubernetes"].items():
        try:
            msgspec.convert(value, KUBERNETES_SETTINGS[name])
        except msgspec.ValidationError as error:
            setting = f"settings.kubernetes.{name}, from it or from spec.kubelet"
            raise UserDataError(f"Bottlerocket would not boot with {setting}: {error}") from error
    if bootstrap.raid0:
        mount = {"000-mount-instance-storage": _mount_command(bootstrap.image_name)}
        settings["bootstrap-commands"] = _table(settings, "bootstrap-commands") | mount
    return tomli_w.dumps({"settings": settings}, indent=0).encode()


def _table(parent: Json, name: str) -> Json:
    if not isinstance(table := parent.get(name, {}), dict):
        raise UserDataError(f"its {name} must be a TOML table")
    return table


def _our_settings(bootstrap: BootstrapConfig) -> Json:
    cluster, kubelet = bootstrap.cluster, bootstrap.kubelet
    taints: dict[str, list[str]] = {}
    for taint in bootstrap.taints:
        taints.setdefault(taint.key, []).append(f"{taint.value}:{taint.effect}")
    high, low = kubelet.image_gc_high_threshold_percent, kubelet.image_gc_low_threshold_percent
    settings = {
        "cluster-name": cluster.name,
        "api-server": cluster.endpoint,
        "cluster-certificate": cluster.ca_bundle or None,
        "cluster-dns-ip": bootstrap.dns_address or None,
        "max-pods": kubelet.max_pods,
        "node-taints": taints,
        "system-reserved": _each(_amount, kubelet.system_reserved),
        "kube-reserved": _each(_amount, kubelet.kube_reserved),
        "eviction-hard": _each(_amount, kubelet.eviction_hard),
        "eviction-soft": _each(_amount, kubelet.eviction_soft),
        "eviction-soft-grace-period": _each(_duration, kubelet.eviction_soft_grace_period),
        "eviction-max-pod-grace-period": kubelet.eviction_max_pod_grace_period,
        # Older releases take these only as strings.
        "image-gc-high-threshold-percent": None if high is None else str(high),
        "image-gc-low-threshold-percent": None if low is None else str(low),
        "cpu-cfs-quota-enforced": kubelet.cpu_cfs_quota,
    }
    return {key: value for key, value in settings.items() if value not in (None, {})}


def _each(rewrite: Callable[[str], str], texts: Mapping[str, str] | None) -> dict[str, str]:
    return {key: rewrite(text) for key, text in (texts or {}).items()}


def _amount(text: str) -> str:
    """Rewrites an amount for Bottlerocket, which takes few exponents and no 100%. To the kubelet, 0% is the same."""
    if re.fullmatch(r"100(\.0*)?%", text):
        return "0%"
    return f"{Decimal(text):f}" if re.fullmatch(r"[0-9]*\.?[0-9]+[eE][+-]?[0-9]{1,2}", text) else text


def _duration(text: str) -> str:
    """Rewrites a duration in seconds. Bottlerocket takes no bare 0, and units only from the largest down."""
    return f"{parse_duration(text).total_seconds():f}".rstrip("0").removesuffix(".") + "s"


def _mount_command(image_name: str) -> Json:
    storage, release = ["apiclient", "ephemeral-storage"], _RELEASE.match(image_name)
    knows = release and (int(release[1]), int(release[2])) >= _KNOWS_WHAT_TO_BIND
    folders = [] if knows else ["--dirs", "/var/lib/containerd", "/var/lib/kubelet", "/var/log/pods"]
    return {"commands": [[*storage, "init"], [*storage, "bind", *folders]], "essential": True, "mode": "always"}


def windows(bootstrap: BootstrapConfig) -> bytes:
    cluster = bootstrap.cluster
    parameters = {
        "EKSClusterName": cluster.name,
        "APIServerEndpoint": cluster.endpoint,
        "Base64ClusterCA": cluster.ca_bundle,
        "KubeletExtraArgs": kubelet_flags(bootstrap),
        "DNSClusterIP": bootstrap.dns_address,
    }
    arguments = " ".join(f"-{name} {_quoted(value)}" for name, value in parameters.items() if value)
    own = wrapped[1] if (wrapped := _WRAPPED.fullmatch(bootstrap.own_text)) else bootstrap.own_text
    script = rf'& "$env:ProgramFiles\Amazon\EKS\Start-EKSBootstrap.ps1" {arguments}'
    if own:
        script = f"{own}\n{script}"
    if "</powershell>" in script.lower():
        raise UserDataError("it contains </powershell>, which would end the script before the node joins the cluster")
    return f"<powershell>\n{script}\n</powershell>".encode()


def _quoted(text: str) -> str:
    return "'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", text) + "'"


def for_family(family: str, bootstrap: BootstrapConfig) -> bytes:
    """The user data for an AMI family. Raises UserDataError."""
    writers = {ec2.AL2: al2, ec2.AL2023: al2023, ec2.BOTTLEROCKET: bottlerocket} | dict.fromkeys(ec2.WINDOWS, windows)
    return bootstrap.own_text.encode() if family == ec2.CUSTOM else writers[family](bootstrap)
