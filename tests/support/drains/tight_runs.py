"""Sets tight layouts up side by side, opens their budgets, and watches through the API what becomes of them."""

import asyncio
import http.client
import json
import re
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import structlog

from nodesmith.api import keys
from nodesmith.api.core.taints import DISRUPTED_TAINT, FENCE_TAINT, among
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE, NODE_CLAIM, NODE_POOL, POD, REPLICA_SET
from nodesmith.kube.client import connect
from nodesmith.kube.informer import keep_current
from nodesmith.kube.store import Store
from nodesmith.sandbox.running import StandInKubelets, start_controller
from nodesmith.sim.loop import run_virtual
from nodesmith.sim.observer import USER
from tests.support import manifests as m
from tests.support.controllers.world import World, claim
from tests.support.drains.tight import Tight, pool_of, replica_set_of
from tests.support.sim.simulating import write_small_catalogue

LONGEST_WAIT = 3600
LOG = structlog.wrap_logger(structlog.ReturnLogger())


@dataclass
class Result:
    layout: Tight
    bill: float = 0.0
    counts: Counter = field(default_factory=Counter)

    @property
    def saved(self):
        return round(self.layout.bill - round(self.bill, 6), 6)

    @property
    def realised(self):
        """Replacing nodes can save more than any deletion. That makes up for no other layout's miss."""
        return min(self.saved, self.layout.saving)


def run_simulated(layouts, *, seed=0, scheduler="default"):
    async def run():
        world = World(pool=None, seed=seed, scheduler=scheduler)

        async def populate(replica_sets):
            for replica_set, pods in replica_sets:  # with no pause, or the ReplicaSet would make pods of its own
                world.apply(replica_set)
                made = world.cluster.get(REPLICA_SET, f"default/{replica_set['metadata']['name']}")
                owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": made.name, "uid": made.metadata.uid}
                for pod in pods:
                    world.apply(
                        pod | {"metadata": pod["metadata"] | {"ownerReferences": [owner | {"controller": True}]}}
                    )

        results = await _Trial(world.cluster.client(USER), layouts).run(populate, quiet=900)
        await world.run()  # fails if a controller crashed
        return results

    return run_virtual(run())


def run_real(plane, layouts, folder, *, quiet=60):
    """The controller's log goes into the folder. It ends once all is judged, and unchanged for `quiet` seconds."""
    plane.apply(m.node_class())
    start_controller(plane, folder / "controller.log", _write_catalogue(folder))

    async def run():
        async with connect(plane.kubeconfig, log=LOG) as api:
            trial = _Trial(api, layouts, partial(asyncio.to_thread, _is_still_judging, folder / "controller.log"))

            async def populate(replica_sets):
                for pod in (pod for _, pods in replica_sets for pod in pods):
                    await api.create(POD, pod)
                await trial.until(trial.all_run)
                for replica_set, _ in replica_sets:  # each adopts its pods
                    await api.create(REPLICA_SET, replica_set)

            return await trial.run(populate, StandInKubelets(api, trial.store, LOG).run(), quiet=quiet)

    results = asyncio.run(run())
    plane.processes.check()
    return results


def _is_still_judging(log):
    """On a busy machine one plan can take minutes, so silence alone does not show that it has finished."""
    port = re.search(r'"metricsPort":(\d+)', log.read_text())[1]
    with closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=120)) as connection:
        connection.request("GET", "/metrics")
        codes = re.findall(r'^nodesmith_nodes_staying{.*code="(\w+)"', connection.getresponse().read().decode(), re.M)
    return not codes or any(code.startswith(("Budget", "NotYetJudged", "OtherMoves")) for code in codes)


def _write_catalogue(folder):
    """The kwok provider holds back 100m and 10Mi, and the layouts count on whole cores."""
    path = write_small_catalogue(folder)
    types = json.loads(path.read_text())
    for type_ in types:
        cores = int(type_["name"][1:])
        type_["resources"] = {"cpu": f"{1000 * cores + 100}m", "memory": f"{4096 * cores + 10}Mi"}
    path.write_text(json.dumps(types))
    return path


