"""Renaming all the text in an object. A field that is not known to be public is taken for private."""

import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import DetachRecord
from nodesmith.api.buffer import ScalableRef
from nodesmith.api.core.pods import TEMPLATE_HASHES, Pod, deployment_of
from nodesmith.api.core.selectors import COMPARISONS, Requirement, label_integer
from nodesmith.api.core.storage import ClaimRef, TopologyLabel
from nodesmith.api.core.taints import Taint, Toleration
from nodesmith.api.core.workloads import OnExitCodes, PdbCondition
from nodesmith.api.karpenter import NodeClass, NodeClassRef
from nodesmith.api.meta import Condition, ObjectMeta, OwnerReference, Record
from nodesmith.providers import bundled
from nodesmith.providers.offline import OfflineProvider

NODE, POOL, NAMESPACE, KEY = "node", "pool", "namespace", "key"
CLASS, ID, _HASH = "class", "id", "hash"
CUSTOM_DAEMON, CUSTOM_AGENT = "CustomDaemonSet", "CustomAgent"
SORT_BY_KIND = {
    "Node": NODE,
    "CSINode": NODE,
    "NodePool": POOL,
    "NodeClaim": "claim",
    "Namespace": NAMESPACE,
    "Pod": "pod",
    "PersistentVolume": "volume",
    "PersistentVolumeClaim": "pvc",
    "StorageClass": "storage",
    "PriorityClass": "priority",
    "PodDisruptionBudget": "pdb",
    "NodeOverlay": "overlay",
    "CapacityBuffer": "buffer",
    "Service": "svc",
    "NetworkPolicy": "policy",
    "ResourceQuota": "quota",
    "PodTemplate": "name",  # as in a reference to it
    **dict.fromkeys(("DaemonSet", "ReplicaSet", "Deployment", "StatefulSet", "Job", "ReplicationController"), "app"),
}
_SORT_BY_FIELD = {
    **dict.fromkeys(("node_name", "nominated_node_name"), NODE),
    **dict.fromkeys(("namespace", "namespaces"), NAMESPACE),
    **dict.fromkeys(("provider_id", "image_id", "volume_handle", "id", "owner_id"), ID),
    **dict.fromkeys(("uid", "failed"), "uid"),
    "claim_name": "pvc",
    "volume_name": "volume",
    "storage_class_name": "storage",
    "priority_class_name": "priority",
}
_PUBLIC_FIELDS = frozenset(
    """
    operator effect phase protocol restart_policy when_unsatisfiable node_affinity_policy node_taints_policy
    preemption_policy requests limits overhead capacity allocatable resources allocated_resources finalizers
    expire_after termination_grace_period nodes schedule duration reasons consolidate_after consolidation_policy
    min_available max_unavailable unhealthy_pod_eviction_policy access_modes volume_binding_mode node_registration_delay
    price price_adjustment provisioning_strategy action declared_features completion_mode pod_replacement_policy
    unsupported annotations max_surge hard used
    """.split()  # noqa: SIM905
)
_PUBLIC_TEXT = re.compile(
    r"True|False|Unknown|DisruptionTarget|"  # in a Job's podFailurePolicy
    r"Recreate|RollingUpdate|Cluster|Local|"  # a Deployment's strategy, and a Service's traffic policy
    r"default-scheduler|system-(cluster|node)-critical|0\.0\.0\.0|kubernetes\.io/[a-z-]+|[a-z0-9]+\.csi\.aws\.com"
)
_SORT_BY_LABEL = {
    keys.HOSTNAME: NODE,
    "metadata.name": NODE,
    keys.NODE_POOL: POOL,
    "kubernetes.io/metadata.name": NAMESPACE,
    **dict.fromkeys(TEMPLATE_HASHES, _HASH),
}
_PUBLIC_LABELS = {*keys.WELL_KNOWN_LABELS, *keys.LABEL_ALIASES, keys.REGISTERED, keys.INITIALIZED}
_CSI_TOPOLOGY = keys.EBS_ZONE.removesuffix("zone")
_PUBLIC_DOMAINS = ("karpenter.sh", "node.kubernetes.io", "node.cloudprovider.kubernetes.io")
_OWNERS_VERSIONS = ("v1", "apps/v1", "batch/v1", "karpenter.sh/v1")
_READINESS = "readiness.k8s.io/"


