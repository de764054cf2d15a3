"""Kubernetes' controllers that taint unhealthy nodes, and remove the pods of tainted or missing ones.

Some node is taken to be Ready, since nodesmith runs on one. So evictions never stop for the whole cluster.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import CORDON_TAINT, NO_EXECUTE, NO_SCHEDULE, Taint, among
from nodesmith.sim.apiserver.eviction import disrupt
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.context import ReconcileQueue, SimContext
from nodesmith.sim.observer import GARBAGE_COLLECTOR, SYSTEM

# kube-controller-manager's defaults
USUAL_SECONDS_APART, SLOW_SECONDS_APART = 10, 100
UNHEALTHY_SHARE = 0.55
LARGE_ZONE = 50
_TAINT_KEYS = {"False": keys.NOT_READY, "Unknown": keys.UNREACHABLE}


class NodeLifecycleController:
    """The controller that taints a node that is not Ready: NoSchedule at once, NoExecute in turn."""

    def __init__(self, context: SimContext) -> None:
        self._context, self._server = context, context.server
        self._ready: Counter[tuple[str, bool]] = Counter()  # nodes, by zone and readiness
        self._queues: dict[str, dict[str, None]] = defaultdict(dict)  # by zone
        self._tainted_at: dict[str, datetime] = {}  # by zone
        self._timers: set[str] = set()
        self._nodes = ReconcileQueue(context.timers, "node", self._follow_conditions)
        self._zones = ReconcileQueue(context.timers, "zone", self._taint_next)
        context.server.subscribe(kinds.NODE, self._node_changed)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if old and new and old.spec is new.spec and old.status is new.status and _zone(old) == _zone(new):
            return
        for node, change in ((old, -1), (new, 1)):
            if node:
                self._ready[_zone(node), node.ready] += change
                if self._queues.get(_zone(node)):
                    self._zones.add(_zone(node))
        if new:
            self._nodes.add(new.name)

    def _follow_conditions(self, name: str) -> None:
        if (node := self._server.get(kinds.NODE, name)) is None:
            return
        wanted = [CORDON_TAINT] if node.spec.unschedulable else []
        if key := _taint_key(node):
            wanted.append(Taint(key, effect=NO_SCHEDULE))
            if any(taint.key in _TAINT_KEYS.values() and taint.effect == NO_EXECUTE for taint in node.spec.taints):
                wanted.append(self._no_execute(key))  # one takes the other's place with no wait
            else:
                self._queues[_zone(node)][name] = None
        managed = (keys.NOT_READY, keys.UNREACHABLE, keys.UNSCHEDULABLE)
        kept = [taint for taint in node.spec.taints if taint.key not in managed or among(taint, wanted)]
        set_taints(self._server, node, kept + [taint for taint in wanted if not among(taint, kept)], SYSTEM)
        self._taint_next(_zone(node))

    def _taint_next(self, zone: str) -> None:
        queue = self._queues[zone]
        while queue and (apart := self._seconds_apart(zone)) is not None and zone not in self._timers:
            last = self._tainted_at.get(zone)
            if last and (left := apart - self._context.seconds_since(last)) > 1e-3:
                self._timers.add(zone)
                self._context.timers.after(left, self._wake, zone)
                return
            del queue[name := next(iter(queue))]
            node = self._server.get(kinds.NODE, name)
            if node and (key := _taint_key(node)) and not among(taint := self._no_execute(key), node.spec.taints):
                self._tainted_at[zone] = self._server.clock.now()
                set_taints(self._server, node, [*node.spec.taints, taint], SYSTEM)

    def _wake(self, zone: str) -> None:
        self._timers.remove(zone)
        self._taint_next(zone)

    def _seconds_apart(self, zone: str) -> float | None:
        """The time between a zone's taints. It is long, or None if the zone is small, when most are unhealthy."""
        ready, unready = self._ready[zone, True], self._ready[zone, False]
        if not ready or unready <= 2 or unready < UNHEALTHY_SHARE * (ready + unready):
            return USUAL_SECONDS_APART
        return SLOW_SECONDS_APART if ready + unready > LARGE_ZONE else None

    def _no_execute(self, key: str) -> Taint:
        return Taint(key, effect=NO_EXECUTE, time_added=self._server.clock.now().replace(microsecond=0))


