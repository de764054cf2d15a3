import asyncio

import pytest
import structlog
from structlog.testing import capture_logs

from nodesmith.api.kinds import JOB, KWOK_NODE_CLASS, NODE
from nodesmith.kube.informer import LONGEST_RETRY_SECONDS, keep_current
from nodesmith.kube.port import ApiError, Expired, NotFound, Refused
from nodesmith.kube.store import Store
from tests.kube.faults import Faulty, client_of, new_server, virtual
from tests.support.manifests import pod_template


class Watched:
    def __init__(self):
        self.server, self.store = new_server(), Store(KWOK_NODE_CLASS)
        self.api, log = client_of(self.server), structlog.get_logger()
        self.network = self.api.network
        self.tasks = [asyncio.create_task(keep_current(self.api, self.store, k, log)) for k in self.store.kinds]

    def add(self, name):
        self.server.create(NODE, {"metadata": {"name": name}}, "test")

    def names(self):
        return [node.name for node in self.store.all(NODE)]

    async def settled(self):
        await asyncio.sleep(LONGEST_RETRY_SECONDS + 2)
        self.network.sent.clear()
        return self


@virtual
async def test_a_routine_end_resumes_with_no_list_and_no_gap():
    world = await Watched().settled()
    world.add("a")
    world.api.end_watches(NODE)
    for _ in range(100):
        await asyncio.sleep(0.001)
        assert world.store.current
    assert (world.names(), world.network.sent) == (["a"], ["watch"])


@virtual
async def test_an_expired_watch_lists_again_and_finds_what_it_missed():
    world = Watched()
    world.add("old")
    await world.settled()
    world.api.end_watches(NODE, Expired("too old", 410))
    world.server.delete(NODE, "old", "test")
    world.add("new")
    await asyncio.sleep(0.01)
    assert not world.store.current
    await asyncio.sleep(1)
    assert (world.names(), world.network.sent, world.store.current) == (["new"], ["list", "watch"], True)


@virtual
async def test_an_outage_is_retried_gently_and_recovered_from():
    world = await Watched().settled()
    world.network.errors = {"watch": ApiError("no reply")}
    world.api.end_watches(NODE)
    world.add("a")
    await asyncio.sleep(600)
    assert not world.store.current
    assert 30 < len(world.network.sent) < 60
    world.network.errors = {}
    await world.settled()
    assert (world.names(), world.store.current) == (["a"], True)


@virtual
async def test_streams_that_keep_ending_at_once_count_as_an_outage():
    world = await Watched().settled()
    for _ in range(6000):
        world.api.end_watches(NODE)
        await asyncio.sleep(0.01)
    assert (world.store.current, len(world.network.sent) < 15) == (False, True)


@pytest.mark.parametrize(
    ("error", "fix"),
    [(NotFound("no", 404), "nodesmith crds"), (Refused("no", 403), "get, list and watch on nodepools.karpenter.sh")],
)
@virtual
async def test_a_missing_crd_or_permission_is_logged_with_its_fix(error, fix):
    with capture_logs() as logs:
        world = Watched()
        world.network.errors = {"list": error}
        await world.settled()
        assert not world.store.listed
        world.network.errors = {}
        await world.settled()
    assert fix in next(log for log in logs if log["kind"] == "NodePool")["fix"]
    assert world.store.current


class JobsForbidden(Faulty):
    verbs = ()

    async def send(self, request, perform):
        if request.kind is JOB and request.verb in self.verbs:
            raise Refused("jobs.batch is forbidden", 403)
        return await super().send(request, perform)


@pytest.mark.parametrize("verbs", [("list", "watch"), ("watch",)])
@virtual
async def test_jobs_are_done_without_for_as_long_as_they_are_forbidden(verbs):
    with capture_logs() as logs:
        world, seen = Watched(), []
        world.network = world.api.network = JobsForbidden()
        world.store.subscribe(JOB, lambda old, new: seen.append(bool(new)))
        world.server.create(JOB, {"metadata": {"name": "a"}, "spec": {"template": pod_template("a")}}, "test")
        for forbidden in (verbs, (), verbs):
            world.network.verbs = forbidden
            world.api.end_watches(JOB)
            await world.settled()
            for _ in range(60):
                await asyncio.sleep(1)
                assert world.store.listed
                assert world.store.current
                assert len(world.store.all(JOB)) == (not forbidden)
            assert (world.store.listing(JOB) is None) == bool(forbidden)  # or a new leader would never list them
    assert [log["log_level"] for log in logs] == ["warning", "info", "warning"]
    assert "holds its node" in logs[0]["event"]
    assert "list and watch on jobs.batch" in logs[0]["fix"]
    assert len(seen) <= 4


@virtual
async def test_after_a_long_outage_the_store_is_not_current_until_it_has_what_it_missed():
    world = await Watched().settled()
    world.network.errors, world.network.watch_lag = {"watch": ApiError("no reply")}, 2.0
    world.api.end_watches(NODE)
    await asyncio.sleep(5)
    world.add("a")
    await asyncio.sleep(120)
    world.network.errors = {}
    while not world.store.current:
        await asyncio.sleep(0.01)
    assert world.names() == ["a"]
