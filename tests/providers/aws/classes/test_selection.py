"""What selectors and aliases match in an account."""

from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import AmiTerm, ReservationTerm, SecurityGroupTerm, SubnetTerm
from nodesmith.providers.aws.classes import selection
from nodesmith.providers.aws.classes.discovered import UnusableClass
from nodesmith.providers.aws.classes.images import alias_parameters, image_for
from nodesmith.providers.aws.client import AwsThrottled

NOW = datetime(2026, 6, 1, tzinfo=UTC)
DISCOVERY = "karpenter.sh/discovery"
EKS = "/aws/service/eks/optimized-ami/1.32"


async def test_terms_are_alternatives_and_a_terms_tags_must_all_match(account):
    eks, aws, admin = account.eks_cluster(), account.aws(), account.client("ec2")
    a, b, c = eks.subnets.values()
    admin.create_tags(Resources=[a], Tags=[{"Key": "tier", "Value": "private"}])
    admin.create_network_interface(SubnetId=a)
    admin.modify_subnet_attribute(SubnetId=b, MapPublicIpOnLaunch={"Value": True})
    terms = [SubnetTerm(tags={DISCOVERY: "demo", "tier": "*"}), SubnetTerm(b), SubnetTerm(b), SubnetTerm("subnet-0")]
    found, public = await selection.subnets(aws, terms)
    assert [(subnet.id, subnet.zone) for subnet in found] == [(b, "us-east-1b"), (a, "us-east-1a")]
    assert public == {b}

    other = admin.create_security_group(GroupName="other", Description="other", VpcId=eks.vpc)["GroupId"]
    terms = [SecurityGroupTerm(name="oth*"), SecurityGroupTerm(tags={DISCOVERY: "demo"}), SecurityGroupTerm(other)]
    assert [group.id for group in await selection.security_groups(aws, terms)] == sorted([other, eks.security_group])
    with pytest.raises(UnusableClass, match=f"securityGroupSelectorTerms matches no group.*{c}"):
        await selection.security_groups(aws, [SecurityGroupTerm(name=c)])


async def test_an_alias_gives_each_sort_of_machine_its_image(account):
    account.publish_images("1.32")
    aws, x86, arm = account.aws(), {keys.ARCH: "amd64"}, {keys.ARCH: "arm64"}
    gpu, neuron = {ec2.GPU_COUNT: "1"}, {ec2.ACCELERATOR_COUNT: "1"}
    windows = {keys.OS: "windows", keys.WINDOWS_BUILD: "10.0.20348"}
    expected = {
        "al2023": [(x86, "x86_64/standard"), (x86 | neuron, "x86_64/neuron"), (arm | gpu, "arm64/nvidia")],
        "al2": [(arm, "linux-2-arm64/"), (x86 | gpu, "linux-2-gpu/"), (x86 | neuron, "linux-2-gpu/")],
        "bottlerocket": [(x86 | neuron, "1.32/x86_64"), (x86 | gpu, "nvidia/x86_64"), (arm, "1.32/arm64")],
        "windows2022": [(x86 | windows, "Server-2022")],
    }
    for family, machines in expected.items():
        amis = await selection.aliased_images(aws, f"{family}@latest", "1.32", NOW)
        node_class = ec2.Ec2NodeClass(status=ec2.Ec2NodeClassStatus(amis=amis))
        assert all(name in image_for(node_class, labels).name for labels, name in machines)
        assert image_for(node_class, arm | neuron) is None

    account.fail("GetParameter", "ThrottlingException", times=1)
    with pytest.raises(AwsThrottled):  # rather than lose one variant, and drift its nodes
        await selection.aliased_images(aws, "windows2022@latest", "1.32", NOW)
    del account.parameters[f"{EKS}/amazon-linux-2-gpu/recommended/image_id"]
    assert len(await selection.aliased_images(aws, "al2@latest", "1.32", NOW)) == 2
    with pytest.raises(UnusableClass, match="al2@v1 has no image"):
        await selection.aliased_images(aws, "al2@v1", "1.32", NOW)


