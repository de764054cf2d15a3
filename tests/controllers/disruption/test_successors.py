import asyncio
from datetime import UTC, datetime

import pytest

from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import NODE, POD
from nodesmith.api.meta import ObjectMeta, OwnerReference
from nodesmith.controllers.disruption.owners import OwnerTracker
from nodesmith.controllers.disruption.successors import ExpectedSuccessors, SuccessorTracker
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


def member(name, kind, owner="o"):
    ref = OwnerReference("apps/v1", kind, owner, f"uid-{owner}", controller=True)
    return Pod(ObjectMeta(name=name, namespace="default", uid=name, owner_references=(ref,)))


@pytest.mark.parametrize(
    ("kind", "name", "owner", "succeeds"),
    [
        ("ReplicaSet", "c", "o", "a"),
        ("ReplicaSet", "a", "other", None),
        ("StatefulSet", "b", "o", "b"),
        ("StatefulSet", "c", "o", None),
        ("StatefulSet", "b", "other", None),
    ],
)
def test_a_pod_succeeds_the_oldest_of_its_owners_or_in_a_stateful_set_its_namesake(kind, name, owner, succeeds):
    expected = ExpectedSuccessors()
    for displaced in "ab":
        expected.add(member(displaced, kind), datetime(2026, 1, 1, tzinfo=UTC))
    entry = expected.match(member(name, kind, owner))
    assert (entry and entry.predecessor.name) == succeeds
