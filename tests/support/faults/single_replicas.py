"""Workloads whose successors may start first, what speaks against that, and what happens while a pod is detached."""

import asyncio
from contextlib import suppress

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import TEMPLATE_HASH
from nodesmith.api.kinds import DEPLOYMENT
from nodesmith.api.unstructured import merged
from nodesmith.kube.port import Refused
from nodesmith.sim.cluster.cloud import SPOT_NOTICE_SECONDS
from nodesmith.sim.cluster.kubelets import HOLDS_LOCK, READY_TIME
from nodesmith.sim.observer import CONTROLLER, USER, SimObserver
from tests.support import manifests as m
from tests.support.faults.layout import App

_ANY_HASH = {"matchExpressions": [{"key": TEMPLATE_HASH, "operator": "Exists"}]}
_PDBS = (
    {"minAvailable": 1},
    {"minAvailable": 1},
    {"minAvailable": "100%"},
    {"maxUnavailable": 0},
    {"maxUnavailable": 1},
)
_RIGHTS = (*[("patch", kinds.POD)] * 3, ("list", kinds.SERVICE), ("list", DEPLOYMENT))


def _annotated(**annotations):
    return {"template": {"metadata": {"annotations": annotations}}}


def _pod_spec(**spec):
    return {"template": {"spec": spec}}


