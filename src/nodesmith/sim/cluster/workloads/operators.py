"""Operators that move their own pods when asked to, as CloudNativePG and Strimzi do."""

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod
from nodesmith.sim.apiserver.eviction import budgets_over
from nodesmith.sim.cluster.kubelets import OPERATOR_TIME, seconds_of
from nodesmith.sim.cluster.world import World
from nodesmith.sim.observer import OPERATOR, Observer

DEFAULT_SECONDS = 30


class Operators(Observer):
    def __init__(self, world: World) -> None:
        self._world = world
        self._asked: set[str] = set()
        world.server.observers.append(self)

    def refused_eviction(self, pod: Pod) -> None:
        objects = (pod, *budgets_over(self._world.server, pod))
        opted_in = any(obj.metadata.annotations.get(keys.MOVED_BY_OPERATOR) == "true" for obj in objects)
        seconds = seconds_of(pod, OPERATOR_TIME, DEFAULT_SECONDS)
        if opted_in and seconds is not None and pod.metadata.uid not in self._asked:
            self._asked.add(pod.metadata.uid)
            self._world.agenda.after(seconds, self._move, pod)

    def _move(self, pod: Pod) -> None:
        self._asked.discard(pod.metadata.uid)
        if self._world.current(pod):
            self._world.server.delete(kinds.POD, pod.key, OPERATOR)
