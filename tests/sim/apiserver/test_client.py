"""What the contract suite cannot ask of a real server: lag, faults, expiry and repeatability."""

import asyncio
import os
import subprocess
import sys
from contextlib import aclosing
from random import Random

import pytest

from nodesmith.api import kinds
from nodesmith.kube.port import ApiError, Expired
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.apiserver.server import EVENTS_KEPT, ApiServer
from nodesmith.sim.loop import VirtualClock
from tests.support.controllers.world import virtual
from tests.support.manifests import pod


def client(network=None, **options):
    return SimClient(ApiServer(VirtualClock(), Random(0), **options), network=network)


@virtual
async def test_a_watch_lags_gets_bookmarks_and_can_be_broken():
    api, loop = client(SimNetwork(latency=0, watch_lag=3)), asyncio.get_running_loop()
    watch = api.watch(kinds.POD, (await api.list(kinds.POD)).version)
    await anext(watch)
    await api.create(kinds.POD, pod("p"))
    other = await api.create(kinds.NODE, {"metadata": {"name": "n"}})
    assert ((await anext(watch)).type, loop.time()) == ("ADDED", 3)
    mark = await anext(watch)
    assert (mark.type, mark.object.metadata.resource_version) == ("BOOKMARK", other.metadata.resource_version)
    loop.call_later(1, api.end_watches, kinds.POD, ApiError("reset"))
    with pytest.raises(ApiError, match="reset"):
        await anext(watch)


@virtual
async def test_a_watch_from_beyond_the_history_has_expired():
    api = client(history=2)
    made = [(await api.create(kinds.POD, pod(name))).metadata.resource_version for name in "abcd"]
    with pytest.raises(Expired):
        await anext(api.watch(kinds.POD, made[0]))
    async with aclosing(api.watch(kinds.POD, made[1])) as watch:
        assert [(await anext(watch)).object.name for _ in range(3)] == ["", "c", "d"]


@virtual
async def test_a_network_can_lose_replies():
    class Lossy(SimNetwork):
        async def send(self, request, perform):
            reply = await super().send(request, perform)
            if request.writes:
                raise ApiError("no reply")
            return reply

    api = client(Lossy())
    with pytest.raises(ApiError):
        await api.create(kinds.POD, pod("p"))
    assert (await api.get(kinds.POD, "default/p")).name == "p"


@virtual
async def test_only_the_newest_events_are_kept():
    api = client()
    for number in range(EVENTS_KEPT + 5):
        await api.create(kinds.EVENT, {"metadata": {"name": f"e.{number:05}"}})
    events = (await api.list(kinds.EVENT)).items
    assert (len(events), events[0].name) == (EVENTS_KEPT, "e.00005")


REPLAY = """
import asyncio, sys
from nodesmith.sim.loop import run_virtual
from tests.sim.world import *
from tests.support.manifests import *

async def main():
    world = World(int(sys.argv[1]))
    world.apply(*(node(f"n{i}", zone=ZONES[i % 3]) for i in range(5)), deployment("web", 20), daemon_set("logs"))
    world.apply(pdb("web", maxUnavailable=2), priority_class("high", 9))
    await asyncio.sleep(10)
    world.restart("web")
    world.apply(stateful_set("db", 3, "3800m", priorityClassName="high"))
    world.delete(kinds.NODE, "n0")
    await asyncio.sleep(200)
    print([(change.author, change.new) for change in world.changes])

run_virtual(main())
"""


def test_a_seed_replays_exactly_under_any_hash_seed(pytestconfig):
    def replay(seed, hash_seed):
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", REPLAY, seed], env=env, cwd=pytestconfig.rootpath)

    assert replay("1", "1") == replay("1", "2") != replay("2", "2")
