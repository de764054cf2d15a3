"""Expiry and forced drift keep workloads up, as far as their deadlines allow."""

import msgspec
import pytest

from nodesmith.api import keys
from nodesmith.api.annotations import FAILED_SUCCESSORS
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL, POD
from nodesmith.controllers.nodeclaim.writes import note_interruption
from nodesmith.planning.rules.detached import putting_back
from tests.support import manifests as m
from tests.support.controllers.availability import (
    SLOW,
    detached,
    detachings,
    expiring,
    fleet,
    ready_counts,
    roll_out,
    rolling,
    stall_new_pods,
)
from tests.support.controllers.gates import GATED
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import names
from tests.support.controllers.world import virtual


@virtual
async def test_a_restart_does_not_forget_a_sibling_whose_successor_is_held_up():
    world, _ = await expiring(m.deployment("web", 2))
    admit = world.cluster.webhooks.refuse()
    await world.until(lambda: world.evictions)
    await world.restart(down_seconds=1)
    await world.run(seconds=20)
    assert (len(world.evictions), detachings(world)) == (1, 0)
    admit()
    await world.until(lambda: len(world.evictions) == 2)


@pytest.mark.parametrize("replicas", [1, 2])
@virtual
async def test_expiry_keeps_a_workload_up(replicas):
    world, old = await expiring(m.deployment("web", replicas, annotations=SLOW))
    await world.settles()
    assert old.status.node_name not in names(world)
    assert (min(ready_counts(world)), len(world.pods()), len(world.claims_ever)) == (1, replicas, 2)


@pytest.mark.parametrize(("grace", "seconds"), [("2m", 120), (None, 632)])
@virtual
async def test_expiry_waits_for_a_successor_only_until_its_deadline(grace, seconds):
    world, old = await expiring(m.deployment("web", 1), grace)
    stall_new_pods(world)
    await world.until(lambda: detached(world))
    await world.run(seconds=seconds - 35)
    assert detached(world)
    await world.run(seconds=50)
    assert world.cluster.get(NODE_CLAIM, old.name) is None
    assert bool(FAILED_SUCCESSORS.read(world.cluster.get(NODE_POOL, "default"))) == (grace is None)


@virtual
async def test_a_pod_that_is_put_back_is_not_evicted_while_its_replica_set_may_be_deleting_the_other():
    world, _ = await expiring(m.deployment("web", 1, annotations=SLOW))
    await world.until(lambda: detached(world))
    (pod,) = detached(world)
    world.patch(POD, pod.key, msgspec.to_builtins({"metadata": putting_back(pod)}))
    await world.run(seconds=9)
    assert (detachings(world), world.evictions) == (1, [])
    await world.settles()
    assert (min(ready_counts(world)), detachings(world)) == (1, 2)


@virtual
async def test_an_interruption_ends_the_wait():
    world, old = await expiring(m.deployment("web", 1, annotations=SLOW))
    await world.until(lambda: detached(world))
    await note_interruption(world.context, world.cluster.get(NODE_CLAIM, old.name))
    await world.run(seconds=3)
    assert not detached(world)


@virtual
async def test_a_forced_drift_keeps_a_single_replica_up():
    world = await rolling(m.deployment("web", 1, annotations=SLOW), template={"terminationGracePeriod": "1h"})
    await world.settles()
    assert (min(ready_counts(world)), detachings(world), world.launches) == (1, 1, 1)


@virtual
async def test_a_stateful_set_that_makes_its_pods_in_turn_still_loses_only_a_quarter():
    workload = m.stateful_set("web", 12, annotations={keys.START_TIME: "3m"})
    world = Layout(frozen_pool(after="Never", template={"expireAfter": "40m"}))
    await world.add_nodes("s4")
    world.apply(workload)
    world.edit_pool("default", {"template": {"spec": {"expireAfter": "Never"}}})
    await world.run(minutes=90)
    assert (min(ready_counts(world)), len(world.evictions), len(world.running())) == (9, 12, 12)


@virtual
async def test_a_forced_drift_does_not_start_the_deadlines_of_all_replicas_at_once():
    workload = m.deployment("web", 3, annotations={keys.START_TIME: "3m"})
    world = await fleet(workload, nodes=3, template={"terminationGracePeriod": "2m"})
    await world.run(minutes=3)
    old = names(world)
    world.drift()
    await world.thaw()
    await world.settles()
    assert (min(ready_counts(world)), old & names(world)) == (1, set())


@virtual
async def test_a_rollout_that_begins_on_an_expired_node_is_waited_for():
    world, _ = await expiring(m.deployment("web", 1, annotations=SLOW))
    await world.until(lambda: detached(world))
    roll_out(world)
    await world.settles()
    assert min(ready_counts(world)) == 1


@pytest.mark.parametrize(("other_pools", "fewest"), [([], 0), ([frozen_pool("other")], 1)])
@virtual
async def test_a_static_pool_at_its_limit_waits_for_a_successor_only_if_that_can_have_a_node(other_pools, fewest):
    static = frozen_pool("fixed", replicas=1, limits={"nodes": "1"}, template={"expireAfter": "10m"})
    world = Layout(static, settings=GATED)
    await world.run(minutes=2)
    world.apply(m.deployment("web", 1), *other_pools)
    await world.run(minutes=11)
    assert (min(ready_counts(world)), len(world.evictions), len(world.running())) == (fewest, 1, 1)
