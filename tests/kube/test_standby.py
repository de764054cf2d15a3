import asyncio

import pytest
import structlog

from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE_CLAIM, POD
from nodesmith.cli.service import process
from nodesmith.kube.informer import WarmStandby, keep_current
from nodesmith.kube.store import Store
from tests.kube.faults import client_of, new_server, virtual
from tests.support.controllers.world import World
from tests.support.manifests import deployment, pod


@pytest.mark.parametrize("watching", [True, False])
@virtual
async def test_the_new_leader_goes_on_from_what_the_standby_has_if_that_was_current(watching):
    server, log = new_server(), structlog.get_logger()
    api = client_of(server)
    server.create(POD, pod("listed"), "test")
    api.network.hanging = not watching
    standby = WarmStandby(api, KWOK_NODE_CLASS, (), log)
    await asyncio.sleep(5)
    server.create(POD, pod("watched"), "test")
    await asyncio.sleep(5)
    warm_listings = await standby.stop()
    assert (POD in warm_listings, NODE_CLAIM in warm_listings, await standby.stop()) == (watching, False, {})

    server.create(POD, pod("between"), "test")
    server.delete(POD, "default/listed", "test")
    api, store = client_of(server), Store(KWOK_NODE_CLASS)
    informer = asyncio.create_task(keep_current(api, store, POD, log, warm_listings.get(POD)))
    await asyncio.sleep(5)
    assert sorted(obj.name for obj in store.all(POD)) == ["between", "watched"]
    assert api.network.sent == (["watch"] if watching else ["list", "watch"])
    informer.cancel()


@virtual
async def test_the_controllers_act_on_pods_that_they_never_listed():
    world = World(deployment("web", 2, "1"))
    await world.kill()  # before it has begun: it is not yet the leader
    standby = WarmStandby(world.cluster.client(), world.cloud.class_kind, (), structlog.get_logger())
    await world.run(minutes=1)
    assert (world.claims, world.metric("karpenter_pods_state")) == ([], 0)
    leading = asyncio.create_task(process._work(world.operator, standby, asyncio.Event()))
    await world.run(minutes=2)
    listed = {request.kind for request in world.network.requests if request.verb == "list"}
    assert (len(world.running("web")), POD in listed, NODE_CLAIM in listed) == (2, False, True)
    leading.cancel()
