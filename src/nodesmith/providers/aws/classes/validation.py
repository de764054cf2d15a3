"""A dry run of a launch, so that a missing permission shows on the class before any pod waits for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.core.quantity import PODS
from nodesmith.api.core.selectors import satisfied
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.meta import Json
from nodesmith.cluster.catalogue import InstanceType, canonical
from nodesmith.providers.aws.classes.discovered import UnusableClass
from nodesmith.providers.aws.classes.images import STANDARD, image_for
from nodesmith.providers.aws.classes.template import TemplateEnvironment, TemplateVariant, template_data
from nodesmith.providers.aws.client import AwsClient, AwsDenied, AwsError, tag_specifications
from nodesmith.providers.aws.labels import DEDICATED, SHARED, TENANCY


class NodeClassDependencies(Protocol):
    """What validating and deleting a class need of the provider: its types, tags and launch templates."""

    def instance_types(self, node_class: ec2.Ec2NodeClass) -> Sequence[InstanceType]:
        """The class's catalogue, which is empty until the region has been read."""

    def tags(self, node_class: ec2.Ec2NodeClass, pool_name: str) -> dict[str, str]: ...

    async def ensure_template(self, data: Json, tags: dict[str, str]) -> str:
        """The name of a launch template with this data."""

    async def delete_templates(self, class_name: str) -> None: ...


class CheckPending(Exception):
    """An error that says that something which a check needs is still on its way."""


async def dry_run_launch(
    aws: AwsClient,
    launcher: NodeClassDependencies,
    node_class: ec2.Ec2NodeClass,
    pools: Sequence[NodePool],
    environment: TemplateEnvironment,
) -> None:
    """Asks EC2 whether a launch would be allowed. It imitates one of the class's pools, as a policy may demand."""
    pool = min(pools, key=lambda pool: pool.name, default=NodePool())
    type_, image = _likely_type(node_class, pool, launcher.instance_types(node_class))
    tags = launcher.tags(node_class, pool.name or node_class.name)
    tenancy = SHARED if _allows(pool, {TENANCY: SHARED}) else DEDICATED
    variant = TemplateVariant(image.id, type_.capacity[PODS], keys.ON_DEMAND, tags, tenancy=tenancy)
    data = template_data(node_class, NodeClaim(), variant, environment)
    with _checking_permission("CreateLaunchTemplate", node_class):
        template = {"LaunchTemplateName": await launcher.ensure_template(data, tags), "Version": "$Latest"}
    subnets = _subnets_for(type_, node_class)
    with _checking_permission("CreateFleet", node_class):
        overrides = [{"InstanceType": type_.name, "SubnetId": subnet} for subnet in subnets]
        await aws.dry_run(
            "ec2",
            "create_fleet",
            Type="instant",
            LaunchTemplateConfigs=[{"LaunchTemplateSpecification": template, "Overrides": overrides}],
            TargetCapacitySpecification={"TotalTargetCapacity": 1, "DefaultTargetCapacityType": keys.ON_DEMAND},
            TagSpecifications=tag_specifications(tags, "instance", "volume", "fleet"),
        )
    run = {
        "LaunchTemplate": template,
        "InstanceType": type_.name,
        "TagSpecifications": tag_specifications(tags, "instance", "volume", "network-interface"),
    }
    with _checking_permission("RunInstances", node_class):
        await _run_in_any(aws, subnets, run, data["NetworkInterfaces"])


def _likely_type(
    node_class: ec2.Ec2NodeClass, pool: NodePool, types: Sequence[InstanceType]
) -> tuple[InstanceType, ec2.Ami]:
    if not types:
        raise CheckPending("no instance type is known for the class so far")
    sold = (type_ for type_ in types if _subnets_for(type_, node_class))
    suited = [(type_, image) for type_ in sold if (image := image_for(node_class, type_.labels))]
    if not suited and any(offering.shifted for type_ in types for offering in type_.offerings):
        raise CheckPending("the cluster is shifted away from the zone of the class's subnets")
    if not suited:
        message = "no instance type in the subnets' zones suits the class and its images"
        raise UnusableClass("NoInstanceTypeSuits", message)

    def unlikeliness(type_: InstanceType) -> tuple[bool, bool, float]:
        # An image for accelerators may need a larger disk than the class has.
        allowed = _allows(pool, {**type_.labels, keys.INSTANCE_TYPE: type_.name})
        return not allowed, not satisfied(STANDARD, type_.labels), max(offering.price for offering in type_.offerings)

    return min(suited, key=lambda pair: unlikeliness(pair[0]))


def _subnets_for(type_: InstanceType, node_class: ec2.Ec2NodeClass) -> list[str]:
    zones = {offering.zone for offering in type_.offerings if offering.available}
    return [subnet.id for subnet in node_class.status.subnets if subnet.zone in zones]


def _allows(pool: NodePool, labels: dict[str, str]) -> bool:
    """Whether the pool's requirements on these keys allow these labels."""
    return satisfied((r for r in canonical(pool.spec.template.spec.requirements) if r.key in labels), labels)


async def _run_in_any(aws: AwsClient, subnets: Sequence[str], run: Json, interfaces: Sequence[Json]) -> None:
    """Dry-runs RunInstances in each subnet until one works, which is enough for a fleet too."""
    for subnet in subnets:
        placed = [interface | {"SubnetId": subnet} for interface in interfaces]
        try:
            await aws.dry_run("ec2", "run_instances", MinCount=1, MaxCount=1, NetworkInterfaces=placed, **run)
            return
        except AwsError:
            if subnet == subnets[-1]:
                raise


@contextmanager
def _checking_permission(action: str, node_class: ec2.Ec2NodeClass) -> Iterator[None]:
    try:
        yield
    except AwsDenied as error:
        raise UnusableClass(f"{action}AuthCheckFailed", str(error)) from error
    except AwsError as error:
        # EC2 learns of a new profile some seconds after IAM has made it, and has no code of its own for that.
        if node_class.spec.role and "invalid iam instance profile" in str(error).lower():
            raise CheckPending(str(error)) from error
        raise
