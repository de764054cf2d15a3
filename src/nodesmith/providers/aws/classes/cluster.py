"""What a new node must know of the cluster. EKS is asked only for what no flag gives, so other clusters work too."""

from http import HTTPStatus

from nodesmith.api.aws import ec2
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json, Object, Record
from nodesmith.kube.port import NotFound, Refused
from nodesmith.providers.aws.classes.discovered import UnusableClassError
from nodesmith.providers.aws.client.calls import AwsClient
from nodesmith.providers.aws.client.errors import AwsDenied, AwsNotFound
from nodesmith.providers.aws.userdata.bootstrap import ClusterDetails
from nodesmith.providers.host import Host


class _ServiceSpec(Record, frozen=True, rename={"cluster_ip": "clusterIP"}):
    cluster_ip: str = ""


class _Service(Object, frozen=True):
    spec: _ServiceSpec = _ServiceSpec()


SERVICE = Kind("v1", "Service", "services", _Service, namespaced=True)


async def kubernetes_version(host: Host, aws: AwsClient) -> str:
    if host.flags.eks_control_plane:
        return str((await _eks_cluster(host, aws, "KubernetesVersionUnknown"))["version"])
    return await host.kubernetes_version()


async def cluster_details(host: Host, aws: AwsClient, family: str) -> ClusterDetails:
    flags = host.flags
    endpoint, cidr = flags.cluster_endpoint, ""
    if family == ec2.AL2023:
        described = await _eks_cluster(host, aws, "ClusterCIDRResolutionFailed")
        network = described.get("kubernetesNetworkConfig", {})
        if not (cidr := network.get("serviceIpv4Cidr") or network.get("serviceIpv6Cidr")):
            raise UnusableClassError(
                "ClusterCIDRResolutionFailed", f"EKS gives no service CIDR for {flags.cluster_name}"
            )
        endpoint = endpoint or described["endpoint"]
    elif family != ec2.CUSTOM and not endpoint:
        endpoint = (await _eks_cluster(host, aws, "ClusterEndpointUnknown"))["endpoint"]
    return ClusterDetails(flags.cluster_name, endpoint, flags.cluster_ca_bundle, cidr, await _dns_address(host))


async def _eks_cluster(host: Host, aws: AwsClient, failure: str) -> Json:
    try:
        return dict((await aws.call("eks", "describe_cluster", name=host.flags.cluster_name))["cluster"])
    except (AwsDenied, AwsNotFound) as error:
        raise UnusableClassError(failure, f"cluster {host.flags.cluster_name}: {error}") from error


async def _dns_address(host: Host) -> str:
    """Without one, each image works it out from the service CIDR."""
    try:
        address = (await host.api.get(SERVICE, "kube-system/kube-dns")).spec.cluster_ip
    except NotFound:
        return ""
    except Refused as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise UnusableClassError("Unauthorized", str(error)) from error
    return "" if address == "None" else address
