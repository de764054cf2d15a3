from itertools import pairwise

import pytest

from nodesmith.api import keys
from nodesmith.api.core.taints import DISRUPTED_TAINT
from nodesmith.api.kinds import NODE, NODE_CLAIM, PDB, POD, VOLUME_ATTACHMENT
from nodesmith.kube.port import NotFound, Refused
from nodesmith.sim.cluster.kubelets import STOP_TIME
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, virtual

ANY_TAINT = [{"operator": "Exists"}]
SLOW = {STOP_TIME: "20s"}


async def one_node(*manifests, **spec):
    world = World(claim("a", **spec), *manifests, pool=None)
    await world.run(seconds=60)
    return world


def drained(world):
    return world.claims[0].status.condition("Drained").message


@pytest.mark.parametrize("kind", [NODE, NODE_CLAIM], ids=lambda kind: kind.name)
@virtual
async def test_deleting_either_object_ends_both_and_the_instance(kind):
    world = await one_node(m.deployment("web", 2, annotations=SLOW))
    world.delete(kind, (world.nodes if kind is NODE else world.claims)[0].name)
    await world.run(seconds=2)
    (node,) = world.nodes
    assert (node.deleting, world.claims[0].deleting, node.spec.taints) == (True, True, (DISRUPTED_TAINT,))
    assert node.metadata.labels[keys.EXCLUDE_FROM_LOAD_BALANCERS] == "karpenter"
    assert "is stopping" in drained(world)
    await world.run(seconds=21)
    assert (world.claims, world.nodes, world.instances, len(world.events("Evicted"))) == ([], [], [], 2)
    for name in ("nodeclaims_terminated_total", "nodes_terminated_total", "nodes_drained_total"):
        assert world.metric(f"karpenter_{name}") == 1
    assert world.metric("karpenter_pods_eviction_requests_total", code="200") == 2
    assert 20 <= world.metric("karpenter_nodeclaims_termination_duration_seconds_sum") <= 23


@virtual
async def test_a_node_that_vanishes_takes_its_claim_and_instance_along():
    world = await one_node()
    await world.kill()
    world.patch(NODE, world.nodes[0].name, {"metadata": {"finalizers": None}})
    world.delete(NODE, world.nodes[0].name)
    world.start()
    await world.run(seconds=3)
    assert (world.claims, world.instances) == ([], [])


@virtual
async def test_each_tier_has_stopped_before_the_next_is_evicted():
    critical = {"priorityClassName": "system-node-critical"}
    world = await one_node(
        m.daemon_set("cni", annotations=SLOW, **critical),
        m.deployment("dns", 1, annotations=SLOW, **critical),
        m.daemon_set("logs", annotations=SLOW),
        m.deployment("web", 1, annotations=SLOW),
    )
    world.delete(NODE_CLAIM, "a")
    await world.until(lambda: not world.claims)
    evictions = [(int(second) - 60, pod.metadata.labels["app"]) for second, pod in world.evicted]
    assert evictions == [(0, "web"), (20, "logs"), (40, "dns"), (60, "cni")]


@virtual
async def test_a_pdb_holds_the_drain_with_back_off_and_says_so_until_it_is_lifted():
    world = await one_node(m.deployment("web", 1), m.pdb("web", maxUnavailable=0))
    world.delete(NODE_CLAIM, "a")
    await world.run(minutes=30)
    assert (world.evicted, len(world.instances)) == ([], 1)
    assert 30 <= world.metric("karpenter_pods_eviction_requests_total", code="429") <= 40
    assert "PodDisruptionBudget default/web" in drained(world)
    assert "PodDisruptionBudget default/web" in world.events("FailedDraining")[0]
    world.delete(PDB, "default/web")
    await world.until(lambda: not world.claims, seconds=2)


@pytest.mark.parametrize("error", [NotFound("no such route", 404), Refused("a webhook says no", 400)])
@virtual
async def test_any_other_refusal_holds_the_drain_and_is_quoted(error):
    world = await one_node(m.deployment("web", 1))

    def refuse(request):
        if request.verb == "evict":
            raise error

    world.network.before.append(refuse)
    world.delete(NODE_CLAIM, "a")
    await world.run(minutes=5)
    assert (len(world.instances), str(error) in drained(world)) == (1, True)


