"""A broken controller takes a workload down or leaks a detached pod, and is caught. A careful one is not."""

import asyncio
from datetime import timedelta

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import TEMPLATE_HASH
from nodesmith.api.kinds import DEPLOYMENT
from nodesmith.api.unstructured import merged
from nodesmith.kube.port import Refused
from nodesmith.planning.rules.detached import detaching, putting_back
from nodesmith.sim.observer import CONTROLLER, USER
from tests.sim.checkers.test_harm import count
from tests.sim.world import node
from tests.support import manifests as m

POOL = m.pool(after="Never")
ON, OFF = ({keys.SUCCESSOR_FIRST: choice} for choice in ("true", "false"))
RECREATE = merged(m.deployment("web", 1), {"spec": {"strategy": {"type": "Recreate"}}})
BY_HASH = {"matchExpressions": [{"key": TEMPLATE_HASH, "operator": "Exists"}]}
EBS = [{"name": "data", "awsElasticBlockStore": {"volumeID": "vol-1"}}]


def begin(checked):
    """Marks the pods' node as a source, beside another node for their successors. Returns the pods."""
    pods, source = checked.pods("web"), checked.claim_under("web")
    checked.cluster.apply(node("spare"))
    checked.mark(source, "Drifted")
    return pods


async def detach(checked, pod):
    deployment = checked.cluster.get(DEPLOYMENT, "default/web")
    meta = detaching(pod, deployment, 1, checked.cluster.clock.now(), timedelta(minutes=10))
    return await checked.api.patch(kinds.POD, pod.key, {"metadata": meta})


def annotated(manifest, annotations):
    return merged(manifest, {"metadata": {"annotations": annotations}})


@pytest.mark.parametrize(
    ("replicas", "pdb", "evictions", "pause", "found"),
    [
        (2, None, 2, 1, "was the last Ready replica"),
        (2, "100%", 2, 1, "was the last Ready replica"),
        (2, None, 2, 6, ""),
        (7, None, 2, 1, "has no PDB, and was evicted with 1 of 7"),
        (8, None, 2, 1, ""),
        (8, None, 3, 1, "has no PDB, and was evicted with 2 of 8"),
        (8, "50%", 3, 1, ""),
    ],
)
def test_replicas_that_go_together(replicas, pdb, evictions, pause, found):
    async def rogue(checked):
        for pod in (begin(checked))[:evictions]:
            await checked.api.evict(pod)
            await asyncio.sleep(pause)

    manifests = [POOL, m.deployment("web", replicas), *([m.pdb("web", maxUnavailable=pdb)] if pdb else [])]
    assert count(f"Does no harm: .*{found}", manifests, rogue) == bool(found)


def test_an_unready_replica_that_goes_in_the_same_wave_still_counts_among_the_replicas():
    async def rogue(checked):
        checked.cluster.kubelets.set_ready(checked.pods("web")[0].key, False)
        await asyncio.sleep(70)
        for pod in begin(checked)[:3]:
            await checked.api.evict(pod)

    assert count("Does no harm", [POOL, m.deployment("web", 8)], rogue) == 0


@pytest.mark.parametrize(("by_user", "found"), [(False, 1), (True, 0)])
def test_an_expired_node_is_drained_with_care_and_one_that_the_user_deleted_need_not_be(by_user, found):
    async def rogue(checked):
        await asyncio.sleep(120)
        checked.server.delete(kinds.NODE_CLAIM, checked.claims[0].name, USER if by_user else CONTROLLER)
        for pod in checked.pods("web"):
            await checked.api.evict(pod)

    pool = m.pool(after="Never", template={"expireAfter": "5m"})
    assert count("Does no harm: .* the last Ready replica", [pool, m.deployment("web", 2)], rogue) == found


@pytest.mark.parametrize(
    ("web", "withheld", "says_why", "found"),
    [
        (m.deployment("web", 1), False, True, "although it could be detached"),
        (m.deployment("web", 1), True, True, ""),
        (RECREATE, False, True, ""),
        (RECREATE, False, False, "with no event that says why"),
        (m.stateful_set("web", 1), False, False, "with no event that says why"),
    ],
)
def test_a_last_replica_that_is_evicted_plainly(web, withheld, says_why, found):
    async def rogue(checked):
        (pod,) = begin(checked)
        if withheld:
            checked.api.withheld.add(("patch", kinds.POD))
            with pytest.raises(Refused):
                await detach(checked, pod)
        await checked.api.evict(pod)
        if says_why:
            checked.say(pod, "EvictedWithoutSuccessor", "since")
        await asyncio.sleep(330)

    assert count(f"Does no harm: .*{found}", [POOL, web], rogue) == bool(found)


