"""NodePools, NodeClaims and NodeClasses, with the defaults of their CRDs.

In a pool's template an absent list or map is None, because the drift hash tells it from an empty one.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import ClassVar

from msgspec import field

from nodesmith.api import keys
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.core.taints import Taint
from nodesmith.api.meta import ConditionedStatus, Object, Record

# Condition types
READY = "Ready"
VALIDATION_SUCCEEDED = "ValidationSucceeded"
NODE_CLASS_READY = "NodeClassReady"
NODE_REGISTRATION_HEALTHY = "NodeRegistrationHealthy"
LAUNCHED = "Launched"
REGISTERED = "Registered"
INITIALIZED = "Initialized"
CONSOLIDATABLE = "Consolidatable"
DISRUPTION_REASON = "DisruptionReason"
DRAINED = "Drained"
VOLUMES_DETACHED = "VolumesDetached"
INSTANCE_TERMINATING = "InstanceTerminating"

# Reasons for voluntary disruption, as budgets name them
EMPTY = "Empty"
UNDERUTILIZED = "Underutilized"
DRIFTED = "Drifted"

UNSUPPORTED_KEY = f"{keys.OWN_PREFIX}unsupported"


class PoolOrClassSpec(Record, frozen=True, kw_only=True):
    """What the specs of pools and classes share."""

    unsupported: dict[str, str] = field(default_factory=dict, name=UNSUPPORTED_KEY)
    """By path, what was left out in reading it, and why. It is written to snapshots, and never to a cluster."""

    def unapplied(self) -> dict[str, str]:
        """Returns, by path, the fields that can be read but would not reach the node, and why."""
        return {}


class PoolOrClass(Object, frozen=True):
    """A pool or a class: an object whose spec says what a node is to be."""

    @property
    def unsupported(self) -> dict[str, str]:
        spec = getattr(self, "spec", None)
        return spec.unsupported if isinstance(spec, PoolOrClassSpec) else {}


class NodeClassRef(Record, frozen=True):
    """A reference to a node class."""

    group: str = ""
    kind: str = ""
    name: str = ""


class ClaimTemplateSpec(Record, frozen=True):
    """The part of a NodeClaim's spec that its pool gives it."""

    node_class_ref: NodeClassRef = NodeClassRef()
    requirements: tuple[Requirement, ...] = ()
    taints: tuple[Taint, ...] | None = None
    startup_taints: tuple[Taint, ...] | None = None
    expire_after: str = "720h"
    termination_grace_period: str | None = None

    @property
    def all_taints(self) -> tuple[Taint, ...]:
        return (*(self.taints or ()), *(self.startup_taints or ()))


class ClaimTemplateMeta(Record, frozen=True):
    """The labels and annotations that a pool gives its claims."""

    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class ClaimTemplate(Record, frozen=True):
    """The template from which a pool makes NodeClaims."""

    metadata: ClaimTemplateMeta = ClaimTemplateMeta()
    spec: ClaimTemplateSpec = ClaimTemplateSpec()


class Budget(Record, frozen=True):
    """A limit on how many of a pool's nodes may be disrupted at once."""

    nodes: str = "10%"
    schedule: str | None = None
    duration: str | None = None
    reasons: tuple[str, ...] | None = None


class Disruption(Record, frozen=True):
    """A pool's consolidation policy and disruption budgets."""

    consolidate_after: str = "0s"
    consolidation_policy: str = "WhenEmptyOrUnderutilized"
    budgets: tuple[Budget, ...] = (Budget(),)


class NodePoolSpec(PoolOrClassSpec, frozen=True):
    """The spec of a NodePool."""

    template: ClaimTemplate = ClaimTemplate()
    disruption: Disruption = Disruption()
    limits: dict[str, Quantity] = field(default_factory=dict)
    weight: int = 0
    replicas: int | None = None


class NodePoolStatus(ConditionedStatus, frozen=True):
    """The status of a NodePool."""

    resources: dict[str, Quantity] = field(default_factory=dict)
    nodes: int = 0
    node_class_observed_generation: int = 0


class NodePool(PoolOrClass, frozen=True):
    """Karpenter's NodePool: which nodes may be launched, and when they may go."""

    spec: NodePoolSpec = NodePoolSpec()
    status: NodePoolStatus = NodePoolStatus()

    @property
    def class_ref(self) -> NodeClassRef:
        return self.spec.template.spec.node_class_ref


class ClaimResources(Record, frozen=True):
    """The resources that a claim's node must have room for."""

    requests: dict[str, Quantity] = field(default_factory=dict)


class NodeClaimSpec(ClaimTemplateSpec, frozen=True):
    """The spec of a NodeClaim."""

    resources: ClaimResources = ClaimResources()


class NodeClaimStatus(ConditionedStatus, frozen=True):
    """The status of a NodeClaim."""

    node_name: str = ""
    provider_id: str = field(default="", name="providerID")
    image_id: str = field(default="", name="imageID")
    capacity: dict[str, Quantity] = field(default_factory=dict)
    allocatable: dict[str, Quantity] = field(default_factory=dict)
    last_pod_event_time: datetime | None = None


class NodeClaim(Object, frozen=True):
    """Karpenter's NodeClaim: the request for one node, and the record of its instance."""

    spec: NodeClaimSpec = NodeClaimSpec()
    status: NodeClaimStatus = NodeClaimStatus()

    @property
    def class_ref(self) -> NodeClassRef:
        return self.spec.node_class_ref

    @property
    def pool_name(self) -> str:
        """The name of its pool, or empty for a claim that was made without one."""
        return self.metadata.labels.get(keys.NODE_POOL, "")


RepairAfter = Mapping[tuple[str, str], timedelta]
"""By a node condition's type and status, how long it may last before the node is repaired."""


class NodeClass(PoolOrClass, frozen=True):
    """What every provider's node class has. Each provider adds its own spec."""

    status: ConditionedStatus = ConditionedStatus()
    repair_after: ClassVar[RepairAfter] = dict.fromkeys(((READY, "False"), (READY, "Unknown")), timedelta(minutes=30))


class KwokNodeClassSpec(PoolOrClassSpec, frozen=True):
    """The spec of a KWOKNodeClass."""

    node_registration_delay: str = "0s"


class KwokNodeClass(NodeClass, frozen=True):
    """The node class of the kwok provider."""

    spec: KwokNodeClassSpec = KwokNodeClassSpec()
    repair_after: ClassVar[RepairAfter] = dict.fromkeys(NodeClass.repair_after, timedelta(minutes=10))
