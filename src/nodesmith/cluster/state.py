"""The model's records of pod classes, pods and nodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import Resources
from nodesmith.api.core.taints import Taint
from nodesmith.api.karpenter import NodeClaim
from nodesmith.cluster.needs import DomainCountQuery, HostPort, PodIdentity, PodNeeds
from nodesmith.cluster.volumes import Attachment, VolumeNeeds

Key = TypeVar("Key")
Note = TypeVar("Note")


def bump(counts: dict[Key, int], key: Key, by: int) -> None:
    """Adds to a count. A count of zero is absent."""
    if total := counts.get(key, 0) + by:
        counts[key] = total
    else:
        counts.pop(key, None)


@dataclass(eq=False, slots=True)
class DomainCounts:
    """How many pods a query matches in each domain, kept up to date."""

    query: DomainCountQuery
    counts: dict[str, int] = field(default_factory=dict)
    repellers: dict[str, int] = field(default_factory=dict)
    """By domain, the pods that have this query as a required anti-affinity."""
    askers: int = 0
    members: dict["PodClass", None] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class PodClass:
    """Pods that no scheduling rule can tell apart, their attached volumes aside."""

    needs: PodNeeds
    identity: PodIdentity
    requests: Resources
    counted_by: dict[DomainCountQuery, DomainCounts] = field(default_factory=dict)
    nodes: dict["NodeState", int] = field(default_factory=dict)
    users: int = 0


@dataclass(eq=False, slots=True)
class PodState:
    """A pod in the model, with its class and what its volumes need."""

    pod: Pod
    cls: PodClass
    volumes: VolumeNeeds


@dataclass(frozen=True, slots=True)
class NodeShape:
    """What a node offers pods: labels, taints and size. For one that is still starting, what it will offer."""

    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    allocatable: Resources
    capacity: Resources = field(default_factory=dict)
    cordoned: bool = False
    starting: bool = False
    leaving: bool = False
    attach_limits: Mapping[str, int] = field(default_factory=dict)


def until_pods_change(work_out: Callable[["NodeState"], Note]) -> Callable[["NodeState"], Note]:
    """Remembers a function of a node's pods alone. Callers share its result, and must not change it."""

    @wraps(work_out)
    def recall(node: "NodeState") -> Note:
        if work_out not in node.notes:
            node.notes[work_out] = work_out(node)
        note: Note = node.notes[work_out]
        return note

    return recall


@dataclass(eq=False, slots=True)
class NodeState:
    """A Node, a NodeClaim whose node is on its way, or a node that a planner is only thinking of."""

    name: str
    shape: NodeShape
    node: Node | None = None
    claim: NodeClaim | None = None
    pods: dict[str, PodState] = field(default_factory=dict)
    """The pods that are really bound here. Trials change the fields below, never this one."""
    awaited_daemons: list[PodClass] = field(default_factory=list)
    classes: dict[PodClass, int] = field(default_factory=dict)
    requested: Resources = field(default_factory=dict)
    ports: dict[HostPort, int] = field(default_factory=dict)
    attachments: dict[Attachment, int] = field(default_factory=dict)
    notes: dict[object, Any] = field(default_factory=dict)
    """What planners have worked out from `pods`. It is cleared whenever one of them changes."""

    @property
    def pool_name(self) -> str:
        return self.shape.labels.get(keys.NODE_POOL, "")

    @property
    @until_pods_change
    def workloads(self) -> list[PodState]:
        return [state for state in self.pods.values() if state.pod.is_workload]

    def free(self, resource: str) -> int:
        return self.shape.allocatable.get(resource, 0) - self.requested.get(resource, 0)
