"""A last Ready replica goes after its successor."""

import pytest

from nodesmith.api import keys
from nodesmith.api.annotations import RECENT_MOVES
from nodesmith.api.core.pods import workload_of
from nodesmith.api.kinds import DEPLOYMENT, NODE, NODE_POOL, POD, SERVICE
from nodesmith.kube.port import ApiError
from nodesmith.sim.cluster.kubelets import HOLDS_LOCK
from tests.support import manifests as m
from tests.support.controllers.availability import (
    FORBIDDEN,
    FREE,
    SLOW,
    detached,
    detachings,
    fleet,
    protect,
    ready_counts,
    refuse_patches,
    roll_out,
    rolling,
    single,
    stall_new_pods,
)
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, names, oversized
from tests.support.controllers.world import virtual


@pytest.mark.parametrize("pdb", [[], [m.pdb("web", maxUnavailable=1)]])
@virtual
async def test_a_single_replica_is_never_down_and_counts_as_one_move(pdb):
    world, big, _ = await single(*pdb)
    await world.settles()
    assert big not in names(world)
    assert (min(ready_counts(world)), detachings(world), world.launches, len(world.pods())) == (1, 1, 1, 1)
    assert not world.events("EvictedWithoutSuccessor")


@virtual
async def test_a_detaching_is_one_recent_move():
    world, _ = await oversized()
    await world.until(lambda: detached(world))
    pod, when = detached(world)[0], world.clock.now()
    await world.settles()
    forgotten = RECENT_MOVES.read(world.cluster.get(NODE_POOL, "default")).workloads[workload_of(pod)]
    assert (forgotten - when).total_seconds() == pytest.approx(86400, abs=10)


@virtual
async def test_a_critical_pod_outlasts_a_detached_one():
    critical = m.stateful_set("dns", 1, priorityClassName="system-cluster-critical")
    world = await fleet(m.deployment("web", 1), critical)
    world.cluster.timings.pod_stop = 20
    world.drift()
    await world.thaw()
    await world.settles()
    assert (detachings(world), len(world.evictions)) == (1, 2)


@virtual
async def test_the_old_pod_waits_for_min_ready_seconds():
    deployment = m.deployment("web", 1)
    deployment["spec"]["minReadySeconds"] = 900
    world = await rolling(deployment)
    await world.until(lambda: detached(world))
    await world.run(seconds=900)
    assert detached(world)
    await world.settles()
    assert (detached(world), world.rollbacks) == ([], [])


@virtual
async def test_where_it_cannot_be_detached_the_event_says_why():
    deployment = m.deployment("web", 1)
    deployment["spec"]["strategy"] = {"type": "Recreate"}
    world = await rolling(deployment)
    await world.settles()
    (event,) = world.events("EvictedWithoutSuccessor")
    assert event.endswith("since its Deployment's strategy is Recreate")
    assert (detachings(world), len(world.evictions)) == (0, 1)


@pytest.mark.parametrize(
    ("limit", "replicas", "where", "freed"),
    [
        ({"minAvailable": 1}, 1, "nowhere", False),
        ({"minAvailable": 1}, 1, "pool", True),
        ({"maxUnavailable": 0}, 1, "pool", False),
        ({"maxUnavailable": 0}, 3, "pdb", True),
        ({"minAvailable": "100%"}, 1, "pdb", True),
    ],
)
@virtual
async def test_an_opt_in_frees_a_pinned_node_with_no_replica_down(limit, replicas, where, freed):
    pdb = m.pdb("web", **limit)
    pdb["metadata"]["annotations"] = {keys.SUCCESSOR_FIRST: "true"} if where == "pdb" else {}
    pool = frozen_pool(settings=FREE | ({"successor-first": "true"} if where == "pool" else {}))
    world, big = await oversized(pool, pdb, pod=m.deployment("web", replicas))
    await world.settles()
    assert (big not in names(world), detachings(world)) == (freed, replicas * freed)
    assert min(ready_counts(world)) == replicas


@virtual
async def test_a_successor_that_never_starts_leaves_the_old_pod_serving_and_is_remembered():
    world, big = await oversized(frozen_pool(settings=FREE))
    stall_new_pods(world)
    await world.until(lambda: detached(world) and len(world.pods()) == 2)
    old, successor = sorted(world.pods(), key=lambda pod: not pod.ready)
    await world.run(minutes=11)
    (rollback,) = world.rollbacks
    assert (rollback["cause"], successor.key in rollback["why"]) == ("SuccessorNotReady", True)
    assert [(pod.key, bool(pod.controller)) for pod in world.pods()] == [(old.key, True)]
    await world.restart()
    await world.settles(minutes=120)
    assert (big in names(world), detachings(world), min(ready_counts(world))) == (True, 1, 1)
    assert "SuccessorNotReady" in world.staying()

    world.drift()
    await world.until(lambda: big not in names(world))
    assert detachings(world) == 1
    assert "an earlier successor did not become Ready" in world.events("EvictedWithoutSuccessor")[0]


@virtual
async def test_pods_that_hold_locks_cost_a_roll_one_try_and_do_not_halt_it():
    world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
    for number, node in enumerate(await world.add_nodes(*["s4"] * 5)):
        await world.place(node, m.deployment(f"leader-{number}", 1, "3", annotations={HOLDS_LOCK: "true"}))
    old = names(world)
    world.drift()
    await world.thaw()
    await world.settles(minutes=60)
    assert (old & names(world), world.events("RollHalted"), len(world.running())) == (set(), [], 5)
    assert detachings(world) == len(world.events("EvictedWithoutSuccessor")) == 5


