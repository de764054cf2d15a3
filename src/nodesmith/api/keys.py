"""Names of labels, annotations, taints and finalizers."""

from collections.abc import Mapping

# Labels
HOSTNAME = "kubernetes.io/hostname"
ARCH = "kubernetes.io/arch"
OS = "kubernetes.io/os"
ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"
EBS_ZONE = "topology.ebs.csi.aws.com/zone"  # the EBS driver labels nodes with it, and its volumes select on it
INSTANCE_TYPE = "node.kubernetes.io/instance-type"
WINDOWS_BUILD = "node.kubernetes.io/windows-build"
EXCLUDE_FROM_LOAD_BALANCERS = "node.kubernetes.io/exclude-from-external-load-balancers"
NODE_POOL = "karpenter.sh/nodepool"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
REGISTERED = "karpenter.sh/registered"
INITIALIZED = "karpenter.sh/initialized"
DO_NOT_SYNC_TAINTS = "karpenter.sh/do-not-sync-taints"

# The provider sets these, so a pool can select on them but never invent a value.
WELL_KNOWN_LABELS = frozenset({ARCH, OS, ZONE, REGION, INSTANCE_TYPE, WINDOWS_BUILD, NODE_POOL, CAPACITY_TYPE})
LABEL_ALIASES = {
    "beta.kubernetes.io/arch": ARCH,
    "beta.kubernetes.io/os": OS,
    "beta.kubernetes.io/instance-type": INSTANCE_TYPE,
    "failure-domain.beta.kubernetes.io/zone": ZONE,
    "failure-domain.beta.kubernetes.io/region": REGION,
}

# Capacity types
ON_DEMAND = "on-demand"
SPOT = "spot"
RESERVED = "reserved"

# Annotations
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
POOL_HASH = "karpenter.sh/nodepool-hash"
POOL_HASH_VERSION = "karpenter.sh/nodepool-hash-version"
TERMINATION_TIMESTAMP = "karpenter.sh/nodeclaim-termination-timestamp"
MIN_VALUES_RELAXED = "karpenter.sh/nodeclaim-min-values-relaxed"
PRICE_OVERLAID = "karpenter.sh/price-overlay-applied"
CAPACITY_OVERLAID = "karpenter.sh/capacity-overlay-applied"
POD_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
DISRUPTION_COST = "karpenter.sh/disruption-cost"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
OWN_PREFIX = "nodesmith.dev/"
START_TIME = OWN_PREFIX + "start-time"  # for stand-in kubelets: from a pod's binding until it runs
RUN_TIME = OWN_PREFIX + "run-time"  # and from its start until it succeeds
PLANNED_FOR = "nodesmith.dev/planned-for"
ZONE_ORDER = "nodesmith.dev/zone-order"
MOVE = "nodesmith.dev/move"
REPLACES = "nodesmith.dev/replaces"
BACKOFF = "nodesmith.dev/backoff"
TAKEOVER = "nodesmith.dev/takeover"
DRAIN = "nodesmith.dev/drain"
OWNERS = "nodesmith.dev/owners"
SURGE = "nodesmith.dev/surge"
CONSOLIDATES = "nodesmith.dev/consolidates"
IDLE = "nodesmith.dev/idle"
RECENT_MOVES = "nodesmith.dev/recent-moves"
REPACKED = "nodesmith.dev/repacked"  # clusters may still have it, though nothing reads it
EXPECTED_TAINTS = "nodesmith.dev/expected-taints"
ROLL = "nodesmith.dev/roll"
CONTROLLER_STATUS = "nodesmith.dev/controller"
MOVED_BY_OPERATOR = "nodesmith.dev/moved-by-operator"
SUCCESSOR_FIRST = "nodesmith.dev/successor-first"
DETACHED = "nodesmith.dev/detached"  # on a pod, which a hand-back puts back whole
# On a stand-in and its pods, the `Kind/name` that was written, and then the template's name if there are several.
# A snapshot's pods have "true".
STANDS_FOR = "nodesmith.dev/stands-for"
FAILED_SUCCESSORS = "nodesmith.dev/failed-successors"
INTERRUPTED = "nodesmith.dev/interrupted"
CLASS_HASH_RECORD = "nodesmith.dev/class-hash"
KWOK_CLAIM_NAME = "nodesmith.dev/kwok-claim-name"
KWOK_CLAIM_UID = "nodesmith.dev/kwok-claim-uid"
KWOK_TERMINATED = "nodesmith.dev/kwok-terminated"
# The controller's own records, which a hand-back removes. Any other key under the prefix is a user's setting.
STATE_ANNOTATIONS = (
    *(PLANNED_FOR, MOVE, REPLACES, BACKOFF, TAKEOVER, DRAIN, CLASS_HASH_RECORD, CONSOLIDATES, ROLL, CONTROLLER_STATUS),
    *(REPACKED, EXPECTED_TAINTS, OWNERS, SURGE, ZONE_ORDER, KWOK_CLAIM_NAME, KWOK_CLAIM_UID, KWOK_TERMINATED),
    *(IDLE, RECENT_MOVES, FAILED_SUCCESSORS, INTERRUPTED),
)

# Taints
UNREGISTERED = "karpenter.sh/unregistered"
DISRUPTED = "karpenter.sh/disrupted"
FENCE = "nodesmith.dev/fence"
NOT_READY = "node.kubernetes.io/not-ready"
UNREACHABLE = "node.kubernetes.io/unreachable"
UNSCHEDULABLE = "node.kubernetes.io/unschedulable"
CLOUD_UNINITIALIZED = "node.cloudprovider.kubernetes.io/uninitialized"

# Finalizers
TERMINATION = "karpenter.sh/termination"


def class_label(group: str, kind: str) -> str:
    """Returns the label that names a claim's or node's NodeClass."""
    return f"{group}/{kind.lower()}"


def with_aliases(labels: Mapping[str, str]) -> dict[str, str]:
    """Adds the deprecated labels that a kubelet and a cloud set beside the stable ones."""
    return {**{old: labels[new] for old, new in LABEL_ALIASES.items() if new in labels}, **labels}
