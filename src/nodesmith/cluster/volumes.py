"""Where a pod's volumes tie it, and which attachments they take."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import EbsSource, Pod
from nodesmith.api.core.quantity import readable_resources
from nodesmith.api.core.selectors import Requirement, one_of
from nodesmith.api.core.storage import (
    DEFAULT_CLASS,
    NO_PROVISIONER,
    PROVISIONED_BY,
    SELECTED_NODE,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
)
from nodesmith.api.meta import ObjectMeta
from nodesmith.api.reasons import Reason
from nodesmith.cluster.needs import NODE_NAME, NodeFilter, Term
from nodesmith.cluster.pod_needs import selector_filter

VOLUME = "volume"
_EBS_DRIVER = "ebs.csi.aws.com"
_MIGRATED = {"kubernetes.io/aws-ebs": _EBS_DRIVER}
_PLACE_ALIASES = {old: new for old, new in keys.LABEL_ALIASES.items() if new in (keys.ZONE, keys.REGION)}
_PLACE_LABELS = (keys.ZONE, keys.REGION, *_PLACE_ALIASES)
_HOST_LABEL_NAMES = ("hostname", "node", "nodename", "nodeid")


class Attachment(NamedTuple):
    """One volume that a CSI driver attaches to a node."""

    driver: str
    volume: str


@dataclass(frozen=True)
class VolumeNeeds:
    """What a pod's volumes ask of its node."""

    filters: tuple[NodeFilter, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    exclusive_claims: tuple[str, ...] = ()
    """Claims that one pod at a time may use."""
    problem: Reason | None = None
    """Why no node at all will do."""
    local: bool = False
    """Whether a volume that outlives the pod is tied to one host."""
    selected_node: str = ""
    """The node that a scheduler has chosen for the unbound pod, and for which a volume is being provisioned."""


NO_VOLUMES = VolumeNeeds()


class PremadeVolumes:
    """The volumes of one StorageClass without a provisioner. A claim of such a class can only take one that exists."""

    def __init__(self, class_name: str, volumes: list[PersistentVolume]) -> None:
        self._volumes = volumes
        self.driver = f"StorageClass {class_name}"
        """A host's volumes are counted like the attachments of a driver of this name."""
        self.per_host = all(map(_host_of, volumes))
        usable = (v for v in volumes if not v.deleting and v.status.phase not in ("Released", "Failed"))
        self.by_host = Counter(map(_host_of, usable if self.per_host else ()))
        # An agent publishes each new node's disks. Before the first such node there is no sign of it.
        by_agent = not volumes or any(PROVISIONED_BY in volume.metadata.annotations for volume in volumes)
        self.come_with_nodes = self.per_host and by_agent

    def free_for(self, claim: PersistentVolumeClaim) -> Iterator[PersistentVolume]:
        wanted = readable_resources(claim.spec.resources.requests).get("storage", 0)
        for volume in self._volumes:
            if volume.deleting or volume.status.phase in ("Bound", "Released", "Failed"):
                continue
            if readable_resources(volume.spec.capacity).get("storage", wanted) < wanted:
                continue
            if ref := volume.spec.claim_ref:
                if f"{ref.namespace}/{ref.name}" == claim.key:
                    yield volume
            elif claim.spec.selector is None or claim.spec.selector.matches(volume.metadata.labels):
                yield volume


def volumes_on(node: Node, classes: Mapping[str, PremadeVolumes]) -> dict[str, int]:
    """As attach limits, how many volumes the node has of each class whose volumes are tied to hosts."""
    host = node.metadata.labels.get(keys.HOSTNAME, "")
    return {premade.driver: premade.by_host.get(host, 0) for premade in classes.values() if premade.per_host}


def _host_of(volume: PersistentVolume) -> str:
    required = volume.spec.node_affinity.required
    return required.only_value(keys.HOSTNAME) if required else ""


class VolumeIndex:
    """The cluster's PersistentVolumeClaims, PersistentVolumes and StorageClasses."""

    def __init__(self) -> None:
        self.claims: dict[str, PersistentVolumeClaim] = {}
        self.volumes: dict[str, PersistentVolume] = {}
        self.classes: dict[str, StorageClass] = {}
        self.claim_of: dict[str, str] = {}
        """By volume name, the key of the claim that is bound to it."""
        self.premade: dict[str, PremadeVolumes] = {}
        """By the name of a class that has no provisioner."""
        self._stale_classes: set[str] = set()

    def set_claim(self, key: str, claim: PersistentVolumeClaim | None) -> None:
        if old := self.claims.pop(key, None):
            self.claim_of.pop(old.spec.volume_name, None)
        if claim is not None:
            self.claims[key] = claim
            self.claim_of[claim.spec.volume_name] = key

    def set_volume(self, name: str, volume: PersistentVolume | None) -> None:
        for version in (self.volumes.pop(name, None), volume):
            if version is not None:
                self._stale_classes.add(version.spec.storage_class_name)
        if volume is not None:
            self.volumes[name] = volume

    def set_class(self, name: str, storage_class: StorageClass | None) -> None:
        self.classes.pop(name, None)
        self._stale_classes.add(name)
        if storage_class is not None:
            self.classes[name] = storage_class

    def refresh_premade(self) -> set[str]:
        """Replaces `premade` after changes to volumes and classes. Returns the classes concerned."""
        static = {name for name, found in self.classes.items() if found.provisioner == NO_PROVISIONER}
        changed, self._stale_classes = self._stale_classes & {*static, *self.premade}, set()
        self.premade = {n: self._premade_of(n) if n in changed else self.premade[n] for n in sorted(static)}
        return changed

    def _premade_of(self, name: str) -> PremadeVolumes:
        return PremadeVolumes(name, [v for _, v in sorted(self.volumes.items()) if v.spec.storage_class_name == name])

    def needs_of(self, pod: Pod) -> VolumeNeeds:
        """What the pod's volumes need. A bound pod's attachments are its own, and the rest is its successor's."""
        if not pod.spec.volumes:
            return NO_VOLUMES
        ephemeral = pod.ephemeral_claims
        lasting = [key for key in pod.claim_keys if key not in ephemeral]
        parts = [self._needs_of_claim(key, pod) for key in lasting]
        if pod.spec.node_name:
            parts += (self._needs_of_successor(claim) for claim in self.successor_claims(pod))
        else:
            parts += (self._needs_of_claim(key, pod) for key in ephemeral)
        inline = (volume.aws_elastic_block_store for volume in pod.spec.volumes)
        parts += (VolumeNeeds(attachments=(_ebs_attachment(source),)) for source in inline if source is not None)
        if not parts:
            return NO_VOLUMES
        return VolumeNeeds(
            tuple(dict.fromkeys(node_filter for part in parts for node_filter in part.filters)),
            tuple(dict.fromkeys(attachment for part in parts for attachment in part.attachments)),
            tuple(key for key in lasting if self._is_exclusive(key)),
            next((part.problem for part in parts if part.problem), None),
            any(self._is_local(key, pod.spec.node_name) for key in lasting),
            next((part.selected_node for part in parts if part.selected_node), ""),
        )

    def successor_claims(self, pod: Pod) -> Iterator[PersistentVolumeClaim]:
        """The new, unbound claims that a successor would get for the pod's generic ephemeral volumes."""
        for key, source in pod.ephemeral_claims.items():
            spec = source.volume_claim_template.spec
            if spec.storage_class_name is None:
                present = self.claims.get(key)
                spec = replace(spec, storage_class_name=(present and present.class_name) or self._default_class())
            yield PersistentVolumeClaim(ObjectMeta(key.partition("/")[2], pod.metadata.namespace), spec)

    def _default_class(self) -> str | None:
        defaults = (c for c in self.classes.values() if c.metadata.annotations.get(DEFAULT_CLASS) == "true")
        return max(defaults, key=lambda found: found.age_order, default=StorageClass()).name or None

    def _is_local(self, key: str, node_name: str) -> bool:
        volume = self.volumes.get(self.claims[key].spec.volume_name) if key in self.claims else None
        required = volume.spec.node_affinity.required if volume else None
        if required is None:
            return False
        hosts = {_host_named(term.match_expressions, node_name) for term in required.node_selector_terms}
        return len(hosts) == 1 and None not in hosts

    def _is_exclusive(self, key: str) -> bool:
        return key in self.claims and "ReadWriteOncePod" in self.claims[key].spec.access_modes

    def _needs_of_claim(self, key: str, pod: Pod) -> VolumeNeeds:
        claim = self.claims.get(key)
        if claim is None:
            return _unusable(key, "does not exist")
        if claim.deleting:
            return _unusable(key, "is being deleted")
        if claim.status.phase == "Lost":
            return _unusable(key, "has lost its volume")
        if (owner := claim.controller) and owner.uid != pod.metadata.uid and key in pod.ephemeral_claims:
            return _unusable(key, "was made for another pod")
        if not claim.spec.volume_name:
            return self._needs_of_unbound(claim, pod)
        volume = self.volumes.get(claim.spec.volume_name)
        if volume is None:
            return _unusable(key, f"is bound to volume {claim.spec.volume_name}, which does not exist")
        if claim.status.phase == "Pending":
            return _unusable(key, f"is still being bound to volume {volume.name}")
        return VolumeNeeds(place_of(volume), self._attachment_of(volume))

    def _needs_of_unbound(self, claim: PersistentVolumeClaim, pod: Pod) -> VolumeNeeds:
        storage_class = self.classes.get(name := claim.class_name or "")
        if storage_class is None:
            return _unusable(claim.key, f"is unbound, and its StorageClass {name or '(none)'} does not exist")
        if storage_class.volume_binding_mode != "WaitForFirstConsumer":
            return _unusable(claim.key, f"is waiting for StorageClass {name} to provide a volume")
        needs = self._needs_of_new(claim, storage_class)
        if (node := claim.metadata.annotations.get(SELECTED_NODE)) and not pod.spec.node_name:
            there = NodeFilter(VOLUME, ((one_of(NODE_NAME, node),),))
            return VolumeNeeds((*needs.filters, there), needs.attachments, problem=needs.problem, selected_node=node)
        return needs

    def _needs_of_successor(self, claim: PersistentVolumeClaim) -> VolumeNeeds:
        present = self.claims.get(claim.key)
        volume = self.volumes.get(present.spec.volume_name) if present else None
        if storage_class := self.classes.get(claim.class_name or ""):
            needs = self._needs_of_new(claim, storage_class, successor=True)
        else:
            why = f"goes with its pod, and there is no StorageClass {claim.class_name or '(none)'} for a successor's"
            needs = _unusable(claim.key, why)
        attachments = self._attachment_of(volume) if volume else needs.attachments
        return VolumeNeeds(needs.filters, attachments, problem=needs.problem)

    def _needs_of_new(
        self, claim: PersistentVolumeClaim, storage_class: StorageClass, *, successor: bool = False
    ) -> VolumeNeeds:
        """Where the class can give the claim a volume."""
        premade = self.premade.get(storage_class.name)
        if premade is None:
            terms = tuple(
                tuple(one_of(label.key, *label.values) for label in term.match_label_expressions)
                for term in storage_class.allowed_topologies
            )
            driver = _MIGRATED.get(storage_class.provisioner, storage_class.provisioner)
            return VolumeNeeds((NodeFilter(VOLUME, terms),) if terms else (), (Attachment(driver, claim.key),))
        # The only pods that are moved are on our nodes, whose disks nobody publishes by hand.
        if premade.come_with_nodes or (successor and premade.per_host):
            return VolumeNeeds(attachments=(Attachment(premade.driver, claim.key),))
        if not (free := list(premade.free_for(claim))):
            return _unusable(claim.key, f"needs a pre-made volume of {premade.driver}, and none that suits it is free")
        places = (product(*(node_filter.terms for node_filter in place_of(volume))) for volume in free)
        terms = tuple(dict.fromkeys(tuple(chain(*parts)) for place in places for parts in place))
        attachments = tuple(Attachment(attachment.driver, claim.key) for attachment in self._attachment_of(free[0]))
        return VolumeNeeds(() if () in terms else (NodeFilter(VOLUME, terms),), attachments)

    def _attachment_of(self, volume: PersistentVolume) -> tuple[Attachment, ...]:
        if (premade := self.premade.get(volume.spec.storage_class_name)) and premade.per_host:
            return (Attachment(premade.driver, volume.name),)
        if csi := volume.spec.csi:
            return (Attachment(csi.driver, csi.volume_handle),)
        if ebs := volume.spec.aws_elastic_block_store:
            return (_ebs_attachment(ebs),)
        return ()


def _unusable(key: str, why: str) -> VolumeNeeds:
    return VolumeNeeds(problem=Reason("VolumeUnusable", f"PersistentVolumeClaim {key} {why}", f"pvc/{key}"))


def _host_named(term: Term, node_name: str) -> str | None:
    """The one host that the term allows. Each local driver has its own label, like `topology.topolvm.io/node`."""
    for key, value in ((r.key, r.values[0]) for r in term if r.operator == "In" and len(r.values) == 1):
        if value == node_name or key.rpartition("/")[2].lower() in _HOST_LABEL_NAMES:
            return value
    return None


def place_of(volume: PersistentVolume) -> tuple[NodeFilter, ...]:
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


def _ebs_attachment(source: EbsSource) -> Attachment:
    return Attachment(_EBS_DRIVER, source.volume_id.rpartition("/")[2])
