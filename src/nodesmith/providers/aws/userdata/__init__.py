"""The user data by which an instance joins the cluster, in each AMI family's own form."""

from collections.abc import Callable

from nodesmith.api.aws import ec2
from nodesmith.providers.aws.userdata.bootstrap import BootstrapConfig
from nodesmith.providers.aws.userdata.bottlerocket import bottlerocket
from nodesmith.providers.aws.userdata.linux import al2, al2023
from nodesmith.providers.aws.userdata.windows import windows

_WRITERS: dict[str, Callable[[BootstrapConfig], bytes]] = {
    ec2.AL2: al2,
    ec2.AL2023: al2023,
    ec2.BOTTLEROCKET: bottlerocket,
    ec2.CUSTOM: lambda bootstrap: bootstrap.own_text.encode(),
    **dict.fromkeys(ec2.WINDOWS, windows),
}


def user_data(family: str, bootstrap: BootstrapConfig) -> bytes:
    """The user data for an AMI family. Raises UserDataError."""
    return _WRITERS[family](bootstrap)
