"""Workloads stay up through moves and expiry: replicas go one after another, and a last one after its successor."""

import msgspec
import pytest

from nodesmith.api import keys
from nodesmith.api.annotations import FAILED_SUCCESSORS, RECENT_MOVES
from nodesmith.api.core.pods import workload_of
from nodesmith.api.kinds import DEPLOYMENT, NODE, NODE_CLAIM, NODE_POOL, POD, SERVICE
from nodesmith.controllers.nodeclaim.writes import note_interruption
from nodesmith.kube.port import ApiError, Refused
from nodesmith.planning.rules.detached import has_record, putting_back
from nodesmith.sim.cluster.kubelets import HOLDS_LOCK
from tests.support import manifests as m
from tests.support.controllers.gates import GATED
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, names, oversized
from tests.support.controllers.world import virtual

SLOW = {keys.START_TIME: "60s"}
FREE = {"eviction-price": "0"}
FORBIDDEN = 'pods "x" is forbidden: User "nodesmith" cannot patch resource "pods" in API group "" in the namespace "x"'


def ready_counts(world, app="web"):
    """How many of its pods were Ready after each change, from the moment that they were most."""
    ready, counts = set(), []
    for _, change in world.changes:
        if change.kind is POD and (pod := change.new or change.old).metadata.labels["app"] == app:
            (ready.add if change.new and pod.ready and not pod.deleting else ready.discard)(pod.metadata.uid)
            counts.append(len(ready))
    wanted = world.cluster.get(DEPLOYMENT, f"default/{app}")
    return counts[counts.index(wanted.spec.replicas if wanted else max(counts)) :]


def detached(world):
    return [pod for pod in world.pods() if has_record(pod)]


def detachings(world):
    changes = (change for _, change in world.changes if change.kind is POD and change.old and change.new)
    return sum(bool(change.new.detached_from and not change.old.detached_from) for change in changes)


async def fleet(*workloads, nodes=1, others=(), settings=None, **pool):
    """So many s4, each with its share of the workloads' replicas."""
    world = Layout(frozen_pool("default", settings=settings, **{"after": "Never"} | pool), *others)
    for number, node in enumerate(await world.add_nodes(*["s4"] * nodes), 1):
        shares = ({"replicas": own["spec"]["replicas"] * number // nodes} for own in workloads)
        await world.place(
            node, *(own | {"spec": own["spec"] | share} for own, share in zip(workloads, shares, strict=True))
        )
    await world.run(seconds=70)
    return world


async def rolling(*workloads, **options):
    world = await fleet(*workloads, **options)
    world.drift()
    await world.thaw()
    return world


async def single(*manifests, **options):
    """The replacement of an s16 has begun, and its one pod has been detached."""
    pool = frozen_pool(settings=FREE)
    world, big = await oversized(pool, *manifests, pod=m.deployment("web", 1, "1", annotations=SLOW, **options))
    await world.until(lambda: detached(world))
    return world, big, detached(world)[0]


def stall_new_pods(world):
    """From now on no pod becomes Ready."""
    world.cluster.timings.pod_start = 10**9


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
async def test_a_restart_does_not_forget_a_sibling_whose_successor_is_held_up():
    world, _ = await expiring(m.deployment("web", 2))
    admit = world.cluster.webhooks.refuse()
    await world.until(lambda: world.evictions)
    await world.restart(down_seconds=1)
    await world.run(seconds=20)
    assert (len(world.evictions), detachings(world)) == (1, 0)
    admit()
    await world.until(lambda: len(world.evictions) == 2)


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


def roll_out(world):
    world.patch(DEPLOYMENT, "default/web", {"spec": {"template": {"metadata": {"annotations": {"v": "2"}}}}})


def protect(world):
    world.patch(POD, detached(world)[0].key, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})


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


def refuse_patches(world, message):
    def refuse(request):
        if (request.verb, request.kind) == ("patch", POD):
            raise Refused(message, 403)

    world.network.before.append(refuse)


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


async def expiring(workload, grace=None):
    """Its one node has just expired. New ones last."""
    template = {"expireAfter": "5m"} | ({"terminationGracePeriod": grace} if grace else {})
    world = await fleet(workload, template=template)
    world.edit_pool("default", {"template": {"spec": {"expireAfter": "Never"}}})
    await world.run(seconds=60)
    return world, world.claims[0]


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
async def test_a_stateful_set_that_makes_its_pods_in_turn_still_loses_only_a_quarter():
    workload = m.stateful_set("web", 12, annotations={keys.START_TIME: "3m"})
    world = Layout(frozen_pool(after="Never", template={"expireAfter": "40m"}))
    await world.add_nodes("s4")
    world.apply(workload)
    world.edit_pool("default", {"template": {"spec": {"expireAfter": "Never"}}})
    await world.run(minutes=90)
    assert (min(ready_counts(world)), len(world.evictions), len(world.running())) == (9, 12, 12)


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


@virtual
async def test_a_pod_that_cannot_be_put_back_goes_once_its_replica_set_wants_none():
    world, _, _ = await single()
    refuse_patches(world, FORBIDDEN)
    world.context.store.do_without(DEPLOYMENT)
    world.network.lags[DEPLOYMENT] = 600
    world.scale("web", 0)
    await world.run(seconds=25)
    assert not world.pods()


@pytest.mark.parametrize(("other_pools", "fewest"), [([], 0), ([frozen_pool("other")], 1)])
@virtual
async def test_a_static_pool_at_its_limit_waits_for_a_successor_only_if_that_can_have_a_node(other_pools, fewest):
    static = frozen_pool("fixed", replicas=1, limits={"nodes": "1"}, template={"expireAfter": "10m"})
    world = Layout(static, settings=GATED)
    await world.run(minutes=2)
    world.apply(m.deployment("web", 1), *other_pools)
    await world.run(minutes=11)
    assert (min(ready_counts(world)), len(world.evictions), len(world.running())) == (fewest, 1, 1)
