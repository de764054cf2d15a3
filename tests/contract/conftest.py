"""Runs each contract test twice: against the in-memory API in virtual time, and against the real one."""

import asyncio
import itertools
from random import Random

import pytest

from nodesmith.api import kinds
from nodesmith.kube.client import connect
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import VirtualClock, run_virtual
from tests.contract.subject import Subject

_numbers = itertools.count()


@pytest.fixture(params=["memory", pytest.param("real", marks=pytest.mark.control_plane)])
def run_contract(request):
    name = f"test-{next(_numbers)}"

    async def exercise(test, api):
        await api.create(kinds.NAMESPACE, {"metadata": {"name": name}})
        async with asyncio.timeout(120):
            await test(Subject(api, name))

    async def in_memory(test):
        cluster = SimCluster(VirtualClock(), Random(0), ())
        running = asyncio.create_task(cluster.run())
        await exercise(test, cluster.client())
        running.cancel()

    async def for_real(test, plane):
        async with connect(plane.kubeconfig) as api:
            await exercise(test, api)

    if request.param == "memory":
        return lambda test: run_virtual(in_memory(test))
    plane = request.getfixturevalue("control_plane")
    return lambda test: asyncio.run(for_real(test, plane))
