"""What the in-memory API and the real one must agree on. One module, so that one control plane serves it all."""

import asyncio
from contextlib import aclosing
from datetime import timedelta

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.kinds import DEPLOYMENT, PRIORITY_CLASS, STATEFUL_SET, Kind
from nodesmith.api.meta import Object
from nodesmith.api.unstructured import owner_reference
from nodesmith.kube.port import AlreadyExists, Conflict, EvictionBlocked, NotFound, Refused
from tests.contract.subject import NO_NODE, contract
from tests.support import manifests

CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps", Object, namespaced=True)
HOLD = "example.com/hold"


def version(obj):
    return int(obj.metadata.resource_version)


def labels(**values):
    return {"metadata": {"labels": values}}


async def refused(call):
    """The HTTP status."""
    with pytest.raises(Refused) as caught:
        await call
    return caught.value.status


# Objects and versions


@contract
async def test_create_get_list_delete(s):
    b, a = await s.pod("b"), await s.pod("a")
    assert a.metadata.uid != b.metadata.uid
    assert version(a) > version(b)
    assert a.metadata.creation_timestamp.microsecond == 0
    assert await s.api.get(kinds.POD, a.key) == a
    assert await s.pods() == [a, b]
    assert int((await s.api.list(kinds.POD)).version) >= version(a)
    with pytest.raises(AlreadyExists):
        await s.pod("a")
    await s.api.delete(kinds.POD, a.key)
    for call in (s.api.get, s.api.delete, lambda *place: s.api.patch(*place, {}), lambda *_: s.api.evict(a)):
        with pytest.raises(NotFound):
            await call(kinds.POD, a.key)


@contract
async def test_the_pods_on_a_node(s):
    here, there = f"{s.name}-here", f"{s.name}-there"
    b, a = await s.pod("b", nodeName=here), await s.pod("a", nodeName=here)
    elsewhere, _ = await s.pod("c", nodeName=there), await s.pod("unbound")
    a = await s.start(a, phase="Succeeded", ready=False)
    assert (await s.api.pods_on(here), await s.api.pods_on(there)) == ([a, b], [elsewhere])
    await s.api.delete(kinds.POD, b.key, grace_seconds=0)
    assert (await s.api.pods_on(here), await s.api.pods_on(f"{s.name}-none")) == ([a], [])


@contract
async def test_names_are_generated_and_checked(s):
    made = await s.create(CONFIG_MAP, {}, generateName="x" * 70)
    assert (len(made.name), made.name[:58]) == (63, "x" * 58)
    assert await refused(s.create(CONFIG_MAP, {})) == 422
    assert await refused(s.pod("Capital")) == 422
    assert await refused(s.pod(labels={"long": "x" * 64})) == 422
    with pytest.raises(NotFound):
        await s.pod(metadata={"namespace": "absent"})


@contract
async def test_a_merge_patch_merges_maps_and_replaces_lists(s):
    pod = await s.pod(metadata={"finalizers": ["a.io/x", "a.io/y"]}, labels={"drop": "1"})
    patch = {"metadata": {"labels": {"drop": None, "add": "2"}, "finalizers": ["a.io/z"]}}
    patched = await s.api.patch(kinds.POD, pod.key, patch)
    assert (patched.metadata.labels, patched.metadata.finalizers) == ({"app": "p", "add": "2"}, ("a.io/z",))


@contract
async def test_a_patch_that_changes_nothing_keeps_the_version(s):
    for kind, obj in ((kinds.NODE_CLAIM, await s.claim()), (kinds.NODE, await s.create(kinds.NODE, {}))):
        obj = await s.api.patch(kind, obj.key, labels(a="1"))
        for patch in ({}, labels(a="1"), labels(absent=None), {"metadata": {"finalizers": [], "annotations": {}}}):
            assert version(await s.api.patch(kind, obj.key, patch)) == version(obj)


