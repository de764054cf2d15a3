"""Many scenarios side by side on one real control plane, each with a namespace and a pool of its own."""

import asyncio
import time
from collections import defaultdict

from msgspec import field

from nodesmith.api import keys, kinds
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.kube.informer import keep_current
from nodesmith.kube.store import Store
from nodesmith.sandbox.status import EVENTS
from tests.support import manifests as m

PATIENCE_SECONDS = 180
KINDS = {kind.name: kind for kind in kinds.KNOWN}


class EndpointSlice(Object, frozen=True):
    endpoints: list[dict] | None = field(default_factory=list)


SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices", EndpointSlice, namespaced=True)


class Endpoints:
    """Every change in each Service's number of ready endpoints, from a watch of the EndpointSlices."""

    def __init__(self):
        self.counts = defaultdict(list)
        """By namespace and Service, as `(seconds, count)`."""
        self._ready = defaultdict(dict)

    async def watch(self, api, log):
        store = Store(SLICES)
        store.subscribe(SLICES, self._changed)
        await keep_current(api, store, SLICES, log)

    def _changed(self, old, new):
        meta = (new or old).metadata
        service = meta.namespace, meta.labels["kubernetes.io/service-name"]
        self._ready[service][meta.name] = sum(e["conditions"]["ready"] for e in (new and new.endpoints) or ())
        self.counts[service].append((time.monotonic(), sum(self._ready[service].values())))


class Tenant:
    """One scenario's namespace and pool, which have the same name."""

    def __init__(self, name, api, store, endpoints):
        self.name, self.api, self.store, self._endpoints = name, api, store, endpoints
        self.ever_detached, self.ever_put_back, self.old_nodes, self._since = set(), set(), set(), {}
        self.staying, self.others_done = False, asyncio.Event()
        store.subscribe(kinds.POD, self._on_pod)

    def _on_pod(self, _, pod):
        if pod is None or pod.metadata.namespace != self.name:
            return
        if keys.DETACHED in pod.metadata.annotations:
            self.ever_detached.add(pod.name)
        elif pod.name in self.ever_detached:
            self.ever_put_back.add(pod.name)

    # Acting

    def deployment(self, app="web", replicas=1, cpu="900m", *, start="2s", spec=None, **options):
        """A node holds two such pods."""
        placed = {"nodeSelector": {keys.NODE_POOL: self.name}, "annotations": {keys.START_TIME: start}}
        made = m.deployment(app, replicas, cpu, **placed, **options)
        return made | {"spec": made["spec"] | (spec or {})}

    async def open(self, *manifests, settings=None, **template):
        await self.api.create(kinds.NAMESPACE, {"metadata": {"name": self.name}})
        pool = m.pool(self.name, after="Never", settings=settings, template=template)
        await self.api.create(kinds.NODE_POOL, pool)
        await self.create(*manifests)

    async def create(self, *manifests):
        for manifest in manifests:
            placed = manifest | {"metadata": manifest["metadata"] | {"namespace": self.name}}
            await self.api.create(KINDS[manifest["kind"]], placed)

    async def edit(self, app="web", **spec):
        await self.api.patch(kinds.DEPLOYMENT, f"{self.name}/{app}", {"spec": spec})

    async def start(self, pod):
        """For a pod whose start time is `Never`."""
        await self.api.patch(kinds.POD, pod.key, {"metadata": {"annotations": {keys.START_TIME: "0s"}}})

    async def drift(self, ready=1):
        """Once the Services have so many ready endpoints in all. From then on, they are judged."""
        await self.until(lambda: sum(counts[-1][1] for counts in self._services().values()) == ready)
        self._since = {name: len(counts) - 1 for name, counts in self._services().items()}
        self.old_nodes = self.nodes
        edit = {"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}}
        await self.api.patch(kinds.NODE_POOL, self.name, edit)

    async def rolled(self):
        """Waits until the old nodes have gone, and every pod is Ready and has a controller."""
        await self.until(lambda: not self.old_nodes & self.nodes)
        await self.until(lambda: self.pods and all(pod.ready and pod.controller for pod in self.pods))
        assert not self.detached
        await self.until(lambda: sum(c[-1][1] for c in self._services().values()) == len(self.pods))

    async def stays(self):
        """Asserts that the drifted nodes keep their pods for as long as the other scenarios take to move theirs."""
        pods, self.staying = {pod.name for pod in self.pods}, True
        await self.others_done.wait()
        assert all(claim.status.is_true("Drifted") for claim in self.store.claims_in(self.name))
        assert (self.nodes, {pod.name for pod in self.pods}, self.ever_detached) == (self.old_nodes, pods, set())

    async def until(self, holds):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := holds()):
            assert time.monotonic() < deadline, f"timed out, after {[message[:200] for message in self.events()[-8:]]}"
            await asyncio.sleep(0.2)
        return value

    # Looking

    @property
    def pods(self):
        return [pod for pod in self.store.all(kinds.POD) if pod.metadata.namespace == self.name]

    @property
    def detached(self):
        return [pod for pod in self.pods if keys.DETACHED in pod.metadata.annotations]

    @property
    def nodes(self):
        return {n.name for n in self.store.all(kinds.NODE) if n.metadata.labels.get(keys.NODE_POOL) == self.name}

    @property
    def fewest_by_service(self):
        """The fewest ready endpoints that each has had since the drift."""
        return {name: min(count for _, count in self._services()[name][at:]) for name, at in self._since.items()}

    @property
    def fewest_endpoints(self):
        return min(self.fewest_by_service.values())

    def events(self, reason=None, app=""):
        """The messages of those in the namespace. The controller's Normal ones may come long after the fact."""
        events = sorted(self.store.all(EVENTS), key=lambda event: int(event.metadata.resource_version))
        own = (e for e in events if e.metadata.namespace == self.name and e.involved_object.name.startswith(app))
        return [event.message for event in own if reason in (None, event.reason)]

    def _services(self):
        return {name: counts for (space, name), counts in self._endpoints.counts.items() if space == self.name}
