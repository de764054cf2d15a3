"""What the parts of a simulated cluster share: its API server, its timers, and how long things take in it."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from random import Random
from typing import Any

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import Resources
from nodesmith.api.core.taints import Taint
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver.server import ApiServer


@dataclass
class Timings:
    """How many seconds things take in a simulated cluster. They may be changed during a run."""

    pod_start: float = 5  # from binding until Ready
    pod_stop: float = 0
    cloud_call: float = 0.1
    termination: float = 0
    volume_detach: float = 5
    node_silence: float = 50  # from a kubelet's end until its node is marked unreachable


@dataclass(frozen=True)
class UndeclaredTaint:
    """A taint that new nodes get and no pool declares. Its times count from the node's joining."""

    taint: Taint
    lasts: float | None = None  # None is for ever
    appears: float = 0


@dataclass(frozen=True)
class NodeBootSettings:
    """How an instance becomes a node."""

    seconds: float = 30
    """From launch until Ready. The Node appears up to `unready_seconds` earlier."""
    unready_seconds: float = 5
    joins: bool = True
    becomes_ready: bool = True
    startup_taint_seconds: float | Mapping[str, float | None] | None = 10
    """From joining until an agent removes the claim's startup taints, for all or by key. None, or no key, is never."""
    taints: tuple[UndeclaredTaint, ...] = ()
    allocatable: Mapping[str, Resources] = field(default_factory=dict)
    """By instance type, the amounts that nodes register with in place of the advertised ones."""
    volume_limits: Mapping[str, int] = field(default_factory=dict)
    """By CSI driver, how many volumes the node can attach."""


class SimContext:
    """The API server, random source, timings and timers that every simulated controller is handed."""

    def __init__(self, server: ApiServer, random: Random, timings: Timings) -> None:
        self.server, self.random, self.timings = server, random, timings
        self.timers = SimTimers()
        self._pods_by_node: dict[str, dict[str, Pod]] = {}
        server.subscribe(kinds.POD, self._index)

    def pods_on(self, node_name: str) -> list[Pod]:
        return list(self._pods_by_node.get(node_name, {}).values())

    def seconds_since(self, moment: datetime | None) -> float:
        return (self.server.clock.now() - moment).total_seconds() if moment else 0.0

    def current(self, pod: Pod) -> Pod | None:
        """The newest version of this very pod, as opposed to a successor with its name."""
        found = self.server.get(kinds.POD, pod.key)
        return found if found and found.metadata.uid == pod.metadata.uid else None

    def _index(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.spec.node_name:
            self._pods_by_node.setdefault(new.spec.node_name, {})[new.key] = new
        elif old and (name := old.spec.node_name):
            del self._pods_by_node[name][old.key]
            if not self._pods_by_node[name]:
                del self._pods_by_node[name]


REACTION_SECONDS = 0.02  # from a write until a controller acts on it
LAST_RETRY_SECONDS = 1000.0  # the longest back-off of client-go's default rate limiter


class SimTimers:
    """Timers that count from the start of `run`, and end with it."""

    def __init__(self) -> None:
        self.refusals: dict[str, str] = {}
        """What the cluster's own controllers cannot do at present, such as create a ReplicaSet's pods."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._deferred: list[tuple[float, Callable[..., object], tuple[Any, ...]]] = []

    def after(self, seconds: float, action: Callable[..., object], *args: Any) -> None:
        if self._loop is None:
            self._deferred.append((seconds, action, args))
        else:
            self._loop.call_later(max(seconds, 0.0), self._act, action, args)

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        deferred, self._deferred = self._deferred, []
        for seconds, action, args in deferred:
            self.after(seconds, action, *args)
        try:
            await self._loop.create_future()
        finally:
            self._loop = None

    def _act(self, action: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self._loop is not None:
            action(*args)


class ReconcileQueue:
    """A simulated controller's work queue. Keys added within one reaction time are reconciled together."""

    def __init__(self, timers: SimTimers, name: str, reconcile: Callable[[str], None]) -> None:
        self._timers, self._name, self._reconcile = timers, name, reconcile
        self.last_retry_seconds = LAST_RETRY_SECONDS
        self._due: dict[str, None] = {}
        self._retry_seconds: dict[str, float] = {}
        self._retrying: set[str] = set()

    def add(self, key: str) -> None:
        if not self._due:
            self._timers.after(REACTION_SECONDS, self._work)
        self._due[key] = None

    def add_after(self, seconds: float, key: str) -> None:
        self._timers.after(seconds, self.add, key)

    def _work(self) -> None:
        due, self._due = self._due, {}
        for key in due:
            try:
                self._reconcile(key)
            except Refused as error:
                self._back_off(key, error)
            else:
                if self._retry_seconds.pop(key, None):
                    del self._timers.refusals[f"{self._name}/{key}"]

    def _back_off(self, key: str, error: Refused) -> None:
        self._timers.refusals[f"{self._name}/{key}"] = str(error)
        seconds = self._retry_seconds[key] = min(2 * self._retry_seconds.get(key, 0.5), self.last_retry_seconds)
        if key not in self._retrying:
            self._retrying.add(key)
            self._timers.after(seconds, self._retry, key)

    def _retry(self, key: str) -> None:
        self._retrying.remove(key)
        self.add(key)