class Anonymizer:
    """Replaces the private text in objects. Annotations and class specs, which are filtered earlier, pass unchanged."""

    def __init__(
        self, catalogue_labels: Collection[str], class_group: str, providers: Sequence[OfflineProvider]
    ) -> None:
        """The catalogue's labels say what a machine is and nothing of its owner."""
        self.names = Pseudonyms()
        self._public = _PUBLIC_LABELS.union(catalogue_labels)
        self._public_fields = _PUBLIC_FIELDS.union(*(provider.public_status_fields for provider in providers))
        self._sort_by_label = _SORT_BY_LABEL | {key: ID for provider in providers for key in provider.id_labels}
        self._of_machines = (_CSI_TOPOLOGY, *(p for provider in providers for p in provider.public_label_prefixes))
        domains = (*_PUBLIC_DOMAINS, *(kind.group for kind in bundled.CLASS_KINDS), class_group)
        self._public_keys = (*self._of_machines, *(f"{domain}/" for domain in domains))
        self._compared: set[str] = set()
        self._ephemeral: dict[str, tuple[str, str]] = {}  # by claim key, the names of its pod and volume
        self._replica_sets: dict[str, tuple[str, str]] = {}  # by name, the Deployment's name and the template's hash
        self._done: dict[int, tuple[object, Any]] = {}

    def settle(self) -> None:
        self.names.settle()
        self._done.clear()

    def note_ephemeral_claims(self, pod: Pod) -> None:
        """Notes the pod's ephemeral claims, whose new names must be made of those of the pod and its volumes."""
        self._ephemeral |= {key: (pod.name, key.removeprefix(f"{pod.key}-")) for key in pod.ephemeral_claims}

    def note_replica_set(self, pod: Pod) -> None:
        """Notes the pod's ReplicaSet, whose new name must be made of those of its Deployment and its hash."""
        if (deployment := deployment_of(pod)) and (owner := pod.controller):
            self._replica_sets[owner.name] = deployment.rpartition("/")[2], owner.name.rpartition("-")[2]

    def detach_record(self, record: DetachRecord) -> DetachRecord:
        """Returns the record with the names that its ReplicaSet and hash have elsewhere."""
        hash_, uid = self.names.of(_HASH, record.hash), self.names.of("uid", record.replica_set_uid)
        name = self.names.of("app", record.replica_set.removesuffix(f"-{record.hash}"))
        return replace(record, hash=hash_, replica_set=f"{name}-{hash_}", replica_set_uid=uid)

    def _name(self, sort: str, name: str) -> str:
        if sort == "app" and (parts := self._replica_sets.get(name)):
            return f"{self.names.of(sort, parts[0])}-{self.names.of(_HASH, parts[1])}"
        return self.names.of(sort, name)

    def _claim_name(self, namespace: str, name: str) -> str:
        if parts := self._ephemeral.get(f"{namespace}/{name}"):
            return f"{self.text('pod', parts[0])}-{self.text('name', parts[1])}"
        return self.text("pvc", name)

    def labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        return {self._key(key): self._value(key, value) for key, value in labels.items()}

    def taint_keys(self, text: str) -> str:
        return ",".join(map(self._key, text.split(",")))

    def text(self, sort: str, text: str) -> str:
        return text if _PUBLIC_TEXT.fullmatch(text) else self._name(sort, text)

    def record(self, record: Any, sort: str = "name") -> Any:
        """Returns the record renamed. `sort` is that of the name in its metadata."""
        if isinstance(record, Requirement | TopologyLabel):
            if isinstance(record, Requirement) and record.operator in COMPARISONS:
                self._compared.add(record.key)
            values = tuple(self._value(record.key, value) for value in record.values)
            return replace(record, key=self._key(record.key), values=values)
        if isinstance(record, Taint | Toleration):
            return self._taint(record)
        if isinstance(record, ClaimRef):
            return ClaimRef(self.text(NAMESPACE, record.namespace), self._claim_name(record.namespace, record.name))
        if isinstance(record, NodeClassRef):
            return replace(record, name=self.names.of(CLASS, record.name))
        if isinstance(record, ScalableRef):
            if record.api_group not in ("", "apps") or record.kind not in kinds.SCALABLE:
                record = replace(record, api_group="example.com", kind="Custom")
            return replace(record, name=self._name("app", record.name))
        if isinstance(record, OwnerReference):
            return self._owner(record)
        if isinstance(record, Condition):
            return replace(record, message=record.message and record.reason)
        if isinstance(record, OnExitCodes | PdbCondition):
            return record
        names = [name for name in record.__struct_fields__ if not (name == "spec" and isinstance(record, NodeClass))]
        parts = {name: self._field(name, getattr(record, name), sort) for name in names}
        if isinstance(record, ObjectMeta):
            name = record.name
            parts["name"] = self._claim_name(record.namespace, name) if sort == "pvc" else self.text(sort, name)
        return replace(record, **parts)

    def _field(self, name: str, value: Any, sort: str) -> Any:
        if isinstance(value, str):
            return self._text_in(name, value)
        if name == "metadata":
            return self.record(value, sort)
        if not (value and isinstance(value, Record | tuple | dict)):
            return value
        if isinstance(value, tuple) and isinstance(value[0], str):
            return tuple(self._text_in(name, text) for text in value)
        if id(value) not in self._done:  # replicas share their parts
            self._done[id(value)] = value, self._part(name, value)
        return self._done[id(value)][1]

    def _part(self, name: str, value: Any) -> Any:
        if isinstance(value, Record):
            return self.record(value)
        if isinstance(value, tuple):
            return tuple(map(self.record, value))
        if name == "disrupted_pods":
            return {self.names.of("pod", pod): moment for pod, moment in value.items()}
        return value if name in self._public_fields else self.labels(value)

    def _text_in(self, field: str, text: str) -> str:
        if field in ("topology_key", "match_label_keys", "mismatch_label_keys"):
            return self._key(text)
        if field == "volume_id":  # the same volume may be named as a CSI handle
            return self.names.of(ID, text.rpartition("/")[2])
        return text if field in self._public_fields else self.text(_SORT_BY_FIELD.get(field, "name"), text)

    def _taint(self, record: Taint | Toleration) -> Taint | Toleration:
        if isinstance(record, Toleration) and record.operator in COMPARISONS:
            self._compared.add(record.key)
        compared = record.key in self._compared and label_integer(record.value) is not None
        value = self.names.of("value", record.value)
        return replace(record, key=self._key(record.key), value=record.value if compared else value)

    def _owner(self, owner: OwnerReference) -> OwnerReference:
        if owner.kind not in SORT_BY_KIND and owner.kind not in (CUSTOM_DAEMON, CUSTOM_AGENT):
            owner = replace(owner, kind="Custom")
        name = self._name(SORT_BY_KIND.get(owner.kind, "app"), owner.name)
        version = owner.api_version if owner.api_version in _OWNERS_VERSIONS else "example.com/v1"
        return replace(owner, api_version=version, name=name, uid=self.names.of("uid", owner.uid))

    def _is_public(self, key: str) -> bool:
        return key in self._public or key in self._sort_by_label or key.startswith(self._public_keys)

    def _key(self, key: str) -> str:
        if key.startswith(_READINESS):  # such a taint is known to pass
            return _READINESS + self.names.of("gate", key)
        return key if self._is_public(key) else self.names.of(KEY, key)

    def _value(self, key: str, value: str) -> str:
        if key in self._sort_by_label:
            return self.names.of(self._sort_by_label[key], value)
        if self._is_public(key) and key.endswith("nodeclass"):
            return self.names.of(CLASS, value)
        if key in self._public or key.startswith(self._of_machines):
            return value
        renamed = self.names.of("value", value)
        return value if key in self._compared and label_integer(value) is not None else renamed


