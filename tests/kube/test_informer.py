import asyncio

import pytest
import structlog
from structlog.testing import capture_logs

from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE
from nodesmith.kube.informer import LONGEST_RETRY_SECONDS, keep_current
from nodesmith.kube.port import ApiError, Expired, NotFound, Refused
from nodesmith.kube.store import Store
from tests.kube.faults import client_of, new_server, virtual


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
