"""The hand-back of detached pods, where the controller died while their successors were starting."""

import pytest

from nodesmith.admin import Output, handback
from nodesmith.admin.handback import MarkRemover, hand_back
from nodesmith.api import keys
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.kinds import NODE_CLAIM, POD
from nodesmith.kube.port import ApiError, NotFound, Refused
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import WatchedNetwork, claim, virtual


@pytest.fixture(autouse=True)
def _no_leases(monkeypatch):
    """The simulated API server has none."""

    async def none(_):
        return []

    monkeypatch.setattr(handback, "controller_leases", none)


def detached(world):
    return [pod for pod in world.pods() if keys.DETACHED in pod.metadata.annotations and not pod.deleting]


async def with_detached_pods():
    """Returns the world, and the detached pods of two Deployments whose successors need two more minutes."""
    world = Layout(frozen_pool("default", m.among(keys.INSTANCE_TYPE, "s4"), after="Never"))
    [node] = await world.add_nodes("s4")
    await world.place(node, *(m.deployment(name, 1, annotations={keys.START_TIME: "2m"}) for name in "ab"))
    await world.run(minutes=3)
    world.drift()
    await world.thaw()
    await world.until(lambda: len(detached(world)) == 2)
    await world.kill()
    await world.run(seconds=1)
    return world, *detached(world)


async def run(world, hook=None, *, dry_run=False):
    """Returns the lines about pods, the notices, and the error that it ended with."""

    def no_ec2(request):
        if request.kind is EC2_NODE_CLASS:
            raise NotFound("the server could not find the requested resource", 404)

    network, said, warned, failure = WatchedNetwork(), [], [], ""
    network.before += filter(None, (no_ec2, hook))
    try:
        await hand_back(world.cluster.client(network=network), Output(said.append, warned.append), dry_run=dry_run)
    except ApiError as error:
        failure = str(error)
    return [line for line in said if line.startswith("pod/")], warned, failure


@virtual
async def test_each_is_put_back_and_goes_on_serving():
    world, a, b = await with_detached_pods()
    assert await run(world, dry_run=True) == (
        [f"pod/{p.key}: would put it back in its ReplicaSet" for p in (a, b)],
        [],
        "",
    )
    assert detached(world) == [a, b]
    assert await run(world) == ([f"pod/{p.key}: put it back in its ReplicaSet" for p in (a, b)], [], "")
    await world.run(minutes=1)
    assert [(pod.name, pod.controller.kind) for pod in world.pods()] == [(a.name, "ReplicaSet"), (b.name, "ReplicaSet")]
    assert await run(world) == ([], [], "")


@virtual
async def test_one_that_changes_or_goes_meanwhile_is_no_failure():
    world, a, b = await with_detached_pods()

    def meddle(request):
        if request.writes and request.key == a.key:
            world.patch(POD, a.key, {"metadata": {"labels": {"new": "1"}}})
        if request.writes and request.key == b.key:
            world.delete(POD, b.key)

    assert await run(world, meddle) == ([f"pod/{a.key}: put it back in its ReplicaSet"], [], "")
    assert detached(world) == []


@virtual
async def test_a_refusal_is_named_and_stops_nothing_else():
    world, a, b = await with_detached_pods()

    def deny(request):
        if request.writes and request.key == a.key:
            raise Refused("forbidden", 403)

    said, [notice], failure = await run(world, deny)
    assert (said, failure) == ([f"pod/{b.key}: put it back in its ReplicaSet"], f"still detached: pod/{a.key}")
    assert notice.startswith(f"pod/{a.key} stays detached: forbidden")
    assert (detached(world), world.marked) == ([a], [])


@virtual
async def test_a_user_who_may_not_list_pods_is_told_so_and_hands_back_the_rest():
    world, *_ = await with_detached_pods()

    def deny(request):
        if request.kind is POD:
            raise Refused("forbidden", 403)

    _, [notice], failure = await run(world, deny)
    assert (notice.startswith("could not look for detached pods"), failure, world.marked) == (True, "", [])


@virtual
async def test_one_with_an_unreadable_record_is_named_until_its_successor_is_available_and_then_evicted():
    world, a, _ = await with_detached_pods()
    world.patch(POD, a.key, {"metadata": {"annotations": {keys.DETACHED: "{"}}})
    _, [notice], failure = await run(world)
    assert ("cannot be read" in notice, failure) == (True, f"still detached: pod/{a.key}")
    await world.run(minutes=3)
    [foreseen], _, _ = await run(world, dry_run=True)
    assert (foreseen.startswith(f"pod/{a.key}: would evict it"), len(detached(world))) == (True, 1)
    assert await run(world) == ([foreseen.replace("would evict", "evicted")], [], "")
    assert detached(world) == []


@virtual
async def test_for_a_karpenter_that_comes_unasked_all_but_a_canarys_are_put_back():
    world, a, _ = await with_detached_pods()
    canary = claim("canary", nodeClassRef=m.CLASS_REF | {"group": "nodesmith.dev"})
    theirs = m.pod("theirs", nodeName="canary", annotations=a.metadata.annotations)
    theirs["metadata"]["ownerReferences"] = world.cluster.server.body(POD, a.key)["metadata"]["ownerReferences"]
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "canary"}, "spec": {"providerID": "c"}}
    world.apply(canary, node, theirs)
    world.patch(NODE_CLAIM, "canary", {"status": {"providerID": "c"}}, status=True)
    cleaned = [one.object async for one in MarkRemover(world.cluster.client(), karpenter_is_live=True).make_way()]
    assert (f"pod/{a.key}" in cleaned, [pod.name for pod in detached(world)]) == (True, ["theirs"])
