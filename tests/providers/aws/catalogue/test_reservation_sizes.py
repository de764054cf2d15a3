"""A plan buys as many reserved nodes as there are free places."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL, POD
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from nodesmith.sim.observer import USER
from tests.support import manifests as m
from tests.support.aws.rig import aws_rig, of_types

UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


def sizes(rig):
    return {o.reservation_size for type_ in rig.types for o in type_.offerings if o.capacity_type == keys.RESERVED}


async def reserved_launches(rig):
    async def inline(planner):
        return planner()

    plan = await SharedModel(replace(rig.ctx, offload=inline)).plan(plan_provisioning)
    assert not plan.unschedulable
    return sum(launch.offering.capacity_type == keys.RESERVED for launch in plan.launches)


async def test_the_size_is_the_free_places_and_our_own_instances(account):
    reservation = account.add_reservation("m5.large", "us-east-1b", 5)
    account.reservations[0]["AvailableInstanceCount"] = 3  # others have two
    end = datetime.now(UTC) + timedelta(minutes=20)
    ending = account.add_reservation("m5.large", "us-east-1b", 4, ReservationType="capacity-block", EndDate=end)
    async with aws_rig(account, {"capacityReservationSelectorTerms": [{"id": reservation}, {"id": ending}]}) as rig:
        ref = {"group": rig.class_kind.group, "kind": rig.class_kind.name, "name": "default"}
        rig.server.create(NODE_POOL, m.pool("default", of_types("m5.large"), template={"nodeClassRef": ref}), USER)
        for number in range(8):
            rig.server.create(POD, m.pod(f"web-{number}", "1500m"), USER)
            rig.server.set_conditions(POD, f"default/web-{number}", [UNSCHEDULABLE], USER)
        await rig.until(lambda: sum(pod.unschedulable for pod in rig.ctx.store.all(POD)) == 8)
        assert (sizes(rig), await reserved_launches(rig)) == ({3}, 3)

        await rig.running(of_types("m5.large"))
        assert (sizes(rig), await reserved_launches(rig)) == ({3}, 2)

        await rig.start()  # EC2's own count now has that launch in it
        await rig.ready()
        assert account.reservations[0]["AvailableInstanceCount"] == 2
        assert (sizes(rig), await reserved_launches(rig)) == ({3}, 2)