@pytest.mark.parametrize("status", [False, True])
@contract
async def test_preconditions(s, status):
    for kind, obj in ((kinds.NODE_CLAIM, await s.claim()), (kinds.POD, await s.pod())):
        newer = await s.api.patch(kind, obj.key, labels(a="1"))
        with pytest.raises(Conflict):
            await s.api.patch(kind, obj.key, {"metadata": {"resourceVersion": str(version(obj))}}, status=status)
        await s.api.patch(kind, obj.key, {"metadata": {"resourceVersion": str(version(newer))}}, status=status)
        with pytest.raises(Conflict):
            await s.api.delete(kind, obj.key, uid="other")
        await s.api.delete(kind, obj.key, uid=obj.metadata.uid)


@pytest.mark.parametrize(("custom", "status", "outcome"), [(0, 0, 422), (0, 1, 422), (1, 0, 422), (1, 1, 200)])
@contract
async def test_a_uid_in_a_patch(s, custom, status, outcome):
    kind, obj = (kinds.NODE_CLAIM, await s.claim()) if custom else (kinds.POD, await s.pod())
    patch = {"metadata": {"uid": "other"}, "status": {"nodeName" if custom else "message": "n"}}
    call = s.api.patch(kind, obj.key, patch, status=bool(status))
    if outcome == 200:
        assert (await call).status.node_name == "n"
    else:
        assert await refused(call) == outcome


@contract
async def test_generation_counts_changes_of_spec_and_deletion(s):
    pool = await s.create(kinds.NODE_POOL, manifests.pool(), finalizers=[HOLD])
    await s.api.patch(kinds.NODE_POOL, pool.key, labels(a="1"))
    pool = await s.api.patch(kinds.NODE_POOL, pool.key, {"status": {"resources": {"cpu": "1"}}}, status=True)
    assert pool.metadata.generation == 1
    assert (await s.api.patch(kinds.NODE_POOL, pool.key, {"spec": {"weight": 3}})).metadata.generation == 2
    await s.api.delete(kinds.NODE_POOL, pool.key)
    assert (await s.api.get(kinds.NODE_POOL, pool.key)).metadata.generation == 3
    node = await s.create(kinds.NODE, {})
    assert (await s.api.patch(kinds.NODE, node.key, {"spec": {"unschedulable": True}})).metadata.generation == 0


@contract
async def test_status_is_written_only_through_its_subresource(s):
    spec = {"nodeClassRef": manifests.CLASS_REF, "requirements": []}
    claim = await s.create(kinds.NODE_CLAIM, {"spec": spec, "status": {"nodeName": "early"}})
    assert claim.status.node_name == ""
    both = labels(a="1") | {"status": {"nodeName": "n"}}
    claim = await s.api.patch(kinds.NODE_CLAIM, claim.key, both | {"spec": {"expireAfter": "1h"}}, status=True)
    assert (claim.metadata.labels, claim.spec.expire_after, claim.status.node_name) == ({}, "720h", "n")
    claim = await s.api.patch(kinds.NODE_CLAIM, claim.key, both | {"status": {"nodeName": "other"}})
    assert (claim.metadata.labels, claim.status.node_name) == ({"a": "1"}, "n")
    pod = await s.api.patch(kinds.POD, (await s.pod()).key, labels(a="1"), status=True)
    assert pod.metadata.labels["a"] == "1"


@contract
async def test_what_cannot_change(s):
    claim, pod = await s.claim(), await s.pod()
    node = await s.create(kinds.NODE, {"spec": {"providerID": "x://1"}})
    twice = [{"key": "k", "effect": "NoSchedule", "value": value} for value in "ab"]
    assert await refused(s.api.patch(kinds.NODE_CLAIM, claim.key, {"spec": {"expireAfter": "1h"}})) == 422
    assert await refused(s.api.patch(kinds.POD, pod.key, {"spec": {"nodeName": "n"}})) == 422
    assert await refused(s.api.patch(kinds.NODE, node.key, {"spec": {"providerID": "x://2"}})) == 422
    assert await refused(s.api.patch(kinds.NODE, node.key, {"spec": {"taints": twice}})) == 422


