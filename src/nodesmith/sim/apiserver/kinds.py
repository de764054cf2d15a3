"""The kinds that only the simulated cluster reads."""

from msgspec import field

from nodesmith.api import kinds
from nodesmith.api.core.pods import PodTemplate
from nodesmith.api.core.selectors import LabelSelector
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json, Object, Record


class RollingUpdate(Record, frozen=True):
    max_surge: int | str = "25%"
    max_unavailable: int | str = "25%"
    partition: int = 0


class Strategy(Record, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: RollingUpdate = RollingUpdate()


class ReplicatedSpec(Record, frozen=True):
    replicas: int = 1
    selector: LabelSelector = LabelSelector()
    template: PodTemplate = PodTemplate()
    min_ready_seconds: int = 0


class ReplicaSetStatus(Record, frozen=True):
    replicas: int = 0
    available_replicas: int = 0


class ReplicaSet(Object, frozen=True):
    spec: ReplicatedSpec = ReplicatedSpec()
    status: ReplicaSetStatus = ReplicaSetStatus()


class DeploymentSpec(ReplicatedSpec, frozen=True):
    strategy: Strategy = Strategy()
    paused: bool = False


class Deployment(Object, frozen=True):
    spec: DeploymentSpec = DeploymentSpec()


class StatefulSetSpec(ReplicatedSpec, frozen=True):
    pod_management_policy: str = "OrderedReady"
    update_strategy: Strategy = Strategy()
    volume_claim_templates: tuple[Json, ...] = ()


class StatefulSet(Object, frozen=True):
    spec: StatefulSetSpec = StatefulSetSpec()


class PriorityClass(Object, frozen=True):
    value: int = 0
    global_default: bool = False
    preemption_policy: str = "PreemptLowerPriority"


class ServiceSpec(Record, frozen=True):
    selector: dict[str, str] = field(default_factory=dict)


class Service(Object, frozen=True):
    spec: ServiceSpec = ServiceSpec()


DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments", Deployment, namespaced=True)
REPLICA_SET = Kind("apps/v1", "ReplicaSet", "replicasets", ReplicaSet, namespaced=True)
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets", StatefulSet, namespaced=True)
SERVICE = Kind("v1", "Service", "services", Service, namespaced=True)
PRIORITY_CLASS = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", PriorityClass)

KNOWN: tuple[Kind[Object], ...] = (
    *kinds.WATCHED,
    kinds.EVENT,
    kinds.KWOK_NODE_CLASS,
    kinds.NODE_OVERLAY,
    kinds.CAPACITY_BUFFER,
    kinds.POD_TEMPLATE,
    DEPLOYMENT,
    REPLICA_SET,
    STATEFUL_SET,
    SERVICE,
    PRIORITY_CLASS,
)
