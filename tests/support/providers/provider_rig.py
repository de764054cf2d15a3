"""A provider as `run` builds it, against the in-memory API server. The test plays the lifecycle controller."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from random import Random

import structlog

from nodesmith.api import keys, kinds
from nodesmith.api.core.quantity import format_resources
from nodesmith.api.kinds import EVENT, NODE, NODE_CLAIM
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import assemble
from nodesmith.kube.informer import keep_current
from nodesmith.providers.host import Flags, ProviderFactory
from nodesmith.providers.loading import ProviderChoice
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.observer import USER


class Rig:
    """It is the clock too: the real one, plus what has been skipped."""

    def __init__(self, factory, **flags):
        self._factory, self.flags, self._skipped, self._tasks = factory, flags, timedelta(), []
        self.class_kind = ProviderChoice(factory, Flags(**flags)).class_kind
        self.server = ApiServer(self, Random(repr(flags)), more_kinds=[self.class_kind])

    def now(self):
        return datetime.now(UTC) + self._skipped

    def skip(self, minutes):
        self._skipped += timedelta(minutes=minutes)

    async def start(self, **flags):
        """Or restarts it, as after a kill."""

        def build(host):
            self.provider = self._factory.build(host)
            return self.provider

        await self.stop()
        api, log = SimClient(self.server, network=SimNetwork(0, 0)), structlog.get_logger()
        factory = ProviderFactory(build, self._factory.class_kind, self._factory.canary_kind)
        choice = ProviderChoice(factory, Flags(**self.flags | flags))
        self.ctx = ctx = assemble(api, choice, self, Random(0), Settings(), log, Metrics(), offload=None)
        self._run(ctx.events.run(), *(keep_current(api, ctx.store, kind, log) for kind in ctx.store.kinds))
        await self.until(lambda: ctx.store.current)
        self._run(self.provider.run())

    def _run(self, *work):
        self._tasks += map(asyncio.create_task, work)

    async def stop(self):
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def until(self, holds):
        async with asyncio.timeout(60):
            while not (result := holds()):
                await asyncio.sleep(0.02)
        return result

    @property
    def node_class(self):
        return self.server.get(self.class_kind, "default")

    @property
    def types(self):
        return self.provider.instance_types(self.node_class)

    async def ready(self):
        """Waits until the class has been resolved at its latest generation, and has a catalogue."""

        def resolved():
            node_class = self.node_class
            ready, generation = node_class.status.condition("Ready"), node_class.metadata.generation
            return ready and (ready.status, ready.observed_generation) == ("True", generation) and self.types

        await self.until(resolved)

    async def edit_class(self, **spec):
        self.server.patch(self.class_kind, "default", {"spec": spec}, USER)
        await self.ready()

    def claim(self, *requirements, labels=None, requests=None):
        ref = {"group": self.class_kind.group, "kind": self.class_kind.name, "name": "default"}
        meta = {"generateName": "default-", "labels": {keys.NODE_POOL: "default"} | (labels or {})}
        resources = {"requests": requests or {"cpu": "1"}}
        spec = {"nodeClassRef": ref, "requirements": list(requirements), "resources": resources}
        return self.server.create(
            NODE_CLAIM, {"metadata": meta | {"finalizers": [keys.TERMINATION]}, "spec": spec}, USER
        )

    def latest(self, claim):
        return self.server.get(NODE_CLAIM, claim.name)

    async def launch(self, claim, avoid=()):
        return await self.provider.launch(claim, self.node_class, set(avoid))

    async def running(self, *requirements, **options):
        """A claim that has been launched, with the launch recorded on it."""
        claim = self.claim(*requirements, **options)
        instance = await self.launch(claim)
        meta = {"labels": dict(instance.labels), "annotations": dict(instance.annotations)}
        self.server.patch(NODE_CLAIM, claim.name, {"metadata": meta}, USER)
        status = {part: format_resources(getattr(instance, part)) for part in ("capacity", "allocatable")}
        status |= {"providerID": instance.provider_id, "imageID": instance.image_id}
        self.server.set_conditions(NODE_CLAIM, claim.name, [{"type": "Launched", "status": "True"}], USER, **status)
        await self.until(lambda: (seen := self.ctx.store.get(NODE_CLAIM, claim.name)) and seen.status.provider_id)
        return self.latest(claim)

    async def join(self, claim):
        """Gives the claim a node of the same name, with no address."""
        meta = {"name": claim.name, "labels": claim.metadata.labels}
        self.server.create(NODE, {"metadata": meta, "spec": {"providerID": claim.status.provider_id}}, USER)
        self.server.patch(NODE_CLAIM, claim.name, {"status": {"nodeName": claim.name}}, USER, status=True)
        await self.until(lambda: self.ctx.store.get(kinds.NODE, claim.name))

    async def terminated(self, provider_id):
        async with asyncio.timeout(60):
            while not await self.provider.terminate(provider_id):
                await asyncio.sleep(0.02)

    async def listed(self):
        return sorted(instance.provider_id for instance in await self.provider.instances())

    def metric(self, name, **labels):
        return self.ctx.metrics.registry.get_sample_value(name, labels)

    def event_reasons(self):
        return {self.server.body(EVENT, key)["reason"] for key in self.server.all(EVENT)}


@asynccontextmanager
async def rig_for(factory, node_class, **flags):
    rig = Rig(factory, **flags)
    body = {part: node_class[part] for part in ("metadata", "spec")}
    rig.server.create(rig.class_kind, body, USER)
    try:
        await rig.start()
        yield rig
    finally:
        await rig.stop()
