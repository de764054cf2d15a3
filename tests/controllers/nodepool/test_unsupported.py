"""A pool or class with a field that cannot be applied, under the running controllers."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE_CLAIM, NODE_POOL
from nodesmith.api.unstructured import merged
from tests.analysis.test_dry_run import Onlooker, oversized
from tests.support import manifests as m
from tests.support.controllers.gates import GATED
from tests.support.controllers.layouts import Layout
from tests.support.controllers.world import World, claim, virtual

CODE = "UnsupportedField"
either = pytest.mark.parametrize("kind", [NODE_POOL, KWOK_NODE_CLASS], ids=["pool", "class"])


def path_in(kind):
    return "spec.template.spec.novel" if kind is NODE_POOL else "spec.novel"


def set_field(world, kind, value="on"):
    spec = {"template": {"spec": {"novel": value}}} if kind is NODE_POOL else {"novel": value}
    world.patch(kind, "default", {"spec": spec})


@either
@pytest.mark.parametrize(
    "demand",
    [
        [m.deployment("web", 1)],
        [m.pool(replicas=1)],
        [m.stored_template("room"), m.buffer("room", replicas=1)],
    ],
    ids=["pod", "replicas", "buffer"],
)
@virtual
async def test_nothing_is_launched_until_the_field_goes(kind, demand):
    world = World(*demand, settings=GATED)
    set_field(world, kind)
    await world.run(minutes=10)
    status = world.cluster.get(NODE_POOL, "default").status
    condition = status.condition("ValidationSucceeded" if kind is NODE_POOL else "NodeClassReady")
    assert (condition.status, condition.reason, status.condition("Ready").status) == ("False", CODE, "False")
    assert path_in(kind) in condition.message
    assert world.claims_ever == []
    assert "novel" in str(world.cluster.server.body(kind, "default")["spec"])
    if world.pending():
        assert any(path_in(kind) in message for message in world.events("FailedScheduling"))

    set_field(world, kind, None)
    await world.until(lambda: world.nodes, seconds=120)
    assert world.cluster.get(NODE_POOL, "default").status.is_true("Ready")


@either
@virtual
async def test_other_pools_go_on(kind):
    other = m.pool("other", template={"nodeClassRef": m.CLASS_REF | {"name": "other"}}, novel=1)
    world = World(m.pool(weight=100), other, m.node_class("other"), m.deployment("web", 1))
    set_field(world, kind)
    await world.until(lambda: world.running("web"))
    assert [made.pool_name for made in world.claims] == ["other"]


@either
@virtual
async def test_a_claim_that_was_waiting_is_not_launched(kind):
    world = World(claim("waiting", pool="default"))
    set_field(world, kind)
    await world.run(minutes=1)
    assert (world.launched, world.claims) == ([], [])
    assert path_in(kind) in world.events(CODE)[0]


@either
@pytest.mark.parametrize("drifted_before", [False, True])
@virtual
async def test_its_nodes_stay_and_do_not_drift_until_the_field_goes(kind, drifted_before):
    world = Layout(m.pool(budgets=[{"nodes": "0"}], template={"terminationGracePeriod": "1m"}))
    names = await world.add_nodes("s16", "s16", "s2")
    await world.place(names[0], m.deployment("web", 1, "1"))
    await world.place(names[1], m.deployment("api", 1, "1"))
    if drifted_before:
        world.drift()
        await world.run(minutes=1)
    set_field(world, kind)
    world.drift()
    await world.thaw()
    await world.settles(minutes=10)
    assert ([node.name for node in world.nodes], world.launches, world.evictions) == (sorted(names), 0, [])
    assert [made.status.is_true("Drifted") for made in world.claims] == [drifted_before] * 3
    assert CODE in world.staying()

    set_field(world, kind, None)
    await world.settles()
    assert not set(names) & {node.name for node in world.nodes}


@either
@virtual
async def test_a_move_under_way_is_rolled_back(kind):
    world = Layout()
    (old,) = await world.add_nodes("s2")
    await world.place(old, m.deployment("web", 1, "1"))
    world.drift()
    await world.thaw()
    await world.until(lambda: len(world.launched) == 2)
    set_field(world, kind)
    await world.settles(minutes=10)
    assert (len(world.rollbacks), world.evictions, world.running("web")[0].spec.node_name) == (1, [], old)


@either
@virtual
async def test_the_checkers_do_not_call_a_held_node_stuck(kind):
    world = Layout()
    sick, _ = await world.add_nodes("s2", "s2")
    set_field(world, kind)
    world.cluster.nodes.set_unhealthy(sick, "Ready", "Unknown")
    await world.thaw()
    await world.settles(minutes=60)
    assert len(world.nodes) == 2


@virtual
async def test_karpenters_hashes_are_left_as_they_are():
    stamp = {keys.POOL_HASH: "1", keys.POOL_HASH_VERSION: "v4"}
    pool = merged(m.pool(template={"novel": "on"}), {"metadata": {"annotations": stamp}})
    world = World(pool, pool=None)
    await world.kill()
    world.apply(claim("old", pool="default", annotations=stamp) | {"status": {"providerID": "sim://old"}})
    world.start()
    await world.run(minutes=1)
    seen = [obj.metadata.annotations for kind in (NODE_POOL, NODE_CLAIM) for _, obj in world.versions(kind)]
    assert len(seen) > 2
    assert all(stamp.items() <= annotations.items() for annotations in seen)


@either
@virtual
async def test_the_dry_run_warns_first_and_once(kind):
    world, _ = await oversized()
    world.drift()
    set_field(world, kind)
    onlooker = Onlooker(world)
    await world.run(minutes=10)
    first, *rest = onlooker._output.entries
    assert (first["event"], first["log_level"]) == ("would refuse a pool or class", "warning")
    assert path_in(kind) in first["why"]
    assert [line["event"] for line in rest] == ["the pool's bill"]
