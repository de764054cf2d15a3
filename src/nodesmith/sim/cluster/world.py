"""What the parts of a simulated cluster share, and how long things take in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from random import Random

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import Resources
from nodesmith.api.core.taints import Taint
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.agenda import Agenda


@dataclass
class Timings:
    """In seconds. They may be changed during a run."""

    pod_start: float = 5
    """From binding until Ready."""
    pod_stop: float = 0
    cloud_call: float = 0.1
    termination: float = 0
    volume_detach: float = 5
    node_silence: float = 50
    """From a kubelet's end until its node is marked unreachable."""


@dataclass(frozen=True)
class PassingTaint:
    """A taint that no pool declares. Times count from the node's joining."""

    taint: Taint
    lasts: float | None = None
    """None is for ever."""
    appears: float = 0


@dataclass(frozen=True)
class Boot:
    """How an instance becomes a node."""

    seconds: float = 30
    """From launch until Ready. The Node appears up to `unready_seconds` earlier."""
    unready_seconds: float = 5
    joins: bool = True
    becomes_ready: bool = True
    startup_taint_seconds: float | Mapping[str, float | None] | None = 10
    """From joining until an agent removes the claim's startup taints, for all or by key. None, or no key, is never."""
    taints: tuple[PassingTaint, ...] = ()
    allocatable: Mapping[str, Resources] = field(default_factory=dict)
    """By instance type, the amounts that nodes register with in place of the advertised ones."""
    volume_limits: Mapping[str, int] = field(default_factory=dict)
    """By CSI driver, how many volumes the node can attach."""


class World:
    def __init__(self, server: ApiServer, random: Random, timings: Timings) -> None:
        self.server, self.random, self.timings = server, random, timings
        self.agenda = Agenda()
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
