"""A Karpenter that is scaled up again after the takeover, in each order of events."""

import asyncio
from datetime import timedelta

import pytest
import structlog
from structlog.testing import capture_logs

from nodesmith.admin.handback import release_lease
from nodesmith.inputs.objects import DEFAULT_START as NOW
from nodesmith.kube.lease import ATTEMPT_SECONDS, LEASE, RESERVED_SECONDS, LeadershipLost, RivalController
from nodesmith.kube.port import ApiError, Conflict, Refused
from nodesmith.kube.rivals import RivalDetector, karpenters_in
from tests.kube.faults import client_of, new_server, virtual
from tests.kube.test_lease import KEY, Candidate
from tests.support.kube.elections import ClientGo

ELSEWHERE = "default/leader"
either_namespace = pytest.mark.parametrize("key", [KEY, ELSEWHERE])


def karpenter(server, key, seed=0):
    candidate = ClientGo(client_of(server), server.clock, key, seed)
    candidate.task = asyncio.create_task(candidate.run())
    return candidate


async def taken_over(key, **options):
    server = new_server()
    before = karpenter(server, key)
    await asyncio.sleep(1)
    leader = Candidate(server, "first", **options)
    await asyncio.sleep(5)
    before.task.cancel()
    await asyncio.sleep(20)
    assert before.began < leader.began
    return server, leader


def end(leader, fate):
    leader.network.hanging = fate == "killed"
    leader.task.cancel()


def recorder(failures=0):
    calls = []

    async def make_way():
        calls.append(asyncio.get_running_loop().time())
        if len(calls) <= failures:
            raise ApiError("no")

    return calls, make_way


@either_namespace
@pytest.mark.parametrize("fate", ["stops", "killed"])
@pytest.mark.parametrize("gap", [-5, 1, 300], ids=["failover", "upgrade", "crash loop"])
@virtual
async def test_it_wins_no_change_of_leader(key, fate, gap):
    server, leader = await taken_over(key)
    back = karpenter(server, key)
    await asyncio.sleep(2 * RESERVED_SECONDS)
    for turn in range(5):
        asyncio.get_running_loop().call_later(5, end, leader, fate)
        await asyncio.sleep(5 + gap)
        last, leader = leader, Candidate(server, f"next-{turn}")
        await asyncio.sleep(25)
        assert (back.began, last.ended < leader.began, leader.ended) == (None, True, None)


@either_namespace
@pytest.mark.parametrize("fate", ["stops", "killed"])
@virtual
async def test_it_takes_over_from_a_nodesmith_that_stays_away_and_then_keeps_control(key, fate):
    server, leader = await taken_over(key)
    back = karpenter(server, key)
    await asyncio.sleep(100)
    end(leader, fate)
    await asyncio.sleep(RESERVED_SECONDS + 10)
    assert back.began - leader.ended > RESERVED_SECONDS - 35
    calls, make_way = recorder(failures=1)
    with capture_logs() as lines:
        late = Candidate(server, "late", make_way=make_way)
        await asyncio.sleep(1000)
    assert (late.began, late.election.karpenter_leads, back.task.done(), len(calls)) == (None, True, False, 2)
    assert [line["log_level"] for line in lines] == ["warning", "warning"]


@either_namespace
@pytest.mark.parametrize("fate", ["stops", "killed"])
@virtual
async def test_a_hand_back_lets_it_in_at_once(key, fate):
    server, leader = await taken_over(key)
    back, api = karpenter(server, key), client_of(server)
    end(leader, fate)
    await asyncio.sleep(30)
    assert back.began is None
    for lease in (await api.list(LEASE)).items:
        await release_lease(api, lease)
    await asyncio.sleep(5)
    assert back.began


@virtual
async def test_a_hand_back_releases_no_lease_that_a_nodesmith_has_taken_meanwhile():
    server, leader = await taken_over(KEY)
    end(leader, "stops")
    await asyncio.sleep(5)
    stale, successor = server.get(LEASE, KEY), Candidate(server, "second")
    await asyncio.sleep(1)
    with pytest.raises(Conflict, match="meanwhile"):
        await release_lease(client_of(server), stale)
    assert successor.began


@either_namespace
@virtual
async def test_no_mark_is_removed_for_a_karpenter_that_is_dead(key):
    calls, make_way = recorder()
    await taken_over(key, make_way=make_way)
    assert calls == []


