"""What the IAM policy in Karpenter's getting-started template allows, as of 1.14. Resource ARNs are not checked."""

from tests.support.aws.filters import tags_of

_EC2_READS = (
    "CapacityReservations Images Instances InstanceStatus InstanceTypeOfferings InstanceTypes LaunchTemplates"
    " PlacementGroups SecurityGroups SpotPriceHistory Subnets"
)
_UNCONDITIONAL = {
    *(f"ec2:Describe{noun}" for noun in _EC2_READS.split()),
    *("iam:GetInstanceProfile", "iam:ListInstanceProfiles", "eks:DescribeCluster", "pricing:GetProducts"),
    *("sqs:GetQueueUrl", "sqs:ReceiveMessage", "sqs:DeleteMessage", "arc-zonal-shift:GetManagedResource"),
}
_CREATES = {
    "ec2:CreateLaunchTemplate": ("launch-template",),
    "ec2:CreateFleet": ("fleet", "instance", "volume"),
    "ec2:RunInstances": ("instance", "volume", "network-interface"),
}
_PROFILE_EDITS = ("AddRoleToInstanceProfile", "RemoveRoleFromInstanceProfile", "DeleteInstanceProfile")
_LATER_TAGS = {"Name", "karpenter.sh/nodeclaim", "eks:eks-cluster-name"}


def denial(call, cluster, region, stored_tags):
    """Why the policy refuses the call, or None. `stored_tags(call)` gives the tags of each thing that it acts on."""
    action, params = call.action, call.params
    owned, named = {f"kubernetes.io/cluster/{cluster}": "owned"}, {"eks:eks-cluster-name": cluster}
    of_pool = owned | {"karpenter.sh/nodepool": None}
    of_class = owned | {"topology.kubernetes.io/region": region, "karpenter.k8s.aws/ec2nodeclass": None}
    if action in _UNCONDITIONAL:
        return None
    if action == "ssm:GetParameter":
        return None if params["Name"].startswith("/aws/service/") else "only parameters under /aws/service may be read"
    if action in _CREATES:
        asked = {spec["ResourceType"]: tags_of(spec) for spec in params.get("TagSpecifications", ())}
        made = [asked.get(resource, {}) for resource in {*_CREATES[action], *asked}]
        return _lacking(of_pool | named, made) or _lacking(of_pool, stored_tags(call))
    if action == "ec2:CreateTags" and (others := tags_of(params).keys() - _LATER_TAGS):
        return f"these tags cannot be added later: {sorted(others)}"
    if action in ("ec2:CreateTags", "ec2:TerminateInstances", "ec2:DeleteLaunchTemplate"):
        return _lacking(of_pool, stored_tags(call))
    if action in ("iam:CreateInstanceProfile", "iam:TagInstanceProfile"):
        return _lacking(of_class | named, [tags_of(params)]) or _lacking(of_class, stored_tags(call))
    if call.service == "iam" and call.operation in _PROFILE_EDITS:
        return _lacking(of_class, stored_tags(call))
    return "the action is not in the policy"


def _lacking(needed, things):
    for tags in things:
        for key, value in needed.items():
            if key not in tags or value not in (None, tags[key]):
                return f"the tag {key} is missing or wrong"
    return None
