"""Incidents of several steps, which single random acts would hardly ever bring about."""

import asyncio
from contextlib import suppress

from nodesmith.api import keys, kinds
from nodesmith.sim.cluster.cloud import SPOT_NOTICE_SECONDS
from nodesmith.sim.cluster.context import NodeBootSettings
from nodesmith.sim.observer import USER
from tests.support import manifests as m


class ScriptedIncidents:
    """The incidents that a seed may draw. Their methods' names are printed in its trace."""

    def __init__(self, cluster, layout, random, trace, users):
        self.users = users
        self.cluster, self.layout, self.random, self.trace = cluster, layout, random, trace

    async def maybe_one(self):
        if self.random.random() < 0.7:
            incidents = [self.broken_roll, self.pause_in_a_move, self.flapping_spot, self.repacking, self.zone_cut_off]
            incidents += [
                self.roll_at_the_limit,
                self.bystanders_in_a_roll,
                self.admission_in_a_move,
                self.batch_left_behind,
            ]
            incident = self.random.choice(incidents)
            self.trace.count(f"drill: {incident.__name__}")
            await incident()

    async def broken_roll(self):
        timeout = {"metadata": {"annotations": {keys.OWN_PREFIX + "roll-ready-timeout": "1m"}}}
        for pool in self.layout.pools:
            patch = timeout | {"spec": {"disruption": {"budgets": [{"nodes": "3"}]}}}
            self.cluster.server.patch(kinds.NODE_POOL, pool, patch, USER)
        self.cluster.resume()
        self.cluster.apply(self.layout.plain_app(5, "250m", host_port=9000))
        await asyncio.sleep(180)
        self._publish_image(broken=True)
        await asyncio.sleep(900)

    async def pause_in_a_move(self):
        self._publish_image(broken=False)
        await self._next("on_move")
        await asyncio.sleep(self.random.choice([0.02, 2, 10, 33]))
        self.cluster.pause()
        await asyncio.sleep(120)

    async def zone_cut_off(self):
        self.trace.say(f"cut off: {self.cluster.nodes.cut_off(self.random.choice(m.ZONES), 1800)}")
        await asyncio.sleep(1800)

    async def roll_at_the_limit(self):
        self.cluster.resume()
        self.trace.say(f"at its limit: {self.users.fill_limit()}")
        self._publish_image(broken=False)
        await asyncio.sleep(self.random.choice([60, 600]))

    async def bystanders_in_a_roll(self):
        """Nodes with room are rolled slowly. While some are fenced, a workload is deployed and an agent updated."""
        name = f"app{len(self.layout.apps)}"
        spread = [m.spread(name, keys.ZONE)]
        self.cluster.apply(self.layout.plain_app(9, "250m", host_port=9002, topologySpreadConstraints=spread))
        self.cluster.apply(m.daemon_set("late", "100m"))
        self.cluster.resume()
        self._set_budgets("1")
        await asyncio.sleep(180)
        self._publish_image(broken=False)
        for _ in range(self.random.randint(1, 3)):
            if await self._next("on_fence"):
                self.trace.count("bystander deployed beside fences")
            await asyncio.sleep(self.random.choice([0.02, 0.5, 5]))
            self.cluster.apply(self.layout.plain_app(6, "100m"))
            self.users.update_daemons()
            await asyncio.sleep(30)

    async def admission_in_a_move(self):
        self.cluster.resume()
        if self.random.random() < 0.5:
            self._publish_image(broken=False)
        else:
            self.users.resize_all(lambda replicas: (replicas + 1) // 2)
        await self._next("on_move")
        self.trace.say(f"admission: {self.random.choice([self.users.refuse_pods, self.users.enlarge_pods])()}")
        await asyncio.sleep(900)

    async def batch_left_behind(self):
        """Work shares its nodes with a large workload, which then goes."""
        self.cluster.resume()
        self.cluster.apply(large := self.layout.plain_app(4, "3"))
        for kind in ("Job", "Job", "Workflow"):
            self.users.add_app(kind)
        await asyncio.sleep(90)
        self.cluster.scale(large["metadata"]["name"], 0)
        await asyncio.sleep(self.random.choice([60, 400]))

    async def _next(self, hook):
        """Whether the trace called the hook within 10 minutes."""
        happened = asyncio.Event()
        setattr(self.trace, hook, happened.set)
        with suppress(TimeoutError):
            await asyncio.wait_for(happened.wait(), 600)
        return happened.is_set()

    async def flapping_spot(self):
        cloud = self.cluster.provider
        for notice in (0, SPOT_NOTICE_SECONDS) * 3:  # a controller without an interruption queue gets none
            await asyncio.sleep(180)
            for machine in list(cloud.machines.values()):
                if machine.offering.capacity_type == keys.SPOT and not machine.stopping:
                    cloud.interrupt(machine.instance.provider_id, notice)

    async def no_node_joins(self):
        """For long enough that two claims in a row time out, which makes their pool unhealthy."""
        self.trace.count("drill: no_node_joins")
        cloud = self.cluster.provider
        usual, cloud.boot = cloud.boot, NodeBootSettings(joins=False)
        self.cluster.apply(self.layout.plain_app(2, "3", host_port=9001))
        await asyncio.sleep(33 * 60)
        cloud.boot = usual

    async def repacking(self):
        self.cluster.resume()
        self._set_budgets("0")
        await self.grow_pod_by_pod()
        await asyncio.sleep(150)
        self._set_budgets("100%")
        await asyncio.sleep(self.random.uniform(10, 60))
        self.users.act()
        await asyncio.sleep(120)

    async def grow_pod_by_pod(self):
        """Pod by pod, so that each gets a small node, and they are too many for one large one."""
        names = []
        for key, skew in self.random.sample([(None, 0), (None, 0), (keys.ZONE, 1), (keys.HOSTNAME, 3)], 3):
            name = f"app{len(self.layout.apps)}"
            rules = {"topologySpreadConstraints": [m.spread(name, key, maxSkew=skew)]} if key else {}
            self.cluster.apply(self.layout.plain_app(0, self.random.choice(["1100m", "1300m", "1500m"]), **rules))
            self.cluster.apply(*([m.pdb(name, maxUnavailable=2)] if self.random.random() < 0.3 else []))
            names.append(name)
        for replicas in range(1, self.random.randint(7, 9)):
            for name in names:
                self.cluster.scale(name, replicas)
                await asyncio.sleep(1.5)

    def _set_budgets(self, nodes):
        for pool in self.layout.pools:
            patch = {"spec": {"disruption": {"budgets": [{"nodes": nodes}]}}}
            self.cluster.server.patch(kinds.NODE_POOL, pool, patch, USER)

    def _publish_image(self, *, broken):
        cloud = self.cluster.provider
        cloud.image, cloud.image_is_broken = f"{cloud.image}d", broken
