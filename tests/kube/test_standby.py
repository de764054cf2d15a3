import asyncio

import pytest
import structlog

from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE_CLAIM, POD
from nodesmith.kube.informer import keep_current
from nodesmith.kube.standby import Standby
from nodesmith.kube.store import Store
from tests.kube.faults import client_of, new_server, virtual
from tests.support.manifests import pod


@pytest.mark.parametrize("watching", [True, False])
@virtual
async def test_the_new_leader_goes_on_from_what_the_standby_has_if_that_was_current(watching):
    server, log = new_server(), structlog.get_logger()
    api = client_of(server)
    server.create(POD, pod("listed"), "test")
    api.network.hanging = not watching
    standby = Standby(api, KWOK_NODE_CLASS, (), log)
    await asyncio.sleep(5)
    server.create(POD, pod("watched"), "test")
    await asyncio.sleep(5)
    head_start = await standby.stop()
    assert (POD in head_start, NODE_CLAIM in head_start, await standby.stop()) == (watching, False, {})

    server.create(POD, pod("between"), "test")
    server.delete(POD, "default/listed", "test")
    api, store = client_of(server), Store(KWOK_NODE_CLASS)
    informer = asyncio.create_task(keep_current(api, store, POD, log, head_start.get(POD)))
    await asyncio.sleep(5)
    assert sorted(obj.name for obj in store.all(POD)) == ["between", "watched"]
    assert api.network.sent == (["watch"] if watching else ["list", "watch"])
    informer.cancel()
