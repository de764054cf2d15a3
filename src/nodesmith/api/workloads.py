"""The objects around pods that bear on nodes."""

from datetime import datetime

from msgspec import field

from nodesmith.api.meta import Object, Record
from nodesmith.api.pods import PodTemplate
from nodesmith.api.selectors import LabelSelector


class DaemonSetSpec(Record, frozen=True):
    template: PodTemplate = PodTemplate()


class DaemonSet(Object, frozen=True):
    spec: DaemonSetSpec = DaemonSetSpec()


class PdbSpec(Record, frozen=True):
    selector: LabelSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class PdbCondition(Record, frozen=True):
    type: str = ""
    reason: str = ""


class PdbStatus(Record, frozen=True):
    observed_generation: int = 0
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0
    expected_pods: int = 0
    disrupted_pods: dict[str, datetime] = field(default_factory=dict)
    conditions: tuple[PdbCondition, ...] = ()


class PodDisruptionBudget(Object, frozen=True):
    spec: PdbSpec = PdbSpec()
    status: PdbStatus = PdbStatus()


class Ordinals(Record, frozen=True):
    start: int = 0


class ReplicatedSpec(Record, frozen=True):
    replicas: int = 1
    ordinals: Ordinals = Ordinals()


class Replicated(Object, frozen=True):
    """A ReplicaSet or StatefulSet, as far as it says which pods it wants."""

    spec: ReplicatedSpec = ReplicatedSpec()
