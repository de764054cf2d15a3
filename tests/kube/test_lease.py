import asyncio

import pytest
import structlog

from nodesmith.kube.lease import LEASE, Election, LeadershipLost
from nodesmith.kube.port import ApiError
from tests.kube.faults import client_of, new_server, virtual

KEY = "kube-system/leader"


class Candidate:
    def __init__(self, server, name):
        api = client_of(server)
        self.network, self.began, self.ended = api.network, None, None
        self.election = Election(api, server.clock, structlog.get_logger(), KEY, name)
        self.task = asyncio.create_task(self.election.lead(self.work))

    async def work(self):
        self.began = asyncio.get_running_loop().time()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.5)  # a write that is slow to stop
            self.ended = asyncio.get_running_loop().time()


async def leader_and_standby():
    server = new_server()
    first, second = Candidate(server, "first"), Candidate(server, "second")
    await asyncio.sleep(100)
    assert (first.began is not None, second.began, second.election.standing_by) == (True, None, True)
    return server, first, second


@virtual
async def test_a_leader_that_stops_hands_over_at_once():
    server, first, second = await leader_and_standby()
    first.task.cancel()
    await asyncio.sleep(3)
    assert first.ended < second.began
    spec = server.get(LEASE, KEY).spec
    assert (spec.holder_identity, spec.lease_transitions, second.election.standing_by) == ("second", 1, False)


@pytest.mark.parametrize(
    "fault", [{"hanging": True}, {"errors": {"patch": ApiError("no")}}, {"lost_replies": ("patch",)}]
)
@virtual
async def test_a_leader_that_is_cut_off_stops_before_another_starts(fault):
    _, first, second = await leader_and_standby()
    vars(first.network).update(fault)
    with pytest.raises(LeadershipLost, match="could not renew"):
        await first.task
    await asyncio.sleep(10)
    assert 108 <= first.ended <= 110.5
    assert first.ended < second.began


@virtual
async def test_a_short_outage_costs_nothing():
    _, first, second = await leader_and_standby()
    first.network.hanging = True
    await asyncio.sleep(3)
    first.network.hanging = False
    await asyncio.sleep(60)
    assert (first.ended, second.began) == (None, None)


@virtual
async def test_a_leader_whose_lease_is_taken_stops_and_leaves_it_alone():
    server, first, _ = await leader_and_standby()
    server.patch(LEASE, KEY, {"spec": {"holderIdentity": "third"}}, "test")
    with pytest.raises(LeadershipLost, match="has taken"):
        await first.task
    assert (first.ended < 103, server.get(LEASE, KEY).spec.holder_identity) == (True, "third")


@pytest.mark.parametrize("head_start", [0.3, 1.7])
@virtual
async def test_deleting_the_lease_makes_no_second_leader(head_start):
    server = new_server()
    first = Candidate(server, "first")
    await asyncio.sleep(head_start)
    second = Candidate(server, "second")
    await asyncio.sleep(20.1 - head_start)
    server.delete(LEASE, KEY, "test")
    await asyncio.sleep(60)
    assert (first.ended, second.began) == (None, None)


@pytest.mark.parametrize("renewed", ["1999-01-01T00:00:00.000000Z", "2999-01-01T00:00:00.000000Z"])
@virtual
async def test_a_dead_holder_is_waited_out_whatever_its_clock_said(renewed):
    server = new_server()
    spec = {"holderIdentity": "karpenter_1", "leaseDurationSeconds": 15, "renewTime": renewed}
    server.create(LEASE, {"metadata": {"namespace": "kube-system", "name": "leader"}, "spec": spec}, "test")
    candidate = Candidate(server, "first")
    await asyncio.sleep(30)
    assert 15 <= candidate.began < 17.5
