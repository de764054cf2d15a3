"""One controller alone against the in-memory API server, with the test in the part of all the others."""

import asyncio
from dataclasses import replace
from functools import wraps
from random import Random

import structlog

from nodesmith.api import keys
from nodesmith.api.kinds import EVENT, NODE, NODE_CLAIM
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import Operator
from nodesmith.kube.informer import keep_current
from nodesmith.providers.kwok.catalogue import builtin_types
from nodesmith.providers.kwok.provider import KwokProvider
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.loop import VirtualClock, run_virtual
from nodesmith.sim.observer import USER
from tests.support.manifests import CLASS_REF


def virtual(test):
    """Runs an async test in virtual time."""

    @wraps(test)
    def run(**arguments):
        run_virtual(test(**arguments))

    return run


class Recorder(SimNetwork):
    def __init__(self):
        super().__init__()
        self.writes = []

    async def send(self, request, perform):
        if request.writes and request.kind is not EVENT:
            self.writes.append(request)
        return await super().send(request, perform)


class Bench:
    def __init__(self):
        clock, log = VirtualClock(), structlog.get_logger()
        self.server = ApiServer(clock, Random(1))
        self.network = Recorder()
        api = SimClient(self.server, network=self.network)
        provider = KwokProvider(api, clock, builtin_types())
        parts = {"clock": clock, "random": Random(2), "settings": Settings(), "log": log, "metrics": Metrics()}
        self.ctx = replace(Operator(api=api, provider=provider, offload=None, **parts).context, metrics=Metrics())
        self._tasks = []
        self.start(self.ctx.events.run(), *(keep_current(api, self.ctx.store, k, log) for k in self.ctx.store.kinds))

    def start(self, *coroutines):
        self._tasks += map(asyncio.create_task, coroutines)

    async def settle(self, seconds=5):
        await asyncio.sleep(seconds)
        for task in self._tasks:
            if task.done():
                task.result()

    def add(self, *manifests):
        for manifest in manifests:
            self.server.create(self.server.kind_named(manifest["apiVersion"], manifest["kind"]), manifest, USER)

    def patch(self, kind, key, **parts):
        self.server.patch(kind, key, parts, USER, status="status" in parts)

    def add_claim(self, name, annotations=None, conditions=(), **status):
        labels = {keys.NODE_POOL: "default"}
        meta = {"name": name, "labels": labels, "annotations": annotations or {}, "finalizers": [keys.TERMINATION]}
        self.server.create(NODE_CLAIM, {"metadata": meta, "spec": {"nodeClassRef": CLASS_REF}}, USER)
        self.server.set_conditions(NODE_CLAIM, name, conditions, USER, **status)

    def add_node(self, name, labels=None, **status):
        body = {"metadata": {"name": name, "labels": labels or {}}, "spec": {"providerID": f"kwok://{name}"}}
        self.server.create(NODE, body | {"status": status}, USER)

    def events(self, reason):
        bodies = [self.server.body(EVENT, key) for key in self.server.all(EVENT)]
        return [body for body in bodies if body["reason"] == reason]
