"""CapacityBuffers, and the objects that they take the shape of their pods from."""

from msgspec import field

from nodesmith.api.core.pods import NameOnlyEntry, PodTemplate
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.meta import ConditionedStatus, Object, Record

ACTIVE_CAPACITY = "buffer.x-k8s.io/active-capacity"

# Condition types
READY_FOR_PROVISIONING = "ReadyForProvisioning"
PROVISIONING = "Provisioning"


class ScalableRef(Record, frozen=True):
    """A reference to the workload whose pods a buffer keeps room for."""

    api_group: str = ""
    kind: str = ""
    name: str = ""


class CapacityBufferSpec(Record, frozen=True):
    """The shape and size of a CapacityBuffer."""

    provisioning_strategy: str = ACTIVE_CAPACITY
    pod_template_ref: NameOnlyEntry | None = None
    scalable_ref: ScalableRef | None = None
    replicas: int | None = None
    percentage: int | None = None
    limits: dict[str, Quantity] = field(default_factory=dict)


class CapacityBufferStatus(ConditionedStatus, frozen=True):
    """The status of a CapacityBuffer."""

    replicas: int | None = None
    pod_template_ref: NameOnlyEntry | None = None
    pod_template_generation: int | None = None
    provisioning_strategy: str | None = None


class CapacityBuffer(Object, frozen=True):
    """A request for spare room for pods that do not exist yet."""

    spec: CapacityBufferSpec = CapacityBufferSpec()
    status: CapacityBufferStatus = CapacityBufferStatus()


class PodTemplateObject(Object, frozen=True):
    """An object of the kind PodTemplate."""

    template: PodTemplate = PodTemplate()


class ScalableSpec(Record, frozen=True):
    """The replicas and pod template of a workload."""

    replicas: int = 1
    template: PodTemplate = PodTemplate()


class Scalable(Object, frozen=True):
    """A Deployment, StatefulSet or ReplicaSet."""

    spec: ScalableSpec = ScalableSpec()