@pytest.mark.parametrize(
    "flaw", [{"message": None}, {"reason": "two words"}, {"lastTransitionTime": None}, {"status": "Y"}]
)
@contract
async def test_conditions_are_checked(s, flaw):
    good = {
        "type": "Ready",
        "status": "True",
        "reason": "R",
        "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }
    bad = {name: value for name, value in (good | flaw).items() if value is not None}

    def set_condition(kind, condition):
        return s.api.patch(kind, s.name, {"status": {"conditions": [condition]}}, status=True)

    await s.claim()
    await s.create(kinds.NODE_POOL, manifests.pool())
    await set_condition(kinds.NODE_POOL, good)
    assert await refused(set_condition(kinds.NODE_POOL, bad)) == 422
    if "message" in flaw:  # a claim's conditions need none
        await set_condition(kinds.NODE_CLAIM, bad)
    else:
        assert await refused(set_condition(kinds.NODE_CLAIM, bad)) == 422


# Defaults


@contract
async def test_pod_defaults(s):
    await s.create(PRIORITY_CLASS, {"value": 7, "preemptionPolicy": "Never"})
    resources = {"limits": {"cpu": "2", "memory": "1Gi"}, "requests": {"cpu": "1"}}
    container = {"name": "c", "image": "i", "resources": resources, "ports": [{"containerPort": 80}]}
    own = [{"key": keys.NOT_READY, "operator": "Exists"}]
    pod = await s.pod(containers=[container], priorityClassName=s.name, tolerations=own, hostNetwork=True)
    assert pod.spec.containers[0].resources.requests == {"cpu": "1", "memory": "1Gi"}
    assert pod.spec.containers[0].ports[0].host_port == 80
    assert (pod.spec.priority, pod.spec.preemption_policy, pod.status.phase) == (7, "Never", "Pending")
    assert [(t.key, t.toleration_seconds) for t in pod.spec.tolerations] == [
        (keys.NOT_READY, None),
        (keys.UNREACHABLE, 300),
    ]
    assert await refused(s.pod("q", priorityClassName="absent")) == 403
    gated = await s.pod("gated", schedulingGates=[{"name": "wait"}])
    assert gated.status.condition("PodScheduled").reason == "SchedulingGated"


@contract
async def test_defaults_of_nodes_classes_and_namespaces(s):
    node = await s.create(kinds.NODE, {"status": {"capacity": {"cpu": "2"}}})
    assert [str(taint) for taint in node.spec.taints] == [f"{keys.NOT_READY}:NoSchedule"]
    assert node.status.allocatable == {"cpu": "2"}
    assert (await s.create(kinds.KWOK_NODE_CLASS, manifests.node_class())).status.is_true("Ready")
    assert (await s.api.get(kinds.NAMESPACE, s.name)).metadata.labels == {"kubernetes.io/metadata.name": s.name}


# Deletion


@contract
async def test_finalizers_hold_an_object(s):
    claim = await s.claim(finalizers=[HOLD])
    await s.api.delete(kinds.NODE_CLAIM, claim.key)
    held = await s.api.get(kinds.NODE_CLAIM, claim.key)
    assert (held.deleting, held.metadata.deletion_grace_period_seconds) == (True, 0)
    await s.api.delete(kinds.NODE_CLAIM, claim.key)
    assert await s.api.get(kinds.NODE_CLAIM, claim.key) == held
    assert (
        await refused(s.api.patch(kinds.NODE_CLAIM, claim.key, {"metadata": {"finalizers": [HOLD, "a.io/b"]}})) == 422
    )
    reply = await s.api.patch(kinds.NODE_CLAIM, claim.key, {"metadata": {"finalizers": []}})
    assert (reply.metadata.finalizers, version(reply)) == ((), version(held))
    assert await s.find(kinds.NODE_CLAIM, claim.key) is None


@contract
async def test_a_pods_grace_period_can_only_shorten(s):
    pod = await s.running_pod(terminationGracePeriodSeconds=100)
    await s.api.delete(kinds.POD, pod.key)
    first = (await s.api.get(kinds.POD, pod.key)).metadata
    assert 100 <= (first.deletion_timestamp - first.creation_timestamp).total_seconds() < 130
    for asked, holds in ((200, 100), (None, 100), (60, 60)):
        await s.api.delete(kinds.POD, pod.key, grace_seconds=asked)
        meta = (await s.api.get(kinds.POD, pod.key)).metadata
        assert meta.deletion_grace_period_seconds == holds
        assert meta.deletion_timestamp == first.deletion_timestamp - timedelta(seconds=100 - holds)
    await s.api.delete(kinds.POD, pod.key, grace_seconds=0)
    assert await s.pods() == []


@contract
async def test_unbound_and_finished_pods_get_no_grace(s):
    finished = await s.start(await s.pod("done", nodeName=NO_NODE), ready=False, phase="Succeeded")
    for pod in (await s.pod(), finished):
        await s.api.delete(kinds.POD, pod.key, grace_seconds=30)
    assert await s.pods() == []


@contract
async def test_a_pod_outlasts_its_finalizer_while_it_has_grace(s):
    pod = await s.running_pod(metadata={"finalizers": [HOLD]})
    await s.api.delete(kinds.POD, pod.key)
    await s.api.patch(kinds.POD, pod.key, {"metadata": {"finalizers": None}})
    assert (await s.api.get(kinds.POD, pod.key)).deleting


@contract
async def test_an_object_goes_with_its_last_owner(s):
    a, b = [await s.create(CONFIG_MAP, {}, name=name) for name in "ab"]
    owners = [owner_reference(CONFIG_MAP, owner) | {"controller": False} for owner in (a, b)]
    child = await s.create(CONFIG_MAP, {}, name="child", ownerReferences=owners)
    await s.api.delete(CONFIG_MAP, a.key)
    await s.until(lambda: s.api.get(CONFIG_MAP, child.key), lambda found: len(found.metadata.owner_references) == 1)
    await s.api.delete(CONFIG_MAP, b.key)
    await s.gone(CONFIG_MAP, child.key)
    late = await s.create(CONFIG_MAP, {}, name="late", ownerReferences=owners)
    await s.gone(CONFIG_MAP, late.key)


# Watches


@contract
async def test_a_watch_replays_what_it_missed_and_then_follows(s):
    since = (await s.api.list(kinds.POD)).version
    pod = await s.pod()
    patched = await s.api.patch(kinds.POD, pod.key, labels(a="1"))
    async with aclosing(s.api.watch(kinds.POD, since)) as watch:
        first = await anext(watch)
        assert (first.type, first.object.metadata.resource_version) == ("BOOKMARK", since)
        await s.api.delete(kinds.POD, pod.key)
        events = []
        while not events or events[-1].type != "DELETED":
            if (event := await anext(watch)).object.key == pod.key:
                events.append(event)
    assert [event.type for event in events] == ["ADDED", "MODIFIED", "MODIFIED", "DELETED"]
    assert [event.object for event in events[:2]] == [pod, patched]
    assert events[2].object.deleting
    assert version(events[3].object) > version(events[2].object) > version(patched)


# Eviction


@contract
async def test_eviction_deletes_that_very_pod_gracefully(s):
    pod = await s.running_pod()
    await s.api.evict(pod, dry_run=True)
    assert await s.api.get(kinds.POD, pod.key) == pod
    await s.api.evict(pod)
    await s.api.evict(pod)
    evicted = await s.api.get(kinds.POD, pod.key)
    assert evicted.metadata.deletion_grace_period_seconds == 30
    assert evicted.status.condition("DisruptionTarget").reason == "EvictionByEvictionAPI"
    await s.api.delete(kinds.POD, pod.key, grace_seconds=0)
    namesake = await s.running_pod()
    with pytest.raises(Conflict):
        await s.api.evict(pod)
    assert await s.api.get(kinds.POD, pod.key) == namesake


@contract
async def test_evictions_spend_the_budget_and_dry_runs_do_not(s):
    a, b, c = [await s.running_pod(name, app="web") for name in "abc"]
    pdb = await s.budget("web", 3, minAvailable=2)
    for pod in (a, b, c):
        await s.api.evict(pod, dry_run=True)
    await s.api.evict(a)
    for dry_run in (True, False):
        with pytest.raises(EvictionBlocked):
            await s.api.evict(b, dry_run=dry_run)
    await s.api.evict(a)
    settled = await s.until(lambda: s.api.get(kinds.PDB, pdb.key), lambda found: not found.status.disrupted_pods)
    assert (settled.status.current_healthy, settled.status.expected_pods) == (2, 3)
    await s.running_pod("d", app="web")
    await s.until(lambda: s.api.get(kinds.PDB, pdb.key), lambda found: found.status.disruptions_allowed == 1)
    await s.api.evict(b)


@pytest.mark.parametrize(
    ("phase", "wanted", "policy", "goes"),
    [
        ("Pending", 2, "IfHealthyBudget", True),
        ("Failed", 2, "IfHealthyBudget", True),
        ("Running", 1, "IfHealthyBudget", True),
        ("Running", 2, "IfHealthyBudget", False),
        ("Running", 2, "AlwaysAllow", True),
    ],
)
@contract
async def test_an_unready_pod_under_a_budget_that_allows_nothing(s, phase, wanted, policy, goes):
    ready = await s.running_pod("ready", app="web")
    unready = await s.start(await s.pod(app="web", nodeName=NO_NODE), ready=False, phase=phase)
    await s.budget("web", 1, minAvailable=wanted, unhealthyPodEvictionPolicy=policy)
    if goes:
        await s.api.evict(unready)
    for pod in [ready] if goes else [ready, unready]:
        with pytest.raises(EvictionBlocked):
            await s.api.evict(pod)


@contract
async def test_a_pod_under_two_budgets_cannot_be_evicted(s):
    pod = await s.running_pod(app="web")
    await s.budget("web", 1, minAvailable=0)
    await s.budget("all", 1, minAvailable=0, selector={})
    with pytest.raises(EvictionBlocked, match="more than one") as caught:
        await s.api.evict(pod)
    assert caught.value.status == 500


@pytest.mark.parametrize(
    ("kind", "limit", "ready", "expected", "desired", "allowed"),
    [
        (DEPLOYMENT, {"minAvailable": 2}, 4, 5, 2, 2),
        (DEPLOYMENT, {"minAvailable": "50%"}, 5, 5, 3, 2),
        (DEPLOYMENT, {"maxUnavailable": 1}, 4, 5, 4, 0),
        (DEPLOYMENT, {"maxUnavailable": "30%"}, 5, 5, 3, 2),
        (DEPLOYMENT, {"maxUnavailable": 9}, 2, 5, 0, 2),
        (DEPLOYMENT, {}, 5, 0, 0, 0),
        (STATEFUL_SET, {"maxUnavailable": 1}, 1, 5, 4, 0),
    ],
)
@contract
async def test_budget_arithmetic(s, kind, limit, ready, expected, desired, allowed):
    await s.create(kind, manifests.workload(kind.name, "web", "1", {"replicas": 5}, nodeName=NO_NODE))
    pods = await s.until(s.pods, lambda pods: len(pods) == (5 if kind is DEPLOYMENT else 1))
    for pod in pods[:ready]:
        await s.start(pod)
    status = (await s.budget("web", ready, **limit)).status
    assert (status.expected_pods, status.desired_healthy, status.disruptions_allowed) == (expected, desired, allowed)


@contract
async def test_a_budget_that_needs_a_scale_allows_nothing_for_bare_pods(s):
    pod = await s.running_pod(app="web")
    assert (await s.budget("web", 1, maxUnavailable=1)).status.expected_pods == 0
    with pytest.raises(EvictionBlocked):
        await s.api.evict(pod)


@contract
async def test_a_budget_that_needs_a_scale_allows_nothing_for_a_job(s):
    template = manifests.pod_template("web", nodeName=NO_NODE, restartPolicy="Never")
    await s.create(kinds.JOB, {"spec": {"template": template}}, name="web")
    [pod] = await s.until(s.pods, bool)
    await s.start(pod)
    pdb = await s.create(kinds.PDB, manifests.pdb("web", maxUnavailable=1))
    await asyncio.sleep(1)
    assert (await s.api.get(kinds.PDB, pdb.key)).status.disruptions_allowed == 0
    with pytest.raises(EvictionBlocked):
        await s.api.evict(pod, dry_run=True)
