from asyncio import sleep

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import DISRUPTED_TAINT, Taint
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.kube.port import Refused
from tests.sim.world import World, node, priority_class, times
from tests.support.controllers.world import virtual
from tests.support.manifests import daemon_set, deployment, pdb, pod, pod_template, stateful_set


def job(name, run="60s", **spec):
    template = pod_template(name, annotations=times(run=run), restartPolicy="Never")
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": template, **spec}}


def owned(manifest, kind, name="absent", api_version="apps/v1"):
    owner = {"apiVersion": api_version, "kind": kind, "name": name, "uid": f"uid-{name}", "controller": True}
    manifest["metadata"]["ownerReferences"] = [owner]
    return manifest


def extremes(world, app):
    """The most pods and the fewest ready ones that there are from now on, terminating pods aside."""
    seen = {"most": 0, "fewest_ready": 10**6}

    def look(old, new):
        staying = [pod for pod in world.pods(app) if not pod.deleting]
        seen["most"] = max(seen["most"], len(staying))
        seen["fewest_ready"] = min(seen["fewest_ready"], sum(pod.ready for pod in staying))

    world.server.subscribe(kinds.POD, look)
    return seen


@virtual
async def test_a_deployment_scales_replaces_and_is_collected():
    world = World()
    world.apply(node("a"), deployment("web", 3))
    await sleep(4)
    assert [(pod.spec.node_name, pod.ready) for pod in world.pods()] == [("a", False)] * 3
    await sleep(2)
    lost = world.pods()[0]
    world.delete(kinds.POD, lost.key)
    await sleep(6)
    assert [pod.ready for pod in world.pods()] == [True] * 3
    assert world.pod(lost.name) is None
    world.scale("web", 1)
    await sleep(1)
    assert len(world.pods()) == 1
    world.delete(DEPLOYMENT, "web")
    await sleep(1)
    assert world.pods() == world.all(REPLICA_SET) == []
    authors = {change.author for change in world.changes if change.kind is kinds.POD}
    assert authors == {"user", "workloads", "scheduler", "kubelet", "garbage-collector"}


@pytest.mark.parametrize(
    ("strategy", "most", "fewest_ready"),
    [
        ({}, 13, 8),
        ({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}, 11, 10),
        ({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "30%"}}, 10, 7),
        ({"type": "Recreate"}, 10, 0),
    ],
)
@virtual
async def test_a_rollout_uses_its_limits_and_keeps_to_them(strategy, most, fewest_ready):
    world, web = World(), deployment("web", 10)
    web["spec"]["strategy"] = strategy
    world.apply(node("a"), web)
    await sleep(10)
    before, seen = {pod.name for pod in world.pods()}, extremes(world, "web")
    world.restart("web")
    await sleep(120)
    assert seen == {"most": most, "fewest_ready": fewest_ready}
    assert [pod.ready and pod.name not in before for pod in world.pods()] == [True] * 10


@virtual
async def test_a_rollout_to_a_broken_image_stalls_until_it_is_mended():
    world, web = World(), deployment("web", 4)
    world.apply(node("a"), web)
    await sleep(10)
    world.kubelets.break_image("typo")
    web["spec"]["template"]["spec"]["containers"][0]["image"] = "typo"
    world.apply(web)
    await sleep(600)
    assert sorted(pod.status.phase for pod in world.pods()) == ["Pending"] * 2 + ["Running"] * 3
    world.kubelets.fix_image("typo")
    await sleep(60)
    assert [pod.ready for pod in world.pods()] == [True] * 4


@virtual
async def test_scaling_down_takes_unbound_then_unready_then_cheap_then_crowded_pods():
    world = World()
    world.apply(node("big", 4), node("small", 1), deployment("web", 6, "1"))
    await sleep(10)
    [unbound] = [pod for pod in world.pods() if not pod.spec.node_name]
    [alone] = [pod for pod in world.pods() if pod.spec.node_name == "small"]
    unready, cheap, *_ = [pod for pod in world.pods() if pod.spec.node_name == "big"]
    world.kubelets.set_ready(unready.key, False)
    world.server.patch(kinds.POD, cheap.key, {"metadata": {"annotations": {keys.POD_DELETION_COST: "-1"}}}, "user")
    for replicas, gone in ((5, unbound), (4, unready), (3, cheap)):
        world.scale("web", replicas)
        await sleep(1)
        assert world.pod(gone.name) is None
    world.scale("web", 1)
    await sleep(1)
    assert [pod.name for pod in world.pods()] == [alone.name]


@pytest.mark.parametrize(("policy", "at_first"), [("OrderedReady", 1), ("Parallel", 3)])
@virtual
async def test_a_stateful_set_keeps_its_names(policy, at_first):
    world, db = World(), stateful_set("db", 3, annotations=times(stop="20s"))
    db["spec"]["podManagementPolicy"] = policy
    world.apply(node("a"), db)
    await sleep(1)
    assert len(world.pods()) == at_first
    await sleep(20)
    old = world.pod("db-1").metadata.uid
    world.delete(kinds.POD, "db-1")
    await sleep(19)
    assert world.pod("db-1").metadata.uid == old
    await sleep(10)
    assert world.pod("db-1").metadata.uid != old
    before, seen = {pod.metadata.uid for pod in world.pods()}, extremes(world, "db")
    world.restart("db", STATEFUL_SET)
    await sleep(100)
    assert seen == {"most": 3, "fewest_ready": 2}
    assert before.isdisjoint(pod.metadata.uid for pod in world.pods())
    world.scale("db", 1, STATEFUL_SET)
    await sleep(45)
    assert [pod.name for pod in world.pods()] == ["db-0"]


