import json
from datetime import UTC, datetime, timedelta

import pytest
from structlog.testing import capture_logs

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.providers.aws.interruptions import read_message
from nodesmith.providers.port import ProviderError
from nodesmith.sim.observer import USER
from tests.support.aws.rig import ONE_OFFERING, SPOT, ZONE_A, aws_rig, ec2_event, id_of, of_types
from tests.support.manifests import pool

STATE, WARNING = "EC2 Instance State-change Notification", "EC2 Spot Instance Interruption Warning"
HEALTH = {"version": "0", "source": "aws.health", "detail-type": "AWS Health Event"}
MAINTENANCE = {"service": "EC2", "eventTypeCategory": "scheduledChange", "affectedEntities": [{"entityValue": "i-1"}]}


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (ec2_event(WARNING, "i-1"), "spot_interrupted"),
        (ec2_event("EC2 Instance Rebalance Recommendation", "i-1"), "rebalance_recommendation"),
        (
            ec2_event("EC2 Capacity Reservation Instance Interruption Warning", "i-1"),
            "capacity_reservation_interrupted",
        ),
        (ec2_event(STATE, "i-1", state="stopping"), "instance_stopped"),
        (ec2_event(STATE, "i-1", state="shutting-down"), "instance_terminated"),
        (HEALTH | {"detail": MAINTENANCE}, "scheduled_change"),
        (ec2_event(STATE, "i-1", state="running"), "no_op"),
        (HEALTH | {"detail": MAINTENANCE | {"service": "RDS"}}, "no_op"),
        (ec2_event(WARNING, "i-1") | {"source": "my.app"}, "no_op"),
        (ec2_event(WARNING, "i-1") | {"version": "1"}, "no_op"),
        (ec2_event(WARNING, 7), "malformed"),
        (ec2_event(WARNING, "i-1") | {"detail": None}, "malformed"),
        ([], "malformed"),
        ("", "malformed"),
        pytest.param('{"detail": ' + "[" * 100_000, "malformed", id="deep"),
    ],
)
def test_messages(body, kind):
    message = read_message(body if isinstance(body, str) else json.dumps(body))
    assert (message.interruption.kind, message.instance_ids) == (
        kind,
        () if kind in ("no_op", "malformed") else ("i-1",),
    )


async def test_the_queue(account):
    send = account.add_queue("q")
    async with aws_rig(account, interruption_queue="q") as rig:
        warned, at_risk = [await rig.running(of_types("m5.large"), ZONE_A, SPOT) for _ in range(2)]
        send("{not json")
        send(ec2_event(WARNING, "i-0123"))
        send(ec2_event("EC2 Instance Rebalance Recommendation", id_of(at_risk)))
        send(ec2_event(WARNING, id_of(warned)))
        await rig.until(lambda: rig.metric("karpenter_interruption_deleted_messages_total") == 4)
        assert (rig.latest(warned).deleting, rig.latest(at_risk).deleting) == (True, False)
        assert rig.ctx.launch_failures.unavailable() == {OfferingKey("m5.large", "us-east-1a", "spot")}
        assert rig.metric("karpenter_interruption_received_messages_total", message_type="malformed") == 1
        await rig.until(lambda: {"SpotInterrupted", "SpotRebalanceRecommendation"} <= rig.event_reasons())


async def test_status_checks_work_though_the_queue_is_missing(account):
    def failing(minutes):
        since = rig.now() - timedelta(minutes=minutes)
        return {"Status": "impaired", "Details": [{"Name": "reachability", "Status": "failed", "ImpairedSince": since}]}

    async with aws_rig(account, interruption_queue="typo") as rig:
        with pytest.raises(ProviderError, match="--interruption-queue typo in us-east-1"):
            await rig.provider.periodic_tasks["interruption"]()
        cases = [
            ({"SystemStatus": failing(3)}, (True, True)),
            ({"InstanceStatus": failing(3)}, (True, True)),
            ({"InstanceStatus": failing(0)}, (False, False)),
            ({"Events": [{"Code": "instance-stop", "Description": "Degraded hardware"}]}, (True, False)),
            ({"Events": [{"Code": "system-reboot", "Description": "[Completed] Reboot"}]}, (False, False)),
        ]
        claims = [await rig.running(*ONE_OFFERING) for _ in cases]
        account.statuses = {id_of(claim): status for claim, (status, _) in zip(claims, cases, strict=True)}
        for _ in range(2):
            await rig.provider.periodic_tasks["instancestatus"]()
        after = [(c.deleting, keys.TERMINATION_TIMESTAMP in c.metadata.annotations) for c in map(rig.latest, claims)]
        assert after == [deleted_and_forced for _, deleted_and_forced in cases]
        assert rig.metric("karpenter_interruption_instance_status_unhealthy_total", category="SystemStatus") == 1


