"""Which instances count as ours, and what is believed of them."""

import asyncio

import pytest

from nodesmith.api import keys
from nodesmith.api.reasons import Reason
from nodesmith.planning.nodes.drift import offered, with_drift
from nodesmith.providers.port import ProviderError
from tests.support.aws.region import ZONES
from tests.support.aws.rig import CLUSTER, ONE_OFFERING, aws_rig, id_of, karpenters_tags, tags_by_id


def provider_id(instance):
    return f"aws:///us-east-1a/{instance}"


def ids(provider_ids):
    return {one.rpartition("/")[2] for one in provider_ids}


async def test_only_provably_our_instances_are_listed_or_terminated_and_a_canary_keeps_apart(account):
    account.page_size, whole = 20, karpenters_tags()
    karpenters = account.add_instance(whole)
    partial = [account.add_instance({k: v for k, v in whole.items() if k != left_out}) for left_out in whole]
    foreign = [account.add_instance(karpenters_tags("other")), account.add_instance({})]
    async with aws_rig(account) as main, aws_rig(account, canary=True) as canary:
        mains, canarys = id_of(await main.running(*ONE_OFFERING)), id_of(await canary.running(*ONE_OFFERING))
        account.page_size = 1
        assert ids(await main.listed()) == {karpenters, mains}
        assert ids(await canary.listed()) == {canarys}
        assert "karpenter.k8s.aws/ec2nodeclass" not in tags_by_id(account)[canarys]
        for rig, spared in [(main, [canarys, *foreign, partial[0]]), (canary, [mains, karpenters])]:
            assert all(await asyncio.gather(*(rig.provider.terminate(provider_id(one)) for one in spared)))
        await canary.provider.delete_templates("default")
        assert [template["LaunchTemplateName"].split("/")[0] for template in account.templates()] == [
            "karpenter.k8s.aws"
        ]
        for elsewhere in (f"aws:///us-east-12a/{mains}", "kwok://node"):
            with pytest.raises(ProviderError, match="not an EC2 instance in us-east-1"):
                await main.provider.terminate(elsewhere)
        assert not account.made("TerminateInstances")


async def test_an_absence_is_believed_only_with_care(account):
    async with aws_rig(account) as rig:
        account.lagging = True
        claim = await rig.running(*ONE_OFFERING)
        assert await rig.listed() == [claim.status.provider_id]
        await rig.start()
        assert not await rig.provider.terminate(claim.status.provider_id)
        rig.skip(minutes=3)
        with pytest.raises(ProviderError, match="in doubt"):
            await rig.listed()

        account.catch_up()
        account.add_instance(karpenters_tags())
        account.page_size = 1
        account.fail("DescribeInstances", "InternalError", times=1, skip=1)
        with pytest.raises(ProviderError, match="InternalError"):
            await rig.listed()
        account.client("ec2").delete_tags(Resources=[id_of(claim)], Tags=[{"Key": "eks:eks-cluster-name"}])
        assert claim.status.provider_id in await rig.listed()
        account.client("ec2").terminate_instances(InstanceIds=list(tags_by_id(account)))
        assert await rig.listed() == []


async def test_terminations_share_a_call_and_one_failure_spoils_no_other(account):
    async with aws_rig(account) as rig:
        instances = [account.add_instance(karpenters_tags()) for _ in range(3)]
        account.edit_instance(instances[2], State={"Name": "shutting-down"})
        account.fail("TerminateInstances", "OperationNotPermitted", times=2)
        asked = (rig.provider.terminate(provider_id(one)) for one in instances)
        outcomes = await asyncio.gather(*asked, return_exceptions=True)
        assert sorted(type(outcome).__name__ for outcome in outcomes) == ["AwsError", "bool", "bool"]
        assert not any(outcome is True for outcome in outcomes)
        assert [len(call["InstanceIds"]) for call in account.made("TerminateInstances")] == [2, 1, 1]


async def test_every_reason_for_drift(account):
    async def code_after(**edit):
        await rig.edit_class(**edit)
        await rig.listed()
        return (reason := rig.provider.drift(claim, rig.node_class)) and reason.code

    eks, admin = account.eks_cluster(CLUSTER), account.client("ec2")
    reservation, other = (account.add_reservation("m5.large", zone) for zone in ("us-east-1a", "us-east-1b"))
    group = admin.create_security_group(GroupName="other", Description="other", VpcId=eks.vpc)["GroupId"]
    account.add_placement_group("racks")
    spec = {"capacityReservationSelectorTerms": [{"id": reservation}], "placementGroupSelector": {"name": "racks"}}
    async with aws_rig(account, spec) as rig:
        claim = await rig.running(*ONE_OFFERING[:2])
        assert claim.metadata.labels[keys.CAPACITY_TYPE] == "reserved"
        await rig.start()
        assert await code_after() is None
        account.placement_groups[0]["GroupId"] = "pg-made-again"
        assert await code_after(ipPrefixCount=0) == "PlacementGroupDrift"
        assert await code_after(capacityReservationSelectorTerms=[{"id": other}]) == "CapacityReservationDrift"
        assert await code_after(subnetSelectorTerms=[{"id": eks.subnets["us-east-1b"]}]) == "SubnetDrift"
        assert await code_after(securityGroupSelectorTerms=[{"id": group}]) == "SecurityGroupDrift"
        image = account.add_image("own")
        assert await code_after(amiFamily="AL2023", amiSelectorTerms=[{"id": image}]) == "AMIDrift"
        assert await code_after(userData="echo") == "NodeClassDrift"


async def test_a_new_leader_neither_ends_a_drift_nor_finds_one_in_a_type_that_a_zone_no_longer_sells(account):
    async with aws_rig(account) as rig:
        claim, before = await rig.running(*ONE_OFFERING), offered(rig.types)
        account.unsold = {("m5.large", "us-east-1a"), *(("c5.large", zone) for zone in ZONES)}
        account.fail("DescribeInstanceTypes", "InternalError")
        await rig.start()
        codes = ["InstanceTypeNotFound", "AMIDrift", "SubnetDrift"]
        claims = [with_drift(claim, Reason(code, ""), rig.now()) for code in codes]
        assert [rig.provider.drift(one, rig.node_class).code for one in claims] == codes
        account.heal()
        await rig.ready()
        await rig.listed()
        assert not any(rig.provider.drift(one, rig.node_class) for one in claims)
        assert offered(rig.types) == before
        assert {(t.name, o.zone) for t in rig.types for o in t.offerings if not o.available} == account.unsold


async def test_a_dry_run_has_a_catalogue_and_writes_nothing(account):
    account.add_queue("q")("unread")
    async with aws_rig(account) as rig:
        claim = await rig.running(*ONE_OFFERING)
        await rig.stop()
        account.calls.clear()
        before = rig.node_class
        await rig.start(dry_run=True, interruption_queue="q", disable_dry_run=False)
        await rig.join(claim)
        await rig.until(lambda: rig.types)
        rig.skip(minutes=10)
        for task in rig.provider.periodic_tasks.values():
            await task()
        with pytest.raises(ProviderError, match="ReadOnly"):
            await rig.provider.terminate(claim.status.provider_id)
        assert any(offering.available for type_ in rig.types for offering in type_.offerings)
        assert (account.writes(), rig.node_class, rig.latest(claim).metadata.annotations) == (
            [],
            before,
            claim.metadata.annotations,
        )
