"""Nodes."""

from msgspec import field

from nodesmith.api import keys
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.core.taints import Taint
from nodesmith.api.meta import ConditionedStatus, Object, Record


class NodeSpec(Record, frozen=True):
    """The spec of a Node."""

    provider_id: str = field(default="", name="providerID")
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class NodeStatus(ConditionedStatus, frozen=True):
    """The status of a Node."""

    capacity: dict[str, Quantity] = field(default_factory=dict)
    allocatable: dict[str, Quantity] = field(default_factory=dict)
    phase: str = ""
    declared_features: tuple[str, ...] = ()


class Node(Object, frozen=True):
    """A Kubernetes Node."""

    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    @property
    def ready(self) -> bool:
        return self.status.is_true("Ready")

    @property
    def registered(self) -> bool:
        return self.metadata.labels.get(keys.REGISTERED) == "true"

    @property
    def initialized(self) -> bool:
        return self.metadata.labels.get(keys.INITIALIZED) == "true"
