"""The AWS provider on a rig, with a cluster in the mock account."""

from contextlib import asynccontextmanager

from nodesmith.api import keys
from nodesmith.providers.aws.factory import FACTORY
from nodesmith.providers.aws.instances import instance_id
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.filters import tags_of
from tests.support.manifests import among
from tests.support.providers.provider_rig import rig_for

CLUSTER = "shop"
USUAL_FLAGS = {"cluster_name": CLUSTER, "cluster_ca_bundle": "Y2E=", "eks_control_plane": True, "disable_dry_run": True}
ON_DEMAND, SPOT = among(keys.CAPACITY_TYPE, keys.ON_DEMAND), among(keys.CAPACITY_TYPE, keys.SPOT)
ZONE_A = among(keys.ZONE, "us-east-1a")


def of_types(*names):
    return among(keys.INSTANCE_TYPE, *names)


ONE_OFFERING = (of_types("m5.large"), ZONE_A, ON_DEMAND)


def id_of(claim):
    return instance_id(claim.status.provider_id)


def tags_by_id(account):
    return {instance["InstanceId"]: tags_of(instance) for instance in account.instances()}


def karpenters_tags(cluster=CLUSTER):
    return {
        f"kubernetes.io/cluster/{cluster}": "owned",
        "eks:eks-cluster-name": cluster,
        "karpenter.sh/nodepool": "default",
        "karpenter.k8s.aws/ec2nodeclass": "default",
    }


def ec2_event(detail_type, instance, **detail):
    envelope = {"version": "0", "source": "aws.ec2", "detail-type": detail_type, "time": "2026-01-01T00:00:00Z"}
    return envelope | {"detail": {"instance-id": instance, **detail}}


@asynccontextmanager
async def aws_rig(account, spec=None, **flags):
    """The class is ready when the test begins, except in a dry run."""
    if CLUSTER not in account.clusters:
        account.eks_cluster(CLUSTER)
    node_class = ec2_class(**{"role": f"KarpenterNodeRole-{CLUSTER}"} | (spec or {}))
    async with rig_for(FACTORY, node_class, **USUAL_FLAGS | flags) as rig:
        if not flags.get("dry_run"):
            await rig.ready()
        yield rig
