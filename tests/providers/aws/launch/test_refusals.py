"""Whom a refusal of EC2's holds back, and what a fleet asks for."""

import asyncio

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
from nodesmith.providers.aws import labels
from nodesmith.providers.port import InsufficientCapacity
from nodesmith.sim.observer import USER
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.rig import CLUSTER, ON_DEMAND, ONE_OFFERING, SPOT, ZONE_A, aws_rig, of_types
from tests.support.manifests import among, pool

GROUP = {"placementGroupSelector": {"name": "racks"}}


async def refused_for(rig, *wishes):
    with pytest.raises(InsufficientCapacity) as shortage:
        await rig.launch(rig.claim(*wishes))
    return set(shortage.value.refused)


async def plain_class_launches(rig, avoid):
    spec = ec2_class(role=f"KarpenterNodeRole-{CLUSTER}")["spec"]
    other = rig.server.create(rig.class_kind, {"metadata": {"name": "other"}, "spec": spec}, USER)
    await rig.until(lambda: rig.ctx.store.get(rig.class_kind, "other"))
    return await rig.provider.launch(rig.claim(*ONE_OFFERING), other, avoid)


def annotated(rig, claim, annotations):
    return rig.server.patch(NODE_CLAIM, claim.name, {"metadata": {"annotations": annotations}}, USER)


async def test_a_full_spread_group_rules_out_its_zone_for_that_group_alone(account):
    account.add_placement_group("racks", "spread", SpreadLevel="rack")
    async with aws_rig(account, GROUP) as rig:
        await asyncio.gather(*(rig.launch(rig.claim(*ONE_OFFERING)) for _ in range(7)))
        avoid = await refused_for(rig, *ONE_OFFERING)
        await rig.launch(rig.claim(of_types("c5.large", "r5.large")), avoid)
        asked = account.made("CreateFleet")[-1]["LaunchTemplateConfigs"]
        assert {o["AvailabilityZone"][-1] for config in asked for o in config["Overrides"]} == {"b", "c"}
        assert await plain_class_launches(rig, avoid)


@pytest.mark.parametrize("scope", ["cluster", "partition", "dedicated", "subnet", "quota"])
async def test_a_shortage_holds_back_only_the_launches_that_share_its_cause(account, scope):
    account.add_placement_group("racks", *(["partition"] if scope == "partition" else []), PartitionCount=2)
    narrowed = {"partition": [among(labels.PARTITION, "2")], "dedicated": [among(labels.TENANCY, "dedicated")]}
    wishes = *ONE_OFFERING, *narrowed.get(scope, ())
    codes = {"subnet": "InsufficientFreeAddressesInSubnet", "quota": "VcpuLimitExceeded"}
    async with aws_rig(account, None if scope in ("dedicated", "subnet") else GROUP) as rig:
        if scope == "dedicated":
            before, asking = rig.types, pool("default", among(labels.TENANCY, "default", "dedicated"))
            ref = {"group": rig.class_kind.group, "kind": "EC2NodeClass", "name": "default"}
            asking["spec"]["template"]["spec"]["nodeClassRef"] = ref
            rig.server.create(NODE_POOL, asking, USER)
            await rig.until(lambda: rig.types is not before)
        account.shortage = lambda *_: codes.get(scope, "InsufficientInstanceCapacity")
        avoid = await refused_for(rig, *wishes)
        account.shortage = lambda *_: None
        await rig.start()  # which forgets the full subnet, as if the other class had its own
        with pytest.raises(InsufficientCapacity):
            await rig.launch(rig.claim(*wishes), avoid)
        if scope in narrowed:  # in the other partition, or on shared hosts
            assert await rig.launch(rig.claim(*ONE_OFFERING), avoid)
        if scope == "quota":
            with pytest.raises(InsufficientCapacity):
                await plain_class_launches(rig, avoid)
        else:
            assert await plain_class_launches(rig, avoid)


async def test_an_on_demand_fleet_keeps_to_the_newer_type_and_the_plans_zone(account):
    account.types = ("m5.large", "m6i.large")
    account.prices = dict.fromkeys(account.types, 0.096)
    async with aws_rig(account) as rig:
        for first in "ab":
            claim = annotated(rig, rig.claim(ON_DEMAND), {keys.ZONE_ORDER: f"us-east-1{first},us-east-1c"})
            bought = (await rig.launch(claim)).labels
            assert (bought[keys.INSTANCE_TYPE], bought[keys.ZONE][-1]) == ("m6i.large", first)


async def test_the_context_is_left_out_where_min_values_were_relaxed(account):
    async with aws_rig(account, {"context": "ctx"}) as rig:
        for relaxed in ("false", "true"):
            await rig.launch(
                annotated(rig, rig.claim(of_types("m5.large"), ZONE_A, SPOT), {keys.MIN_VALUES_RELAXED: relaxed})
            )
        assert [request.get("Context") for request in account.made("CreateFleet")] == ["ctx", None]
