"""The pool's settings, as they apply to a deleted claim."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM, POD
from nodesmith.kube.port import ApiError
from nodesmith.sim.cluster.kubelets import READY_TIME, STOP_TIME
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, idle_pool, virtual

FORCE = {"on-drain-timeout": "Force"}
CLOSED = m.pdb("web", maxUnavailable=0)
START = 60


async def draining(settings, *manifests):
    world = World(idle_pool(settings=settings), claim("a", pool="default"), *manifests)
    await world.run(seconds=START)
    world.delete(NODE_CLAIM, "a")
    return world


def deletions(world):
    """When each pod was told to stop, in seconds from the claim's deletion, and its grace period."""
    first = {}
    for second, pod in world.versions(POD):
        if pod.deleting:
            first.setdefault(pod.metadata.uid, (int(second) - START, pod.metadata.deletion_grace_period_seconds))
    return list(first.values())


def drained(world):
    return world.claims[0].status.condition("Drained").message


@pytest.mark.parametrize(
    ("settings", "second", "named"),
    [
        ({}, 600, "drain-timeout, 10m"),
        ({"drain-timeout": "90s"}, 90, "drain-timeout, 1m30s"),
        ({"max-eviction-attempts": "4"}, 7, "max-eviction-attempts, 4"),
    ],
)
@virtual
async def test_force_deletes_despite_the_pdb_with_the_full_grace_period(settings, second, named):
    world = await draining(FORCE | settings, m.deployment("web", 2), CLOSED)
    await world.until(lambda: not world.claims, seconds=second + 40)
    assert deletions(world) == [(second, 30)] * 2
    assert [named in message for message in world.events("Disrupted")] == [True] * 2


@pytest.mark.parametrize("settings", [{}, {"max-eviction-attempts": "2"}])
@virtual
async def test_without_force_it_waits_and_says_for_what(settings):
    world = await draining(settings, m.deployment("web", 1), CLOSED)
    await world.run(minutes=9)
    assert ("timed out" in drained(world)) == bool(settings)
    await world.run(minutes=60)
    assert deletions(world) == []
    assert "PodDisruptionBudget default/web" in drained(world)
    assert "timed out" in drained(world)


@virtual
async def test_no_setting_overrides_do_not_disrupt():
    annotations = {keys.DO_NOT_DISRUPT: "true", READY_TIME: "24h"}
    settings = FORCE | {"delete-unready-after": "1m"}
    world = await draining(settings, m.deployment("web", 1, annotations=annotations), CLOSED)
    await world.run(minutes=60)
    assert (deletions(world), keys.DO_NOT_DISRUPT in drained(world)) == ([], True)


@virtual
async def test_the_timeout_counts_from_the_last_progress_and_beyond_grace_periods():
    slow = m.deployment("slow", 1, annotations={STOP_TIME: "20m"}, terminationGracePeriodSeconds=3600)
    world = await draining(FORCE, slow, m.deployment("web", 1), CLOSED)
    await world.until(lambda: not world.claims, seconds=1900)
    assert deletions(world) == [(0, 3600), (1800, 30)]


@virtual
async def test_an_outage_of_the_eviction_api_is_no_refusal():
    def fail(request):
        if request.verb == "evict":
            raise ApiError("no reply")

    world = await draining(FORCE | {"max-eviction-attempts": "1"}, m.deployment("web", 1), CLOSED)
    world.network.before.append(fail)
    await world.run(minutes=20)
    assert deletions(world) == []


@virtual
async def test_force_ends_a_drain_whose_pod_keeps_coming_back():
    web = m.deployment("web", 1, nodeSelector={keys.HOSTNAME: "node-1"}, tolerations=[{"operator": "Exists"}])
    world = await draining(FORCE, web, CLOSED)
    await world.until(lambda: not world.claims, seconds=1300)
    assert len(world.events("Disrupted")) == 1


@virtual
async def test_only_the_unready_pod_is_deleted_despite_the_pdb():
    sick = m.pod("sick", app="web", annotations={READY_TIME: "24h"})
    manifests = sick, m.pod("well", app="web"), m.pdb("web", minAvailable=2)
    world = await draining({"delete-unready-after": "5m"}, *manifests)
    await world.run(minutes=30)
    ((second, grace),) = deletions(world)
    assert (270 <= second <= 275, grace) == (True, 30)  # it was bound 30 s before the drain began
    assert [pod.name for pod in world.pods()] == ["well"]
    assert "delete-unready-after" in world.events("Disrupted")[0]