@pytest.mark.parametrize(
    ("manifests", "found"),
    [
        ([m.deployment("web", 1)], ""),
        ([RECREATE], "allows no extra pod"),
        ([m.deployment("web", 1, annotations=OFF)], "turned off for it"),
        ([m.deployment("web", 1), annotated(POOL, OFF)], "turned off for its pool"),
        ([m.deployment("web", 1, volumes=EBS)], "only one node can mount"),
        ([m.deployment("web", 1, tolerations=[{"operator": "Exists"}])], "to the same node"),
        ([m.deployment("web", 1), m.pdb("web", selector=BY_HASH, maxUnavailable=1)], "by its hash"),
        ([m.deployment("web", 1, topologySpreadConstraints=[m.spread("web", keys.ZONE)])], "skew its spread"),
        ([m.deployment("web", 1, affinity=m.apart_from("web", keys.ZONE))], "keep its successor out"),
    ],
)
def test_a_pod_that_is_detached_where_that_is_unsafe(manifests, found):
    async def rogue(checked):
        await detach(checked, *begin(checked))

    assert count(f"Does no harm: .*{found}", [POOL, *manifests], rogue) == bool(found)


@pytest.mark.parametrize(
    ("limit", "where", "found"),
    [
        ({"minAvailable": 1}, "", 1),
        ({"minAvailable": 1}, "pool", 0),
        ({"maxUnavailable": 0}, "pool", 1),
        ({"minAvailable": "100%"}, "pool", 1),
        ({"maxUnavailable": 0}, "pdb", 0),
        ({"maxUnavailable": 0}, "pod", 0),
    ],
)
def test_a_pod_that_is_detached_past_its_pdb(limit, where, found):
    async def rogue(checked):
        await detach(checked, *begin(checked))

    choice = {"pool": {}, "pdb": {}, "pod": {}, where: ON}
    manifests = [annotated(POOL, choice["pool"]), annotated(m.pdb("web", **limit), choice["pdb"])]
    manifests.append(m.deployment("web", 1, annotations=choice["pod"]))
    assert count("Does no harm: .* past PodDisruptionBudget", manifests, rogue) == found


@pytest.mark.parametrize(
    ("seconds", "found"),
    [
        (1, "Does no harm: .* before a successor"),
        (15, "Does no harm: .* before a successor"),
        (30, ""),
        (60, "Crash-only"),
    ],
)
def test_a_detached_pod_that_is_evicted_too_soon_or_too_late(seconds, found):
    async def rogue(checked):
        pod = await detach(checked, *begin(checked))
        await asyncio.sleep(seconds)
        await checked.api.evict(pod)

    web = merged(m.deployment("web", 1), {"spec": {"minReadySeconds": 20}})
    assert count(found, [POOL, web], rogue) == bool(found)


def adopt(checked, pod):
    label = {TEMPLATE_HASH: putting_back(pod)["labels"][TEMPLATE_HASH]}
    checked.server.patch(kinds.POD, pod.key, {"metadata": {"labels": label}}, USER)


@pytest.mark.parametrize(("seconds", "found"), [(28, 0), (32, 1)])
@pytest.mark.parametrize(
    ("why", "happen", "after"),
    [
        ("its node went back", lambda checked, pod: checked.unmark(checked.claims[0]), 0),
        ("a pause", lambda checked, pod: checked.cluster.pause(), 0),
        ("its Deployment ceased", lambda checked, pod: checked.cluster.scale("web", 0), 0),
        ("its Deployment began a rollout", lambda checked, pod: checked.cluster.restart("web"), 0),
        ("a ReplicaSet adopted it", adopt, 0),
        ("its deadline", lambda checked, pod: None, 600),
    ],
)
def test_a_detached_pod_that_is_no_longer_wanted(why, happen, after, seconds, found):
    async def rogue(checked):
        pod = await detach(checked, *begin(checked))
        checked.cluster.timings.pod_start = 10**6
        await asyncio.sleep(1)
        happen(checked, pod)
        await asyncio.sleep(after + seconds - bool(after))
        await checked.api.patch(kinds.POD, pod.key, {"metadata": putting_back(checked.cluster.get(kinds.POD, pod.key))})

    assert count(f"Crash-only: .* stays detached .* after {why}", [POOL, m.deployment("web", 1)], rogue) == found


def test_a_detached_pod_that_is_called_a_bare_pod():
    async def rogue(checked):
        pod = await detach(checked, *begin(checked))
        checked.say(checked.claims[0], "DisruptionBlocked", f"pod {pod.key} has no controller, and would be lost")

    assert count("Explains: .* is detached", [POOL, m.deployment("web", 1)], rogue) == 1


def test_a_launch_for_the_successor_of_a_detached_pod_is_a_rebuy():
    async def rogue(checked):
        checked.mark(checked.claims[0])
        await detach(checked, checked.pods("web")[0])
        await asyncio.sleep(5)
        checked.buy()
        await asyncio.sleep(60)

    assert count("Settles: .* is a rebuy", [POOL, m.deployment("web", 1)], rogue) == 1