@pytest.mark.parametrize("seed", range(20))
@virtual
async def test_of_two_that_find_its_lease_free_in_another_namespace_only_one_ever_starts(seed):
    server = new_server()
    spec = {"holderIdentity": "karpenter_0", "leaseDurationSeconds": 15}
    server.create(LEASE, {"metadata": {"namespace": "default", "name": "leader"}, "spec": spec}, "test")
    theirs = karpenter(server, ELSEWHERE, seed)
    await asyncio.sleep(seed / 10)
    ours = Candidate(server, "first")
    await asyncio.sleep(60)
    assert (theirs.began is None) != (ours.began is None)


@virtual
async def test_without_the_right_to_reserve_its_lease_the_leader_says_so_and_gives_way():
    server, (calls, make_way) = new_server(), recorder()
    server.create(LEASE, {"metadata": {"namespace": "default", "name": "leader"}}, "test")
    with capture_logs() as lines:
        leader = Candidate(server, "first", make_way=make_way)
        leader.network.errors["patch"] = Refused("forbidden", 403)
        await asyncio.sleep(60)
    assert [line["fix"] for line in lines if "fix" in line] == [f"grant patch on the lease {ELSEWHERE}"]
    karpenter(server, ELSEWHERE)
    with pytest.raises(LeadershipLost, match="is live too"):
        await asyncio.wait_for(leader.task, 3)
    assert [leader.ended <= moment for moment in calls] == [True]


@pytest.mark.parametrize(
    ("lease", "gives_way"), [(KEY, False), (ELSEWHERE, False), ("", True), ("kube-system/third", True)]
)
@virtual
async def test_its_pod_is_reported_and_given_way_to_only_if_no_lease_holds_it_back(lease, gives_way):
    pods, (calls, make_way) = [], recorder()
    server, leader = await taken_over(ELSEWHERE, pods=pods, make_way=make_way)
    with capture_logs() as lines:
        pods.append(RivalController("pod karpenter/a", lease))
        await asyncio.sleep(3)
    assert [line["pods"] for line in lines if "pods" in line] == [["pod karpenter/a"]]
    assert (leader.task.done(), len(calls)) == (gives_way, int(gives_way))
    if gives_way:
        assert isinstance(leader.task.exception(), LeadershipLost)
        restarted = Candidate(server, "second", pods=pods)
        await asyncio.sleep(1000)
        assert restarted.began is None
        pods.clear()
        await asyncio.sleep(3)
        assert restarted.began


def pod(env=None, args=(), status=None, **metadata):
    variables = [{"name": "MEMORY_LIMIT", "valueFrom": {}}]
    variables += [{"name": k, "value": v} for k, v in ({"KARPENTER_SERVICE": "k"} | (env or {})).items() if v]
    return {
        "metadata": {"namespace": "k", "name": "a", **metadata},
        "spec": {"containers": [{"name": "sidecar"}, {"name": "controller", "args": list(args), "env": variables}]},
        "status": {"containerStatuses": [{"name": "controller", "state": {"running": {}}} | (status or {})]},
    }


@pytest.mark.parametrize(
    ("body", "leases"),
    [
        (pod(), ["k/karpenter-leader-election"]),
        (pod({"DISABLE_LEADER_ELECTION": "True"}), [""]),
        (pod(args=["-disable-leader-election", "--log-level", "debug"]), [""]),
        (pod({"DISABLE_LEADER_ELECTION": "1"}, ["--disable-leader-election=false"]), ["k/karpenter-leader-election"]),
        (pod({"LEADER_ELECTION_NAMESPACE": "n"}, ["--leader-election-name", "my-lease"]), ["n/my-lease"]),
        (pod({"KARPENTER_SERVICE": None}), []),
        (pod(status={"state": {"waiting": {}}}), []),
        (pod(status={"restartCount": 3}), []),
        (pod(status={"restartCount": 3, "ready": True}), ["k/karpenter-leader-election"]),
        (pod(deletionTimestamp=(NOW + timedelta(seconds=9)).isoformat()), ["k/karpenter-leader-election"]),
        (pod(deletionTimestamp=(NOW - timedelta(seconds=9)).isoformat()), []),
    ],
)
def test_which_lease_a_pod_acts_under(body, leases):
    assert [found.lease for found in karpenters_in(body, NOW)] == leases


@pytest.mark.parametrize("fails", [False, True])
@virtual
async def test_a_list_of_pods_that_hangs_or_fails_holds_up_no_look_at_the_leases(fails):
    async def no_leases(name):
        return []

    async def pods():
        if fails:
            raise ApiError("too many requests")
        await asyncio.sleep(60)

    server = new_server()
    rivals = RivalDetector(client_of(server), server.clock, structlog.get_logger(), KEY, ["leader"], no_leases, pods)
    async with asyncio.timeout(ATTEMPT_SECONDS):
        assert await rivals.live() is None
