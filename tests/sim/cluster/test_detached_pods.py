"""What the simulated cluster does when a pod is taken from its ReplicaSet, as Kubernetes 1.34.3 was seen to."""

from asyncio import sleep
from datetime import timedelta

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import TEMPLATE_HASH
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET
from nodesmith.api.unstructured import merged
from nodesmith.files.errors import InputError
from nodesmith.inputs.workloads import SHAPE_ONLY
from nodesmith.kube.port import EvictionBlocked, Refused, if_unchanged
from nodesmith.planning.rules.detached import detaching, putting_back
from nodesmith.report.simulation import as_text
from nodesmith.sim.cluster.kubelets import HOLDS_LOCK
from nodesmith.sim.loop import run_virtual
from nodesmith.sim.timeline import TimelineRecorder
from tests.sim.world import World, node, priority_class
from tests.support.controllers.layouts import Layout
from tests.support.controllers.world import virtual
from tests.support.manifests import deployment, pdb, pool
from tests.support.sim.simulating import run, scenario

WEB = "default/web"


async def serving(*more, replicas=1, **options):
    world = World()
    world.apply(node("a"), deployment("web", replicas, **options), *more)
    await sleep(60)
    return world


async def detach(world):
    pod = world.pods("web")[0]
    meta = detaching(pod, world.get(DEPLOYMENT, WEB), 1, world.clock.now(), timedelta(minutes=10))
    return await world.client().patch(kinds.POD, pod.key, if_unchanged(pod, metadata=meta))


async def put_back(world, pod):
    await world.client().patch(kinds.POD, pod.key, {"metadata": putting_back(world.pod(pod.name))})


def owners_in_a_dump(whole, how):
    """The whole Deployment, a snapshot's outline of it, or none."""
    outline = merged(whole, {"metadata": {"annotations": {SHAPE_ONLY: "true"}}})
    outline["spec"] = whole["spec"] | {"template": {}}
    return {"whole": [whole], "outline": [outline], "none": []}[how]


def dumped(world, how):
    """A new cluster from this one's pods."""
    copy, owners = World(seed=1), owners_in_a_dump(world.server.body(DEPLOYMENT, WEB), how)
    copy.apply(node("a"), *owners, *world.server.table(kinds.POD).bodies.values())
    return copy


def quota(hard, **spec):
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard, **spec}}


@pytest.mark.parametrize("how", ["live", "whole", "outline"])
@pytest.mark.parametrize("seconds", [0, 1, 10])
@virtual
async def test_a_detached_pod_gets_a_successor_which_goes_when_the_pod_is_put_back(how, seconds):
    world = await serving()
    if how != "live":
        world = dumped(world, how)
        await sleep(120)
    old = await detach(world)
    await sleep(seconds)
    assert [pod.ready for pod in world.pods()] == {0: [True], 1: [True, False], 10: [True, True]}[seconds]
    await put_back(world, old)
    await sleep(10)
    assert [(pod.name, pod.controller.kind) for pod in world.pods()] == [(old.name, "ReplicaSet")]
    world.delete(kinds.POD, old.key)
    await sleep(10)
    assert [keys.DETACHED in pod.metadata.annotations for pod in world.pods()] == [False]


@pytest.mark.parametrize("how", ["whole", "outline", "none"])
@pytest.mark.parametrize("has_successor", [False, True])
@virtual
async def test_a_pod_that_is_detached_in_a_dump_has_one_successor_and_can_be_put_back(how, has_successor):
    world = await serving()
    old = await detach(world)
    if has_successor:
        await sleep(1)
    world = dumped(world, how)
    await sleep(1)
    assert [pod.ready for pod in world.pods()] == [True, False]
    await put_back(world, old)
    await sleep(10)
    assert [pod.name for pod in world.pods()] == [old.name]


@virtual
async def test_a_replica_set_releases_and_adopts_by_its_selector():
    world = await serving()
    (old,) = world.pods()
    for value, owners, pods in ((None, [], 2), (old.metadata.labels[TEMPLATE_HASH], ["ReplicaSet"], 1)):
        await world.client().patch(kinds.POD, old.key, {"metadata": {"labels": {TEMPLATE_HASH: value}}})
        await sleep(1)
        assert [owner.kind for owner in world.pod(old.name).metadata.owner_references] == owners
        assert len(world.pods()) == pods


@virtual
async def test_a_detached_pod_outlives_a_rollout_and_a_scale_to_zero_but_not_its_deployment():
    world = await serving()
    old = await detach(world)
    world.restart("web")
    await sleep(1)
    found = world.get(DEPLOYMENT, WEB)
    assert found.status.observed_generation == found.metadata.generation == 2
    await sleep(20)
    world.scale("web", 0)
    await sleep(1)
    assert [pod.name for pod in world.pods()] == [old.name]
    world.delete(DEPLOYMENT, "web")
    await sleep(1)
    assert (world.pods(), world.all(REPLICA_SET)) == ([], [])


