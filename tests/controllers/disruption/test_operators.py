"""Pods whose PDB allows nothing by design, because an operator moves them."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual

OPT_IN = {keys.MOVED_BY_OPERATOR: "true"}
FORCEFUL = {"on-drain-timeout": "Force", "drain-timeout": "3m", "max-eviction-attempts": "2"}


async def database(opts_in, delay, settings=None):
    pdb = model.with_metadata(m.pdb("db", maxUnavailable=0), annotations=OPT_IN if opts_in == "pdb" else {})
    world = Layout(frozen_pool(settings=settings), pdb)
    (big,) = await world.add_nodes("s16")
    annotations = {"nodesmith.dev/operator-time": delay} | (OPT_IN if opts_in == "pod" else {})
    await world.place(big, m.stateful_set("db", 1, "1", annotations=annotations))
    await world.run(seconds=10)
    return world, world.running("db")[0].metadata.uid


@pytest.mark.parametrize(("opts_in", "fleet"), [("pod", ["s2"]), ("pdb", ["s2"]), ("nothing", ["s16"])])
@virtual
async def test_it_is_asked_and_awaited(opts_in, fleet):
    world, _ = await database(opts_in, "2m", FORCEFUL if opts_in != "nothing" else None)
    await world.thaw()
    await world.settles()
    assert (world.fleet, world.evictions, world.rollbacks, len(world.running("db"))) == (fleet, [], [], 1)


@virtual
async def test_force_does_not_bypass_an_operator_that_never_acts():
    world, uid = await database("pod", "Never", FORCEFUL)
    await world.thaw()
    await world.until(lambda: world.rollbacks)
    assert "waits for its operator" in world.rollbacks[0]["why"]
    await world.run(seconds=5)
    assert (world.running("db")[0].metadata.uid, "node-1" in world.marked) == (uid, False)


@virtual
async def test_nor_on_a_node_that_was_deleted():
    world, uid = await database("pdb", "Never", FORCEFUL | {"delete-unready-after": "1s"})
    world.delete(NODE_CLAIM, world.claims[0].name)
    await world.run(minutes=60)
    assert world.running("db")[0].metadata.uid == uid
    assert world.checkers.finish() == []


@virtual
async def test_an_operator_that_never_acts_is_not_tried_on_one_node_after_another():
    world = Layout(m.pdb("db", maxUnavailable=0))
    annotations = OPT_IN | {"nodesmith.dev/operator-time": "Never"}
    for replicas, node in enumerate(await world.add_nodes(*["s16"] * 4), start=1):
        await world.place(
            node, m.stateful_set("db", replicas, "1", annotations=annotations, affinity=m.apart_from("db"))
        )
        await world.run(seconds=10)
    await world.thaw({"nodes": "1"})
    await world.run(minutes=120)
    assert len(world.rollbacks) == 4  # with 5, 10, 20 and 40 minutes after them
    assert all("waits for its operator" in line["why"] for line in world.rollbacks)
