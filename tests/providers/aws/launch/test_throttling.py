"""The provider and the lifecycle controller against EC2's rate limits."""

import asyncio

import pytest

from nodesmith.api.karpenter import INITIALIZED
from nodesmith.providers.aws.instances import TAGGED
from nodesmith.sim.observer import USER
from tests.support.aws.burst import burst_rig
from tests.support.aws.limits import THROTTLED
from tests.support.aws.rig import aws_rig, karpenters_tags
from tests.support.controllers.world import virtual


@virtual
async def test_a_burst_in_a_busy_account_is_launched_and_terminated_with_no_failure():
    async with burst_rig(share=0.1) as rig:
        rig.account.limits.admit_instances("RunInstances", 55)
        rig.add_claims(50)
        await asyncio.sleep(60)
        reasons = {claim.status.condition("Launched").reason for claim in rig.claims}
        assert reasons == {"Launched", "Throttled"}
        assert any(claim.status.is_true(INITIALIZED) for claim in rig.claims)
        assert await rig.settle() < 75  # the allowance is 5 calls, and then one every 2 s
        assert (rig.deleted, rig.doubled, len(rig.account.ever)) == (0, 0, 50)
        assert len(rig.account.made("CreateFleet")) < 3 * 50
        rig.account.limits.admit_instances("TerminateInstances", 100)
        await rig.delete_all()
        assert rig.account.limits.refused["TerminateInstances"]
        assert (rig.errors, rig.account.instances()) == ({}, [])


@virtual
async def test_lost_replies_and_restarts_in_a_throttled_burst_double_nothing():
    async with burst_rig(share=0.1) as rig:
        rig.account.limits.admit_instances("RunInstances", 100)
        rig.add_claims(16)
        for seconds in (7, 31):
            rig.account.lose_reply("CreateFleet", times=2)
            await asyncio.sleep(seconds)
            await rig.start()
        await rig.settle()
        assert rig.account.limits.refused["RunInstances"]
        assert (rig.deleted, rig.doubled, len(rig.account.ever)) == (0, 0, 16)


@virtual
async def test_tokens_that_a_throttled_launch_used_before_a_restart_cost_one_wait_in_all():
    async with burst_rig() as rig:
        rig.account.shortage = lambda *_: THROTTLED
        rig.add_claims(1)
        await rig.seconds_until(lambda: len(rig.account.made("CreateFleet")) == 6)
        await rig.stop()
        rig.account.shortage = lambda *_: None
        del rig.account.spot_prices["c5.large", "us-east-1a"]  # so the request is another
        await rig.start()
        assert 120 < await rig.settle() < 240
        assert (rig.deleted, len(rig.account.ever)) == (0, 1)


@pytest.mark.parametrize("operation", ["DescribeInstances", "CreateLaunchTemplate"])
@virtual
async def test_a_launch_waits_for_its_other_calls_too(operation):
    async with burst_rig() as rig:
        await asyncio.sleep(5)  # past the first garbage collection
        rig.account.fail(operation, THROTTLED)
        rig.add_claims(10)
        await asyncio.sleep(70)
        assert {claim.status.condition("Launched").reason for claim in rig.claims} == {"Throttled"}
        rig.account.heal()
        await rig.settle()
        assert (rig.errors, rig.deleted, len(rig.account.ever)) == ({}, 0, 10)


@virtual
async def test_throttled_tags_hold_up_no_node_and_come_later():
    async with burst_rig() as rig:
        rig.account.fail("CreateTags", THROTTLED)
        rig.add_claims(2)
        assert await rig.settle() < 40
        await asyncio.sleep(60)
        rig.account.heal()
        assert await rig.seconds_until(lambda: all(TAGGED in claim.metadata.annotations for claim in rig.claims)) < 70


@virtual
async def test_instances_are_listed_in_small_pages_and_a_throttled_page_is_asked_for_again():
    async with burst_rig() as rig:
        await asyncio.sleep(5)
        for _ in range(250):
            rig.account.add_instance(karpenters_tags(), Placement={"AvailabilityZone": "us-east-1a"})
        await asyncio.sleep(15)
        rig.account.calls.clear()
        rig.account.fail("DescribeInstances", THROTTLED, skip=2, times=5)
        assert len(await rig.listed()) == 250
        starts = [call.get("NextToken") for call in rig.account.made("DescribeInstances")]
        assert starts == [None, "100", *["200"] * 6]


async def test_a_throttled_call_slows_no_later_one(account, monkeypatch):
    slowed = []
    monkeypatch.setattr("botocore.retries.bucket.TokenBucket.acquire", lambda *_: slowed.append(True))
    account.fail("DescribeSubnets", THROTTLED, times=1)
    async with aws_rig(account) as rig:
        await rig.running()
    assert (len(account.made("DescribeSubnets")) > 1, slowed) == (True, [])


@pytest.mark.parametrize("denials", [0, 1])
@virtual
async def test_claims_that_wait_for_their_turn_launch_from_the_class_as_it_is_by_then(denials):
    async with burst_rig(share=0.1) as rig:
        await asyncio.sleep(5)
        rig.add_claims(20)
        await asyncio.sleep(6)
        before = len(rig.account.ever)
        if denials:
            rig.account.fail("DescribeSubnets", "AuthFailure", times=denials)
        rig.server.patch(rig.class_kind, "default", {"spec": {"tags": {"new": "1"}}}, USER)
        await rig.settle()
        edited = rig.server.get(rig.class_kind, "default")
        drifted = sum(bool(rig.ctx.provider.drift(claim, edited)) for claim in rig.claims)
        assert (before < 10, drifted <= before + 1, rig.deleted, rig.doubled) == (True, True, 0, 0)
