"""Admission, Jobs and DaemonSet updates are no kinder to a controller here than in a real cluster."""

from asyncio import sleep

import pytest

from nodesmith.api import kinds
from nodesmith.api.core.taints import Taint
from nodesmith.api.core.workloads import INDEX_FAILURES
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET
from nodesmith.sim.cluster.context import Timings
from tests.sim.cluster.test_workloads import extremes, job, owned
from tests.sim.world import World, node
from tests.support.controllers.world import virtual
from tests.support.manifests import daemon_set, deployment, pod, stateful_set

DISRUPTED = {"onPodConditions": [{"type": "DisruptionTarget"}]}


def running(world, app=None):
    return [pod for pod in world.pods(app) if not (pod.deleting or pod.finished)]


def cpus(world, app):
    return sorted(pod.spec.containers[0].resources.requests["cpu"] for pod in running(world, app))


def failure(world):
    condition = world.get(kinds.JOB, "default/batch").status.condition("Failed")
    return condition and condition.reason


async def evict(world, pods):
    for victim in pods:
        await world.client().evict(victim)


@virtual
async def test_owners_of_refused_pods_try_again_ever_more_slowly():
    world = World()
    world.apply(node("a"), deployment("web", 2), deployment("other", 1), owned(pod("odd", app="odd"), "Rollout"))
    await sleep(10)
    stop = [world.webhooks.refuse((DEPLOYMENT, "default/web"))]
    await evict(world, [world.pods("web")[0], *world.pods("other")])
    await sleep(1)
    stop.append(world.webhooks.refuse((kinds.NAMESPACE, "default")))
    await evict(world, world.pods("odd"))
    await sleep(300)
    assert [len(world.pods(app)) for app in ("web", "other", "odd")] == [1, 1, 0]
    assert [found.status.replicas for found in world.all(REPLICA_SET)] == [1, 1]
    for end in stop:
        end()
    await sleep(100)
    assert [len(world.pods(app)) for app in ("web", "odd")] == [1, 0]
    await sleep(1000)
    assert [len(world.pods(app)) for app in ("web", "odd")] == [2, 1]
    assert world.refusals == {}


@virtual
async def test_only_pods_made_meanwhile_are_enlarged():
    world = World()
    world.apply(node("a"), deployment("web", 1, "100m"))
    await sleep(10)
    stop = world.webhooks.enlarge({"cpu": "2"})
    world.scale("web", 2)
    world.apply(daemon_set("logs", "100m"))
    await sleep(10)
    stop()
    world.scale("web", 3)
    await sleep(10)
    assert (cpus(world, "web"), cpus(world, "logs")) == (["100m", "100m", "2"], ["100m"])


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ([{"action": "Ignore", **DISRUPTED}], None),
        ([{"action": "FailJob", **DISRUPTED}], "PodFailurePolicy"),
        ([{"action": "Count", **DISRUPTED}, {"action": "Ignore", **DISRUPTED}], "BackoffLimitExceeded"),
        ([{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [42]}}], "BackoffLimitExceeded"),
        (
            [
                {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}},
                {"action": "Ignore", **DISRUPTED},
            ],
            "PodFailurePolicy",
        ),
    ],
)
@virtual
async def test_the_first_rule_of_a_failure_policy_that_matches_decides(rules, reason):
    world = World()
    world.apply(node("a"), job("batch", "1h", backoffLimit=0, podFailurePolicy={"rules": rules}))
    await sleep(10)
    await evict(world, world.pods())
    await sleep(9)
    assert world.pods() == []
    await sleep(2)
    assert (failure(world), len(world.pods())) == (reason, 0 if reason else 1)


@pytest.mark.parametrize(("policy", "seconds"), [("TerminatingOrFailed", 10), ("Failed", 35)])
@virtual
async def test_a_job_may_wait_for_its_pod_to_stop(policy, seconds):
    world = World(timings=Timings(pod_stop=25))
    world.apply(node("a"), job("batch", "1h", podReplacementPolicy=policy))
    await sleep(10)
    await evict(world, world.pods())
    await sleep(seconds - 1)
    assert running(world) == []
    await sleep(2)
    assert len(running(world)) == 1


@virtual
async def test_a_success_ends_the_back_off():
    world = World()
    world.apply(node("a"), job("batch", "100s", parallelism=6, completions=6))
    await sleep(10)
    await evict(world, world.pods()[:5])
    await sleep(90)
    assert len(running(world)) == 1
    await sleep(10)  # five failures would have taken 160 s
    assert len(running(world)) == 5
    await evict(world, running(world)[:1])
    await sleep(11)
    assert len(running(world)) == 5


