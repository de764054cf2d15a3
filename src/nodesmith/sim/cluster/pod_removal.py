"""The controllers that remove pods from nodes that are gone or tainted NoExecute."""

import math
from datetime import datetime

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import NO_EXECUTE, Taint
from nodesmith.sim.apiserver.eviction import disrupt
from nodesmith.sim.cluster.agenda import Chores
from nodesmith.sim.cluster.world import World
from nodesmith.sim.observer import GARBAGE_COLLECTOR, SYSTEM

# The collector looks every 20 s, and then waits 40 s in case the node comes back.
ORPHAN_SECONDS = (40, 60)


class PodCollector:
    def __init__(self, world: World) -> None:
        self._world, self._server = world, world.server
        self._suspected: set[str] = set()
        world.server.subscribe(kinds.NODE, self._node_changed)
        world.server.subscribe(kinds.POD, self._pod_changed)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new and old is None:
            self._suspected.discard(new.name)
        elif old and new is None:
            self._suspect(old.name)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and (name := new.spec.node_name) and self._server.get(kinds.NODE, name) is None:
            self._suspect(name)

    def _suspect(self, name: str) -> None:
        if name not in self._suspected:
            self._suspected.add(name)
            self._world.agenda.after(self._world.random.uniform(*ORPHAN_SECONDS), self._collect, name)

    def _collect(self, name: str) -> None:
        if name not in self._suspected:
            return
        for pod in self._world.pods_on(name):
            if not pod.finished:
                target = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
                self._server.set_conditions(kinds.POD, pod.key, [target], GARBAGE_COLLECTOR, phase="Failed")
            self._server.delete(kinds.POD, pod.key, GARBAGE_COLLECTOR, grace_seconds=0)
        self._suspected.remove(name)


class TaintEvictor:
    def __init__(self, world: World) -> None:
        self._world, self._server = world, world.server
        self._since: dict[str, datetime] = {}  # by pod: since when it has lived on a toleration with a time limit
        self._chores = Chores(world.agenda, "pod", self._reconcile)
        world.server.subscribe(kinds.NODE, self._node_changed)
        world.server.subscribe(kinds.POD, self._pod_changed)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new and _expelling(old) != _expelling(new):
            for pod in self._world.pods_on(new.name):
                self._chores.add(pod.key)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new is None and old:
            self._since.pop(old.key, None)
        elif new and (old is None or old.spec is not new.spec) and self._taints_under(new):
            self._chores.add(new.key)

    def _taints_under(self, pod: Pod) -> list[Taint]:
        return _expelling(self._server.get(kinds.NODE, pod.spec.node_name))

    def _reconcile(self, key: str) -> None:
        if (pod := self._server.get(kinds.POD, key)) is None:
            return
        allowed = min((_patience(pod, taint) for taint in self._taints_under(pod)), default=math.inf)
        if allowed == math.inf:
            self._since.pop(key, None)
        elif (left := allowed - self._world.seconds_since(self._since.setdefault(key, self._server.clock.now()))) > 0:
            self._chores.add_after(left, key)
        else:
            disrupt(self._server, pod, "taint", SYSTEM)


def _expelling(node: Node | None) -> list[Taint]:
    return [taint for taint in node.spec.taints if taint.effect == NO_EXECUTE] if node else []


def _patience(pod: Pod, taint: Taint) -> float:
    """The first toleration that matches decides."""
    for toleration in pod.spec.tolerations:
        if toleration.tolerates(taint):
            return math.inf if toleration.toleration_seconds is None else toleration.toleration_seconds
    return 0
