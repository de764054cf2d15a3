"""How a kwok instance is chosen, and how it appears in Kubernetes: as a Node with no machine or address behind it."""

import hashlib
from collections.abc import Sequence, Set
from datetime import datetime

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import Resources, format_resources, parse_resources, readable_resources
from nodesmith.api.core.taints import NO_EXECUTE
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.keys import KWOK_CLAIM_NAME, KWOK_CLAIM_UID, KWOK_TERMINATED
from nodesmith.api.meta import Json, Object, OwnerReference
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey, canonical, offerings_for
from nodesmith.providers.port import Instance, InsufficientCapacity

SCHEME = "kwok://"
PRICE_LABEL = "eks-node-viewer/instance-price"
FAKE = {"kwok.x-k8s.io/node": "fake"}
PARTITION = {"kwok-partition": "a"}


def provider_id_for(claim: NodeClaim) -> str:
    digest = hashlib.sha256(claim.metadata.uid.encode()).hexdigest()
    # Tools put a node's name into labels, so it is kept within 63 characters.
    name = f"kwok-{claim.name[:47].rstrip('.-')}-{digest[:10]}"
    return claim.status.provider_id or SCHEME + name


def node_name(provider_id: str) -> str:
    return provider_id.removeprefix(SCHEME)


def is_ours(node: Node, class_label: str) -> bool:
    return node.spec.provider_id == SCHEME + node.name and class_label in node.metadata.labels


def is_terminated(obj: Object) -> bool:
    """Whether a Node or claim has outlived its instance, which a restart must then not bring back."""
    return KWOK_TERMINATED in obj.metadata.annotations


def launched_for(node: Node) -> OwnerReference:
    """The name and UID of a Node's claim, empty if unknown. On a Node that Karpenter made, only the owner says."""
    meta = node.metadata
    if KWOK_CLAIM_UID in meta.annotations:
        return OwnerReference(name=meta.annotations.get(KWOK_CLAIM_NAME, ""), uid=meta.annotations[KWOK_CLAIM_UID])
    return next((owner for owner in meta.owner_references if owner.kind == kinds.NODE_CLAIM.name), OwnerReference())


def new_instance(claim: NodeClaim, type_: InstanceType, offering: Offering, now: datetime) -> Instance:
    labels = _labels(claim) | type_.node_labels(offering) | {PRICE_LABEL: f"{offering.price:.6f}"}
    return Instance(provider_id_for(claim), claim.metadata.uid, now, labels, type_.capacity, type_.allocatable)


def recorded_instance(claim: NodeClaim, launched_at: datetime) -> Instance:
    """The instance as its claim remembers it."""
    capacity, allocatable = parse_resources(claim.status.capacity), parse_resources(claim.status.allocatable)
    return Instance(claim.status.provider_id, claim.metadata.uid, launched_at, _labels(claim), capacity, allocatable)


def joined_instance(node: Node, now: datetime) -> Instance:
    meta = node.metadata
    capacity, allocatable = parse_resources(node.status.capacity), parse_resources(node.status.allocatable)
    claim_uid = launched_for(node).uid
    labels = {key: value for key, value in meta.labels.items() if key not in keys.LABEL_ALIASES}
    return Instance(node.spec.provider_id, claim_uid, meta.creation_timestamp or now, labels, capacity, allocatable)


def reported_sizes(claim: NodeClaim, instance: Instance) -> tuple[Resources, Resources]:
    """A Node's capacity and allocatable. No device plugin runs, so they include what an overlay has promised."""
    if keys.CAPACITY_OVERLAID in claim.metadata.annotations and claim.status.capacity:
        return readable_resources(claim.status.capacity), readable_resources(claim.status.allocatable)
    return instance.capacity, instance.allocatable


def node_manifest(claim: NodeClaim, instance: Instance) -> Json:
    capacity, allocatable = map(format_resources, reported_sizes(claim, instance))
    owner = {KWOK_CLAIM_NAME: claim.name, KWOK_CLAIM_UID: instance.claim_uid}
    return {
        "metadata": {
            "name": node_name(instance.provider_id),
            "labels": keys.with_aliases(instance.labels),
            "annotations": claim.metadata.annotations | FAKE | owner,
        },
        "spec": {"providerID": instance.provider_id, "taints": [{"key": keys.UNREGISTERED, "effect": NO_EXECUTE}]},
        "status": {"phase": "Pending", "capacity": capacity, "allocatable": allocatable},
    }


def _labels(claim: NodeClaim) -> dict[str, str]:
    required = canonical(claim.spec.requirements)
    pinned = {r.key: r.values[0] for r in required if r.operator == "In" and len(r.values) == 1}
    ref = claim.class_ref
    own = {keys.HOSTNAME: claim.name[:63].rstrip(".-"), keys.class_label(ref.group, ref.kind): ref.name}
    return pinned | claim.metadata.labels | own | FAKE | PARTITION


def choose_offering(
    claim: NodeClaim, types: Sequence[InstanceType], avoid: Set[OfferingKey]
) -> tuple[InstanceType, Offering]:
    labels = claim.metadata.labels.items()
    allowed = [
        (type_, offering)
        for type_, offering in offerings_for(claim, types)
        if all(type_.label(offering, key) in (value, None) for key, value in labels)
    ]
    if not allowed:
        raise InsufficientCapacity("no instance type meets the claim's requirements, labels and requests")
    for type_, offering in allowed:
        if offering.available and type_.key(offering) not in avoid:
            return type_, offering
    refused = list(dict.fromkeys(type_.key(offering) for type_, offering in allowed))
    raise InsufficientCapacity("no offering that the claim allows has capacity", refused)
