import asyncio
import json
import socket

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, NODE_POOL, POD
from nodesmith.kube import client, port, transport
from nodesmith.kube.client import connect
from nodesmith.kube.rate_limit import TokenBucket
from nodesmith.sim.loop import run_virtual
from tests.support.kube.mock_api import failure, item, page
from tests.support.manifests import typed

A_POD = typed(POD, item("a"))
WRITES = {
    "create": lambda api: api.create(POD, item("a")),
    "patch": lambda api: api.patch(POD, "ns/a", {}),
    "evict": lambda api: api.evict(A_POD),
}


@pytest.fixture
async def api(mock):
    async with connect(mock.kubeconfig()) as api:
        yield api


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """What the transport would have slept for."""
    asked = []

    class Impatient:
        Semaphore = asyncio.Semaphore

        @staticmethod
        async def sleep(seconds):
            asked.append(seconds)

    monkeypatch.setattr(transport, "asyncio", Impatient)
    return asked


async def hang_up(request):
    request.transport.abort()
    return web.Response()


def stream(*events, then_silence=False):
    async def reply(request):
        response = web.StreamResponse()
        await response.prepare(request)
        data = "".join(json.dumps({"type": t, "object": o}, ensure_ascii=False) + "\n" for t, o in events).encode()
        for start in range(0, len(data), 7):
            await response.write(data[start : start + 7])
            await asyncio.sleep(0)
        if then_silence:
            await asyncio.Event().wait()
        return response

    return reply


async def watched(api, kind=POD):
    return [event async for event in api.watch(kind, "5")]


async def test_a_list_follows_its_pages_and_starts_again_when_a_token_expires(mock, api):
    mock.replies = [page(item("old"), more="x"), failure(410), page(item("a"), more="y"), page(item("b"), version=12)]
    listing = await api.list(POD)
    assert ([pod.name for pod in listing.items], listing.version) == (["a", "b"], "12")
    assert [seen.query.get("continue") for seen in mock.seen] == [None, "x", None, "y"]


async def test_a_list_that_breaks_off_gives_nothing(mock, api):
    mock.replies = [page(item("a"), more="x"), *(failure(500) for _ in range(transport.ATTEMPTS))]
    with pytest.raises(port.ApiError):
        await api.list(POD)


@pytest.mark.parametrize("text", ["<html>Sign in</html>", "{}", '{"metadata": {}}'])
async def test_a_reply_from_something_else_is_not_an_empty_list(mock, api, text):
    mock.replies = [web.Response(text=text)]
    with pytest.raises(port.ApiError, match="not from a Kubernetes API"):
        await api.list(POD)


async def test_an_unreadable_pod_still_holds_its_node(mock, api):
    bound, pending = item("bad", spec={"nodeName": "n1", "priority": "high"}), item("worse", spec={"priority": "high"})
    mock.replies = [page(item("a"), bound, pending, item("z"))]
    with capture_logs() as logs:
        first, bad, last = (await api.list(POD)).items
    assert (first.name, last.name, bad.spec.node_name, bad.is_workload) == ("a", "z", "n1", True)
    assert bad.metadata.annotations[keys.DO_NOT_DISRUPT] == "true"
    assert [(log["object"], "spec.priority" in log["error"]) for log in logs] == [("ns/bad", True), ("ns/worse", True)]


async def test_a_damaged_node_stays_in_view_but_a_damaged_pool_does_not_apply(mock, api):
    pool = item("p", 7, status={"nodes": "many"})
    mock.replies = [page(item("n", spec={"providerID": "x", "taints": 3})), page(pool), stream(("MODIFIED", pool))]
    assert [node.spec.provider_id for node in (await api.list(NODE)).items] == ["x"]
    assert (await api.list(NODE_POOL)).items == []
    event = (await watched(api, NODE_POOL))[-1]
    assert (event.type, event.object.name, event.object.metadata.resource_version) == ("DELETED", "p", "7")


async def test_a_watch_is_split_only_at_newlines(mock, api):
    note = {"note": "one\u0085two\u2028three\n"}
    bookmark = {"metadata": {"resourceVersion": "8", "creationTimestamp": None}, "spec": {"containers": None}}
    mock.replies = [stream(("ADDED", item("a", 6, note)), ("DELETED", item("a", 7)), ("BOOKMARK", bookmark))]
    events = await watched(api)
    expected = [("BOOKMARK", "5"), ("ADDED", "6"), ("DELETED", "7"), ("BOOKMARK", "8")]
    assert [(event.type, event.object.metadata.resource_version) for event in events] == expected
    assert events[1].object.metadata.annotations == note


