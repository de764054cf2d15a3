"""The objects around pods that bear on nodes: their controllers, PodDisruptionBudgets, priorities and quotas."""

from datetime import datetime

from msgspec import field

from nodesmith.api.core.pods import PodTemplate
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.core.selectors import LabelSelector
from nodesmith.api.meta import ConditionedStatus, Json, Object, Record


class DaemonSetSpec(Record, frozen=True):
    """The spec of a DaemonSet."""

    template: PodTemplate = PodTemplate()


class DaemonSet(Object, frozen=True):
    """A Kubernetes DaemonSet."""

    spec: DaemonSetSpec = DaemonSetSpec()


class PdbSpec(Record, frozen=True):
    """The spec of a PodDisruptionBudget."""

    selector: LabelSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None
    unhealthy_pod_eviction_policy: str = "IfHealthyBudget"


class PdbCondition(Record, frozen=True):
    """A condition of a PodDisruptionBudget."""

    type: str = ""
    reason: str = ""


class PdbStatus(Record, frozen=True):
    """The status of a PodDisruptionBudget."""

    observed_generation: int = 0
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0
    expected_pods: int = 0
    disrupted_pods: dict[str, datetime] = field(default_factory=dict)
    conditions: tuple[PdbCondition, ...] = ()


class PodDisruptionBudget(Object, frozen=True):
    """A Kubernetes PodDisruptionBudget."""

    spec: PdbSpec = PdbSpec()
    status: PdbStatus = PdbStatus()


class Ordinals(Record, frozen=True):
    """The numbering of a StatefulSet's pods."""

    start: int = 0


class ReplicatedSpec(Record, frozen=True):
    """The number and numbering of a workload's pods."""

    replicas: int = 1
    ordinals: Ordinals = Ordinals()


class Replicated(Object, frozen=True):
    """A ReplicaSet or StatefulSet, as far as it says which pods it wants."""

    spec: ReplicatedSpec = ReplicatedSpec()


INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"
"""On a pod of a Job with `backoffLimitPerIndex`, how often its index has failed."""


class OnPodCondition(Record, frozen=True):
    """A pod condition that a PodFailureRule matches."""

    type: str = ""
    status: str = "True"


class OnExitCodes(Record, frozen=True):
    """The exit codes that a PodFailureRule matches."""

    operator: str = ""
    values: tuple[int, ...] = ()


class PodFailureRule(Record, frozen=True):
    """A rule that says what a Job makes of a failed pod."""

    action: str = ""
    on_pod_conditions: tuple[OnPodCondition, ...] = ()
    on_exit_codes: OnExitCodes | None = None


class PodFailurePolicy(Record, frozen=True):
    """A Job's `podFailurePolicy`."""

    rules: tuple[PodFailureRule, ...] = ()


class JobSpec(Record, frozen=True):
    """The spec of a Job."""

    template: PodTemplate = PodTemplate()
    parallelism: int = 1
    completions: int | None = None
    completion_mode: str = "NonIndexed"
    backoff_limit: int | None = None
    backoff_limit_per_index: int | None = None
    active_deadline_seconds: int | None = None
    pod_failure_policy: PodFailurePolicy | None = None
    pod_replacement_policy: str = ""
    suspend: bool = False

    @property
    def most_failures(self) -> int:
        """The `backoffLimit`, or the API server's default for it."""
        if self.backoff_limit is not None:
            return self.backoff_limit
        return 6 if self.backoff_limit_per_index is None else 2**31 - 1


class UncountedPods(Record, frozen=True):
    """The finished pods that a Job's status does not count yet."""

    failed: tuple[str, ...] = ()


class JobStatus(ConditionedStatus, frozen=True):
    """The status of a Job."""

    start_time: datetime | None = None
    succeeded: int = 0
    failed: int = 0
    uncounted_terminated_pods: UncountedPods | None = None


class Job(Object, frozen=True):
    """A Kubernetes Job."""

    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()

    @property
    def failures(self) -> int:
        uncounted = self.status.uncounted_terminated_pods
        return self.status.failed + len(uncounted.failed if uncounted else ())

    @property
    def pods_wanted(self) -> int:
        """How many pods its controller would bring the active ones up to."""
        spec, status = self.spec, self.status
        ended = any(map(status.is_true, ("Complete", "Failed", "FailureTarget", "SuccessCriteriaMet")))
        if ended or self.deleting or spec.suspend:
            return 0
        if spec.completions is None:
            return 0 if status.succeeded else spec.parallelism
        return min(spec.parallelism, spec.completions - status.succeeded)


class RollingUpdate(Record, frozen=True):
    """The limits of a rolling update."""

    max_surge: int | str = "25%"
    max_unavailable: int | str = "25%"
    partition: int = 0


class Strategy(Record, frozen=True):
    """The update strategy of a Deployment or StatefulSet."""

    type: str = "RollingUpdate"
    rolling_update: RollingUpdate = RollingUpdate()


class ReplicaSetSpec(Record, frozen=True):
    """The spec of a ReplicaSet, which those of Deployments and StatefulSets extend."""

    replicas: int = 1
    selector: LabelSelector = LabelSelector()
    template: PodTemplate = PodTemplate()
    min_ready_seconds: int = 0


class ReplicaSetStatus(Record, frozen=True):
    """The status of a ReplicaSet."""

    replicas: int = 0
    available_replicas: int = 0


class ReplicaSet(Object, frozen=True):
    """A Kubernetes ReplicaSet."""

    spec: ReplicaSetSpec = ReplicaSetSpec()
    status: ReplicaSetStatus = ReplicaSetStatus()


class DeploymentSpec(ReplicaSetSpec, frozen=True):
    """The spec of a Deployment."""

    strategy: Strategy = Strategy()
    paused: bool = False


class DeploymentStatus(Record, frozen=True):
    """The status of a Deployment, as far as it shows a rollout."""

    observed_generation: int = 0
    replicas: int = 0
    updated_replicas: int = 0


class Deployment(Object, frozen=True):
    """A Kubernetes Deployment."""

    spec: DeploymentSpec = DeploymentSpec()
    status: DeploymentStatus = DeploymentStatus()


class StatefulSetSpec(ReplicaSetSpec, frozen=True):
    """The spec of a StatefulSet."""

    pod_management_policy: str = "OrderedReady"
    update_strategy: Strategy = Strategy()
    volume_claim_templates: tuple[Json, ...] = ()


class StatefulSet(Object, frozen=True):
    """A Kubernetes StatefulSet."""

    spec: StatefulSetSpec = StatefulSetSpec()


class PriorityClass(Object, frozen=True):
    """A Kubernetes PriorityClass."""

    value: int = 0
    global_default: bool = False
    preemption_policy: str = "PreemptLowerPriority"


class QuotaSpec(Record, frozen=True):
    """The spec of a ResourceQuota. Admission reads the copy of `hard` in its status."""

    hard: dict[str, Quantity] = field(default_factory=dict)
    scopes: tuple[str, ...] = ()
    scope_selector: Json | None = None


class QuotaStatus(Record, frozen=True):
    """What a ResourceQuota allows, and how much of that is used."""

    hard: dict[str, Quantity] = field(default_factory=dict)
    used: dict[str, Quantity] = field(default_factory=dict)


class ResourceQuota(Object, frozen=True):
    """A Kubernetes ResourceQuota."""

    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()
