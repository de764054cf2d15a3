"""What the metrics port serves beyond the controllers' own metrics."""

import asyncio
import threading
import tracemalloc

import pytest
from aiohttp.test_utils import TestClient, TestServer

from nodesmith.api.kinds import NAMESPACE, NODE_POOL, POD
from nodesmith.cli.service.endpoints import metrics_app
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.metrics.requests import RequestMetrics
from nodesmith.kube.client import connect
from nodesmith.kube.port import NotFound
from tests.support.kube.mock_api import failure, mock_api, page


@pytest.fixture
async def client():
    async with TestClient(TestServer(metrics_app(Metrics(), profiling=True), host="127.0.0.1")) as client:
        yield client


async def test_profiling_is_off_unless_asked_for():
    async with TestClient(TestServer(metrics_app(Metrics()), host="127.0.0.1")) as client:
        assert (await client.get("/debug/pprof/")).status == 404
        assert 'goversion="python3.' in await (await client.get("/metrics")).text()


async def test_stacks_name_what_threads_and_tasks_are_doing(client):
    done = threading.Event()

    def pondering():
        done.wait()

    async def dozing():
        await asyncio.Event().wait()

    thread, task = threading.Thread(target=pondering, name="planner"), asyncio.create_task(dozing())
    thread.start()
    try:
        profile = await (await client.get("/debug/pprof/profile?seconds=0.05")).text()
        stacks = await (await client.get("/debug/pprof/goroutine")).text()
    finally:
        done.set()
        task.cancel()
    assert any(line.startswith("planner;") and ".pondering;" in line for line in profile.splitlines())
    assert any(line.startswith("task;") and ".dozing;" in line for line in stacks.splitlines())


async def test_the_heap_names_the_line_that_holds_memory_and_profiles_take_turns(client, monkeypatch):
    begun, over = asyncio.Event(), asyncio.Event()
    sleep = asyncio.sleep

    async def until_over(seconds):
        if seconds != 77:
            return await sleep(seconds)
        begun.set()
        return await over.wait()

    monkeypatch.setattr(asyncio, "sleep", until_over)
    heap = asyncio.create_task(client.get("/debug/pprof/heap?seconds=77"))
    await begun.wait()
    held = bytes(10_000_000)
    assert (await client.get("/debug/pprof/profile?seconds=1")).status == 409
    over.set()
    place, size = (await (await heap).text()).splitlines()[0].rsplit(" ", 1)
    assert (place.rpartition(":")[0], int(size) >= len(held), tracemalloc.is_tracing()) == (__file__, True, False)


@pytest.mark.parametrize("seconds", ["0", "-1", "301", "nan", "soon"])
async def test_a_bad_duration_is_refused(client, seconds):
    reply = await client.get(f"/debug/pprof/profile?seconds={seconds}")
    assert (reply.status, repr(seconds) in await reply.text()) == (400, True)


async def test_requests_are_counted_by_code_and_timed_by_verb_and_resource(tmp_path):
    metrics = Metrics()
    async with mock_api(tmp_path) as mock, connect(mock.kubeconfig(), observer=RequestMetrics(metrics).note) as api:
        mock.replies += [page(), failure(404, "NotFound")]
        await api.list(POD)
        with pytest.raises(NotFound):
            await api.get(NAMESPACE, "team")
        await api.patch(NODE_POOL, "a", {}, status=True)
        await api.create(POD, {"metadata": {"namespace": "team", "name": "a"}})

    def samples(name):
        found = (sample for family in metrics.snapshot().collect() for sample in family.samples if sample.name == name)
        return {tuple(sample.labels.values()): sample.value for sample in found}

    codes = [("200", "GET"), ("404", "GET"), ("200", "PATCH"), ("200", "POST")]
    assert samples("client_go_request_total") == dict.fromkeys(codes, 1)
    assert list(samples("client_go_request_duration_seconds_count")) == [
        ("LIST", "", "v1", "pods", ""),
        ("GET", "", "v1", "namespaces", ""),
        ("PATCH", "karpenter.sh", "v1", "nodepools", "status"),
        ("CREATE", "", "v1", "pods", ""),
    ]
