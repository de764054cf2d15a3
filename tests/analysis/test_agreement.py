"""`plan` and `explain`, given only a dump, say what the running controller does."""

import json
from collections import Counter
from random import Random

import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.subjects import ExplainSubject, find_subject
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import keys, kinds
from nodesmith.api.annotations import DETACHED
from nodesmith.inputs import load
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from nodesmith.sim.cluster.kubelets import READY_TIME
from nodesmith.sim.loop import run_virtual
from nodesmith.sim.scheduler.scheduler import REFUSED_FOR
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout
from tests.support.controllers.moves import oversized
from tests.support.controllers.world import World, virtual
from tests.support.faults.layout import RandomClusterLayout
from tests.support.faults.trace import RunTrace
from tests.support.faults.users import RandomUserActions
from tests.support.sim.simulating import write_small_catalogue

SEEDS, STOPS = range(20), 12
FORMS = ["dump", "snapshot", "anonymous"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dumps")


def dumped(world, folder, form="dump"):
    """The cluster as `plan` loads it. The kubelets' heartbeats give a dump its time."""
    server, wanted = world.cluster.server, (*kinds.WATCHED, world.cloud.class_kind)
    items = json.loads(json.dumps([server.body(kind, key) for kind in wanted for key in server.all(kind)]))
    for node in (item for item in items if item["kind"] == "Node"):
        node["status"]["conditions"][0]["lastHeartbeatTime"] = server.timestamp()
    (path := folder / "dump.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    source = load([path], catalogue=write_small_catalogue(folder))
    if form != "dump":
        path.write_bytes(b"".join(snapshot_lines(source, anonymize=form == "anonymous")))
        assert form == "snapshot" or not any(node.name in path.read_text() for node in world.nodes)
        source = load([path])
    return source.cluster


def codes(reasons):
    return {why.code for why in reasons}


async def replacing(*manifests, replicas=1):
    """A move has just launched a small replacement for a large node."""
    world, big = await oversized(*manifests, pod=m.deployment("web", replicas, "500m"))
    await world.until(lambda: world.launches)
    return world, big


@pytest.mark.parametrize("form", FORMS)
@virtual
async def test_the_replacement_of_a_move_that_waits_on_a_pdb_stays(folder, form):
    world, _ = await replacing(m.pdb("web", maxUnavailable=1))
    world.apply(m.pdb("web", maxUnavailable=0))
    await world.run(minutes=3)
    assert (world.staying(), world.evictions) == ({"Draining", "HeldForMove"}, [])
    plan = make_plan(dumped(world, folder, form), Policy())
    assert (plan.moves, plan.later) == ([], [])
    assert {code for node in plan.nodes for code in codes(node.reasons)} == world.staying()
    assert any("moves are under way for 1 of the nodes" in notice for notice in plan.notices)
    items = make_explanation(dumped(world, folder, form), Policy()).items
    found = {item.instance_type: (codes(item.reasons), item.load.pods) for item in items[:2]}
    assert found == {"s16": ({"Draining"}, 1), "s2": ({"HeldForMove"}, 0)}


@pytest.mark.parametrize("form", FORMS)
@virtual
async def test_a_move_that_waits_for_a_successor_is_seen_through_past_its_pdb(folder, form):
    web = m.deployment("web", 1, "500m", annotations={keys.SUCCESSOR_FIRST: "true", READY_TIME: "2m"})
    world, _ = await oversized(m.pdb("web", minAvailable=1), pod=web)
    await world.until(lambda: any(pod.detached_from for pod in world.pods()))
    await world.run(seconds=30)
    plan, cluster = make_plan(dumped(world, folder, form), Policy()), dumped(world, folder, form)
    (old,) = (state.pod for state in cluster.pods.all.values() if state.pod.detached_from)
    (item,) = make_explanation(cluster, Policy(), ExplainSubject("pod", old.key)).items
    assert (codes(item.reasons), item.reasons[1].until) == ({"Bound", "ReplicaStarting"}, DETACHED.read(old).deadline)
    await world.settles()
    assert (plan.launches, plan.moves, plan.blockers) == ([], [], [])
    assert [(n.instance_type, n.settled.pods) for n in plan.nodes if n.settled] == [(*world.fleet, 1)] == [("s2", 1)]


@virtual
async def test_a_plan_ends_where_the_running_move_does(folder):
    world, _ = await replacing()
    await world.run(seconds=10)
    plan = make_plan(dumped(world, folder), Policy())
    await world.settles()
    assert (plan.launches, plan.moves) == ([], [])
    assert [node.instance_type for node in plan.nodes if node.settled] == world.fleet == ["s2"]


@pytest.mark.parametrize("form", FORMS)
@virtual
async def test_no_node_is_planned_for_a_pod_that_the_scheduler_keeps_refusing(folder, form):
    world = World(m.pod("odd", annotations={REFUSED_FOR: "NoLicence"}))
    await world.run(minutes=9)
    assert world.claims == []
    plan = make_plan(dumped(world, folder, form), Policy())
    assert (plan.launches, [codes(pod.reasons) for pod in plan.unschedulable]) == ([], [{"SchedulerRefuses"}])
    if form == "dump":
        assert world.events("FailedScheduling") == [f"No node is launched: {plan.unschedulable[0].reasons[0].message}"]
    world.delete(kinds.POD, "default/odd")
    await world.run(seconds=10)
    assert keys.CONTROLLER_STATUS not in world.cluster.get(kinds.NODE_POOL, "default").metadata.annotations


@pytest.mark.parametrize("edit", [{"consolidationPolicy": "WhenEmpty"}, {"consolidateAfter": "Never"}])
@virtual
async def test_a_pool_that_stops_consolidating_while_a_replacement_boots_loses_no_pod(edit):
    world, big = await replacing()
    world.edit_pool("default", {"disruption": edit})
    await world.run(minutes=10)
    assert [line["why"] for line in world.rollbacks] == ["nodepool default no longer lets Underutilized nodes go"]
    assert (world.evictions, world.running("web")[0].spec.node_name) == ([], big)


@pytest.mark.parametrize("change", ["policy", "annotation", "lost replacement"])
@virtual
async def test_a_plan_rolls_back_the_recorded_move_that_the_next_controller_would(folder, change):
    world, big = await replacing()
    await world.kill()
    if change == "policy":
        world.edit_pool("default", {"disruption": {"consolidationPolicy": "WhenEmpty"}})
    elif change == "annotation":
        world.patch(kinds.NODE, big, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})
    else:
        replacement = next(claim for claim in world.claims if claim.status.node_name != big)
        world.patch(kinds.NODE_CLAIM, replacement.name, {"metadata": {"finalizers": None}})
        world.delete(kinds.NODE_CLAIM, replacement.name)
    await world.run(minutes=5)
    plan, items = make_plan(dumped(world, folder), Policy()), make_explanation(dumped(world, folder), Policy()).items
    world.start()
    await world.run(minutes=15)
    stays = any(node.settled for node in plan.nodes if node.name == big)
    assert (plan.launches, stays) == ([], "s16" in world.fleet) == ([], change != "lost replacement")
    assert "Draining" not in {code for item in items for code in codes(item.reasons)}


@pytest.mark.parametrize("by_operator", [True, False])
@virtual
async def test_a_pod_is_either_to_be_evicted_or_blocked_by_its_pdb(folder, by_operator):
    pod = m.stateful_set("db", 1, "1", annotations={keys.MOVED_BY_OPERATOR: str(by_operator).lower()})
    world = Layout(m.pdb("db", maxUnavailable=0))
    await world.place(*await world.add_nodes("s16"), pod)
    await world.run(minutes=2)
    await world.kill()
    await world.thaw()
    cluster = dumped(world, folder)
    (item,) = make_explanation(cluster, Policy(), find_subject(cluster, "pod/default/db-0")).items
    assert ("is to be evicted" in item.summary, "PdbNeverAllows" in codes(item.reasons)) == (
        by_operator,
        not by_operator,
    )


async def stops(seed, folder):
    """Runs a random cluster with random edits, and yields it at arbitrary moments, soon after an edit or a move."""
    random, layout = Random(seed), RandomClusterLayout(Random(f"layout {seed}"), steady=False)
    (empty := folder / "class.json").write_text(json.dumps(m.node_class()))
    types = load([empty], catalogue=write_small_catalogue(folder)).catalogue.types
    world = World(*layout.manifests[1:], types=types, seed=seed)
    users = RandomUserActions(world.cluster, layout, random, RunTrace(world.cluster))
    await world.run(minutes=2)
    for _ in range(STOPS):
        users.act()
        for _ in range(random.choice([0, 1, random.randint(2, 90), random.randint(2, 90)])):
            await world.run(seconds=1)
            if (
                any(keys.MOVE in c.metadata.annotations and not c.deleting for c in world.claims)
                and random.random() < 0.1
            ):
                break
        await world.run(seconds=random.random())
        await world.until(lambda: has_caught_up(world))
        yield world


def has_caught_up(world):
    """Whether the controller's watches have shown it all that a dump would hold."""

    def versions(objects):
        return {obj.key: obj.metadata.resource_version for obj in objects}

    store = world.context.store
    return all(versions(store.all(kind)) == versions(world.cluster.all(kind)) for kind in store.kinds)


def controllers_answer(cluster, policy, observed):
    return observed, plan_provisioning(cluster, policy, observed), plan_disruption(cluster, policy, observed)


async def compare(world, folder, seen):
    observed, provisioning, disruption = await world.operator.model.plan(controllers_answer)
    cluster = dumped(world, folder)
    plan = make_plan(cluster, Policy(), steps=1)
    nodes = {item.name: item for item in make_explanation(cluster, Policy()).items if hasattr(item, "going")}

    launches = sorted(tuple(launch.offering) for launch in provisioning.launches)
    assert sorted((one.instance_type, one.zone, one.capacity_type) for one in plan.launches) == launches
    draining = {node.name for move in observed.moves for node in move.sources if not node.shape.leaving}
    assert {name for name, item in nodes.items() if "Draining" in codes(item.reasons)} == draining
    seen.update({"launching": bool(launches), "in mid-move": bool(draining)})
    seen["evicting"] += any(move.evicting for move in observed.moves)

    # No dump shows a pod that is gone, nor how far a roll has ramped up.
    ramping = any("RollRamping" in codes(reasons) for reasons in disruption.reasons.values())
    if ramping or any(move.awaiting_successor for move in observed.moves):
        assert any("nly the controller knows" in notice for notice in plan.notices)
        return
    # Of several empty nodes that could hold a moving pod's place, the first to have joined does. A dump's times are
    # whole seconds, and may not tell which that was.
    empty = [codes(reasons) for node, reasons in disruption.reasons.items() if not node.workloads]
    if observed.absent_pods or (draining and len(empty) > 1 and any("HeldForPod" in own for own in empty)):
        return
    going = {node.name for move in disruption.moves for node in move.sources}
    assert {name for move in plan.moves for name in move.remove} == going
    assert {name for name, item in nodes.items() if item.going} == going
    for one in plan.waiting:
        assert one.reason.code in codes(nodes[one.node].reasons), one.node
        seen["waiting"] += 1
    for node, reasons in disruption.reasons.items():
        # Of a drifted node, explain leaves out why consolidation does not take it. It names a budget that only the
        # new moves fill where it finds no other reason.
        given = codes(reasons[:1] if node.claim.status.is_true("Drifted") else reasons)
        assert given - ({"BudgetInUse"} if going else set()) <= codes(nodes[node.name].reasons), node.name
        seen.update(given)
    seen.update({"compared in full": 1, "starting a move": bool(going)})


def test_plan_and_explain_agree_with_the_controller_at_any_moment(folder):
    seen = Counter()

    async def play(seed):
        async for world in stops(seed, folder):
            try:
                await compare(world, folder, seen)
            except AssertionError as error:
                error.add_note(f"seed {seed}, after {world.seconds:.1f} s")
                raise

    for seed in SEEDS:
        run_virtual(play(seed))
    assert seen["compared in full"] >= 0.85 * len(SEEDS) * STOPS, seen
    assert seen["in mid-move"] >= 15, seen
    assert all(seen[what] for what in ("launching", "starting a move", "evicting", "HeldForMove", "HeldForPod")), seen


@pytest.mark.parametrize("seed", range(3))
@virtual
async def test_they_agree_on_the_nodes_that_wait_as_workloads_shrink_and_grow(folder, seed):
    random, seen = Random(seed), Counter()
    small = m.among(keys.INSTANCE_TYPE, "s2", "s4"), m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND)
    world = World(m.pool("default", *small, settings={"eviction-price": "0.15"}), seed=seed)
    for most in (12, 6, 9, 4):
        world.apply(*(m.deployment(app, random.randint(most // 2, most), "600m") for app in ("web", "api", "db")))
        for _ in range(4):
            await world.run(seconds=random.randint(40, 400))
            await world.until(lambda: has_caught_up(world))
            await compare(world, folder, seen)
    assert all(seen[what] for what in ("NotYetWorthMoving", "waiting")), seen