async def test_a_zonal_shift_stops_launches_and_terminations_there_until_it_ends(account):
    def open_zones():
        return {offering.zone[-1] for type_ in rig.types for offering in type_.offerings if offering.available}

    async with aws_rig(account, enable_zonal_shift=True) as rig:
        ref = {"group": rig.class_kind.group, "kind": "EC2NodeClass", "name": "default"}
        rig.server.create(NODE_POOL, pool(template={"nodeClassRef": ref}), USER)
        claim, check = await rig.running(*ONE_OFFERING), rig.provider.periodic_tasks["zonalshift"]
        shift = {"awayFrom": "use1-az6", "appliedStatus": "APPLIED", "expiryTime": rig.now() + timedelta(hours=1)}
        account.shifts["zonalShifts"] = [shift, shift | {"awayFrom": "use1-az1", "appliedStatus": "NOT_APPLIED"}]
        await check()
        assert open_zones() == {"b", "c"}
        assert {(o.zone[-1], o.shifted) for o in rig.types[0].offerings} == {("a", True), ("b", False), ("c", False)}
        gauge = "karpenter_cloudprovider_instance_type_offering_available"
        assert rig.metric(gauge, instance_type="m5.large", zone="us-east-1a", capacity_type="spot") == 0
        with pytest.raises(ProviderError, match="zonal shift"):
            await rig.provider.terminate(claim.status.provider_id)
        account.client("ec2").terminate_instances(InstanceIds=[id_of(claim)])
        assert await rig.provider.terminate(claim.status.provider_id)
        await rig.until(lambda: "ZonalShiftActive" in rig.event_reasons())
        account.deny("arc-zonal-shift:GetManagedResource")
        rig.skip(minutes=61)
        with pytest.raises(ProviderError):
            await check()
        assert open_zones() == {"a", "b", "c"}


async def test_a_role_that_may_not_read_status_checks_is_told_once_and_needs_no_restart(account):
    account.deny("ec2:DescribeInstanceStatus")
    with capture_logs() as logs:
        async with aws_rig(account) as rig:
            check = rig.provider.periodic_tasks["instancestatus"]
            assert [await check() for _ in range(2)] == [timedelta(minutes=15)] * 2
            assert [line["log_level"] for line in logs if "DescribeInstanceStatus" in str(line)] == ["warning"]
            account.heal()
            assert await check() == timedelta(minutes=1)
            account.fail("DescribeInstanceStatus", "AuthFailure")
            with pytest.raises(ProviderError, match="AuthFailure"):
                await check()


async def test_a_capacity_block_ends_its_claims_though_their_class_no_longer_selects_it(account):
    end = datetime.now(UTC) + timedelta(hours=1)
    block = account.add_reservation("m5.large", "us-east-1a", ReservationType="capacity-block", EndDate=end)
    async with aws_rig(account, {"capacityReservationSelectorTerms": [{"id": block}]}) as rig:
        claim, follow = await rig.running(*ONE_OFFERING[:2]), rig.provider.periodic_tasks["capacityreservation"]
        await rig.edit_class(capacityReservationSelectorTerms=None)
        await follow()
        assert (rig.latest(claim).deleting, rig.node_class.status.capacity_reservations) == (False, ())
        rig.skip(minutes=21)
        await follow()
        assert rig.latest(claim).deleting