@virtual
async def test_a_daemon_set_follows_labels_and_taints():
    world = World()
    world.apply(node("a", role="x"), node("b", role="x"), node("c"), daemon_set("logs", nodeSelector={"role": "x"}))
    world.server.patch(kinds.NODE, "b", {"spec": {"unschedulable": True}}, "user")
    await sleep(10)
    assert world.places() == {"a": 1, "b": 1}
    before, seen = {pod.name for pod in world.pods()}, extremes(world, "logs")
    world.restart("logs", kinds.DAEMON_SET)
    await sleep(30)
    assert seen == {"most": 2, "fewest_ready": 1}
    assert before.isdisjoint(pod.name for pod in world.pods())
    world.nodes.taint("a", DISRUPTED_TAINT)
    await sleep(10)
    assert world.places() == {"a": 1, "b": 1}
    for running in world.pods():
        world.delete(kinds.POD, running.key)
    await sleep(10)
    assert world.places() == {"b": 1}
    world.nodes.taint("b", Taint("out", effect="NoExecute"))
    await sleep(10)
    assert world.places() == {}


@virtual
async def test_a_job_runs_to_its_completions():
    world = World()
    world.apply(node("a"), job("batch", completions=3, parallelism=2))
    await sleep(70)
    assert sorted(pod.finished for pod in world.pods()) == [False, True, True]
    await sleep(70)
    assert [pod.status.phase for pod in world.pods()] == ["Succeeded"] * 3
    assert world.get(kinds.JOB, "default/batch").status.is_true("Complete")


@virtual
async def test_a_job_retries_after_a_pause_until_its_limit():
    world = World()
    world.apply(node("a"), job("batch", backoffLimit=1))
    await sleep(10)
    await world.client().evict(world.pods()[0])
    await sleep(9)
    assert world.pods() == []
    await sleep(2)
    await world.client().evict(world.pods()[0])
    await sleep(600)
    assert world.pods() == []
    assert world.get(kinds.JOB, "default/batch").status.is_true("Failed")


@virtual
async def test_pods_of_unknown_owners_are_replaced_and_bare_pods_are_not():
    world = World()
    world.apply(
        node("a"),
        pod("bare"),
        owned(pod("web-1", "300m", app="web", nodeName="a"), "ReplicaSet"),
        owned(pod("odd-1", app="odd"), "Rollout", "odd", "example.com/v1"),
        owned(pod("db-0", app="db"), "StatefulSet", "db"),
        pdb("web", maxUnavailable=1),
    )
    for _ in range(2):
        await sleep(10)
        before = world.pods()
        for running in before:
            await world.client().evict(running)
    await sleep(10)
    assert sorted(pod.metadata.labels["app"] for pod in world.pods() if pod.ready) == ["db", "odd", "web"]
    assert not {pod.metadata.uid for pod in before} & {pod.metadata.uid for pod in world.pods()}
    assert world.pod("db-0")
    assert world.pods("web")[0].spec.containers[0].resources.requests["cpu"] == "300m"


@pytest.mark.parametrize("with_replica_sets", [True, False])
@virtual
async def test_a_dump_starts_at_rest(with_replica_sets):
    first = World()
    first.apply(node("a"), node("b"), deployment("web", 3), stateful_set("db", 2), daemon_set("logs"), job("j", "1h"))
    await sleep(30)
    dumped = [kind for kind in first.server.kinds if with_replica_sets or kind is not REPLICA_SET]
    dump = [first.server.body(kind, key) for kind in reversed(dumped) for key in first.server.all(kind)]
    second = World(seed=1)
    second.apply(*dump)
    await sleep(600)
    assert [c for c in second.changes if c.kind in (kinds.POD, kinds.NODE) and c.author != "user"] == []
    assert {(p.metadata.uid, p.ready) for p in second.pods()} == {(p.metadata.uid, True) for p in first.pods()}
    second.scale("web", 1)
    await sleep(1)
    assert len(second.pods("web")) == 1


@virtual
async def test_pods_that_admission_refuses_are_reported_and_retried():
    world = World()
    world.apply(node("a"), deployment("web", 1, priorityClassName="gold"), deployment("other", 1))
    await sleep(10)
    assert ["PriorityClass named gold" in message for message in world.refusals.values()] == [True]
    assert len(world.pods()) == 1
    world.apply(priority_class("gold", 5))
    await sleep(20)
    assert (len(world.pods()), world.refusals) == (2, {})


@pytest.mark.parametrize(
    ("manifest", "complaint"),
    [
        (deployment("web", 1, "lots"), r'"web".*resources.requests.*lots'),
        (deployment("web", "three"), r'"web".*spec.replicas'),
        (deployment("web", 1, annotations=times(stop="soon")), r'"web".*stop-time.*soon'),
        (pod("Web"), "metadata.name"),
        (pdb("web", maxUnavailable="half"), "percentage"),
        ({"metadata": {"name": "x"}}, "kind"),
        ({"apiVersion": "v1", "kind": "Pod", "spec": 3}, "spec"),
        ({"apiVersion": "v1", "kind": "Pod", "metadata": []}, "metadata"),
    ],
)
@virtual
async def test_a_bad_manifest_is_refused_with_its_field(manifest, complaint):
    with pytest.raises(Refused, match=complaint):
        World().apply(manifest)


@virtual
async def test_applying_again_removes_what_was_dropped_and_keeps_what_others_added():
    world = World()
    world.apply(node("a", role="x"))
    world.server.patch(kinds.NODE, "a", {"metadata": {"labels": {"theirs": "y"}}}, "controller")
    world.apply(node("a"))
    assert world.get(kinds.NODE, "a").metadata.labels == {keys.HOSTNAME: "a", keys.ZONE: "za", "theirs": "y"}
