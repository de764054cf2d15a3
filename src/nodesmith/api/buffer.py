"""CapacityBuffers, and the objects that they take the shape of their pods from."""

from msgspec import field

from nodesmith.api.core.pods import Named, PodTemplate
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.meta import ConditionedStatus, Object, Record

ACTIVE_CAPACITY = "buffer.x-k8s.io/active-capacity"

# Condition types
READY_FOR_PROVISIONING = "ReadyForProvisioning"
PROVISIONING = "Provisioning"


class ScalableRef(Record, frozen=True):
    api_group: str = ""
    kind: str = ""
    name: str = ""


class CapacityBufferSpec(Record, frozen=True):
    provisioning_strategy: str = ACTIVE_CAPACITY
    pod_template_ref: Named | None = None
    scalable_ref: ScalableRef | None = None
    replicas: int | None = None
    percentage: int | None = None
    limits: dict[str, Quantity] = field(default_factory=dict)


class CapacityBufferStatus(ConditionedStatus, frozen=True):
    replicas: int | None = None
    pod_template_ref: Named | None = None
    pod_template_generation: int | None = None
    provisioning_strategy: str | None = None


class CapacityBuffer(Object, frozen=True):
    spec: CapacityBufferSpec = CapacityBufferSpec()
    status: CapacityBufferStatus = CapacityBufferStatus()


class StoredTemplate(Object, frozen=True):
    """An object of the kind PodTemplate."""

    template: PodTemplate = PodTemplate()


class ScalableSpec(Record, frozen=True):
    replicas: int = 1
    template: PodTemplate = PodTemplate()


class Scalable(Object, frozen=True):
    """A Deployment, StatefulSet or ReplicaSet."""

    spec: ScalableSpec = ScalableSpec()
