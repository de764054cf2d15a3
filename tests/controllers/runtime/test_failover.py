"""Two replicas behind the Lease, with the leader killed at each of its writes in turn."""

import asyncio
import itertools
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import EVENT
from nodesmith.controllers.runtime.queue import until_current
from nodesmith.kube.lease import LEASE
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.loop import run_virtual
from tests.kube.faults import client_of
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout
from tests.support.kube.elections import election_of


class Replicas(Layout):
    def start(self):
        leases = ApiServer(self.clock, Random(0), more_kinds=[LEASE])
        self.killed_at = self.in_control_at = None
        self._replicas = {name: self._replica(leases, name) for name in ("first", "second")}

    def _replica(self, leases, name):
        async def work():
            self._leader = name
            Layout.start(self)
            await until_current(self.context)
            self.in_control_at = self.seconds
            await self._operator_task

        async def campaign():
            await asyncio.sleep(0.7 * (name == "second"))
            await election_of(api, self.clock, "kube-system/leader", name).lead(work)

        api = client_of(leases)
        return api, self._spawn(campaign())

    def kill_leader_at(self, moment, nth):
        writes = itertools.count(1)

        def strike(request):
            if request.writes and request.kind is not EVENT and next(writes) == nth:
                api, campaign = self._replicas[self._leader]
                api.network.hanging = True  # a killed process releases nothing
                self._operator_task.cancel()
                campaign.cancel()
                self.killed_at = self.seconds

        getattr(self.network, moment).append(strike)

    def check(self):
        self.checkers.finish()
        assert (self.checkers.violations, self.marked, self.pending()) == ([], [], [])
        assert len(self.claims) == len(self.nodes) == len(self.instances)
        assert not any(keys.MOVE in claim.metadata.annotations for claim in self.claims)
        if self.killed_at:
            assert self.killed_at + 12 < self.in_control_at < self.killed_at + 20


async def a_launch(moment, nth):
    world = Replicas()
    await world.run(seconds=10)
    world.kill_leader_at(moment, nth)
    world.apply(m.deployment("web", 1, "1"))
    await world.run(minutes=4)
    world.check()
    assert (len(world.claims_ever), len(world.launched), len(world.running("web"))) == (1, 1, 1)
    return world.killed_at


async def a_move(moment, nth):
    world = Replicas()
    (big,) = await world.add_nodes("s16")
    await world.place(big, m.deployment("web", 1, "1"))
    await world.thaw()
    world.kill_leader_at(moment, nth)
    await world.run(minutes=6)
    world.check()
    assert (world.fleet, world.launches, len(world.launched), len(world.evictions)) == (["s2"], 1, 2, 1)
    return world.killed_at


@pytest.mark.parametrize(
    ("story", "moment", "fewest_writes"), [(a_launch, "before", 6), (a_launch, "after", 6), (a_move, "after", 15)]
)
def test_the_standby_finishes_the_work_with_nothing_leaked_or_doubled(story, fewest_writes, moment):
    nth = 1
    while run_virtual(story(moment, nth)):
        nth += 1
    assert nth > fewest_writes
