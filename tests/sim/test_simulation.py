import asyncio
from random import Random

import pytest

from nodesmith.api import kinds
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import VirtualClock, run_virtual
from nodesmith.sim.simulation import Simulation
from tests.support import manifests as m


def small_cluster():
    cluster = SimCluster(VirtualClock(), Random(0), m.small_catalogue())
    cluster.apply(m.node_class(), m.pool())
    return cluster


def test_nothing_is_bought_while_the_operator_is_down():
    async def main():
        cluster = small_cluster()
        async with Simulation(cluster) as simulation:
            await asyncio.sleep(10)
            simulation.kill()
            cluster.apply(m.deployment("web", 2, "500m"))
            await asyncio.sleep(300)
            assert not cluster.all(kinds.NODE_CLAIM)
            simulation.start()
            await asyncio.sleep(300)
        assert [pod.ready for pod in cluster.all(kinds.POD)] == [True, True]
        assert simulation.errors == []

    run_virtual(main())


def test_a_crash_of_the_operator_ends_the_run():
    async def crash():
        raise ZeroDivisionError

    async def main():
        cluster = small_cluster()
        cluster.provider.run = crash
        async with Simulation(cluster):
            await asyncio.sleep(10)

    with pytest.raises(ExceptionGroup) as caught:
        run_virtual(main())
    assert caught.group_contains(ZeroDivisionError)
