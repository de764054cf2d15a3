"""The hand-back, with the controller killed in the middle of its work."""

import itertools
import json
import re
from datetime import timedelta
from pathlib import Path

import pytest

from nodesmith.admin.handback import MarkRemover
from nodesmith.admin.pause import set_pause
from nodesmith.api import keys
from nodesmith.api.annotations import FAILURES_TO_HALT, FailedNode, RollRecord, encode
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.kinds import EVENT, NODE, NODE_CLAIM, NODE_POOL, PAUSE_CONFIG_MAP
from nodesmith.api.pause import Pause
from nodesmith.kube.port import ApiError, NotFound, Refused
from nodesmith.planning.rules.rolls import template_of
from nodesmith.sim.loop import run_virtual
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import WatchedNetwork, World, claim, virtual

SETTING = keys.OWN_PREFIX + "drain-timeout"
USERS_TAINT = {"key": "team", "value": "a", "effect": "PreferNoSchedule", "timeAdded": "2026-01-01T00:00:00Z"}
DISRUPTED = {"key": keys.DISRUPTED, "effect": "NoSchedule"}
FENCE = {"key": keys.FENCE, "effect": "PreferNoSchedule"}
BAR = {"key": keys.FENCE, "effect": "NoSchedule"}


async def hand_back(world, hook=None, **options):
    def no_ec2(request):
        if request.kind is EC2_NODE_CLASS:
            raise NotFound("the server could not find the requested resource", 404)

    network = WatchedNetwork()
    network.before += filter(None, (no_ec2, hook))
    work = MarkRemover(world.cluster.client(network=network), **options)
    return {one.object: one.marks async for one in work.run()}, network.writes, list(work.notices(world.clock.now()))


def bodies(world):
    server = world.cluster.server
    return [server.body(kind, key) for kind in (NODE, NODE_CLAIM, NODE_POOL) for key in sorted(server.all(kind))]


def assert_clean(world):
    assert set(re.findall(r"nodesmith[^\"]*", json.dumps(bodies(world)))) == {SETTING}
    for node in world.nodes:
        owner = next((one for one in world.claims if one.status.provider_id == node.spec.provider_id), None)
        if owner and not owner.deleting:
            assert keys.DISRUPTED not in [taint.key for taint in node.spec.taints]
            assert keys.EXCLUDE_FROM_LOAD_BALANCERS not in node.metadata.labels
            assert owner.status.condition("DisruptionReason") is None


async def rolling():
    world = Layout(
        frozen_pool("default", m.among(keys.INSTANCE_TYPE, "s4"), after="Never", settings={"drain-timeout": "5m"})
    )
    for number, node in enumerate(await world.add_nodes(*["s4"] * 6)):  # so many that some are fenced
        await world.place(node, m.deployment(f"app-{number}", 1, "1"))
    world.drift()
    await world.thaw({"nodes": "1"})
    return world


async def killed_in_a_roll(nth):
    world, writes = await rolling(), itertools.count(1)

    def strike(request):
        if request.writes and request.kind is not EVENT and next(writes) == nth:
            world._operator_task.cancel()

    world.network.after.append(strike)
    await world.run(minutes=2)
    await world.kill()
    before = bodies(world)
    foreseen, sent, _ = await hand_back(world, dry_run=True)
    assert (sent, bodies(world)) == ([], before)
    assert (await hand_back(world))[0] == foreseen
    assert_clean(world)
    assert (await hand_back(world))[:2] == ({}, [])
    return {mark for marks in foreseen.values() for mark in marks}


def test_wherever_the_controller_died_nothing_of_ours_is_left():
    seen = set().union(*(run_virtual(killed_in_a_roll(nth)) for nth in range(1, 22)))
    taints = {f"taint {keys.DISRUPTED}", f"taint {keys.FENCE}", f"label {keys.EXCLUDE_FROM_LOAD_BALANCERS}"}
    records = {f"annotation {key}" for key in (keys.MOVE, keys.REPLACES, keys.PLANNED_FOR, keys.TAKEOVER)}
    assert seen >= taints | records | {"condition DisruptionReason"}


async def evicting():
    world = await rolling()
    await world.until(lambda: any(keys.EXCLUDE_FROM_LOAD_BALANCERS in node.metadata.labels for node in world.nodes))
    await world.kill()
    return world


@pytest.mark.parametrize("nth", range(1, 6))
@virtual
async def test_a_hand_back_that_broke_off_is_finished_by_the_next(nth):
    world, writes = await evicting(), itertools.count(1)

    def fail(request):
        if request.writes and next(writes) == nth:
            raise ApiError("the connection broke")

    with pytest.raises(ApiError):
        await hand_back(world, fail)
    await hand_back(world)
    assert_clean(world)


@virtual
async def test_a_taint_that_is_added_meanwhile_survives():
    world = await evicting()
    source = next(node.name for node in world.nodes if keys.EXCLUDE_FROM_LOAD_BALANCERS in node.metadata.labels)

    def meddle(request):
        taints = world.cluster.server.body(NODE, source)["spec"]["taints"] if request.key == source else [USERS_TAINT]
        if USERS_TAINT not in taints:
            world.patch(NODE, source, {"spec": {"taints": [*taints, USERS_TAINT]}})

    await hand_back(world, meddle)
    assert world.cluster.server.body(NODE, source)["spec"]["taints"] == [USERS_TAINT]


@virtual
async def test_a_live_karpenter_keeps_the_marks_that_may_be_its_own():
    world = await evicting()
    cleaned, _, _ = await hand_back(world, karpenter_is_live=True)
    marks = {mark for marks in cleaned.values() for mark in marks}
    assert f"label {keys.EXCLUDE_FROM_LOAD_BALANCERS}" in marks
    assert not marks & {f"taint {keys.DISRUPTED}", "condition DisruptionReason"}


