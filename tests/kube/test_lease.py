import asyncio

import pytest
import structlog
from structlog.testing import capture_logs

from nodesmith.kube.lease import LEASE, SIGNATURE, LeadershipLost
from nodesmith.kube.port import ApiError, Refused
from nodesmith.kube.rivals import being_renewed
from nodesmith.kube.wrappers import WriteGuard
from tests.kube.faults import client_of, new_server, virtual
from tests.support.kube.elections import ClientGo, election_of

KEY = "kube-system/leader"


class Candidate:
    def __init__(self, server, name, key=KEY, **options):
        api = client_of(server)
        self.network, self.began, self.ended = api.network, None, None
        self.election = election_of(api, server.clock, key, name, **options)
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
    assert (spec.holder_identity, spec.lease_transitions) == ("second" + SIGNATURE, 1)
    assert not second.election.standing_by


@pytest.mark.parametrize(
    "fault", [{"hanging": True}, {"errors": {"update": ApiError("no")}}, {"lost_replies": ("update",)}]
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
    assert 15 <= candidate.began < 15.5


def karpenter(server):
    """It renews its lease, and looks for no other."""
    return asyncio.create_task(ClientGo(client_of(server), server.clock, "default/leader").run())


@virtual
async def test_nothing_is_written_while_karpenter_is_live_in_another_namespace():
    server = new_server()
    other = karpenter(server)
    await asyncio.sleep(1)
    with structlog.testing.capture_logs() as lines:
        candidate = Candidate(server, "first")
        await asyncio.sleep(100)
    assert (candidate.began, candidate.election.standing_by, set(candidate.network.sent)) == (None, True, {"list"})
    assert [(line["otherLease"], line["holder"]) for line in lines] == [("default/leader", "karpenter_1")]
    other.cancel()
    await asyncio.sleep(18)
    assert candidate.began


@virtual
async def test_a_leader_gives_way_to_a_karpenter_that_starts_elsewhere():
    server, first, second = await leader_and_standby()
    karpenter(server)
    with pytest.raises(LeadershipLost, match="karpenter_1 is live too, under the lease default/leader"):
        await asyncio.wait_for(first.task, 10)
    await asyncio.sleep(60)
    assert (first.ended < 103.5, second.began) == (True, None)


@virtual
async def test_the_lease_of_a_dead_karpenter_elsewhere_is_waited_out_once():
    server = new_server()
    spec = {"holderIdentity": "karpenter_1", "leaseDurationSeconds": 15}
    server.create(LEASE, {"metadata": {"namespace": "default", "name": "leader"}, "spec": spec}, "test")
    first, second = Candidate(server, "first"), Candidate(server, "second")
    await asyncio.sleep(60)
    assert (15 <= first.began < 17.5, first.ended) == (True, None)
    first.task.cancel()
    await asyncio.sleep(3)
    assert second.began


@virtual
async def test_of_two_in_different_namespaces_that_start_at_once_no_more_than_one_goes_on():
    server = new_server()
    pair = Candidate(server, "first"), Candidate(server, "second", "default/leader")
    await asyncio.sleep(4)
    assert sum(candidate.began is not None and candidate.ended is None for candidate in pair) <= 1
    for candidate in pair:
        candidate.task.cancel()
    await asyncio.gather(*(candidate.task for candidate in pair), return_exceptions=True)


@pytest.mark.parametrize(("status", "leads"), [(403, True), (429, False)])
@virtual
async def test_without_the_right_to_look_elsewhere_it_leads_but_not_while_the_answer_is_only_late(status, leads):
    candidate = Candidate(new_server(), "first")
    candidate.network.errors["list"] = Refused("no", status)
    await asyncio.sleep(30)
    assert (candidate.began is not None, candidate.ended) == (leads, None)


@virtual
async def test_a_leader_that_wakes_from_a_freeze_cannot_write_before_its_timers_fire(monkeypatch):
    server, first, second = await leader_and_standby()
    leader, standby = (WriteGuard(client_of(server), one.election.write_blocker) for one in (first, second))
    await leader.patch(LEASE, KEY, {})
    with pytest.raises(Refused, match="is not ours"):
        await standby.patch(LEASE, KEY, {})
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "time", lambda: 111.0)
        with pytest.raises(Refused, match="is not ours"):
            await leader.delete(LEASE, KEY)


@pytest.mark.parametrize(("fate", "live"), [("runs", True), ("killed", False), ("stops", False)])
@virtual
async def test_an_onlooker_can_tell_a_live_holder_from_a_dead_one(fate, live):
    server = new_server()
    holder = Candidate(server, "first")
    await asyncio.sleep(5)
    seen = server.get(LEASE, KEY)
    holder.network.hanging = fate == "killed"
    if fate != "runs":
        holder.task.cancel()
    assert bool(await being_renewed(client_of(server), [seen])) == live


@pytest.mark.parametrize("fate", ["killed", "stops"])
@virtual
async def test_an_onlooker_waits_for_a_standby_to_show_itself(fate):
    server, first, _ = await leader_and_standby()
    await asyncio.sleep(1.1)
    seen = server.get(LEASE, KEY)
    first.network.hanging = fate == "killed"
    first.task.cancel()
    assert [lease.spec.holder for lease in await being_renewed(client_of(server), [seen])] == ["second" + SIGNATURE]


@virtual
async def test_a_renewal_is_an_update_that_keeps_the_rest_of_the_lease():
    server, first, _ = await leader_and_standby()
    server.patch(LEASE, KEY, {"metadata": {"labels": {"a": "b"}}, "spec": {"strategy": "Other"}}, "test")
    before = server.body(LEASE, KEY)
    await asyncio.sleep(10)
    after = server.body(LEASE, KEY)
    assert ("update" in first.network.sent, "patch" in first.network.sent) == (True, False)
    assert [name for name, value in before["spec"].items() if after["spec"].get(name, 0) != value] == ["renewTime"]
    assert after["metadata"]["labels"] == {"a": "b"}


@virtual
async def test_under_a_role_without_update_it_patches_and_says_so_once():
    with capture_logs() as logs:
        _, first, second = await leader_and_standby()
        first.network.errors = {"update": Refused("forbidden", 403)}
        await asyncio.sleep(100)
    assert (first.ended, second.began) == (None, None)
    assert sum("grant update" in log.get("fix", "") for log in logs) == 1
