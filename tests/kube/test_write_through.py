"""No informer runs unless a test starts one, so the watches lag without end."""

import asyncio

import pytest
import structlog

from nodesmith.api.kinds import EVENT, KWOK_NODE_CLASS, NODE, POD
from nodesmith.kube.informer import keep_current
from nodesmith.kube.port import AlreadyExists, ApiError, Conflict, NotFound, Refused
from nodesmith.kube.store import Store
from nodesmith.kube.wrappers import WriteThroughApi
from tests.kube.faults import client_of, new_server, virtual
from tests.support.manifests import pod

HELD = {"metadata": {"name": "n", "finalizers": ["example.com/hold"]}}


class World:
    def __init__(self):
        self.server, self.store = new_server(), Store(KWOK_NODE_CLASS)
        self.client = client_of(self.server)
        self.network, self.api = self.client.network, WriteThroughApi(self.client, self.store)

    @property
    def node(self):
        return self.store.get(NODE, "n")

    def fail_reads_for(self, seconds):
        self.network.errors = dict.fromkeys(("get", "list"), ApiError("no reply"))
        asyncio.get_running_loop().call_later(seconds, self.network.errors.clear)


@virtual
async def test_every_write_shows_at_once():
    world = World()
    assert await world.api.create(NODE, HELD) == world.node
    await world.api.patch(NODE, "n", {"spec": {"unschedulable": True}})
    assert world.node.spec.unschedulable
    await world.api.delete(NODE, "n")
    assert world.node.deleting


@virtual
async def test_the_pods_read_from_a_node_show():
    world = World()
    here, _ = [await world.client.create(POD, pod(name, nodeName=name)) for name in ("here", "there")]
    assert await world.api.pods_on("here") == list(world.store.all(POD)) == [here]


@virtual
async def test_an_eviction_shows_and_a_dry_run_costs_no_read():
    world = World()
    victim = await world.api.create(POD, pod("a", nodeName="n"))
    await world.api.evict(victim, dry_run=True)
    assert world.network.sent == ["create", "evict"]
    await world.api.evict(victim)
    assert world.store.get(POD, victim.key).deleting


@virtual
async def test_an_object_that_goes_at_once_leaves_the_store():
    world = World()
    await world.api.create(NODE, {"metadata": {"name": "n"}})
    await world.api.delete(NODE, "n")
    assert world.node is None


@virtual
async def test_a_deletion_shows_although_reads_fail_for_a_while():
    world = World()
    await world.api.create(NODE, HELD)
    world.fail_reads_for(100)
    await world.api.delete(NODE, "n")
    assert world.node.deleting


@virtual
async def test_the_watch_can_confirm_a_deletion_that_no_read_will():
    world = World()
    await world.api.create(NODE, HELD)
    world.network.watch_lag, world.network.errors = 20, {"get": Refused("forbidden", 403)}
    informer = asyncio.create_task(keep_current(world.client, world.store, NODE, structlog.get_logger()))
    await asyncio.sleep(1)
    await world.api.delete(NODE, "n")
    assert world.node.deleting
    informer.cancel()


@pytest.mark.parametrize("meta", [{"name": "n"}, {"generateName": "n-"}])
@virtual
async def test_a_create_whose_reply_is_lost_shows_and_is_sent_once(meta):
    world = World()
    world.network.lost_replies = ("create",)
    world.fail_reads_for(30)
    with pytest.raises(ApiError, match="lost"):
        await world.api.create(NODE, {"metadata": meta})
    assert (len(world.store.all(NODE)), world.network.sent.count("create")) == (1, 1)


@pytest.mark.parametrize("landed", [True, False])
@virtual
async def test_after_an_unanswered_delete_the_store_says_what_happened(landed):
    world = World()
    await world.api.create(NODE, HELD)
    world.network.lost_replies = ("delete",)
    world.network.errors = {} if landed else {"delete": ApiError("no reply")}
    with pytest.raises(ApiError):
        await world.api.delete(NODE, "n")
    assert world.node.deleting == landed


@virtual
async def test_a_refusal_that_shows_the_store_to_be_behind_refreshes_it():
    world = World()
    first = world.server.create(NODE, {"metadata": {"name": "n"}}, "other")
    with pytest.raises(AlreadyExists):
        await world.api.create(NODE, HELD)
    assert world.node == first
    second = world.server.patch(NODE, "n", {"spec": {"unschedulable": True}}, "other")
    with pytest.raises(Conflict):
        await world.api.patch(NODE, "n", {"metadata": {"resourceVersion": first.metadata.resource_version}})
    assert world.node == second
    world.server.delete(NODE, "n", "other")
    with pytest.raises(NotFound):
        await world.api.delete(NODE, "n")
    assert world.node is None


@virtual
async def test_a_kind_outside_the_store_is_not_read_back():
    world = World()
    world.network.errors = {"create": ApiError("no reply")}
    with pytest.raises(ApiError):
        await world.api.create(EVENT, {"metadata": {"name": "e", "namespace": "default"}})
    assert world.network.sent == ["create"]