@virtual
async def test_for_a_karpenter_that_comes_unasked_only_what_it_would_never_remove_goes():
    world = await evicting()
    canary = claim("canary", nodeClassRef=m.CLASS_REF | {"group": "nodesmith.dev"})
    world.apply(canary, {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "canary"}})
    world.cluster.server.patch(NODE_CLAIM, "canary", {"status": {"providerID": "c"}}, "test", status=True)
    world.patch(NODE, "canary", {"spec": {"providerID": "c", "taints": [FENCE]}})
    work = MarkRemover(world.cluster.client(), karpenter_is_live=True)
    marks = {mark async for one in work.make_way() for mark in one.marks}
    assert marks == {f"taint {keys.FENCE}", f"label {keys.EXCLUDE_FROM_LOAD_BALANCERS}", f"annotation {keys.DETACHED}"}
    assert [node.name for node in world.nodes if keys.FENCE in [taint.key for taint in node.spec.taints]] == ["canary"]


@pytest.mark.parametrize("asked", [True, False])
@virtual
async def test_a_pool_stops_showing_a_pause_that_karpenter_will_not_heed(asked):
    world = World()
    world.cluster.pause()
    await world.run(seconds=5)
    await world.kill()
    api = world.cluster.client()
    before = (await api.get(NODE_POOL, "default")).status.conditions
    work = MarkRemover(api)
    marks = [mark async for one in (work.run() if asked else work.make_way()) for mark in one.marks]
    assert "condition Paused" in marks
    assert (await api.get(NODE_POOL, "default")).status.conditions == tuple(c for c in before if c.type != "Paused")


@pytest.mark.parametrize("fence", [FENCE, BAR])
@virtual
async def test_marks_that_no_move_of_ours_made_stay(fence):
    world = World(claim("a"), pool=None)
    await world.run(minutes=1)
    await world.kill()
    (node,) = world.nodes
    labels = {keys.EXCLUDE_FROM_LOAD_BALANCERS: "karpenter"}
    world.patch(NODE, node.name, {"spec": {"taints": [DISRUPTED, fence]}, "metadata": {"labels": labels}})
    assert (await hand_back(world))[0] == {f"node/{node.name}": [f"taint {keys.FENCE}"]}
    assert world.cluster.server.body(NODE, node.name)["spec"]["taints"] == [DISRUPTED]


@virtual
async def test_the_condition_that_karpenter_does_not_know_goes():
    world = World(claim("a"), pool=None)
    await world.run(minutes=1)
    world.patch(NODE, world.nodes[0].name, {"spec": {"taints": [{"key": "agent", "effect": "NoSchedule"}]}})
    await world.run(seconds=1)
    await world.kill()
    others = [one for one in world.claims[0].status.conditions if one.type != "UndeclaredTaints"]
    assert (await hand_back(world))[0] == {"nodeclaim/a": ["condition UndeclaredTaints"]}
    assert list(world.claims[0].status.conditions) == others


@virtual
async def test_it_names_the_claims_that_karpenter_will_not_simply_carry_on_with():
    world = World(pool=None)
    await world.kill()
    world.apply(claim("canary", nodeClassRef=m.CLASS_REF | {"group": "nodesmith.dev"}), claim("new"))
    canary, new = (await hand_back(world))[2]
    assert ("canary is a canary's" in canary, "new is not launched yet" in new) == (True, True)


@virtual
async def test_it_names_the_pools_that_only_nodesmith_holds_still():
    world = World(m.pool("halted"), m.pool("paused"), m.pool("resumed"), pool=None)
    await world.kill()
    api, now = world.cluster.client(), world.clock.now()
    failures = (FailedNode("a", "", "a pod crashed"),) * FAILURES_TO_HALT
    roll = RollRecord(1, template_of(await api.get(NODE_POOL, "halted")), 1, failures)
    world.patch(NODE_POOL, "halted", {"metadata": {"annotations": {keys.ROLL: encode(roll)}}})
    await set_pause(api, "paused", Pause(1, "ann", now))
    await set_pause(api, "resumed", Pause(1, "ann", now, now - timedelta(seconds=1)))
    cleaned, _, (halted, paused) = await hand_back(world)
    assert cleaned == {"nodepool/halted": [f"annotation {keys.ROLL}"]}
    assert halted.startswith("the roll of nodepool halted is halted")
    assert paused.endswith("give nodepool paused a budget of 0 nodes before it starts")

    def deny(request):
        if request.kind is PAUSE_CONFIG_MAP:
            raise Refused("forbidden", 403)

    assert await hand_back(world, deny) == ({}, [], [])


def test_every_key_of_ours_is_either_removed_or_the_users():
    ours = {key for key in vars(keys).values() if isinstance(key, str) and key.startswith(keys.OWN_PREFIX)}
    users = {keys.MOVED_BY_OPERATOR, keys.START_TIME, keys.RUN_TIME, keys.SUCCESSOR_FIRST, keys.STANDS_FOR}
    assert ours - set(keys.STATE_ANNOTATIONS) == {keys.OWN_PREFIX, keys.FENCE, keys.DETACHED, *users}


def test_the_manual_names_every_annotation_that_is_removed():
    page = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.startswith("| The annotation")]
    named = {keys.OWN_PREFIX + name for row in rows for name in re.findall(r"`(.+?)`", row)}
    assert named == {*keys.STATE_ANNOTATIONS, keys.DETACHED}