@virtual
async def test_a_drain_keeps_pace_with_its_pdb():
    world = await one_node(m.deployment("web", 6), m.pdb("web", maxUnavailable=1))
    world.apply(claim("b"))
    await world.run(seconds=40)
    world.delete(NODE_CLAIM, "a")
    await world.until(lambda: len(world.claims) == 1, seconds=30)
    seconds = [second for second, _ in world.evicted]
    assert len(seconds) == 6
    assert all(5 <= later - earlier < 6 for earlier, later in pairwise(seconds))


@virtual
async def test_many_drains_under_one_pdb_take_turns_with_few_requests():
    names = [f"n{number}" for number in range(30)]
    world = World(*map(claim, names), m.deployment("web", 30, "1500m"), m.pdb("web", maxUnavailable=3), pool=None)
    await world.run(minutes=1)
    world.apply(*(claim(f"big{number}", "s16") for number in range(3)))
    await world.run(minutes=1)
    world.network.requests.clear()
    for name in names:
        world.delete(NODE_CLAIM, name)
    await world.until(lambda: len(world.claims) == 3, seconds=55)
    assert world.metric("karpenter_pods_eviction_requests_total") < 30 * 7
    assert len([write for write in world.network.writes if write.kind is NODE_CLAIM and write.key in names]) <= 30 * 5


@virtual
async def test_do_not_disrupt_holds_for_its_duration_or_until_it_is_removed():
    world = await one_node(*(m.pod(name, annotations={keys.DO_NOT_DISRUPT: name}) for name in ("true", "10m")))
    world.delete(NODE_CLAIM, "a")
    await world.run(minutes=60)
    ((second, pod),) = world.evicted
    assert (pod.name, 625 <= second <= 640) == ("10m", True)
    assert "pod default/true has the annotation" in drained(world)
    world.patch(POD, "default/true", {"metadata": {"annotations": None}})
    await world.until(lambda: not world.claims, seconds=2)


@virtual
async def test_the_termination_grace_period_overrides_every_protection():
    never_stops = {"annotations": {STOP_TIME: "Never"}, "terminationGracePeriodSeconds": 7200}
    held = m.pod("held", annotations={keys.DO_NOT_DISRUPT: "true", STOP_TIME: "Never"})
    world = await one_node(
        held, m.pod("slow", **never_stops), m.pod("slower", **never_stops), terminationGracePeriod="5m"
    )
    world.delete(POD, "default/slower")
    world.delete(NODE_CLAIM, "a")
    await world.run(seconds=269)
    assert [pod.deleting for pod in world.pods()] == [False, True, True]
    assert world.claims[0].metadata.annotations[keys.TERMINATION_TIMESTAMP] == "2026-01-06T12:06:00Z"
    await world.run(seconds=25)
    assert (world.pods("held")[0].deleting, len(world.instances)) == (True, 1)
    await world.until(lambda: not world.claims, seconds=8)
    assert world.events("TerminationGracePeriodExpiring")
    assert world.events("Disrupted")
    assert len([write for write in world.network.writes if write.kind is POD]) == 3


@pytest.mark.parametrize("restart", [False, True])
@virtual
async def test_a_tolerant_pod_is_evicted_once_and_its_successor_deleted_only_when_the_instance_is_gone(restart):
    world = await one_node(
        m.deployment("web", 1, annotations=SLOW),
        m.deployment("operator", 1, tolerations=ANY_TAINT, annotations=SLOW),
        m.daemon_set("cni", tolerations=ANY_TAINT),
    )
    world.cluster.timings.termination = 30
    world.delete(NODE_CLAIM, "a")
    await world.run(seconds=30)
    if restart:
        await world.restart()
    await world.until(lambda: not world.instances)
    assert [(int(second), pod.metadata.labels["app"]) for second, pod in world.evicted] == [
        (60, "web"),
        (80, "operator"),
    ]
    assert [pod.deleting for pod in world.pods() if pod.spec.node_name] == [False, False]
    await world.run(seconds=6)
    assert (world.claims, [pod for pod in world.pods() if pod.spec.node_name]) == ([], [])