class _Trial:
    def __init__(self, api, layouts, is_still_judging=None):
        self._api, self._layouts, self.store = api, layouts, Store(KWOK_NODE_CLASS)
        self._results = {layout.name: Result(layout) for layout in layouts}
        self._last_change, self._is_still_judging = 0.0, is_still_judging

    async def run(self, populate, *jobs, quiet):
        watches = (keep_current(self._api, self.store, kind, LOG) for kind in (NODE_POOL, NODE_CLAIM, NODE, POD))
        tasks = [asyncio.create_task(job) for job in (*watches, *jobs)]
        try:
            await self._set_up(populate)
            await self._watch(quiet)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for made in self.store.all(NODE_CLAIM):
            self._results[made.pool_name].bill += m.PRICES[made.metadata.labels[keys.INSTANCE_TYPE]]
        return list(self._results.values())

    async def until(self, holds):
        async with asyncio.timeout(LONGEST_WAIT):
            while not holds():
                await asyncio.sleep(1)

    def all_run(self):
        pods = self.store.all(POD)
        wanted = sum(len(host.pods) for layout in self._layouts for host in layout.hosts)
        return len(pods) == wanted and all(pod.ready for pod in pods)

    async def _set_up(self, populate):
        store = self.store
        for layout in self._layouts:
            await self._api.create(NODE_POOL, pool_of(layout))
        await self.until(lambda: sum(p.status.is_true("Ready") for p in store.all(NODE_POOL)) == len(self._layouts))
        await self.until(lambda: all(keys.POOL_HASH in pool.metadata.annotations for pool in store.all(NODE_POOL)))
        for layout in self._layouts:
            stamp = store.get(NODE_POOL, layout.name).metadata.annotations
            hashes = {key: stamp[key] for key in (keys.POOL_HASH, keys.POOL_HASH_VERSION)}
            for n, host in enumerate(layout.hosts):
                made = claim(f"{layout.name}-{n}", host.type, pool=layout.name, zone=host.zone, annotations=hashes)
                made["spec"]["requirements"].append(m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND))
                await self._api.create(NODE_CLAIM, made)
        hosts = sum(len(layout.hosts) for layout in self._layouts)
        await self.until(lambda: sum(made.status.is_true("Ready") for made in store.all(NODE_CLAIM)) == hosts)
        await populate([workload for layout in self._layouts for workload in self._workloads(layout)])
        await self.until(lambda: self.all_run() and all(pod.controller for pod in store.all(POD)))

    def _workloads(self, layout):
        nodes = [self.store.get(NODE_CLAIM, f"{layout.name}-{n}").status.node_name for n in range(len(layout.hosts))]
        for app in sorted({pod for host in layout.hosts for pod in host.pods}):
            replica_set, pods = replica_set_of(layout, app), []
            template = replica_set["spec"]["template"]
            for node in (node for node, host in zip(nodes, layout.hosts, strict=True) for p in host.pods if p == app):
                meta = template["metadata"] | {"name": f"{app.name}-{len(pods)}", "namespace": "default"}
                spec = template["spec"] | {"nodeName": node}
                pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec})
            yield replica_set, pods

    async def _watch(self, quiet):
        for kind, listener in ((NODE_CLAIM, self._claim_changed), (NODE, self._node_changed), (POD, self._pod_changed)):
            self.store.subscribe(kind, listener)
        for result in self._results.values():
            result.counts.clear()  # subscribing replays what is there
        for name in self._results:
            await self._api.patch(NODE_POOL, name, {"spec": {"disruption": {"budgets": [{"nodes": "100%"}]}}})
        self._last_change = _now()

        def settled():
            marked = any(among(DISRUPTED_TAINT, node.spec.taints) for node in self.store.all(NODE))
            return _now() - self._last_change > quiet and not marked and self.all_run()

        async with asyncio.timeout(LONGEST_WAIT):
            while (self._is_still_judging and await self._is_still_judging()) or not settled():
                await asyncio.sleep(10)

    def _note(self, pool, **events):
        self._last_change = _now()
        self._results[pool].counts.update({event: 1 for event, happened in events.items() if happened})

    def _claim_changed(self, old, new):
        if old is None:
            by_a_move = keys.REPLACES in new.metadata.annotations
            self._note(new.pool_name, replacements=by_a_move, rebuys=not by_a_move)

    def _node_changed(self, old, new):
        before, after = (node.spec.taints if node else () for node in (old, new))
        if before != after:
            self._note(
                (new or old).metadata.labels[keys.NODE_POOL],
                rollbacks=new and among(DISRUPTED_TAINT, before) and not among(DISRUPTED_TAINT, after),
                fences=among(FENCE_TAINT, after) and not among(FENCE_TAINT, before),
            )

    def _pod_changed(self, old, new):
        self._note((new or old).spec.node_selector[keys.NODE_POOL], evictions=new is None)


def _now():
    return asyncio.get_running_loop().time()
