"""User data for Amazon Linux: a MIME archive of the user's parts and then ours, so that ours takes precedence."""

import email
import email.encoders
import re
import shlex
from collections.abc import Sequence
from email.generator import BytesGenerator
from email.message import Message
from functools import lru_cache
from io import BytesIO

import msgspec
import yaml

from nodesmith.api.aws.ec2 import RAID0
from nodesmith.api.meta import Json
from nodesmith.files.yaml_writer import dump_documents
from nodesmith.providers.aws.userdata.bootstrap import BootstrapConfig, UserDataError, kubelet_flags, label_flag

NODE_CONFIG = "application/node.eks.aws"
SHELL_SCRIPT = "text/x-shellscript"
_MIME_START = re.compile(r"\s*(mime-version|content-type):", re.IGNORECASE)
_NODE_CONFIG_KIND = re.compile(r"^kind: *.?NodeConfig", re.MULTILINE)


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
        spec["instance"] = {"localStorage": {"strategy": RAID0}}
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
