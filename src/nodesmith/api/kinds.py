"""The kinds that nodesmith reads or writes, and where the API serves them."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from nodesmith.api import pause
from nodesmith.api.buffer import CapacityBuffer, PodTemplateObject, Scalable
from nodesmith.api.core import workloads
from nodesmith.api.core.autoscalers import Autoscaler, HorizontalPodAutoscaler, ScaledObject
from nodesmith.api.core.cron_jobs import CronJob
from nodesmith.api.core.network import NetworkPolicy, Service
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pod_defaults import LimitRange, RuntimeClass
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import CsiNode, PersistentVolume, PersistentVolumeClaim, StorageClass, VolumeAttachment
from nodesmith.api.karpenter import KwokNodeClass, NodeClaim, NodeClassRef, NodePool
from nodesmith.api.meta import Object
from nodesmith.api.overlay import NodeOverlay

T = TypeVar("T", bound=Object)
T_co = TypeVar("T_co", bound=Object, covariant=True)


@dataclass(frozen=True, eq=False)
class Kind(Generic[T_co]):
    """A kind of object: where the API serves it, and the type that it is read into."""

    api_version: str
    name: str
    plural: str
    type: type[T_co]
    namespaced: bool = False
    only: str = ""
    """The key of the one object that is listed and watched, if the others are none of our business."""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def is_named_by(self, ref: NodeClassRef) -> bool:
        return (ref.group, ref.kind) == (self.group, self.name)


POD = Kind("v1", "Pod", "pods", Pod, namespaced=True)
NODE = Kind("v1", "Node", "nodes", Node)
NAMESPACE = Kind("v1", "Namespace", "namespaces", Object)
EVENT = Kind("v1", "Event", "events", Object, namespaced=True)
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", PersistentVolume)
VOLUME_CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", PersistentVolumeClaim, namespaced=True)
STORAGE_CLASS = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses", StorageClass)
CSI_NODE = Kind("storage.k8s.io/v1", "CSINode", "csinodes", CsiNode)
VOLUME_ATTACHMENT = Kind("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments", VolumeAttachment)
DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets", workloads.DaemonSet, namespaced=True)
JOB = Kind("batch/v1", "Job", "jobs", workloads.Job, namespaced=True)
PDB = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", workloads.PodDisruptionBudget, namespaced=True)
NODE_POOL = Kind("karpenter.sh/v1", "NodePool", "nodepools", NodePool)
NODE_CLAIM = Kind("karpenter.sh/v1", "NodeClaim", "nodeclaims", NodeClaim)
KWOK_NODE_CLASS = Kind("karpenter.kwok.sh/v1alpha1", "KWOKNodeClass", "kwoknodeclasses", KwokNodeClass)
# A canary has its node classes in a group that Karpenter does not serve, so that it leaves their pools alone.
CANARY_GROUP = "nodesmith.dev"
CANARY_KWOK_NODE_CLASS = replace(KWOK_NODE_CLASS, api_version=f"{CANARY_GROUP}/v1alpha1")
PAUSE_CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps", pause.PauseConfigMap, namespaced=True, only=pause.KEY)
REPLICATED = (
    Kind("apps/v1", "ReplicaSet", "replicasets", workloads.Replicated, namespaced=True),
    Kind("apps/v1", "StatefulSet", "statefulsets", workloads.Replicated, namespaced=True),
)

# These are watched only while their feature gate is on.
NODE_OVERLAY = Kind("karpenter.sh/v1alpha1", "NodeOverlay", "nodeoverlays", NodeOverlay)
CAPACITY_BUFFER = Kind(
    "autoscaling.x-k8s.io/v1beta1", "CapacityBuffer", "capacitybuffers", CapacityBuffer, namespaced=True
)
POD_TEMPLATE = Kind("v1", "PodTemplate", "podtemplates", PodTemplateObject, namespaced=True)
SCALABLE = {
    name: Kind("apps/v1", name, f"{name.lower()}s", Scalable, namespaced=True)
    for name in ("Deployment", "StatefulSet", "ReplicaSet")
}
FOR_BUFFERS: tuple[Kind[Object], ...] = (CAPACITY_BUFFER, POD_TEMPLATE, *SCALABLE.values())

# Unless it may watch all of these, the controller detaches no pod.
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments", workloads.Deployment, namespaced=True)
SERVICE = Kind("v1", "Service", "services", Service, namespaced=True)
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", NetworkPolicy, namespaced=True)
QUOTA = Kind("v1", "ResourceQuota", "resourcequotas", workloads.ResourceQuota, namespaced=True)
FOR_DETACHING: tuple[Kind[Object], ...] = (DEPLOYMENT, SERVICE, NETWORK_POLICY, QUOTA)

# The controller watches these, and its provider's node class.
WATCHED: tuple[Kind[Object], ...] = (
    PAUSE_CONFIG_MAP,
    NAMESPACE,
    STORAGE_CLASS,
    VOLUME,
    VOLUME_CLAIM,
    CSI_NODE,
    VOLUME_ATTACHMENT,
    DAEMON_SET,
    JOB,
    *FOR_DETACHING,
    PDB,
    NODE_POOL,
    NODE_CLAIM,
    NODE,
    POD,
)

# The loader and the simulated cluster read these too.
REPLICA_SET = Kind("apps/v1", "ReplicaSet", "replicasets", workloads.ReplicaSet, namespaced=True)
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets", workloads.StatefulSet, namespaced=True)
PRIORITY_CLASS = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", workloads.PriorityClass)
CRON_JOB = Kind("batch/v1", "CronJob", "cronjobs", CronJob, namespaced=True)
LIMIT_RANGE = Kind("v1", "LimitRange", "limitranges", LimitRange, namespaced=True)
RUNTIME_CLASS = Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", RuntimeClass)
HPA = Kind(
    "autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers", HorizontalPodAutoscaler, namespaced=True
)
SCALED_OBJECT = Kind("keda.sh/v1alpha1", "ScaledObject", "scaledobjects", ScaledObject, namespaced=True)
AUTOSCALERS: tuple[Kind[Autoscaler], ...] = (HPA, SCALED_OBJECT)
KNOWN: tuple[Kind[Object], ...] = (
    *WATCHED,
    EVENT,
    KWOK_NODE_CLASS,
    NODE_OVERLAY,
    CAPACITY_BUFFER,
    POD_TEMPLATE,
    REPLICA_SET,
    STATEFUL_SET,
    PRIORITY_CLASS,
    CRON_JOB,
    LIMIT_RANGE,
    RUNTIME_CLASS,
    *AUTOSCALERS,
)