@pytest.mark.parametrize(
    "reply",
    [
        lambda: failure(410),
        lambda: stream(("ERROR", {"code": 410, "message": "too old"})),
        lambda: stream(("ERROR", {"code": 504, "details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}})),
    ],
)
async def test_a_watch_from_a_version_that_the_server_lacks_has_expired(mock, api, reply):
    mock.replies = [reply()]
    with pytest.raises(port.Expired):
        await watched(api)


async def test_a_silent_watch_is_given_up(mock, api, monkeypatch):
    monkeypatch.setattr(client, "WATCH_SILENCE_SECONDS", 0.2)
    mock.replies = [stream(("ADDED", item("a", 6)), then_silence=True)]
    with pytest.raises(port.ApiError, match="no reply"):
        await watched(api)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
async def test_throttling_is_waited_out(mock, api, waits, write):
    mock.replies = [web.Response(status=429, text="Too many requests", headers={"Retry-After": "7"})]
    await write(api)
    assert (len(mock.seen), waits) == (2, [7])


async def test_a_throttled_watch_waits_before_it_fails(mock, api, waits):
    mock.replies = [failure(429, retry_after=3)]
    with pytest.raises(port.Refused):
        await watched(api)
    assert waits == [3]


async def test_a_budget_blocks_an_eviction_at_once(mock, api, waits):
    causes = [{"reason": "DisruptionBudget", "message": "web needs 2 healthy pods"}]
    mock.replies = [failure(429, retry_after=10, details={"causes": causes})]
    with pytest.raises(port.EvictionBlocked, match="web needs 2"):
        await api.evict(A_POD)
    assert (len(mock.seen), waits) == (1, [])


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("reply", [lambda: hang_up, lambda: failure(500), lambda: failure(504, retry_after=1)])
async def test_a_write_that_may_have_landed_is_not_sent_again(mock, api, write, reply):
    await api.get(POD, "ns/a")  # so that the connection is a reused one
    mock.replies = [reply()]
    with pytest.raises(port.ApiError) as caught:
        await write(api)
    assert (type(caught.value), len(mock.seen)) == (port.ApiError, 2)


async def test_a_read_is_sent_again(mock, api, waits):
    mock.replies = [failure(503, retry_after=2), hang_up, failure(500)]
    assert (await api.get(POD, "ns/a")).name == "a"
    assert waits[0] == 2


async def test_a_write_that_never_left_is_tried_again(mock, waits):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with connect(mock.kubeconfig(server=f"https://127.0.0.1:{deaf.getsockname()[1]}")) as api:
            with pytest.raises(port.ApiError, match=r"no reply from https://127\.0\.0\.1"):
                await api.create(POD, item("a"))
    assert waits == [0.2, 0.4, 0.8]


@pytest.mark.parametrize("key", ["", "ns/", "ns/.."])
async def test_a_blank_name_never_deletes_a_collection(mock, api, key):
    with pytest.raises(port.NotFound):
        await api.delete(POD, key)
    assert mock.seen == []


def test_the_bucket_allows_a_burst_and_then_its_rate():
    async def scenario():
        bucket, loop = TokenBucket(rate=2, burst=3), asyncio.get_running_loop()

        async def take():
            await bucket.take()
            return loop.time()

        first = await asyncio.gather(*(take() for _ in range(5)))
        await asyncio.sleep(99)
        return first + await asyncio.gather(*(take() for _ in range(4)))

    assert run_virtual(scenario()) == pytest.approx([0, 0, 0, 0.5, 1, 100, 100, 100, 100.5])


async def test_a_client_with_its_own_limit_does_not_queue_behind_the_other(mock):
    async with connect(mock.kubeconfig(), qps=0.001, burst=1) as api:
        await api.get(POD, "ns/a")
        queued = asyncio.create_task(api.get(POD, "ns/queued"))
        await api.with_own_limit(1, 1).get(POD, "ns/urgent")
        queued.cancel()
    assert [seen.path.rpartition("/")[2] for seen in mock.seen] == ["a", "urgent"]


async def test_a_burst_shares_a_few_connections_and_does_not_hold_up_the_lease_or_a_watch(mock, api):
    ports, all_taken, answer = set(), asyncio.Event(), asyncio.Event()

    async def slowly(request):
        ports.add(request.transport.get_extra_info("peername")[1])
        if len(ports) == transport.MOST_IN_FLIGHT:
            all_taken.set()
        await answer.wait()
        return web.json_response(item("a"))

    mock.replies = [slowly] * transport.MOST_IN_FLIGHT + [web.json_response(item("lease")), stream()]
    burst = asyncio.gather(*(api.create(POD, item("a")) for _ in range(3 * transport.MOST_IN_FLIGHT)))
    await all_taken.wait()
    assert (await api.with_own_limit(1, 1).get(POD, "ns/lease")).name == "lease"
    await watched(api)
    assert len(mock.seen) == transport.MOST_IN_FLIGHT + 2
    answer.set()
    assert len(await burst) == 3 * transport.MOST_IN_FLIGHT
