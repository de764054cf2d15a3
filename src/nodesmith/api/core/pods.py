"""Pods, as far as scheduling and eviction look at them."""

from datetime import datetime

from msgspec import field

from nodesmith.api import keys
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.core.selectors import LabelSelector, Requirement
from nodesmith.api.core.taints import Toleration
from nodesmith.api.meta import ConditionedStatus, Object, ObjectMeta, OwnerReference, Record

DEFAULT_SCHEDULER = "default-scheduler"
# Owners that want their pods whichever nodes exist.
_WORKLOAD_KINDS = frozenset(("ReplicaSet", "StatefulSet", "Job", "ReplicationController", "Deployment", "CloneSet"))
TEMPLATE_HASH = "pod-template-hash"
TEMPLATE_HASHES = {TEMPLATE_HASH: "deployment", "rollouts-pod-template-hash": "rollout"}
# A Deployment's name is cut so that its ReplicaSet's has 253 characters at most, with a dash and a hash of up to 10.
_NEVER_CUT = 242


class NodeSelectorTerm(Record, frozen=True):
    """Requirements that a node must all meet."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def only_value(self, key: str) -> str:
        own = (r for r in (*self.match_fields, *self.match_expressions) if r.key == key)
        return next((r.values[0] for r in own if r.operator == "In" and len(r.values) == 1), "")


class NodeSelector(Record, frozen=True):
    """Terms of which a node must meet one."""

    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()

    def only_value(self, key: str) -> str:
        """Returns the one value that every term demands of this label or field, if there is one."""
        values = {term.only_value(key) for term in self.node_selector_terms}
        return values.pop() if len(values) == 1 else ""


class PreferredNodeTerm(Record, frozen=True):
    """A weighted preference for nodes."""

    weight: int = 0
    preference: NodeSelectorTerm = NodeSelectorTerm()


class NodeAffinity(Record, frozen=True):
    """The nodes that a pod requires and prefers."""

    required: NodeSelector | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredNodeTerm, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class PodAffinityTerm(Record, frozen=True):
    """A set of pods, and the topology in which to be near them or apart."""

    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class PreferredPodTerm(Record, frozen=True):
    """A weighted PodAffinityTerm."""

    weight: int = 0
    pod_affinity_term: PodAffinityTerm = PodAffinityTerm()


class PodAffinity(Record, frozen=True):
    """The required and preferred terms of pod affinity or anti-affinity."""

    required: tuple[PodAffinityTerm, ...] = field(default=(), name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredPodTerm, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class Affinity(Record, frozen=True):
    """A pod's node affinity, pod affinity and pod anti-affinity."""

    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class TopologySpreadConstraint(Record, frozen=True):
    """A limit on how unevenly pods spread over a topology's domains."""

    topology_key: str = ""
    max_skew: int = 1
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    min_domains: int = 1
    match_label_keys: tuple[str, ...] = ()
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class ResourceRequirements(Record, frozen=True):
    """The requests and limits of a container or pod."""

    requests: dict[str, Quantity] = field(default_factory=dict)
    limits: dict[str, Quantity] = field(default_factory=dict)


class ContainerPort(Record, frozen=True):
    """A container's port, which may take a port of the node."""

    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class RestartRule(Record, frozen=True):
    """One of a container's `restartPolicyRules`."""

    action: str = ""


class Container(Record, frozen=True):
    """A container, as far as it bears on scheduling."""

    name: str = ""
    resources: ResourceRequirements = ResourceRequirements()
    ports: tuple[ContainerPort, ...] = ()
    restart_policy: str = ""
    restart_policy_rules: tuple[RestartRule, ...] = ()


class PvcVolumeSource(Record, frozen=True):
    """A volume's reference to a PersistentVolumeClaim."""

    claim_name: str = ""


class VolumeClaimSpec(Record, frozen=True):
    """The spec of a PersistentVolumeClaim."""

    volume_name: str = ""
    storage_class_name: str | None = None
    access_modes: tuple[str, ...] = ()
    resources: ResourceRequirements = ResourceRequirements()
    selector: LabelSelector | None = None


class VolumeClaimTemplate(Record, frozen=True):
    """The template of an ephemeral volume's claim."""

    spec: VolumeClaimSpec = VolumeClaimSpec()


class EphemeralSource(Record, frozen=True):
    """A generic ephemeral volume, whose claim is named `<pod>-<volume>`."""

    volume_claim_template: VolumeClaimTemplate = VolumeClaimTemplate()


class EbsSource(Record, frozen=True):
    """Kubernetes' in-tree `awsElasticBlockStore` volume source."""

    volume_id: str = field(default="", name="volumeID")


class Volume(Record, frozen=True):
    """A volume of a pod."""

    name: str = ""
    persistent_volume_claim: PvcVolumeSource | None = None
    ephemeral: EphemeralSource | None = None
    aws_elastic_block_store: EbsSource | None = None

    @property
    def bears_on_scheduling(self) -> bool:
        return bool(self.persistent_volume_claim or self.ephemeral or self.aws_elastic_block_store)


class NameOnlyEntry(Record, frozen=True):
    """A list item of which only the name is read."""

    name: str = ""


class PodSpec(Record, frozen=True):
    """The spec of a Pod."""

    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: ResourceRequirements | None = None
    overhead: dict[str, Quantity] | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[TopologySpreadConstraint, ...] = ()
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[NameOnlyEntry, ...] = ()
    scheduling_gates: tuple[NameOnlyEntry, ...] = ()
    host_network: bool = False
    host_users: bool = True
    restart_policy: str = "Always"
    scheduler_name: str = DEFAULT_SCHEDULER
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = "PreemptLowerPriority"
    termination_grace_period_seconds: int = 30