class Pseudonyms:
    """A table of new names that sort as the old ones do, because planners break ties by name.

    `of` only notes each name until `settle` is called, and then gives the new one.
    """

    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = {}

    def of(self, sort: str, name: str) -> str:
        return self._names.setdefault(sort, {}).setdefault(name, name) if name else name

    def settle(self) -> None:
        pools, nodes = self._names.pop(POOL, {}), self._names.pop(NODE, {})
        self._names = {sort: _numbered(sort, names) for sort, names in self._names.items()}
        # A node that a plan adds is named after its pool, so those names must keep their place among the nodes' too.
        added, width = sorted(f"{pool}-new-" for pool in pools), len(str(len(pools)))
        self._names[POOL] = {pool: f"g{rank:0{width}}-pool" for rank, pool in enumerate(sorted(pools), 1)}
        self._names[NODE] = {
            old: f"g{bisect_left(added, old):0{width}}-{new}" for old, new in _numbered("server", nodes).items()
        }


def _numbered(sort: str, names: Mapping[str, str]) -> dict[str, str]:
    # A hash is what follows the last dash of a ReplicaSet's name.
    stem, width = {KEY: f"example.com/{KEY}-", _HASH: _HASH}.get(sort, f"{sort}-"), len(str(len(names)))
    ordered = sorted(names, key=lambda name: f"{name}/" if sort == NAMESPACE else name)  # as in `namespace/name`
    return {name: f"{stem}{rank:0{width}}" for rank, name in enumerate(ordered, 1)}