@virtual
async def test_a_paused_deployment_reports_that_its_pods_are_not_up_to_date():
    world = await serving()
    world.server.patch(DEPLOYMENT, WEB, {"spec": {"paused": True}}, "user")
    world.restart("web")
    await sleep(1)
    status = world.get(DEPLOYMENT, WEB).status
    assert (status.observed_generation, status.replicas, status.updated_replicas) == (3, 1, 0)


@pytest.mark.parametrize("limit", [{"minAvailable": 1}, {"minAvailable": "100%"}, {"maxUnavailable": 0}])
@virtual
async def test_a_pdb_lets_a_detached_pod_go_once_its_successor_is_ready(limit):
    world = await serving(pdb("web", **limit))
    old, client = await detach(world), world.client()
    await sleep(1)
    with pytest.raises(EvictionBlocked):
        await client.evict(old, dry_run=True)
    await sleep(10)
    version = world.server.version
    await client.evict(old, dry_run=True)
    assert (world.server.version, world.evictions) == (version, [])
    await client.evict(old)
    assert world.evictions == [(old.name, "eviction", None)]


@pytest.mark.parametrize(
    ("limit", "used", "pods"),
    [
        (quota({"pods": "1"}), "1", 1),
        (quota({"count/pods": 2}), "2", 2),
        (quota({"requests.cpu": "150m"}), "100m", 1),
        (quota({"memory": "256Mi"}), "256Mi", 2),
        (quota({"pods": "1"}, scopes=["BestEffort"]), "0", 2),
        (quota({"pods": "1"}, scopeSelector={"matchExpressions": [{"scopeName": "PriorityClass"}]}), "1", 1),
        (quota({"pods": "2"}) | {"status": {"hard": {"pods": "2"}, "used": {"pods": "2"}}}, "2", 0),
    ],
)
@virtual
async def test_a_quota_counts_a_detached_pod_and_refuses_a_successor_that_it_has_no_room_for(limit, used, pods):
    world = await serving(limit, priority_class("high", 1), priorityClassName="high")
    if pods:
        await detach(world)
        await sleep(10)
    assert (list(world.get(kinds.QUOTA, "default/q").status.used.values()), len(world.pods())) == ([used], pods)
    assert any("exceeded quota: q" in why for why in world.refusals.values()) == (pods < 2)


@virtual
async def test_a_successor_waits_for_the_lock_that_the_old_pod_holds():
    world = await serving(annotations={HOLDS_LOCK: "true"})
    old = await detach(world)
    await sleep(600)
    assert [pod.ready for pod in world.pods()] == [True, False]
    await world.client().evict(old)
    await sleep(1)
    assert [pod.ready for pod in world.pods()] == [True]


@virtual
async def test_a_patch_can_be_refused_by_rbac_or_by_admission():
    world = await serving()
    client, (pod,) = world.client(), world.pods()
    world.webhooks.refuse_patches((DEPLOYMENT, WEB))
    with pytest.raises(Refused, match="denied request"):
        await client.patch(kinds.POD, pod.key, {})
    client.withheld.add(("patch", kinds.POD))
    with pytest.raises(Refused, match='cannot patch resource "pods" in API group "" in the namespace "default"'):
        await client.patch(kinds.POD, pod.key, {})


@virtual
async def test_the_timeline_has_one_eviction_for_each_detaching_however_it_ends():
    world = await serving()
    timeline = TimelineRecorder(world)
    await put_back(world, await detach(world))
    await sleep(1)
    await world.client().evict(await detach(world))
    await sleep(1)
    assert [moment.event for moment in timeline.moments] == ["evict", "step", "evict"]
    assert all("detached" in moment.message for moment in timeline.moments[::2])


def drifting_dump(how):
    """A pool whose one node has drifted, with a single replica, and that much of its Deployment."""

    async def build():
        world = Layout(pool(after="Never"))
        world.apply(deployment("web", 1))
        await world.run(minutes=2)
        kept = (kinds.KWOK_NODE_CLASS, kinds.NODE_POOL, kinds.NODE_CLAIM, kinds.NODE, kinds.POD, DEPLOYMENT)
        *others, whole = (body for kind in kept for body in world.cluster.server.table(kind).bodies.values())
        return [*others, *owners_in_a_dump(whole, how)]

    drift = {"target": "nodepool/default", "merge": {"spec": {"template": {"metadata": {"labels": {"new": "yes"}}}}}}
    return [*run_virtual(build()), scenario({"at": "1m", "patch": drift})]


@pytest.mark.parametrize(("how", "detached"), [("whole", True), ("outline", True), ("none", False)])
def test_a_dump_starts_a_successor_first_wherever_its_deployment_is_known(tmp_path, how, detached):
    outcome = run(tmp_path, *drifting_dump(how))
    assert (outcome.violations, outcome.evictions, [node.pods for node in outcome.nodes]) == ([], 1, [1])
    assert ("1 detached" in as_text(outcome)) == detached


def test_a_step_cannot_scale_the_outline_of_a_deployment(tmp_path):
    scale = scenario({"at": "1m", "scale": {"target": "deployment/web", "replicas": 2}})
    with pytest.raises(InputError, match="only the outline of Deployment default/web"):
        run(tmp_path, pool(), *owners_in_a_dump(deployment("web", 1), "outline"), scale)
