"""What checkers, timelines and tests can see of a simulation."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.cluster.catalogue import InstanceSurcharges, OfferingKey
from nodesmith.providers.port import Instance

# Authors of changes
CONTROLLER = "controller"
USER = "user"
SCHEDULER = "scheduler"
KUBELET = "kubelet"
AGENT = "agent"  # whatever runs on a node and edits its taints
WORKLOADS = "workloads"  # the controllers of Deployments, Jobs and the like
GARBAGE_COLLECTOR = "garbage-collector"
CLOUD = "cloud"
OPERATOR = "operator"  # a database's, which moves its own pods
SYSTEM = "system"  # the rest of the control plane

EvictionCause = Literal["eviction", "preemption", "taint"]


@dataclass(frozen=True, slots=True)
class ApiChange:
    """One write to the simulated API server, with its author."""

    kind: Kind[Object]
    old: Object | None
    new: Object | None
    author: str


class ReportedMemory(NamedTuple):
    """The bytes of memory that a node reports."""

    capacity: int
    allocatable: int


@dataclass(eq=False)
class VirtualMachine:
    """An instance as the simulated cloud knows it, whether or not anyone was told of it."""

    instance: Instance
    offering: OfferingKey
    price: float  # dollars an hour with its extras, under the overlays that apply now
    node_name: str
    stopping: bool = False
    gone_at: datetime | None = None
    list_price: float = 0.0  # zero if the catalogue does not have it
    extras: InstanceSurcharges = InstanceSurcharges()  # noqa: RUF009
    memory: ReportedMemory | None = None  # what its node reports, where the catalogue has only an estimate


class SimObserver:
    """A watcher of a simulation. Its hooks are called at the very moment, in order, and must not write."""

    def changed(self, change: ApiChange) -> None:
        """A write has been committed."""

    def evicted(self, pod: Pod, cause: EvictionCause, author: str, preemptor: Pod | None) -> None:
        """A pod that was not yet terminating is about to be deleted for this cause."""

    def refused_eviction(self, pod: Pod) -> None:
        """A PDB has refused to let the pod go."""

    def denied(self, pod_key: str) -> None:
        """Admission has refused a client's patch of this pod, or without a key, RBAC has refused a request."""

    def launched(self, machine: VirtualMachine) -> None:
        """An instance has started to cost money."""

    def terminating(self, machine: VirtualMachine, author: str) -> None:
        """An instance has been told to shut down, or given notice, in which case it runs on for a while."""

    def terminated(self, machine: VirtualMachine) -> None:
        """An instance is gone."""
