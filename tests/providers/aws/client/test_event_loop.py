"""Work that grows with the account leaves turns to the event loop, on which the Lease is renewed."""

import asyncio
from collections import Counter

import pytest
from prometheus_client import Gauge

from nodesmith.providers.aws.catalogue import cache, offerings
from nodesmith.providers.aws.launch import launcher
from nodesmith.providers.port import InsufficientCapacity
from nodesmith.sim.observer import USER
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.rig import aws_rig


@pytest.fixture
async def calls_by_turn(monkeypatch):
    """Gives a function that watches another, and counts its calls in each turn of the loop."""
    loop = asyncio.get_running_loop()

    def watch(owner, name):
        counts, turns, watched = Counter(), [0], getattr(owner, name)

        def counted(*args, **options):
            counts[turns[-1]] += 1
            loop.call_soon(turns.append, turns[-1] + 1)
            return watched(*args, **options)

        monkeypatch.setattr(owner, name, counted)
        return counts

    return watch


async def test_launches_catalogues_and_gauges_are_worked_on_a_little_at_a_time(account, calls_by_turn, monkeypatch):
    async def plan_eagerly():
        while not all(rig.provider.instance_types(each) for each in rig.ctx.store.all(rig.class_kind)):
            await asyncio.sleep(0.001)

    monkeypatch.setattr(cache, "AT_A_TIME", 10)
    series = calls_by_turn(Gauge, "set")
    async with aws_rig(account) as rig:
        await rig.provider.periodic_tasks["providers.offering"]()
        assert series.total() > 300
        assert max(series.values()) <= 20

        choices = calls_by_turn(launcher, "choose")
        burst = (rig.launch(rig.claim(requests={"cpu": "9000"})) for _ in range(5))
        assert {type(outcome) for outcome in await asyncio.gather(*burst, return_exceptions=True)} == {
            InsufficientCapacity
        }
        assert list(choices.values()) == [1] * 5

        for name in "ab":
            rig.server.create(rig.class_kind, {"metadata": {"name": name}, "spec": ec2_class()["spec"]}, USER)
        await rig.start(dry_run=True)
        catalogues = calls_by_turn(offerings, "types_for")
        await plan_eagerly()
        assert list(catalogues.values()) == [1] * 3