@pytest.mark.parametrize(
    ("change", "pods"),
    [
        (lambda world: world.cluster.pause("", None), 1),
        (roll_out, 1),
        (protect, 1),
        (lambda world: world.scale("web", 0), 0),
        (lambda world: world.delete(DEPLOYMENT, "default/web"), 0),
    ],
)
@virtual
async def test_a_pod_that_is_no_longer_wanted_detached_is_put_back_or_ended(change, pods):
    world, _, _ = await single()
    change(world)
    await world.run(seconds=10)
    assert not detached(world)
    await world.settles()
    assert len(world.pods()) == pods
    assert not pods or min(ready_counts(world)) == 1


@pytest.mark.parametrize("down_seconds", [1, 1200])
@pytest.mark.parametrize("moment", ["before", "after"])
@virtual
async def test_a_kill_at_the_patch_leaks_nothing_and_takes_nothing_down(moment, down_seconds):
    world, big = await oversized(frozen_pool(settings=FREE), pod=m.deployment("web", 1, "1", annotations=SLOW))
    hooks = getattr(world.network, moment)

    def kill(request):
        if (request.verb, request.kind) == ("patch", POD):
            hooks.clear()
            world.checkers.suspend_deadlines()
            world.restart_soon(down_seconds=down_seconds)

    hooks.append(kill)
    await world.until(lambda: not hooks)
    await world.run(seconds=down_seconds + 1)
    world.checkers.resume_deadlines(restarted=True)
    await world.settles()
    assert big not in names(world)
    assert (min(ready_counts(world)), detachings(world), world.launches, len(world.pods())) == (1, 1, 1, 1)


@virtual
async def test_a_lost_reply_to_the_patch_is_one_detaching():
    world, big = await oversized()

    def lose(request):
        if (request.verb, request.kind) == ("patch", POD):
            raise ApiError("no reply")

    world.network.after.append(lose)
    await world.settles()
    assert (big in names(world), detachings(world), world.launches) == (False, 1, 1)


@virtual
async def test_without_the_right_it_says_so_once_and_evicts_until_that_is_granted():
    world = await fleet(m.deployment("web", 1), m.deployment("api", 1))
    refuse_patches(world, FORBIDDEN)
    world.drift()
    await world.thaw()
    await world.run(minutes=30)
    assert len([line for line in world.logs if "not allowed to patch pods" in line["event"]]) == 1
    assert ["may not patch pods" in event for event in world.events("EvictedWithoutSuccessor")] == [True, True]
    assert "patch pods" in world.cluster.get(NODE_POOL, "default").metadata.annotations[keys.CONTROLLER_STATUS]
    world.network.before.clear()
    await world.run(minutes=2)
    world.drift()
    await world.run(minutes=30)
    assert detachings(world) == 2


@virtual
async def test_a_patch_that_admission_refuses_does_not_hold_up_a_roll():
    world = await fleet(m.deployment("web", 1))
    refuse_patches(world, "admission webhook denied the request: labels are fixed")
    world.drift()
    await world.thaw()
    await world.run(minutes=5)
    assert "labels are fixed" in world.events("EvictedWithoutSuccessor")[0]
    assert not world.rollbacks


@virtual
async def test_a_pod_that_cannot_be_put_back_goes_after_its_successor():
    world, _, pod = await single()
    refuse_patches(world, FORBIDDEN)
    world.patch(NODE, pod.spec.node_name, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})
    await world.run(minutes=2)
    assert world.events("FailedPutBack")
    assert (detached(world), len(world.pods()), min(ready_counts(world))) == ([], 1, 1)


@pytest.mark.parametrize(("policy", "excluded"), [("Local", False), ("Cluster", True)])
@virtual
async def test_a_node_stays_in_the_load_balancers_while_only_it_can_take_a_services_traffic(policy, excluded):
    spec = {"selector": {"app": "web"}, "externalTrafficPolicy": policy}
    service = {"apiVersion": "v1", "kind": SERVICE.name, "metadata": {"name": "web"}, "spec": spec}
    world, big, _ = await single(service)
    await world.run(seconds=30)
    assert (keys.EXCLUDE_FROM_LOAD_BALANCERS in world.cluster.get(NODE, big).metadata.labels) == excluded


@virtual
async def test_a_bad_value_on_a_pod_or_pdb_gives_one_warning_each_and_the_default():
    bad, pdb = {keys.SUCCESSOR_FIRST: "off"}, m.pdb("web", maxUnavailable=1)
    pdb["metadata"]["annotations"] = bad
    world = await fleet(m.deployment("web", 1, annotations=bad), others=[pdb])
    assert ["'off' is not true or false" in event for event in world.events("InvalidSetting")] == [True, True]
    world.drift()
    await world.thaw()
    await world.until(lambda: detached(world))


@virtual
async def test_single_replicas_take_turns_for_a_quota_with_room_for_one_more():
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"pods": "6"}}}
    apps = [f"app-{number}" for number in range(5)]
    world = await fleet(*(m.deployment(app, 1, annotations={keys.START_TIME: "3m"}) for app in apps), others=[quota])
    await world.run(minutes=3)
    world.drift()
    await world.thaw()
    await world.settles()
    assert ([min(ready_counts(world, app)) for app in apps], detachings(world), world.rollbacks) == ([1] * 5, 5, [])


@virtual
async def test_a_pod_that_cannot_be_put_back_goes_once_its_replica_set_wants_none():
    world, _, _ = await single()
    refuse_patches(world, FORBIDDEN)
    world.context.store.do_without(DEPLOYMENT)
    world.network.lags[DEPLOYMENT] = 600
    world.scale("web", 0)
    await world.run(seconds=25)
    assert not world.pods()
