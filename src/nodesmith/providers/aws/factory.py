"""The entry point of `--provider aws`."""

from nodesmith.api.aws.ec2 import CANARY_EC2_NODE_CLASS, EC2_NODE_CLASS
from nodesmith.files.errors import InputError
from nodesmith.providers.aws.offline import AwsOffline
from nodesmith.providers.host import Host, ProviderFactory
from nodesmith.providers.port import Provider


def _build(host: Host) -> Provider:
    from nodesmith.providers.aws.client.calls import connect
    from nodesmith.providers.aws.provider import AwsProvider

    flags = host.flags
    if not flags.cluster_name:
        raise InputError("--provider aws needs the cluster's name: set --cluster-name or CLUSTER_NAME")
    if flags.instance_types is not None:
        raise InputError("--instance-types-file-path: --provider aws reads its instance types from EC2")
    return AwsProvider(host, connect(read_only=flags.dry_run, metrics=host.metrics))


OFFLINE = AwsOffline()
FACTORY = ProviderFactory(
    _build, EC2_NODE_CLASS, CANARY_EC2_NODE_CLASS, OFFLINE, ("boto3", "nodesmith.providers.aws.provider")
)