@pytest.mark.parametrize(
    ("alias", "parameter"),
    [
        ("al2023@v9", f"{EKS}/amazon-linux-2023/arm64/nvidia/amazon-eks-node-al2023-arm64-nvidia-1.32-v9/image_id"),
        ("al2@v9", f"{EKS}/amazon-linux-2-gpu/amazon-eks-gpu-node-1.32-v9/image_id"),
        ("bottlerocket@v1.40.0", "/aws/service/bottlerocket/aws-k8s-1.32-nvidia/x86_64/1.40.0/image_id"),
    ],
)
def test_a_pinned_alias_names_its_release(alias, parameter):
    assert parameter in alias_parameters(alias, "1.32")


@pytest.mark.parametrize(("alias", "kubernetes"), [("al2@latest", "1.33"), ("windows2025@latest", "1.34")])
def test_an_alias_needs_a_kubernetes_that_it_is_built_for(alias, kubernetes):
    with pytest.raises(UnusableClass, match=kubernetes) as raised:
        alias_parameters(alias, kubernetes)
    assert raised.value.reason == "UnsupportedAlias"


async def test_the_newest_image_of_each_architecture_wins_unless_it_is_deprecated(account):
    aws, past = account.aws(), {"DeprecationTime": "2026-05-01T00:00:00.000Z"}
    account.add_image("node-1", created="2026-01-01")
    newer = account.add_image("node-2", created="2026-02-01")
    account.add_image("node-3", created="2026-03-01", **past)
    account.add_image("node-4", created="2026-04-01", State="pending")
    account.add_image("node-mac", "x86_64_mac", created="2026-04-01")
    strangers = account.add_image("node-5", created="2026-05-01", owner="9" * 12, tags={"ok": "yes"})
    arm = account.add_image("node-arm", "arm64", created="2026-03-01", **past)

    async def chosen(*terms):
        return [(ami.id, ami.deprecated) for ami in await selection.selected_images(aws, terms, NOW)]

    assert await chosen(AmiTerm(name="node-*")) == [(arm, True), (newer, False)]
    assert await chosen(AmiTerm(name="node-*", owner="9" * 12)) == [(strangers, False)]
    assert await chosen(AmiTerm(tags={"ok": "yes"}), AmiTerm(newer)) == [(strangers, False)]
    account.parameters |= {"/aws/service/mine": newer, "/aws/service/junk": "*"}
    assert await chosen(AmiTerm(ssm_parameter="/aws/service/mine")) == [(newer, False)]
    for vague in (AmiTerm(), AmiTerm(ssm_parameter="/aws/service/junk"), AmiTerm(ssm_parameter="/aws/service/none")):
        with pytest.raises(UnusableClass, match="amiSelectorTerms matches no"):
            await chosen(vague)


async def test_only_active_reservations_count_and_a_block_expires_early(account):
    add, tags, block = account.add_reservation, {"team": "shop"}, {"ReservationType": "capacity-block"}
    plain = add("m5.large", "us-east-1a", 3, tags=tags, EndDate=NOW + timedelta(minutes=1))
    ending = add("m5.large", "us-east-1a", EndDate=NOW + timedelta(minutes=40), **block)
    lasting = add("m5.large", "us-east-1a", tags=tags, EndDate=NOW + timedelta(minutes=41), **block)
    add("m5.large", "us-east-1a", tags=tags, State="expired")
    add("m5.large", "us-east-1a", tags=tags, InstanceMatchCriteria="open")
    terms = [ReservationTerm(tags=tags, instance_match_criteria="targeted"), *map(ReservationTerm, (ending, "cr-0"))]
    found = await selection.reservations(account.aws(), terms, NOW)
    assert [(r.id, r.state, free) for r, free in found.items()] == [
        (plain, "active", 3),
        (ending, "expiring", 1),
        (lasting, "active", 1),
    ]