def set_taints(server: ApiServer, node: Node, taints: Sequence[Taint], author: str) -> None:
    if tuple(taints) != node.spec.taints:
        server.patch(kinds.NODE, node.name, {"spec": {"taints": msgspec.to_builtins(list(taints))}}, author)


def _zone(node: Node) -> str:
    return node.metadata.labels.get(keys.ZONE, "")


def _taint_key(node: Node) -> str | None:
    ready = node.status.condition("Ready")
    return _TAINT_KEYS.get(ready.status) if ready else None


# The collector looks every 20 s, and then waits 40 s in case the node comes back.
ORPHAN_SECONDS = (40, 60)


class PodGCController:
    """The controller that deletes the pods of nodes that no longer exist."""

    def __init__(self, context: SimContext) -> None:
        self._context, self._server = context, context.server
        self._missing_nodes: set[str] = set()
        context.server.subscribe(kinds.NODE, self._node_changed)
        context.server.subscribe(kinds.POD, self._pod_changed)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new and old is None:
            self._missing_nodes.discard(new.name)
        elif old and new is None:
            self._note_missing(old.name)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and (name := new.spec.node_name) and self._server.get(kinds.NODE, name) is None:
            self._note_missing(name)

    def _note_missing(self, name: str) -> None:
        if name not in self._missing_nodes:
            self._missing_nodes.add(name)
            self._context.timers.after(self._context.random.uniform(*ORPHAN_SECONDS), self._collect, name)

    def _collect(self, name: str) -> None:
        if name not in self._missing_nodes:
            return
        for pod in self._context.pods_on(name):
            if not pod.finished:
                target = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
                self._server.set_conditions(kinds.POD, pod.key, [target], GARBAGE_COLLECTOR, phase="Failed")
            self._server.delete(kinds.POD, pod.key, GARBAGE_COLLECTOR, grace_seconds=0)
        self._missing_nodes.remove(name)


class TaintEvictionController:
    """The controller that deletes pods whose toleration of a NoExecute taint has run out."""

    def __init__(self, context: SimContext) -> None:
        self._context, self._server = context, context.server
        self._since: dict[str, datetime] = {}  # by pod: since when it has lived on a toleration with a time limit
        self._queue = ReconcileQueue(context.timers, "pod", self._reconcile)
        context.server.subscribe(kinds.NODE, self._node_changed)
        context.server.subscribe(kinds.POD, self._pod_changed)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new and _no_execute(old) != _no_execute(new):
            for pod in self._context.pods_on(new.name):
                self._queue.add(pod.key)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new is None and old:
            self._since.pop(old.key, None)
        elif new and (old is None or old.spec is not new.spec) and self._taints_under(new):
            self._queue.add(new.key)

    def _taints_under(self, pod: Pod) -> list[Taint]:
        return _no_execute(self._server.get(kinds.NODE, pod.spec.node_name))

    def _reconcile(self, key: str) -> None:
        if (pod := self._server.get(kinds.POD, key)) is None:
            return
        allowed = min((_toleration_seconds(pod, taint) for taint in self._taints_under(pod)), default=math.inf)
        if allowed == math.inf:
            self._since.pop(key, None)
        elif (left := allowed - self._context.seconds_since(self._since.setdefault(key, self._server.clock.now()))) > 0:
            self._queue.add_after(left, key)
        else:
            disrupt(self._server, pod, "taint", SYSTEM)


def _no_execute(node: Node | None) -> list[Taint]:
    return [taint for taint in node.spec.taints if taint.effect == NO_EXECUTE] if node else []


def _toleration_seconds(pod: Pod, taint: Taint) -> float:
    """How long the pod tolerates the taint. The first toleration that matches decides."""
    for toleration in pod.spec.tolerations:
        if toleration.tolerates(taint):
            return math.inf if toleration.toleration_seconds is None else toleration.toleration_seconds
    return 0
