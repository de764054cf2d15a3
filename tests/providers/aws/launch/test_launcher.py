import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.kinds import NODE, NODE_POOL
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.providers.aws import labels
from nodesmith.providers.port import InsufficientCapacity, ProviderError
from nodesmith.sim.observer import USER
from tests.support.aws.filters import tag_list
from tests.support.aws.rig import (
    CLUSTER,
    ON_DEMAND,
    ONE_OFFERING,
    SPOT,
    ZONE_A,
    aws_rig,
    id_of,
    karpenters_tags,
    of_types,
    tags_by_id,
)
from tests.support.manifests import among, pool


def overrides(account):
    """Of the last fleet."""
    return [o for config in account.made("CreateFleet")[-1]["LaunchTemplateConfigs"] for o in config["Overrides"]]


async def test_an_instance_has_karpenters_tags_and_the_template_for_its_type(account):
    async with aws_rig(account, {"tags": {"team": "shop"}}) as rig:
        claim = await rig.running(of_types("c6g.large", "m5.large", "m5.xlarge", "m5.2xlarge"), ON_DEMAND)
        images = {image["ImageId"]: image["Architecture"] for image in account.images}
        assert {(o["InstanceType"][:2], images[o["ImageId"]]) for o in overrides(account)} == {
            ("c6", "arm64"),
            ("m5", "x86_64"),
        }
        assert (len(overrides(account)), len(account.templates())) == (12, 3)
        assert (claim.metadata.labels[keys.INSTANCE_TYPE], images[claim.status.image_id]) == ("c6g.large", "arm64")
        assert claim.metadata.annotations[ec2.CLASS_HASH] == rig.node_class.metadata.annotations[ec2.CLASS_HASH]
        await rig.join(claim)
        await rig.until(lambda: "karpenter.k8s.aws/tagged" in rig.latest(claim).metadata.annotations)
        named = {"team": "shop", "Name": claim.name, "karpenter.sh/nodeclaim": claim.name}
        assert (karpenters_tags() | named).items() <= tags_by_id(account)[id_of(claim)].items()
        await rig.running(of_types("m5.large"), ON_DEMAND)
        assert len(account.made("CreateLaunchTemplate")) == 3


async def test_capacity_errors_inside_a_reply(account):
    async with aws_rig(account) as rig:
        wishes = of_types("c5.large", "m5.large"), ZONE_A
        account.shortage = lambda name, zone, capacity_type: name == "c5.large" and "InsufficientInstanceCapacity"
        instance = await rig.launch(rig.claim(*wishes))
        assert (instance.labels[keys.INSTANCE_TYPE], instance.labels[keys.CAPACITY_TYPE]) == ("m5.large", "spot")
        assert instance.refused == [OfferingKey("c5.large", "us-east-1a", "spot")]
        where = {"zone": "us-east-1a", "zone_id": "use1-az6", "capacity_type": "spot"}
        failures = "karpenter_cloudprovider_instance_launch_failures_total"
        assert rig.metric(failures, **where, reason="InsufficientInstanceCapacity") == 1

        account.shortage = lambda name, *_: "VcpuLimitExceeded" if name == "c5.large" else "SpotMaxPriceTooLow"
        with pytest.raises(InsufficientCapacity, match="VcpuLimitExceeded") as shortage:
            await rig.launch(rig.claim(*wishes))
        assert {key.instance_type for key in shortage.value.refused} == {"c5.large", "m5.large"}

        account.shortage = lambda *_: "AuthFailure.ServiceLinkedRoleCreationNotPermitted"
        with pytest.raises(InsufficientCapacity) as shortage:
            await rig.launch(rig.claim(*wishes))
        assert Counter(key.capacity_type for key in shortage.value.refused) == {"spot": 3 * len(account.types)}

        # Any other error keeps the claim, blames no offering, and is not replayed for ever by its token.
        # EC2 gives this one, for the whole call or inside a reply, while it has not heard of a new profile.
        claim, account.shortage = rig.claim(*wishes), lambda *_: "InvalidParameterValue"
        account.fail("CreateFleet", "InvalidParameterValue", times=1, message="Invalid IAM Instance Profile name")
        for _ in range(2):
            with pytest.raises(ProviderError, match="InvalidParameterValue") as failure:
                await rig.launch(claim)
            assert not isinstance(failure.value, InsufficientCapacity)
        assert not rig.ctx.launch_failures.unavailable()
        account.shortage = lambda *_: None
        await rig.launch(claim)
        assert len(account.instances()) == 2


