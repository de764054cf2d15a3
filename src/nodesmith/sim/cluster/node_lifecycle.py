"""The node lifecycle controller's taints.

Some node is taken to be Ready, since nodesmith runs on one. So evictions never stop for the whole cluster.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import CORDON_TAINT, NO_EXECUTE, NO_SCHEDULE, Taint, among
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.agenda import Chores
from nodesmith.sim.cluster.world import World
from nodesmith.sim.observer import SYSTEM

# kube-controller-manager's defaults
USUAL_SECONDS_APART, SLOW_SECONDS_APART = 10, 100
UNHEALTHY_SHARE = 0.55
LARGE_ZONE = 50
_TAINT_KEYS = {"False": keys.NOT_READY, "Unknown": keys.UNREACHABLE}


class NodeLifecycle:
    """A node that is not Ready gets NoSchedule at once, and NoExecute when its turn comes in its zone."""

    def __init__(self, world: World) -> None:
        self._world, self._server = world, world.server
        self._ready: Counter[tuple[str, bool]] = Counter()  # nodes, by zone and readiness
        self._queues: dict[str, dict[str, None]] = defaultdict(dict)  # by zone
        self._tainted_at: dict[str, datetime] = {}  # by zone
        self._timers: set[str] = set()
        self._nodes = Chores(world.agenda, "node", self._follow_conditions)
        self._zones = Chores(world.agenda, "zone", self._take_turn)
        world.server.subscribe(kinds.NODE, self._node_changed)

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
                wanted.append(self._expelling(key))  # one takes the other's place with no wait
            else:
                self._queues[_zone(node)][name] = None
        managed = (keys.NOT_READY, keys.UNREACHABLE, keys.UNSCHEDULABLE)
        kept = [taint for taint in node.spec.taints if taint.key not in managed or among(taint, wanted)]
        set_taints(self._server, node, kept + [taint for taint in wanted if not among(taint, kept)], SYSTEM)
        self._take_turn(_zone(node))

    def _take_turn(self, zone: str) -> None:
        queue = self._queues[zone]
        while queue and (apart := self._seconds_apart(zone)) is not None and zone not in self._timers:
            if zone in self._tainted_at and (left := apart - self._world.seconds_since(self._tainted_at[zone])) > 1e-3:
                self._timers.add(zone)
                self._world.agenda.after(left, self._wake, zone)
                return
            del queue[name := next(iter(queue))]
            node = self._server.get(kinds.NODE, name)
            if node and (key := _taint_key(node)) and not among(taint := self._expelling(key), node.spec.taints):
                self._tainted_at[zone] = self._server.clock.now()
                set_taints(self._server, node, [*node.spec.taints, taint], SYSTEM)

    def _wake(self, zone: str) -> None:
        self._timers.remove(zone)
        self._take_turn(zone)

    def _seconds_apart(self, zone: str) -> float | None:
        """A zone that is mostly, but not wholly, unhealthy is emptied slowly, or not at all if it is small."""
        ready, unready = self._ready[zone, True], self._ready[zone, False]
        if not ready or unready <= 2 or unready < UNHEALTHY_SHARE * (ready + unready):
            return USUAL_SECONDS_APART
        return SLOW_SECONDS_APART if ready + unready > LARGE_ZONE else None

    def _expelling(self, key: str) -> Taint:
        return Taint(key, effect=NO_EXECUTE, time_added=self._server.clock.now().replace(microsecond=0))


def set_taints(server: ApiServer, node: Node, taints: Sequence[Taint], author: str) -> None:
    if tuple(taints) != node.spec.taints:
        server.patch(kinds.NODE, node.name, {"spec": {"taints": msgspec.to_builtins(list(taints))}}, author)


def _zone(node: Node) -> str:
    return node.metadata.labels.get(keys.ZONE, "")


def _taint_key(node: Node) -> str | None:
    ready = node.status.condition("Ready")
    return _TAINT_KEYS.get(ready.status) if ready else None
