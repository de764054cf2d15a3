"""Where a pod's volumes tie it, and which attachments they take."""

from dataclasses import dataclass
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.pods import Pod
from nodesmith.api.reason import Reason
from nodesmith.api.selectors import Requirement, one_of
from nodesmith.api.storage import PersistentVolume, PersistentVolumeClaim, StorageClass
from nodesmith.cluster.needs import NODE_NAME, NodeFilter, Term
from nodesmith.cluster.pod_needs import selector_filter

VOLUME = "volume"
_EBS_DRIVER = "ebs.csi.aws.com"
_MIGRATED = {"kubernetes.io/aws-ebs": _EBS_DRIVER}
_PLACE_ALIASES = {old: new for old, new in keys.LABEL_ALIASES.items() if new in (keys.ZONE, keys.REGION)}
_PLACE_LABELS = (keys.ZONE, keys.REGION, *_PLACE_ALIASES)
_HOST_LABEL_NAMES = ("hostname", "node", "nodename", "nodeid")


class Attachment(NamedTuple):
    driver: str
    volume: str


@dataclass(frozen=True)
class VolumeNeeds:
    filters: tuple[NodeFilter, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    exclusive_claims: tuple[str, ...] = ()
    """Claims that one pod at a time may use."""
    problem: Reason | None = None
    """Why no node at all will do."""
    local: bool = False
    """Whether a volume that outlives the pod is tied to one host."""


NO_VOLUMES = VolumeNeeds()


class Volumes:
    def __init__(self) -> None:
        self.claims: dict[str, PersistentVolumeClaim] = {}
        self.volumes: dict[str, PersistentVolume] = {}
        self.classes: dict[str, StorageClass] = {}
        self.claim_of: dict[str, str] = {}
        """By volume name, the key of the claim that is bound to it."""

    def set_claim(self, key: str, claim: PersistentVolumeClaim | None) -> None:
        if old := self.claims.pop(key, None):
            self.claim_of.pop(old.spec.volume_name, None)
        if claim is not None:
            self.claims[key] = claim
            self.claim_of[claim.spec.volume_name] = key

    def needs_of(self, pod: Pod) -> VolumeNeeds:
        claim_keys = pod.claim_keys if pod.spec.volumes else ()
        if not claim_keys:
            return NO_VOLUMES
        parts = [self._needs_of_claim(key) for key in claim_keys]
        return VolumeNeeds(
            tuple(dict.fromkeys(node_filter for part in parts for node_filter in part.filters)),
            tuple(dict.fromkeys(attachment for part in parts for attachment in part.attachments)),
            tuple(key for key in claim_keys if self._is_exclusive(key)),
            next((part.problem for part in parts if part.problem), None),
            any(self._is_local(key, pod.spec.node_name) for key in claim_keys if key not in pod.ephemeral_claims),
        )

    def _is_local(self, key: str, node_name: str) -> bool:
        volume = self.volumes.get(self.claims[key].spec.volume_name) if key in self.claims else None
        required = volume.spec.node_affinity.required if volume else None
        if required is None:
            return False
        hosts = {_host_named(term.match_expressions, node_name) for term in required.node_selector_terms}
        return len(hosts) == 1 and None not in hosts

    def _is_exclusive(self, key: str) -> bool:
        return key in self.claims and "ReadWriteOncePod" in self.claims[key].spec.access_modes

    def _needs_of_claim(self, key: str) -> VolumeNeeds:
        claim = self.claims.get(key)
        if claim is None:
            return _unusable(key, "does not exist")
        if claim.deleting:
            return _unusable(key, "is being deleted")
        if claim.status.phase == "Lost":
            return _unusable(key, "has lost its volume")
        if not claim.spec.volume_name:
            return self._needs_of_unbound(claim)
        volume = self.volumes.get(claim.spec.volume_name)
        if volume is None:
            return _unusable(key, f"is bound to volume {claim.spec.volume_name}, which does not exist")
        if claim.status.phase == "Pending":
            return _unusable(key, f"is still being bound to volume {volume.name}")
        return VolumeNeeds(_place_of(volume), _attachment_of(volume))

    def _needs_of_unbound(self, claim: PersistentVolumeClaim) -> VolumeNeeds:
        name = claim.metadata.annotations.get("volume.beta.kubernetes.io/storage-class", claim.spec.storage_class_name)
        storage_class = self.classes.get(name or "")
        if storage_class is None:
            return _unusable(claim.key, f"is unbound, and its StorageClass {name or '(none)'} does not exist")
        if storage_class.volume_binding_mode != "WaitForFirstConsumer":
            return _unusable(claim.key, f"is waiting for StorageClass {name} to provide a volume")
        terms = tuple(
            tuple(one_of(label.key, *label.values) for label in term.match_label_expressions)
            for term in storage_class.allowed_topologies
        )
        driver = _MIGRATED.get(storage_class.provisioner, storage_class.provisioner)
        return VolumeNeeds((NodeFilter(VOLUME, terms),) if terms else (), (Attachment(driver, claim.key),))


def _unusable(key: str, why: str) -> VolumeNeeds:
    return VolumeNeeds(problem=Reason("VolumeUnusable", f"PersistentVolumeClaim {key} {why}", f"pvc/{key}"))


def _host_named(term: Term, node_name: str) -> str | None:
    """Drivers of local storage each have their own label for the host, such as `topology.topolvm.io/node`."""
    for key, value in ((r.key, r.values[0]) for r in term if r.operator == "In" and len(r.values) == 1):
        if value == node_name or key.rpartition("/")[2].lower() in _HOST_LABEL_NAMES:
            return value
    return None


def _place_of(volume: PersistentVolume) -> tuple[NodeFilter, ...]:
    required = volume.spec.node_affinity.required
    filters = []
    if required:  # kube-scheduler skips a volume's matchFields
        stated = selector_filter(VOLUME, required).terms
        filters.append(NodeFilter(VOLUME, tuple(tuple(r for r in term if r.key != NODE_NAME) for term in stated)))
    labelled = {key: value.split("__") for key, value in volume.metadata.labels.items() if key in _PLACE_LABELS}
    # Older volumes give their zone as a label. It does not bind a node that has no zone or region at all.
    nowhere = tuple(Requirement(key, "DoesNotExist") for key in _PLACE_LABELS)
    for key, values in labelled.items():
        terms: list[Term] = [(one_of(key, *values),), nowhere]
        if key in _PLACE_ALIASES:
            terms.append((Requirement(key, "DoesNotExist"), one_of(_PLACE_ALIASES[key], *values)))
        filters.append(NodeFilter(VOLUME, tuple(terms)))
    return tuple(filters)


def _attachment_of(volume: PersistentVolume) -> tuple[Attachment, ...]:
    if csi := volume.spec.csi:
        return (Attachment(csi.driver, csi.volume_handle),)
    if ebs := volume.spec.aws_elastic_block_store:
        return (Attachment(_EBS_DRIVER, ebs.volume_id.rpartition("/")[2]),)
    return ()