@virtual
async def test_a_job_fails_at_its_deadline():
    world = World()
    world.apply(node("a"), job("batch", "100s", activeDeadlineSeconds=150))
    await sleep(60)
    await evict(world, world.pods())
    await sleep(89)
    assert failure(world) is None
    await sleep(2)
    assert (failure(world), world.pods()) == ("DeadlineExceeded", [])


@virtual
async def test_each_index_has_its_own_limit_and_back_off():
    world = World()
    world.apply(node("a"), job("batch", parallelism=8, completions=8, completionMode="Indexed", backoffLimitPerIndex=1))
    await sleep(10)
    await evict(world, world.pods())
    await sleep(20)
    assert [pod.metadata.annotations[INDEX_FAILURES] for pod in world.pods()] == ["1"] * 8
    await evict(world, world.pods()[:1])
    await sleep(30)
    assert (failure(world), len(world.pods())) == (None, 7)
    await sleep(60)
    assert failure(world) == "FailedIndexes"


@virtual
async def test_a_pod_that_never_restarts_comes_back_only_under_a_job():
    world = World()
    step = owned(pod("step", app="step", restartPolicy="Never"), "Workflow", "flow", "argoproj.io/v1alpha1")
    world.apply(node("a"), step, owned(pod("batch", app="batch", restartPolicy="Never"), "Job", "batch", "batch/v1"))
    await sleep(10)
    await evict(world, world.pods())
    await sleep(60)
    assert [pod.metadata.labels["app"] for pod in world.pods()] == ["batch"]


@pytest.mark.parametrize("limits", [{"maxUnavailable": 1}, {"maxUnavailable": 0, "maxSurge": 1}], ids=str)
@virtual
async def test_an_update_strips_a_daemon_set_from_nodes_with_a_taint_that_it_does_not_tolerate(limits):
    world = World()
    agent = daemon_set("logs")
    agent["spec"]["updateStrategy"] = {"rollingUpdate": limits}
    world.apply(*map(node, "abcdef"), agent)
    await sleep(10)
    for name in "abcd":
        world.nodes.taint(name, Taint("closed", effect="NoSchedule"))
    before = {pod.name for pod in world.pods()}
    world.restart("logs", kinds.DAEMON_SET)
    await sleep(30)
    assert world.places() == {"e": 1, "f": 1}
    assert before.isdisjoint(pod.name for pod in world.pods())


@virtual
async def test_a_surging_daemon_set_keeps_every_node_served():
    world = World()
    agent = daemon_set("logs")
    agent["spec"]["updateStrategy"] = {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}
    world.apply(*map(node, "abc"), agent)
    await sleep(10)
    before, seen = {pod.name for pod in world.pods()}, extremes(world, "logs")
    world.restart("logs", kinds.DAEMON_SET)
    await sleep(30)
    assert seen == {"most": 4, "fewest_ready": 3}
    assert before.isdisjoint(pod.name for pod in world.pods())


@virtual
async def test_an_update_stops_at_a_node_whose_new_pod_is_refused():
    world = World()
    world.apply(*map(node, "abc"), daemon_set("logs"))
    await sleep(10)
    world.webhooks.refuse()
    world.restart("logs", kinds.DAEMON_SET)
    await sleep(600)
    assert len(world.pods()) == 2


def expelling(world):
    return sorted(n.name for n in world.all(kinds.NODE) if any(taint.effect == "NoExecute" for taint in n.spec.taints))


@virtual
async def test_a_zone_that_is_cut_off_loses_its_pods_node_by_node_and_comes_back():
    world = World()
    world.apply(*map(node, "abc"), deployment("web", 3), stateful_set("db", 1))
    await sleep(10)
    world.apply(node("far", zone="zb"))
    assert world.nodes.cut_off("za", 1800) == ["a", "b", "c"]
    await sleep(15)
    assert (expelling(world), any(pod.ready for pod in world.pods())) == (["a", "b"], False)
    await sleep(1780)
    assert [pod.spec.node_name for pod in running(world)] == ["far"] * 3
    assert sum(pod.deleting for pod in world.pods()) == 4  # no kubelet confirms their end, so db has no successor
    await sleep(30)
    assert [(found.ready, found.spec.taints) for found in world.all(kinds.NODE)] == [(True, ())] * 4
    assert [pod.ready for pod in world.pods()] == [True] * 4


@pytest.mark.parametrize(("nodes", "sick", "tainted"), [(6, 3, 3), (5, 3, 0), (3, 2, 2), (60, 40, 3)])
@virtual
async def test_a_zone_that_is_mostly_unhealthy_is_emptied_slowly_or_not_at_all(nodes, sick, tainted):
    world = World()
    world.apply(*(node(f"n{number}") for number in range(nodes)))
    for number in range(sick):
        world.nodes.set_unhealthy(f"n{number}", "Ready", "Unknown")
    await sleep(250)
    assert len(expelling(world)) == tainted
