"""The stop switch, in virtual time."""

from datetime import timedelta

import pytest

from nodesmith.admin.pause import clear_pauses, read_pauses, set_pause
from nodesmith.api import keys, pause
from nodesmith.api.kinds import PAUSE_CONFIG_MAP
from nodesmith.controllers.disruption.registry import EVICTIONS_AT_ONCE
from nodesmith.inputs.objects import DEFAULT_START as NOW
from nodesmith.kube.port import Refused
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual

ONLY_S4 = m.among(keys.INSTANCE_TYPE, "s4")
SLOW = {"nodesmith.dev/ready-time": "60s"}


def entry(hours=None):
    return pause.with_entry("", pause.Pause(1, "ada", NOW, hours and NOW + timedelta(hours=hours)))["data"]["cluster"]


def switch(data):
    return {"apiVersion": "v1", "kind": "ConfigMap", **pause.with_entry("", None), "data": data}


@pytest.mark.parametrize(
    ("data", "code", "hours"),
    [
        ({}, None, None),
        ({"cluster": entry()}, "Paused", None),
        ({"cluster": entry(-1)}, None, None),
        ({"nodepool.other": entry()}, None, None),
        ({"cluster": entry(1), "nodepool.web": entry(2)}, "Paused", 2),
        ({"cluster": entry(), "nodepool.web": entry(2)}, "Paused", None),
        ({"cluster": "yes"}, "PauseUnreadable", None),
        ({"cluster": entry().replace('"version":1', '"version":2')}, "PauseUnreadable", None),
        ({"cluster": entry().replace("2026-01-06T12:00:00Z", "0001-01-01T00:00:00+14:00")}, "PauseUnreadable", None),
        ({"paused": entry(-1)}, "PauseUnreadable", None),
        ({"nodepool.other": "{"}, None, None),
    ],
)
def test_what_the_entries_mean_for_a_pool(data, code, hours):
    why = pause.pause_of(m.typed(PAUSE_CONFIG_MAP, switch(data)), "web", NOW)
    assert (why and why.code, why and why.until) == (code, hours and NOW + timedelta(hours=hours))


def test_an_entry_keeps_its_format():
    text = '{"version":1,"by":"ada","since":"2026-01-06T12:00:00Z","until":"2026-01-06T13:00:00Z"}'
    assert entry(1) == text


async def rolling(count=6):
    world = Layout(frozen_pool("default", ONLY_S4), m.pdb("web", maxUnavailable=1))
    await world.add_nodes(*["s4"] * count)
    world.apply(m.deployment("web", 2 * count, "1900m", annotations=SLOW))
    await world.run(minutes=2)
    world.drift()
    await world.thaw({"nodes": "2"})
    await world.until(lambda: world.evictions)
    return world


def drifted(world):
    return [claim for claim in world.claims if claim.status.is_true("Drifted")]


@virtual
async def test_a_pause_stops_a_roll_outlives_a_restart_and_is_resumed():
    world = await rolling()
    world.cluster.pause(by="ada")
    await world.run(seconds=2)
    evictions = len(world.evictions)
    assert not world.marked
    world.apply(m.deployment("new", 3, "3"))
    await world.restart()
    await world.run(minutes=30)
    assert (len(world.evictions), len(world.running("new")), world.marked) == (evictions, 3, [])
    assert "Paused" in world.staying()
    assert any("ada paused the cluster" in message for message in world.events("DisruptionBlocked"))
    assert world.metric("nodesmith_pause_start_timestamp_seconds", nodepool="") > 0
    world.cluster.resume()
    await world.settles()
    assert not drifted(world)


@virtual
async def test_a_pause_cuts_a_wave_short():
    world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
    await world.add_nodes("s4", "s4")
    world.apply(m.deployment("web", 2 * EVICTIONS_AT_ONCE, "60m", memory="10Mi"), m.pdb("web", maxUnavailable="100%"))
    world.drift()
    await world.thaw()
    await world.until(lambda: len(world.nodes) > 2)
    world.network.latency = 1
    await world.until(lambda: world.evictions)
    world.cluster.pause()
    await world.run(minutes=1)
    assert (len(world.evictions), world.marked) == (EVICTIONS_AT_ONCE, [])


@virtual
async def test_a_pause_replaces_its_like_and_only_those_in_force_are_ended():
    world = Layout()
    api, later = world.cluster.client(), NOW + timedelta(hours=2)
    assert await set_pause(api, "", pause.Pause(1, "ada", NOW)) is None
    assert "ada" in (await set_pause(api, "", pause.Pause(1, "bob", NOW, later))).message
    assert await set_pause(api, "web", pause.Pause(1, "bob", NOW)) is None
    assert (await clear_pauses(api, "", later), (await read_pauses(api)).data) == (["nodepool.web"], {})


@virtual
async def test_a_pause_of_one_pool_ends_by_itself_and_leaves_the_others_alone():
    world = Layout(frozen_pool("a"), frozen_pool("b"))
    kept = await world.add_nodes("s2", pool="a")
    await world.add_nodes("s2", pool="b")
    world.cluster.pause("a", 3600)
    await world.thaw()
    await world.run(minutes=58)
    assert [node.name for node in world.nodes] == kept
    await world.run(minutes=3)
    assert world.nodes == []


@virtual
async def test_expiry_waits_and_a_lost_instance_does_not():
    world = Layout(m.pool(template={"expireAfter": "10m"}), m.deployment("web", 2, "1", affinity=m.apart_from("web")))
    await world.run(minutes=2)
    lost, kept = world.claims
    world.cluster.pause()
    world.cluster.provider.interrupt(lost.status.provider_id)
    await world.run(minutes=40)
    assert (kept.name in {claim.name for claim in world.claims}, len(world.running("web"))) == (True, 2)
    world.cluster.resume()
    await world.run(minutes=1)
    assert kept.name not in {claim.name for claim in world.claims}
    assert world.checkers.finish() == []


@pytest.mark.parametrize("fault", ["mangled", "denied"])
@virtual
async def test_a_pause_config_map_that_cannot_be_read_counts_as_paused(fault):
    world = Layout()
    await world.add_nodes("s2")

    def deny(request):
        if request.kind is PAUSE_CONFIG_MAP:
            raise Refused("configmaps is forbidden", 403)

    if fault == "mangled":
        world.apply(switch({"cluster": "true"}))
    else:
        world.network.before.append(deny)
        await world.restart()
    await world.thaw()
    world.apply(m.deployment("web", 1, "3"))
    await world.run(minutes=10)
    assert (len(world.nodes), len(world.running("web")), "PauseUnreadable" in world.staying()) == (2, 1, True)
    world.network.before.clear()
    world.cluster.resume()
    await world.run(minutes=2)
    assert len(world.nodes) == 1