async def test_a_lost_reply_or_a_kill_never_gives_a_second_instance_while_ec2_lags(account):
    async def lost_launch():
        claim = rig.claim(of_types("c5.large", "m5.large"), ZONE_A, ON_DEMAND)
        account.lose_reply("CreateFleet")
        with pytest.raises(ProviderError):
            await rig.launch(claim)
        return claim

    cheapest = [OfferingKey("c5.large", "us-east-1a", "on-demand")]
    async with aws_rig(account) as rig:
        account.lagging = True
        lost, killed, changed = [await lost_launch() for _ in range(3)]
        assert (await rig.launch(lost, avoid=cheapest)).labels[keys.INSTANCE_TYPE] == "c5.large"
        await rig.start()
        await rig.launch(killed)
        old_hash = rig.node_class.metadata.annotations[ec2.CLASS_HASH]
        await rig.edit_class(detailedMonitoring=True)
        for expected in ("IdempotentParameterMismatch", "does not show yet"):
            with pytest.raises(ProviderError, match=expected):
                await rig.launch(changed, avoid=cheapest)
        account.catch_up()
        found = await rig.launch(changed, avoid=cheapest)
        assert (found.labels[keys.INSTANCE_TYPE], found.annotations[ec2.CLASS_HASH]) == ("c5.large", old_hash)
        owners = [tags["karpenter.sh/nodeclaim"] for tags in tags_by_id(account).values()]
        assert sorted(owners) == sorted(claim.name for claim in (lost, killed, changed))


async def test_a_reply_with_no_instance_and_no_error_proves_nothing(account):
    async with aws_rig(account) as rig:
        claim, account.lagging, launch = rig.claim(*ONE_OFFERING), True, account.create_fleet
        account.create_fleet = lambda params: {"FleetId": launch(params)["FleetId"]}
        for expected in ("no instance and no error", "does not show yet"):
            with pytest.raises(ProviderError, match=expected):
                await rig.launch(claim)
        account.catch_up()
        assert [(await rig.launch(claim)).provider_id] == await rig.listed()
        assert len(account.instances()) == 1


async def test_a_token_that_launched_nothing_is_given_up_after_the_lag(account):
    async with aws_rig(account) as rig:
        claim, account.shortage = rig.claim(of_types("m5.large"), ON_DEMAND), lambda *_: "InternalError"
        with pytest.raises(ProviderError):
            await rig.launch(claim)
        account.shortage, avoid = lambda *_: None, [OfferingKey("m5.large", "us-east-1a", "on-demand")]
        await rig.start()
        with pytest.raises(ProviderError, match="IdempotentParameterMismatch"):
            await rig.launch(claim, avoid)
        rig.skip(minutes=2)
        await rig.launch(claim, avoid)
        assert len(account.instances()) == 1


async def test_launches_spread_over_a_zones_subnets_and_leave_a_full_one(account):
    eks = account.eks_cluster(CLUSTER)
    tagging = [{"ResourceType": "subnet", "Tags": tag_list({"karpenter.sh/discovery": CLUSTER})}]
    place = {"VpcId": eks.vpc, "CidrBlock": "10.0.64.0/22", "AvailabilityZone": "us-east-1a"}
    first, second = eks.subnets["us-east-1a"], account.client("ec2").create_subnet(**place, TagSpecifications=tagging)
    second = second["Subnet"]["SubnetId"]
    async with aws_rig(account) as rig:
        await asyncio.gather(*(rig.launch(rig.claim(*ONE_OFFERING)) for _ in range(4)))
        assert Counter(instance["SubnetId"] for instance in account.instances()) == {first: 2, second: 2}
        assert rig.metric("karpenter_cloudprovider_batcher_batch_size_count", batcher="find_instances") == 1
        account.full_subnets = {min(first, second)}
        assert not (await rig.launch(rig.claim(*ONE_OFFERING))).refused
        assert [request["ClientToken"][-1] for request in account.made("CreateFleet")[4:]] == ["0", "1"]
        account.full_subnets = {first, second}
        with pytest.raises(InsufficientCapacity) as shortage:
            await rig.launch(rig.claim(*ONE_OFFERING))
        (refused,) = shortage.value.refused
        assert (refused.instance_type, refused.zone[:10], refused.capacity_type) == (
            "m5.large",
            "us-east-1a",
            "on-demand",
        )