def _object(api_version, kind, name, spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _forms(name):
    """By title, what to add to the Deployment's spec, and the objects that go with it."""
    claim = _object(
        "v1", "PersistentVolumeClaim", name, {"storageClassName": "zonal", "accessModes": ["ReadWriteOnce"]}
    )
    by_hash = merged(m.selects(name), _ANY_HASH)
    return {
        "slow start": (_annotated(**{READY_TIME: "150s"}),),
        "minReadySeconds": ({"minReadySeconds": 45},),
        "lock": (_annotated(**{HOLDS_LOCK: "true"}),),
        "turned off": (_annotated(**{keys.SUCCESSOR_FIRST: "false"}),),
        "Recreate": ({"strategy": {"type": "Recreate"}},),
        "no surge": ({"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}},),
        "volume": (_pod_spec(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": name}}]), claim),
        "zone spread": (_pod_spec(topologySpreadConstraints=[m.spread(name, keys.ZONE)]),),
        "zone spread by hash": (
            _pod_spec(topologySpreadConstraints=[m.spread(name, keys.ZONE, matchLabelKeys=[TEMPLATE_HASH])]),
        ),
        "zone spread that honours taints": (
            _pod_spec(topologySpreadConstraints=[m.spread(name, keys.ZONE, nodeTaintsPolicy="Honor")]),
        ),
        "host anti-affinity": (_pod_spec(affinity=m.apart_from(name)),),
        "NetworkPolicy on the hash": (
            {},
            _object("networking.k8s.io/v1", "NetworkPolicy", name, {"podSelector": by_hash}),
        ),
        "PDB on the hash": ({}, m.pdb(name, selector=by_hash, maxUnavailable=1)),
        "local traffic": (
            {},
            _object("v1", "Service", name, {"selector": {"app": name}, "externalTrafficPolicy": "Local"}),
        ),
    }


class SingleReplicas(SimObserver):
    """Adds such workloads to most seeds, and has a user or a fault strike at some of the detached pods."""

    def __init__(self, cluster, layout, random, trace):
        self.cluster, self.layout, self.random, self.trace = cluster, layout, random, trace
        self.simulation = self.checkers = None
        self._undo, self._timers, self._kills = [], [], False
        self._writes_to_live, self._rolls_healed = None, random.choice([True, True, False, None, None])
        for pool in layout.pools.values():
            if choice := random.choice([None] * 6 + ["true"] * 3 + ["false"]):
                pool["metadata"]["annotations"][keys.SUCCESSOR_FIRST] = choice
        for _ in range(random.choice([0, 1, 1, 2])):
            layout.others += self._new_app()

    def begin(self, simulation, checkers):
        self.simulation, self.checkers = simulation, checkers
        self.cluster.observe(self)
        if self.random.random() < 0.08:
            self.trace.count("right withheld from the start", self.withhold_right())

    async def maybe_roll(self, *, healed):
        """Rolls some more of them. Once the other faults have `healed`, every deadline is timed between the kills."""
        if self._rolls_healed is not healed:
            return
        self.trace.count(f"drill: single replicas rolled {'with kills alone' if healed else 'under faults'}")
        self._kills = healed
        for _ in range(4):
            self.cluster.apply(*self._new_app())
        await asyncio.sleep(100)
        for pool in self.layout.pools:
            patch = {"spec": {"disruption": {"budgets": [{"nodes": "100%"}]}}}
            self.cluster.server.patch(kinds.NODE_POOL, pool, patch, USER)
        self.cluster.resume()
        self.cluster.provider.image, self.cluster.provider.image_is_broken = f"{self.cluster.provider.image}s", False
        await asyncio.sleep(420)

    def end(self):
        for timer in self._timers:
            timer.cancel()
        self._undo, undo, self._writes_to_live = [], self._undo, None
        for action in undo:
            action()
        self.cluster.server.observers.remove(self)

    def _new_app(self):
        random, name = self.random, f"app{len(self.layout.apps)}"
        forms = _forms(name)
        title = random.choice(["plain"] * 8 + ["slow start", "minReadySeconds", "lock"] + list(forms))
        spec, *others = forms.get(title, ({},))
        replicas = 1 if title in ("lock", "volume") else random.choice([1, 1, 1, 2, 3])
        manifest = merged(m.deployment(name, replicas, random.choice(["100m", "500m", "1500m"])), {"spec": spec})
        self.layout.drawn[f"single replica: {title}"] += 1
        if title != "PDB on the hash" and random.random() < 0.4:
            others.append(m.pdb(name, **random.choice(_PDBS)))
            if chooser := random.choice([None, others[-1], manifest["spec"]["template"]]):
                chooser["metadata"].setdefault("annotations", {}).setdefault(keys.SUCCESSOR_FIRST, "true")
        self.layout.apps[name] = App(name, "Deployment", manifest)
        return [manifest, *others]

    def changed(self, change):
        if change.author != CONTROLLER or change.kind is kinds.EVENT:
            return
        if self._writes_to_live is not None:
            self._writes_to_live -= 1
            if self._writes_to_live < 0:
                self._kill()
        old, new = change.old, change.new
        if change.kind is kinds.NODE_CLAIM and new and keys.MOVE in new.metadata.annotations:
            if old and keys.MOVE not in old.metadata.annotations and self.random.random() < 0.12:
                self._after(0, self._strike, None, [self.withhold_right, self.fill_quota, self.refuse_patches])
                self._after(0, self._strike, None, [self.select_on_a_hash, self.pause_deployment])
        elif change.kind is kinds.POD and old and new and new.detached_from and not old.detached_from:
            if self._kills and self._writes_to_live is None and self.random.random() < 0.5:
                self._writes_to_live = self.random.randrange(4)
            if self.random.random() < 0.7:
                actions = [self.pause, self.roll_out, self.scale_to_zero, self.autoscale, self.delete_deployment]
                actions += [self.pause_deployment, self.withhold_right, self.delete_successor, self.protect]
                actions += [self.restore_label, self.delete_node, self.interrupt]
                self._after(self.random.choice([0.01, 0.5, 3, 3, 20]), self._strike, new, actions)

    def _strike(self, detached, actions):
        pods = [pod for pod in self.cluster.all(kinds.POD) if TEMPLATE_HASH in pod.metadata.labels]
        pod = self.cluster.get(kinds.POD, detached.key) if detached else pods and self.random.choice(pods)
        if pod and (pod.detached_from or not detached) and not pod.deleting:
            action = self.random.choice(actions)
            with suppress(Refused):  # what it would edit has gone
                self.trace.count(f"{'while detached' if detached else 'as a move began'}: {action.__name__}", pod.name)
                action(pod)

    def _kill(self):
        self._writes_to_live = None
        if self.simulation.operator:
            self.trace.count("kill while detached")
            self.simulation.kill()
            self.checkers.suspend_deadlines()
            self._for_a_while(self._restart, self.random.choice([0.5, 15, 100]))

    def _restart(self):
        self.simulation.start()
        self.checkers.resume_deadlines(restarted=True)

    def pause(self, pod):
        self.cluster.pause(seconds=90)

    def roll_out(self, pod):
        self.cluster.restart(_app(pod))

    def scale_to_zero(self, pod):
        self.cluster.scale(_app(pod), 0)
        self._after(self.random.choice([1, 120]), self._scale, pod, 1)

    def autoscale(self, pod):
        for seconds, replicas in ((0, 3), (self.random.choice([2, 15]), 2), (30, 1)):
            self._after(seconds, self._scale, pod, replicas)

    def delete_deployment(self, pod):
        self.cluster.delete(DEPLOYMENT, _app(pod))
        if self.random.random() < 0.5:
            self.cluster.apply(self.layout.apps[_app(pod)].manifest)

    def pause_deployment(self, pod):
        self._set_paused(pod, True)
        self._for_a_while(lambda: self._set_paused(pod, None))

    def delete_successor(self, pod):
        for other in self.cluster.all(kinds.POD):
            if _app(other) == _app(pod) and other.controller:
                self.cluster.delete(kinds.POD, other.key)

    def protect(self, pod):
        self.cluster.server.patch(kinds.POD, pod.key, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "1h"}}}, USER)

    def restore_label(self, pod):
        label = {TEMPLATE_HASH: pod.name.split("-")[1]}
        self.cluster.server.patch(kinds.POD, pod.key, {"metadata": {"labels": label}}, USER)

    def delete_node(self, pod):
        self.cluster.delete(kinds.NODE, pod.spec.node_name)

    def interrupt(self, pod):
        if node := self.cluster.get(kinds.NODE, pod.spec.node_name):
            self.cluster.provider.interrupt(node.spec.provider_id, self.random.choice([0, SPOT_NOTICE_SECONDS]))

    def withhold_right(self, pod=None):
        client, (verb, kind) = self.simulation.client, self.random.choice(_RIGHTS)
        rights = {(verb, kind), ("watch", kind)} if verb == "list" else {(verb, kind)}
        client.withheld |= rights
        if verb == "list":
            client.end_watches(kind)
        self._for_a_while(lambda: client.withheld.difference_update(rights))
        return f"{verb} {kind.plural}"

    def refuse_patches(self, pod):
        self._for_a_while(self.cluster.webhooks.refuse_patches())

    def fill_quota(self, pod):
        pods = sum(not other.finished for other in self.cluster.all(kinds.POD)) + self.random.choice([0, 1])
        self._apply_for_a_while(kinds.QUOTA, "full", {"hard": {"pods": pods}})

    def select_on_a_hash(self, pod):
        self._apply_for_a_while(kinds.SERVICE, "pinned", {"selector": pod.metadata.labels})

    def _apply_for_a_while(self, kind, name, spec):
        if not self.cluster.get(kind, f"default/{name}"):
            self.cluster.apply(_object(kind.api_version, kind.name, name, spec))
            self._for_a_while(lambda: self.cluster.delete(kind, name))

    def _scale(self, pod, replicas):
        with suppress(Refused):
            self.cluster.scale(_app(pod), replicas)

    def _set_paused(self, pod, paused):
        with suppress(Refused):
            self.cluster.server.patch(DEPLOYMENT, f"default/{_app(pod)}", {"spec": {"paused": paused}}, USER)

    def _after(self, seconds, action, *args):
        self._timers.append(asyncio.get_running_loop().call_later(seconds, action, *args))

    def _for_a_while(self, undo, seconds=None):
        def end():
            self._undo.remove(undo)
            undo()

        self._undo.append(undo)
        self._after(seconds or self.random.choice([40, 300, 900]), end)


def _app(pod):
    return pod.metadata.labels["app"]