@virtual
async def test_a_pod_bound_to_a_node_that_has_just_gone_is_deleted():
    world = await one_node()
    name = world.nodes[0].name
    world.delete(NODE_CLAIM, "a")
    await world.until(lambda: not world.claims)
    world.apply(m.pod("late", nodeName=name))
    await world.until(lambda: not world.pods(), seconds=3)


@virtual
async def test_pods_on_a_new_node_with_the_same_name_are_spared():
    world = await one_node()
    name = world.nodes[0].name
    world.delete(NODE_CLAIM, "a")
    await world.until(lambda: not world.claims)
    world.network.lags[NODE] = 20
    world.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}, m.pod("other", nodeName=name))
    await world.run(minutes=2)
    assert [pod.deleting for pod in world.pods()] == [False]


@virtual
async def test_a_pod_that_the_watch_has_not_shown_yet_holds_the_instance():
    world = await one_node()
    world.network.lags[POD] = 120
    world.delete(NODE_CLAIM, "a")
    await world.run(seconds=4)
    world.apply(m.pod("late", nodeName=world.nodes[0].name, annotations={keys.DO_NOT_DISRUPT: "true"}))
    await world.run(seconds=30)
    assert (len(world.instances), "default/late" in drained(world)) == (1, True)


@pytest.mark.parametrize(
    ("grace", "detach_after", "ends", "reason"),
    [
        (None, 40, 40, "VolumesDetached"),
        (None, None, 605, "DrainTimeoutElapsed"),
        ("2m", None, 120, "TerminationGracePeriodElapsed"),
    ],
)
@virtual
async def test_volumes_are_awaited_but_not_for_ever(grace, detach_after, ends, reason):
    world = await one_node(terminationGracePeriod=grace)
    world.cluster.timings.volume_detach = 10**6
    spec = {"attacher": "disk.test", "nodeName": world.nodes[0].name, "source": {"persistentVolumeName": "data"}}
    world.apply(
        {"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "v"}, "spec": spec}
    )
    world.delete(NODE_CLAIM, "a")
    if detach_after:
        await world.run(seconds=detach_after)
        world.delete(VOLUME_ATTACHMENT, "v")
    await world.until(lambda: not world.instances)
    assert ends <= world.seconds - 60 <= ends + 2
    assert world.versions(NODE_CLAIM)[-1][1].status.condition("VolumesDetached").reason == reason
    assert "data" in world.events("AwaitingVolumeDetachment")[0]


@virtual
async def test_a_held_drain_ends_when_the_instance_is_lost():
    world = await one_node(m.pod("held", annotations={keys.DO_NOT_DISRUPT: "true"}))
    world.delete(NODE_CLAIM, "a")
    await world.run(minutes=5)
    world.cloud.interrupt(world.claims[0].status.provider_id)
    await world.until(lambda: not world.claims, seconds=90)
    assert world.pods() == []


@virtual
async def test_someone_elses_finalizer_keeps_the_node_and_so_the_claim():
    world = await one_node(m.daemon_set("cni", tolerations=ANY_TAINT))
    name = world.nodes[0].name
    world.patch(NODE, name, {"metadata": {"finalizers": [keys.TERMINATION, "other.test/hold"]}})
    world.delete(NODE_CLAIM, "a")
    await world.run(minutes=10)
    assert (world.nodes[0].metadata.finalizers, len(world.claims), world.instances) == (("other.test/hold",), 1, [])
    assert len([write for write in world.network.writes if write.kind is POD]) == 1
    world.patch(NODE, name, {"metadata": {"finalizers": None}})
    await world.until(lambda: not world.claims, seconds=2)


@virtual
async def test_sixty_nodes_go_together_with_few_requests():
    world = World(*(claim(f"n{number}") for number in range(60)), pool=None)
    await world.run(minutes=1)
    world.network.requests.clear()
    for made in world.claims:
        world.delete(NODE_CLAIM, made.name)
    await world.until(lambda: not world.claims and not world.nodes, seconds=8)
    assert len([write for write in world.network.writes if write.kind in (NODE, NODE_CLAIM)]) == 5 * 60
    lists = [request.key for request in world.network.requests if request.verb == "list"]
    assert (len(lists), all(lists)) == (60, True)  # each of one node's pods
