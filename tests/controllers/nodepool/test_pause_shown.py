"""A pause as the pool's condition, and whether `pause` finds a controller to heed it."""

import asyncio

import pytest

from nodesmith.admin.pause import set_pause, why_ignored
from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL, PAUSE_CONFIG_MAP
from nodesmith.api.pause import Pause
from nodesmith.kube.lease import CANARY_LEASE, KARPENTER_LEASE, LEASE
from nodesmith.kube.port import Refused
from tests.kube.faults import client_of, new_server
from tests.kube.test_lease import Candidate
from tests.kube.test_returning_karpenter import end, karpenter
from tests.support import manifests as m
from tests.support.controllers.world import WatchedNetwork, World, virtual

CANARY_POOL = m.pool("canary", template={"nodeClassRef": m.CLASS_REF | {"group": "nodesmith.dev"}})


def shown(world):
    pools = world.cluster.server.all(NODE_POOL)
    conditions = {name: world.cluster.get(NODE_POOL, name).status.condition("Paused") for name in pools}
    return {name: (one.reason, one.message) for name, one in conditions.items() if one}


@virtual
async def test_each_pool_shows_the_pause_that_holds_it_longest_for_as_long_as_it_does():
    world = World(m.pool(), m.pool("other"), CANARY_POOL)
    await world.run(seconds=10)
    before = world.cluster.get(NODE_POOL, "default")
    world.cluster.pause(seconds=60, by="ann")
    await set_pause(world.cluster.client(), "other", Pause(1, "bob", world.clock.now(), note="backup"))
    world.apply(m.pool("new"))
    await world.run(seconds=1)
    anns = ("Paused", "ann paused the cluster at 2026-01-06T12:00:10Z (until 2026-01-06T12:01:10Z)")
    bobs = ("Paused", "bob paused nodepool other at 2026-01-06T12:00:10Z, until it is resumed: backup")
    assert shown(world) == {"default": anns, "new": anns, "other": bobs}
    during = world.cluster.get(NODE_POOL, "default")
    assert (during.status.is_true("Ready"), during.metadata.generation) == (True, before.metadata.generation)
    assert during.metadata.annotations[keys.POOL_HASH] == before.metadata.annotations[keys.POOL_HASH]
    await world.run(seconds=60)
    assert (shown(world), world.cluster.get(NODE_POOL, "default").status) == ({"other": bobs}, before.status)
    world.cluster.resume()
    await world.run(seconds=1)
    assert shown(world) == {}


@virtual
async def test_a_restart_removes_a_pause_that_was_deleted_meanwhile():
    world = World()
    world.cluster.pause()
    world.patch(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only, {"data": {"cluster": "yes"}})
    await world.run(seconds=5)
    assert shown(world)["default"][0] == "PauseUnreadable"
    await world.kill()
    world.cluster.server.delete(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only, "test")
    world.start()
    await world.run(seconds=5)
    assert shown(world) == {}


@virtual
async def test_without_the_right_to_read_leases_only_a_pool_can_show_that_a_pause_is_heeded():
    def deny(request):
        if request.kind is LEASE:
            raise Refused("forbidden", 403)

    world, network = World(), WatchedNetwork()
    network.before.append(deny)
    api, first = world.cluster.client(network=network), Pause(1, "ann", world.clock.now())
    await set_pause(api, "", first)
    assert await why_ignored(api, None, first) == ""
    await world.kill()
    await set_pause(api, "", second := Pause(1, "ann", world.clock.now()))
    with pytest.raises(Refused):
        await why_ignored(api, None, second)


@pytest.mark.parametrize(
    ("who", "of_canary", "words"),
    [
        ("nobody", False, "no nodesmith leads, so nothing will heed"),
        ("stops", False, "no nodesmith leads, so nothing will heed"),
        ("killed", False, "no nodesmith leads, so nothing will heed"),
        ("karpenter", False, "Karpenter holds the lease kube-system/karpenter-leader-election"),
        ("karpenter canary", False, "only the canary's pools"),
        ("karpenter canary", True, ""),
        ("leads", False, ""),
        ("leads", True, "no canary leads"),
        ("killed standby", False, ""),
    ],
)
@virtual
async def test_who_will_heed_a_pause(who, of_canary, words):
    server, key = new_server(), f"kube-system/{KARPENTER_LEASE}"
    first, *others = who.split()
    if first == "karpenter":
        karpenter(server, key)
    elif first != "nobody":
        leader = Candidate(server, "first", key)
    await asyncio.sleep(1)
    for other in others:
        Candidate(server, other, f"kube-system/{CANARY_LEASE}" if other == "canary" else key)
    await asyncio.sleep(5)
    if first in ("stops", "killed"):
        end(leader, first)
    pool = m.typed(NODE_POOL, CANARY_POOL) if of_canary else None
    why = await why_ignored(client_of(server), pool, Pause(1, "ann", server.clock.now()))
    assert (words in why, bool(why)) == (True, bool(words))