class ContainerStatus(Record, frozen=True):
    """The status of one container."""

    name: str = ""
    resources: ResourceRequirements | None = None
    allocated_resources: dict[str, Quantity] | None = None


class PodStatus(ConditionedStatus, frozen=True):
    """The status of a Pod."""

    phase: str = "Pending"
    start_time: datetime | None = None
    nominated_node_name: str = ""
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resources: ResourceRequirements | None = None
    allocated_resources: dict[str, Quantity] | None = None


class PodTemplate(Record, frozen=True):
    """The template from which a workload makes pods."""

    metadata: ObjectMeta = ObjectMeta()
    spec: PodSpec = PodSpec()


class Pod(Object, frozen=True):
    """A Kubernetes Pod."""

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def ready(self) -> bool:
        return self.status.is_true("Ready")

    @property
    def unschedulable(self) -> bool:
        """Whether a scheduler has tried this pod and found no node."""
        scheduled = None if self.spec.node_name else self.status.condition("PodScheduled")
        return scheduled is not None and scheduled.reason == "Unschedulable"

    @property
    def detached_from(self) -> OwnerReference | None:
        """Its Deployment, if it has been taken from its ReplicaSet so that its successor starts first."""
        if keys.DETACHED not in self.metadata.annotations or self.controller:
            return None
        return next((owner for owner in self.metadata.owner_references if owner.kind == "Deployment"), None)

    @property
    def is_daemon(self) -> bool:
        """Whether the pod comes with its node: a DaemonSet's, or the per-node agent of another controller."""
        return any(map(self._is_daemon_of, self.metadata.owner_references))

    @property
    def has_custom_controller(self) -> bool:
        return (owner := self.controller) is not None and owner.kind not in _WORKLOAD_KINDS

    @property
    def is_presumed_agent(self) -> bool:
        """Whether it counts as a daemon although only its pin says so, which a notebook or a build may have too."""
        owner = self.controller
        if owner is None or owner.kind in _WORKLOAD_KINDS or "Daemon" in owner.kind or "NodeAgent" in owner.kind:
            return False
        if self.spec.priority_class_name == "system-node-critical" or ("Agent" in owner.kind and self.pinned_node):
            return False
        return self._is_daemon_of(owner)

    @property
    def is_static(self) -> bool:
        return any(owner.kind == "Node" for owner in self.metadata.owner_references)

    @property
    def is_workload(self) -> bool:
        """Whether the pod is a reason to have a node, rather than something that comes with one."""
        for owner in self.metadata.owner_references:
            if owner.kind not in _WORKLOAD_KINDS and (owner.kind == "Node" or self._is_daemon_of(owner)):
                return False
        return not self.finished

    @property
    def pinned_node(self) -> str:
        """The one node that its affinity names, as a DaemonSet pod's does."""
        required = self.spec.affinity.node_affinity.required
        return required.only_value("metadata.name") if required else ""

    @property
    def claim_keys(self) -> list[str]:
        """The keys of the PersistentVolumeClaims that the pod mounts."""
        return [
            f"{self.metadata.namespace}/{source.claim_name if source else f'{self.name}-{volume.name}'}"
            for volume in self.spec.volumes
            if (source := volume.persistent_volume_claim) is not None or volume.ephemeral is not None
        ]

    @property
    def ephemeral_claims(self) -> dict[str, EphemeralSource]:
        """The PersistentVolumeClaims that are made for this pod and deleted with it, by key."""
        return {f"{self.key}-{v.name}": v.ephemeral for v in self.spec.volumes if v.ephemeral is not None}

    def _is_daemon_of(self, owner: OwnerReference) -> bool:
        if "DaemonSet" in owner.kind:
            return True
        if owner.kind in _WORKLOAD_KINDS or owner.kind == "Node" or not owner.controller:
            return False
        spec, required = self.spec, self.spec.affinity.node_affinity.required
        if spec.restart_policy != "Always" or any(volume.persistent_volume_claim for volume in spec.volumes):
            return False  # work or data would be lost with it
        # People pin ordinary workloads by hostname too, so that is enough only if the owner's kind says what it is.
        by_hostname = keys.HOSTNAME in spec.node_selector or (required and required.only_value(keys.HOSTNAME))
        return bool(self.pinned_node or (by_hostname and ("Daemon" in owner.kind or "Agent" in owner.kind)))


def deployment_of(pod: Pod) -> str:
    """Returns a key such as `deployment/shop/web`, or `rollout/shop/web` for an Argo Rollout. Other pods have none.

    Both controllers name a ReplicaSet after its owner and the hash with which they label its pods.
    """
    if (owner := pod.controller) is not None and owner.kind == "ReplicaSet":
        name, _, suffix = owner.name.rpartition("-")
        for label, kind in TEMPLATE_HASHES.items():
            if name and pod.metadata.labels.get(label) == suffix:
                return f"{kind}/{pod.metadata.namespace}/{name[:_NEVER_CUT]}"
    return ""


def workload_of(pod: Pod) -> str:
    """Returns a key for the pod's Deployment across its ReplicaSets, or else for its controller, or else for itself."""
    if (owner := pod.controller) is None:
        parent = pod.detached_from
        return f"deployment/{pod.metadata.namespace}/{parent.name[:_NEVER_CUT]}" if parent else f"pod/{pod.key}"
    return deployment_of(pod) or f"{owner.kind.lower()}/{pod.metadata.namespace}/{owner.name}"


def is_of_deployment(pod: Pod) -> bool:
    """Whether a Deployment makes the pod, and not as the stand-in for an object of another kind."""
    return workload_of(pod).startswith("deployment/") and keys.STANDS_FOR not in pod.metadata.annotations


def owner_of(pod: Pod) -> str:
    """Returns the UID of the pod's controller, if it has one."""
    return owner.uid if (owner := pod.controller) else ""