async def test_a_reservation_is_filled_and_no_more_and_its_nodes_outlive_it(account):
    def reserved_is_available():
        return [o.available for type_ in rig.types for o in type_.offerings if o.capacity_type == "reserved"]

    reservation = account.add_reservation("m5.large", "us-east-1b", 2)
    async with aws_rig(account, {"capacityReservationSelectorTerms": [{"id": reservation}]}) as rig:
        assert reserved_is_available() == [True]
        claims = await asyncio.gather(*(rig.running(of_types("m5.large")) for _ in range(3)))
        assert Counter(claim.metadata.labels[keys.CAPACITY_TYPE] for claim in claims) == {"reserved": 2, "spot": 1}
        assert (reserved_is_available(), len(account.made("CreateFleet"))) == ([False], 3)
        lapsed, kept = [claim for claim in claims if claim.metadata.labels.get(ec2.RESERVATION_ID) == reservation]
        await rig.join(lapsed)
        account.edit_instance(id_of(lapsed), CapacityReservationId=None)
        await rig.provider.periodic_tasks["capacityreservation"]()
        for holder in (rig.latest(lapsed), rig.server.get(NODE, lapsed.name)):
            assert holder.metadata.labels[keys.CAPACITY_TYPE] == "on-demand"
            assert not any("reservation" in key for key in holder.metadata.labels)
        assert rig.latest(kept) == kept


async def test_a_capacity_block_that_others_filled_and_that_ends(account):
    end = datetime.now(UTC) + timedelta(hours=1)
    block = account.add_reservation("m5.large", "us-east-1a", 2, ReservationType="capacity-block", EndDate=end)
    async with aws_rig(account, {"capacityReservationSelectorTerms": [{"id": block}]}) as rig:
        claim = await rig.running(of_types("m5.large"))
        assert account.instances()[0]["InstanceLifecycle"] == "capacity-block"
        account.reservations[0]["AvailableInstanceCount"] = 0
        with pytest.raises(InsufficientCapacity, match="ReservationCapacityExceeded"):
            await rig.launch(rig.claim(of_types("m5.large")))
        assert (await rig.launch(rig.claim(of_types("m5.large")))).labels[keys.CAPACITY_TYPE] == "spot"
        rig.skip(minutes=21)
        await rig.start()
        await rig.until(lambda: rig.node_class.status.capacity_reservations[0].state == "expiring")
        await rig.provider.periodic_tasks["capacityreservation"]()
        assert rig.latest(claim).deleting


async def test_partitions_tenancy_and_efa(account):
    group = account.add_placement_group("racks", "partition", PartitionCount=3)
    async with aws_rig(account, {"placementGroupSelector": {"name": "racks"}}) as rig:
        before, asking = rig.types, pool("default", among(labels.TENANCY, "default", "dedicated"))
        asking["spec"]["template"]["spec"]["nodeClassRef"] = {
            "group": rig.class_kind.group,
            "kind": "EC2NodeClass",
            "name": "default",
        }
        rig.server.create(NODE_POOL, asking, USER)
        await rig.until(lambda: rig.types is not before)
        wishes = of_types("c5n.9xlarge"), SPOT, ZONE_A
        special = await rig.running(
            *wishes, among(labels.PARTITION, "2"), among(labels.TENANCY, "dedicated"), requests={labels.EFA: "1"}
        )
        data = account.launched_with[id_of(special)]
        assert data["Placement"] == {"Tenancy": "dedicated", "GroupId": group, "PartitionNumber": 2}
        assert (data["NetworkInterfaces"][0]["InterfaceType"], special.status.capacity[labels.EFA]) == ("efa", "1")
        plain = await rig.running(*wishes)
        assert (plain.metadata.labels[labels.TENANCY], labels.EFA in plain.status.capacity) == ("default", False)
        assert plain.metadata.labels[ec2.PLACEMENT_GROUP_ID] == group


async def test_templates_are_made_again_if_missing_and_deleted_when_idle(account):
    def names():
        return {template["LaunchTemplateName"] for template in account.templates()}

    admin, others = (
        account.client("ec2"),
        {
            "by-hand": karpenters_tags(),
            "karpenter.k8s.aws/other-cluster": karpenters_tags("other"),
        },
    )
    for name, tags in (others | {"karpenter.k8s.aws/left": karpenters_tags()}).items():
        tagging = [{"ResourceType": "launch-template", "Tags": tag_list(tags)}]
        admin.create_launch_template(
            LaunchTemplateName=name, LaunchTemplateData={"ImageId": "ami-0"}, TagSpecifications=tagging
        )
    async with aws_rig(account) as rig:
        sweep, before = rig.provider.periodic_tasks["launchtemplate"], names()
        await sweep()
        await rig.running(*ONE_OFFERING)
        (ours,) = names() - before
        admin.delete_launch_template(LaunchTemplateName=ours)
        rig.skip(minutes=2)
        await rig.running(*ONE_OFFERING)
        rig.skip(minutes=2)
        await sweep()
        assert names() == {*others, ours}
        for _ in range(2):
            admin.delete_launch_template(
                LaunchTemplateName=await rig.provider.ensure_template({"ImageId": "ami-1"}, karpenters_tags())
            )
        await rig.provider.delete_templates("another-class")
        assert ours in names()
        await rig.provider.delete_templates("default")
        assert names() == set(others)
