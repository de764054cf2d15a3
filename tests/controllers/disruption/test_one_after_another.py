"""Replicas move one after another."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL
from tests.support import manifests as m
from tests.support.controllers.availability import FREE, SLOW, detachings, fleet, ready_counts, rolling, stall_new_pods
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import names
from tests.support.controllers.world import virtual


@pytest.mark.parametrize(("replicas", "nodes", "fewest"), [(2, 1, 1), (2, 2, 1), (3, 3, 2), (8, 1, 6), (12, 4, 9)])
@virtual
async def test_a_quarter_of_the_replicas_are_on_their_way_at_once_across_moves(replicas, nodes, fewest):
    pools = [frozen_pool(f"pool-{number}", after="Never") for number in range(nodes)]
    world = Layout(*pools)
    for number, pool in enumerate(pools, 1):
        (node,) = await world.add_nodes("s4", pool=pool["metadata"]["name"])
        await world.place(node, m.deployment("web", replicas * number // nodes, annotations=SLOW))
    await world.run(seconds=70)
    old = names(world)
    for pool in pools:
        world.drift(pool["metadata"]["name"])
    await world.thaw()
    await world.settles()
    assert min(ready_counts(world)) == fewest
    assert (old & names(world), world.rollbacks, detachings(world)) == (set(), [], 0)


@pytest.mark.parametrize("limit", ["50%", "100%"])
@virtual
async def test_a_pdb_sets_the_pace_but_the_last_ready_replica_still_waits(limit):
    world = await rolling(m.deployment("web", 8, annotations=SLOW), others=[m.pdb("web", maxUnavailable=limit)])
    await world.settles()
    assert min(ready_counts(world)) == {"50%": 4, "100%": 1}[limit]


@virtual
async def test_a_stateful_sets_replica_waits_for_a_sibling_that_is_slow_to_stop():
    spec = {"terminationGracePeriodSeconds": 300}
    world = await fleet(m.stateful_set("web", 2, **spec), nodes=2)
    world.cluster.timings.pod_stop = 300
    world.drift()
    await world.thaw()
    await world.settles()
    assert (min(ready_counts(world)), len(world.evictions)) == (1, 2)


@virtual
async def test_a_restart_does_not_forget_the_sibling_that_is_starting():
    world = await rolling(m.stateful_set("web", 2, annotations=SLOW))
    await world.until(lambda: world.evictions and not world.pending() and len(world.pods()) == 2)
    await world.restart(down_seconds=5)
    await world.settles()
    assert (min(ready_counts(world)), len(world.evictions)) == (1, 2)


@virtual
async def test_a_sibling_that_never_starts_rolls_the_move_back_and_is_named():
    world = await fleet(m.deployment("web", 2))
    stall_new_pods(world)
    world.drift()
    await world.thaw()
    await world.until(lambda: world.rollbacks)
    (stuck,) = (pod for pod in world.pods() if not pod.ready)
    assert f"once pod {stuck.key} is Ready" in world.rollbacks[0]["why"]
    assert min(ready_counts(world)) == 1


@virtual
async def test_a_workload_that_is_too_slow_for_the_timeout_is_left_alone_until_that_is_raised():
    world = Layout(frozen_pool(settings=FREE))
    (big,) = await world.add_nodes("s16")
    await world.place(big, m.deployment("web", 8, "400m", annotations={keys.START_TIME: "12m"}))
    await world.run(minutes=13)
    await world.thaw()
    await world.run(minutes=120)
    assert (len(world.evictions), len(world.rollbacks), "SuccessorNotReady" in world.staying()) == (2, 1, True)
    world.patch(NODE_POOL, "default", {"metadata": {"annotations": {f"{keys.OWN_PREFIX}drain-timeout": "15m"}}})
    await world.until(lambda: big not in names(world), seconds=7200)
    assert (len(world.rollbacks), min(ready_counts(world))) == (1, 6)
