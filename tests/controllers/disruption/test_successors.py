import asyncio

import pytest

from nodesmith.api.kinds import NODE, POD
from nodesmith.controllers.disruption.owners import OwnerTracker
from nodesmith.controllers.disruption.successors import SuccessorTracker
from nodesmith.sim.observer import USER
from tests.support.cluster.model import owned, with_metadata
from tests.support.controllers.bench import Bench, virtual
from tests.support.manifests import pod

HELD = ["example.com/hold"]


def replica(name, kind, group="apps.kruise.io", **spec):
    made = with_metadata(owned(pod(name, **spec), kind, "o"), finalizers=HELD)
    made["metadata"]["ownerReferences"][0]["apiVersion"] = "batch/v1" if kind == "Job" else f"{group}/v1"
    return made


async def on_a_deleted_node(kind, *, finished=False, early_successor=False, **owner):
    """As a kubelet does it: the pod stops, gets a terminal phase, and only then goes."""
    bench = Bench()
    tracker = SuccessorTracker(bench.ctx, OwnerTracker(bench.ctx, lambda name: False))
    bench.running = asyncio.create_task(tracker.run())
    bench.add({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n", "finalizers": HELD}})
    bench.add(replica("a", kind, nodeName="n", **owner))
    bench.patch(POD, "default/a", status={"phase": "Succeeded" if finished else "Running"})
    bench.server.delete(NODE, "n", USER)
    await bench.settle(1)
    bench.server.delete(POD, "default/a", USER, grace_seconds=0)
    await bench.settle(100)
    assert tracker.absent_pods() == ()
    if early_successor:
        bench.add(replica("b", kind))
    bench.patch(POD, "default/a", status={"phase": "Failed"})
    bench.patch(POD, "default/a", metadata={"finalizers": None})
    await bench.settle(1)
    return bench, lambda: [gone.name for gone in tracker.absent_pods()]


@pytest.mark.parametrize("kind", ["StatefulSet", "Job"])
@virtual
async def test_room_is_kept_for_a_minute_if_the_owner_is_not_known_to_want_the_pod(kind):
    bench, absent = await on_a_deleted_node(kind)
    await bench.settle(55)
    assert absent() == ["a"]
    await bench.settle(10)
    assert absent() == []


@pytest.mark.parametrize(
    ("kind", "newcomer", "left"), [("StatefulSet", "a", []), ("StatefulSet", "b", ["a"]), ("Job", "b", [])]
)
@virtual
async def test_the_successor_takes_the_room(kind, newcomer, left):
    bench, absent = await on_a_deleted_node(kind)
    bench.add(replica(newcomer, kind))
    await bench.settle(1)
    assert absent() == left


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("ReplicaSet", {}),
        ("StatefulSet", {"group": "apps"}),
        ("Job", {"finished": True}),
        ("Job", {"early_successor": True}),
    ],
)
@virtual
async def test_no_room_is_kept_if_no_successor_is_still_to_come(kind, how):
    bench, absent = await on_a_deleted_node(kind, **how)
    await bench.settle(1)
    assert absent() == []
