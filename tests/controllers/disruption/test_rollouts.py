"""Consolidation waits for a rollout, and not for ever."""

from nodesmith.api import keys
from nodesmith.api.kinds import DEPLOYMENT
from nodesmith.controllers.disruption import controller
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, PROTECTED, names
from tests.support.controllers.world import virtual


def one_at_a_time(replicas, cpu, seconds):
    """A Deployment that replaces a pod every so many seconds."""
    strategy = {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    return m.workload(
        "Deployment", "web", cpu, {"replicas": replicas, "minReadySeconds": seconds, "strategy": strategy}
    )


async def rolling_on_an_oversized_node():
    world = Layout(frozen_pool(settings={"consolidate-busy-after": "2m"}))
    (big,) = await world.add_nodes("s16")
    await world.place(big, one_at_a_time(4, "200m", 300))
    await world.run(minutes=6)
    world.cluster.restart("web", DEPLOYMENT)
    await world.thaw()
    return world, big


@virtual
async def test_a_node_stays_through_a_long_rollout_and_goes_after_it():
    world, big = await rolling_on_an_oversized_node()
    await world.run(minutes=19)
    assert (names(world), world.evictions, world.staying()) == ({big}, [], {"RollingOut"})
    await world.settles()
    assert big not in names(world)


@virtual
async def test_a_paused_rollout_lets_go_after_the_progress_deadline():
    world, big = await rolling_on_an_oversized_node()
    world.patch(DEPLOYMENT, "default/web", {"spec": {"paused": True}})
    await world.run(minutes=9)
    assert (world.launches, world.staying()) == (0, {"RollingOut"})
    await world.run(minutes=7)
    assert world.launches == 1
    await world.settles()
    assert big not in names(world)


@virtual
async def test_drift_does_not_wait():
    world, big = await rolling_on_an_oversized_node()
    world.drift()
    await world.run(minutes=8)
    assert big not in names(world)


@virtual
async def test_in_a_large_cluster_the_end_is_noticed_on_nodes_that_have_not_changed(monkeypatch):
    monkeypatch.setattr(controller, "FEW_NODES", 1)
    monkeypatch.setattr(controller, "MOST_CHANGED", 1)
    world = Layout(frozen_pool("default", ONLY_S4))
    first, _ = await world.add_nodes("s4", "s4")
    await world.place(
        first,
        m.deployment(
            "web", 1, "3", annotations={f"{keys.OWN_PREFIX}stop-time": "100s"}, terminationGracePeriodSeconds=100
        ),
    )
    world.cluster.restart("web", DEPLOYMENT)
    await world.thaw()
    await world.place(first, m.deployment("other", 1, "900m", annotations=PROTECTED))
    await world.until(lambda: len(world.pods("web")) == 1)
    assert "RollingOut" in world.staying()
    await world.run(seconds=20)
    assert "RollingOut" not in world.staying()
